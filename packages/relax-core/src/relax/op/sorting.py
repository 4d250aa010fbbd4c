"""Sorting. It is stable, and takes NaN for greater than everything."""

from collections.abc import Callable, Sequence

from relax import dtypes, sym, te, tir
from relax.op.definition import normalize_axis, operator
from relax.op.manipulation import axis_or_flat, move_axis, replace_at, require_choice, reshape, window
from relax.sym import Dim
from relax.te import Tensor

Comparison = Callable[[tir.Builder, Sequence[Dim], tir.Expr, tir.Expr], tir.Expr]
"""Given a builder, a row and two positions in it: whether the first must come before the second."""


def precedes(a: tir.Expr, b: tir.Expr) -> tir.Expr:
    """`a < b` in the order of sorting."""
    return tir.as_expr((a < b) | (tir.isnan(b) & (a == a)) if dtypes.is_float(a.dtype) else a < b)


def sorting_order(rows: Sequence[Dim], size: Dim, wanted: Dim, before: Comparison) -> Tensor:
    """For each row, the positions of the first `wanted` of its `size` entries in sorted order.

    A merge sort that cuts every run to `wanted` entries, so it takes `size * log(wanted)` steps.
    """

    def merge_runs(
        builder: tir.Builder, row: Sequence[Dim], width: tir.Register, old: Tensor, new: Tensor
    ) -> None:
        kept = builder.let(tir.min(width, wanted), "kept")
        with builder.loop((size - 1) // (width * 2) + 1, "pair") as pair:
            start = builder.let(width * 2 * pair, "start")
            left, right = (
                builder.declare(start, "left"),
                builder.declare(tir.min(start + width, size), "right"),
            )
            left_end, right_end = (builder.let(tir.min(first + kept, size), "end") for first in (left, right))
            with builder.loop(tir.min(left_end - left + right_end - right, wanted)) as step:
                from_right = builder.declare(left >= left_end, "from_right")
                with builder.when(~from_right & (right < right_end)):
                    builder.assign(from_right, before(builder, row, old[(*row, right)], old[(*row, left)]))
                builder.store(new, (*row, start + step), old[(*row, tir.select(from_right, right, left))])
                builder.assign(right, right + from_right.astype("int64"))
                builder.assign(left, left + (~from_right).astype("int64"))
        builder.assign(width, width * 2)

    def write(builder: tir.Builder, order: Tensor, spare: Tensor) -> None:
        with builder.parallel(rows) as row:
            with builder.loop(size) as position:
                builder.store(order, (*row, position), position)
            width = builder.declare(1, "width")
            with builder.repeat_while(width < size):
                merge_runs(builder, row, width, order, spare)
                merge_runs(builder, row, width, spare, order)

    order, _ = te.extern([((*rows, size), "int64")] * 2, write, "sort")
    return order if sym.same(wanted, size) else window(order, len(rows), 0, wanted)


def _first(x: Tensor, axis: int, descending: bool, count: Dim | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` values along `axis` once sorted, and their positions."""
    axis = normalize_axis(axis, x.ndim)
    keys, size = move_axis(x, axis, -1), x.shape[axis]

    def before(builder: tir.Builder, row: Sequence[Dim], a: tir.Expr, b: tir.Expr) -> tir.Expr:
        first, second = keys[(*row, a)], keys[(*row, b)]
        return precedes(second, first) if descending else precedes(first, second)

    order = move_axis(
        sorting_order(keys.shape[:-1], size, size if count is None else count, before), -1, axis
    )
    return te.compute(order.shape, lambda *i: x[replace_at(i, axis, tir.as_index(order[i]))], "sorted"), order


@operator("sort")
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The values in order along `axis`. NaN is the greatest."""
    return _first(x, axis, descending)[0]


@operator("argsort")
def argsort(data: Tensor, axis: int = -1, descending: bool = False, dtype: str = "int32") -> Tensor:
    """The positions of the values in order along `axis`. Equal ones keep their order."""
    return _first(data, axis, descending)[1].astype(dtypes.canonical(dtype))


@operator("topk")
def topk(
    data: Tensor,
    k: Dim = 1,
    axis: int = -1,
    ret_type: str = "both",
    largest: bool = True,
    dtype: str = "int32",
) -> Tensor | tuple[Tensor, ...]:
    """The `k` largest or smallest along `axis`, in order: their "values", their "indices" or "both"."""
    require_choice(ret_type, ("both", "values", "indices"), "ret_type")
    size = data.shape[normalize_axis(axis, data.ndim)]
    te.require(sym.all_of([k >= 0, k <= size]), f"k is {k}, but must lie between 0 and the size {size}")
    values, order = _first(data, axis, largest, k)
    indices = order.astype(dtypes.canonical(dtype))
    return (values, indices) if ret_type == "both" else values if ret_type == "values" else indices


@operator("median")
def median(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The middle value (the lower of two, or NaN if there is one), and given an `axis`, its position too."""
    data, along = axis_or_flat(x, axis)
    size = data.shape[along]
    te.require(size > 0, "an empty dimension has no median")
    ordered = _first(data, along, descending=False)
    kept = (1,) * x.ndim if axis is None else replace_at(x.shape, along, 1)
    has_nan = te.elementwise(tir.isnan, window(ordered[0], along, size - 1, 1))
    values, indices = (
        reshape(
            te.elementwise(
                tir.select, has_nan, window(t, along, size - 1, 1), window(t, along, (size - 1) // 2, 1)
            ),
            kept if keepdims else replace_at(data.shape, along),
        )
        for t in ordered
    )
    return values if axis is None else (values, indices)
