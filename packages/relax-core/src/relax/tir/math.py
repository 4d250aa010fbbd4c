"""Mathematical functions of kernel values."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from relax import dtypes, sym
from relax.tir.expr import Expr, Operand
from relax.tir.ops import as_expr, binary, cast, unary


def _unary(op: str) -> Callable[[Operand], Expr]:
    def function(x: Operand) -> Expr:
        return unary(op, x)

    function.__name__ = function.__qualname__ = op
    return function


sqrt, exp, expm1, log, log1p, erf = map(_unary, ("sqrt", "exp", "expm1", "log", "log1p", "erf"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
floor, ceil, round, trunc, abs = map(_unary, ("floor", "ceil", "round", "trunc", "abs"))


def _extreme(op: str, on_indices: Callable[..., sym.Dim], values: tuple[Any, ...]) -> Any:
    if all(isinstance(value, int | sym.SymInt) for value in values):
        return on_indices(*values)
    return reduce(lambda a, b: binary(op, a, b), values)


def min(*values: Operand) -> Any:
    """The least of the values: a symbolic integer if they all are."""
    return _extreme("min", sym.minimum, values)


def max(*values: Operand) -> Any:
    """The greatest of the values: a symbolic integer if they all are."""
    return _extreme("max", sym.maximum, values)


def power(x: Operand, y: Operand) -> Expr:
    return binary("pow", x, y)


def atan2(y: Operand, x: Operand) -> Expr:
    return binary("atan2", y, x)


def truncdiv(a: Operand, b: Operand) -> Expr:
    return binary("div", a, b)


def truncmod(a: Operand, b: Operand) -> Expr:
    return binary("mod", a, b)


def rsqrt(x: Operand) -> Expr:
    return binary("div", 1, sqrt(x))


def sigmoid(x: Operand) -> Expr:
    return binary("div", 1, exp(unary("neg", x)) + 1)


def isnan(x: Operand) -> Expr:
    return binary("ne", x, x)


def isinf(x: Operand) -> Expr:
    return binary("eq", abs(x), float("inf")) if dtypes.is_float(as_expr(x).dtype) else as_expr(False)


def isfinite(x: Operand) -> Expr:
    return binary("lt", abs(x), float("inf")) if dtypes.is_float(as_expr(x).dtype) else as_expr(True)


def widen(x: Expr) -> Expr:
    """A 16-bit float as float32, and anything else as it is."""
    return cast(x, dtypes.arithmetic(x.dtype))
