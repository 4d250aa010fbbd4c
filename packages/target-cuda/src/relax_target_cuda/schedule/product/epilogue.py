"""Storing a tile of results. The *epilogue* is what a kernel does to each finished sum, such as a bias.

    for each vector of the tile that falls to this thread:
        read its sums from shared memory, apply the epilogue, and store the vector

A thread's own sums are scattered over the tile. Passing them through shared memory gives it neighbouring
ones, so that the stores and the epilogue's own loads are coalesced vectors.
"""

from __future__ import annotations

from collections.abc import Callable

from relax import sym, tir
from relax.lowering import Nest
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.product.staging import inside_of
from relax_target_cuda.schedule.vectors import Vectorizer, full_width, width_for

RESULT_PADDING = 4
"""The spare elements after each row of sums in shared memory. One vector moves the next row to other banks,
and keeps it aligned."""


def write_tile(
    block: Block,
    nest: Nest,
    corner: tuple[Dim, Dim, Dim],
    shape: tuple[int, int],
    result: tir.Register,
    read: Callable[[Dim, Dim], tir.Expr],
) -> None:
    """Write a tile of a nest over batch, rows and columns, in which `result` is `read(row, column)`."""
    batch, rows, columns = nest.axes
    vector = Vectorizer(block, width_for(tir.extent_of(columns), full_width(nest.place.dtype)))
    per_line = shape[1] // vector.width
    with block.strided(shape[0] * per_line, block.thread, block.threads, unroll=False) as item:
        line = block.name(item // per_line, "line", shape[0])
        number = block.name(item % per_line, "vector", per_line)
        row = block.name(corner[1] + line, "row")
        # The variable counts vectors, so that the column is plainly a multiple of their width.
        column = block.name(corner[2] // vector.width + number, "column") * vector.width
        with block.only_if(inside_of(rows, row, shape[0]), inside_of(columns, column, shape[1])):
            indices: dict[sym.Var, Dim] = {batch: corner[0], rows: row, columns: column + vector.element}
            at = tir.Rewriter({**indices, result: read(line, number * vector.width + vector.element)})
            vector.store(at(nest.place), at(nest.value))
