"""Bounds on what a model may ask of the importer, all far above real use."""

import math
from collections.abc import Sequence

from relax.errors import ModelError, UnsupportedError
from relax.sym import Dim

MAX_RANK = 32
MAX_ELEMENTS = 1 << 56
"""Of one tensor, counting a size of 0 as 1, so that no offset in bytes overflows."""
MAX_DENSIFIED = 1 << 30
"""The elements of a sparse tensor."""
MAX_NESTING = 32
"""Of subgraphs and functions in each other."""
MAX_NODES = 1_000_000
"""After the functions are expanded."""
MAX_RETRIES = 1000
"""How often a branch or a loop's body is built again, after more is known about its types."""
MAX_UNROLLED = 4096
"""Of any list that is spelt out on import, such as the parts of a split."""
MAX_FOLDED = 1024
"""The elements of a tensor that is worked out on import. Larger ones are left to the compiler's passes."""
MAX_SYMBOLIC = 64
"""The elements of a tensor whose contents are followed as symbolic integers."""


def check_shape(shape: Sequence[Dim | None], limit: int = MAX_ELEMENTS) -> None:
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has {len(shape)} dimensions, and the limit is {MAX_RANK}")
    sizes = [size for size in shape if isinstance(size, int)]
    if min(sizes, default=0) < 0:
        raise ModelError(f"the shape {tuple(shape)} has a negative size")
    if math.prod(size or 1 for size in sizes) > limit:
        raise UnsupportedError(f"the shape {tuple(shape)} has more than the limit of {limit} elements")
