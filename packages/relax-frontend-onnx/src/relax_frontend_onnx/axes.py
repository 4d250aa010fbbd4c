"""Lists of axes, whose entries may be known only at run time."""

from collections.abc import Sequence
from typing import TypeGuard

from relax import sym
from relax.sym import Dim
from relax_frontend_onnx.flags import flag, pick
from relax_frontend_onnx.node import Node


def are_fixed(dims: Sequence[Dim]) -> TypeGuard[Sequence[int]]:
    return all(isinstance(dim, int) for dim in dims)


def from_front(node: Node, axes: Sequence[Dim], rank: int) -> list[Dim]:
    """The axes, checked to be in range and distinct, with the negative ones counted from the front."""
    for axis in axes:
        node.require(
            sym.all_of([axis >= -rank, axis < rank]), f"the axis {axis} is out of range for rank {rank}"
        )
    counted = [axis % rank for axis in axes]
    for position, axis in enumerate(counted):
        node.require(sym.all_of(axis != other for other in counted[:position]), "an axis is named twice")
    return counted


def spread(axes: Sequence[Dim], values: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
    """`defaults`, with `values` in place of the entries at `axes`, which count from the front."""
    return [
        default
        + sym.total(
            flag(sym.equal(axis, position)) * (v - default) for axis, v in zip(axes, values, strict=True)
        )
        for position, default in enumerate(defaults)
    ]


def marks(node: Node, axes: Sequence[Dim], rank: int) -> list[Dim]:
    """For each dimension, 1 if it is among `axes` and else 0."""
    return node.builder.sizes(spread(from_front(node, axes, rank), [1] * len(axes), [0] * rank))


def without_marked(shape: Sequence[Dim], marked: Sequence[Dim], count: int) -> list[Dim]:
    """`shape` without the `count` entries that are marked."""
    places = [position - sym.total(marked[:position]) for position in range(len(shape))]
    return [
        sym.total(
            flag(sym.equal(place, target)) * (1 - gone) * size
            for place, gone, size in zip(places, marked, shape)
        )
        for target in range(len(shape) - count)
    ]


def around_axis(node: Node, shape: Sequence[Dim], axis: Dim) -> list[Dim]:
    """The sizes before, along and after an axis."""
    (place,) = from_front(node, [axis], len(shape))
    options = [(sym.product(shape[:a]), shape[a], sym.product(shape[a + 1 :])) for a in range(len(shape))]
    return node.builder.sizes([pick(place, sizes) for sizes in zip(*options)])
