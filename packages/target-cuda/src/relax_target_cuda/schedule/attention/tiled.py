"""Attention for many queries, as in FlashAttention-2. The scores never leave the registers.

    a block for each head and tile of queries:
        for each tile of keys that some query sees:
            wait for this tile, which takes the only barrier, and start loading the next
            scores = queries . keys
            weights = exp(logits - peak), and scale the earlier sums to the new peak
            sums += weights . values
        divide by the total weight, and store the epilogue

A query belongs to a few lanes of one warp, which find its peak by shuffles. With 16-bit operands, the weights
are already laid out as the tensor cores want them. Other weights pass through shared memory within the warp.
"""

from __future__ import annotations

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_cuda.schedule.attention.heads import Heads
from relax_target_cuda.schedule.block import Block, power_of_two, round_up
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.schedule.product.epilogue import write_tile
from relax_target_cuda.schedule.product.staging import Operand, Tile
from relax_target_cuda.schedule.product.sums import SQUARE, Product, TensorProduct, choose_product
from relax_target_cuda.statements import WARP, Commit, Wait, WarpBarrier

_THREADS = 128
"""Four warps, which on the tensor cores take 16 queries each. An estimate."""
_FMA_QUERIES, _FMA_THREADS_DOWN = 32, 8
"""Without tensor cores: a block's queries, and among how many threads they are divided. The 16 threads that
share a query then lie in one warp, as shuffles need."""
_TILE_LIMITS = ((128, 128, 64), (128, 128, 32), (64, 64, 32), (32, 32, 32), (16, 32, 32))
"""The greatest depth, features and keys of a tile. The first that fits the GPU is taken."""
_MIN_FEATURES = 32
"""The fewest features of a tile, so that each of the threads that share a query has some."""
_SYMBOLIC_HEAD_SIZE = 64
"""The size that tiles are made for if that of a head is a symbol. It is the commonest."""
_MAX_SUM_REGISTERS = 96
"""The most registers of a thread for scores and sums together. An estimate, at which none spill."""
_RESIDENT = 2
"""The blocks that must fit in a multiprocessor's registers. Left to guess, ptxas spills to make room for more
blocks than shared memory could hold."""


class _Schedule:
    def __init__(self, plan: Plan, heads: Heads) -> None:
        self.plan, self.heads = plan, heads
        self.product, (q, k, v) = choose_product(plan.machine, heads.q, heads.k, heads.v)
        self.operand_type = q.dtype
        # Both products must give a thread the same queries, so their first operands lie along the depth.
        self.operands = (
            Operand.of(q, heads.query, heads.depth, needs_depth=True),
            Operand.of(k, heads.key, heads.depth),
            Operand.of(v, heads.feature, heads.key),
        )
        on_tensor_cores = self.product is TensorProduct
        self.down = _THREADS // WARP if on_tensor_cores else _FMA_THREADS_DOWN
        self.queries = self.down * SQUARE if on_tensor_cores else _FMA_QUERIES
        self.weights_in_registers = on_tensor_cores and dtypes.itemsize(self.operand_type) == 2
        self._choose_tiles()

    def _choose_tiles(self) -> None:
        """Take the largest tiles that fit in shared memory and in registers.

        A depth that is longer than a tile is summed in *chunks*. More features than a tile has are divided
        among blocks, in *panels*, each of which computes the scores again.
        """
        extents = self.heads.depth.extent, self.heads.feature.extent
        depth, features = (extent if isinstance(extent, int) else _SYMBOLIC_HEAD_SIZE for extent in extents)
        for deepest, widest, keys in _TILE_LIMITS:
            self.tile_depth = min(round_up(max(depth, 1), SQUARE), deepest)
            self.tile_features, self.keys = min(max(power_of_two(features), _MIN_FEATURES), widest), keys
            self.chunks = sym.maximum(sym.ceildiv(tir.extent_of(self.heads.depth), self.tile_depth), 1)
            self._tiles(measured := Block(_THREADS))  # only to count the bytes
            sums = (self.tile_features + keys) * self.queries // _THREADS
            registers = sums * dtypes.itemsize(self.heads.dtype) // 4
            if measured.shared_bytes <= self.plan.machine.shared_bytes and registers <= _MAX_SUM_REGISTERS:
                return

    def _tiles(self, block: Block) -> tuple[Tile, Tile, Tile, Tile]:
        """Those of the queries, keys, values and weights. What is loaded while it is used has two stages."""
        q, k, v = self.operands
        query_stages = 1 if sym.same(self.chunks, 1) else 2
        weight_stages = 0 if self.weights_in_registers else 1
        return (
            Tile.of(block, "queries", q, self.queries, self.tile_depth, query_stages),
            Tile.of(block, "keys", k, self.keys, self.tile_depth, 2),
            Tile.of(block, "values", v, self.tile_features, self.keys, 2),
            Tile(block, "weights", self.operand_type, self.queries, self.keys, True, weight_stages),
        )

    def write(self, enabled: Dim) -> None:
        plan, heads = self.plan, self.heads
        strips = plan.size(sym.ceildiv(tir.extent_of(heads.query), self.queries), "strips")
        panels = plan.size(sym.ceildiv(tir.extent_of(heads.feature), self.tile_features), "panels")
        count = tir.extent_of(heads.head)
        blocks = count * strips * panels * enabled
        with plan.phase("attention", blocks, _THREADS, resident=_RESIDENT) as block:
            head, strip, panel = block.coordinates(head=count, strip=strips, panel=panels)
            corner = head, strip * self.queries, panel * self.tile_features
            with block.reusing_shared():
                weighted = self._attend(block, corner)
            sums, shape = weighted.to_shared_memory(), (self.queries, self.tile_features)
            write_tile(block, heads.epilogue, corner, shape, heads.result, lambda i, e: sums[0, i, e])

    def _attend(self, block: Block, corner: tuple[Dim, Dim, Dim]) -> Product:
        """The results of the tile whose head, first query and first feature are `corner`."""
        heads, (head, top, left), chunks = self.heads, corner, self.chunks
        q, k, v = (operand.given({heads.head: head}) for operand in self.operands)
        q_tile, k_tile, v_tile, weights = self._tiles(block)
        first, end = heads.visible(block, head, top, self.queries)
        skipped = block.name(first // self.keys, "skipped")
        tiles = block.name(sym.maximum(sym.ceildiv(end, self.keys) - skipped, 0), "tiles")
        has_one_chunk = sym.same(chunks, 1)

        def fetch(step: Dim) -> None:
            """Start loading a step, which is one chunk of one tile of keys. The first brings its values."""
            with block.only_if(step < tiles * chunks):
                tile, chunk = block.name(step // chunks, "fetched"), block.name(step % chunks, "chunk")
                start, depth = block.name(skipped + tile, "start") * self.keys, chunk * self.tile_depth
                if not has_one_chunk or sym.same(step, 0):
                    q_tile.fetch(q, top, depth, step % 2)
                k_tile.fetch(k, start, depth, step % 2)
                with block.only_if(sym.equal(chunk, 0)):
                    v_tile.fetch(v, left, start, tile % 2)
            block.emit(Commit())

        weighted = self.product(block, weights, v_tile, down=self.down)
        softmax = _Softmax(block, heads, weighted)
        fetch(0)
        with block.loop(tiles, "tile") as tile:
            scores = self.product(block, q_tile, k_tile, down=self.down)
            with block.loop(chunks, "chunk") as chunk:
                step = block.name(tile * chunks + chunk, "step")
                # After the barrier this step has arrived, and nobody still reads the other stage.
                block.emit(Wait(0))
                block.barrier()
                fetch(step + 1)
                scores.accumulate(0 if has_one_chunk else step % 2, step % 2)
            softmax.weigh(scores, (head, top, (skipped + tile) * self.keys), self.operand_type)
            if isinstance(weighted, TensorProduct) and self.weights_in_registers:
                weighted.accumulate_sums(scores, tile % 2)
            else:
                with block.unrolled(int(scores.sums.size)) as number:
                    block.store(weights.buffer, (0, *scores.position(number)), scores.sums[number])
                block.emit(WarpBarrier())  # a warp reads only the weights of its own queries
                weighted.accumulate(0, tile % 2)
        softmax.normalise()
        return weighted


class _Softmax:
    """For each query of a thread, the peak so far, and the thread's share of the total weight."""

    def __init__(self, block: Block, heads: Heads, weighted: Product) -> None:
        self.block, self.heads, self.weighted = block, heads, weighted
        self.peaks, self.totals = (
            block.local((weighted.rows,), heads.dtype, name) for name in ("peaks", "totals")
        )
        with block.unrolled(weighted.rows) as row:
            block.store(self.peaks, row, heads.hidden)
            block.store(self.totals, row, 0)

    def weigh(self, scores: Product, corner: tuple[Dim, Dim, Dim], operand_type: str) -> None:
        """Turn the scores into weights, and scale the earlier sums to the new peaks."""
        block, heads, (head, top, start), sums = self.block, self.heads, corner, scores.sums
        with block.unrolled(scores.rows, "row") as row:
            highest = block.declare(self.peaks[row], "highest")
            with scores.in_row(row) as number:
                i, j = scores.position(number)
                query, key = block.name(top + i, "query"), block.name(start + j, "key")
                block.store(sums, number, heads.logit_at(head, query, key, sums[number]))
                block.assign(highest, tir.max(highest, sums[number]))
            block.all_reduce("max", highest, scores.row_members)
            base = block.let(heads.base(highest), "base")
            factor = block.let(tir.exp(self.peaks[row] - base), "factor")
            total = block.declare(self.totals[row] * factor, "total")
            with scores.in_row(row) as number:
                # The total is of the weights as they are rounded, so that they still add up to 1.
                block.store(sums, number, tir.exp(sums[number] - base).astype(operand_type))
                block.assign(total, total + sums[number])
            block.store(self.peaks, row, highest)
            block.store(self.totals, row, total)
            with self.weighted.in_row(row) as number:
                block.store(self.weighted.sums, number, self.weighted.sums[number] * factor)

    def normalise(self) -> None:
        """Divide the sums by the total weights. The threads of a query add up their shares only now."""
        block, weighted = self.block, self.weighted
        with block.unrolled(weighted.rows, "row") as row:
            total = block.declare(self.totals[row], "total")
            block.all_reduce("sum", total, weighted.row_members)
            with weighted.in_row(row) as number:
                block.store(weighted.sums, number, self.heads.normalised(weighted.sums[number], total))


def schedule_tiles(plan: Plan, heads: Heads, enabled: Dim) -> None:
    if not sym.same(enabled, 0):
        _Schedule(plan, heads).write(enabled)
