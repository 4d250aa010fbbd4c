"""What the author of an operator or of a converter needs: the checks and index arithmetic of our own."""

from relax.op.definition import (
    float_dtype,
    normalize_axes,
    normalize_axis,
    require_equal,
    require_rank,
    same_dtype,
    stand_in,
)
from relax.op.einstein import parse_subscripts
from relax.op.image.interpolation import pixel_at, total
from relax.op.indexing import slice_extent
from relax.op.manipulation import axis_or_flat, replace_at
from relax.op.nn.normalization import feature_axes
from relax.op.nn.sliding import Layout, Sizes, Sliding, both_sides, per_axis, spatial_axes
from relax.op.nn.spatial import padding_pairs
from relax.op.sorting import median_by, precedes, sorting_order, topk_by

__all__ = [
    "Layout",
    "Sizes",
    "Sliding",
    "axis_or_flat",
    "both_sides",
    "feature_axes",
    "float_dtype",
    "median_by",
    "normalize_axes",
    "normalize_axis",
    "padding_pairs",
    "parse_subscripts",
    "per_axis",
    "pixel_at",
    "precedes",
    "replace_at",
    "require_equal",
    "require_rank",
    "same_dtype",
    "slice_extent",
    "sorting_order",
    "spatial_axes",
    "stand_in",
    "topk_by",
    "total",
]
