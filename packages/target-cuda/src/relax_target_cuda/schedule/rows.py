"""Reductions over rows, as in softmax and the norms.

    a group of threads for each row, which is a part of a warp, a warp or a block:
        for each reduction, such as the maximum and then the sum of a softmax:
            for each vector of this thread: total = reduce(total, terms)
            reduce the totals of the group
        for each vector of this thread: store the results

Each pass after the first finds the row in the cache. A few very long rows would leave most multiprocessors
idle, so they are cut into parts: one launch reduces each part, and a second reduces those results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relax import sym, tir
from relax.lowering import Nest, reductions, size_of, spread, unconditional_nodes
from relax.sym import Dim
from relax_target_cuda.schedule.block import power_of_two
from relax_target_cuda.schedule.maps import schedule_map
from relax_target_cuda.schedule.plan import Plan, at_least
from relax_target_cuda.schedule.row_group import RowGroup
from relax_target_cuda.schedule.vectors import contiguity, full_width, width_for
from relax_target_cuda.statements import WARP

# All of these are estimates.
_THREADS = 128
"""The threads of a block that holds several groups."""
_MAX_GROUP = 512
"""The most threads of one row. With more, a multiprocessor could hold few other rows."""
_ELEMENTS_PER_THREAD = 8
"""Sets the size of a group: about two vectors for each thread, whose loads then overlap."""
_LONG_ROW = 1024
"""From this length on, a row of symbolic length gets a block and not a warp."""
_FEW_ROWS = 256
"""With no more results than this, a thread for each would leave the GPU idle."""
_MAX_PARTS, _TERMS_PER_PART = 256, 8192
"""One of a few long rows is cut into parts of about this many terms, but into no more than so many."""
_MIN_PARTS = 4
"""Fewer parts would not pay for the second launch."""


def _longest(dim: Dim) -> float:
    return sym.bounds(dim)[1]


def row_reductions(formula: tir.Expr) -> list[tir.Reduce]:
    """The reductions that a group can work on together, inner ones first.

    Such a one is always needed, and does not depend on the index of a reduction around it.
    """
    bound = {axis for node in reductions(formula) for axis in node.axes}
    return [
        node
        for node in unconditional_nodes(formula)
        if isinstance(node, tir.Reduce)
        and len(node.args) == 1
        and not node.vars & bound
        and not sym.free_vars(*node.dims) & {*node.axes, tir.FROM_DATA}
    ]


def schedule_formula(plan: Plan, nest: Nest, may_split: bool = True) -> None:
    """Write a flattened nest: by rows if it has reductions that are worth a group, and else as a map."""
    if not (found := row_reductions(nest.value)):
        schedule_map(plan, nest)
        return
    # The first `rank` axes choose a row, and the reductions are the same along all later ones.
    rank = max((i + 1 for i, axis in enumerate(nest.axes) for node in found if axis in node.vars), default=0)
    if rank == len(nest.axes):
        # Each result has its own reduction, which one thread could do. A group is better if its threads then
        # read neighbouring memory, or if the results are too few to occupy the GPU.
        is_contiguous = any(
            contiguity(node.args[0], node.axes[-1]) > 0 and _longest(node.dims[-1]) >= WARP // 2
            for node in found
        )
        is_long = any(_longest(size_of(node.axes)) >= WARP * _ELEMENTS_PER_THREAD for node in found)
        are_few = is_long and _longest(size_of(nest.axes)) <= _FEW_ROWS
        if not is_contiguous and not are_few:
            schedule_map(plan, nest)
            return
        is_single = len(reductions(nest.value)) == 1
        if may_split and are_few and is_single and (stages := _split(plan, nest, found[0])):
            for stage in stages:
                schedule_formula(plan, stage, may_split=False)
            return
    _by_rows(plan, nest, rank, found)


def _split(plan: Plan, nest: Nest, node: tir.Reduce) -> tuple[Nest, Nest] | None:
    """A long reduction as one nest that reduces parts of it, and one that combines their results."""
    first, terms = node.axes[0], size_of(node.axes)
    if _longest(terms) < _MIN_PARTS * _TERMS_PER_PART or sym.free_vars(terms) & set(nest.axes):
        return None
    # The first axis is cut, at whole vectors. Counting the parts again from their length leaves none empty.
    width = width_for(tir.extent_of(first), full_width(node.dtype))
    vectors, wanted = tir.extent_of(first) // width, sym.minimum(terms // _TERMS_PER_PART + 1, _MAX_PARTS)
    stride = plan.size(sym.maximum(sym.ceildiv(vectors, wanted), 1), "stride")
    parts = plan.size(sym.ceildiv(vectors, stride), "parts")
    partial = plan.scratch(size_of(nest.axes) * parts, node.dtype, "partial")
    row = sym.ravel(nest.axes, [tir.extent_of(axis) for axis in nest.axes])

    part = sym.Var("part", extent=parts)
    step = sym.Var("k", extent=sym.minimum(vectors - part * stride, stride) * width)
    term = tir.substitute(node.args[0], {first: part * stride * width + step})
    of_part = tir.Reduce.make(node.op, (term,), (step, *node.axes[1:]))
    each_part = Nest((*nest.axes, part), tir.Load.make(partial, (row * parts + part,)), of_part)

    part = sym.Var("part", extent=parts)
    total = tir.Reduce.make(node.op, (partial[row * parts + part],), (part,))
    return each_part, replace(nest, value=tir.substitute(nest.value, {node: total}))


def _by_rows(plan: Plan, nest: Nest, rank: int, found: list[tir.Reduce]) -> None:
    outer, inner = nest.axes[:rank], nest.axes[rank:]

    def write(group: RowGroup, row: Dim, exists: sym.Truth) -> None:
        known: dict[Any, Any] = spread(outer, row)
        for node in found:
            of_row = tir.substitute(node, known)
            assert isinstance(of_row, tir.Reduce)
            known[node] = group.reduce(of_row)
        with group.block.only_if(exists):
            at = tir.Rewriter(known)
            group.store(inner, at(nest.place), at(nest.value))

    lengths = [size_of(inner), *(size_of(node.axes) for node in found)]
    launch_groups(plan, size_of(outer), lengths, write, enabled=at_least(size_of(inner), 1))


def launch_groups(
    plan: Plan,
    rows: Dim,
    lengths: list[Dim],
    write: Callable[[RowGroup, Dim, sym.Truth], None],
    enabled: Dim = 1,
) -> None:
    """Launch a group for each row, of a size that suits passes of these `lengths`.

    `write` is given the group, its row, and the condition on which it may store anything.
    """
    for members, is_chosen in _group_sizes(lengths):
        threads = _THREADS if members <= WARP else members
        groups = threads // members
        with plan.phase("rows", sym.ceildiv(rows, groups) * enabled * is_chosen, threads) as block:
            if groups == 1:
                write(RowGroup(block, members), block.number, True)
                continue
            # Shuffles need the whole warp, so groups past the end do the last row again, and store nothing.
            own = block.name(block.number * groups + block.thread // members, "group")
            write(RowGroup(block, members), block.name(sym.minimum(own, rows - 1), "row"), own < rows)


def _group_sizes(lengths: list[Dim]) -> list[tuple[int, Dim]]:
    """The sizes of group to write a launch for, each with the switch that says when it runs."""
    if (longest := max(map(_longest, lengths))) < float("inf"):
        wanted = max(int(longest) // _ELEMENTS_PER_THREAD, min(int(longest), WARP))
        return [(min(power_of_two(wanted), _MAX_GROUP), 1)]
    if any(
        sym.has_index(length) for length in lengths if not isinstance(length, int)
    ):  # the length differs from row to row
        return [(_THREADS, 1)]
    is_long = at_least(sym.maximum(*lengths, 0), _LONG_ROW)
    return [(WARP, 1 - is_long), (_MAX_GROUP // 2, is_long)]
