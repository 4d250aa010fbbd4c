"""The pass that adds the *adjoint* of a function: a copy that also returns gradients."""

from collections.abc import Sequence
from contextlib import nullcontext

from relax import ir, op
from relax.errors import PassError
from relax.transform import PassContext, module_pass
from relax_nn.gradient.calls import is_float_tensor
from relax_nn.gradient.sweep import Sweep, holds_floats


def _with_calls_inlined(mod: ir.IRModule, name: str, callers: tuple[str, ...] = ()) -> ir.Function:
    """The function `name` with the functions that it calls inlined, except for recursive calls."""

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call = binding.value
        if not isinstance(call, ir.Call) or not isinstance(call.op, ir.GlobalVar):
            return None
        callee = call.op.name_hint
        if callee in (*callers, name) or not isinstance(mod[callee], ir.Function):
            return None
        return ir.inline_call(emitter, _with_calls_inlined(mod, callee, (*callers, name)), call.args)

    return ir.rewrite_bindings(mod[name], visit, ir.Emitter(mod))


@module_pass(name="Gradient")
class Gradient:
    """Add `<func_name>_adjoint`, which returns the function's result and a tuple of gradients.

    They are those of the result, a float scalar, or of its field `target_index`. `require_grads` lists the
    parameters to differentiate by, as variables or names. By default all are, and integers get zeros.
    """

    def __init__(
        self,
        func_name: str = "main",
        require_grads: ir.Var | str | Sequence[ir.Var | str] | None = None,
        target_index: int = 0,
    ) -> None:
        self.name, self.target_index = func_name, target_index
        self.wanted = [require_grads] if isinstance(require_grads, ir.Var | str) else require_grads

    def _positions(self, params: Sequence[ir.Var]) -> list[int]:
        """The positions of the parameters to differentiate by."""
        if self.wanted is None:
            return list(range(len(params)))
        positions = []
        for wanted in self.wanted:
            found = [k for k, param in enumerate(params) if wanted in (param, param.name_hint)]
            if len(found) != 1:
                raise PassError(f"'{self.name}' has {len(found) or 'no'} parameters '{wanted}'")
            if not holds_floats(params[found[0]].ty):
                raise PassError(f"'{wanted}' is {params[found[0]].ty}, and only floats have gradients")
            positions += found
        return positions

    def _target(self, result: ir.Expr) -> ir.Expr:
        fields = list(result) if isinstance(result.ty, ir.TupleType) else [result]
        if not 0 <= self.target_index < len(fields):
            raise PassError(f"target_index is {self.target_index}, but '{self.name}' returns {result.ty}")
        target: ir.Expr = fields[self.target_index]
        if not isinstance(target.ty, ir.TensorType) or not is_float_tensor(target.ty) or target.ty.ndim != 0:
            raise PassError(
                f"a gradient needs a float scalar, but '{self.name}' gives {target.ty}; add it up first"
            )
        return target

    def transform_module(self, mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
        if not isinstance(mod[self.name], ir.Function):
            raise PassError(f"'{self.name}' is not a graph function")
        if (name := f"{self.name}_adjoint") in mod:
            raise PassError(f"the module already has a function '{name}'")
        positions, func = self._positions(mod[self.name].params), _with_calls_inlined(mod, self.name)
        params = [ir.Var(param.name_hint, param.ty) for param in func.params]
        attrs = {key: value for key, value in func.attrs.items() if key != "global_symbol"}
        builder = ir.BlockBuilder(mod)
        with builder.function(name, params, attrs, func.is_pure):
            builder.scope.images.update(zip(func.params, params))
            sweep = Sweep(builder, [params[k] for k in positions if holds_floats(params[k].ty)])
            with builder.dataflow() if func.is_pure else nullcontext():
                result = sweep.forward(func.seq)
                target = self._target(result)
                sweep.add(target, op.ones((), target.dtype))
                sweep.backward()
                output = builder.emit_output([result, [sweep.gradient_of(params[k]) for k in positions]])
            builder.emit_func_output(output)
        return builder.get()
