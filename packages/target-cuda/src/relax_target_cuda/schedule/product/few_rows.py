"""Products of a few rows. They use each weight once, so it goes from global memory straight to a register.

With weights that lie along the depth:              With weights that lie along the columns:

    a warp for each row and column:                     a block for each row and four vectors of columns:
        for each vector of this lane:                       for each k of this thread:
            sum += a[vector] . b[vector]                        sums += a[k] * b[k, vector]
        add up the lanes                                    add up the threads
        store the epilogue                                  store the epilogue

Neighbouring blocks take different rows of the same columns, so all but one find the weights in the L2 cache.
"""

from __future__ import annotations

from collections.abc import Callable

from relax import sym, tir
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block, power_of_two
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.schedule.product.matrices import Matrices
from relax_target_cuda.schedule.product.staging import Operand
from relax_target_cuda.schedule.vectors import Vectorizer, accumulated, width_for
from relax_target_cuda.statements import WARP

_THREADS_BY_WARPS, _THREADS_BY_BLOCKS = 128, 256
"""The threads of a block in the first nest and in the second. Both are estimates."""
_VECTORS_PER_STRIP = 4
"""The width of a block's columns in the second nest. It is 64 bytes, so no part of a memory sector is wasted,
and a narrow strip gives more blocks."""
_LOADS_IN_FLIGHT = 4
"""The loads of weights that a thread starts before it uses the first. An estimate: 32 warps then have 64 KB
under way, which is enough to cover the latency of a multiprocessor's share of the memory."""

AddTerms = Callable[[Block, dict[sym.Var, Dim], Dim, tir.Register], None]
"""Adds one item of the depth to a sum. It is given the batch, row and column, the item, and the sum."""


def schedule_few_rows(plan: Plan, matrices: Matrices, a: Operand, b: Operand, enabled: Dim) -> None:
    if not b.along_depth:
        _by_blocks(plan, matrices, a, b, enabled)
        return
    depth, dtype = tir.extent_of(matrices.depth), matrices.result.dtype
    width = width_for(depth, b.width)

    def add(block: Block, indices: dict[sym.Var, Dim], item: Dim, total: tir.Register) -> None:
        vector = Vectorizer(block, width)
        k = item * width + vector.element
        at = tir.Rewriter(indices | {b.outer: indices[matrices.column], a.depth: k, b.depth: k})
        term = vector(at(a.formula.astype(dtype) * b.formula.astype(dtype)))
        with vector.each_element():
            block.assign(total, accumulated("sum", total, term))

    by_warps(plan, matrices, enabled, depth // width, add)


def by_warps(plan: Plan, matrices: Matrices, enabled: Dim, items: Dim, add: AddTerms) -> None:
    """The first nest, for a depth of `items` items. With fewer than 32, a column gets a part of a warp."""
    batches, rows, columns, _ = matrices.sizes
    members = min(power_of_two(items), WARP) if isinstance(items, int) else WARP
    strip_columns = _THREADS_BY_WARPS // members
    strips = plan.size(sym.ceildiv(columns, strip_columns), "strips")
    with plan.phase("dot", batches * strips * rows * enabled, _THREADS_BY_WARPS) as block:
        batch, strip, row = block.coordinates(batch=batches, strip=strips, row=rows)
        member = block.name(block.thread % members, "member", members)
        # Shuffles need the whole warp, so groups past the end do the last column again, and store nothing.
        own = block.name(strip * strip_columns + block.thread // members, "own")
        column = block.name(sym.minimum(own, columns - 1), "column")
        indices = {matrices.batch: batch, matrices.row: row, matrices.column: column}
        total = block.declare(tir.const(0, matrices.result.dtype), "total")
        with block.strided_in_batches(items, member, members, _LOADS_IN_FLIGHT) as item:
            add(block, indices, item, total)
        block.all_reduce("sum", total, members)
        with block.only_if(sym.equal(member, 0), own < columns):
            _store_epilogue(block, matrices, indices, total)


def _by_blocks(plan: Plan, matrices: Matrices, a: Operand, b: Operand, enabled: Dim) -> None:
    """The second nest. Four neighbouring threads read one line of the strip, and the next four the next."""
    (batches, rows, columns, depth), dtype = matrices.sizes, matrices.result.dtype
    strip_columns, warps = _VECTORS_PER_STRIP * b.width, _THREADS_BY_BLOCKS // WARP
    strips = plan.size(sym.ceildiv(columns, strip_columns), "strips")
    with plan.phase("dot", batches * strips * rows * enabled, _THREADS_BY_BLOCKS) as block:
        batch, strip, row = block.coordinates(batch=batches, strip=strips, row=rows)
        indices, vector = {matrices.batch: batch, matrices.row: row}, Vectorizer(block, b.width)
        number = block.name(block.thread % _VECTORS_PER_STRIP, "vector", _VECTORS_PER_STRIP)
        first = block.name(strip * _VECTORS_PER_STRIP + number, "first") * b.width
        sums = block.local((b.width,), dtype, "sums")
        with vector.each_element():
            block.store(sums, vector.element, 0)
        line = block.name(block.thread // _VECTORS_PER_STRIP, "line")
        lines = _THREADS_BY_BLOCKS // _VECTORS_PER_STRIP
        with (
            block.only_if(first < columns),
            block.strided_in_batches(depth, line, lines, _LOADS_IN_FLIGHT) as k,
        ):
            at = tir.Rewriter(indices | {b.outer: first + vector.element, a.depth: k, b.depth: k})
            term = vector.inner()(at(a.formula.astype(dtype) * b.formula.astype(dtype)))
            with vector.each_element():
                block.store(sums, vector.element, accumulated("sum", sums[vector.element], term))

        # Add up the lanes that have the same columns, and then the warps through shared memory.
        partial = block.shared((warps, strip_columns), dtype, "partial")
        with vector.each_element():
            total = block.declare(sums[vector.element], "total")
            block.all_reduce("sum", total, WARP, apart=_VECTORS_PER_STRIP)
            with block.when(block.thread % WARP < _VECTORS_PER_STRIP):
                block.store(partial, (block.thread // WARP, number * b.width + vector.element), total)
        block.barrier()
        column = block.name(strip * strip_columns + block.thread, "column")
        with block.only_if(block.thread < strip_columns, column < columns):
            parts = [partial[warp, block.thread] for warp in range(warps)]
            _store_epilogue(block, matrices, indices | {matrices.column: column}, sum(parts[1:], parts[0]))


def _store_epilogue(block: Block, matrices: Matrices, indices: dict[sym.Var, Dim], total: tir.Expr) -> None:
    at = tir.Rewriter({**indices, matrices.result: total})
    Vectorizer(block).store(at(matrices.epilogue.place), at(matrices.epilogue.value))
