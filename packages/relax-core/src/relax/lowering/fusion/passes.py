"""FuseOps and SplitKernels, which replace calls by those of the kernels that the planner decides on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping

from relax import ir, te
from relax.analysis import decisive_values, is_called
from relax.ir.rewrite import is_ordinary
from relax.ir.traversal import children
from relax.lowering.fusion.blocks import FusedBlock
from relax.lowering.fusion.calls import KernelCall
from relax.lowering.fusion.loops import fuse_loops
from relax.lowering.fusion.operations import TracedBlock
from relax.lowering.fusion.planner import UNLIMITED
from relax.lowering.fusion.policy import FusionPolicy
from relax.lowering.fusion.reasons import Reason
from relax.lowering.fusion.scalars import pass_varying_scalars
from relax.lowering.tracing import kernel_call, kernel_of, kernel_operands
from relax.op.core import CALL_TIR
from relax.transform import PassContext, module_pass
from relax.transform.passes import is_sealed

MAX_DEPTH = 256
"""The most operators in one kernel, unless `FuseOps` is given another number."""


class _Fuser:
    """Fuses the `wanted` calls in some functions of a module, or with `alone` cuts each up by itself."""

    def __init__(
        self,
        mod: ir.IRModule,
        policy: FusionPolicy,
        wanted: Callable[[ir.Call], bool],
        max_operators: int = UNLIMITED,
        alone: bool = False,
    ) -> None:
        self.mod, self.policy, self.wanted, self.max_operators, self.alone = (
            mod,
            policy,
            wanted,
            max_operators,
            alone,
        )
        self.emitter = ir.Emitter(mod)
        self.blocks: dict[int, FusedBlock] = {}
        """By the `id` of the block that each replaces."""
        self.kernels: dict[Hashable, tuple[ir.GlobalVar, te.PrimFunc, list[int]]] = {}
        """For each key of a call, the kernel and the places of its inputs."""

    def run(self, functions: Mapping[str, ir.Function]) -> ir.IRModule:
        changing = {name: func for name, func in functions.items() if self._decide(func)}
        if not changing:
            return self.mod
        traced = {var for block in self.blocks.values() for var in block.traced.traced}
        for name in self._replaced_kernels():  # now, so that their successors can have their names
            del self.emitter.functions[name]

        def drop_alias(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
            return binding.value if binding.var in traced else None

        for name, func in changing.items():
            fused = func.replace(body=self._rebuilt(func.seq))
            self.emitter.functions[name] = ir.rewrite_bindings(fused, drop_alias, self.emitter)
        return self.emitter.get()

    def _decide(self, func: ir.Function) -> bool:
        """Plan the kernels of all blocks of `func`, and say whether there was anything to fuse."""
        fused: list[FusedBlock] = []
        decisive = functools.cache(
            lambda: decisive_values(func, results_are_decisive=is_called(func, self.mod))
        )

        def stays_wide(var: ir.Var) -> bool:
            # A value that is compared is rounded for all its readers, or it could differ from its own copy.
            return self.policy.widens_float16 and var not in decisive()

        for seq in ir.sequences(func.seq):
            # From the last block to the first, so that all later uses of a block's variables are known.
            needed = dict.fromkeys(ir.used_vars(seq.body), Reason.RESULT)
            for block in reversed(seq.blocks):
                traced = TracedBlock(block.bindings, self.wanted, self.mod.functions, stays_wide)
                self._note_uses(block, traced, needed)
                if traced.operations:
                    own = {var: needed[var] for var in traced.traced if var in needed}
                    fused.append(FusedBlock(block, traced, own, self.policy, self.max_operators))
                # No stage moves into a later block, where its dataflow operands would be out of reach.
                for operation in traced.operations.values():
                    for var in ir.used_vars(operation.call):
                        needed.setdefault(var, Reason.USED_OUTSIDE)
        pass_varying_scalars(call for block in fused for call in block.calls)
        self.blocks |= {id(block.block): block for block in fused}
        return bool(fused)

    def _note_uses(self, block: ir.BindingBlock, traced: TracedBlock, needed: dict[ir.Var, Reason]) -> None:
        """Add to `needed` what the bindings of `block` use that were not traced."""
        for binding in reversed(block.bindings):
            var, value = binding.var, binding.value
            if var not in traced.traced:
                renames = isinstance(value, ir.Var | ir.Tuple) and isinstance(binding, ir.VarBinding)
                # What is only renamed or put in a tuple is needed for the same reason as that is.
                reason = needed.get(var, Reason.USED_OUTSIDE) if renames else Reason.USED_OUTSIDE
                for used in ir.used_vars(value):
                    needed.setdefault(used, reason)
            elif self.alone:
                needed[var] = Reason.UNFUSED

    def _replaced_kernels(self) -> set[str]:
        """The kernels that only traced calls mention."""
        calls = {each.call for block in self.blocks.values() for each in block.traced.operations.values()}
        names = {str(call.args[0]) for call in calls if call.op is CALL_TIR}
        for func in self.mod.functions.values():
            if names and isinstance(func, ir.Function):
                others = (
                    part for expr in ir.post_order(func) if expr not in calls for part in children(expr)
                )
                names -= {part.name_hint for part in others if isinstance(part, ir.GlobalVar)}
        return names

    def _rebuilt(self, seq: ir.SeqExpr) -> ir.SeqExpr:
        """`seq` with the bindings of its fused blocks in the place of the old ones."""

        def with_regions(binding: ir.Binding) -> ir.Binding:
            bodies = [self._rebuilt(region.body) for region in binding.value.regions]
            return ir.VarBinding(binding.var, binding.value.with_bodies(bodies)) if bodies else binding

        blocks = []
        for block in seq.blocks:
            fused = self.blocks.get(id(block))
            bindings = block.bindings if fused is None else fused.bindings(self._call)
            blocks.append(type(block)(list(map(with_regions, bindings))))
        return ir.SeqExpr(blocks, seq.body)

    def _call(self, call: KernelCall, stored: Mapping[te.Tensor, ir.Expr]) -> ir.Call:
        """The `call_tir` of a planned kernel, whose function is built if no like call has done so."""
        if (key := call.key) not in self.kernels:
            func, inputs = call.kernel.function(call.inputs, call.guards, self.policy.inlines)
            places = [call.places[tensor] for tensor in inputs]
            self.kernels[key] = self.emitter.add_func(func, call.name()), func, places
        callee, func, places = self.kernels[key]
        inputs = [call.tensors[place] for place in places]
        args = [call.immediates[tensor] if tensor in call.passed else stored[tensor] for tensor in inputs]
        record = call.record(inputs, Reason.UNFUSED if self.alone else Reason.BOUNDARY)
        return kernel_call(callee, func, args, {}, len(func.outputs) > 1, record)


@module_pass(opt_level=1, name="FuseOps", required=["ResolveShapes"])
def fuse_ops(
    mod: ir.IRModule,
    ctx: PassContext,
    *,
    fuse_opt_level: int = -1,
    max_depth: int = MAX_DEPTH,
    policy: FusionPolicy | None = None,
) -> ir.IRModule:
    """Replace operators by kernels that each do the work of up to `max_depth` of them.

    A `fuse_opt_level` of 0 leaves each operator by itself. The default pipeline gives the target's `policy`.
    """
    functions = {n: f for n, f in mod.functions.items() if isinstance(f, ir.Function) and not is_sealed(f)}
    max_operators = max(max_depth, 1) if fuse_opt_level else 1
    policy = policy or FusionPolicy()

    def is_unscheduled(call: ir.Call) -> bool:
        return call.op is not CALL_TIR or not kernel_of(call, mod.functions).schedule

    fused = _Fuser(mod, policy, is_unscheduled, max_operators).run(functions)
    return fuse_loops(fused, policy) if fuse_opt_level else fused


def _is_one_stage(func: te.PrimFunc) -> bool:
    """Whether `func` is a single formula or loop program of its inputs, which every target takes."""
    first = func.outputs[0]
    whole = first.loops.outputs if isinstance(first, te.Written) else (first,)
    return func.outputs == whole and all(source in func.inputs for source in first.inputs)


@module_pass(name="SplitKernels", required=["FuseTIR", "LegalizeOps"])
def split_kernels(mod: ir.IRModule, ctx: PassContext, *, policy: FusionPolicy | None = None) -> ir.IRModule:
    """Cut each kernel that FuseOps did not make into those that the target's schedules take."""
    chosen = policy or FusionPolicy()

    def needs_splitting(call: ir.Call) -> bool:
        if call.op is not CALL_TIR or _is_one_stage(func := kernel_of(call, mod.functions)):
            return False
        if func.schedule and chosen.follows_schedules:
            return False
        constant = frozenset(i for i, arg in enumerate(kernel_operands(call)) if isinstance(arg, ir.Constant))
        return chosen.inlines and not chosen.takes_chain(func, constant)

    functions = {name: func for name, func in mod.functions.items() if is_ordinary(func)}
    return _Fuser(mod, chosen, needs_splitting, alone=True).run(functions)
