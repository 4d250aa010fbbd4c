"""The loops of Winograd's method.

    parallel for each block of patches, and band of panels:
        for each patch:  inputs[patch] = its transformed pixels, or the plain ones if it is uneven
        for each panel of filters:
            for each position in a patch:
                sums[all patches, position] = inputs[all patches, position] @ weights[panel, position]
            for each patch:
                sums[patch] = its sums transformed back, or if it is uneven its direct convolution
                result[patch] = epilogue(sums[patch])

`inputs` and `sums` never leave their core's cache. `patches` has the transforms, and says what is uneven.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relax import sym, tir
from relax.lowering import Contraction, cost, size_of, spread
from relax.sym import Dim
from relax.te import Array
from relax_target_llvm.ranges import even_part
from relax_target_llvm.schedule.packing import pack_panels, weight_axes
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.prefetch import prefetch_along
from relax_target_llvm.schedule.product import columns_in_panel, prefetch_stride_for
from relax_target_llvm.schedule.vector_loops import SMALL_BODY
from relax_target_llvm.schedule.vectors import Vectors
from relax_target_llvm.schedule.winograd.patches import UNEVEN, input_routine, output_routine
from relax_target_llvm.schedule.winograd.transforms import weight_transform
from relax_target_llvm.statements import CACHE_LINE, Invoke, define
from relax_target_llvm.tile.operands import Operands
from relax_target_llvm.tile.routines import multiply

_MIN_PATCHES_PER_BLOCK, _MAX_PATCHES_PER_BLOCK = 24, 64
"""The limits for a block, which otherwise fills three quarters of L2. Each block reads all the weights, and
needs about this many patches to hide that (see the cost model in `choice`). Estimates."""
_MIN_PATCHES_PER_THREAD = 20
"""The fewest patches for which a thread reads all the weights, by the same reasoning. An estimate."""


def schedule_winograd(plan: Plan, contraction: Contraction, side: int) -> None:
    """Write the loops of a convolution, with patches of `side` by `side` outputs."""
    _Loops(plan, contraction, side).write()


@dataclass(frozen=True)
class _Patch:
    """Where a patch lies: the indices of its image, and its first row and column."""

    image: dict[sym.Var, Dim]
    top: Dim
    left: Dim


class _Loops:
    def __init__(self, plan: Plan, contraction: Contraction, side: int) -> None:
        self.plan, self.b, self.contraction = plan, plan.builder, contraction
        self.side, self.span, self.positions = side, side + 2, (side + 2) ** 2
        """A patch has `side` outputs along each axis, reads `span` pixels, and has `positions` in all."""
        *self.images, self.y, self.x = contraction.rows
        self.height, self.width = tir.extent_of(self.y), tir.extent_of(self.x)
        (self.filter,), self.channels = contraction.columns, int(contraction.node.dims[-1])
        self.filters = int(tir.extent_of(self.filter))
        self.tile = plan.tile(self.filters, "float32")
        self.panels = int(sym.ceildiv(self.filters, self.tile.columns))
        self.grid = [size_of(self.images), sym.ceildiv(self.height, side), sym.ceildiv(self.width, side)]
        self.place, self.value = plan.flatten(contraction.nest.place), plan.flatten(contraction.epilogue)

        # Each patch has a row of `inputs` and of `sums`. One cache line more keeps the rows' stride off
        # a power of two, at which they would all compete for the same sets of the cache.
        input_row = self.positions * self.channels + CACHE_LINE // 4
        sum_row = self.positions * self.tile.columns + CACHE_LINE // 4
        fitting = plan.machine.l2 * 3 // 4 // (4 * (input_row + sum_row))
        self.block = min(max(fitting, _MIN_PATCHES_PER_BLOCK), _MAX_PATCHES_PER_BLOCK)
        self.inputs = plan.private((self.block, input_row), "float32", "inputs")
        self.sums = plan.private((self.block, sum_row), "float32", "sums")
        self.weights, self.plain_weights = self._pack_weights()

    def _pack_weights(self) -> tuple[tir.Buffer, tir.Buffer]:
        """The weights in panels: transformed, and as they are for the uneven patches."""
        known = self.plan.known([self.contraction.b], weight_axes(self.contraction))
        channels, columns = self.channels, self.tile.columns
        along_both_axes = np.kron(weight_transform(self.side), weight_transform(self.side)).astype(np.float32)

        def fill_transformed(packed: Array, weights: Array) -> None:
            for number, panel in enumerate(packed):
                filters = np.moveaxis(weights[number * columns : (number + 1) * columns], 0, -1)
                padded = np.zeros((3, 3, channels, columns), np.float32)
                padded[..., : filters.shape[-1]] = filters
                with np.errstate(all="ignore"):
                    np.matmul(along_both_axes, padded.reshape(9, -1), out=panel.reshape(len(panel), -1))

        def fill_plain(packed: Array, weights: Array) -> None:
            pack_panels(weights[None], packed[None])

        transformed_shape = (self.panels, self.positions, channels, columns)
        return (
            self.plan.prepare(known, "winograd", transformed_shape, "float32", fill_transformed),
            self.plan.prepare(known, "taps", (self.panels, 9 * channels, columns), "float32", fill_plain),
        )

    def _blocks_and_bands(self, patches: Dim) -> tuple[Dim, Dim]:
        """Into how many parts to cut the patches, and the panels.

        Threads that divide the patches each read all the weights, and threads that divide the panels each
        transform all the patches. So they divide the patches if there are enough, or too few panels.
        """
        b = self.b
        if_enough_patches = sym.minimum(patches // _MIN_PATCHES_PER_THREAD, tir.THREADS)
        if_too_few_panels = sym.minimum(sym.ceildiv(tir.THREADS, self.panels), patches)
        sharers = define(b, sym.maximum(if_enough_patches, if_too_few_panels, 1), "sharers")
        blocks_for_each = sym.ceildiv(patches, sharers * self.block)
        blocks = define(b, sym.minimum(blocks_for_each * sharers, patches), "blocks")
        return blocks, define(b, sym.minimum(sym.ceildiv(tir.THREADS, sharers), self.panels), "bands")

    def write(self) -> None:
        b = self.b
        patches = define(b, sym.product(self.grid), "patches")
        blocks, bands = self._blocks_and_bands(patches)
        with (
            b.parallel([blocks, bands], self.plan.thread) as (block, band),
            Vectors.open(b, self.tile.width) as vectors,
        ):
            first, count = even_part(b, patches, blocks, block)
            first_panel, panels = even_part(b, self.panels, bands, band)
            offsets = b.local((self.block,), "int64", "offsets")
            states = b.local((self.block,), "int32", "states")
            with b.loop(count) as row:
                b.store(offsets, row, row * self.inputs.shape[-1])
                self._fill_inputs(row, self._patch(first + row), states[row])
            with b.loop(panels) as panel_in_band:
                panel = first_panel + panel_in_band
                self._multiply(panel, count, offsets)
                with b.loop(count) as row:
                    self._prefetch_outputs(self._patch(sym.minimum(first + row + 1, patches - 1)), panel)
                    with b.when(states[row] == UNEVEN):
                        self._convolve_directly(panel, row)
                    with b.otherwise():
                        self._transform_back(panel, row, states[row])
                    self._store_outputs(vectors, row, self._patch(first + row), panel)

    def _patch(self, number: Dim) -> _Patch:
        image, y, x = (define(self.b, index, "at") for index in sym.unravel(number, self.grid))
        return _Patch(spread(self.images, image), y * self.side, x * self.side)

    def _fill_inputs(self, row: Dim, patch: _Patch, state: tir.Expr) -> None:
        """Fill a row of `inputs` with a patch, and the element `state` with its state."""
        data, width = self.plan.flatten(self.contraction.a), self.tile.width
        load = data if isinstance(data, tir.Load) else data.args[0]  # the routine widens it
        assert isinstance(load, tir.Load)
        # A tap moves through the data as an output does, so pixel (y, x) is the first tap of output (y, x).
        # The data has two rows and columns more than the result.
        corner = {**patch.image, self.y: patch.top, self.x: patch.left}
        first = tir.substitute(load, corner | dict.fromkeys(self.contraction.node.axes, 0))
        down, across = (sym.stride_of(load.offset, axis) for axis in (self.y, self.x))
        assert down is not None and across is not None
        ends = self.height + 1 - patch.top, self.width + 1 - patch.left
        routine = input_routine(self.side, load.dtype, width, self.channels % width)
        places = first, self.inputs[row, 0], state
        self.b.emit(Invoke(routine, places, (down, across, *ends, self.channels // width)))

    def _multiply(self, panel: Dim, patches: Dim, offsets: tir.Buffer) -> None:
        """Fill `sums`, as (patch, position, filter), by one small matmul for each position."""
        b, tile = self.b, self.tile
        strips = define(b, sym.ceildiv(patches, tile.rows), "strips")
        prefetch_stride = prefetch_stride_for(b, tile, strips)
        with b.loop(self.positions) as position, b.loop(strips) as strip:
            top, height = even_part(b, patches, strips, strip)
            operands = Operands(
                data=self.inputs[0, position * self.channels],
                row_offsets=offsets[top],
                panel=self.weights[panel, position, 0, 0],
                sums=self.sums[top, position * tile.columns],
                upcoming=self.weights[panel, position + 1, 0, strip * self.channels * prefetch_stride],
                rows=height,
                steps=self.channels,
                sums_stride=self.sums.shape[-1],
                prefetch_stride=prefetch_stride,
            )
            multiply(b, tile, operands)

    def _convolve_directly(self, panel: Dim, row: Dim) -> None:
        """Replace a row of `sums` by the outputs of its uneven patch, as (output, filter)."""
        b, tile, side, channels = self.b, self.tile, self.side, self.channels
        outputs = side * side
        windows, strips = b.local((outputs,), "int64", "windows"), sym.ceildiv(outputs, tile.rows)
        with b.grid((side, side)) as (i, j):
            b.store(windows, i * side + j, (i * self.span + j) * channels)
        with b.grid((3, 3, strips)) as (down, across, strip):
            top, height = even_part(b, outputs, strips, strip)
            operands = Operands(
                data=self.inputs[row, (down * self.span + across) * channels],
                row_offsets=windows[top],
                panel=self.plain_weights[panel, (down * 3 + across) * channels, 0],
                sums=self.sums[row, top * tile.columns],
                rows=height,
                steps=channels,
                sums_stride=tile.columns,
                accumulates=down + across,  # 0 for the first tap only
            )
            multiply(b, tile, operands)

    def _prefetch_outputs(self, patch: _Patch, panel: Dim) -> None:
        """Fetch what the epilogue of `patch` will touch, while the patch before it is transformed."""
        columns = self.tile.columns
        with self.b.grid((self.side, self.side)) as (i, j):
            output = {**patch.image, self.y: patch.top + i, self.x: patch.left + j}
            prefetch_along(self.b, self.place, self.value, output, self.filter, panel * columns, columns)

    def _transform_back(self, panel: Dim, row: Dim, state: tir.Expr) -> None:
        """Replace a row of `sums` by the outputs of its even patch, as (output, filter)."""
        tile = self.tile
        vectors = sym.ceildiv(columns_in_panel(self.b, self.filters, panel, tile), tile.width)
        routine = output_routine(self.side, tile.width, tile.columns)
        self.b.emit(Invoke(routine, (self.sums[row, 0], state), (vectors,)))

    def _store_outputs(self, vectors: Vectors, row: Dim, patch: _Patch, panel: Dim) -> None:
        """Run the epilogue on those outputs in a row of `sums` that lie in the image."""
        b, side, columns = self.b, self.side, self.tile.columns
        inside = sym.minimum(self.height - patch.top, side), sym.minimum(self.width - patch.left, side)
        used = columns_in_panel(b, self.filters, panel, self.tile)
        with b.grid(inside) as (down, across):
            at = tir.Rewriter({**patch.image, self.y: patch.top + down, self.x: patch.left + across})
            place, value = at(self.place), at(self.value)

            def store(column: Dim) -> None:
                total = self.sums[row, (down * side + across) * columns + column]
                at = tir.Rewriter({self.filter: panel * columns + column, self.contraction.total: total})
                vectors.store(at(place), at(value))

            vectors.loop(used, store, cost(value) + SMALL_BODY)
