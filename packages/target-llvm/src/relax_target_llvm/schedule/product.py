"""The loops around the register tile, for a batch of matrix products with an epilogue.

A task takes a block of rows and some panels of columns. It walks k in chunks that fit the cache, and
runs the epilogue on each tile as soon as its sum is complete. While one chunk of a panel is in use, the
tiles prefetch the next between them, so weights arrive from memory behind the arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass

from relax import sym, tir
from relax.lowering.stage_kinds import cost
from relax.sym import Dim
from relax_target_llvm.schedule.microkernel import Tile
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.tasks import share
from relax_target_llvm.schedule.vectors import Vectors, prefetch_along
from relax_target_llvm.statements import define

_LONGEST_SUM = 192
"""Every term after a large one is rounded at that one's size, and language models have such outliers."""
_TASK_ELEMENTS = 1 << 13
"""A task takes several panels if they are smaller than this."""


@dataclass(frozen=True)
class Rows:
    """Where the first operand lies: `place` is its element at k = 0, in terms of the group and the row.

    Along k, `depth` steps of the tile are adjacent, `runs` such stretches lie `run_stride` steps apart, and
    all that is repeated over the `outer` levels, each an extent and a stride.
    """

    place: tir.Load
    depth: Dim
    runs: Dim = 1
    run_stride: Dim = 0
    outer: tuple[tuple[Dim, Dim], ...] = ()


@dataclass(frozen=True)
class Epilogue:
    """For each `group`, row `m` and column `n`, `place` is given `value`, in which `total` is the sum."""

    group: sym.Var
    m: sym.Var
    n: sym.Var
    total: tir.Register
    place: tir.Expr
    value: tir.Expr


def chunk_depth(plan: Plan, tile: Tile) -> int:
    """The steps of k that a panel is used for at a time: with its successor, at most a quarter of L2."""
    depth = max(plan.knobs.chunk_bytes(plan.machine) // tile.row_bytes, 16)
    return min(depth, _LONGEST_SUM) if tile.dtype == "float32" and not tile.bits else depth


@dataclass(frozen=True)
class Product:
    """`packed` is the second operand as (group, panel, k, column)."""

    tile: Tile
    rows: Rows
    packed: tir.Buffer
    epilogue: Epilogue

    def write(self, plan: Plan) -> None:
        _Loops(plan, self.tile, self.rows, self.packed, self.epilogue).write()

    def write_rows(self, plan: Plan, vectors: Vectors, first: Dim, count: Dim) -> None:
        """Some rows of the only group, on the thread that is running."""
        b, loops = plan.builder, _Loops(plan, self.tile, self.rows, self.packed, self.epilogue)
        blocks = define(b, sym.ceildiv(count, loops.block_rows), "blocks")
        with b.loop(blocks) as block:
            start, size = share(b, count, blocks, block)
            loops.block(vectors, 0, first + start, size, 0, self.packed.shape[1])


class _Loops:
    def __init__(self, plan: Plan, tile: Tile, rows: Rows, packed: tir.Buffer, epilogue: Epilogue) -> None:
        self.b, self.tile, self.rows, self.packed, self.end = plan.builder, tile, rows, packed, epilogue
        self.block_rows, self.own_rows = plan.knobs.block_rows, plan.knobs.own_rows
        pieces = 1 if tile.bits else sym.ceildiv(rows.depth, chunk_depth(plan, tile))
        self.pieces = define(self.b, sym.maximum(pieces, 1), "pieces")
        even = rows.depth if sym.same(self.pieces, 1) else sym.ceildiv(rows.depth, self.pieces * 4) * 4
        self.piece = define(self.b, even, "piece")
        self.levels = sym.product(extent for extent, _ in rows.outer)
        self.chunks = define(self.b, sym.maximum(self.levels, 1) * self.pieces, "chunks")

    def write(self) -> None:
        b, tile, end = self.b, self.tile, self.end
        groups, panels, depth, _ = self.packed.shape
        height = define(b, tir.extent_of(end.m), "height")
        each = (
            sym.minimum(_TASK_ELEMENTS // (depth * tile.columns + 1) + 1, panels)
            if isinstance(depth, int)
            else 1
        )
        bands = define(b, sym.ceildiv(panels, sym.maximum(each, 1)), "bands")
        owners = define(
            b, sym.minimum(height // (tir.THREADS * self.own_rows), 1) * (tir.THREADS - 1) + 1, "owners"
        )
        blocks = define(b, sym.ceildiv(height, owners * self.block_rows) * owners, "blocks")
        # Few tasks that do not divide among the threads are each cut into one for every thread.
        coarse = define(b, groups * blocks * bands, "coarse")
        uneven = sym.minimum(coarse % tir.THREADS, sym.maximum(tir.THREADS * 8 - coarse, 0), 1)
        worthwhile = sym.minimum(
            height // (blocks * tile.rows), height * depth * panels * tile.vectors // 8192
        )
        cuts = define(b, sym.maximum(sym.minimum(uneven * tir.THREADS, worthwhile), 1), "cuts")
        with b.parallel([groups, blocks, bands, cuts]) as (group, block, band, cut):
            first, count = share(b, height, blocks * cuts, block * cuts + cut)
            first_panel, panel_count = (band, 1) if sym.same(each, 1) else share(b, panels, bands, band)
            with Vectors.open(b, tile.width) as vectors:
                self.block(vectors, group, first, count, first_panel, panel_count)

    def block(
        self, vectors: Vectors, group: Dim, first: Dim, count: Dim, first_panel: Dim, panels: Dim
    ) -> None:
        b, end = self.b, self.end
        offsets = b.local((self.block_rows,), "int64", "offsets")
        with b.loop(count) as row:
            offset = sym.substitute(self.rows.place.offset, {end.group: group, end.m: first + row})
            b.store(offsets, row, offset // self.tile.packing)
        with b.loop(panels) as panel:
            self._panel(vectors, group, first_panel + panel, first, count, offsets)

    def _panel(
        self, vectors: Vectors, group: Dim, panel: Dim, first: Dim, count: Dim, offsets: tir.Buffer
    ) -> None:
        b, tile, rows, end = self.b, self.tile, self.rows, self.end
        single = sym.same(self.chunks, 1)
        sums = b.local((tile.rows if single else self.block_rows, tile.columns), tile.dtype, "sums")
        tiles = define(b, sym.ceildiv(count, tile.rows), "tiles")
        pace = define(b, sym.ceildiv(tile.columns, tiles), "pace")
        with b.loop(self.chunks) as chunk:
            *outer, piece = sym.unravel(chunk, [*(extent for extent, _ in rows.outer), self.pieces])
            start = piece * self.piece
            whole = sym.same(self.piece * self.pieces, rows.depth)
            depth = self.piece if whole else sym.maximum(sym.minimum(rows.depth - start, self.piece), 0)
            depth = define(b, depth * sym.minimum(self.levels, 1), "depth")
            k = define(b, chunk // self.pieces * tile.panel_rows(rows.depth, rows.runs) + start, "k")
            shift = start + sym.total(index * stride for index, (_, stride) in zip(outer, rows.outer))
            length, last = tile.panel_rows(depth, rows.runs), sym.equal(chunk, self.chunks - 1)
            with b.loop(tiles) as number:
                top, height = share(b, count, tiles, number)
                base = 0 if single else top
                with b.when(last), b.loop(height) as row:
                    fixed = {end.group: group, end.m: first + top + row}
                    prefetch_along(b, end.place, end.value, fixed, end.n, panel * tile.columns, tile.columns)
                tile.multiply(
                    b,
                    rows=height,
                    depth=depth,
                    a=rows.place.buffer[(*[0] * (rows.place.buffer.ndim - 1), shift * tile.packing)],
                    offsets=offsets[top],
                    b=self.packed[group, panel, k, 0],
                    c=sums[base, 0],
                    c_stride=tile.columns,
                    runs=rows.runs,
                    run_stride=rows.run_stride,
                    add=chunk,
                    ahead=self.packed[group, panel, k + length, number * length * pace],
                    pace=pace,
                )
                with b.when(last), b.loop(height) as row:
                    self._finish(
                        vectors, {end.group: group, end.m: first + top + row}, panel, sums, base + row
                    )

    def _finish(
        self, vectors: Vectors, fixed: dict[sym.Var, Dim], panel: Dim, sums: tir.Buffer, row: Dim
    ) -> None:
        end, rewriter = self.end, tir.Rewriter(fixed)
        place, value = rewriter(end.place), vectors.hoisted(rewriter(end.value), [end.n, end.total])

        def body(column: Dim) -> None:
            inner = tir.Rewriter({end.n: panel * self.tile.columns + column, end.total: sums[row, column]})
            vectors.store(inner(place), inner(value))

        vectors.sweep(columns_in(self.b, tir.extent_of(end.n), panel, self.tile), body, cost(value) + 4)


def columns_in(builder: tir.Builder, total: Dim, panel: Dim, tile: Tile) -> Dim:
    """How many of `total` columns lie in `panel`, in a form that shows when they fill whole vectors."""
    if sym.same(total % tile.columns, 0):
        return tile.columns
    if sym.same(total % tile.width, 0):
        vectors = sym.minimum(total // tile.width - panel * tile.vectors, tile.vectors)
        return define(builder, vectors, "vectors") * tile.width
    return define(builder, sym.minimum(total - panel * tile.columns, tile.columns), "columns")
