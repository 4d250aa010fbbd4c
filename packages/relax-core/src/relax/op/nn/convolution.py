"""Convolution in one to three dimensions."""

from relax import sym, te, tir
from relax.errors import IRError
from relax.op.definition import Operator, require_equal, same_dtype
from relax.op.linear_algebra import dot
from relax.op.nn.sliding import Layout, Padding, Sizes, Sliding, spatial_axes
from relax.sym import Dim
from relax.te import Tensor


def _convolution(rank: int) -> Operator[Tensor]:
    space = spatial_axes(rank)

    def convolution(
        data: Tensor,
        weight: Tensor,
        strides: Sizes = (1,) * rank,
        padding: Padding = (0,) * 2 * rank,
        dilation: Sizes = (1,) * rank,
        groups: int = 1,
        data_layout: str = "NC" + space,
        kernel_layout: str = "OI" + space,
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Tensor:
        """Cross-correlate `data`, padded with zeros, with each filter of `weight`."""
        if groups < 1:
            raise IRError(f"there must be at least one group, not {groups}")
        dtype = out_dtype or same_dtype(data, weight)
        source, kernel = Layout(data_layout, "NC" + space), Layout(kernel_layout, "OI" + space)
        result = Layout(out_layout or data_layout, "NC" + space)
        batch, channels, *sizes = source.logical_shape(data)
        filters, depth, *taps = kernel.logical_shape(weight)
        require_equal(channels, depth * groups, "the channels of data and weight")
        te.require(sym.equal(filters % groups, 0), f"{filters} filters do not divide into {groups} groups")
        windows = Sliding.of(sizes, taps, strides, padding, dilation)
        padded = data
        if windows.padded != windows.sizes:
            shape = source.physical_shape([batch, channels, *windows.padded])
            padded = te.compute(shape, lambda *i: windows.read(data, source, source.logical(i), 0), "pad")

        def element(*i: Dim) -> tir.Expr:
            n, f, *outputs = result.logical(i)
            tap, c = windows.reduce_axes(), te.reduce_axis(depth, "c")
            channel = c if groups == 1 else f // (filters // groups) * depth + c
            pixel = padded[source.physical([n, channel, *windows.positions(outputs, tap)])]
            return dot(pixel, weight[kernel.physical([f, c, *tap])], [*tap, c], dtype)

        return te.compute(result.physical_shape([batch, filters, *windows.counts()]), element, f"conv{rank}d")

    convolution.__name__ = f"conv{rank}d"
    return Operator(f"nn.conv{rank}d", convolution)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
