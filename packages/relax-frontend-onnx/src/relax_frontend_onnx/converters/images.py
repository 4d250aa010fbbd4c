"""Resampling images, and the operators of object detection."""

from fractions import Fraction
from typing import Any

from relax import ir, op, sym
from relax.errors import ModelError, ShapeError
from relax.ir import Expr
from relax.op.authoring import normalize_axes
from relax.sym import Dim
from relax_frontend_onnx.limits import MAX_ELEMENTS
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import Ints, converter
from relax_frontend_onnx.values import integers

_METHODS = {"nearest": "nearest_neighbor", "linear": "linear", "cubic": "cubic"}
_SAMPLERS = {
    "nearest": "nearest",
    "linear": "bilinear",
    "bilinear": "bilinear",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}
_MAX_EXACT_TERM = 256
"""The largest numerator or denominator of a scale that is applied to a size in integer arithmetic.

The standard multiplies in float32. With terms this small that is exact for sizes up to 65,536.
"""


def _given(x: Expr | None) -> Expr | None:
    """An optional input of Resize. Opset 11 requires them all, so there an empty vector stands for a missing
    one.
    """
    return None if x is None or x.shape == (0,) else x


def _scaled_size(node: Node, size: Dim, scale: Expr) -> Dim:
    """`floor(size * scale)`: a formula where the scale allows, and else a symbol bound at run time."""
    known = node.known(scale)
    if known is not None:
        if not 0 < known[0] < 2**31:
            raise ModelError(f"the scale {known[0]} is not a positive number")
        ratio = Fraction(known[0])
        if max(ratio.numerator, ratio.denominator) <= _MAX_EXACT_TERM:
            return size * ratio.numerator // ratio.denominator
    product = integers(size).astype("float32") * scale
    is_valid = op.logical_and(scale > 0, product < float(MAX_ELEMENTS))
    return node.size(op.where(is_valid, product, -1).astype("int64"))  # a negative size is refused


def _by_scales(
    node: Node, x: Expr, axes: list[int], scales: Expr, keep_all: bool
) -> tuple[list[int], list[Dim], Any]:
    """The axes that change, their new sizes, and their scales where those say more than the sizes."""
    scales, known = op.reshape(scales.astype("float32"), [len(axes)]), node.known(scales)
    changed = [i for i in range(len(axes)) if keep_all or known is None or known[i] != 1]
    sizes = [_scaled_size(node, x.shape[axes[i]], op.take(scales, integers(i), 0)) for i in changed]
    whole = known is not None and all(float(scale).is_integer() for scale in known)
    return [axes[i] for i in changed], sizes, None if whole else op.take(scales, integers(changed), 0)


def _result_type(x: Expr, method: str, antialias: int = 0) -> str:
    """The type to resize into, before a cast to that of `x`.

    ONNX Runtime cuts linearly interpolated bytes towards zero, as such a cast does, and its quantisers leave
    resizes on bytes. The operator would round them.
    """
    return "float32" if x.dtype in ("int8", "uint8") and method == "linear" and not antialias else x.dtype


@converter("Resize")
def resize(
    node: Node,
    x: Expr,
    roi: Expr | None,
    scales: Expr | None,
    sizes: Expr | None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    if node.opset < 11:  # there the second input is the scales, and the operator is Upsample renamed
        if roi is None:
            raise ModelError("the input 'scales' is missing")
        return upsample(node, x, roi, mode=mode)
    method, coordinates = _METHODS[one_of("mode", mode, *_METHODS)], coordinate_transformation_mode
    policy = one_of(
        "keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller"
    )
    one_of("nearest_mode", nearest_mode, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    along, scales, sizes = list(normalize_axes(axes, len(x.shape))), _given(scales), _given(sizes)
    if scales is not None and sizes is None:
        along, new, scales = _by_scales(node, x, along, scales, keep_all=coordinates == "tf_crop_and_resize")
    elif scales is not None or sizes is None:
        raise ModelError("it needs either scales or sizes")
    elif policy == "stretch":
        new = node.sizes(sizes)
    else:  # one factor serves all axes, and the sizes are rounded to the nearest
        old = integers([x.shape[axis] for axis in along]).astype("float64")
        factor = (op.min if policy == "not_larger" else op.max)(sizes.astype("float64") / old)
        new = node.sizes(op.floor(factor * old + 0.5).astype("int64"))
        scales = op.broadcast_to(factor, old.shape)
    region = _given(roi) if coordinates == "tf_crop_and_resize" else None
    options = (method, coordinates, nearest_mode, cubic_coeff_a, exclude_outside, extrapolation_value)
    if not along:
        return x
    result_type = _result_type(x, method, antialias)
    return op.image.resize(x, new, scales, region, along, *options, result_type, bool(antialias)).astype(
        x.dtype
    )


@converter("Upsample")
def upsample(node: Node, x: Expr, scales: Expr, *, mode: str = "nearest") -> Any:
    method = _METHODS[one_of("mode", "linear" if mode == "bilinear" else mode, "nearest", "linear")]
    along, new, factors = _by_scales(node, x, list(range(len(x.shape))), scales, keep_all=False)
    known = node.known(scales)
    may_shrink = node.op_type == "Resize" if known is None else min(known, default=1) < 1
    if method != "linear" and may_shrink:
        # Before nearest_mode existed, growing rounded down and shrinking rounded up.
        larger = [sym.maximum(size, x.shape[axis]) for axis, size in zip(along, new)]
        x = op.image.resize(x, larger, op.maximum(factors, 1), None, along, method, "asymmetric", "floor")
        return op.image.resize(x, new, op.minimum(factors, 1), None, along, method, "asymmetric", "ceil")
    if not along:
        return x
    y = op.image.resize(
        x, new, factors, None, along, method, "asymmetric", "floor", out_dtype=_result_type(x, method)
    )
    return y.astype(x.dtype)


@converter("GridSample", "com.microsoft.GridSample")
def grid_sample(
    node: Node,
    x: Expr,
    grid: Expr,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Any:
    rank = len(grid.shape)
    points = op.permute_dims(grid, [0, rank - 1, *range(1, rank - 1)])
    return op.image.grid_sample(
        x, points, _SAMPLERS[one_of("mode", mode, *_SAMPLERS)], None, padding_mode, bool(align_corners)
    )


@converter("AffineGrid")
def affine_grid(node: Node, theta: Expr, size: Expr, *, align_corners: int = 0) -> Any:
    sizes = node.sizes(size)[2:]
    return op.permute_dims(
        op.image.affine_grid(theta, sizes, bool(align_corners)), [0, *range(2, len(sizes) + 2), 1]
    )


@converter("RoiAlign")
def roi_align(
    node: Node,
    x: Expr,
    rois: Expr,
    batch_indices: Expr,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"  # opset 16 brought the attribute
    coordinates = coordinate_transformation_mode or default
    one_of("coordinate_transformation_mode", coordinates, "half_pixel", "output_half_pixel")
    aligned = coordinates == "half_pixel"
    exact = "float64" if rois.dtype == "float64" else "float32"
    regions = op.concat([op.expand_dims(batch_indices.astype(exact), 1), rois.astype(exact)], 1)
    pooling = "avg" if one_of("mode", mode, "avg", "max") == "avg" else "max_term"
    return op.vision.roi_align(
        x, regions, (output_height, output_width), spatial_scale, sampling_ratio, aligned, mode=pooling
    )


@converter("MaxRoiPool")
def max_roi_pool(node: Node, x: Expr, rois: Expr, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Any:
    return op.vision.roi_pool(x, rois, pooled_shape, spatial_scale)


@converter("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Expr,
    scores: Expr,
    limit: Expr | None,
    overlap: Expr | None,
    least: Expr | None,
    *,
    center_point_box: int = 0,
) -> Any:
    if one_of("center_point_box", center_point_box, 0, 1):
        if len(boxes.shape) != 3:
            raise ShapeError(f"the boxes must have 3 dimensions, not {len(boxes.shape)}")
        centre, extent = op.split(boxes, [2], 2)
        boxes = op.concat([centre - extent / 2, centre + extent / 2], 2)
    limit = integers(0) if limit is None else limit
    overlap = ir.const(0, "float32") if overlap is None else overlap
    node.require_true(op.logical_and(overlap >= 0, overlap <= 1), "iou_threshold must lie between 0 and 1")
    return op.vision.all_class_non_max_suppression(boxes, scores, limit, overlap, least)[0]
