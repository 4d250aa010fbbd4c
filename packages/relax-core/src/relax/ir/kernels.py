"""From a user's function on `te` tensors to a kernel and the operands of its `call_tir`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relax import sym, te
from relax.errors import IRError, RelaxError, limited_nesting
from relax.ir.emitter import Emitter
from relax.ir.expr import Expr, PrimValue, ShapeExpr, StringImm, Tuple
from relax.ir.types import PrimType, ShapeType, TensorType, TupleType, Type
from relax.te.bounds import check_bounds


class _Arguments:
    """Stands a placeholder in for each tensor among a function's arguments."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        self.placeholders: dict[Expr, te.Tensor] = {}
        self.operands: list[Expr] = []

    def convert(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.convert, value))
        if isinstance(value, dict):
            return {key: self.convert(item) for key, item in value.items()}
        if isinstance(value, PrimValue | StringImm):
            return value.value
        if not isinstance(value, Expr):
            return value
        if value in self.placeholders:
            return self.placeholders[value]
        operand = self.sized(value)
        ty = operand.ty
        if isinstance(ty, TupleType):
            return [self.convert(field) for field in operand]
        if isinstance(ty, ShapeType):
            return list(ty.known or ())
        if isinstance(ty, PrimType) and ty.value is not None:
            return ty.value
        name = getattr(value, "name_hint", "") or f"input{len(self.operands)}"
        tensor = te.placeholder(() if isinstance(ty, PrimType) else operand.shape, operand.dtype, name)
        self.placeholders[value] = tensor
        self.operands.append(operand)
        return tensor

    def sized(self, value: Expr) -> Expr:
        """`value`, with new symbols for the sizes that its type leaves open."""
        ty = value.ty
        if isinstance(ty, TupleType | PrimType):
            return value
        if not isinstance(ty, TensorType | ShapeType) or ty.dims is None or getattr(ty, "dtype", "") is None:
            raise IRError(f"the rank and dtype of {value} must be known, but it is {ty}; use match_cast")
        if ty.known is not None:
            return value
        dims = [sym.Var(f"d{axis}") if dim is None else dim for axis, dim in enumerate(ty.dims)]
        return self.emitter.match_cast(
            value, TensorType(dims, ty.dtype) if isinstance(ty, TensorType) else ShapeType(dims)
        )


@limited_nesting()
def trace_kernel(
    emitter: Emitter,
    name: str,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    attrs: Mapping[str, Any] | None,
) -> tuple[te.PrimFunc, list[Expr], Type]:
    """The kernel that `func` describes, the operands of a `call_tir` that follow it, and the result type."""
    arguments = _Arguments(emitter)
    try:
        args, kwargs = arguments.convert(tuple(args)), arguments.convert(dict(kwargs))
        with te.tracing() as guards:
            result = func(*args, **kwargs)
        outputs = [result] if isinstance(result, te.Tensor | np.ndarray) else result
        if not isinstance(outputs, list | tuple) or {isinstance(out, te.Tensor) for out in outputs} != {True}:
            raise IRError(f"it must return a te.Tensor or a list of them, not {result!r}")
        kernel = check_bounds(te.PrimFunc.of(list(arguments.placeholders.values()), outputs, guards, attrs))
        if any(isinstance(var, te.DataSize) for var in kernel.symbols):
            raise IRError("a size that depends on data needs an operator; see relax.op.operator")
    except RelaxError as error:
        types = ", ".join(str(operand.ty) for operand in arguments.operands)
        raise type(error)(f"{name}({types}): {error}") from error
    fields = [TensorType(out.shape, out.dtype) for out in kernel.outputs]
    scalars = [ShapeExpr(kernel.scalars)] if kernel.scalars else []
    return kernel, [Tuple(arguments.operands), *scalars], fields[0] if len(fields) == 1 else TupleType(fields)
