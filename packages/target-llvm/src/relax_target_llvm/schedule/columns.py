"""Long reductions across rows, as in a sum over the first axis or a vector times a matrix.

    parallel for each piece of a row of the result:
        totals[piece] = identity
        for each block of the terms:
            partial[piece] = identity
            for each term of the block:
                partial[piece] += term[piece]        # a vector loop along memory
            totals[piece] += partial[piece]
        result[piece] = epilogue(totals[piece])

The general schedule would walk down one vector of columns at a time, and use each cache line in part.
With the terms in the outer loop, memory is read in order.
"""

from __future__ import annotations

from relax import sym, tir
from relax.lowering import Nest, cost, reductions, size_of, spread, unconditional_nodes
from relax.sym import Dim
from relax_target_llvm.schedule.strides import is_contiguous
from relax_target_llvm.schedule.tasks import parallel_for
from relax_target_llvm.schedule.vectors import Vectors, accumulate
from relax_target_llvm.statements import define

_MAX_SHORT_COLUMN = 64
"""The longest reduction that is left to the general schedule. The lines of such a column stay in the cache
until the next vector needs them. An estimate."""
_MAX_COLUMNS_PER_PIECE = 1024
"""The most columns in a task. Its two rows of float32 totals then take 8 KiB, a quarter of a small L1."""
_TERMS_PER_PARTIAL_SUM = 1024
"""The terms that are added up apart from the total, so that rounding errors grow slowly. An estimate."""


def column_reduction(nest: Nest, width: int) -> tir.Reduce | None:
    """The one long reduction of a nest, if its loads run along the last axis of the result."""
    found = reductions(nest.value)
    if len(found) != 1 or not nest.axes or not len(found[0].args) == len(found[0].axes) == 1:
        return None
    if sym.bounds(tir.extent_of(nest.axes[-1]))[1] <= width:
        return None  # rows of one vector are read in order anyway, and their totals fit in a register
    node = found[0]
    is_long = sym.bounds(node.dims[0])[1] > _MAX_SHORT_COLUMN
    suits = is_long and node in set(unconditional_nodes(nest.value)) and is_contiguous(node, nest.axes[-1])
    return node if suits else None


def schedule_columns(b: tir.Builder, nest: Nest, node: tir.Reduce, width: int) -> None:
    """Write the loops of a flattened nest, whose `column_reduction` is `node`."""
    *outer, last = nest.axes
    length, terms = tir.extent_of(last), sym.maximum(node.dims[0], 0)

    # If there are fewer rows than threads, each row is cut so that every thread gets a piece.
    threads_per_row = sym.ceildiv(tir.THREADS, sym.maximum(size_of(outer), 1))
    vectors_per_thread = sym.ceildiv(length, threads_per_row * width)
    piece = define(b, sym.minimum(vectors_per_thread, _MAX_COLUMNS_PER_PIECE // width), "piece") * width
    pieces = define(b, sym.ceildiv(length, sym.maximum(piece, 1)), "pieces")
    assumed_terms = terms if tir.is_size(terms) else _MAX_SHORT_COLUMN
    work = piece // width * assumed_terms * (cost(node) + 2)  # a load and an addition beside each term

    with parallel_for(b, size_of(outer) * pieces, work) as item, Vectors.open(b, width) as vectors:
        first, row = define(b, item % pieces * piece, "first"), spread(outer, item // pieces)
        count = define(b, sym.minimum(length - first, piece), "count")
        totals = _reduce_piece(vectors, node, row, last, first, count)

        def finish(j: Dim) -> None:
            at = tir.Rewriter({**row, last: first + j, node: totals[j]})
            vectors.store(at(nest.place), at(nest.value))

        vectors.loop(count, finish)


def _reduce_piece(
    vectors: Vectors, node: tir.Reduce, row: dict[sym.Var, Dim], column: sym.Var, first: Dim, count: Dim
) -> tir.Buffer:
    """The values of `node` in one row, for `count` values of the axis `column` from `first` on."""
    b, (k,), identity = vectors.builder, node.axes, tir.identity(node.op, node.dtype)
    totals = b.local((_MAX_COLUMNS_PER_PIECE,), node.dtype, "totals")
    partial = b.local((_MAX_COLUMNS_PER_PIECE,), node.dtype, "partial")
    vectors.loop(count, lambda j: vectors.store(totals[j], identity))
    terms = define(b, sym.substitute(sym.maximum(node.dims[0], 0), row), "terms")
    with b.loop(sym.ceildiv(terms, _TERMS_PER_PARTIAL_SUM)) as block:
        done = block * _TERMS_PER_PARTIAL_SUM
        vectors.loop(count, lambda j: vectors.store(partial[j], identity))
        with b.loop(sym.minimum(terms - done, _TERMS_PER_PARTIAL_SUM)) as step:
            term = vectors.hoisted(tir.substitute(node.args[0], {**row, k: done + step}), [column])

            def add(j: Dim) -> None:
                term_there = tir.substitute(term, {column: first + j})
                vectors.store(partial[j], accumulate(node.op, partial[j], term_there))

            vectors.loop(count, add)
        vectors.loop(count, lambda j: vectors.store(totals[j], tir.combine(node.op, totals[j], partial[j])))
    return totals
