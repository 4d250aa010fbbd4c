"""The primitive operations on kernel values, with their typing and the folding that is always exact.

Integer arithmetic wraps. Dividing an integer by zero fails the run, and so does taking its remainder. A
shift by the width or more shifts everything out. `min` and `max` propagate NaN. A float that is cast to an
integer is cut towards zero; what does not fit gives an unspecified value.

A 16-bit float is held in float32, and is rounded only by a cast or when it is stored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relax import dtypes, sym
from relax.errors import DTypeError
from relax.tir.expr import Checked, Compare, Const, Decoded, Expr, Index, Operand, Prim, as_index

COMPARISONS = ("lt", "le", "eq", "ne")
BITWISE = ("and", "or", "xor", "not", "shl", "shr")
ROUNDINGS = ("floor", "ceil", "round", "trunc")
DIVISIONS = ("div", "mod", "floordiv", "floormod")
DIVISION_BY_ZERO = "an integer is divided by zero"
MATH = (
    *("sqrt", "exp", "expm1", "log", "log1p", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
"""Functions of one float. The other primitives are add, sub, mul, div and mod (which cut integers
towards zero), floordiv, floormod, min, max, pow, atan2, neg, abs, fma, cast, narrow, decisive, reinterpret,
select, if_then_else, and lanes_sum, lanes_prod, lanes_min and lanes_max inside a `Lanes` region."""

_ON_INDICES: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": sym.minimum,
    "max": sym.maximum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}


def const(value: Any, dtype: str | None = None) -> Expr:
    """A constant. Without a `dtype`, Python's numbers are bool, int64 and float32."""
    if dtype is None:
        if isinstance(value, np.generic):
            dtype = dtypes.canonical(value.dtype)
        else:
            dtype = "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float32"
    return Const.make(value, dtypes.canonical(dtype))


def as_expr(value: Operand) -> Expr:
    """A number, a symbolic integer or a condition on such as a kernel's value."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, sym.SymInt):
        return Index.make(value)
    if isinstance(value, sym.Cond):
        if value.op in ("and", "or"):
            return binary(value.op, as_expr(value.a), as_expr(value.b))
        if value.op == "<=":
            return Compare.make("<", value.a - value.b - 1)
        return Compare.make(value.op, value.a - value.b)
    if isinstance(value, int | float | np.generic):
        return const(value)
    raise DTypeError(f"a kernel needs a scalar value here, not {value!r}")


sym.SymInt.as_value = as_expr


def cast(value: Operand, dtype: str) -> Expr:
    """`value` converted to `dtype`. A constant is converted now."""
    dtype = dtypes.canonical(dtype)
    if type(value) is float and dtypes.is_float(dtype):
        return Const.make(value, dtype)
    if type(value) is int and value >= 2**63:
        value = Const.make(value, "uint64")
    expr = as_expr(value)
    if expr.dtype == dtype:
        return expr
    if isinstance(expr, Prim) and expr.op == "narrow" and expr.args[0].dtype == dtype:
        return expr.args[0]  # it was never rounded
    if isinstance(expr, Const):
        with np.errstate(all="ignore"):
            array = np.array(expr.value, dtypes.to_numpy(expr.dtype))
            return Const.make(array.astype(dtypes.to_numpy(dtype)), dtype)
    return Prim.make("cast", dtype, expr)


def narrow(value: Expr, dtype: str) -> Expr:
    """`value` as `dtype`, like `cast`, except that a float32 that becomes a 16-bit float is not rounded yet.

    An operator that works in float32 ends so, and the next one in the kernel gets its whole result.
    """
    if value.dtype != dtypes.arithmetic(dtype) or value.dtype == dtype or isinstance(value, Const):
        return cast(value, dtype)
    if isinstance(value, Prim) and value.op == "cast" and value.args[0].dtype == dtype:
        return value.args[0]  # it was only widened
    return Prim.make("narrow", dtype, value)


def decisive(total: Expr) -> Expr:
    """The sum `total`, on whose last bits a decision depends.

    A schedule may add its terms in any order, but not get it from other terms, as Winograd's method does.
    """
    return Prim.make("decisive", total.dtype, total)


def reinterpret(value: Expr, dtype: str) -> Expr:
    """The same bits as another type."""
    if dtypes.itemsize(dtype) != dtypes.itemsize(value.dtype) or "bool" in (dtype, value.dtype):
        raise DTypeError(f"{value.dtype} cannot be reinterpreted as {dtype}")
    return value if dtype == value.dtype else Prim.make("reinterpret", dtype, value)


def common_dtype(*values: Operand) -> str:
    """The type that operands meet in: floats over integers, wide over narrow. Python numbers adapt."""
    typed = [value.dtype for value in values if isinstance(value, Expr)]
    has_float_number = any(isinstance(value, float | np.floating) for value in values)
    if has_float_number and not any(map(dtypes.is_float, typed)):
        return "float32"
    if set(typed) <= {"bool"}:
        numbers = [value for value in values if not isinstance(value, Expr | bool | np.bool_ | sym.Cond)]
        return "int64" if numbers else "bool"
    if {"float16", "bfloat16"} <= set(typed):
        typed.append("float32")  # neither holds all values of the other
    return max(
        typed, key=lambda t: (dtypes.is_float(t), t != "bool", dtypes.itemsize(t), t in dtypes.UNSIGNED)
    )


def _is_index(expr: Expr) -> bool:
    return isinstance(expr, Index | Const) and expr.dtype == "int64"


def binary(op: str, left: Operand, right: Operand) -> Expr:
    """The primitive `op` on two values, in their `common_dtype`. Arithmetic on indices stays symbolic."""
    dtype = common_dtype(left, right)
    a, b = cast(left, dtype), cast(right, dtype)
    if op in BITWISE and dtypes.is_float(dtype):
        raise DTypeError(f"bitwise '{op}' needs integers or booleans, not {dtype}")
    if op == "atan2" and not dtypes.is_float(dtype):
        raise DTypeError(f"atan2 needs floats, not {dtype}")
    if dtype == "bool":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        if op not in (*COMPARISONS, "and", "or", "xor"):
            raise DTypeError(f"'{op}' needs numbers, not booleans")
        for known, other in ((a, b), (b, a)):
            if op in ("and", "or") and isinstance(known, Const):
                # `x and True` and `x or False` are `x`. The other constant decides by itself.
                return other if known.value == (op == "and") else known
    # Symbolic integers do not wrap, so large constants, as in a hash, stay ordinary values.
    if _is_index(a) and _is_index(b) and all(abs(x.value) < 2**31 for x in (a, b) if isinstance(x, Const)):
        if op in _ON_INDICES:
            return as_expr(_ON_INDICES[op](as_index(a), as_index(b)))
        if op in ("floordiv", "floormod") and sym.bounds(as_index(b))[0] > 0:
            return as_expr(getattr(sym, op)(as_index(a), as_index(b)))
    if isinstance(b, Const):
        if b.value == 1 and op in ("mul", "div", "pow"):
            return a
        if op == "pow" and b.value in (2, 3):
            return binary("mul", a, a if b.value == 2 else binary("mul", a, a))
    return Prim.make(op, "bool" if op in COMPARISONS else dtype, a, b)


def unary(op: str, value: Operand) -> Expr:
    """The primitive `op` on one value."""
    expr = as_expr(value)
    floating = dtypes.is_float(expr.dtype)
    if op in MATH and not floating:
        raise DTypeError(f"{op} needs floats, not {expr.dtype}")
    if (op == "not" and floating) or (op == "neg" and expr.dtype == "bool"):
        raise DTypeError(f"'{op}' cannot be applied to {expr.dtype}")
    if not floating and (op in ROUNDINGS or (op == "abs" and not dtypes.is_signed(expr.dtype))):
        return expr
    if op == "not" and isinstance(expr, Const) and expr.dtype == "bool":
        return const(not expr.value)
    if op == "neg" and isinstance(expr, Index):
        return Index.make(-expr.dims[0])
    return Prim.make(op, expr.dtype, expr)


def _choose(op: str, cond: Operand, then: Operand, otherwise: Operand) -> Expr:
    dtype = common_dtype(then, otherwise)
    test, a, b = cast(cond, "bool"), cast(then, dtype), cast(otherwise, dtype)
    if isinstance(test, Const):
        return a if test.value else b
    return a if a is b else Prim.make(op, dtype, test, a, b)


def select(cond: Operand, then: Operand, otherwise: Operand) -> Expr:
    """One of two values, both of which are computed."""
    return _choose("select", cond, then, otherwise)


def if_then_else(cond: Operand, then: Operand, otherwise: Operand) -> Expr:
    """One of two values. The other is not computed, so it may read out of bounds."""
    return _choose("if_then_else", cond, then, otherwise)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, with one rounding where the machine can."""
    dtype = common_dtype(a, b, c)
    if dtype not in ("float32", "float64"):
        return binary("add", binary("mul", a, b), c)
    return Prim.make("fma", dtype, cast(a, dtype), cast(b, dtype), cast(c, dtype))


def checked(index: Any, extent: sym.Dim, message: str) -> sym.Dim:
    """`index`, checked at run time to lie in `[0, extent)`. The caller ensures that `extent > 0`."""
    return as_index(Checked.make(as_index(index), extent, message))


def decode(
    format: str,
    *parts: Operand,
    levels: Sequence[int] | None = None,
    dtype: str = "float32",
    at: Sequence[Any] = (),
) -> Expr:
    """An element in a narrow format: `level * scale + offset` with `levels`, and otherwise the one part.

    `at` may give its position in its row, and the length of that row.
    """
    args, dims = tuple(map(as_expr, parts)), tuple(map(as_index, at))
    if len(dims) not in (0, 2):
        raise DTypeError(f"`at` must be a position and a length, not {len(dims)} numbers")
    if levels is None and len(args) == 1:
        return Decoded.make(str(format), None, dtypes.canonical(dtype), args, dims)
    is_rising = levels is not None and len(levels) >= 2 and list(levels) == sorted(levels)
    if levels is None or not is_rising or len(args) not in (2, 3) or not dtypes.is_integer(args[0].dtype):
        raise DTypeError(
            f"an element of the format '{format}' is either one value, or an integer level, a scale and "
            "perhaps an offset, with `levels` as the lowest and the highest level, or all in rising order"
        )
    return Decoded.make(str(format), tuple(map(int, levels)), dtypes.canonical(dtype), args, dims)


def may_divide_by_zero(expr: Expr) -> bool:
    """Whether `expr` is a division of integers whose divisor must be checked at run time."""
    if not isinstance(expr, Prim) or expr.op not in DIVISIONS or dtypes.is_float(expr.dtype):
        return False
    divisor = expr.args[1]
    return not isinstance(divisor, Const) or divisor.value == 0


def can_fail(expr: Expr) -> bool:
    """Whether the node `expr` checks something at run time, so that it must not be computed in advance."""
    return isinstance(expr, Checked) or may_divide_by_zero(expr)


def across_lanes(op: str, value: Expr) -> Expr:
    """The sum, prod, min or max of `value` over all lanes."""
    return Prim.make(f"lanes_{op}", value.dtype, value)


def combine(op: str, a: Expr, b: Expr) -> Expr:
    """One step of the reduction `op`."""
    return binary({"sum": "add", "prod": "mul"}.get(op, op), a, b)


def identity(op: str, dtype: str) -> Expr:
    """The result of the reduction `op` over nothing."""
    start = {"sum": 0, "prod": 1, "max": dtypes.lowest(dtype), "min": dtypes.highest(dtype)}
    return const(start[op], dtype)


def rebuild(prim: Prim, args: tuple[Expr, ...]) -> Expr:
    """`prim` on other arguments, folded again."""
    if prim.op == "cast":
        return cast(args[0], prim.dtype)
    if prim.op == "narrow":
        return narrow(args[0], prim.dtype)
    if prim.op in ("select", "if_then_else"):
        return _choose(prim.op, *args)
    if len(args) == 2:
        return binary(prim.op, *args)
    return unary(prim.op, args[0]) if prim.op in ("not", "neg") else Prim.make(prim.op, prim.dtype, *args)
