"""Sorting. It is stable, and takes NaN for greater than everything."""

from collections.abc import Callable, Sequence

from relax import dtypes, sym, te, tir
from relax.op.definition import normalize_axis, operator
from relax.op.manipulation import axis_or_flat, move_axis, replace_at, require_choice, reshape, window
from relax.sym import Dim
from relax.te import Tensor

Comparison = Callable[[tir.Builder, Sequence[Dim], tir.Expr, tir.Expr], tir.Expr]
"""Given a builder, a row and two positions in it: whether the first must come before the second."""
Sort = Callable[[Tensor, int, bool, Dim | None], tuple[Tensor, Tensor]]
"""Given a tensor, an axis, whether to descend, and how many to keep: the values and their positions."""


def precedes(a: tir.Expr, b: tir.Expr) -> tir.Expr:
    """`a < b` in the order of sorting."""
    return tir.as_expr((a < b) | (tir.isnan(b) & (a == a)) if dtypes.is_float(a.dtype) else a < b)


def sorting_order(
    rows: Sequence[Dim],
    size: Dim,
    before: Comparison,
    matters: Callable[[Sequence[Dim], Dim], tir.Operand] = lambda row, position: True,
) -> Tensor:
    """For each row, the positions of its `size` entries in sorted order, by a merge sort.

    An entry for which `matters` does not hold comes after the others, in no particular order.
    """

    def merge_runs(
        builder: tir.Builder,
        row: Sequence[Dim],
        count: tir.Expr,
        width: tir.Register,
        old: Tensor,
        new: Tensor,
    ) -> None:
        """Merge each two sorted runs of `width` entries from `old` into `new`, and double the width."""
        with builder.loop((count - 1) // (width * 2) + 1, "pair") as pair:
            start, middle, end = (
                builder.let(tir.min(width * (2 * pair + k), count), "edge") for k in range(3)
            )
            left, right = builder.declare(start, "left"), builder.declare(middle, "right")
            with builder.loop(end - start) as step:
                from_right = builder.declare(left >= middle, "from_right")
                with builder.when(~from_right & (right < end)):
                    builder.assign(from_right, before(builder, row, old[(*row, right)], old[(*row, left)]))
                builder.store(new, (*row, start + step), old[(*row, tir.select(from_right, right, left))])
                builder.assign(right, right + from_right.astype("int64"))
                builder.assign(left, left + (~from_right).astype("int64"))
        builder.assign(width, width * 2)

    def write(builder: tir.Builder, order: Tensor, spare: Tensor) -> None:
        with builder.parallel(rows) as row:
            count = builder.declare(0, "count")
            # The entries that matter go to the front, and the others fill the row from its end.
            with builder.loop(size) as position:
                is_sorted = builder.let(tir.as_expr(matters(row, position)))
                builder.store(
                    order, (*row, tir.select(is_sorted, count, size - 1 - position + count)), position
                )
                builder.assign(count, count + is_sorted.astype("int64"))
            width = builder.declare(1, "width")
            with builder.repeat_while(width < count):  # two passes at a time, so that `order` has the result
                merge_runs(builder, row, count, width, order, spare)
                merge_runs(builder, row, count, width, spare, order)

    return te.extern([((*rows, size), "int64")] * 2, write, "sort")[0]


def _ahead(a: tir.Expr, b: tir.Expr, descending: bool) -> tir.Expr:
    return precedes(b, a) if descending else precedes(a, b)


def _top_order(keys: Tensor, count: Dim, descending: bool) -> Tensor:
    """The positions of the first `count` entries of each row in sorted order.

    A heap holds the best so far with the worst of them on top, so most entries cost one comparison.
    """

    def sift_down(
        builder: tir.Builder, row: Sequence[Dim], heap: Tensor, entry: tir.Operand, start: Dim, end: Dim
    ) -> None:
        """Put `entry` at `start`, or as far below it as worse entries before `end` push it."""

        def worse(a: tir.Expr, b: tir.Expr) -> tir.Expr:
            x, y = keys[(*row, a)], keys[(*row, b)]
            # Of equal keys the later is worse, which keeps the order stable.
            return tir.select(a > b, ~_ahead(x, y, descending), _ahead(y, x, descending))

        entry, hole = builder.declare(entry, "entry"), builder.declare(start, "hole")
        moving = builder.declare(hole * 2 + 1 < end, "moving")
        with builder.repeat_while(moving):
            left, right = hole * 2 + 1, tir.min(hole * 2 + 2, end - 1)
            child = builder.let(tir.select(worse(heap[(*row, right)], heap[(*row, left)]), right, left))
            builder.assign(moving, worse(heap[(*row, child)], entry))
            with builder.when(moving):
                builder.store(heap, (*row, hole), heap[(*row, child)])
                builder.assign(hole, child)
                builder.assign(moving, hole * 2 + 1 < end)
        builder.store(heap, (*row, hole), entry)

    def write(builder: tir.Builder, heap: Tensor) -> None:
        with builder.parallel(keys.shape[:-1]) as row, builder.when(count > 0):
            # Make a heap of the first `count` entries.
            with builder.loop(count) as k:
                builder.store(heap, (*row, k), k)
            with builder.loop(count // 2) as k:
                sift_down(builder, row, heap, heap[(*row, count // 2 - 1 - k)], count // 2 - 1 - k, count)
            # Each further entry that beats the worst one takes its place.
            top = heap[(*row, 0)]
            threshold = builder.declare(keys[(*row, top)], "threshold")
            with builder.loop(keys.shape[-1] - count) as k:
                key = keys[(*row, count + k)]
                # The first test is one instruction. It lets NaNs through, for the second to judge.
                with (
                    builder.when(~(key <= threshold if descending else key >= threshold)),
                    builder.when(_ahead(key, threshold, descending)),
                ):
                    sift_down(builder, row, heap, count + k, 0, count)
                    builder.assign(threshold, keys[(*row, top)])
            # Sort the heap, by moving its worst entry to its end again and again.
            with builder.loop(sym.maximum(count - 1, 0)) as k:
                worst = builder.declare(top, "worst")
                sift_down(builder, row, heap, heap[(*row, count - 1 - k)], 0, count - 1 - k)
                builder.store(heap, (*row, count - 1 - k), worst)

    return te.extern([((*keys.shape[:-1], count), "int64")], write, "topk")[0]


def _sorted(x: Tensor, axis: int, descending: bool, count: Dim | None = None) -> tuple[Tensor, Tensor]:
    """The values along `axis` once sorted, or the first `count` of them, and their positions."""
    axis = normalize_axis(axis, x.ndim)
    keys = move_axis(x, axis, -1)

    def before(builder: tir.Builder, row: Sequence[Dim], a: tir.Expr, b: tir.Expr) -> tir.Expr:
        return _ahead(keys[(*row, a)], keys[(*row, b)], descending)

    if count is None or sym.same(count, x.shape[axis]):
        order = move_axis(sorting_order(keys.shape[:-1], x.shape[axis], before), -1, axis)
    else:
        order = move_axis(_top_order(keys, count, descending), -1, axis)
    return te.compute(order.shape, lambda *i: x[replace_at(i, axis, tir.as_index(order[i]))], "sorted"), order


@operator("sort")
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The values in order along `axis`. NaN is the greatest."""
    return _sorted(x, axis, descending)[0]


@operator("argsort")
def argsort(data: Tensor, axis: int = -1, descending: bool = False, dtype: str = "int32") -> Tensor:
    """The positions of the values in order along `axis`. Equal ones keep their order."""
    return _sorted(data, axis, descending)[1].astype(dtypes.canonical(dtype))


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
    return topk_by(_sorted, data, k, axis, ret_type, largest, dtype)


def topk_by(
    sort: Sort, data: Tensor, k: Dim, axis: int, ret_type: str, largest: bool, dtype: str
) -> Tensor | tuple[Tensor, ...]:
    """`topk` by a given way of sorting, for a target that has its own."""
    require_choice(ret_type, ("both", "values", "indices"), "ret_type")
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    te.require(sym.all_of([k >= 0, k <= size]), f"k is {k}, but must lie between 0 and the size {size}")
    values, order = sort(data, axis, largest, k)
    indices = order.astype(dtypes.canonical(dtype))
    if ret_type == "both":
        return values, indices
    return values if ret_type == "values" else indices


@operator("median")
def median(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The middle value (the lower of two, or NaN if there is one), and given an `axis`, its position too."""
    return median_by(_sorted, x, axis, keepdims)


def median_by(sort: Sort, x: Tensor, axis: int | None, keepdims: bool) -> Tensor | tuple[Tensor, ...]:
    """`median` by a given way of sorting, for a target that has its own."""
    data, along = axis_or_flat(x, axis)
    size = data.shape[along]
    te.require(size > 0, "an empty dimension has no median")
    ordered = sort(data, along, False, None)
    kept = (1,) * x.ndim if axis is None else replace_at(x.shape, along, 1)
    has_nan = te.elementwise(tir.isnan, window(ordered[0], along, size - 1, 1))

    def middle(tensor: Tensor) -> Tensor:
        """The middle entry, or the last if that is NaN, which sorts after everything."""
        last, centre = window(tensor, along, size - 1, 1), window(tensor, along, (size - 1) // 2, 1)
        chosen = te.elementwise(tir.select, has_nan, last, centre)
        return reshape(chosen, kept if keepdims else replace_at(data.shape, along))

    values, indices = map(middle, ordered)
    return values if axis is None else (values, indices)
