"""The general schedule, which takes any formula: elementwise work, gathers, pooling, depthwise convolution.

    a thread for each vector of neighbouring results:
        evaluate the formula, with any reductions as plain loops
        store the vector

Neighbouring threads write neighbouring memory. In a transpose they would then read far apart, so it has a
nest of its own:

    a block for each square of 32 by 32 results:
        evaluate the square into shared memory, with a warp along the axis that the input is contiguous in
        store it from there, with a warp along the rows of the result
"""

from __future__ import annotations

from relax import sym, tir
from relax.lowering import Nest, reductions, size_of, spread
from relax.sym import Dim
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.schedule.vectors import Vectorizer, contiguity, full_width, width_for
from relax_target_cuda.statements import WARP

_THREADS = 128
"""The threads of a block. An estimate: small blocks spread a small tensor over more multiprocessors."""
_SQUARE = WARP
"""The side of a transposed square, so that a warp reads or writes one of its lines at once."""
_SQUARE_WARPS = 8
"""The warps that move one square, four lines each. An estimate. Shorter axes are not worth a square."""


def schedule_map(plan: Plan, nest: Nest, enabled: Dim = 1) -> None:
    """Write a flattened nest as a launch, which takes place if `enabled` is 1."""
    if (across := _transposed_axis(nest)) is not None:
        _transpose(plan, nest, across, enabled)
        return
    size, width = size_of(nest.axes), full_width(nest.place.dtype) if nest.axes else 1
    if len(nest.axes) > 1 or (nest.axes and reductions(nest.value)):
        within_rows = width_for(tir.extent_of(nest.axes[-1]), width)
        # Vectors that stay within a row serve all operands, so they are preferred even at half the width.
        if within_rows * 2 >= width or reductions(nest.value):
            width = within_rows
        else:
            nest = _as_one_row(nest)
    with plan.phase("map", sym.ceildiv(sym.ceildiv(size, width), _THREADS) * enabled, _THREADS) as block:
        number = block.name(block.number * _THREADS + block.thread, "vector")
        vector = Vectorizer(block, width)
        with block.when(number < size // width):
            at = tir.Rewriter(vector.indices(nest.axes, number))
            vector.store(at(nest.place), at(nest.value))
        if width > 1 and sym.exact_quotient(size, width) is None:
            # The thread after the last whole vector takes the remaining elements. Later threads find none.
            with block.otherwise(), block.loop(size - number * width, "tail") as element:
                at = tir.Rewriter({nest.axes[0]: number * width + element})
                Vectorizer(block).store(at(nest.place), at(nest.value))


def _as_one_row(nest: Nest) -> Nest:
    """The nest with a single axis, for rows that are no whole number of vectors.

    A vector may then span the end of a row. The result, and each operand that is laid out like it, is still
    moved as vectors. Other operands, such as a bias, work out the row and the column of each element.
    """
    flat = sym.Var("flat", extent=size_of(nest.axes))
    position = sym.ravel(nest.axes, [tir.extent_of(axis) for axis in nest.axes])
    laid_out_alike = {
        node: node.buffer[node.offset - position + flat]
        for node in tir.nodes(nest.place, nest.value)
        if isinstance(node, tir.Load) and sym.free_vars(node.offset - position).isdisjoint(nest.axes)
    }
    at = tir.Rewriter({**spread(nest.axes, flat), **laid_out_alike})
    place = at(nest.place)
    assert isinstance(place, tir.Load)
    return Nest((flat,), place, at(nest.value))


def _transposed_axis(nest: Nest) -> sym.Var | None:
    """The axis along which the loads are contiguous, if that is not the last, and both are long enough."""

    def is_long(axis: sym.Var) -> bool:
        return sym.bounds(tir.extent_of(axis))[1] >= _SQUARE_WARPS

    if len(nest.axes) < 2 or reductions(nest.value):
        return None
    *others, last = nest.axes
    if not is_long(last) or contiguity(nest.value, last) >= 0:
        return None
    contiguous = (axis for axis in reversed(others) if is_long(axis) and contiguity(nest.value, axis) > 0)
    return next(contiguous, None)


def _transpose(plan: Plan, nest: Nest, across: sym.Var, enabled: Dim) -> None:
    last, outer = nest.axes[-1], [axis for axis in nest.axes[:-1] if axis is not across]
    height, length = tir.extent_of(across), tir.extent_of(last)
    bands, columns = (plan.size(sym.ceildiv(extent, _SQUARE), "squares") for extent in (height, length))
    with plan.phase("transpose", size_of(outer) * bands * columns * enabled, _SQUARE_WARPS * WARP) as block:
        plane, band, column = block.coordinates(plane=size_of(outer), band=bands, column=columns)
        # With an odd pitch, the elements of a column lie in different banks of the shared memory.
        square = block.shared((_SQUARE, _SQUARE + 1), nest.place.dtype, "square")
        lane = block.name(block.thread % WARP, "lane", WARP)
        for reading in (True, False):
            with block.unrolled(_SQUARE // _SQUARE_WARPS) as step:
                line = step * _SQUARE_WARPS + block.thread // WARP
                i, j = (lane, line) if reading else (line, lane)
                indices = {across: band * _SQUARE + i, last: column * _SQUARE + j}
                at = tir.Rewriter(spread(outer, plane) | indices)
                place, value = (square[i, j], at(nest.value)) if reading else (at(nest.place), square[i, j])
                with block.only_if(indices[across] < height, indices[last] < length):
                    Vectorizer(block).store(place, value)
            if reading:
                block.barrier()
