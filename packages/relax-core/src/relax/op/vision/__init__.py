"""The operators of object detection."""

from relax.op.vision.regions import roi_align, roi_pool
from relax.op.vision.suppression import all_class_non_max_suppression, get_valid_counts, non_max_suppression

__all__ = [
    "all_class_non_max_suppression",
    "get_valid_counts",
    "non_max_suppression",
    "roi_align",
    "roi_pool",
]
