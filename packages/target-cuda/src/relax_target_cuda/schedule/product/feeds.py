"""How the operands of a product reach the threads that multiply them, and the sizes of their tiles."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from relax import dtypes, sym, tir
from relax.lowering import Nest, size_of
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.maps import schedule_map
from relax_target_cuda.schedule.plan import Plan, at_least
from relax_target_cuda.schedule.product.few_rows import schedule_few_rows
from relax_target_cuda.schedule.product.matrices import Matrices
from relax_target_cuda.schedule.product.staging import Operand, Tile, unwidened, vector_width
from relax_target_cuda.schedule.product.sums import Product, ScalarProduct, TensorProduct, choose_product

_MAX_TRANSPOSED_WEIGHTS = 1 << 24
"""The most elements of a weight that is packed only to transpose it. An estimate: larger ones are embedding
tables, which a gather reads too, so packing would store them twice."""
_MIN_USES_OF_A_COPY = 512
"""An unaligned operand is copied to aligned rows if each element may take part in this many products. An
estimate: at least four blocks then read it, where the copy costs one read and one write."""


def is_busy(plan: Plan, blocks: Dim) -> Dim:
    """The switch for whether `blocks` occupy three quarters of the multiprocessors.

    That share is an estimate of where large tiles, which load less for each sum, begin to beat small ones.
    """
    return at_least(blocks * 4, plan.machine.multiprocessors * 3)


@dataclass(frozen=True)
class Tiling:
    """One way to cut a product into blocks."""

    name: str
    side: int
    """The rows, and the columns, of a block's sums."""
    depth_bytes: int
    """How much of each row of an operand one step loads."""
    threads: int
    stages: int
    """How many steps have room in shared memory at once."""
    slices: int = 1
    """Into how many parts the threads split each step's depth, where the tile has too few sums for all."""

    @property
    def resident(self) -> int:
        """How many blocks must fit in a multiprocessor's 65,536 registers.

        Left to guess, ptxas spills in order to fit one more. These counts leave a thread of the large tile
        255 registers, and one of the others at least 128, at which ptxas reports no spills.
        """
        return (256 if self.side > 64 else max(384, 2 * self.threads)) // self.threads


# The large tile is the largest whose sums fit in registers. The depths and the stages are estimates. A
# larger tiling that does not fit in a GPU's shared memory is left out for it.
_TILINGS: dict[type[Product], tuple[Tiling, ...]] = {
    # A thread has 8 by 8 sums in the large tile, and 4 by 4 in the others.
    ScalarProduct: (
        Tiling("large", side=128, depth_bytes=64, threads=256, stages=3),
        Tiling("medium", side=64, depth_bytes=64, threads=256, stages=3),
        Tiling("small", side=32, depth_bytes=256, threads=256, stages=3, slices=4),
    ),
    # A warp has 64 by 64 sums in the large tile, and 32 by 32 in the others.
    TensorProduct: (
        Tiling("large", side=128, depth_bytes=64, threads=128, stages=4),
        Tiling("medium", side=64, depth_bytes=128, threads=128, stages=3),
        Tiling("small", side=32, depth_bytes=256, threads=128, stages=3, slices=4),
    ),
}


@dataclass(frozen=True)
class Staged:
    """An operand and its tiles in shared memory. `side` is 0 if it goes with the rows, and 1 the columns."""

    operand: Operand
    tile: Tile
    side: int


class Feed(ABC):
    """All that the loops of a product need to know of the types and layouts of its operands."""

    tilings: Sequence[Tiling]
    """From the largest to the smallest."""

    @abstractmethod
    def step_depth(self, tiling: Tiling) -> int:
        """How many terms of each sum one step adds."""

    @abstractmethod
    def stage(self, block: Block, tiling: Tiling) -> tuple[list[Staged], Product]:
        """What a block loads in each step, and the sums that it makes of that."""

    @abstractmethod
    def write_few_rows(self, enabled: Dim) -> None:
        """Write the launch for few rows, which uses no tiles."""

    def aligned(self, enabled: Dim) -> Feed:
        """The feed for the larger tiles. It may first write launches that prepare their operands."""
        return self


class DenseFeed(Feed):
    """Operands that lie in shared memory as plain elements, of the type that they are multiplied in."""

    def __init__(self, plan: Plan, matrices: Matrices) -> None:
        self.plan, self.matrices = plan, matrices
        self.product, (a, b) = choose_product(plan.machine, matrices.a, matrices.b)
        self.tilings = _TILINGS[self.product]
        # `ldmatrix` can transpose 16-bit elements as it reads them, but not bytes.
        self._needs_depth = dtypes.itemsize(a.dtype) == 1
        self.a = Operand.of(plan.flattened(a), matrices.row, matrices.depth, self._needs_depth)
        self.b = Operand.of(plan.flattened(b), matrices.column, matrices.depth, self._needs_depth)
        if self._is_worth_packing(b):
            self.b = self._packed(b)

    def _is_worth_packing(self, b: tir.Expr) -> bool:
        """Whether `b` is a constant that the threads would read badly as it lies."""
        axes = self.matrices.batch, self.matrices.column, self.matrices.depth
        if not self.plan.is_known(b, axes) or any(isinstance(node, tir.Decoded) for node in tir.nodes(b)):
            return False  # packing would widen quantised weights
        # With both operands along the depth, FMA keeps twice as many of them in registers.
        needs_transposing = self.product is ScalarProduct and self.b.along_depth and unwidened(b) is b
        is_small = int(size_of(axes)) <= _MAX_TRANSPOSED_WEIGHTS
        return self.b.width < vector_width(b) or (needs_transposing and is_small)

    def _packed(self, b: tir.Expr) -> Operand:
        """The constant `b` in rows that are padded to whole vectors, in the type that it is stored in."""
        batch, column, depth = self.matrices.batch, self.matrices.column, self.matrices.depth
        slow, fast = (column, depth) if self._needs_depth else (depth, column)
        padded = self._padded_axis(fast, b)
        shape = [tir.extent_of(axis) for axis in (batch, slow, padded)]
        packed = self.plan.pack(unwidened(b), (batch, slow, fast), shape)
        axes = (slow, padded) if self._needs_depth else (padded, slow)
        return Operand.of(packed[batch, slow, padded].astype(b.dtype), *axes)

    def _padded_axis(self, axis: sym.Var, formula: tir.Expr) -> sym.Var:
        width = vector_width(formula)
        vectors = self.plan.size(sym.ceildiv(tir.extent_of(axis), width), "vectors")
        return sym.Var(axis.name, extent=vectors * width)

    def aligned(self, enabled: Dim) -> Feed:
        """Rows of odd length start at unaligned addresses, which neither vectors nor TMA can load.

        A constant is padded at compile time. Any other such operand is padded by a launch before the product.
        """
        feed, (_, rows, columns, _) = copy.copy(self), self.matrices.sizes
        feed.a, feed.b = (
            self._padded_copy(operand, enabled) if self._is_worth_copying(operand, uses) else operand
            for operand, uses in ((self.a, columns), (self.b, rows))
        )
        return feed

    def _is_worth_copying(self, operand: Operand, uses: Dim) -> bool:
        load = unwidened(operand.formula)
        return (
            operand.width < vector_width(operand.formula)
            and sym.bounds(uses)[1] >= _MIN_USES_OF_A_COPY
            and isinstance(load, tir.Load)
            and tir.FROM_DATA not in load.vars
            # Only a plain matrix: the windows of a convolution overlap, so their copy would be far larger.
            and all(sym.stride_of(load.offset, axis) is not None for axis in operand.axes_in_memory)
        )

    def _padded_copy(self, operand: Operand, enabled: Dim) -> Operand:
        (slow, fast), load = operand.axes_in_memory, unwidened(operand.formula)
        padded = self._padded_axis(fast, operand.formula)
        axes = self.matrices.batch, slow, padded
        buffer = self.plan.scratch(size_of(axes) * enabled, load.dtype, "padded")
        place = tir.Load.make(buffer, (sym.ravel(axes, [tir.extent_of(axis) for axis in axes]),))
        value = tir.substitute(load, {fast: padded})
        value = tir.if_then_else(padded < tir.extent_of(fast), value, tir.const(0, load.dtype))
        schedule_map(self.plan, Nest(axes, place, value), enabled)
        outer, depth = (slow, padded) if operand.along_depth else (padded, slow)
        return Operand.of(place.astype(operand.formula.dtype), outer, depth, self._needs_depth)

    def step_depth(self, tiling: Tiling) -> int:
        return tiling.depth_bytes // dtypes.itemsize(self.a.formula.dtype)

    def stage(self, block: Block, tiling: Tiling) -> tuple[list[Staged], Product]:
        depth = self.step_depth(tiling)
        a, b = staged = [
            Staged(operand, Tile.of(block, name, operand, tiling.side, depth, tiling.stages), side)
            for side, (name, operand) in enumerate((("a_tiles", self.a), ("b_tiles", self.b)))
        ]
        return staged, self.product(block, a.tile, b.tile, tiling.slices)

    def write_few_rows(self, enabled: Dim) -> None:
        schedule_few_rows(self.plan, self.matrices, self.a, self.b, enabled)
