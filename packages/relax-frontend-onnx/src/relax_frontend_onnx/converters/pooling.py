"""Pooling."""

from typing import Any

from relax import op
from relax.ir import Expr, Op
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import Ints, converter
from relax_frontend_onnx.windows import windows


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
    ceil = bool(ceil_mode) and not w.same
    return Op.get(f"nn.max_pool{len(kernel_shape)}d")(
        x, kernel_shape, w.strides, w.padding, w.dilations, ceil
    )
