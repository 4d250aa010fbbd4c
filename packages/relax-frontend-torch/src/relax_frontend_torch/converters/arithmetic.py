"""Operators that work element by element, with PyTorch's type promotion."""

import math
from collections.abc import Callable
from typing import Any

from relax import dtypes, op
from relax.ir import Expr
from relax_frontend_torch.node import Node, Operand, cast, promoted
from relax_frontend_torch.numbers import floor_quotient
from relax_frontend_torch.registry import converts


def scaled(x: Expr, factor: Operand) -> Expr:
    """`x * factor`, with no product for a factor of 1."""
    return x if isinstance(factor, int | float) and factor == 1 else x * cast(factor, x.dtype)


def hypotenuse(a: Expr, b: Expr) -> Any:
    """`sqrt(a * a + b * b)`, where the squares neither overflow nor vanish."""
    large, small = op.maximum(abs(a), abs(b)), op.minimum(abs(a), abs(b))
    ratio = op.where(op.equal(large, 0), 0, small / large)
    return op.where(op.logical_or(op.isinf(a), op.isinf(b)), math.inf, large * op.sqrt(1 + ratio * ratio))


def _formula(names: str, function: Callable[..., Any], namespace: str = "aten") -> None:
    """Register `function` of operands that all have the type which the result is worked out in."""
    converts(names, namespace)(lambda node, *operands: function(*node.operands(*operands)))


def _rounding(name: str) -> None:
    function = getattr(op, name)
    converts(name)(lambda node, x: function(x) if dtypes.is_float(x.dtype) else x)


def _comparison(name: str, function: Callable[..., Any]) -> None:
    @converts(f"{name}.Tensor {name}.Scalar")
    def compare(node: Node, a: Expr, b: Operand) -> Any:
        dtype = promoted(a, b)  # the result is boolean, so it does not tell in which type to compare
        return function(*(cast(x, "uint8" if dtype == "bool" else dtype) for x in (a, b)))


def _bitwise(name: str) -> Callable[[Expr, Expr], Any]:
    """The operator "and", "or" or "xor", which on booleans is the logical one."""
    return lambda a, b: getattr(op, f"logical_{name}" if a.dtype == "bool" else f"bitwise_{name}")(a, b)


def _in_result_type(names: str, function: Callable[..., Any]) -> None:
    """Register `function` of operands that have the result's own type."""
    converts(names)(lambda node, *operands: function(*(cast(x, node.dtype) for x in operands)))


_SAME_NAME = (
    *("abs", "maximum", "minimum", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "sigmoid"),
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ),
)
for _name in _SAME_NAME:
    _formula(_name, getattr(op, _name))
_formula("neg _neg_view", op.negative)
_formula("square", op.square)
_formula("sign sgn", lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
_formula("reciprocal", lambda x: 1 / x)
_formula("log2", op.log2)
_formula("log10", op.log10)
_formula("exp2", lambda x: op.power(2, x))
_formula("hypot", hypotenuse)
_formula("angle", lambda x: op.where(op.isnan(x), x, cast(x < 0, x.dtype) * math.pi))
_formula("logaddexp", op.log_add_exp)
_formula("mul.Tensor mul.Scalar", op.multiply)
_formula("div.Tensor div.Scalar true_divide.Tensor", op.divide)
_formula("div", op.divide, "prims")
_formula("fmod.Tensor fmod.Scalar", op.mod)
_formula("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", op.floor_mod)
_formula("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", op.power)
_formula("fmax", lambda a, b: op.where(op.logical_or(op.isnan(a), b > a), b, a))
_formula("fmin", lambda a, b: op.where(op.logical_or(op.isnan(a), b < a), b, a))

for _name in ("ceil", "floor", "round", "trunc"):
    _rounding(_name)

_comparison("eq", op.equal)
_comparison("ne", op.not_equal)
_comparison("lt", op.less)
_comparison("le", op.less_equal)
_comparison("gt", op.greater)
_comparison("ge", op.greater_equal)

for _name in ("and", "or", "xor"):
    _in_result_type(f"logical_{_name}", getattr(op, f"logical_{_name}"))
    _in_result_type(
        f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar __{_name}__.Tensor __{_name}__.Scalar",
        _bitwise(_name),
    )
for _name in ("left", "right"):
    _in_result_type(
        f"bitwise_{_name}_shift.Tensor bitwise_{_name}_shift.Tensor_Scalar "
        f"__{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar",
        getattr(op, f"{_name}_shift"),
    )
_in_result_type("logical_not", op.logical_not)
_in_result_type("bitwise_not", op.bitwise_not)

converts("isnan")(lambda node, x: op.isnan(x))
converts("isinf")(lambda node, x: op.isinf(x))


@converts("add.Tensor add.Scalar")
def add(node: Node, a: Operand, b: Operand, alpha: Operand) -> Expr:
    x, y = node.operands(a, b)
    return x + scaled(y, alpha)


@converts("sub.Tensor sub.Scalar")
def subtract(node: Node, a: Operand, b: Operand, alpha: Operand) -> Expr:
    x, y = node.operands(a, b)
    return x - scaled(y, alpha)


@converts("rsub.Tensor rsub.Scalar")
def subtract_from(node: Node, a: Operand, b: Operand, alpha: Operand) -> Expr:
    return subtract(node, b, a, alpha)


@converts("div.Tensor_mode div.Scalar_mode floor_divide")
def divide(node: Node, a: Operand, b: Operand, rounding: str | None = "floor") -> Any:
    x, y = node.operands(a, b)
    if rounding == "floor":
        return floor_quotient(x, y)
    return op.trunc(x / y) if rounding and dtypes.is_float(x.dtype) else x / y


@converts("clamp clamp.Tensor hardtanh clamp_min clamp_min.Tensor")
def clamp(node: Node, x: Expr, low: Operand | None, high: Operand | None = None) -> Any:
    dtype = "uint8" if node.dtype == "bool" else node.dtype
    return op.clip(*(None if value is None else cast(value, dtype) for value in (x, low, high)))


@converts("clamp_max clamp_max.Tensor")
def clamp_above(node: Node, x: Expr, high: Operand) -> Any:
    return clamp(node, x, None, high)


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def where(node: Node, cond: Expr, a: Operand, b: Operand) -> Any:
    return op.where(cast(cond, "bool"), cast(a, node.dtype), cast(b, node.dtype))


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(node: Node, x: Expr, mask: Expr, value: Operand) -> Any:
    return where(node, mask, value, x)


@converts("round.decimals")
def round_to_decimals(node: Node, x: Expr, digits: int) -> Any:
    x, unit = node.operands(x, 10.0 ** abs(digits))
    return op.round(x * unit) / unit if digits >= 0 else op.round(x / unit) * unit
