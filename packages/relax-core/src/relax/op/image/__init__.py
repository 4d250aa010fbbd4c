"""Operators that resample images."""

from relax.op.image.resizing import resize, resize1d, resize2d, resize3d
from relax.op.image.sampling import affine_grid, grid_sample

__all__ = ["affine_grid", "grid_sample", "resize", "resize1d", "resize2d", "resize3d"]
