"""Quantised tensors, and the products on them."""

from typing import Any

from relax import op
from relax.ir import Expr
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import converter


@converter("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Expr) -> Any:
    low, high = op.minimum(op.min(x), 0), op.maximum(op.max(x), 0)
    scale = op.where(op.equal(high, low), 1, (high - low) / 255)
    zero = op.round(op.clip(-low / scale, 0, 255)).astype("uint8")
    return op.quantize(x, scale, zero, out_dtype="uint8"), scale, zero


@converter("DequantizeLinear")
def dequantize(node: Node, x: Expr, scale: Expr, zero: Expr) -> Any:
    return op.dequantize(x, scale, zero)


def _per_row(vector: Expr | None) -> Any:
    return op.expand_dims(vector, 1) if vector is not None and len(vector.shape) == 1 else vector


@converter("MatMulInteger")
def matmul_integer(node: Node, a: Expr, b: Expr, a_zero: Expr | None, b_zero: Expr | None) -> Any:
    return op.nn.quantized_matmul(a, b, _per_row(a_zero) if len(a.shape) > 1 else a_zero, b_zero)
