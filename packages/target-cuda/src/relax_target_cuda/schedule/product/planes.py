"""Quantised weights, laid out again at compile time so that a thread decodes four with a few instructions.

A weight is `level * scale + offset`. A format's own blocks are not aligned, and each orders the bits of its
levels differently. So its formula is evaluated once, and all formats are stored in the same *bit planes*.

A plane holds 1, 2, 4 or 8 bits of every level, so that levels of 5 bits take one plane of 4 and one of 1.
A *group* is 32 neighbouring weights, and a *quad* is four of them. In a plane of 4 bits, a group takes four
words, and one shift and one mask give a quad with a weight in each byte, as `dp4a` and `mma.sync` want it:

    the low  halves of the bytes of word 0: weights  0 to  3      of word 1: weights  4 to  7      ...
    the high halves of the bytes of word 0: weights 16 to 19      of word 1: weights 20 to 23      ...

In general, quad `q` of a plane of `b` bits lies in word `q % b`, from bit `q // b * b` of each byte on.
Scales keep the types that the format has them in, so the weights take hardly more room than before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from relax import dtypes, formats, sym, te, tir
from relax.sym import Dim
from relax.te import Array
from relax_target_cuda.schedule.plan import Plan

GROUP = 32
"""The depth of one `mma.sync` on bytes. The blocks of most formats are multiples of it."""
QUAD = 4
EACH_BYTE = 0x01010101
"""A byte times this is a word with that byte in all four places."""
_PLANES = {1: (1,), 2: (2,), 3: (4,), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (8,), 8: (8,)}
"""For the bits of a level, those of each plane."""
_MAX_LOOKUP_LEVELS = 16
"""The most unevenly spaced levels that are stored as indices. `look_up` has a table of 16 bytes."""
_MIN_PERIOD = GROUP // 2
"""The fewest neighbouring weights that must share a scale. Half of a group is one register of a fragment."""


def is_constant_over(expr: tir.Expr, depth: sym.Var, count: int) -> bool:
    """Whether `expr` is the same for each `count` neighbours along `depth`."""
    within = sym.Var("within", extent=count)
    return within not in tir.substitute(expr, {depth: sym.Var("group") * count + within}).vars


def _word(value: int) -> tir.Expr:
    return tir.const(value, "uint32")


def _is_looked_up(levels: Sequence[int]) -> bool:
    """Whether the planes hold indices into `levels`. Two entries are the bounds of a plain range."""
    return 2 < len(levels) <= _MAX_LOOKUP_LEVELS


@dataclass(frozen=True)
class _Plane:
    """Turns rows of levels into the words of one plane, which has `bits` bits from the bit `lowest` on.

    What is stored of a level is its distance from the least one, or its index among those that are looked up.
    """

    levels: tuple[int, ...]
    lowest: int
    bits: int

    def __call__(self, levels: Array) -> Array:
        if self.bits == 8:
            fields: Array = levels.astype(np.int8).view(np.uint8)
        else:
            whole = (
                np.searchsorted(self.levels, levels)
                if _is_looked_up(self.levels)
                else levels - self.levels[0]
            )
            fields = whole.astype(np.uint8) >> self.lowest & (1 << self.bits) - 1
        quads = np.ascontiguousarray(fields).view("<u4").reshape(len(levels), -1, 8 // self.bits, self.bits)
        shifts = np.arange(0, 8, self.bits, dtype=np.uint32)[:, None]
        words: Array = np.bitwise_or.reduce(quads << shifts, axis=2)
        return words


@dataclass(frozen=True)
class Weights:
    """A matrix in bit planes. `planes` has the words of each row, by the plane's number of bits.

    `scale` and `offset` are formulas in `row` and `depth`.
    """

    row: sym.Var
    depth: sym.Var
    levels: tuple[int, ...]
    planes: dict[int, tir.Buffer]
    scale: tir.Expr
    offset: tir.Expr | None

    @property
    def period(self) -> int:
        """How many weights of a group share their scale and offset: all, or half of them."""
        parts = [self.scale] if self.offset is None else [self.scale, self.offset]
        return GROUP if all(is_constant_over(part, self.depth, GROUP) for part in parts) else _MIN_PERIOD

    def at(self, part: tir.Expr, row: Dim, k: Dim) -> tir.Expr:
        """The scale or the offset of one weight."""
        return tir.substitute(part, {self.row: row, self.depth: k})

    def quad(self, number: Dim, read: Callable[[int, Dim], tir.Expr]) -> tir.Expr:
        """Four levels of a group as signed bytes. `read(bits, position)` is its word of that plane."""
        if 8 in self.planes:
            return read(8, number)
        fields, lowest = _word(0), 0
        for bits in self.planes:
            shifted = read(bits, number % bits) >> tir.cast(number // bits * bits, "uint32")
            field = shifted & _word(((1 << bits) - 1) * EACH_BYTE)
            fields, lowest = fields | field << _word(lowest) if lowest else field, lowest + bits
        if _is_looked_up(self.levels):
            table = np.pad(np.array(self.levels, np.int8), (0, _MAX_LOOKUP_LEVELS - len(self.levels)))
            return tir.Prim.make("look_up", "uint32", fields, *map(_word, table.view("<u4").tolist()))
        if self.levels[0] == 0:
            return fields
        # Add the least level to all four bytes at once. With 128 added too, each sum lies between 0 and 255,
        # and so leaves its neighbour alone. Flipping the top bit takes the 128 away again.
        return tir.as_expr(fields + _word((128 + self.levels[0]) * EACH_BYTE) ^ _word(128 * EACH_BYTE))

    def element(self, row: Dim, k: Dim) -> tir.Expr:
        """One weight as a float."""
        quad = self.quad(k // QUAD % 8, lambda bits, at: self.planes[bits][row, k // GROUP * bits + at])
        weight = byte_of(quad, k % QUAD).astype("float32") * self.at(self.scale, row, k)
        return tir.as_expr(weight if self.offset is None else weight + self.at(self.offset, row, k))


def byte_of(quad: tir.Expr, position: Dim) -> tir.Expr:
    return tir.cast(quad >> tir.cast(position * 8, "uint32"), "int8")


def _stored(plan: Plan, expr: tir.Expr, level: tir.Expr, row: sym.Var, depth: sym.Var) -> tir.Expr:
    """A scale or an offset, which no longer reads the format's blocks, so that those can be dropped.

    Each number in it gets a buffer of its own. The arithmetic on them stays in the formula, since a product
    of two narrow numbers would take more room than they do.
    """
    if expr.reads.isdisjoint(level.reads):
        return expr
    if isinstance(expr, tir.Prim) and dtypes.is_float(expr.dtype):
        widens = expr.op == "cast" and dtypes.itemsize(expr.args[0].dtype) < dtypes.itemsize(expr.dtype)
        if widens or expr.op in ("add", "sub", "mul", "neg"):
            return tir.substitute(expr, {arg: _stored(plan, arg, level, row, depth) for arg in expr.args})
    length = int(tir.extent_of(depth))
    periods = (  # one value is stored for the longest run of weights that share it
        n for n in (length, 256, 128, 64, GROUP) if length % n == 0 and is_constant_over(expr, depth, n)
    )
    period = next(periods, _MIN_PERIOD)
    block = sym.Var("block", extent=length // period)
    shape = tir.extent_of(row), length // period
    return plan.pack(tir.substitute(expr, {depth: block * period}), (row, block), shape)[row, depth // period]


def repacked(plan: Plan, weight: tir.Expr, row: sym.Var, depth: sym.Var) -> Weights | None:
    """The matrix whose element is `weight` in bit planes, if it is a constant whose levels fit a byte."""
    if not isinstance(weight, tir.Decoded) or weight.levels is None or weight.dtype != "float32":
        return None
    levels, length, (level, *parts) = weight.levels, tir.extent_of(depth), weight.args
    if (
        not plan.is_known(weight, (row, depth))
        or int(length) % GROUP
        or not -128 <= levels[0] <= levels[-1] <= 127
        or not all(is_constant_over(part, depth, _MIN_PERIOD) for part in parts)
    ):
        return None
    largest = len(levels) - 1 if _is_looked_up(levels) else levels[-1] - levels[0]
    planes, lowest = {}, 0
    for bits in _PLANES[max(largest.bit_length(), 1)]:
        shape = tir.extent_of(row), length // GROUP * bits
        planes[bits] = plan.pack(
            level.astype("int32"), (row, depth), shape, "uint32", _Plane(levels, lowest, bits)
        )
        lowest += bits
    scale, *offset = (
        plan.flattened(_stored(plan, part, level, row, depth)).astype("float32") for part in parts
    )
    return Weights(row, depth, levels, planes, scale, offset[0] if offset else None)


class PackedTables:
    """Finds the constants of a kernel that are in a registered weight format, and puts them in bit planes.

    All kernels lay such a constant out in the same way, however they index it. So an embedding table that is
    also the output layer is stored once.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._whole = functools.cache(self._repack)

    def _repack(self, name: str, tensor: te.Tensor) -> Weights | None:
        record, (*outer, blocks, _) = formats.get_format(name), tensor.shape
        row, depth = sym.Var("n", extent=sym.product(outer)), sym.Var("k", extent=blocks * record.block_size)
        return repacked(self._plan, record.element(tensor, *sym.unravel(row, outer), depth), row, depth)

    def find(self, weight: tir.Expr) -> tuple[Weights, Dim, Dim] | None:
        """The table that `weight` is an element of, with its row and its position in that."""
        if (
            not isinstance(weight, tir.Decoded)
            or not weight.dims
            or weight.format not in formats.format_names()
        ):
            return None
        record, (k, length) = formats.get_format(weight.format), weight.dims
        # The levels must come from a tensor of whole blocks, at the block that holds position `k`.
        load = next((node for node in tir.nodes(weight.args[0]) if isinstance(node, tir.Load)), None)
        if (
            load is not None
            and isinstance(load.buffer, te.Tensor)
            and load.buffer.shape[-2:] == (length // record.block_size, record.block_bytes)
            and sym.same(load.dims[-2], k // record.block_size)
            and (table := self._whole(weight.format, load.buffer))
        ):
            return table, sym.ravel(load.dims[:-2], load.buffer.shape[:-2]), k
        return None

    def rewritten(self, expr: tir.Expr) -> tir.Expr:
        """`expr`, reading all such constants in their new layout."""
        found = {node: self.find(node) for node in tir.nodes(expr) if isinstance(node, tir.Decoded)}
        return tir.substitute(expr, {node: at[0].element(*at[1:]) for node, at in found.items() if at})
