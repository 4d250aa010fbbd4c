"""Products of matrices."""

from typing import Any

from relax import dtypes, op
from relax.errors import ShapeError
from relax.ir import Expr
from relax_frontend_onnx.kernels.determinant import det
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import converter
from relax_frontend_onnx.values import narrowed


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
    if c is None or beta == 0:
        return narrowed(_scaled_product(transposed(a, transA), transposed(b, transB), alpha), a.dtype)
    y = _scaled_product(transposed(a, transA), transposed(b, transB), alpha, widen=beta != 1)
    node.builder.require_broadcast(c.shape, y.shape)
    c = c if y.dtype == a.dtype else c.astype(y.dtype)
    return narrowed(y + (c if beta == 1 else c * beta), a.dtype)


def _scaled_product(a: Expr, b: Expr, alpha: float, widen: bool = False) -> Any:
    """`a @ b * alpha`. If `alpha` is not 1, or with `widen`, a product of 16-bit floats is given in float32.

    It could leave their range before a factor brings it back.
    """
    wide = dtypes.arithmetic(a.dtype)
    is_narrow = a.dtype == b.dtype and a.dtype != wide
    y = op.matmul(a, b, wide if is_narrow and (widen or alpha != 1) else None)
    return y if alpha == 1 else y * alpha


@converter("Einsum")
def einsum(node: Node, *operands: Expr, equation: str) -> Any:
    return op.einsum(operands, equation)


@converter("Det")
def determinant(node: Node, x: Expr) -> Any:
    return det(x)


def transposed(x: Expr, matrix: int, batch: int = 0) -> Any:
    """`x` as FusedMatMul reads it. `batch` moves the first axis to the last but one, and `matrix` then swaps
    the last two.
    """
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
    y = _scaled_product(transposed(a, transA, transBatchA), transposed(b, transB, transBatchB), alpha)
    return narrowed(y, a.dtype)
