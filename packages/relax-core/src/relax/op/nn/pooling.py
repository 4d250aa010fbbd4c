"""Pooling in one to three dimensions."""

from relax import dtypes, sym, te, tir
from relax.op.definition import Operator
from relax.op.nn.sliding import Layout, Padding, Sizes, Sliding, spatial_axes
from relax.sym import Dim
from relax.te import Tensor


def _taps_counted(windows: Sliding, outputs: list[Dim], include_pad: bool) -> Dim:
    """How many taps of a window lie on the data, or on the data and its padding."""
    count: Dim = 1
    for axis, output in enumerate(outputs):
        start, gap = output * windows.strides[axis], windows.dilation[axis]
        low = 0 if include_pad else windows.before[axis]
        high = windows.padded[axis] if include_pad else low + windows.sizes[axis]
        first = sym.maximum(sym.ceildiv(low - start, gap), 0)
        count *= sym.maximum(sym.minimum(sym.ceildiv(high - start, gap), windows.taps[axis]) - first, 0)
    return count


def _pooling(kind: str, rank: int) -> Operator[Tensor]:
    space = spatial_axes(rank)

    def pooling(
        data: Tensor,
        pool_size: Sizes = (1,) * rank,
        strides: Sizes = (1,) * rank,
        padding: Padding = (0,) * 2 * rank,
        dilation: Sizes = (1,) * rank,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        layout: str = "NC" + space,
        out_layout: str | None = None,
    ) -> Tensor:
        source, result = Layout(layout, "NC" + space), Layout(out_layout or layout, "NC" + space)
        batch, channels, *sizes = source.logical_shape(data)
        windows = Sliding.of(sizes, pool_size, strides, padding, dilation)

        def element(*i: Dim) -> tir.Expr:
            n, c, *outputs = result.logical(i)
            tap = windows.reduce_axes()
            index = [n, c, *windows.positions(outputs, tap)]
            if kind == "max":
                return te.max(windows.read(data, source, index, dtypes.lowest(data.dtype)), axis=tap)  # type: ignore[no-any-return]
            total = te.sum(tir.widen(windows.read(data, source, index, 0)), tap)
            return (total / _taps_counted(windows, outputs, count_include_pad)).astype(data.dtype)  # type: ignore[no-any-return]

        shape = result.physical_shape([batch, channels, *windows.counts(ceil_mode)])
        return te.compute(shape, element, pooling.__name__)

    pooling.__name__ = f"{kind}_pool{rank}d"
    pooling.__doc__ = f"The {'greatest' if kind == 'max' else 'average'} value in each window."
    return Operator(f"nn.{pooling.__name__}", pooling)


max_pool1d, max_pool2d, max_pool3d = (_pooling("max", rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_pooling("avg", rank) for rank in (1, 2, 3))
