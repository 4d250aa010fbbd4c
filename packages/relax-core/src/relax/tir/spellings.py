"""TVM's names for constants, conditions and the rarer functions inside kernels."""

import math
import sys
from functools import partial, reduce
from typing import Any

from relax import dtypes
from relax.tir.expr import Expr, Operand
from relax.tir.math import abs, log, max, min, power, round, sqrt
from relax.tir.ops import as_expr, binary, cast, const, reinterpret, select

bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right = (
    partial(binary, op) for op in ("and", "or", "xor", "shl", "shr")
)
_LARGEST_FLOATS = {
    "float16": 65504.0,
    "bfloat16": float.fromhex("0x1.fep127"),
    "float32": float.fromhex("0x1.fffffep127"),
    "float64": sys.float_info.max,
}


def IntImm(dtype: str, value: int) -> Any:
    """An integer. One of int64 is a plain `int`, so that it also serves as a size."""
    return int(value) if dtypes.canonical(dtype) == "int64" else const(value, dtype)


def FloatImm(dtype: str, value: float) -> Expr:
    return const(value, dtype)


def Cast(dtype: str, value: Operand) -> Expr:
    return cast(value, dtype)


def all(*conditions: Operand) -> Expr:
    """Whether each of `conditions` holds. All of them are computed."""
    return reduce(lambda a, b: binary("and", a, cast(b, "bool")), conditions, const(True))


def any(*conditions: Operand) -> Expr:
    """Whether one of `conditions` holds. All of them are computed."""
    return reduce(lambda a, b: binary("or", a, cast(b, "bool")), conditions, const(False))


def max_value(dtype: str) -> Expr:
    """The largest finite value of `dtype`."""
    name = dtypes.canonical(dtype)
    return const(_LARGEST_FLOATS[name] if dtypes.is_float(name) else dtypes.highest(name), name)


def min_value(dtype: str) -> Expr:
    """The lowest finite value of `dtype`. Unlike minus infinity, it gives 0 when multiplied by 0."""
    name = dtypes.canonical(dtype)
    return const(-_LARGEST_FLOATS[name] if dtypes.is_float(name) else dtypes.lowest(name), name)


def infinity(dtype: str) -> Expr:
    return const(math.inf, dtype)


def exp2(x: Operand) -> Expr:
    return power(2.0, x)


def exp10(x: Operand) -> Expr:
    return power(10.0, x)


_EXPONENTS = {2: (-1074, 1023), 10: (-307, 308)}
"""For each base, the range of the powers that a float64 holds to its full precision."""


def _logarithm(x: Operand, base: int) -> Expr:
    """A power of the base gives a whole number, since programs go on to round it."""
    dtype = log(x).dtype  # which refuses what is no float
    estimate = log(cast(x, "float64")) / math.log(base)
    if dtype != "float64":
        return cast(estimate, dtype)  # the cast rounds the estimate's error away
    # Only the logarithm of what is left beside the nearest power is rounded, and that of 1 is 0.
    least, most = _EXPONENTS[base]
    whole = min(max(round(estimate), least), most)
    return as_expr(whole + log(x / power(const(base, dtype), whole)) / math.log(base))


def log2(x: Operand) -> Expr:
    return _logarithm(x, 2)


def log10(x: Operand) -> Expr:
    return _logarithm(x, 10)


def hypot(x: Operand, y: Operand) -> Expr:
    """The length of (x, y), worked out in float64 so that the squares of narrower floats do not overflow."""
    a, b = cast(x, "float64"), cast(y, "float64")
    return cast(sqrt(a * a + b * b), as_expr(x).dtype)


def copysign(x: Operand, y: Operand) -> Expr:
    negative = binary("lt", reinterpret(cast(y, "float64"), "int64"), 0)  # so is -0.0
    return select(negative, -abs(x), abs(x))
