"""Resizing, one axis after another."""

from collections.abc import Sequence
from dataclasses import dataclass

from relax import dtypes, sym, te, tir
from relax.errors import DTypeError, IRError
from relax.op.definition import Axes, Operator, Shape, normalize_axes, operator, require_equal, require_rank
from relax.op.image.interpolation import RADIUS, filter_weight, pixel_at, total
from relax.op.indexing import pick
from relax.op.manipulation import replace_at, require_choice, require_sizes
from relax.op.nn.sliding import Layout, per_axis, spatial_axes
from relax.op.statistics import sum
from relax.sym import Dim
from relax.te import Tensor

_MODES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_TIE_TOLERANCE = 1e-6
"""How near the middle between two pixels a coordinate counts as in it, as in ONNX Runtime."""
_ROUNDINGS = {
    "round": lambda x: tir.floor(x + 0.5),
    "round_prefer_ceil": lambda x: tir.floor(x + (0.5 + _TIE_TOLERANCE)),
    "round_prefer_floor": lambda x: tir.ceil(x - (0.5 + _TIE_TOLERANCE)),
    "floor": tir.floor,
    "ceil": tir.ceil,
}


def _real(value: tir.Operand) -> tir.Expr:
    return tir.cast(value, "float64")


@dataclass(frozen=True)
class _Axis:
    """A dimension that goes from `old` entries to `new`."""

    axis: int
    old: Dim
    new: Dim
    mode: str
    scale: tir.Expr | None
    """None where it is `new / old`."""
    region: tuple[tir.Expr, tir.Expr]
    """The start and the end of what "tf_crop_and_resize" takes, as shares of the dimension."""
    precision: str = "float64"
    """What a quotient by `scale` is rounded to. In float32, 4 / 1.6 is still exactly 2.5."""

    def unscaled(self, x: tir.Expr) -> tir.Expr:
        """A distance in the result as one in the source."""
        # Dividing last keeps a coordinate that is exactly whole or half so, which decides the nearest pixel.
        if self.scale is None:
            return tir.as_expr(x * self.old / self.new)
        return _real((x / _real(self.scale)).astype(self.precision))

    def coordinate(self, index: Dim) -> tir.Expr:
        """Where an entry of the result lies in the source."""
        x, last, single = _real(index), _real(self.old - 1), sym.equal(self.new, 1)
        centred = self.unscaled(x + 0.5)
        start, end = self.region
        match self.mode:
            case "asymmetric":
                return self.unscaled(x)
            case "tf_half_pixel_for_nn":
                return centred
            case "align_corners":
                return tir.select(single, 0, x * last / (self.new - 1))
            case "pytorch_half_pixel":
                return tir.select(single, 0, centred - 0.5)
            case "half_pixel_symmetric":
                centred += (_real(self.old) - self.unscaled(_real(self.new))) / 2
            case "tf_crop_and_resize":
                span = (end - start) * last
                return tir.as_expr(start * last + tir.select(single, span / 2, x * span / (self.new - 1)))
        return tir.as_expr(centred - 0.5)

    def whole_factor(self, rounding: str) -> Dim | None:
        """How often the nearest neighbour repeats each entry, if that is all it does."""
        is_centred = self.mode in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        repeats = is_centred and rounding.startswith("round")
        repeats |= self.mode in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"
        factor = sym.exact_quotient(self.new, self.old) if repeats and self.scale is None else None
        return None if factor is None else sym.maximum(factor, 1)


def _nearest(x: Tensor, along: _Axis, rounding: str) -> Tensor:
    """`x` resized along one axis by copying the nearest pixel."""
    factor, axis = along.whole_factor(rounding), along.axis
    table = te.compute(
        [along.new], lambda o: pixel_at(_ROUNDINGS[rounding](along.coordinate(o)), along.old), "pixels"
    )

    def element(*i: Dim) -> tir.Expr:
        return x[replace_at(i, axis, tir.as_index(table[i[axis]]) if factor is None else i[axis] // factor)]

    return te.compute(replace_at(x.shape, axis, along.new), element, "resize")


def _filtered(x: Tensor, along: _Axis, method: str, alpha: float, exclude: bool, antialias: bool) -> Tensor:
    """`x` resized along one axis by a weighted sum of the pixels around each coordinate.

    The pixels and their weights depend only on the place along that axis, so they are tabulated once.
    """
    reach: Dim = RADIUS[method]  # the pixels on each side of a coordinate that have a weight
    stretch = tir.max(along.unscaled(_real(1)), 1) if antialias else 1
    if antialias:
        # Shrinking widens the filter by old / new. A `scale` is data, so the reach, which is a size, is
        # worked out from a lower bound on the exact new size, counted in half entries.
        halves = 2 * along.new - (1 if along.scale is None else 2)
        reach = sym.maximum(sym.ceildiv(2 * reach * along.old, sym.maximum(halves, 1)), reach)
    shape, axis = (2 * reach, along.new), along.axis

    def position(tap: Dim, o: Dim) -> tir.Expr:
        return tir.as_expr(tir.floor(along.coordinate(o)) + (tap + 1 - reach))

    def weight(tap: Dim, o: Dim) -> tir.Expr:
        at = position(tap, o)
        value = filter_weight(method, (at - along.coordinate(o)) / stretch, alpha)
        return tir.select((at >= 0) & (at < along.old), value, 0) if exclude else value

    def pixel_of(tap: Dim, o: Dim) -> tir.Expr:
        # An axis may turn out to keep its size, as the batch does where the sizes are data. Its taps of
        # weight 0 then read the entry's own place, or a NaN would spread to the neighbouring images.
        is_idle = tir.as_expr(sym.equal(along.new, along.old)) & (weight(tap, o) == 0)
        return tir.as_expr(pixel_at(tir.select(is_idle, _real(o), position(tap, o)), along.old))

    pixels = te.compute(shape, pixel_of, "pixels")
    weights = te.compute(shape, weight, "weights")
    weights = (weights / sum(weights, 0) if exclude or antialias else weights).astype(x.dtype)

    def element(*i: Dim) -> tir.Expr:
        def term(tap: Dim) -> tir.Expr:
            pixel, share = x[replace_at(i, axis, tir.as_index(pixels[tap, i[axis]]))], weights[tap, i[axis]]
            # A widened filter has spare taps, which must not bring in a NaN or an infinity from outside it.
            return tir.select(share == 0, 0, pixel * share) if antialias else tir.as_expr(pixel * share)

        if antialias:
            k = te.reduce_axis(shape[0], "tap")
            return te.sum(term(k), k)
        return total([term(tap) for tap in range(shape[0])])

    return te.compute(replace_at(x.shape, axis, along.new), element, "resize")


def _converted(x: Tensor, dtype: str) -> Tensor:
    """`x` as `dtype`. A float that becomes an integer is rounded and clipped."""
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return x.astype(dtype)
    low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
    return te.elementwise(lambda v: tir.cast(tir.min(tir.max(tir.round(v), low), high), dtype), x)


@operator("image.resize")
def resize(
    data: Tensor,
    size: Shape,
    scales: Tensor | None = None,
    roi: Tensor | None = None,
    axes: Axes = None,
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "round",
    cubic_alpha: float = -0.75,
    cubic_exclude: int = 0,
    extrapolation_value: float = 0.0,
    out_dtype: str | None = None,
    antialias: bool = False,
) -> Tensor:
    """Bring `axes`, by default the last ones, to `size` by "nearest_neighbor", "linear" or "cubic".

    The options mean what they do in ONNX's Resize. `scales` has a factor for each axis, and is needed only
    where that is not the ratio of the sizes. `roi` has all starts, then all ends. `cubic_exclude` gives no
    weight to pixels outside the data, and the rounding "round" takes halves up. Integers are rounded.
    """
    mode, count = coordinate_transformation_mode, len(size)
    require_choice(method, ("nearest_neighbor", *RADIUS), "the method")
    require_choice(mode, _MODES, "coordinate_transformation_mode")
    require_choice(rounding_method, _ROUNDINGS, "rounding_method")
    listed = normalize_axes(range(-count, 0) if axes is None else axes, data.ndim)
    if len(listed) != count:
        raise IRError(f"{count} sizes are given for {len(listed)} axes")
    for vector, length, what in ((scales, count, "scales"), (roi, 2 * count, "roi")):
        if vector is not None:
            require_rank(vector, 1, what)
            require_equal(vector.size, length, f"the length of {what} and what the axes need")
    x, crop = data, mode == "tf_crop_and_resize"
    if method in RADIUS and not dtypes.is_float(data.dtype) and dtypes.itemsize(data.dtype) > 4:
        raise DTypeError(f"{data.dtype} cannot be interpolated exactly; convert it with astype")
    if method in RADIUS:
        x = data.astype(dtypes.arithmetic(data.dtype) if dtypes.is_float(data.dtype) else "float64")
    steps = []
    for k, (axis, new) in enumerate(zip(listed, require_sizes(size))):
        te.require(
            sym.any_of([x.shape[axis] > 0, sym.equal(new, 0)]), "an empty dimension cannot be enlarged"
        )
        region = (_real(0), _real(1)) if roi is None else (_real(roi[k]), _real(roi[count + k]))
        if scales is not None or mode.startswith("tf_") or not sym.same(new, x.shape[axis]):
            scale = None if scales is None else scales[k]
            is_rounded = scale is not None and scale.dtype == "float32" and method not in RADIUS
            precision = "float32" if is_rounded else "float64"
            steps.append(_Axis(axis, x.shape[axis], new, mode, scale, region, precision))
    for step in sorted(steps, key=lambda step: -step.axis):
        if method in RADIUS:
            x = _filtered(x, step, method, cubic_alpha, bool(cubic_exclude), antialias)
        else:
            x = _nearest(x, step, rounding_method)

    def extrapolated(*i: Dim) -> tir.Expr:
        value = x[i]
        for step in steps:
            at = step.coordinate(i[step.axis])
            value = tir.select((at < 0) | (at > step.old - 1), tir.cast(extrapolation_value, x.dtype), value)
        return value

    return _converted(
        te.compute(x.shape, extrapolated, "crop") if crop else x, dtypes.canonical(out_dtype or data.dtype)
    )


def _resize(rank: int) -> Operator[Tensor]:
    space = spatial_axes(rank)

    def body(
        data: Tensor,
        size: Shape,
        roi: Sequence[float] | None = None,
        layout: str = "NC" + space,
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "round",
        cubic_alpha: float = -0.75,
        cubic_exclude: int = 0,
        extrapolation_value: float = 0.0,
        out_dtype: str | None = None,
    ) -> Tensor:
        """`resize` the spatial dimensions of `layout`."""
        source = Layout(layout, "NC" + space)
        source.logical_shape(data)
        if set(source.blocks) & set(space):
            raise IRError(f"the layout {layout} has a spatial dimension in blocks, which cannot be resized")
        axes = [source.parts.index((letter, 0)) for letter in space]
        region = (
            None if roi is None else te.compute([len(roi)], lambda k: pick(list(map(_real, roi)), k), "roi")
        )
        options = (method, coordinate_transformation_mode, rounding_method, cubic_alpha, cubic_exclude)
        return resize(
            data, per_axis(size, rank, "size"), None, region, axes, *options, extrapolation_value, out_dtype
        )

    body.__name__ = f"resize{rank}d"
    return Operator(f"image.{body.__name__}", body)


resize1d, resize2d, resize3d = map(_resize, (1, 2, 3))
