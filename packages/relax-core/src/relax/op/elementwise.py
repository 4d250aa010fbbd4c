"""Operators that work element by element, and broadcast."""

import math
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
    """A formula whose own constants are not rounded to a 16-bit float."""
    return lambda x: tir.narrow(formula(tir.widen(x)), x.dtype)


@operator("narrowed")
def narrowed(x: Tensor, dtype: str) -> Tensor:
    """A result that was worked out in a wider type, as `dtype`.

    Unlike `astype`, it leaves a float32 unrounded for the next operator, as arithmetic on 16-bit floats does.
    """
    dtype = dtypes.canonical(dtype)
    return x if x.dtype == dtype else te.elementwise(lambda value: tir.narrow(value, dtype), x, name="narrow")


def _sign(x: tir.Expr) -> tir.Expr:
    return tir.select(tir.isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def _log_add_exp(x1: tir.Expr, x2: tir.Expr) -> tir.Expr:
    a, b = tir.widen(x1), tir.widen(x2)
    rest = tir.select(a == b, math.log(2), tir.log1p(tir.exp(-tir.abs(a - b))))  # inf - inf is NaN
    return tir.narrow(tir.max(a, b) + rest, x1.dtype)


add = _binary("add", "add", "The sum.")
subtract = _binary("subtract", "sub", "The difference.")
multiply = _binary("multiply", "mul", "The product.")
divide = _binary(
    "divide", "div", "The quotient. Integers are cut towards zero, and dividing them by 0 is an error."
)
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
bitwise_and = _binary("bitwise_and", "and", "The bits that are set in both.")
bitwise_or = _binary("bitwise_or", "or", "The bits that are set in either.")
bitwise_xor = _binary("bitwise_xor", "xor", "The bits that are set in just one.")
left_shift = _binary("left_shift", "shl", "`x1 << x2`.")
right_shift = _binary("right_shift", "shr", "`x1 >> x2`, which keeps the sign.")
atan2 = _binary("atan2", "atan2", "The angle of the point `(x2, x1)`.")
log_add_exp = _binary("log_add_exp", _log_add_exp, "`log(exp(x1) + exp(x2))`, without overflow.")

negative = _unary("negative", lambda x: unary("neg", x), "The negation.")
abs = _unary("abs", tir.abs, "The absolute value.")
sqrt = _unary("sqrt", tir.sqrt, "The square root.")
rsqrt = _unary("rsqrt", in_float32(tir.rsqrt), "One over the square root.")
exp = _unary("exp", tir.exp, "The exponential.")
log = _unary("log", tir.log, "The natural logarithm.")
log2 = _unary("log2", tir.log2, "The logarithm to the base 2, which is exact at its powers.")
log10 = _unary("log10", tir.log10, "The logarithm to the base 10, which is exact at its powers.")
erf = _unary("erf", tir.erf, "The error function.")
tanh = _unary("tanh", tir.tanh, "The hyperbolic tangent.")
sin = _unary("sin", tir.sin, "The sine.")
cos = _unary("cos", tir.cos, "The cosine.")
sigmoid = _unary("sigmoid", in_float32(tir.sigmoid), "The logistic function, `1 / (1 + exp(-x))`.")
isnan = _unary("isnan", tir.isnan, "Whether the value is NaN.")
logical_not = _unary("logical_not", lambda x: ~x.astype("bool"), "Whether the value is false.")
bitwise_not = _unary("bitwise_not", lambda x: ~x, "Every bit flipped.")
sign = _unary("sign", _sign, "-1, 0 or 1. NaN stays NaN.")
square = _unary("square", lambda x: x * x, "`x * x`.")
floor = _unary("floor", tir.floor, "Round down.")
ceil = _unary("ceil", tir.ceil, "Round up.")
round = _unary("round", tir.round, "Round to the nearest integer, and halves to the even one.")
trunc = _unary("trunc", tir.trunc, "Round towards zero.")
expm1 = _unary("expm1", tir.expm1, "`exp(x) - 1`, accurate near 0.")
log1p = _unary("log1p", tir.log1p, "`log(1 + x)`, accurate near 0.")
tan = _unary("tan", tir.tan, "The tangent.")
asin = _unary("asin", tir.asin, "The inverse sine.")
acos = _unary("acos", tir.acos, "The inverse cosine.")
atan = _unary("atan", tir.atan, "The inverse tangent.")
sinh = _unary("sinh", tir.sinh, "The hyperbolic sine.")
cosh = _unary("cosh", tir.cosh, "The hyperbolic cosine.")
asinh = _unary("asinh", tir.asinh, "The inverse hyperbolic sine.")
acosh = _unary("acosh", tir.acosh, "The inverse hyperbolic cosine.")
atanh = _unary("atanh", tir.atanh, "The inverse hyperbolic tangent.")
isinf = _unary("isinf", tir.isinf, "Whether the value is infinite.")
isfinite = _unary("isfinite", tir.isfinite, "Whether the value is neither infinite nor NaN.")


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


@operator("wrap_param")
def wrap_param(data: Tensor, dtype: str = "float32") -> Tensor:
    """Convert a weight to `dtype`."""
    return astype(data, dtype)


@operator("ewise_fma")
def ewise_fma(x1: Tensor, x2: Tensor, x3: Tensor) -> Tensor:
    """`x1 * x2 + x3`."""
    same_dtype(x1, x2, x3)
    return te.elementwise(tir.fma, x1, x2, x3, name="ewise_fma")


@operator("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """`x`, with `value` where `mask` holds."""
    te.require_broadcast(mask.shape, x.shape)
    return where(mask, value.astype(x.dtype), x)
