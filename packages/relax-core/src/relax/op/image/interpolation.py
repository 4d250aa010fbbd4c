"""What resizing and sampling share: the weights of the pixels around a coordinate."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

from relax import tir
from relax.op.indexing import clamped
from relax.sym import Dim

Tap = tuple[Dim, tir.Expr]
"""A pixel along one axis, and its weight."""

RADIUS = {"linear": 1, "cubic": 2}
"""How far from a coordinate a pixel still has weight."""


def filter_weight(method: str, offset: tir.Expr, alpha: float) -> tir.Expr:
    """The triangle, or Keys' cubic with the slope `alpha` at distance 1."""
    d = abs(offset)
    if method == "linear":
        return tir.as_expr(tir.max(1 - d, 0))
    near = (d * (alpha + 2) - (alpha + 3)) * d * d + 1
    return tir.select(d <= 1, near, tir.select(d >= 2, 0, (d - 1) * (d - 2) * (d - 2) * alpha))


def pixel_at(position: tir.Expr, size: Dim) -> Dim:
    """The valid index nearest to a whole float, which may be huge or NaN."""
    return clamped(tir.cast(tir.min(tir.max(position, 0), 2.0**62), "int64"), size)


def corners(axes: Sequence[Sequence[Tap]]) -> list[tuple[tuple[Dim, ...], tir.Expr]]:
    """The index and weight for each way to choose one tap along every axis."""
    return [
        (tuple(index for index, _ in taps), math.prod((weight for _, weight in taps[1:]), start=taps[0][1]))
        for taps in product(*axes)
    ]


def total(terms: Sequence[tir.Expr]) -> tir.Expr:
    return reduce(lambda a, b: a + b, terms)
