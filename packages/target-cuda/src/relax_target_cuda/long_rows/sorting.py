"""A stable merge sort in which each element finds its own place.

    for each pass, with sorted runs 16 times as long as in the one before:      # a launch
        for each element, in parallel:
            for each of the 16 runs that are merged with its own:
                count the elements that come before it, by a binary search
            its new place is the sum of those counts

What moves is the elements' positions in the row, between two buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relax import sym, te, tir
from relax.op.authoring import precedes, replace_at
from relax.sym import Dim
from relax.te import Tensor
from relax_target_cuda.schedule.plan import at_least

_RUNS = 16
"""How many runs a pass merges. An estimate: each pass costs a launch, and each run costs a search."""
_MAX_PASSES = 8
"""The passes that are written for a row of symbolic length. They sort 2**32 elements."""


def sorted_along(x: Tensor, axis: int, descending: bool, count: Dim | None = None) -> tuple[Tensor, Tensor]:
    """The values along `axis` once sorted, or the first `count` of them, and their positions."""
    size, rows = x.shape[axis], replace_at(x.shape, axis)
    te.require(size <= _RUNS**_MAX_PASSES, f"the cuda target sorts at most {_RUNS**_MAX_PASSES:,} elements")
    widths = [_RUNS**done for done in range(_MAX_PASSES) if _RUNS**done < sym.bounds(size)[1]]
    # A pass is switched off once one run covers the row. The first always runs, since it fills its buffer.
    needed = [1, *(at_least(size, width + 1) for width in widths[1:])]

    def write(builder: tir.Builder, orders: Tensor) -> None:
        for number, (width, is_needed) in enumerate(zip(widths, needed)):
            with builder.parallel((*rows, size * is_needed)) as (*row, place):

                def position_at(at: Any) -> tir.Expr:
                    return orders[((number + 1) % 2, *row, at)] if number else tir.as_expr(at)

                def key_of(position: tir.Expr) -> tir.Expr:
                    return builder.let(x[(*row[:axis], position, *row[axis:])], "key")

                own = builder.let(position_at(place), "own")
                own_key = key_of(own)

                def comes_before(at: Any) -> tir.Expr:
                    other = builder.let(position_at(at), "other")
                    low, high = (own_key, key_of(other)) if descending else (key_of(other), own_key)
                    # Of equal keys the earlier comes first. That keeps the order stable, and places distinct.
                    return tir.select(other < own, ~precedes(high, low), precedes(low, high))

                start = place // (width * _RUNS) * (width * _RUNS)
                target = builder.declare(start, "target")
                with builder.loop(sym.minimum(sym.ceildiv(size - start, width), _RUNS), "run") as run:
                    before = _count_leading(builder, start + run * width, width, size, comes_before)
                    builder.assign(target, target + before)
                builder.store(orders, (number % 2, *row, target), own)

    (orders,) = te.extern([((2, *rows, size), "int64")], write, "sort")
    last = (sym.total(needed) + 1) % 2  # the buffer that the last pass to run has written

    def position(*i: Dim) -> tir.Expr:
        return orders[(last, *replace_at(i, axis), i[axis])]

    shape: Sequence[Dim] = x.shape if count is None else replace_at(x.shape, axis, count)
    order = te.compute(shape, position, "order")
    return te.compute(shape, lambda *i: x[replace_at(i, axis, tir.as_index(order[i]))], "sorted"), order


def _count_leading(
    builder: tir.Builder, start: Dim, width: int, size: Dim, holds: Callable[[Any], tir.Expr]
) -> tir.Expr:
    """For how many of a run's first places `holds` is true. The search finds one bit of that at a time."""
    count, step = builder.declare(0, "count"), builder.declare(width, "step")
    with builder.loop(width.bit_length()):
        with builder.when((count + step <= width) & (start + count + step <= size)):
            builder.assign(count, tir.select(holds(start + count + step - 1), count + step, count))
        builder.assign(step, step >> 1)
    return count
