"""Constants, and the operations that only move elements.

Most have a second form that takes its sizes as operands, which JAX writes when a size is open.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relax import ir, op, sym, te, tir
from relax.sym import Dim
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node
from relax_frontend_jax.sizes import Sizes
from relax_frontend_jax.tensors import Tensor, permuted, reshaped


def _result_shape(importer: Importer, node: Node, given: Sequence[Imported]) -> tuple[Any, ...]:
    """The shape that an operand gives, if there is one, and else the result's declared one."""
    return tuple(importer.dims(given[0])) if given else node.results[0].dims


@converts("constant")
def _constant(importer: Importer, node: Node) -> Tensor:
    array = node.attrs["value"]
    is_splat = array.size > 0 and not any(array.strides)
    return Tensor(ir.const(np.array(array.flat[0], array.dtype) if is_splat else array), array.shape)


@converts("zeros_like")
def _zeros_like(importer: Importer, node: Node, x: Imported) -> Tensor:
    """StableHLO lacks this. `complex_numbers` writes it for the imaginary part of a real tensor."""
    return Tensor(ir.const(0, node.dtype), x.shape)


@converts("iota", "dynamic_iota")
def _iota(importer: Importer, node: Node, *given: Imported) -> Tensor:
    shape, axis = _result_shape(importer, node, given), node.attrs["iota_dimension"]
    counting = op.arange(shape[axis], dtype=node.dtype)
    return Tensor(reshaped(counting, [size if k == axis else 1 for k, size in enumerate(shape)]), shape)


@converts("get_dimension_size")
def _size(importer: Importer, node: Node, x: Imported) -> Sizes:
    return Sizes.of(x.shape[node.attrs["dimension"]], node.dtype)


@converts("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast(importer: Importer, node: Node, x: Imported, *given: Imported) -> Tensor:
    shape, axes = _result_shape(importer, node, given), node.attrs["broadcast_dimensions"]
    is_evident = all(sym.same(size, 1) or sym.same(size, shape[axis]) for size, axis in zip(x.shape, axes))
    if is_evident or node.attrs.get("known_nonexpanding_dimensions"):
        expected = [1 if sym.same(size, 1) else shape[axis] for size, axis in zip(x.shape, axes)]
        return Tensor(importer.with_shape(x, expected).broadcast(shape, axes), shape)
    # Only a run can tell whether an open size is 1, and is stretched, or is already that of the result.
    stretched = Tensor(importer.whole(x), x.shape).broadcast(shape, axes)
    return Tensor(op.broadcast_to(stretched, shape), shape)


@converts("broadcast")
def _broadcast_in_front(importer: Importer, node: Node, x: Imported) -> Tensor:
    """An older form, which only adds leading axes."""
    shape = (*node.attrs["broadcast_sizes"], *x.shape)
    return Tensor(importer.tensor(x).broadcast(shape, range(len(shape) - len(x.shape), len(shape))), shape)


@converts("reshape", "dynamic_reshape")
def _reshape(importer: Importer, node: Node, x: Imported, *given: Imported) -> Tensor:
    shape, tensor = _result_shape(importer, node, given), importer.tensor(x)
    if not tensor.expr.shape and sym.same(sym.product(shape), sym.product(tensor.shape)):
        return Tensor(tensor.expr, shape)  # a broadcast scalar stays one
    is_whole = sym.same(sym.product(tensor.expr.shape), sym.product(tensor.shape))
    return Tensor(reshaped(tensor.expr if is_whole else tensor.whole, shape), shape)


@converts("transpose")
def _transpose(importer: Importer, node: Node, x: Imported) -> Tensor:
    order, compact = node.attrs["permutation"], importer.tensor(x).compact
    return Tensor(permuted(compact, order) if compact.shape else compact, tuple(x.shape[k] for k in order))


@converts("reverse")
def _reverse(importer: Importer, node: Node, x: Imported) -> Imported | ir.Expr:
    return op.flip(importer.whole(x), node.attrs["dimensions"]) if node.attrs["dimensions"] else x


@converts("concatenate")
def _concatenate(importer: Importer, node: Node, *parts: Imported) -> Any:
    return op.concat(list(map(importer.whole, parts)), node.attrs["dimension"])


def sliced(x: ir.Expr, starts: Sequence[Dim], stops: Sequence[Dim], steps: Sequence[Dim]) -> Any:
    """A slice that lies inside `x`."""
    spans = zip(starts, stops, steps)
    axes = [k for k, span in enumerate(spans) if not all(map(sym.same, span, (0, x.shape[k], 1)))]
    turns = [var for var in sym.free_vars(*starts) if isinstance(var, sym.LoopIndex)]
    if turns and len(axes) == 1 and sym.same(stops[axes[0]] - starts[axes[0]], 1):
        # As a `take`, the row that a loop reads lets the passes compute the products of all rows at once.
        return op.expand_dims(op.take(x, ir.PrimValue(starts[axes[0]]), axes[0]), axes[0])
    picked = [[values[axis] for axis in axes] for values in (starts, stops, steps)]
    return op.strided_slice(x, axes, *picked, assume_inbound=True) if axes else x


@converts("slice")
def _slice(importer: Importer, node: Node, x: Imported) -> Any:
    attrs = node.attrs
    return sliced(importer.whole(x), attrs["start_indices"], attrs["limit_indices"], attrs["strides"])


@converts("set_dimension_size")
def _shortened(importer: Importer, node: Node, x: Imported, size: Imported) -> Any:
    """XLA pads a tensor whose size comes from data, and this says how much of an axis is real."""
    axis, (length,) = node.attrs["dimension"], importer.dims(size)
    importer.require(length <= x.shape[axis], f"{length} elements do not fit into {x.shape[axis]}")
    stops = [length if other == axis else whole for other, whole in enumerate(x.shape)]
    return sliced(importer.whole(x), [0] * len(stops), stops, [1] * len(stops))


@converts("real_dynamic_slice")
def _slice_by_operands(importer: Importer, node: Node, x: Imported, *bounds: Imported) -> Any:
    whole = importer.whole(x)
    if all(isinstance(bound, Sizes) for bound in bounds):
        return sliced(whole, *map(importer.dims, bounds))
    return op.dynamic_strided_slice(whole, *(importer.whole(bound).astype("int64") for bound in bounds))


def padded(
    x: te.Tensor, value: Any, low: Sequence[Dim], high: Sequence[Dim], between: Sequence[Dim]
) -> te.Tensor:
    """`x` with `value` before, after and between its elements. Negative amounts cut elements off."""
    if all(sym.same(amount, 0) for amount in (*low, *high, *between)):
        return x
    spans = [size + sym.maximum(size - 1, 0) * gap for size, gap in zip(x.shape, between)]

    def at(*i: Dim) -> tir.Expr:
        places = [index - before for index, before in zip(i, low)]
        inside = sym.all_of(
            sym.all_of([place >= 0, place < span, sym.equal(place % (gap + 1), 0)])
            for place, span, gap in zip(places, spans, between)
        )
        return tir.if_then_else(inside, x[tuple(p // (gap + 1) for p, gap in zip(places, between))], value)

    return te.compute([sum(sizes) for sizes in zip(low, spans, high)], at, "pad")


def scalar_operand(importer: Importer, value: Imported) -> Any:
    """A scalar operand for a kernel: a number if it is known, which the kernel then has in its code."""
    tensor = importer.tensor(value)
    return tensor.expr if tensor.number is None else tir.const(tensor.number, tensor.dtype)


def scalar_value(scalar: te.Tensor | tir.Expr) -> tir.Expr:
    """The value of what `scalar_operand` gave, inside the kernel."""
    return scalar[(0,) * scalar.ndim] if isinstance(scalar, te.Tensor) else scalar


@converts("pad", "dynamic_pad")
def _pad(importer: Importer, node: Node, x: Imported, value: Imported, *amounts: Imported) -> Any:
    keys = ("edge_padding_low", "edge_padding_high", "interior_padding")
    low, high, between = map(importer.dims, amounts) if amounts else (node.attrs[key] for key in keys)
    if all(sym.same(gap, 0) for gap in between) and all(map(sym.nonnegative, (*low, *high))):
        return op.nn.pad(importer.whole(x), list(zip(low, high)), pad_value=importer.whole(value))

    def pad(x: te.Tensor, value: Any) -> te.Tensor:
        return padded(x, scalar_value(value), low, high, between)

    return importer.builder.emit_te(pad, importer.whole(x), scalar_operand(importer, value))


@converts("optimization_barrier", "@Sharding", "sdy.sharding_constraint", "@annotate_device_placement")
def _identity(importer: Importer, node: Node, *operands: Imported) -> list[Imported]:
    """These are hints for XLA, which change no value."""
    return list(operands)
