"""Matmul, and convolution as a matmul whose rows are read where they lie.

A task takes a block of rows and some panels of columns. It walks k in chunks that fit the cache, and
runs the epilogue on each tile as soon as its sum is complete. While one chunk of a panel is in use, the
tiles prefetch the next between them, so weights arrive from memory behind the arithmetic.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from relax import sym, tir
from relax.lowering.nest import Contraction, Nest, size_of, spread
from relax.lowering.stage_kinds import cost
from relax.sym import Dim
from relax_target_llvm.schedule.microkernel import Tile
from relax_target_llvm.schedule.packing import packed_operand
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.rows import schedule_rows
from relax_target_llvm.schedule.tasks import share
from relax_target_llvm.schedule.vectors import Vectors
from relax_target_llvm.statements import define

DTYPES = ("float32", "float64", "int32")
_BLOCK_ROWS = int(os.environ.get("X_MB", 264))
"""Enough rows that a panel's trip from memory is well paid for, and few enough that their sums stay in L2."""
_TASK_ELEMENTS = 1 << 13
"""A task takes several panels if they are smaller than this."""


@dataclass(frozen=True)
class _Rows:
    """Where the first operand lies: `place` is its element at k = 0, in terms of the batch and row axes.

    Along k, `depth` elements are adjacent, `runs` such stretches lie `run_stride` apart, and all that is
    repeated for each value of the axes in `outer`, by their strides.
    """

    place: tir.Load
    depth: Dim
    runs: Dim = 1
    run_stride: Dim = 0
    outer: tuple[tuple[Dim, Dim], ...] = ()


def _in_place(a: tir.Expr, axes: tuple[sym.Var, ...], chunk: int) -> _Rows | None:
    if not isinstance(a, tir.Load) or tir.FROM_DATA in a.vars:
        return None
    levels: list[tuple[Dim, Dim]] = [(1, 1)]
    for axis in reversed(axes):
        stride, (extent, inner) = sym.stride_of(a.offset, axis), levels[-1]
        if (
            stride is None
            or set(axes) & sym.free_vars(stride)
            or any(getattr(v, "extent", None) is not None for v in sym.free_vars(stride))
        ):
            return None
        if sym.same(stride, extent * inner):
            levels[-1] = (extent * tir.extent_of(axis), inner)
        else:
            levels.append((tir.extent_of(axis), stride))
    (depth, _), *others = levels
    if sym.same(depth, 1):
        return None
    place = tir.substitute(a, dict.fromkeys(axes, 0))
    assert isinstance(place, tir.Load)
    if others and sym.bounds(depth * others[0][0])[1] <= chunk and sym.nonnegative(others[0][1]):
        return _Rows(place, depth, *others[0], tuple(reversed(others[1:])))
    return _Rows(place, depth, outer=tuple(reversed(others)))


def _gathered(plan: Plan, contraction: Contraction) -> _Rows:
    """Copy the first operand, with its rows adjacent."""
    axes = (*contraction.batch, *contraction.rows, *contraction.node.axes)
    copy = plan.scratch([size_of(axes)], contraction.node.dtype, "rows")
    place = tir.Load.make(copy, (sym.ravel(axes, [tir.extent_of(axis) for axis in axes]),))
    schedule_rows(plan.builder, Nest(axes, place, plan.flatten(contraction.a)), plan.machine)
    first = tir.substitute(place, dict.fromkeys(contraction.node.axes, 0))
    assert isinstance(first, tir.Load)
    return _Rows(first, size_of(contraction.node.axes))


def schedule_contraction(plan: Plan, contraction: Contraction, stored: str | None = None) -> None:
    """`stored` is a narrower type that the second operand is known to fit."""
    tile = Tile.choose(plan.machine, size_of(contraction.columns), contraction.node.dtype, stored)
    chunk = int(os.environ.get("X_KC", 0)) or plan.machine.l2 // 8 // tile.row_bytes
    packed = packed_operand(plan, contraction, tile)
    rows = _in_place(plan.flatten(contraction.a), contraction.node.axes, chunk) or _gathered(
        plan, contraction
    )
    _Loops(plan, contraction, tile, rows, packed, chunk).write()


class _Loops:
    def __init__(
        self, plan: Plan, contraction: Contraction, tile: Tile, rows: _Rows, packed: tir.Buffer, chunk: int
    ) -> None:
        self.b, self.tile, self.rows, self.packed = plan.builder, tile, rows, packed
        b = self.b
        # One index for each group of axes. Offsets that walk a group in order become linear in it.
        groups = (contraction.batch, contraction.rows, contraction.columns)
        self.group, self.m, self.n = flat = [
            sym.Var(name, extent=size_of(axes)) for name, axes in zip("gmn", groups)
        ]
        self.total = tir.Register("sum", tile.dtype)
        joined = tir.Rewriter(
            {axis: index for axes, var in zip(groups, flat) for axis, index in spread(axes, var).items()}
        )
        self.source = joined(rows.place)
        self.place = joined(plan.flatten(contraction.nest.place))
        self.value = joined(
            plan.flatten(tir.substitute(contraction.nest.value, {contraction.node: self.total}))
        )
        self.pieces = define(b, sym.maximum(sym.ceildiv(rows.depth, chunk), 1), "pieces")
        self.piece = define(
            b,
            sym.ceildiv(rows.depth, self.pieces * 4) * 4 if not sym.same(self.pieces, 1) else rows.depth,
            "piece",
        )
        self.chunks = define(
            b, sym.maximum(sym.product(extent for extent, _ in rows.outer), 1) * self.pieces, "chunks"
        )

    def write(self) -> None:
        b, tile = self.b, self.tile
        groups, panels, depth, _ = self.packed.shape
        height = define(b, tir.extent_of(self.m), "height")
        each = (
            sym.minimum(max(_TASK_ELEMENTS // (depth * tile.columns + 1), 1), panels)
            if isinstance(depth, int)
            else 1
        )
        bands = define(b, sym.ceildiv(panels, sym.maximum(each, 1)), "bands")
        blocks = define(b, sym.ceildiv(height, _BLOCK_ROWS), "blocks")
        # Few tasks that do not divide among the threads are each cut into one for every thread.
        coarse = define(b, groups * blocks * bands, "coarse")
        uneven = sym.minimum(coarse % tir.THREADS, sym.maximum(tir.THREADS * 8 - coarse, 0), 1)
        worthwhile = sym.minimum(
            height // (blocks * tile.rows), height * depth * panels * tile.vectors // 8192
        )
        cuts = define(b, sym.maximum(sym.minimum(uneven * tir.THREADS, worthwhile), 1), "cuts")
        with b.parallel([groups, blocks, bands, cuts]) as (group, block, band, cut):
            first, count = share(b, height, blocks * cuts, block * cuts + cut)
            first_panel, panel_count = share(b, panels, bands, band) if not sym.same(each, 1) else (band, 1)
            offsets = b.local((_BLOCK_ROWS,), "int64", "offsets")
            assert isinstance(self.source, tir.Load)
            with b.loop(count) as row:
                b.store(
                    offsets, row, sym.substitute(self.source.offset, {self.group: group, self.m: first + row})
                )
            with Vectors.open(b, tile.width) as vectors, b.loop(panel_count) as panel:
                self._panel(vectors, group, first_panel + panel, first, count, offsets)

    def _panel(
        self, vectors: Vectors, group: Dim, panel: Dim, first: Dim, count: Dim, offsets: tir.Buffer
    ) -> None:
        b, tile, rows = self.b, self.tile, self.rows
        single = sym.same(self.chunks, 1)
        sums = b.local((tile.rows if single else _BLOCK_ROWS, tile.columns), tile.dtype, "sums")
        tiles = define(b, sym.ceildiv(count, tile.rows), "tiles")
        pace = define(b, sym.ceildiv(tile.columns, tiles), "pace")
        assert isinstance(self.source, tir.Load)
        with b.loop(self.chunks) as chunk:
            *outer, piece = sym.unravel(chunk, [*(extent for extent, _ in rows.outer), self.pieces])
            start = piece * self.piece
            depth = (
                self.piece
                if sym.same(self.piece * self.pieces, rows.depth)
                else sym.minimum(rows.depth - start, self.piece)
            )
            present = sym.minimum(sym.product(extent for extent, _ in rows.outer), 1)
            depth = define(b, sym.maximum(depth, 0) * present, "depth")
            k = define(b, chunk // self.pieces * rows.runs * rows.depth + start, "k")
            shift = start + sym.total(index * stride for index, (_, stride) in zip(outer, rows.outer))
            length = depth * rows.runs
            with b.loop(tiles) as number:
                top, height = share(b, count, tiles, number)
                base = 0 if single else top
                tile.multiply(
                    b,
                    rows=height,
                    depth=depth,
                    a=self.source.buffer[shift],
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
                with b.when(sym.equal(chunk, self.chunks - 1)), b.loop(height) as row:
                    self._epilogue(
                        vectors, {self.group: group, self.m: first + top + row}, panel, sums, base + row
                    )

    def _epilogue(
        self, vectors: Vectors, fixed: dict[sym.Var, Dim], panel: Dim, sums: tir.Buffer, row: Dim
    ) -> None:
        rewriter = tir.Rewriter(fixed)
        place, value = rewriter(self.place), vectors.hoisted(rewriter(self.value), [self.n, self.total])

        def body(column: Dim) -> None:
            inner = tir.Rewriter({self.n: panel * self.tile.columns + column, self.total: sums[row, column]})
            vectors.store(inner(place), inner(value))

        vectors.sweep(columns_in(self.b, tir.extent_of(self.n), panel, self.tile), body, cost(value) + 4)


def columns_in(builder: tir.Builder, total: Dim, panel: Dim, tile: Tile) -> Dim:
    """How many of `total` columns lie in `panel`, in a form that shows when they fill whole vectors."""
    if sym.same(total % tile.columns, 0):
        return tile.columns
    if sym.same(total % tile.width, 0):
        return (
            define(builder, sym.minimum(total // tile.width - panel * tile.vectors, tile.vectors), "vectors")
            * tile.width
        )
    return define(builder, sym.minimum(total - panel * tile.columns, tile.columns), "columns")
