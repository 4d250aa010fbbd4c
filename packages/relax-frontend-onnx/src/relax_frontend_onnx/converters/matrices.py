"""Products of matrices."""

from typing import Any

from relax import op
from relax.errors import ShapeError
from relax.ir import Expr
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import converter


@converter("MatMul")
def matmul(node: Node, a: Expr, b: Expr) -> Any:
    return op.matmul(a, b)


@converter("Gemm")
def gemm(
    node: Node,
    a: Expr,
    b: Expr,
    c: Expr | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ShapeError(f"it needs two matrices, not the shapes {a.shape} and {b.shape}")
    y = op.matmul(op.permute_dims(a, [1, 0]) if transA else a, op.permute_dims(b, [1, 0]) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    node.builder.require_broadcast(c.shape, y.shape)
    return y + (c if beta == 1 else c * beta)


@converter("Einsum")
def einsum(node: Node, *operands: Expr, equation: str) -> Any:
    return op.einsum(operands, equation)
