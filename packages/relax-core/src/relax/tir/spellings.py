"""TVM's names for constants and conditions inside kernels."""

from functools import reduce
from typing import Any

from relax import dtypes
from relax.tir.expr import Expr, Operand
from relax.tir.ops import binary, cast, const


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
