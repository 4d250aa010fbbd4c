"""Bringing tiles of a matrix product's operands into shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.runs import Run, full_width, is_conditional, is_vector, walks, width_for
from relax_target_cuda.statements import VECTOR_BYTES, Copy

_SMALLEST_COPY = 4
"""The fewest bytes that the hardware copies in the background."""


def _is_copy(expr: tir.Expr, lane: Dim) -> bool:
    """Whether a run of `expr` is adjacent memory or a constant, whichever way its conditions go."""
    if is_conditional(expr) and lane not in expr.args[0].vars:
        return all(_is_copy(side, lane) for side in expr.args[1:])
    return isinstance(expr, tir.Const) or is_vector(expr, lane)


@dataclass(frozen=True)
class Operand:
    """A matrix given by a formula in `outer`, its row or column of the product, and `depth`.

    Its tiles keep the order of its memory, where runs of `width` lie along the depth or else across it.
    """

    formula: tir.Expr
    outer: sym.Var
    depth: sym.Var
    along_depth: bool
    width: int

    @staticmethod
    def of(formula: tir.Expr, outer: sym.Var, depth: sym.Var) -> Operand:
        for axis in (depth, outer):
            width = width_for(tir.extent_of(axis), full_width(formula.dtype))
            lane = sym.Var("lane", extent=width)
            if width > 1 and _is_copy(tir.substitute(formula, {axis: sym.Var("run") * width + lane}), lane):
                return Operand(formula, outer, depth, axis is depth, width)
        return Operand(formula, outer, depth, walks(formula, outer) <= max(walks(formula, depth), 0), 1)

    def given(self, indices: Mapping[sym.Var, Dim]) -> Operand:
        return replace(self, formula=tir.substitute(self.formula, indices))


class Tile:
    """Room in shared memory for `stages` tiles of `outer` by `depth` elements."""

    def __init__(
        self, block: Block, name: str, dtype: str, outer: int, depth: int, along_depth: bool, stages: int = 1
    ) -> None:
        self.block, self.along_depth, self.outer, self.depth = block, along_depth, outer, depth
        self.lines, self.length = (outer, depth) if along_depth else (depth, outer)
        # The padding makes the lines that a warp reads at once start in different banks.
        padding = VECTOR_BYTES // dtypes.itemsize(dtype) if along_depth else 8
        self.buffer = block.shared((stages, self.lines, self.length + padding), dtype, name)

    def at(self, outer: Dim, depth: Dim, stage: Dim = 0) -> tir.Expr:
        return self.buffer[stage, outer, depth] if self.along_depth else self.buffer[stage, depth, outer]

    def fetch(self, operand: Operand, outer: Dim, depth: Dim, stage: Dim = 0) -> None:
        """Start filling a stage with the tile whose corner is at these indices. Past the ends it is zero."""
        block, run = self.block, Run(self.block, operand.width)
        runs = self.length // run.width
        with block.shared_out(self.lines * runs, block.thread, block.threads) as item:
            line, start = block.name(item // runs, "line", self.lines), block.name(item % runs, "run", runs)
            fast, slow = (
                (operand.depth, operand.outer) if self.along_depth else (operand.outer, operand.depth)
            )
            corner = {operand.outer: outer, operand.depth: depth}
            first, across = (
                block.name(corner[fast] // run.width + start, fast.name),
                block.name(corner[slow] + line, slow.name),
            )
            tiled = {operand.outer: self.outer, operand.depth: self.depth}
            inside = [
                index < tir.extent_of(axis)
                for axis, index in ((fast, first * run.width), (slow, across))
                if sym.exact_quotient(tir.extent_of(axis), tiled[axis]) is None
            ]
            value = tir.substitute(operand.formula, {fast: first * run.width + run.lane, slow: across})
            place = self.buffer[stage, line, start * run.width + run.lane]
            _move(run, place, tir.if_then_else(sym.all_of(inside), value, tir.const(0, value.dtype)))


def _move(run: Run, place: tir.Expr, value: tir.Expr) -> None:
    block = run.block
    if is_conditional(value) and run.lane not in value.args[0].vars:
        with block.when(value.args[0]):
            _move(run, place, value.args[1])
        with block.otherwise():
            _move(run, place, value.args[2])
        return
    adjacent = isinstance(value, tir.Load) and (run.width == 1 or is_vector(value, run.lane))
    if adjacent and run.width * dtypes.itemsize(value.dtype) >= _SMALLEST_COPY:
        block.emit(Copy(run.first(place), run.first(value), run.width, background=True))
    else:
        run.inner().store(place, value)
