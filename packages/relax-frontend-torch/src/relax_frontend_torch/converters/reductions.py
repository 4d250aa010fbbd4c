"""Reductions, scans, sorting and distances."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from relax import op, sym
from relax.ir import Expr
from relax_frontend_torch.converters.views import select
from relax_frontend_torch.node import Node, arithmetic_dtype, at_least_1d, cast, widened
from relax_frontend_torch.registry import converts

Axes = int | Sequence[int] | None


def _axes(x: Expr, axes: Axes) -> list[int]:
    """The axes to reduce, as a list. To most operators an empty one means every axis, as None does."""
    listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return list(listed) if x.shape else []


def _require_elements(node: Node, x: Expr, axes: Axes) -> None:
    """Eager mode refuses to pick the greatest or the least of nothing."""
    for axis in _axes(x, axes):
        node.require(x.shape[axis] > 0, "the greatest or the least value of an empty dimension is asked for")


def _reduction(whole: str, along: str, function: Callable[..., Any]) -> None:
    """Register a reduction under two names: of the `whole` tensor, and `along` some axes."""

    @converts(along)
    def convert(node: Node, x: Expr, axes: Axes = None, keep: bool = False, *_: Any) -> Any:
        if function in (op.max, op.min):
            _require_elements(node, x, axes)
        return function(widened(cast(x, node.dtype)), _axes(x, axes), keep)

    converts(whole)(lambda node, x, *_: convert(node, x))


_reduction("sum", "sum.dim_IntList", op.sum)
_reduction("mean", "mean.dim", op.mean)
_reduction("prod", "prod.dim_int", op.prod)
_reduction("max", "amax", op.max)
_reduction("min", "amin", op.min)


def _truth(name: str, function: Callable[..., Any]) -> None:
    """Register `any` or `all`. To these, an empty list of axes means no axis."""

    @converts(f"{name} {name}.dim {name}.dims")
    def convert(node: Node, x: Expr, axes: Axes = None, keep: bool = False) -> Expr:
        listed = [] if isinstance(axes, Sequence) and not axes else _axes(x, axes)
        return cast(function(widened(cast(x, "bool")), listed, keep), "bool")


_truth("any", op.max)
_truth("all", op.min)


def _extreme(name: str) -> None:
    value, position = getattr(op, name), getattr(op, f"arg{name}")
    converts(f"arg{name}")(lambda node, x, axis, keep: position(at_least_1d(widened(x)), axis, keep))

    @converts(f"{name}.dim")
    def convert(node: Node, x: Expr, axis: int, keep: bool) -> list[Expr]:
        _require_elements(node, x, axis)
        return [function(at_least_1d(widened(x)), axis, keep) for function in (value, position)]


_extreme("max")
_extreme("min")


@converts("var.correction")
def variance(node: Node, x: Expr, axes: Axes, correction: float | None, keep: bool) -> Any:
    x, listed = widened(x), _axes(x, axes)
    spread = op.variance(x, listed, keep)
    if correction == 0:
        return spread
    count = cast(sym.product(x.shape[axis] for axis in listed), x.dtype)
    return spread * (count / op.maximum(count - (1 if correction is None else correction), 0))


@converts("var.dim")
def variance_unbiased(node: Node, x: Expr, axes: Axes, unbiased: bool, keep: bool) -> Any:
    return variance(node, x, axes, int(unbiased), keep)


@converts("var", "prims")
def primitive_variance(node: Node, x: Expr, axes: Axes, correction: float | None, *_: Any) -> Any:
    return variance(node, x, axes, correction, False)


converts("sum", "prims")(lambda node, x, axes, *_: op.sum(widened(cast(x, node.dtype)), axes))


def _running(function: Callable[..., Any], node: Node, x: Expr, axis: int, _: Any) -> Any:
    """Eager mode keeps a running float32 in float64. In float32, a sum of 10**4 terms would drift by 1e-4."""
    dtype = "float64" if node.dtype == "float32" else None
    return function(at_least_1d(widened(cast(x, node.dtype))), axis, dtype)


converts("cumsum")(partial(_running, op.cumsum))
converts("cumprod")(partial(_running, op.cumprod))


@converts("topk")
def topk(node: Node, x: Expr, k: sym.Dim, axis: int, largest: bool, _: bool = True) -> list[Expr]:
    return list(node.emit(op.topk(at_least_1d(widened(x)), k, axis, "both", largest, "int64")))


@converts("kthvalue")
def kth_value(node: Node, x: Expr, k: sym.Dim, axis: int, keep: bool) -> list[Expr]:
    last = [select(node, part, axis, k - 1) for part in topk(node, x, k, axis, False)]
    return [op.expand_dims(part, axis) for part in last] if keep else last


@converts("sort")
def sort(node: Node, x: Expr, axis: int, descending: bool) -> list[Expr]:
    return topk(node, x, at_least_1d(x).shape[axis], axis, descending)


converts("sort.stable")(lambda node, x, _, axis, descending: sort(node, x, axis, descending))
converts("median")(lambda node, x: op.median(widened(x)))
converts("median.dim")(
    lambda node, x, axis, keep: list(node.emit(op.median(at_least_1d(widened(x)), axis, keep)))
)


@converts("linalg_vector_norm")
def norm(node: Node, x: Expr, order: float, axes: Axes, keep: bool = False, _: Any = None) -> Any:
    x, listed = cast(x, arithmetic_dtype(node.dtype)), _axes(x, axes)
    if order < 0 or order == math.inf:
        _require_elements(node, x, listed)
    if math.isinf(order):
        return (op.max if order > 0 else op.min)(abs(x), listed, keep)
    if order == 0:
        return op.sum(cast(op.not_equal(x, 0), x.dtype), listed, keep)
    if order == 2:
        return op.sqrt(op.sum(x * x, listed, keep))
    if order == 1:
        return op.sum(abs(x), listed, keep)
    return op.sum(abs(x) ** order, listed, keep) ** (1 / order)


@converts("_cdist_forward")
def distances(node: Node, a: Expr, b: Expr, order: float, _: Any) -> Any:
    return norm(node, op.expand_dims(widened(a), -2) - op.expand_dims(widened(b), -3), order, -1)


@converts("_pdist_forward")
def distances_within(node: Node, x: Expr, order: float) -> Any:
    pairs = node.emit(op.nonzero(op.triu(op.ones([x.shape[0]] * 2, "uint8"), 1)))
    first, second = (op.take(widened(x), select(node, pairs, 0, row), 0) for row in (0, 1))
    return norm(node, first - second, order, -1)
