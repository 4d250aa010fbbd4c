"""ChainWindows: join a depthwise convolution or a pooling with the convolutions next to it."""

from __future__ import annotations

from relax import dtypes, ir, sym, te
from relax.lowering.stage_kinds import Kind, kind_of
from relax.lowering.tracing import Tracer, kernel_call, kernel_of, kernel_operands
from relax.op.core import CALL_TIR
from relax.transform import PassContext, module_pass
from relax_target_llvm.machine import describe
from relax_target_llvm.schedule.chain import Chain
from relax_target_llvm.schedule.knobs import Knobs
from relax_target_llvm.schedule.plan import Plan

_CACHED = 1 << 20
"""A tensor with fewer bytes to an image stays in the cache between kernels anyway."""


class _Chainer:
    def __init__(self, mod: ir.IRModule, func: ir.Function) -> None:
        self.mod = mod
        self.calls: dict[ir.Expr, ir.Call] = {}
        self.chains: dict[ir.Var, list[ir.Var]] = {}
        """For each call in a chain, all of that chain's."""
        seq = func.seq
        uses = ir.use_counts(seq)
        for block in seq.blocks:
            calls = {
                b.var: b.value
                for b in block.bindings
                if isinstance(b.value, ir.Call) and b.value.op is CALL_TIR
            }
            self.calls.update(calls.items())
            readers = {
                x: var
                for var, call in calls.items()
                for x in ir.used_vars(call)
                if uses[x] == 1 and self._is_wide(x)
            }
            taken = self.chains
            for var, call in calls.items():
                if var in taken or kind_of(kernel_of(call, mod.functions).outputs[0]) is not Kind.REDUCTION:
                    continue
                before = [x for x in ir.used_vars(call) if x in calls and x in readers and x not in taken][:1]
                after = [readers[var]] if var in readers and readers[var] not in taken else []
                for members in ([*before, var, *after], [*before, var], [var, *after]):
                    if len(members) > 1 and self._is_chain(members):
                        taken.update(dict.fromkeys(members, members))
                        break

    @staticmethod
    def _is_wide(var: ir.Var) -> bool:
        ty = var.ty
        if not isinstance(ty, ir.TensorType) or ty.ndim != 4 or ty.known is None:
            return False
        return sym.bounds(sym.product(ty.known[1:]) * dtypes.itemsize(var.dtype))[1] >= _CACHED

    def _joined(self, members: list[ir.Var]) -> tuple[te.PrimFunc, list[ir.Expr]]:
        tracer = Tracer(self.mod.functions)
        with te.tracing() as guards:
            for var in members:
                tracer.values[var] = tracer.expand(self.calls[var])
        return tracer.function(tracer.values[members[-1]], guards)

    def _is_chain(self, members: list[ir.Var]) -> bool:
        func, args = self._joined(members)
        constant = frozenset(position for position, arg in enumerate(args) if isinstance(arg, ir.Constant))
        return Chain.find(Plan(func, constant, describe({}), Knobs())) is not None

    def __call__(self, emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        if binding.var in self.calls and isinstance(binding.value, ir.Call):
            # Members now read the new function's variables, except for each other's.
            old, inside = self.calls[binding.var], self.chains.get(binding.var, ())
            pairs = zip(kernel_operands(old), kernel_operands(binding.value))
            operands = ir.Tuple([was if was in inside else now for was, now in pairs])
            self.calls[binding.var] = old.replace(args=[old.args[0], operands, *old.args[2:]])
        members = self.chains.get(binding.var)
        if members is None or members[-1] is not binding.var:
            return None
        func, args = self._joined(members)
        emitter.origin = tuple(dict.fromkeys(name for var in members for name in var.origin))
        name = "_".join(str(self.calls[var].args[0]).rstrip("0123456789") for var in members)
        return kernel_call(emitter.add_func(func, name), func, args, {}, False)


@module_pass(opt_level=2, name="ChainWindows", required=["SplitKernels"])
def chain_windows(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Give a large depthwise convolution or pooling one kernel with the small convolutions around it."""
    functions = {name: func for name, func in mod.functions.items() if isinstance(func, ir.Function)}
    chainers = {func: _Chainer(mod, func) for func in functions.values() if "Primitive" not in func.attrs}
    if not any(chainer.chains for chainer in chainers.values()):
        return mod
    result = ir.rewrite_module(mod, chainers.__getitem__)
    pruned = {name: ir.remove_unused(result[name]) for name in functions}
    return ir.remove_unused_functions(result.with_functions({**result.functions, **pruned}))
