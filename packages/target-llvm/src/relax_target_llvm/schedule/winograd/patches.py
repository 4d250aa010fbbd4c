"""The transforms of one patch, as two functions that all kernels share, whatever their sizes.

They are most of a Winograd kernel's code, so sharing them cuts its time to compile by more than half.

The transforms mix all pixels of a patch, so each output is rounded at the size of the largest, even one
outside its own window. That is harmless only where the pixels are of like size. A patch with a NaN, an
infinity, an outlier or a window of tiny values is *uneven*. A window of nothing but zeros, as after a ReLU,
is no reason for that: its output is simply set to 0.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from relax import sym, tir
from relax.sym import Dim
from relax_target_llvm.schedule.vectors import Vectors
from relax_target_llvm.schedule.winograd.choice import MAX_MAGNITUDE
from relax_target_llvm.schedule.winograd.transforms import transform_pixels, transform_sums
from relax_target_llvm.statements import Routine

_MAX_RATIO_TO_WINDOW = 64
"""How many times a patch's largest value may exceed that of one of its windows. It multiplies the rounding
error of the transforms, which then stays within 1e-4 of the window's largest value."""

UNEVEN = -1
"""The state of an uneven patch. That of any other has a bit for each output whose window is all zeros."""


@functools.cache
def input_routine(side: int, dtype: str, width: int, odd_channels: int) -> Routine:
    """Transforms a patch of `side` outputs a side, whose channels are whole vectors and `odd_channels` more.

    It reads `data` from the patch's first pixel on, writes `inputs` as (position, channel), and sets
    `state`. An uneven patch is copied as it is. Its sizes are those of `_InputWriter.sizes`.
    """
    writer = _InputWriter(side, dtype, width, odd_channels)
    with Vectors.open(writer.b, width) as vectors:
        writer.write(vectors)
    kernel = tir.Kernel((writer.data, writer.inputs, writer.state), writer.sizes, writer.b.finish())
    return Routine(f"relax_winograd_in_{side}_{dtype}_{width}_{odd_channels}", kernel)


class _InputWriter:
    def __init__(self, side: int, dtype: str, width: int, odd_channels: int) -> None:
        self.b, self.side, self.span = tir.Builder(), side, side + 2
        self.data, self.inputs = tir.Buffer((1,), dtype, "data"), tir.Buffer((1,), "float32", "inputs")
        self.state = tir.Buffer((1,), "int32", "state")
        self.strides = sym.Var("row_stride", signed=True), sym.Var("column_stride", signed=True)
        self.ends = sym.Var("last_row"), sym.Var("last_column")
        """The image's last row and column, counted from the patch's first."""
        whole_vectors = sym.Var("vectors")
        self.sizes = (*self.strides, *self.ends, whole_vectors)
        self.channels = whole_vectors * width + odd_channels

    def _pixel(self, i: Dim, j: Dim, channel: Dim, inset: int = 0) -> tir.Expr:
        """A channel of the patch's pixel (i, j), or of the nearest that lies `inset` inside the image.

        A patch may reach beyond the image. Any pixel serves there, since it only reaches outputs that are
        not stored.
        """
        along_axes = zip((i, j), self.ends, self.strides)
        offset = sym.total(sym.minimum(index, end - inset) * stride for index, end, stride in along_axes)
        return self.data[offset + channel].astype("float32")

    def _input(self, i: Dim, j: Dim, channel: Dim) -> tir.Expr:
        return self.inputs[(i * self.span + j) * self.channels + channel]

    def write(self, vectors: Vectors) -> None:
        b = self.b
        of_patch, *of_centres = self._transform(vectors)
        state = b.declare(tir.const(0, "int32"), "state")
        with b.when(_dwarfs(of_patch, of_centres)):  # only then are the windows looked at one by one
            b.assign(state, self._state_by_windows(vectors, of_patch))
        with b.when(state == UNEVEN), b.grid((self.span, self.span)) as (i, j):
            vectors.loop(self.channels, lambda c: vectors.store(self._input(i, j, c), self._pixel(i, j, c)))
        b.store(self.state, 0, state)

    def _transform(self, vectors: Vectors) -> list[tir.Expr]:
        """Fill `inputs`. Returns the largest magnitude of the patch, and then of each central pixel."""
        b, span = self.b, self.span
        along_rows = b.local((span, span, vectors.width), "float32", "along_rows")
        largest = b.declare(tir.const(0, "int32"), "largest", varying=True)
        # Every window of the patch holds one of its four central pixels. So the smallest of those is a
        # cheap lower bound for the largest value of any window.
        middle = (self.side // 2, self.side // 2 + 1)
        centres = {
            (i, j): b.declare(tir.const(0, "int32"), "centre", varying=True) for i in middle for j in middle
        }

        def transform(channel: Dim) -> None:
            with b.loop(span) as i:
                pixels = [b.let(self._pixel(i, j, channel)) for j in range(span)]
                b.assign(largest, tir.max(tir.max(*map(_magnitude, pixels)), largest))
                for j, value in enumerate(transform_pixels(b, self.side, pixels)):
                    b.store(along_rows, (i, j, vectors.lane), value)
            for position, centre in centres.items():
                b.assign(centre, tir.max(centre, _magnitude(self._pixel(*position, channel, inset=1))))
            with b.loop(span) as across:
                column = [along_rows[down, across, vectors.lane] for down in range(span)]
                for down, value in enumerate(transform_pixels(b, self.side, column)):
                    vectors.store(self._input(down, across, channel), value)

        vectors.loop(self.channels, transform)
        return [_largest_of_lanes(b, each) for each in (largest, *centres.values())]

    def _state_by_windows(self, vectors: Vectors, of_patch: tir.Expr) -> tir.Expr:
        """The state of a patch whose largest magnitude is `of_patch`, from that of each window."""
        b, side, zero = self.b, self.side, tir.const(0, "int32")
        pixels = b.local((self.span, self.span, vectors.width), "int32", "magnitudes")
        with b.grid((self.span, self.span)) as (i, j):
            largest = b.declare(zero, "largest", varying=True)
            vectors.loop(
                self.channels, lambda c: b.assign(largest, tir.max(largest, _magnitude(self._pixel(i, j, c))))
            )
            b.store(pixels, (i, j, vectors.lane), largest)
        empty_windows, smallest = b.declare(zero, "empty"), b.declare(of_patch, "smallest")
        with b.grid((side, side)) as (y, x):
            window = [pixels[y + down, x + across, vectors.lane] for down in range(3) for across in range(3)]
            of_window = _largest_of_lanes(b, tir.max(*window))
            b.assign(empty_windows, empty_windows | tir.select(of_window == 0, _bit(y * side + x), 0))
            b.assign(smallest, tir.select(of_window == 0, smallest, tir.min(smallest, of_window)))
        return tir.select(_dwarfs(of_patch, [smallest]), UNEVEN, empty_windows)


@functools.cache
def output_routine(side: int, width: int, columns: int) -> Routine:
    """Transforms the `sums` of an even patch back in place, from (position, column) to (output, column).

    Its arguments are those sums, the patch's state, and how many vectors of the columns are in use.
    """
    b, span, used = tir.Builder(), side + 2, sym.Var("vectors")
    sums, state = tir.Buffer((span * span, columns), "float32", "sums"), tir.Buffer((1,), "int32", "state")
    along_columns = b.local((side, span, width), "float32", "along_columns")
    with Vectors.open(b, width) as vectors:

        def transform(column: Dim) -> None:
            with b.loop(span) as j:
                line = [sums[i * span + j, column] for i in range(span)]
                for i, value in enumerate(transform_sums(b, side, line)):
                    b.store(along_columns, (i, j, vectors.lane), value)
            with b.loop(side) as down:
                line = [along_columns[down, j, vectors.lane] for j in range(span)]
                for across, value in enumerate(transform_sums(b, side, line)):
                    b.store(sums, (down * side + across, column), value)

        vectors.loop(used * width, transform)
        with b.when(state[0] != 0), b.loop(side * side) as output, b.when((state[0] & _bit(output)) != 0):
            vectors.loop(used * width, lambda column: b.store(sums, (output, column), 0))
    kernel = tir.Kernel((sums, state), (used,), b.finish())
    return Routine(f"relax_winograd_out_{side}_{width}_{columns}", kernel)


def _magnitude(value: tir.Expr) -> tir.Expr:
    """The bits of `abs(value)` as an integer. They are in the order of the values, with NaN the highest."""
    return tir.as_expr(tir.reinterpret(value, "int32") & 0x7FFFFFFF)


def _largest_of_lanes(b: tir.Builder, magnitudes: tir.Expr) -> tir.Expr:
    return b.declare(tir.across_lanes("max", magnitudes), varying=False)


def _dwarfs(largest: tir.Expr, others: Iterable[tir.Expr]) -> tir.Expr:
    """Whether the magnitude `largest` is out of range, a NaN, or far above one of `others`."""
    smallest = tir.reinterpret(tir.min(*others), "float32")
    limit = tir.min(smallest * _MAX_RATIO_TO_WINDOW, MAX_MAGNITUDE)
    return tir.as_expr(~(tir.reinterpret(largest, "float32") <= limit))  # `>` would miss a NaN


def _bit(number: Dim) -> tir.Expr:
    return tir.as_expr(tir.const(1, "int32") << tir.cast(number, "int32"))
