"""Multiplying two tiles in shared memory into sums in registers, with FMA or on the tensor cores.

    for each few elements of the tiles' depth:
        a, b = this thread's parts of the two tiles      # into registers
        for each of its rows and each of its columns:
            sums[row, column] += a[row] . b[column]

Each value that a thread reads serves a whole row or column of its sums, so shared memory can keep up.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_cuda.instructions import BY_OPERANDS, DEPTH_BYTES, MatrixInstruction
from relax_target_cuda.machine import Machine
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.product.epilogue import RESULT_PADDING
from relax_target_cuda.schedule.product.staging import Tile, unwidened
from relax_target_cuda.schedule.vectors import full_width
from relax_target_cuda.statements import WARP, Copy, LoadMatrices, Mma

SUM_TYPES = ("float32", "float64", "int32", "uint32", "int64", "uint64")
"""The types that products can be summed in."""
SQUARE = 16
"""The side of the squares that the tensor cores work on. `mma.sync` gives half of one, 16 by 8 sums."""
_MAX_UNROLLED_STEPS = 8
"""The most steps of the depth that are unrolled. With more, ptxas loads so far ahead that it spills."""


class Product(ABC):
    """The sums of `a` times `b`, which start at zero, spread over the registers of a block's threads.

    With several `slices`, the threads are split into that many groups. Each group has all the sums, over its
    own part of the depth. `down` fixes among how many threads or warps the rows are divided.
    """

    rows: int
    """How many rows a thread has sums of."""
    row_members: int
    """How many neighbouring threads share each of those rows."""

    def __init__(
        self,
        block: Block,
        a: Tile,
        b: Tile,
        slices: int = 1,
        down: int | None = None,
    ) -> None:
        self.block, self.a, self.b, self.slices, self._down = block, a, b, slices, down
        self.slice_threads = block.threads // slices
        self.slice = block.name(block.thread // self.slice_threads, "slice", slices)
        self.sums = block.local((a.outer * b.outer // self.slice_threads,), self._sum_type(), "sums")
        self._arrange()
        with block.unrolled(int(self.sums.size)) as number:
            block.store(self.sums, number, 0)

    def _sum_type(self) -> str:
        return dtypes.arithmetic(self.a.buffer.dtype)

    @abstractmethod
    def _arrange(self) -> None:
        """Decide which sums are this thread's."""

    @abstractmethod
    def position(self, number: Dim) -> tuple[Dim, Dim]:
        """The row and the column in the tile of `sums[number]`."""

    @abstractmethod
    def _number(self, row: Dim, column: Dim) -> Dim:
        """The index in `sums` for a row and a column, each counted among this thread's own."""

    @abstractmethod
    def accumulate(self, stage: Dim = 0, b_stage: Dim | None = None) -> None:
        """Add the product of the tiles in a stage, which for `b` may be another."""

    @contextmanager
    def in_row(self, row: Dim) -> Iterator[Dim]:
        """A loop over the indices in `sums` of one of this thread's rows."""
        with self.block.unrolled(int(self.sums.size) // self.rows) as column:
            yield self._number(row, column)

    def _grid(self, members: int) -> tuple[int, int]:
        """How many threads or warps to put down the tile, and how many across.

        The part of each should be nearly square, since that has the most sums for each operand it loads.
        """
        if self._down:
            return self._down, members // self._down
        down = 1
        while down < members and self.a.outer // down >= 2 * (self.b.outer * down // members):
            down *= 2
        return down, members // down

    @contextmanager
    def _steps(self, step: int) -> Iterator[Dim]:
        """A loop over this slice's part of the depth, `step` elements at a time."""
        share = self.a.depth // self.slices
        count = share // step
        batch = count if count <= _MAX_UNROLLED_STEPS else math.gcd(count, _MAX_UNROLLED_STEPS // 2)
        with self.block.loop(count // batch, "steps") as outer, self.block.unrolled(batch, "k") as inner:
            yield self.slice * share + (outer * batch + inner) * step

    def to_shared_memory(self) -> tir.Buffer:
        """All threads' sums, by slice, row and column. They take over the memory of the operands' tiles."""
        block, shape = self.block, (self.slices, self.a.outer, self.b.outer + RESULT_PADDING)
        block.barrier()
        result = block.shared(shape, self.sums.dtype, "result")
        with block.unrolled(int(self.sums.size)) as number:
            block.store(result, (self.slice, *self.position(number)), self.sums[number])
        block.barrier()
        return result


class ScalarProduct(Product):
    """With FMA. Each thread has a small tile of sums, and reads its operands from shared memory as vectors.

    In the methods, `side` is 0 for `a` and the rows, and 1 for `b` and the columns.
    """

    def _arrange(self) -> None:
        self._members = self._grid(self.slice_threads)
        places = sym.unravel(self.block.thread % self.slice_threads, self._members)
        self._places = [self.block.name(i, name, n) for i, name, n in zip(places, "yx", self._members)]
        self._counts = self.a.outer // self._members[0], self.b.outer // self._members[1]
        self._step = full_width(self.sums.dtype)
        self.rows, self.row_members = self._counts[0], self._members[1]

    def _number(self, row: Dim, column: Dim) -> Dim:
        return row * self._counts[1] + column

    def _adjacent(self, side: int) -> int:
        """How many of a thread's rows or columns are neighbours: a vector's worth, if one load has them."""
        return 1 if (self.a, self.b)[side].along_depth else min(self._step, self._counts[side])

    def _outer(self, side: int, number: Dim) -> Dim:
        """The place in the tile of one of this thread's rows or columns.

        Those of neighbouring threads are interleaved, so that a warp's loads fall in different banks.
        """
        adjacent = self._adjacent(side)
        return (number // adjacent * self._members[side] + self._places[side]) * adjacent + number % adjacent

    def position(self, number: Dim) -> tuple[Dim, Dim]:
        return self._outer(0, number // self._counts[1]), self._outer(1, number % self._counts[1])

    def _read(self, side: int, depth: Dim, stage: Dim) -> tir.Buffer:
        """This thread's rows or columns for one step, in registers and in the order of the tile."""
        block, tile = self.block, (self.a, self.b)[side]
        count, adjacent = self._counts[side], self._adjacent(side)
        shape = (count, self._step) if tile.along_depth else (self._step, count)
        values = block.local(shape, self.sums.dtype, "ab"[side])
        with block.unrolled(count // adjacent) as i:
            outer = self._outer(side, i * adjacent)
            if tile.along_depth:
                block.emit(Copy(values[i, 0], tile.at(outer, depth, stage), self._step))
            else:
                with block.unrolled(self._step) as k:
                    block.emit(Copy(values[k, i * adjacent], tile.at(outer, depth + k, stage), adjacent))
        return values

    def accumulate(self, stage: Dim = 0, b_stage: Dim | None = None) -> None:
        block, (rows, columns) = self.block, self._counts
        with self._steps(self._step) as depth:
            a, b = self._read(0, depth, stage), self._read(1, depth, stage if b_stage is None else b_stage)
            with block.unrolled(self._step) as k, block.unrolled(rows) as i, block.unrolled(columns) as j:
                left = a[i, k] if self.a.along_depth else a[k, i]
                right = b[j, k] if self.b.along_depth else b[k, j]
                number = self._number(i, j)
                block.store(self.sums, number, tir.fma(left, right, self.sums[number]))


class TensorProduct(Product):
    """With `mma.sync`. Each warp has a tile of sums, in squares that take two instructions for each step.

    The instruction fixes which lane holds what. The operand of a square is 16 rows of 32 bytes. It has four
    quarters, of 8 rows and 16 bytes, and each lane holds one word of each: these are its *fragment*. Lane
    `4 * g + t` has word `t` of row `g`. Of each 16 by 8 sums, it has the columns `2 * t` and `2 * t + 1` of
    the rows `g` and `g + 8`.
    """

    @property
    def _instruction(self) -> MatrixInstruction:
        return BY_OPERANDS[self.a.buffer.dtype, self.b.buffer.dtype]

    def _sum_type(self) -> str:
        return self._instruction.sums

    def _arrange(self) -> None:
        block, warps = self.block, self._grid(self.slice_threads // WARP)
        self._squares = [tile.outer // SQUARE // count for tile, count in zip((self.a, self.b), warps)]
        places = sym.unravel(block.thread % self.slice_threads // WARP, warps)
        self._starts = [
            block.name(place, "warp", count) * SQUARE * squares
            for place, count, squares in zip(places, warps, self._squares)
        ]
        self._lane = block.name(block.thread % WARP, "lane", WARP)
        self._step = DEPTH_BYTES // dtypes.itemsize(self.a.buffer.dtype)
        self.rows, self.row_members = self._squares[0] * 2, 4

    @property
    def _sums_shape(self) -> tuple[int, ...]:
        """The order of `sums`: by square down, by 8 columns across, by upper or lower row, and by column."""
        return self._squares[0], self._squares[1] * 2, 2, 2

    def _number(self, row: Dim, column: Dim) -> Dim:
        return sym.ravel((row // 2, column // 2, row % 2, column % 2), self._sums_shape)

    def position(self, number: Dim) -> tuple[Dim, Dim]:
        down, across, lower, odd = sym.unravel(number, self._sums_shape)
        row, column = position_in_mma(self._lane, lower, odd)
        return self._starts[0] + down * SQUARE + row, self._starts[1] + across * 8 + column

    def _read(self, side: int, depth: Dim, stage: Dim) -> tir.Buffer:
        """This lane's fragment of each of the warp's squares of `a` (`side` 0) or `b` (1), for one step."""
        block, tile, lane = self.block, (self.a, self.b)[side], self._lane
        fragments = block.local((self._squares[side], 4), "uint32", "ab"[side])

        def element(quarter: Dim, outer: Dim, k: Dim) -> tir.Expr:
            # The quarters of `a` go down first. Those of `b` go along the depth, for one instruction takes
            # the first two, and the next one the others.
            further, deeper = (quarter // 2, quarter % 2) if side else (quarter % 2, quarter // 2)
            start = self._starts[side] + square * SQUARE + further * 8
            return tile.at(start + outer, depth + deeper * (self._step // 2) + k, stage)

        with block.unrolled(self._squares[side]) as square:
            if tile.buffer.dtype == "float32":
                with block.unrolled(4) as quarter:
                    rounded = tir.Prim.make("to_tf32", "uint32", element(quarter, lane // 4, lane % 4))
                    block.store(fragments, (square, quarter), rounded)
            else:
                # Eight lanes name the eight lines of each quarter, and `ldmatrix` hands out their words.
                line = (lane % 8, 0) if tile.along_depth else (0, lane % 8)
                address = element(lane // 8, *line)
                block.emit(LoadMatrices(fragments[square, 0], address, transposed=not tile.along_depth))
        return fragments

    def _multiply(self, a: tir.Buffer, b: tir.Buffer) -> None:
        block, (down, across) = self.block, self._squares
        with block.unrolled(down) as i, block.unrolled(across) as j, block.unrolled(2) as half:
            sums = self.sums[sym.ravel((i, j * 2 + half, 0, 0), self._sums_shape)]
            block.emit(Mma(self._instruction, sums, a[i, 0], b[j, half * 2]))

    def accumulate(self, stage: Dim = 0, b_stage: Dim | None = None) -> None:
        with self._steps(self._step) as depth:
            a, b = self._read(0, depth, stage), self._read(1, depth, stage if b_stage is None else b_stage)
            self._multiply(a, b)

    def accumulate_sums(self, first: Product, stage: Dim) -> None:
        """Add a product whose operand `a` is the sums of the product `first`, rounded to 16 bits.

        They need not leave the registers: the eight sums that a lane has of a square are just the elements of
        its fragment of that square. Each warp must have one row of squares in both products.
        """
        block, dtype = self.block, self.a.buffer.dtype
        with self._steps(self._step) as depth:
            a = block.local((1, 4), "uint32", "a")
            with block.unrolled(4) as quarter:
                pair = (first.sums[depth // 2 + quarter * 2 + odd].astype(dtype) for odd in (0, 1))
                low, high = (tir.reinterpret(half, "uint16").astype("uint32") for half in pair)
                block.store(a, (0, quarter), low | high << 16)
            self._multiply(a, self._read(1, depth, stage))


def position_in_mma(lane: Dim, lower: Dim, odd: Dim) -> tuple[Dim, Dim]:
    """The row and the column of one of the four sums that a lane has among 16 by 8."""
    return lower * 8 + lane // 4, lane % 4 * 2 + odd


def choose_product(machine: Machine, *factors: tir.Expr) -> tuple[type[Product], list[tir.Expr]]:
    """How to multiply these factors, and each in the type that its tiles then have.

    The tensor cores take the factors in the types that they are stored in, if they can, and else as they are.
    """
    for first, *others in (map(unwidened, factors), factors):
        if all(machine.multiplies(first.dtype, other.dtype) for other in others):
            return TensorProduct, [first, *others]
    return ScalarProduct, list(factors)
