"""Reductions inside `compute`."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from relax import sym, tir
from relax.errors import IRError

Axes = sym.SymInt | Sequence[sym.SymInt]
written_reductions: ContextVar[list[list[sym.Var]] | None] = ContextVar("written_reductions", default=None)
"""Collects the axes of each reduction in the formula that is being made, also those of length 1."""


def reduce_axis(dom: Any, name: str = "k") -> Any:
    """An index for a reduction to run over: `dom` is a size, or a pair (start, stop)."""
    start, stop = dom if isinstance(dom, tuple | list) else (0, dom)
    return sym.Var(name, extent=tir.as_index(stop) - tir.as_index(start)) + tir.as_index(start)


def _index_of(axis: Any) -> sym.Var:
    """The newest index in `axis`, which is the one that `reduce_axis` added its start to."""
    indices = [var for var in sym.free_vars(axis) if isinstance(var, sym.Var) and not tir.is_size(var)]
    indices = [var for var in indices if var.extent is not None]
    if not indices:
        raise IRError(f"a reduction runs over the result of reduce_axis, not over {axis!r}")
    return builtins.max(indices, key=lambda var: var.key)


def _reduce(op: str, source: tir.Operand, axis: Axes, where: tir.Operand | None) -> tir.Expr:
    value = tir.as_expr(source)
    if where is not None:
        value = tir.if_then_else(where, value, tir.identity(op, value.dtype))
    axes = [_index_of(one) for one in (axis if isinstance(axis, Sequence) else [axis])]
    if (reductions := written_reductions.get()) is not None:
        reductions.append(axes)
    value = tir.substitute(value, {var: 0 for var in axes if sym.same(var.extent, 1)})
    kept = tuple(var for var in axes if not sym.same(var.extent, 1))
    if not kept:
        return value
    if op in ("sum", "prod"):
        return tir.narrow(tir.Reduce.make(op, (tir.widen(value),), kept), value.dtype)
    return tir.Reduce.make(op, (value,), kept)


def sum(source: tir.Operand, axis: Axes, where: tir.Operand | None = None) -> tir.Expr:
    """The sum over `axis`. 16-bit floats are added up in float32."""
    return _reduce("sum", source, axis, where)


def prod(source: tir.Operand, axis: Axes, where: tir.Operand | None = None) -> tir.Expr:
    """The product over `axis`."""
    return _reduce("prod", source, axis, where)


def _extreme(op: str, source: Any, others: Sequence[Any], axis: Axes | None, where: Any) -> Any:
    if (where is not None and axis is None) or (axis is not None and others):
        raise IRError(f"{op} takes either several values, or one value with an `axis` and perhaps a `where`")
    return getattr(tir, op)(source, *others) if axis is None else _reduce(op, source, axis, where)


def max(source: Any, *others: Any, axis: Axes | None = None, where: tir.Operand | None = None) -> Any:
    """The greatest value over `axis`, or the greatest of several values."""
    return _extreme("max", source, others, axis, where)


def min(source: Any, *others: Any, axis: Axes | None = None, where: tir.Operand | None = None) -> Any:
    """The least value over `axis`, or the least of several values."""
    return _extreme("min", source, others, axis, where)


def softmax_dot(
    logit: tir.Expr, value: tir.Expr, axis: sym.Var, nan_to_zero: bool = False, hidden_to_zero: bool = False
) -> tir.Expr:
    """The sum over `axis` of `value`, weighted by the softmax of `logit`."""
    variant = "_or_zero" if nan_to_zero else "_or_hidden" if hidden_to_zero else ""
    return tir.Reduce.make(f"softmax_dot{variant}", (logit, value), (axis,))
