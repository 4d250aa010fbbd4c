"""Pooling."""

import math
from collections.abc import Callable
from typing import Any

from relax import dtypes, ir, op, sym
from relax.errors import ModelError, UnsupportedError
from relax.ir import Expr, Op
from relax_frontend_onnx.indices import positions
from relax_frontend_onnx.kernels.bounds import below
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import Ints, converter
from relax_frontend_onnx.values import integers, narrowed
from relax_frontend_onnx.windows import per_axis, windows


@converter("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Expr) -> Any:
    return (op.max if node.op_type == "GlobalMaxPool" else op.mean)(x, range(2, len(x.shape)), keepdims=True)


@converter("MaxPool")
def max_pool(
    node: Node,
    x: Expr,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Any:
    w = windows(x, kernel_shape, auto_pad, pads, strides, dilations)
    options = (kernel_shape, w.strides, w.padding, w.dilations, bool(ceil_mode) and not w.same)
    values = Op.get(f"nn.max_pool{len(kernel_shape)}d")(x, *options)
    if not node.wants(1):
        return values
    # Relax gives places within one plane, row by row. ONNX counts through the whole tensor.
    places = Op.get(f"nn.argmax_pool{len(kernel_shape)}d")(x, *options).astype("int64")
    batch, channels, *sizes = x.shape
    if one_of("storage_order", storage_order, 0, 1):  # column by column
        rows, places = places, ir.const(0, "int64")
        for axis in reversed(range(len(sizes))):
            coordinate = rows // integers(sym.product(sizes[axis + 1 :])) % integers(sizes[axis])
            places = places * integers(sizes[axis]) + coordinate
    planes = op.reshape(positions(batch * channels), [batch, channels, *[1] * len(sizes)])
    return values, planes * integers(sym.product(sizes)) + places


@converter("AveragePool")
def average_pool(
    node: Node,
    x: Expr,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    w = windows(x, kernel_shape, auto_pad, pads, strides, dilations)
    options = (kernel_shape, w.strides, w.padding, w.dilations, bool(ceil_mode) and not w.same)
    pool = Op.get(f"nn.avg_pool{len(kernel_shape)}d")
    y = pool(x, *options, bool(count_include_pad))
    if count_include_pad and max(w.dilations) > 1 and y.shape != pool(x, *options[:-1], False).shape:
        raise UnsupportedError(
            "runtimes disagree on count_include_pad for dilated windows that ceil_mode puts past the edge"
        )
    return y


def _lp_norm(x: Expr, p: int, total: Callable[[Expr], Expr]) -> Any:
    """`total(abs(x) ** p) ** (1 / p)`."""
    if p < 1:
        raise ModelError(f"p must be at least 1, not {p}")
    # In float64 the powers of float32 values neither overflow nor vanish.
    norm = total(op.abs(x.astype("float64")) ** p) ** (1 / p)
    return narrowed(norm.astype(dtypes.arithmetic(x.dtype)), x.dtype)


@converter("LpPool")
def lp_pool(node: Node, x: Expr, *, p: int = 2, **attributes: Any) -> Any:
    counts = average_pool(node, x, **attributes).shape[2:]
    taps = attributes["kernel_shape"]
    options = [attributes.get(name) for name in ("pads", "strides", "dilations")]
    w = windows(x, taps, attributes.get("auto_pad", "NOTSET"), *options)
    before = w.padding[: len(taps)]
    # With zeros under all of every window, an average is the sum over a fixed count.
    reach = [(count - 1) * step + span for count, step, span in zip(counts, w.strides, w.spans)]
    after = [sym.maximum(end - size - first, 0) for end, size, first in zip(reach, x.shape[2:], before)]
    pool = Op.get(f"nn.avg_pool{len(taps)}d")

    def window_sums(powers: Expr) -> Any:
        return pool(powers, taps, w.strides, before + after, w.dilations, False, True) * math.prod(taps)

    return _lp_norm(x, p, window_sums)


@converter("GlobalLpPool")
def global_lp_pool(node: Node, x: Expr, *, p: int = 2) -> Any:
    return _lp_norm(x, p, lambda powers: op.sum(powers, range(2, len(x.shape)), keepdims=True))


@converter("MaxUnpool")
def max_unpool(
    node: Node,
    x: Expr,
    indices: Expr,
    output_shape: Expr | None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    rank = len(kernel_shape)
    steps, padding = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    cut = map(sym.total, zip(padding, padding[rank:]))
    sizes = [
        (size - 1) * step + span - less
        for size, step, span, less in zip(x.shape[2:], steps, kernel_shape, cut, strict=True)
    ]
    shape = node.builder.sizes([*x.shape[:2], *sizes]) if output_shape is None else node.sizes(output_shape)
    places = below(op.flatten(indices), sym.product(shape), "the indices")
    flat = op.scatter_elements(op.zeros([sym.product(shape)], x.dtype), places, op.flatten(x))
    return op.reshape(flat, shape)
