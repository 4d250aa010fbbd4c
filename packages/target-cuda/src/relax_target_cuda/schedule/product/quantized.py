"""Products with quantised weights that have a scale for each block of the depth. They stay narrow throughout.

    for each group of 32 along the depth:
        levels = decode(words of the planes)              # in registers
        sums += (data . levels) * data scale * scale      # exact in int32, if the data has 8 bits
        sums += sum(data) * data scale * offset

The *data* is the other operand. How `data . levels` is computed depends on its type and its rows:

                  few rows                 many rows
    int8 data     `dp4a`                   one `mma.sync` for each group
    float data    an FMA for each level    the weights are decoded into shared memory, for a dense product
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_cuda.instructions import BY_OPERANDS
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.schedule.product.feeds import DenseFeed, Feed, Staged, Tiling
from relax_target_cuda.schedule.product.few_rows import by_warps
from relax_target_cuda.schedule.product.matrices import Matrices
from relax_target_cuda.schedule.product.planes import (
    EACH_BYTE,
    GROUP,
    QUAD,
    PackedTables,
    Weights,
    byte_of,
    is_constant_over,
    repacked,
)
from relax_target_cuda.schedule.product.staging import Operand, Tile, unwidened
from relax_target_cuda.schedule.product.sums import Product, TensorProduct
from relax_target_cuda.schedule.vectors import Vectorizer, full_width, is_vector
from relax_target_cuda.statements import VECTOR_BYTES, Copy, Mma

# For int8 data. The large tile has twice the threads of a dense one, since scales take registers too. The
# depths and the stages are estimates.
_TILINGS = (
    Tiling("large", side=128, depth_bytes=128, threads=256, stages=2),
    Tiling("medium", side=64, depth_bytes=128, threads=128, stages=3),
    Tiling("small", side=32, depth_bytes=256, threads=128, stages=3, slices=4),
)
_ONES = tir.const(EACH_BYTE, "uint32")
"""Four levels of 1. A product with them is the sum of the data, which an offset is multiplied by."""


@dataclass(frozen=True)
class _Data:
    """Data of int8 levels that lie along the depth. All of a group have the same scale."""

    level: tir.Expr
    scale: tir.Expr

    @staticmethod
    def of(data: tir.Expr, depth: sym.Var) -> _Data | None:
        if not isinstance(data, tir.Decoded) or len(data.args) != 2:
            return None
        (level, scale), element = data.args, sym.Var("element", extent=GROUP)
        is_adjacent = is_vector(tir.substitute(level, {depth: sym.Var("group") * GROUP + element}), element)
        if level.dtype == "int8" and is_adjacent and is_constant_over(scale, depth, GROUP):
            return _Data(level, scale.astype("float32"))
        return None


class QuantizedFeed(Feed):
    """The feed of a product whose second operand is a constant in bit planes."""

    @staticmethod
    def find(plan: Plan, matrices: Matrices, tables: PackedTables) -> QuantizedFeed | None:
        """None unless the second operand is quantised weights, and the sum runs along their whole rows."""
        if found := tables.find(matrices.b):
            weights, row, k = found
            is_whole = sym.same(tir.extent_of(matrices.depth), tir.extent_of(weights.depth))
            if is_whole and sym.same(k, matrices.depth) and matrices.depth not in sym.free_vars(row):
                return QuantizedFeed(plan, matrices, weights, row)
        elif own := repacked(plan, matrices.b, matrices.column, matrices.depth):
            return QuantizedFeed(plan, matrices, own, matrices.column)
        return None

    def __init__(self, plan: Plan, matrices: Matrices, weights: Weights, row: Dim) -> None:
        """`row` is the row of the weights that the product's column is."""
        self.plan, self.matrices, self.weights, self.row = plan, matrices, weights, row
        self.a, self.period = plan.flattened(matrices.a), weights.period
        self.data = _Data.of(self.a, matrices.depth)
        on_tensor_cores = self.data is not None and plan.machine.multiplies("int8", "int8")
        self.dense = None if on_tensor_cores else self._decoding_feed()
        self.tilings = self.dense.tilings if self.dense else _TILINGS

    def _decoding_feed(self) -> DenseFeed:
        """The feed for many rows that decodes each tile of weights into floats as it loads it."""
        matrices = self.matrices
        weight, data_type = self.weights.element(self.row, matrices.depth), unwidened(matrices.a).dtype
        # Where the data and the result have 16 bits, so may the weights. The tensor cores then take them.
        if dtypes.is_float(data_type) and data_type == matrices.epilogue.place.dtype:
            weight = weight.astype(data_type).astype(weight.dtype)
        feed = DenseFeed(self.plan, replace(matrices, b=weight))
        # Neighbours along the depth share their word and their scale, so one thread decodes several.
        feed.b = replace(feed.b, along_depth=True, width=full_width(feed.b.formula.dtype))
        return feed

    # Few rows

    def write_few_rows(self, enabled: Dim) -> None:
        groups = tir.extent_of(self.matrices.depth) // GROUP
        by_warps(self.plan, self.matrices, enabled, groups, self._add_group)

    def _add_group(self, block: Block, indices: dict[sym.Var, Dim], item: Dim, total: tir.Register) -> None:
        """Add one group of one column to `total`. Its words come by a vector load or two for each plane."""
        weights, depth, group = self.weights, self.matrices.depth, block.name(item, "group")
        row = block.name(sym.substitute(self.row, indices), "n")
        words = {bits: block.local((bits,), "uint32", "words") for bits in weights.planes}
        for bits, plane in weights.planes.items():
            for first in range(0, bits, most := VECTOR_BYTES // 4):
                block.emit(Copy(words[bits][first], plane[row, group * bits + first], min(bits, most)))

        def data(part: tir.Expr, k: Dim) -> tir.Expr:
            return tir.substitute(part, indices | {depth: group * GROUP + k})

        with block.unrolled(GROUP // self.period, "part") as part:  # the weights that share a scale
            start, zero = part * self.period, tir.const(0, "int32" if self.data else "float32")
            product, data_sum = block.declare(zero, "product"), block.declare(zero, "data_sum")
            if self.data:
                levels = block.local((self.period // QUAD,), "uint32", "data")
                for first in range(0, self.period, VECTOR_BYTES):
                    block.emit(
                        Copy(levels[first // QUAD], data(self.data.level, start + first), VECTOR_BYTES)
                    )
            with block.unrolled(self.period // QUAD, "quad") as number:
                quad = block.let(
                    weights.quad(start // QUAD + number, lambda bits, at: words[bits][at]), "quad"
                )
                if self.data:
                    block.assign(product, tir.Prim.make("dot4", "int32", levels[number], quad, product))
                    block.assign(data_sum, tir.Prim.make("dot4", "int32", levels[number], _ONES, data_sum))
                else:
                    vector = Vectorizer(block, QUAD)
                    value = vector(data(self.a, start + number * QUAD + vector.element))
                    with vector.each_element():
                        level = byte_of(quad, vector.element).astype("float32")
                        block.assign(product, tir.fma(value, level, product))
                        block.assign(data_sum, data_sum + value)
            k = group * GROUP + start
            term = product.astype("float32") * weights.at(weights.scale, row, k)
            if weights.offset is not None:
                term = tir.fma(data_sum.astype("float32"), weights.at(weights.offset, row, k), term)
            block.assign(total, tir.fma(term, data(self.data.scale, 0), total) if self.data else total + term)

    # Many rows

    def step_depth(self, tiling: Tiling) -> int:
        return self.dense.step_depth(tiling) if self.dense else tiling.depth_bytes

    def stage(self, block: Block, tiling: Tiling) -> tuple[list[Staged], Product]:
        if self.dense:
            return self.dense.stage(block, tiling)
        assert self.data is not None
        matrices, weights, staged = self.matrices, self.weights, []

        def tile(name: str, side: int, formula: tir.Expr, each: int) -> Tile:
            """Stage a formula in the depth, of which `each` values belong to one group."""
            along = sym.Var("k", extent=tir.extent_of(matrices.depth) // GROUP * each)
            # A plane is indexed by words. A scale is indexed by weights, of which several share each value.
            place = along if formula.dtype == "uint32" else along * (GROUP // each)
            outer = (matrices.row, matrices.column)[side]
            operand = Operand.of(
                tir.substitute(formula, {matrices.depth: place}), outer, along, needs_depth=True
            )
            count = tiling.depth_bytes // GROUP * each
            staged.append(
                Staged(operand, Tile.of(block, name, operand, tiling.side, count, tiling.stages), side)
            )
            return staged[-1].tile

        def shared_by_period(name: str, part: tir.Expr) -> Tile:
            return tile(name, 1, weights.at(part, self.row, matrices.depth), GROUP // self.period)

        tiles = _Tiles(
            tile("data", 0, self.data.level, GROUP),
            tile("data_scales", 0, self.data.scale, 1),
            {
                bits: tile("plane", 1, plane[self.row, matrices.depth], bits)
                for bits, plane in weights.planes.items()
            },
            shared_by_period("scales", weights.scale),
            None if weights.offset is None else shared_by_period("offsets", weights.offset),
        )
        return staged, _ScaledProduct(block, tiles, weights, tiling.slices)


@dataclass(frozen=True)
class _Tiles:
    """All that one step brings into shared memory."""

    data: Tile
    data_scales: Tile
    planes: dict[int, Tile]
    scales: Tile
    offsets: Tile | None


class _ScaledProduct(TensorProduct):
    """Float sums, to which each group adds an exact integer product times its two scales.

    The weights' fragments are decoded from the planes. Lane `4 * g + t` needs the quads `t` and `t + 4` of
    column `g`, which in a plane of 4 bits are the two halves of one word.
    """

    def __init__(self, block: Block, tiles: _Tiles, weights: Weights, slices: int) -> None:
        super().__init__(block, tiles.data, tiles.scales, slices)
        self.tiles, self.weights, self.parts = tiles, weights, GROUP // weights.period

    def _sum_type(self) -> str:
        return "float32"

    def _multiplied(self, a: tir.Expr, quads: list[tir.Expr], part: int) -> tir.Buffer:
        """16 by 8 exact sums over the part of a group that shares a scale.

        The instruction always takes a whole group. So where the halves have two scales, one is set to 0.
        """
        block = self.block
        b, sums = block.local((2,), "uint32", "b"), block.local((4,), "int32", "exact")
        for half, quad in enumerate(quads):
            block.store(b, half, quad if self.parts == 1 or half == part else 0)
        with block.unrolled(4) as number:
            block.store(sums, number, 0)
        block.emit(Mma(BY_OPERANDS["int8", "int8"], sums[0], a, b[0]))
        return sums

    def accumulate(self, stage: Dim = 0, b_stage: Dim | None = None) -> None:
        block, tiles, (down, across) = self.block, self.tiles, self._squares
        groups = self.a.depth // GROUP // self.slices
        with block.rolled(groups, "group") as own:  # unrolled, ptxas would load all scales first, and spill
            group = self.slice * groups + own
            a = self._read(0, group * GROUP, stage)
            with block.unrolled(across * 2) as j:
                column = self._starts[1] + j * 8 + self._lane // 4

                def read(bits: int, at: Dim) -> tir.Expr:
                    return tiles.planes[bits].at(column, group * bits + at, stage)

                quads = [
                    block.let(self.weights.quad(self._lane % 4 + 4 * half, read), "quad") for half in (0, 1)
                ]
                with block.unrolled(down) as i:
                    for part in range(self.parts):
                        self._add(a[i, 0], quads, (i * across * 2 + j) * 4, group, part, stage)

    def _add(self, a: tir.Expr, quads: list[tir.Expr], first: Dim, group: Dim, part: int, stage: Dim) -> None:
        """Add a part of a group to the four sums from the number `first` on."""
        block, tiles, exact = self.block, self.tiles, self._multiplied(a, quads, part)
        data_sum = self._multiplied(a, [_ONES, _ONES], part) if tiles.offsets else None
        with block.unrolled(4) as number:
            row, column = self.position(first + number)
            at = column, group * self.parts + part, stage
            term = exact[number].astype("float32") * tiles.scales.at(*at)
            if tiles.offsets and data_sum is not None:
                term = tir.fma(data_sum[number].astype("float32"), tiles.offsets.at(*at), term)
            total = tir.fma(term, tiles.data_scales.at(row, group, stage), self.sums[first + number])
            block.store(self.sums, first + number, total)
