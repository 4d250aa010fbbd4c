"""A converter for each operation of StableHLO, with a file for each family.

Importing a file registers its converters.
"""

from relax_frontend_jax.converters import (
    control,
    elementwise,
    fourier,
    indexing,
    normalization,
    products,
    random,
    reductions,
    shapes,
    sorting,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "fourier",
    "indexing",
    "normalization",
    "products",
    "random",
    "reductions",
    "shapes",
    "sorting",
    "windows",
]
