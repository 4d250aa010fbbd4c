"""Products of matrices."""

from typing import Any

from relax import op
from relax.errors import ShapeError
from relax.ir import Expr
from relax_frontend_onnx.kernels.determinant import det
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
    if len(b.shape) != 2 or (len(a.shape) != 2 and node.opset < 29):
        raise ShapeError(f"it needs two matrices, not the shapes {a.shape} and {b.shape}")
    y = op.matmul(transposed(a, transA), transposed(b, transB))
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    node.builder.require_broadcast(c.shape, y.shape)
    return y + (c if beta == 1 else c * beta)


@converter("Einsum")
def einsum(node: Node, *operands: Expr, equation: str) -> Any:
    return op.einsum(operands, equation)


@converter("Det")
def determinant(node: Node, x: Expr) -> Any:
    return det(x)


def transposed(x: Expr, matrix: int, batch: int = 0) -> Any:
    order = list(range(len(x.shape)))
    if batch:
        order = [*order[1:-1], 0, order[-1]]
    if matrix:
        order[-2:] = order[-2:][::-1]
    return op.permute_dims(x, order) if matrix or batch else x


@converter("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    node: Node,
    a: Expr,
    b: Expr,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    y = op.matmul(transposed(a, transA, transBatchA), transposed(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha
