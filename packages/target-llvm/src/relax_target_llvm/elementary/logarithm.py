"""The logarithm, and the powers and inverse hyperbolic functions that are made of it."""

import math
from fractions import Fraction

from relax import tir
from relax.tir import Expr
from relax_target_llvm.elementary.exponential import exp
from relax_target_llvm.elementary.fitting import LN2, approximate, pieces, series
from relax_target_llvm.elementary.floats import (
    EXPONENT_BITS,
    FORMATS,
    Pair,
    clamp,
    like,
    precision,
    sign_bit,
    times_sign,
    to_bits,
    upper_half,
)

# log((1 + s) / (1 - s)) is 2 * (s + s**3 / 3 + s**5 / 5 + ...).
_FROM_CUBE, _FROM_FIFTH = series(lambda k: 2 * k + 3), series(lambda k: 2 * k + 5)
_LARGEST_SQUARE = 0.0295
"""The largest s * s, for a ratio between the square roots of a half and of two."""
_HUGE = 2.0**60
"""From here on 1 is lost in a sum, and up to here a square does not overflow."""


def _split(x: Expr) -> tuple[Expr, Expr]:
    """A whole e and an m around 1 with `x == 2 ** e * m`, for a positive and finite `x`."""
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = to_bits(tir.select(subnormal, x * 2.0**form.fraction, x))
    # Subtracting the bits of sqrt(0.5) makes the exponent step up there, so m lies between that and sqrt(2).
    exponent = (bits - to_bits(like(math.sqrt(0.5), x))) >> form.fraction
    e, m = (
        exponent.astype("int32").astype(x.dtype),
        tir.reinterpret(bits - (exponent << form.fraction), x.dtype),
    )
    return tir.select(subnormal, e - form.fraction, e), m


def _is_ordinary(x: Expr) -> Expr:
    return tir.as_expr((x > 0) & (x < math.inf))


def _log_of_special(x: Expr) -> Expr:
    return tir.select(x == 0, -math.inf, tir.select(x < 0, math.nan, x))


def log(x: Expr, bits: int | None = None) -> Expr:
    if x.dtype == "float64" and bits is None:
        # This is nearly always the nearest float64, as a C library's is, so `log(x) / log(b)` rounds alike.
        return tir.select(_is_ordinary(x), _long_log(x).high, _log_of_special(x))
    e, m = _split(x)
    f, (high, low) = m - 1, pieces(LN2, precision(x) - EXPONENT_BITS, 2)
    s = f / (m + 1)
    tail = approximate(_FROM_CUBE, s * s, 0, _LARGEST_SQUARE, (bits or precision(x)) - 3)
    # 2 s is f - s f, and f is exact.
    small = tir.fma(s, tir.fma(s * s * 2, tail, -f), e * low)
    return tir.select(_is_ordinary(x), tir.fma(e, high, f + small), _log_of_special(x))


def log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, plus the first-order effect of what that rounding lost."""
    u = x + 1
    lost = tir.select(_is_ordinary(u), (x - (u - 1)) / u, 0)
    return tir.select(x == 0, x, log(u) + lost)


def _long_log(x: Expr) -> Pair:
    """The logarithm to 64 bits, which an exponent of up to 745 leaves 53 of."""
    e, m = _split(x)
    divisor, first = upper_half(m + 1), upper_half((m - 1) / (m + 1))
    s = Pair.sum_of(first, ((m - 1 - first * divisor) - first * (m - (divisor - 1))) / (m + 1))
    square, (third, rest) = s * s, pieces(Fraction(1, 3), 53, 2)
    tail = square.high * approximate(_FROM_FIFTH, square.high, 0, _LARGEST_SQUARE, 56)
    half = s + s * square * Pair.sum_of(like(third, x), tail + rest)
    high, low = pieces(LN2, 42, 2)
    return Pair(e * high, e * low) + Pair(half.high * 2, half.low * 2)


def _power_of_magnitude(a: Expr, y: Expr) -> Expr:
    """`exp(log(a) * y)`. That product's error becomes the result's relative one, so it needs more bits."""
    y = clamp(y, -(2.0**70), 2.0**70)  # as good as infinite, but 0 when multiplied by log(1)
    if a.dtype == "float32":
        return exp(log(a.astype("float64"), 33) * y.astype("float64"), 28).astype("float32")
    product = _long_log(a) * Pair(y, like(0, y))
    exponent = tir.select(_is_ordinary(a), product.high, _log_of_special(a) * y)
    return exp(exponent, correction=tir.select(abs(exponent) < 750, product.low, 0))


def power(x: Expr, y: Expr) -> Expr:
    if isinstance(y, tir.Const) and y.value == -1:
        return tir.as_expr(1 / x)
    if isinstance(y, tir.Const) and abs(y.value) == 0.5:
        root = tir.select(x == -math.inf, math.inf, abs(tir.sqrt(x)))
        return root if y.value > 0 else 1 / root
    # The special cases are those of C's `pow`.
    is_whole, value = tir.trunc(y) == y, _power_of_magnitude(abs(x), y)
    is_not_even = tir.trunc(y * 0.5) * 2 != y
    value = tir.select(sign_bit(x) & is_whole & is_not_even, -value, value)
    value = tir.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, value)
    return tir.select((y == 0) | (x == 1), 1, value)


def _log_of_sum(x: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`, where that sum is `2 * x` once `x` is huge."""
    huge = x > _HUGE
    return tir.as_expr(log1p(tir.select(huge, x, excess)) + tir.select(huge, like(math.log(2), x), 0))


def asinh(x: Expr) -> Expr:
    a = abs(x)
    return times_sign(_log_of_sum(a, a + a * a / (tir.sqrt(a * a + 1) + 1)), x)


def acosh(x: Expr) -> Expr:
    t = x - 1
    return tir.select(x < 1, math.nan, _log_of_sum(x, t + tir.sqrt(t * (x + 1))))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    return times_sign(log1p(a * 2 / (1 - a)) * 0.5, x)
