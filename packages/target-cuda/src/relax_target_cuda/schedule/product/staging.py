"""Bringing tiles of a product's operands into shared memory.

    for each vector of the tile that falls to this thread:
        if it is a plain copy of memory:   start `cp.async`, which writes zeros past the ends of the matrix
        otherwise:                         evaluate the operand's formula, and store that

`cp.async` goes on in the background and needs no registers, so it is used wherever it can be.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.vectors import Vectorizer, contiguity, is_conditional, is_vector, width_for
from relax_target_cuda.statements import VECTOR_BYTES, Fetch

_MIN_ASYNC_BYTES = 4
"""The fewest bytes that `cp.async` can copy."""
_BAND = 8
"""The rows of tiles in one band. The hundred or so blocks that run at one time then cover a rough square,
which needs the fewest operands in the L2 cache. An estimate."""


def unwidened(expr: tir.Expr) -> tir.Expr:
    """What `expr` is before a cast that only gives it 32 bits."""
    if not isinstance(expr, tir.Prim) or expr.op != "cast":
        return expr
    source = expr.args[0].dtype
    widening = (expr.dtype, dtypes.is_float(source), dtypes.itemsize(source))
    return expr.args[0] if widening in (("float32", True, 2), ("int32", False, 1)) else expr


def vector_width(expr: tir.Expr) -> int:
    """How many elements of an operand one load can bring, in the type that it is stored in."""
    return VECTOR_BYTES // dtypes.itemsize(unwidened(expr).dtype)


def tile_in_bands(block: Block, number: Dim, down: Dim, across: Dim) -> tuple[Dim, Dim]:
    """The row and the column of the tile with this number, among `down` by `across` tiles.

    The rows of tiles are grouped into bands. Numbers go down each column of a band, and then across it.
    """
    if sym.bounds(down)[1] <= _BAND:
        return block.name(number % down, "i"), block.name(number // down, "j")
    top = block.name(number // (across * _BAND), "band") * _BAND
    within = block.name(number % (across * _BAND), "within")
    height = block.name(sym.minimum(down - top, _BAND), "height")  # the last band may be lower
    return block.name(top + within % height, "i", down), block.name(within // height, "j", across)


def inside_of(axis: sym.Var, index: Dim, tile: int) -> sym.Truth:
    """Whether an index in a tile is one of `axis`. It always is if whole tiles make up the axis."""
    return sym.exact_quotient(tir.extent_of(axis), tile) is not None or index < tir.extent_of(axis)


def _is_copy(expr: tir.Expr, element: Dim) -> bool:
    """Whether `expr` is a vector in memory or a constant, whichever way its conditions go."""
    if is_conditional(expr) and element not in expr.args[0].vars:
        return all(_is_copy(side, element) for side in expr.args[1:])
    return isinstance(expr, tir.Const) or is_vector(unwidened(expr), element)


@dataclass(frozen=True)
class Operand:
    """A matrix given by a formula in `outer`, its row or column of the product, and `depth`.

    It is loaded in vectors of `width` elements, which lie along the depth or else along `outer`. Its tiles in
    shared memory keep that order.
    """

    formula: tir.Expr
    outer: sym.Var
    depth: sym.Var
    along_depth: bool
    width: int

    @staticmethod
    def of(formula: tir.Expr, outer: sym.Var, depth: sym.Var, needs_depth: bool = False) -> Operand:
        """Find the axis with vectors. With `needs_depth` the tiles lie along the depth at any cost."""
        for axis in (depth,) if needs_depth else (depth, outer):
            width = width_for(tir.extent_of(axis), vector_width(formula))
            element = sym.Var("element", extent=width)
            any_vector = tir.substitute(formula, {axis: sym.Var("vector") * width + element})
            if width > 1 and _is_copy(unwidened(any_vector), element):
                return Operand(formula, outer, depth, axis is depth, width)
        # Without vectors, neighbouring threads should still read neighbouring elements.
        along_depth = needs_depth or contiguity(formula, outer) <= max(contiguity(formula, depth), 0)
        return Operand(formula, outer, depth, along_depth, 1)

    @property
    def axes_in_memory(self) -> tuple[sym.Var, sym.Var]:
        """The two axes, with the one that the vectors lie along last."""
        return (self.outer, self.depth) if self.along_depth else (self.depth, self.outer)

    def given(self, indices: Mapping[sym.Var, Dim]) -> Operand:
        """The matrix at these values of its other indices, such as the batch."""
        return replace(self, formula=tir.substitute(self.formula, indices))


class Tile:
    """Shared memory for `stages` tiles of `outer` by `depth` elements. Each is `lines` lines of `length`.

    With no stages it takes no memory, and only describes an operand that stays in registers.
    """

    def __init__(
        self, block: Block, name: str, dtype: str, outer: int, depth: int, along_depth: bool, stages: int = 1
    ) -> None:
        self.block, self.along_depth, self.outer, self.depth = block, along_depth, outer, depth
        self.lines, self.length = (outer, depth) if along_depth else (depth, outer)
        # The padding makes the lines that a warp reads at once start in different banks. Along the depth it
        # reads 16 bytes of each line, and across it 8 elements.
        padding = VECTOR_BYTES // dtypes.itemsize(dtype) if along_depth else 8
        self.buffer = block.shared((stages, self.lines, self.length + padding), dtype, name)

    @staticmethod
    def of(block: Block, name: str, operand: Operand, outer: int, depth: int, stages: int) -> Tile:
        return Tile(block, name, operand.formula.dtype, outer, depth, operand.along_depth, stages)

    def at(self, outer: Dim, depth: Dim, stage: Dim = 0) -> tir.Expr:
        return self.buffer[stage, outer, depth] if self.along_depth else self.buffer[stage, depth, outer]

    def fetch(self, operand: Operand, outer: Dim, depth: Dim, stage: Dim = 0) -> None:
        """Start filling a stage with the tile whose corner is at these indices. Past the ends it is zero."""
        block, vector = self.block, Vectorizer(self.block, math.gcd(operand.width, self.length))
        (slow, fast), per_line = operand.axes_in_memory, self.length // vector.width
        top, left = (outer, depth) if self.along_depth else (depth, outer)
        with block.strided(self.lines * per_line, block.thread, block.threads) as item:
            line = block.name(item // per_line, "line", self.lines)
            number = block.name(item % per_line, "vector", per_line)
            row = block.name(top + line, slow.name)
            # The variable counts vectors, so that the column is plainly a multiple of their width.
            column = block.name(left // vector.width + number, fast.name) * vector.width
            inside = inside_of(slow, row, self.lines), inside_of(fast, column, self.length)
            value = tir.substitute(operand.formula, {slow: row, fast: column + vector.element})
            place = self.buffer[stage, line, number * vector.width + vector.element]
            _move(vector, place, tir.if_then_else(sym.all_of(inside), value, tir.const(0, value.dtype)))


def _move(vector: Vectorizer, place: tir.Expr, value: tir.Expr) -> None:
    """Store `value` in shared memory, in the background if it is a load or else zero."""
    block, source, wanted = vector.block, value, tir.const(True)
    # `cp.async` takes one flag for "this load, or zeros", which can stand for several nested conditions. The
    # address and all conditions are then worked out regardless, so none of them may read memory.
    while (
        is_conditional(source)
        and source.args[2] is tir.const(0, source.dtype)
        and not source.args[0].reads
        and tir.FROM_DATA not in source.vars
        and vector.element not in source.args[0].vars
    ):
        wanted, source = wanted & source.args[0], source.args[1]
    is_load = isinstance(source, tir.Load) and (vector.width == 1 or is_vector(source, vector.element))
    if is_load and vector.width * dtypes.itemsize(source.dtype) >= _MIN_ASYNC_BYTES:
        block.emit(Fetch(vector.first(place), vector.first(source), vector.width, wanted))
    elif is_conditional(value) and vector.element not in value.args[0].vars:
        with block.when(value.args[0]):
            _move(vector, place, value.args[1])
        with block.otherwise():
            _move(vector, place, value.args[2])
    else:
        vector.inner().store(place, value)
