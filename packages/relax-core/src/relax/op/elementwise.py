"""Operators that work element by element, and broadcast."""

from collections.abc import Callable
from typing import Any

from relax import dtypes, te, tir
from relax.errors import DTypeError
from relax.op.definition import Operator, operator, same_dtype
from relax.te import Tensor
from relax.tir.ops import binary, unary


def _unary(name: str, formula: Callable[[tir.Expr], Any], doc: str) -> Operator[Tensor]:
    def body(x: Tensor) -> Tensor:
        return te.elementwise(formula, x, name=name)

    body.__name__, body.__doc__ = name, doc
    return Operator(name, body)


def _binary(name: str, formula: str | Callable[[tir.Expr, tir.Expr], Any], doc: str) -> Operator[Tensor]:
    def body(x1: Tensor, x2: Tensor) -> Tensor:
        same_dtype(x1, x2)
        function = (lambda a, b: binary(formula, a, b)) if isinstance(formula, str) else formula
        return te.elementwise(function, x1, x2, name=name)

    body.__name__, body.__doc__ = name, doc
    return Operator(name, body)


def in_float32(formula: Callable[[tir.Expr], tir.Expr]) -> Callable[[tir.Expr], tir.Expr]:
    """A formula of several steps, that rounds a 16-bit float only once."""
    return lambda x: formula(tir.widen(x)).astype(x.dtype)


add = _binary("add", "add", "The sum.")
subtract = _binary("subtract", "sub", "The difference.")
multiply = _binary("multiply", "mul", "The product.")
divide = _binary("divide", "div", "The quotient. Integers are cut towards zero, and division by 0 gives 0.")
floor_divide = _binary("floor_divide", "floordiv", "The quotient, rounded down.")
mod = _binary("mod", "mod", "The remainder, with the sign of `x1`.")
floor_mod = _binary("floor_mod", "floormod", "The remainder, with the sign of `x2`.")
power = _binary("power", "pow", "`x1` to the power `x2`.")
maximum = _binary("maximum", "max", "The greater value, or NaN if either is.")
minimum = _binary("minimum", "min", "The lesser value, or NaN if either is.")
equal = _binary("equal", "eq", "Whether `x1 == x2`.")
not_equal = _binary("not_equal", "ne", "Whether `x1 != x2`.")
less = _binary("less", "lt", "Whether `x1 < x2`.")
less_equal = _binary("less_equal", "le", "Whether `x1 <= x2`.")
greater = _binary("greater", lambda a, b: a > b, "Whether `x1 > x2`.")
greater_equal = _binary("greater_equal", lambda a, b: a >= b, "Whether `x1 >= x2`.")
logical_and = _binary(
    "logical_and", lambda a, b: a.astype("bool") & b.astype("bool"), "Whether both are true."
)
logical_or = _binary(
    "logical_or", lambda a, b: a.astype("bool") | b.astype("bool"), "Whether either is true."
)
logical_xor = _binary(
    "logical_xor", lambda a, b: a.astype("bool") ^ b.astype("bool"), "Whether just one is true."
)

negative = _unary("negative", lambda x: unary("neg", x), "The negation.")
abs = _unary("abs", tir.abs, "The absolute value.")
sqrt = _unary("sqrt", tir.sqrt, "The square root.")
rsqrt = _unary("rsqrt", in_float32(tir.rsqrt), "One over the square root.")
exp = _unary("exp", tir.exp, "The exponential.")
log = _unary("log", tir.log, "The natural logarithm.")
erf = _unary("erf", tir.erf, "The error function.")
tanh = _unary("tanh", tir.tanh, "The hyperbolic tangent.")
sin = _unary("sin", tir.sin, "The sine.")
cos = _unary("cos", tir.cos, "The cosine.")
sigmoid = _unary("sigmoid", in_float32(tir.sigmoid), "The logistic function, `1 / (1 + exp(-x))`.")
isnan = _unary("isnan", tir.isnan, "Whether the value is NaN.")
logical_not = _unary("logical_not", lambda x: ~x.astype("bool"), "Whether the value is false.")


@operator("astype")
def astype(x: Tensor, dtype: str) -> Tensor:
    """Convert to `dtype`. Floats are cut towards zero to make integers."""
    return x.astype(dtypes.canonical(dtype))


@operator("where")
def where(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    if condition.dtype != "bool":
        raise DTypeError(f"the condition must be bool, not {condition.dtype}")
    same_dtype(x1, x2)
    return te.elementwise(tir.select, condition, x1, x2, name="where")


@operator("clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    """Raise `x` to `min`, then lower it to `max`. NaN stays NaN."""
    x = x if min is None else maximum(x, min.astype(x.dtype))
    return x if max is None else minimum(x, max.astype(x.dtype))
