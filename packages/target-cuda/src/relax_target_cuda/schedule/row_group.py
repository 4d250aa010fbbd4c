"""How a group of threads passes over one row, in vectors.

A vector must start on a multiple of its size. A row of odd length starts anywhere, so it is covered with the
aligned vectors of the memory that it lies in. Only the two at its ends are taken element by element:

    memory   | . . . . | . . . . | . . . . | . . . . |
    row            x x   x x x x   x x x x   x
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relax import sym, tir
from relax.lowering import reductions, size_of, unconditional_nodes
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.vectors import Vectorizer, accumulated, full_width, is_contiguous, width_for
from relax_target_cuda.statements import WARP

_MIN_UNALIGNED_ROW = 4 * WARP
"""The shortest unaligned row that is read as vectors. A shorter one has not a vector for each lane."""

Visit = Callable[[Vectorizer, tir.Rewriter], None]
"""Writes the work on one vector or one element. The rewriter puts its indices into a formula."""


class RowGroup:
    """`members` neighbouring threads of a block, which share a row."""

    def __init__(self, block: Block, members: int) -> None:
        self.block, self.members = block, members
        self.member = block.name(block.thread % members, "member", members)

    def store(self, axes: Sequence[sym.Var], place: tir.Expr, value: tir.Expr) -> None:
        """Store `value` for all values of `axes`."""

        def visit(vector: Vectorizer, at: tir.Rewriter) -> None:
            vector.store(at(place), at(value))

        width = full_width(place.dtype)
        if (start := _unaligned_start(place, axes, width)) is None:
            self._aligned_pass(axes, width, visit)
        else:
            self._unaligned_pass(axes[0], start, Vectorizer(self.block, width), visit)

    def reduce(self, node: tir.Reduce) -> tir.Register:
        """The value of a reduction, in every thread of the group."""
        block, width = self.block, full_width(node.dtype)
        if (start := _unaligned_start(node.args[0], node.axes, width)) is not None:
            return self._reduce_unaligned(node, start, Vectorizer(block, width))
        total = block.declare(tir.identity(node.op, node.dtype), node.op)

        def visit(vector: Vectorizer, at: tir.Rewriter) -> None:
            term = vector(at(node.args[0]))
            with vector.each_element():
                block.assign(total, accumulated(node.op, total, term))

        self._aligned_pass(node.axes, width, visit)
        block.all_reduce(node.op, total, self.members)
        return total

    def _aligned_pass(self, axes: Sequence[sym.Var], most: int, visit: Visit) -> None:
        vector = Vectorizer(self.block, width_for(tir.extent_of(axes[-1]), most) if axes else 1)
        with self.block.strided(size_of(axes) // vector.width, self.member, self.members) as number:
            visit(vector, tir.Rewriter(vector.indices(axes, number)))

    def _unaligned_pass(self, axis: sym.Var, start: Dim, vector: Vectorizer, visit: Visit) -> None:
        """A pass over a row that begins at the offset `start` of its buffer."""
        block, length, width = self.block, tir.extent_of(axis), vector.width
        first = block.name(start // width, "first")
        with block.strided(sym.ceildiv(length + width - 1, width), self.member, self.members) as number:
            # An access adds `start` to this index again, which leaves an offset that is plainly aligned.
            left = (first + number) * width - start
            index = left + vector.element
            with block.when(sym.all_of([left >= 0, left + width <= length])):
                visit(vector, tir.Rewriter({axis: index}))
            with block.otherwise(), vector.each_element(), block.only_if(index >= 0, index < length):
                visit(Vectorizer(block), tir.Rewriter({axis: index}))

    def _reduce_unaligned(self, node: tir.Reduce, start: Dim, vector: Vectorizer) -> tir.Register:
        """Equal rows must give equal sums, wherever they start. So the order of additions must not move.

        Each element of each thread's vector has a total of its own. The start of the row then only rotates
        those totals among the threads. They are combined by folding the circle in half again and again: first
        across warps, then across lanes, and last across elements. That pairs them alike under any rotation.
        """
        block, op, element = self.block, node.op, vector.element
        totals = block.local((vector.width,), node.dtype, "totals")
        with vector.each_element():
            block.store(totals, element, tir.identity(op, node.dtype))

        def visit(part: Vectorizer, at: tir.Rewriter) -> None:
            term = part(at(node.args[0]))
            with part.each_element():
                block.store(totals, element, accumulated(op, totals[element], term))

        def across_lanes(value: tir.Expr) -> tir.Expr:
            with vector.each_element():
                total = block.declare(value, "total")
                block.all_reduce(op, total, WARP)
                block.store(totals, element, total)
            return _folded(op, [totals[each] for each in range(vector.width)])

        self._unaligned_pass(node.axes[0], start, vector, visit)
        if self.members == WARP:
            return block.declare(across_lanes(totals[element]), op)
        partial = block.shared((vector.width, self.members), node.dtype, "partial")
        result = block.shared((1,), node.dtype, "result")
        with vector.each_element():
            block.store(partial, (element, block.thread), totals[element])
        block.barrier()
        with block.when(block.thread < WARP):
            of_warps = [partial[element, first + block.thread] for first in range(0, self.members, WARP)]
            value = across_lanes(_folded(op, of_warps))
            with block.when(sym.equal(block.thread, 0)):
                block.store(result, 0, value)
        block.barrier()
        return block.declare(result[0], op)


def _folded(op: str, values: list[tir.Expr]) -> tir.Expr:
    """Combine the first half of the values with the second, until one is left."""
    while half := len(values) // 2:
        values = [tir.combine(op, a, b) for a, b in zip(values[:half], values[half:])]
    return values[0]


def _unaligned_start(expr: tir.Expr, axes: Sequence[sym.Var], width: int) -> Dim | None:
    """The offset at which `expr` begins to read a long, contiguous row, unless that is whole vectors."""
    if len(axes) != 1 or reductions(expr) or sym.bounds(tir.extent_of(axes[0]))[1] < _MIN_UNALIGNED_ROW:
        return None
    (axis,) = axes
    starts = [
        node.offset - axis
        for node in unconditional_nodes(expr)
        if isinstance(node, tir.Load) and is_contiguous(node, axis) and tir.FROM_DATA not in node.vars
    ]
    # An operand that all rows share, such as a norm's weight, is in the cache. The row's own data counts.
    start = min(starts, key=lambda start: isinstance(start, int), default=None)
    if start is None or all(width_for(size, width) == width for size in (start, tir.extent_of(axis))):
        return None
    return start
