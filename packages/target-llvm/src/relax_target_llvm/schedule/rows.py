"""The general schedule, which takes any formula: maps, windows, and reductions over rows.

    parallel for each row:                       # all axes but the last few
        compute what is the same for the whole row, such as the mean of a norm
        for each vector of the row:
            result = the rest of the formula

A long row is cut into pieces, which are then the tasks. Formulas whose loads run across the rows are handed
on to `transposes` and `columns`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relax import sym, tir
from relax.lowering import Nest, cost, reductions, size_of, spread, unconditional_nodes
from relax.sym import Dim
from relax.tir import MATH
from relax_target_llvm.ranges import one_unless_zero
from relax_target_llvm.schedule.columns import column_reduction, schedule_columns
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.strides import contiguity, lanes_for_nest
from relax_target_llvm.schedule.tasks import LOOP_OVERHEAD, parallel_for
from relax_target_llvm.schedule.transposes import (
    interleaves,
    schedule_interleaving,
    schedule_transposing,
    transposed_axis,
)
from relax_target_llvm.schedule.vector_loops import SMALL_BODY, scalar_loop
from relax_target_llvm.schedule.vectors import ACCUMULATORS, Vectors, accumulate
from relax_target_llvm.statements import define

_TERMS_PER_PART = 8192
"""The terms of a long reduction that are added up as one item of a parallel loop. An estimate."""
_ELEMENTS_PER_PIECE = 1024
"""The length to which a long last axis is cut, so that even one row keeps all threads busy. An estimate."""
_VECTORS_PER_PIECE_OF_REDUCTIONS = 4
"""The same, in vectors, where each element is a reduction and so is much more work. An estimate."""
_MAX_BATCHED_TERMS = 1024
"""The longest reductions that are finished several at a time. In longer ones the last step, across the
lanes, does not count. An estimate."""
_MIN_TERMS_ALONG_LANES = 8
"""The shortest reduction that is vectorised along its terms. A shorter one would leave half the lanes of
AVX-512 idle, and still pay for combining them."""
_MAX_COST_OF_SCALAR_COPY = 12
"""A formula that costs less than this, which is what `cost` gives one division, is mostly its loads."""
_ASSUMED_TERMS = 16
"""The length that is assumed for a reduction whose length comes from data. An estimate."""


def schedule_rows(plan: Plan, nest: Nest) -> None:
    """Write the loops of a flattened nest."""
    b, nest = plan.builder, nest.merged()
    width = 1 if _lanes_could_diverge(nest) else lanes_for_nest(plan.machine, nest)
    is_vectorised = width > 1
    if is_vectorised and not nest.axes:
        nest = _with_long_reductions_shared(plan, nest)
    row_rank = _rank_of_reduced_rows(nest)

    if is_vectorised and nest.place.buffer.ndim == 1 and interleaves(nest):
        schedule_interleaving(b, nest, width)
    elif row_rank is not None:
        _by_rows(b, nest, row_rank, width)
    elif is_vectorised and _is_short_gather(nest, width):
        _by_rows(b, nest, len(nest.axes) - 2, width=1)
    elif is_vectorised and (axis := transposed_axis(nest)) is not None:
        schedule_transposing(b, nest, axis, width)
    elif is_vectorised and (reduction := column_reduction(nest, width)) is not None:
        schedule_columns(b, nest, reduction, width)
    elif nest.axes and sym.bounds(tir.extent_of(nest.axes[-1]))[1] > _ELEMENTS_PER_PIECE:
        _by_pieces_of_rows(b, nest, width)
    else:
        _by_rows(b, nest, max(len(nest.axes) - 1, 0), width)


def _lanes_could_diverge(nest: Nest) -> bool:
    """Whether the length of a reduction could differ from lane to lane. All lanes share one loop counter."""
    found = reductions(nest.value)
    vectorised = {*nest.axes[-1:], *(node.axes[-1] for node in found)}
    return any(vectorised & sym.free_vars(*node.dims) for node in found)


def _rank_of_reduced_rows(nest: Nest) -> int | None:
    """How many leading axes the reductions depend on, if the lanes should run along their terms.

    That is 1 for a softmax over the last of two axes. None means that the lanes run along the result's last
    axis instead: there is no reduction, or each element has its own and the loads lie better that way.
    """
    ranks = []
    for node in reductions(nest.value):
        rank = max((position + 1 for position, axis in enumerate(nest.axes) if axis in node.vars), default=0)
        is_for_each_element = rank == len(nest.axes) > 0
        if is_for_each_element:
            is_short = isinstance(node.dims[-1], int) and node.dims[-1] < _MIN_TERMS_ALONG_LANES
            if is_short or contiguity(node, nest.axes[-1]) >= contiguity(node.args[0], node.axes[-1]):
                return None
        ranks.append(rank)
    return max(ranks, default=None)


def _is_short_gather(nest: Nest, width: int) -> bool:
    """Whether a vector would gather so few elements, and do so little with them, that scalars are faster."""
    if len(nest.axes) < 2 or reductions(nest.value):
        return False
    last = nest.axes[-1]
    is_short = isinstance(last.extent, int) and last.extent <= width // 4
    return is_short and contiguity(nest.value, last) < 0 and cost(nest.value) < _MAX_COST_OF_SCALAR_COPY


def _instructions(expr: tir.Expr, axes: Sequence[sym.Var], width: int) -> Dim:
    """About how many instructions `expr` takes for all values of `axes`."""
    elements = size_of(axes)
    total = elements * (cost(expr) + 3)  # two loads and a store
    for node in reductions(expr):
        terms = size_of(node.axes) if all(map(tir.is_size, node.dims)) else _ASSUMED_TERMS
        repeats = elements if node.vars & set(axes) else 1
        total += terms * (cost(node) + 2) * repeats  # a load and an addition
    return total // width + LOOP_OVERHEAD


def _with_long_reductions_shared(plan: Plan, nest: Nest) -> Nest:
    """Let all threads work on the long reductions of a single value. What is left combines their parts."""
    combined: dict[tir.Expr, tir.Expr] = {}
    for node in unconditional_nodes(nest.value):
        if not isinstance(node, tir.Reduce) or not _is_simple(node) or reductions(node.args[0]):
            continue
        length = node.dims[0]
        if sym.bounds(length)[1] <= 2 * _TERMS_PER_PART or not tir.is_size(length):
            continue
        part = sym.Var("part", extent=sym.ceildiv(sym.maximum(length, 0), _TERMS_PER_PART))
        k = sym.Var("k", extent=sym.minimum(length - part * _TERMS_PER_PART, _TERMS_PER_PART))
        results = plan.scratch([tir.extent_of(part)], node.dtype, "parts")
        term = tir.substitute(node.args[0], {node.axes[0]: part * _TERMS_PER_PART + k})
        with (
            parallel_for(plan.builder, tir.extent_of(part), work=_TERMS_PER_PART // ACCUMULATORS) as item,
            Vectors.open(plan.builder, plan.machine.lanes()) as vectors,
        ):
            vectors.store(
                results[item], tir.substitute(tir.Reduce.make(node.op, (term,), (k,)), {part: item})
            )
        combined[node] = tir.Reduce.make(node.op, (results[part],), (part,))
    return replace(nest, value=tir.substitute(nest.value, combined))


def _is_simple(node: tir.Reduce) -> bool:
    """Whether the reduction has one axis, and is not the softmax-weighted sum, which has two operands."""
    return len(node.args) == len(node.axes) == 1


def _by_rows(b: tir.Builder, nest: Nest, rank: int, width: int) -> None:
    """The loops at the top of this file. The first `rank` axes pick the row."""
    outer, inner = nest.axes[:rank], nest.axes[rank:]
    rows = size_of(outer) * one_unless_zero(size_of(inner))  # what an empty row shares must not be loaded
    with (
        parallel_for(b, rows, _instructions(nest.value, inner, width)) as row,
        Vectors.open(b, width) as vectors,
    ):
        in_row = tir.Rewriter(spread(outer, row))
        place, value = in_row(nest.place), in_row(nest.value)
        if len(inner) == 1:
            value = _with_costly_terms_stored(vectors, place, value, inner[0])
        _store_all(vectors, place, value, inner)


def _by_pieces_of_rows(b: tir.Builder, nest: Nest, width: int) -> None:
    """Like `_by_rows`, with each piece of the last axis as a row of its own."""
    *outer, last = nest.axes
    length, has_reductions = tir.extent_of(last), bool(reductions(nest.value))
    piece = _VECTORS_PER_PIECE_OF_REDUCTIONS * width if has_reductions else _ELEMENTS_PER_PIECE
    pieces, column = define(b, sym.ceildiv(length, piece), "pieces"), sym.Var("column", extent=piece)
    work = _instructions(nest.value, [sym.Var("column", extent=sym.minimum(length, piece))], width)
    if has_reductions:  # they were counted once, since they do not depend on that new axis
        work *= _VECTORS_PER_PIECE_OF_REDUCTIONS

    with parallel_for(b, size_of(outer) * pieces, work) as item, Vectors.open(b, width) as vectors:
        start = item % pieces * piece if outer else item * piece
        whole_vectors = sym.exact_quotient(length, width)
        if whole_vectors is None:
            count = define(b, sym.minimum(length - start, piece), "count")
        else:  # in a form that shows the loop to need no mask
            count = define(b, sym.minimum(whole_vectors - start // width, piece // width), "vectors") * width
        in_piece = tir.Rewriter({**spread(outer, item // pieces), last: start + column})
        _store_all(vectors, in_piece(nest.place), in_piece(nest.value), [column], count)


def _with_costly_terms_stored(vectors: Vectors, place: tir.Expr, value: tir.Expr, axis: sym.Var) -> tir.Expr:
    """If a row's reduction and its result need the same costly terms, compute those once.

    A softmax needs each exponential for the sum and again for the result. They are stored in the output,
    and the formula that is returned reads them from there.
    """
    needed = set(unconditional_nodes(value))
    for node in reductions(value):
        is_over_the_row = node.dims == (axis.extent,) and axis not in node.vars and len(node.args) == 1
        if node not in needed or not is_over_the_row:
            continue
        term = tir.substitute(node.args[0], {node.axes[0]: axis})
        is_costly = isinstance(term, tir.Prim) and term.op in MATH
        if is_costly and term in needed and term.dtype == place.dtype:
            _store_all(vectors, place, term, [axis])
            of_stored = tir.Reduce.make(node.op, (tir.substitute(place, {axis: node.axes[0]}),), node.axes)
            return tir.substitute(value, {term: place, node: of_stored})
    return value


def _store_all(
    vectors: Vectors, place: tir.Expr, value: tir.Expr, axes: Sequence[sym.Var], count: Dim | None = None
) -> None:
    """Store `value` for all values of `axes`, of which the last is vectorised. `count` limits the first."""
    if not axes:
        vectors.store(place, value)
        return
    value = vectors.hoisted(value, axes)

    def body(index: Dim) -> None:
        at = tir.Rewriter({axes[0]: index})
        _store_all(vectors, at(place), at(value), axes[1:])

    extent = tir.extent_of(axes[0]) if count is None else count
    if len(axes) > 1:
        scalar_loop(vectors.builder, extent, body)
    elif reductions(value):
        vectors.loop(extent, body)
    else:  # the cost is overstated, so that only the lightest bodies are unrolled
        vectors.loop(extent, body, 4 * cost(value) + SMALL_BODY)


def write_row(vectors: Vectors, nest: Nest) -> None:
    """Write all of a flattened nest on the thread that is running."""
    if not nest.axes or _rank_of_reduced_rows(nest) != len(nest.axes):
        _store_all(vectors, nest.place, nest.value, nest.axes)
        return
    # Each element is a reduction of its own, which runs along the lanes.
    node, *others = reductions(nest.value)
    is_alone = not others and _is_simple(node) and node in unconditional_nodes(nest.value)
    if is_alone and len(nest.axes) == 1 and sym.bounds(node.dims[0])[1] <= _MAX_BATCHED_TERMS:
        _batched_reductions(vectors, nest, node)
        return
    with vectors.builder.grid([tir.extent_of(axis) for axis in nest.axes]) as indices:
        at = tir.Rewriter(dict(zip(nest.axes, indices)))
        vectors.store(at(nest.place), at(nest.value))


def _batched_reductions(vectors: Vectors, nest: Nest, node: tir.Reduce) -> None:
    """Short reductions, such as the largest value of each block of 32.

    Combining each one's lanes would be most of the work, so as many as there are lanes share that step.
    """
    b, (axis,), width = vectors.builder, nest.axes, vectors.width
    partials = b.local((width, width), node.dtype, "partials")
    with b.loop(sym.ceildiv(tir.extent_of(axis), width)) as batch:
        count = define(b, sym.minimum(tir.extent_of(axis) - batch * width, width), "count")
        with b.loop(width) as position:
            partial = b.declare(tir.identity(node.op, node.dtype), "partial", varying=True)

            def add(k: Dim) -> None:
                term = tir.substitute(node.args[0], {axis: batch * width + position, node.axes[0]: k})
                b.assign(partial, accumulate(node.op, partial, term))

            with b.when(position < count):
                vectors.loop(node.dims[0], add, SMALL_BODY)
            b.store(partials, (position, vectors.lane), partial)
        totals = vectors.reduce_each(node.op, [partials[position, vectors.lane] for position in range(width)])
        at = tir.Rewriter({axis: batch * width + vectors.lane, node: totals})
        with b.when(vectors.lane < count):
            vectors.store(at(nest.place), at(nest.value))
