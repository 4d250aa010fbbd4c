"""The gradients that one call passes to its operands."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relax import dtypes, ir, op, te
from relax.errors import DTypeError, PassError, ShapeError, UnsupportedError
from relax.plugins import suggestion
from relax_nn.gradient.kernels import kernel_gradient
from relax_nn.gradient.registry import KERNEL_RULES, OPERATOR_RULES

Passed = Iterator[tuple[ir.Expr, ir.Expr]]
"""Operands, each with a part of its gradient."""


def is_float_tensor(ty: ir.Type | None) -> bool:
    return isinstance(ty, ir.TensorType) and dtypes.is_float(ty.dtype or "float32")


def _fields(operand: ir.Expr) -> Any:
    return list(operand) if isinstance(operand.ty, ir.TupleType) else operand


def _checked(operand: ir.Expr, gradient: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The pair, once it is checked that a rule gave a gradient of the operand's type."""
    assert operand.ty is not None and gradient.ty is not None
    if isinstance(operand.ty, ir.TensorType) and ir.paired_dims(operand.ty, gradient.ty) is None:
        error = ShapeError if getattr(gradient.ty, "dtype", None) == operand.ty.dtype else DTypeError
        raise error(f"its rule gives {gradient.ty} as the gradient of {operand.ty}")
    return operand, gradient


def _as_operand(value: Any, original: ir.Expr) -> Any:
    """What `emit_te` made of the operand `original`, in the form that an operator's definition takes."""
    if isinstance(original.ty, ir.ShapeType):
        return ir.ShapeExpr(value)
    if isinstance(original.ty, ir.PrimType) and not isinstance(value, te.Tensor):
        return te.scalar(value, original.dtype)
    return tuple(value) if isinstance(value, list) else value


class Backward:
    """The backward step through one call.

    `gradients` has an entry for each field of its `result`, or None for zeros. `is_active` tells which
    operands need a gradient.
    """

    def __init__(
        self,
        builder: ir.BlockBuilder,
        call: ir.Call,
        result: ir.Expr,
        gradients: Sequence[ir.Expr | None],
        is_active: Callable[[ir.Expr], bool],
    ) -> None:
        self.builder, self.call, self.result, self.is_active = builder, call, result, is_active
        self.results = list(result) if isinstance(result.ty, ir.TupleType) else [result]
        self.gradients = gradients

    def passed(self) -> Passed:
        if isinstance(self.call.op, op.Operator):
            return self._through_operator(self.call.op)
        if self.call.op_name == "call_tir":
            has_rule = self.call.attrs.get("te_grad_name")
            return self._through_kernel_rule() if has_rule else self._through_kernel()
        raise UnsupportedError("only operators, kernels and functions that are not recursive have gradients")

    def _whole_gradient(self) -> ir.Expr:
        """The gradient of the result as one expression, as rules take it."""
        fields = [op.zeros_like(x) if g is None else g for x, g in zip(self.results, self.gradients)]
        return ir.Tuple(fields) if isinstance(self.result.ty, ir.TupleType) else fields[0]

    def _through_operator(self, operator: op.Operator[Any]) -> Passed:
        """The gradients that the operator's rule gives, and then derived ones for its other operands."""
        rule = OPERATOR_RULES.get(operator)
        given = rule(self.call, self.result, self._whole_gradient()) if rule else {}
        if unknown := set(given) - set(operator.operand_kinds):
            raise PassError(f"its rule gives a gradient for '{unknown.pop()}', which is not an operand")
        for name, operand in zip(operator.operand_kinds, self.call.args):
            if (gradient := given.get(name)) is not None and self.is_active(operand):
                yield _checked(operand, gradient)

        def forward(args: Sequence[Any]) -> Any:
            return operator.expand(list(map(_as_operand, args, self.call.args)), self.call.attrs)

        # In `conv(x, x)` the rule covers one use of x, and the derived gradient must count only the other.
        # So an operand that the rule covers gets a variable of its own, if it is given twice.
        args = [
            self.builder.emit(arg) if name in given and self.call.args.count(arg) > 1 else _fields(arg)
            for name, arg in zip(operator.operand_kinds, self.call.args)
        ]
        uncovered = [arg for name, arg in zip(operator.operand_kinds, args) if name not in given]
        yield from self._derived(forward, args, uncovered, operator.name.rpartition(".")[2])

    def _through_kernel(self) -> Passed:
        """The gradients of a user's kernel, derived from its formula."""
        callee, operands, *scalars = self.call.args
        kernel, args = self.builder.get()[str(callee)], list(operands)
        values = scalars[0].ty.known if scalars and isinstance(scalars[0].ty, ir.ShapeType) else ()
        shapes = [result.shape for result in self.results]
        return self._derived(lambda inputs: kernel.apply(inputs, shapes, values), args, args, str(callee))

    def _derived(
        self, forward: Callable[..., Any], args: Sequence[Any], among: Sequence[Any], name: str
    ) -> Passed:
        """Differentiate `forward(args)` on `te` tensors, by the active tensors `among` its arguments."""
        flat = [x for arg in among for x in (arg if isinstance(arg, list) else [arg])]
        wanted = list(dict.fromkeys(x for x in flat if self.is_active(x) and is_float_tensor(x.ty)))
        seeds = [(k, self.results[k], g) for k, g in enumerate(self.gradients) if g is not None]
        if wanted:
            found = self.builder.emit_te(
                kernel_gradient, forward, args, wanted, seeds, primfunc_name_hint=f"{name}_gradient"
            )
            yield from zip(wanted, found if len(wanted) > 1 else [found])

    def _through_kernel_rule(self) -> Passed:
        """The gradients of a user's kernel that names a function of `register_te_gradient`."""
        name, inputs = self.call.attrs["te_grad_name"], list(self.call.args[1])
        if name not in KERNEL_RULES:
            raise PassError(f"register_te_gradient was given no '{name}'{suggestion(name, KERNEL_RULES)}")
        keywords = {**self.call.attrs.get("te_grad_kwargs", {}), "primfunc_name_hint": name}
        found = self.builder.emit_te(KERNEL_RULES[name], self._whole_gradient(), *inputs, **keywords)
        parts = list(found) if isinstance(found.ty, ir.TupleType) else [found]
        if len(parts) != len(inputs):
            raise PassError(f"'{name}' gives {len(parts)} gradients for {len(inputs)} inputs")
        return (_checked(x, part) for x, part in zip(inputs, parts) if self.is_active(x))
