"""Reading an image at coordinates that come from data."""

from relax import dtypes, sym, te, tir
from relax.errors import ShapeError
from relax.op.definition import Shape, float_dtype, operator, require_equal, require_rank
from relax.op.image.interpolation import RADIUS, Tap, corners, filter_weight, pixel_at, total
from relax.op.manipulation import require_choice, require_sizes
from relax.op.nn.sliding import Layout, spatial_axes
from relax.sym import Dim
from relax.te import Tensor

_METHODS = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_CUBIC_ALPHA = -0.75
"""The parameter of the cubic filter, which ONNX's and PyTorch's grid sampling fix at this value."""


def _padded(position: tir.Expr, size: Dim, padding_mode: str, align_corners: bool) -> tir.Expr:
    """The position whose value a position outside the image takes."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        low, span = (0, sym.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        turns = tir.round((position - low) / (2 * span))
        position = abs(position - low - turns * (2 * span)) + low
    return tir.as_expr(tir.min(tir.max(position, 0), size - 1))


@operator("image.grid_sample")
def grid_sample(
    data: Tensor,
    grid: Tensor,
    method: str = "bilinear",
    layout: str | None = None,
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Interpolate `data`, of 1 to 3 spatial dimensions, at the points of `grid`.

    `grid` is (batch, coordinate, ...), with x first and the image between -1 and 1. `method` is "nearest",
    "bilinear" or "bicubic", and `padding_mode` "zeros", "border" or "reflection".
    """
    require_choice(method, _METHODS, "the method")
    require_choice(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    rank, kind, real = grid.ndim - 2, _METHODS[method], dtypes.arithmetic(float_dtype(grid))
    if not 1 <= rank <= 3:
        raise ShapeError(f"the grid must have 3 to 5 dimensions, not {grid.ndim}")
    order = Layout(layout or "NC" + spatial_axes(rank), "NC" + spatial_axes(rank))
    batch, channels, *sizes = order.logical_shape(data)
    batch = require_equal(batch, grid.shape[0], "the batches of data and grid")
    require_equal(grid.shape[1], rank, "the numbers of coordinates and of spatial dimensions")
    te.require(sym.all_of(size > 0 for size in sizes), "an empty image cannot be sampled")
    wide = data.dtype if kind == "nearest" else dtypes.arithmetic(float_dtype(data))

    def taps(normalized: tir.Expr, size: Dim) -> list[Tap]:
        """The taps along one axis. One that falls on the zeros outside has the index -1."""
        x = (normalized + 1) * (size - 1) / 2 if align_corners else ((normalized + 1) * size - 1) / 2
        if padding_mode == "border":
            # From here on all taps lie on the border. Much further out, `floor(x) + 1` would round to `x`.
            x = tir.min(tir.max(x, -2), tir.cast(size + 1, real))
        if kind == "nearest":
            weighted = [(tir.round(_padded(x, size, padding_mode, align_corners)), tir.const(1, real))]
        else:
            around = [tir.floor(x) + k for k in range(1 - RADIUS[kind], 1 + RADIUS[kind])]
            weighted = [
                (_padded(at, size, padding_mode, align_corners), filter_weight(kind, at - x, _CUBIC_ALPHA))
                for at in around
            ]
        if padding_mode != "zeros":
            return [(pixel_at(at, size), weight) for at, weight in weighted]
        return [
            (tir.as_index(tir.select((at >= 0) & (at < size), pixel_at(at, size), -1)), w)
            for at, w in weighted
        ]

    def element(*i: Dim) -> tir.Expr:
        n, c, *point = order.logical(i)
        axes = [taps(grid[(n, rank - 1 - a, *point)].astype(real), size) for a, size in enumerate(sizes)]
        terms = []
        for index, weight in corners(axes):
            value = data[order.physical([n, c, *(sym.maximum(k, 0) for k in index)])].astype(wide)
            inside = sym.all_of(k >= 0 for k in index)
            terms.append(tir.select(inside, value * weight.astype(wide), tir.const(0, wide)))
        return total(terms).astype(data.dtype)

    return te.compute(order.physical_shape([batch, channels, *grid.shape[2:]]), element, "grid_sample")


@operator("image.affine_grid")
def affine_grid(data: Tensor, size: Shape, align_corners: bool = True) -> Tensor:
    """The grid with which `grid_sample` applies each affine matrix of `data`, (batch, n, n + 1)."""
    require_rank(data, 3, "the matrices")
    wide, rank = dtypes.arithmetic(float_dtype(data)), data.shape[1]
    sizes = require_sizes(tuple(size) * rank if len(size) == 1 and isinstance(rank, int) else size)
    require_equal(rank, len(sizes), "the rows of a matrix and the number of sizes")
    require_equal(data.shape[2], len(sizes) + 1, "the columns of a matrix and one more than its rows")

    def element(n: Dim, row: Dim, *point: Dim) -> tir.Expr:
        value = data[n, row, len(sizes)].astype(wide)
        for column, (k, extent) in enumerate(zip(reversed(point), reversed(sizes))):
            steps = sym.maximum(extent - align_corners, 1)
            value += data[n, row, column].astype(wide) * (
                tir.cast(2 * k + (not align_corners), wide) / steps - 1
            )
        return value.astype(data.dtype)

    return te.compute((data.shape[0], len(sizes), *sizes), element, "affine_grid")
