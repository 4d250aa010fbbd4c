"""The operators that are not arithmetic: calling kernels, and turning tensors into shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relax import dtypes, ir
from relax.errors import DTypeError, IRError
from relax.sym import Dim


class Builtin(ir.Op):
    """An operator that the VM carries out itself. `rule` gives the type of a call."""

    def __init__(self, name: str, rule: Callable[[ir.Call], ir.Type], *, pure: bool = True) -> None:
        super().__init__(name, pure=pure)
        self.rule = rule

    def infer(self, call: ir.Call) -> ir.Type:
        return self.rule(call)


def _shape_of(call: ir.Call) -> ir.Type:
    ty = call.args[0].ty
    if not isinstance(ty, ir.TensorType):
        raise IRError(f"shape_of needs a tensor, not {ty}")
    return ir.ShapeType(ty.dims)


def _tensor_to_shape(call: ir.Call) -> ir.Type:
    ty = call.args[0].ty
    if not isinstance(ty, ir.TensorType) or ty.ndim > 1 or not dtypes.is_integer(ty.dtype or "int64"):
        raise DTypeError(f"tensor_to_shape needs a vector or scalar of integers, not {ty}")
    length = 1 if ty.dims == () else ty.dims[0] if ty.dims else None
    return ir.ShapeType(ndim=length if isinstance(length, int) else -1)


CALL_TIR = Builtin("call_tir", lambda call: call.ty_args[0])
SHAPE_OF = Builtin("shape_of", _shape_of)
TENSOR_TO_SHAPE = Builtin("tensor_to_shape", _tensor_to_shape)



def call_tir(
    func: ir.GlobalVar,
    args: Any,
    out_ty: ir.Type | Sequence[ir.Type] | None = None,
    tir_vars: Sequence[Dim] | ir.Expr | None = None,
    *,
    out_sinfo: ir.Type | Sequence[ir.Type] | None = None,
) -> ir.Call:
    """Run the kernel `func` on `args`, into new tensors of `out_ty`. `tir_vars` are its scalars."""
    result = out_ty if out_ty is not None else out_sinfo
    ty = ir.TupleType(result) if isinstance(result, Sequence) else result
    if ty is None or not all(
        isinstance(t, ir.TensorType) and t.known is not None and t.dtype for t in fields_of(ty)
    ):
        raise IRError(f"call_tir needs the shape and dtype of each output, not {ty}")
    operands: list[Any] = [func, args if isinstance(args, list | tuple | ir.Tuple) else [args]]
    if isinstance(tir_vars, ir.Expr):
        operands.append(tir_vars)
    elif tir_vars:
        operands.append(ir.ShapeExpr(tir_vars))
    return ir.Call(CALL_TIR, operands, ty_args=[ty])


def fields_of(ty: ir.Type) -> tuple[ir.Type, ...]:
    return ty.fields if isinstance(ty, ir.TupleType) else (ty,)


def shape_of(expr: ir.Expr) -> ir.Call:
    """The shape of a tensor."""
    return ir.Call(SHAPE_OF, [expr])


def tensor_to_shape(expr: ir.Expr) -> ir.Call:
    """The values of an integer vector as a shape. A match_cast of it gives them symbols."""
    return ir.Call(TENSOR_TO_SHAPE, [expr])
