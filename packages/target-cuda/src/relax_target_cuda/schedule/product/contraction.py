"""The launches of a matrix product, and the pipelined loop of those that work by tiles.

    a block for each square tile of the result:
        for each step of the depth:
            start loading the operands' tiles for a later step, into a ring of stages in shared memory
            sums += the product of this step's tiles
        write the sums to shared memory, and store the epilogue of them

There is a launch for each size of tile, and the host runs the largest that keeps the multiprocessors busy.
If even the smallest does not, several blocks share each tile's depth (split-K), and a further launch adds up
their parts. Up to four rows need no tiles at all.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from relax import sym, tir
from relax.lowering import Contraction, Nest
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.maps import schedule_map
from relax_target_cuda.schedule.plan import Plan, at_least
from relax_target_cuda.schedule.product.epilogue import write_tile
from relax_target_cuda.schedule.product.feeds import DenseFeed, Feed, Tiling, is_busy
from relax_target_cuda.schedule.product.hopper import schedule_hopper
from relax_target_cuda.schedule.product.integer import as_integer_product
from relax_target_cuda.schedule.product.matrices import Matrices
from relax_target_cuda.schedule.product.planes import PackedTables
from relax_target_cuda.schedule.product.quantized import QuantizedFeed
from relax_target_cuda.schedule.product.staging import tile_in_bands
from relax_target_cuda.schedule.product.sums import Product
from relax_target_cuda.statements import Commit, Wait

_FEW_ROWS = 4
"""Up to this many rows, each reads the weights for itself. An estimate: a tile would be mostly padding."""
_MAX_DEPTH_PER_COLUMN = 64
"""Limits the launch for few rows, which never splits a sum among blocks. An estimate: where the depth is more
than this many times the columns, too few warps would have work."""
_MIN_STEPS_PER_SPLIT = 2
"""The fewest steps that a block of a split sum gets. With one, it could overlap no load with arithmetic."""


def schedule_contraction(plan: Plan, contraction: Contraction, tables: PackedTables) -> None:
    matrices, feed = Matrices.of(plan, contraction), None
    if not tables.find(matrices.b) and (integers := as_integer_product(plan, matrices)):
        matrices = integers
    else:
        matrices = replace(matrices, a=tables.rewritten(matrices.a))
        feed = QuantizedFeed.find(plan, matrices, tables)
    if feed is None:
        matrices = replace(matrices, b=tables.rewritten(matrices.b))
    _Schedule(plan, matrices).write(feed or DenseFeed(plan, matrices))


class _Schedule:
    def __init__(self, plan: Plan, matrices: Matrices) -> None:
        self.plan, self.matrices = plan, matrices
        self.result, self.epilogue = matrices.result, matrices.epilogue
        self.batches, self.rows, self.columns, self.depth = matrices.sizes

    def write(self, feed: Feed) -> None:
        """Write every launch that some sizes would choose. In each call, the first that suits is run."""
        plan, (*larger, smallest) = self.plan, feed.tilings
        is_shallow = at_least(self.batches * self.columns * _MAX_DEPTH_PER_COLUMN, self.depth)
        has_few_rows = plan.size(sym.minimum(at_least(_FEW_ROWS, self.rows), is_shallow), "few")
        if not sym.same(has_few_rows, 0):
            feed.write_few_rows(has_few_rows)

        undecided, switches = plan.size(1 - has_few_rows, "undecided"), dict[Tiling, Dim]()
        for tiling in larger:
            chosen = plan.size(sym.minimum(undecided, self._suits(tiling)), "chosen")
            if not sym.same(chosen, 0) and self._fits(feed, tiling):
                switches[tiling], undecided = chosen, plan.size(undecided - chosen, "undecided")
        aligned = feed.aligned(plan.size(sym.total(switches.values()), "tiled")) if switches else feed
        for tiling, chosen in switches.items():
            self._launch(aligned, tiling, chosen)
            if tiling is larger[0] and isinstance(aligned, DenseFeed):
                schedule_hopper(plan, self.matrices, (aligned.a, aligned.b), chosen)
        if not sym.same(undecided, 0):
            self._launch_split(feed, smallest, undecided)

    def _tiles(self, tiling: Tiling) -> Dim:
        return self.batches * sym.ceildiv(self.rows, tiling.side) * sym.ceildiv(self.columns, tiling.side)

    def _steps(self, feed: Feed, tiling: Tiling) -> Dim:
        return sym.ceildiv(self.depth, feed.step_depth(tiling))

    def _suits(self, tiling: Tiling) -> Dim:
        """The switch for whether such tiles keep the GPU busy, and are more than half full each way."""
        are_filled = (at_least(size, tiling.side // 2 + 1) for size in (self.rows, self.columns))
        return sym.minimum(is_busy(self.plan, self._tiles(tiling)), *are_filled)

    def _fits(self, feed: Feed, tiling: Tiling) -> bool:
        """Whether the stages, and after them the sums, fit in shared memory. A draft counts the bytes."""
        draft = Block(tiling.threads)
        with draft.reusing_shared():
            _, product = feed.stage(draft, tiling)
        product.to_shared_memory()
        return draft.shared_bytes <= self.plan.machine.shared_bytes

    def _launch_split(self, feed: Feed, tiling: Tiling, enabled: Dim) -> None:
        """Tiles whose depth is split among as many blocks as there are multiprocessors for.

        The parts are added in a fixed order by a second launch. Atomic additions would save that, but would
        make the rounding differ from run to run.
        """
        plan = self.plan
        available = plan.machine.multiprocessors // sym.maximum(plan.size(self._tiles(tiling), "tiles"), 1)
        affordable = self._steps(feed, tiling) // _MIN_STEPS_PER_SPLIT
        splits = plan.size(sym.maximum(sym.minimum(available, affordable), 1), "splits")
        if sym.same(splits, 1):
            self._launch(feed, tiling, enabled)
            return
        is_split = plan.size(sym.minimum(splits - 1, enabled), "split")
        size = is_split * splits * self.batches * self.rows * self.columns
        partial = plan.scratch(size, self.result.dtype, "partial")
        self._launch(feed, tiling, enabled, splits, partial)
        part = sym.Var("part", extent=splits)
        total = tir.Reduce.make("sum", (self._partial_sum(partial, part),), (part,))
        value = tir.substitute(self.epilogue.value, {self.result: total})
        schedule_map(plan, replace(self.epilogue, value=value), is_split)

    def _partial_sum(self, partial: tir.Buffer, part: Dim) -> tir.Load:
        offset = sym.ravel((part, *self.epilogue.axes), (1, self.batches, self.rows, self.columns))
        return tir.Load.make(partial, (offset,))

    def _launch(
        self, feed: Feed, tiling: Tiling, enabled: Dim, splits: Dim = 1, partial: tir.Buffer | None = None
    ) -> None:
        plan, side, steps = self.plan, tiling.side, self._steps(feed, tiling)
        down, across = (plan.size(sym.ceildiv(size, side), "tiles") for size in (self.rows, self.columns))
        share = plan.size(sym.ceildiv(steps, splits), "share")
        blocks = splits * self.batches * down * across * enabled
        with plan.phase(tiling.name, blocks, tiling.threads, resident=tiling.resident) as block:
            part, batch, tile = block.coordinates(part=splits, batch=self.batches, tile=down * across)
            i, j = tile_in_bands(block, tile, down, across)
            if partial is not None:  # the last parts may be shorter, or empty
                steps = block.name(sym.maximum(sym.minimum(steps - part * share, share), 0), "steps")
            corner = (batch, i * side, j * side)
            sums = self._multiply(block, feed, tiling, corner, part * share, steps).to_shared_memory()

            def read(row: Dim, column: Dim) -> tir.Expr:
                return reduce(lambda x, y: x + y, (sums[each, row, column] for each in range(tiling.slices)))

            if partial is not None:
                with block.only_if(splits > 1):
                    parts = Nest(self.epilogue.axes, self._partial_sum(partial, part), self.result)
                    write_tile(block, parts, corner, (side, side), self.result, read)
            if partial is None or not isinstance(splits, int):  # a symbolic number of parts may come to 1
                with block.only_if(splits <= 1):
                    write_tile(block, self.epilogue, corner, (side, side), self.result, read)

    def _multiply(
        self, block: Block, feed: Feed, tiling: Tiling, corner: tuple[Dim, Dim, Dim], first: Dim, steps: Dim
    ) -> Product:
        """The sums over `steps` steps, from the step `first` on, of the tile that begins at `corner`.

        Iteration `i` starts loading step `i`, and multiplies step `i - (stages - 1)`. So the first iterations
        only fill the pipeline, and the last only drain it.
        """
        stages, (batch, *starts) = tiling.stages, corner
        with block.reusing_shared():
            staged, product = feed.stage(block, tiling)
        with block.loop(steps + stages - 1) as i:
            # After this barrier, all threads' loads for the step to multiply have arrived. All threads have
            # also finished with the step before it, whose stage is the one to be filled next.
            block.emit(Wait(stages - 2))
            block.barrier()
            with block.only_if(i < steps):
                stage, step = block.name(i % stages, "filled", stages), block.name(first + i, "step")
                for each in staged:
                    operand = each.operand.given({self.matrices.batch: batch})
                    each.tile.fetch(operand, starts[each.side], step * each.tile.depth, stage)
            block.emit(Commit())  # even if the group is empty, since `Wait` counts groups
            with block.when(i >= stages - 1):
                product.accumulate(block.name((i + 1) % stages, "ready", stages))
        return product
