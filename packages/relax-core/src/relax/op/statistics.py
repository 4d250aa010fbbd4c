"""Reductions."""

from collections.abc import Callable
from typing import Any

from relax import dtypes, sym, te, tir
from relax.op.definition import Axes, Shape, float_dtype, normalize_axes, operator
from relax.op.elementwise import sqrt
from relax.op.manipulation import reshape
from relax.sym import Dim
from relax.te import Tensor


def summable(value: tir.Expr) -> tir.Expr:
    """`value` in a type in which the sum behind an average neither wraps nor loses small terms."""
    narrow = not dtypes.is_float(value.dtype) and dtypes.itemsize(value.dtype) < 8
    return value.astype("int64") if narrow else tir.widen(value)


def reduce(
    combine: Callable[..., Any],
    x: Tensor,
    axis: Axes,
    keepdims: bool,
    name: str,
    finish: Callable[[tir.Expr, Dim], tir.Expr] = lambda value, count: value,
) -> Tensor:
    """`combine`, one of te's reductions, over `axis`. `finish` gets the result and the number of terms."""
    along = sorted(normalize_axes(axis, x.ndim))
    kept = [a for a in range(x.ndim) if keepdims or a not in along]

    def element(*i: Dim) -> tir.Expr:
        inner = {a: te.reduce_axis(x.shape[a]) for a in along}
        source = x[tuple(inner[a] if a in inner else i[kept.index(a)] for a in range(x.ndim))]
        count = sym.product(x.shape[a] for a in along)
        return finish(combine(tir.widen(source), axis=list(inner.values())), count).astype(x.dtype)

    return te.compute([1 if a in along else x.shape[a] for a in kept], element, name)


@operator("sum")
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or over everything."""
    return reduce(te.sum, x, axis, keepdims, "sum")


@operator("prod")
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or over everything."""
    return reduce(te.prod, x, axis, keepdims, "prod")


@operator("max")
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest value: NaN if there is one, and the type's lowest if there is nothing."""
    return reduce(te.max, x, axis, keepdims, "max")


@operator("min")
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least value: NaN if there is one, and the type's highest if there is nothing."""
    return reduce(te.min, x, axis, keepdims, "min")


@operator("mean")
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The average over `axis`, or over everything. That of integers is cut towards zero."""

    def total(value: tir.Expr, axis: te.reduction.Axes) -> tir.Expr:
        return te.sum(summable(value), axis)

    return reduce(total, x, axis, keepdims, "mean", lambda value, count: value / count)


@operator("variance")
def variance(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean squared distance from the mean."""
    wide = x.astype(dtypes.arithmetic(float_dtype(x)))
    centred = wide - mean(wide, axis, keepdims=True)
    return mean(centred * centred, axis, keepdims).astype(x.dtype)


@operator("std")
def std(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The square root of the variance."""
    return sqrt(variance(x.astype(dtypes.arithmetic(x.dtype)), axis, keepdims)).astype(x.dtype)


@operator("collapse_sum_to")
def collapse_sum_to(data: Tensor, shape: Shape) -> Tensor:
    """Add up `data` over the dimensions along which a tensor of `shape` would be stretched to it."""
    te.require_broadcast(shape, data.shape)
    sizes = (1,) * (data.ndim - len(shape)) + tuple(shape)
    stretched = [a for a, size in enumerate(sizes) if sym.same(size, 1) and not sym.same(data.shape[a], 1)]
    total = sum(data, stretched, keepdims=True) if stretched else data
    for axis, size in enumerate(sizes):
        if not sym.same(size, total.shape[axis]):
            total = _collapse_if_one(total, axis, size)
    return reshape(total, shape)


def _collapse_if_one(x: Tensor, axis: int, size: Dim) -> Tensor:
    """Bring `axis` to `size`, which is either its own size or, as only the run will tell, 1."""

    def element(*i: Dim) -> tir.Expr:
        k = te.reduce_axis(x.shape[axis] - size + 1)
        return te.sum(x[(*i[:axis], i[axis] + k, *i[axis + 1 :])], k)

    return te.compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), element, "collapse_sum")


@operator("collapse_sum_like")
def collapse_sum_like(data: Tensor, collapse_target: Tensor) -> Tensor:
    """`collapse_sum_to` the shape of `collapse_target`."""
    return collapse_sum_to(data, collapse_target.shape)
