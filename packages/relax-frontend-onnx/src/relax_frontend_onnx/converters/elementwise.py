"""Arithmetic, comparisons and logic, element by element."""

from functools import reduce
from typing import Any

import numpy as np

from relax import dtypes, op
from relax.errors import DTypeError, ModelError
from relax.ir import Expr, Op, const
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import converter
from relax_frontend_onnx.values import Symbolic, contents_of, narrowed

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Floor", "Round", "Sign", "Sqrt", "Exp", "Log")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sigmoid")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p")},
    "Neg": "negative",
    "Not": "logical_not",
    "BitwiseNot": "bitwise_not",
    "Relu": "nn.relu",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}
_VARIADIC: dict[str, Any] = {"Sum": op.add, "Mean": op.add, "Max": op.maximum, "Min": op.minimum}


@converter(*_UNARY)
def unary(node: Node, x: Expr) -> Any:
    return Op.get(_UNARY[node.op_type])(x)


@converter(*_BINARY)
def binary(node: Node, a: Expr, b: Expr) -> Any:
    return Op.get(_BINARY[node.op_type])(a, b)


@converter(*_VARIADIC)
def variadic(node: Node, *inputs: Expr) -> Any:
    if not inputs:
        raise ModelError("it has no inputs")
    result = reduce(lambda a, b: node.emit(_VARIADIC[node.op_type](a, b)), inputs)
    return result / len(inputs) if node.op_type == "Mean" else result


@converter("Erf")
def erf(node: Node, x: Expr) -> Any:
    return op.erf(x if dtypes.is_float(x.dtype) else x.astype("float64")).astype(x.dtype)


@converter("Reciprocal")
def reciprocal(node: Node, x: Expr) -> Any:
    return 1 / x


@converter("Pow")
def power(node: Node, x: Expr, y: Expr) -> Any:
    """Since opset 12 the exponent may have another type. The result has that of the base."""
    if x.dtype == y.dtype:
        return x**y
    if dtypes.is_integer(x.dtype):
        common = "int64" if dtypes.is_integer(y.dtype) else "float64"
    else:
        common = dtypes.arithmetic(x.dtype)
    return narrowed(x.astype(common) ** y.astype(common), x.dtype)


def _require_divisors(node: Node, a: Expr, b: Expr) -> None:
    """Check that a divisor which is a size is not 0.

    A quotient of sizes is worked out on import, so no kernel is left to refuse it.
    """
    if isinstance(b, Symbolic) and contents_of(a) is not None:
        for size in b.contents.flat:
            if not isinstance(size, int):
                node.require(size != 0, f"an integer is divided by {size}, which is 0")


@converter("Div")
def divide(node: Node, a: Expr, b: Expr) -> Any:
    _require_divisors(node, a, b)
    return op.divide(a, b)


@converter("Mod")
def mod(node: Node, a: Expr, b: Expr, *, fmod: int = 0) -> Any:
    _require_divisors(node, a, b)
    return op.mod(a, b) if one_of("fmod", fmod, 0, 1) else op.floor_mod(a, b)


@converter("BitShift")
def bit_shift(node: Node, x: Expr, y: Expr, *, direction: str) -> Any:
    one_of("direction", direction, "LEFT", "RIGHT")
    return op.left_shift(x, y) if direction == "LEFT" else op.right_shift(x, y)


@converter("Where", moves=True)
def where(node: Node, condition: Expr, x: Expr, y: Expr) -> Any:
    return op.where(condition, x, y)


@converter("Clip")
def clip(node: Node, x: Expr, min: Expr | None, max: Expr | None) -> Any:
    if node.opset >= 11 and any(bound is not None and bound.dtype != x.dtype for bound in (min, max)):
        raise DTypeError(f"the bounds must be {x.dtype}, like the input")
    if dtypes.is_float(x.dtype):  # a missing bound is the last finite number, which infinity is clipped to
        dtype = x.dtype if node.opset >= 11 else "float32"
        largest = float(np.nextafter(*np.array([np.inf, 0], dtypes.to_numpy(dtype))))
        min = const(-largest, dtype) if min is None else min
        max = const(largest, dtype) if max is None else max
    if min is None and max is None:
        return x
    low, high = (None if bound is None else op.reshape(bound, ()).astype(x.dtype) for bound in (min, max))
    return op.clip(x, low, high)
