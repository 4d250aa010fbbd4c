"""Conversions between element types, and tests for special values."""

from typing import Any

from relax import op
from relax.ir import Expr
from relax_frontend_onnx.element_types import dtype_of
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import converter


@converter("Cast")
def cast(node: Node, x: Expr, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return x.astype(dtype_of(to))


@converter("IsNaN")
def is_nan(node: Node, x: Expr) -> Any:
    return op.isnan(x)
