"""Products of 8-bit operands whose scales and zero points are the same along the whole depth.

An operand is `level * scale + offset`, where the *level* is the stored integer. The levels are multiplied as
they are, into exact int32 sums, and the epilogue makes up for the rest:

    sum((a * s + p) * (b * t + q)) = s * t * sum(a * b) + s * q * sum(a) + p * t * sum(b) + p * q * depth
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from relax import dtypes, sym, tir
from relax.lowering import Nest
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.schedule.product.matrices import Matrices
from relax_target_cuda.schedule.product.staging import unwidened
from relax_target_cuda.schedule.rows import schedule_formula

_MAX_EXACT_DEPTH = 1 << 15
"""Up to this depth, no sum of products of bytes overflows int32. An integer result may wrap at any depth."""


@dataclass(frozen=True)
class _Factor:
    """An operand as `level * scale + offset`."""

    level: tir.Expr
    scale: tir.Expr
    offset: tir.Expr | None

    @staticmethod
    def of(expr: tir.Expr, depth: sym.Var) -> _Factor | None:
        """None unless the level is a byte, and the rest does not change along the depth."""
        level, *parts = (
            expr.args if isinstance(expr, tir.Decoded) else (unwidened(expr), tir.const(1, expr.dtype))
        )
        if level.dtype not in ("int8", "uint8") or not parts or any(depth in part.vars for part in parts):
            return None
        scale, *offsets = (part.astype(expr.dtype) for part in parts)
        offset = next((offset for offset in offsets if offset is not tir.const(0, expr.dtype)), None)
        return _Factor(level.astype("int32"), scale, offset)


def _sum_of_levels(plan: Plan, matrices: Matrices, level: tir.Expr, outer: sym.Var) -> tir.Expr:
    """The sum over the depth for each row or column: now for a constant, and else by a launch of its own."""
    axes, k = (matrices.batch, outer), sym.Var("k", extent=tir.extent_of(matrices.depth))
    shape = list(map(tir.extent_of, axes))
    total = tir.Reduce.make("sum", (tir.substitute(level, {matrices.depth: k}),), (k,))
    if plan.is_known(level, (*axes, matrices.depth)):
        return plan.pack(total, axes, shape)[axes]
    place = tir.Load.make(plan.scratch(sym.product(shape), "int32", "levels"), (sym.ravel(axes, shape),))
    schedule_formula(plan, Nest(axes, place, plan.flattened(total)))
    return place


def as_integer_product(plan: Plan, matrices: Matrices) -> Matrices | None:
    """The same work as a product of bytes, if it is one."""
    a, b = (_Factor.of(expr, matrices.depth) for expr in (matrices.a, matrices.b))
    dtype, depth = matrices.result.dtype, tir.extent_of(matrices.depth)
    if a is None or b is None:
        return None
    # In floats, the terms of offsets would cancel each other's leading digits.
    is_plain = a.offset is None and b.offset is None and sym.bounds(depth)[1] <= _MAX_EXACT_DEPTH
    if dtype != "int32" and not (dtypes.is_float(dtype) and is_plain):
        return None
    result = tir.Register("levels", "int32")
    total = result.astype(dtype) * a.scale * b.scale
    for one, other, outer in ((a, b, matrices.row), (b, a, matrices.column)):
        if other.offset is not None:
            total = total + _sum_of_levels(plan, matrices, one.level, outer) * one.scale * other.offset
    if a.offset is not None and b.offset is not None:
        total = total + a.offset * b.offset * tir.cast(depth, dtype)
    value = tir.substitute(matrices.epilogue.value, {matrices.result: plan.flattened(total)})
    return replace(
        matrices, a=a.level, b=b.level, result=result, epilogue=replace(matrices.epilogue, value=value)
    )
