"""Python's arithmetic on sizes and on numbers read from tensors.

Symbolic integers do what they can, which costs nothing when the model runs. Kernels on tensors of rank 0 do
the rest, in int64 and float64.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from relax import dtypes, ir, op, sym
from relax.errors import UnsupportedError
from relax_frontend_torch.node import Context, Real, Scalar, cast, reshaped

FUNCTIONS: dict[str, Callable[..., Scalar]] = {}
"""By the names of Python's and PyTorch's functions. Each is given a `Context`, and then its operands."""


def is_real(value: Scalar) -> bool:
    return isinstance(value, float | Real)


def is_truth(value: Scalar) -> bool:
    return isinstance(value, bool | sym.Cond)


def truth(context: Context, value: Scalar) -> sym.Truth:
    """Python's `bool(value)`."""
    return value if is_truth(value) else FUNCTIONS["ne"](context, value, 0)  # type: ignore[return-value]


def number(context: Context, tensor: ir.Expr) -> Scalar:
    """The one element of a tensor, as `item()` gives it."""
    if isinstance(tensor, ir.Constant):
        return float(tensor.data.item()) if dtypes.is_float(tensor.dtype) else tensor.data.item()
    if dtypes.is_float(tensor.dtype):
        return Real(reshaped(cast(tensor, "float64"), ()))
    integer = context.integer(tensor)
    return integer != 0 if tensor.dtype == "bool" else integer


def _define(
    names: str, python: Callable[..., Any], kernel: Callable[..., Any], symbolic: Callable[..., Any] | None
) -> None:
    """Add a function under `names`, in three forms.

    `python` is for plain numbers, and `symbolic` for symbolic integers. That may be None, or answer
    NotImplemented. `kernel` takes the rest as tensors: of float64 if an operand is a float, and else of
    int64.
    """

    def apply(context: Context, *operands: Any) -> Any:
        if all(isinstance(x, int | float) for x in operands):
            return python(*operands)
        if any(map(is_real, operands)):
            return number(context, kernel(*(cast(x, "float64") for x in operands)))
        integers = [context.integer(cast(x, "int64")) if isinstance(x, sym.Cond) else x for x in operands]
        if symbolic and (result := symbolic(*integers)) is not NotImplemented:
            return result
        return number(context, kernel(*(cast(x, "int64") for x in integers)))

    FUNCTIONS.update(dict.fromkeys(names.split(), apply))


def _of_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(cast(x, "float64") for x in operands))


def _to_integer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: cast(function(x), "int64")


def _refusing_zero(divide: Callable[..., Scalar]) -> Callable[..., Scalar]:
    def apply(context: Context, a: Scalar, b: Scalar) -> Scalar:
        context.require(truth(context, b), "the model divides a size or a number by zero")
        return divide(context, a, b)

    return apply


def _logical(join: Callable[..., sym.Truth], bitwise: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """`&` or `|`, which `join`s conditions and is `bitwise` on integers."""
    return lambda context, a, b: join([a, b]) if is_truth(a) and is_truth(b) else bitwise(context, a, b)


def _power(base: Any, exponent: Any) -> Any:
    return base**exponent if isinstance(exponent, int) and exponent >= 0 else NotImplemented


def _round(context: Context, x: Scalar, digits: int | None = None) -> Scalar:
    if isinstance(x, int | float):
        return round(x, digits)
    if digits is not None:
        raise UnsupportedError("a number that is known only at run time cannot be rounded to decimal digits")
    return number(context, cast(op.round(x.value), "int64")) if isinstance(x, Real) else x


def _choose(context: Context, cond: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(cond, bool):
        return a if cond else b
    dtype = "float64" if is_real(a) or is_real(b) else "bool" if is_truth(a) and is_truth(b) else "int64"
    return number(context, op.where(cast(cond, "bool"), cast(a, dtype), cast(b, dtype)))


def floor_quotient(x: ir.Expr, y: ir.Expr) -> Any:
    """`x // y` for tensors. As in Python, 1 // 0.1 is 9, although 1 / 0.1 rounds to 10."""
    if not dtypes.is_float(x.dtype):
        return x // y
    rest = op.mod(x, y)
    below = op.logical_and(op.not_equal(rest, 0), op.logical_xor(rest < 0, y < 0))
    return op.where(op.equal(y, 0), x / y, op.round((x - rest) / y) - cast(below, x.dtype))


for _name in ("add", "sub", "mul", "mod", "neg", "abs", "lt", "le", "gt", "ge"):
    _function = getattr(operator, _name)
    _define(_name, _function, op.floor_mod if _name == "mod" else _function, _function)
for _name in ("floor", "ceil", "trunc"):
    _define(_name, getattr(math, _name), _to_integer(getattr(op, _name)), lambda x: x)
for _name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    _define(f"{_name} sym_{_name} _sym_{_name}", getattr(math, _name), _of_floats(getattr(op, _name)), None)

_define("log2 sym_log2 _sym_log2", math.log2, _of_floats(op.log2), None)
_define("eq", operator.eq, op.equal, operator.eq)
_define("ne", operator.ne, op.not_equal, operator.ne)
_define("floordiv", operator.floordiv, floor_quotient, operator.floordiv)
_define("truediv", operator.truediv, _of_floats(op.divide), None)
_define("pow", operator.pow, op.power, _power)
_define("pos", operator.pos, lambda x: x, lambda x: x)
_define("float sym_float", float, _of_floats(lambda x: x), None)
_define("int sym_int", int, _to_integer(op.trunc), lambda x: x)
_define("max sym_max", max, op.maximum, sym.maximum)
_define("min sym_min", min, op.minimum, sym.minimum)
_define("and_", operator.and_, op.bitwise_and, None)
_define("or_", operator.or_, op.bitwise_or, None)
_define("xor", operator.xor, op.bitwise_xor, None)
_define("lshift", operator.lshift, op.left_shift, lambda a, b: a * 2**b if type(b) is int else NotImplemented)
_define(
    "rshift", operator.rshift, op.right_shift, lambda a, b: a // 2**b if type(b) is int else NotImplemented
)
FUNCTIONS |= {name: _refusing_zero(FUNCTIONS[name]) for name in ("floordiv", "mod", "truediv")}
FUNCTIONS |= {
    "and_": _logical(sym.all_of, FUNCTIONS["and_"]),
    "or_": _logical(sym.any_of, FUNCTIONS["or_"]),
    "not_": lambda context, x: sym.negate(truth(context, x)),
    "sym_not": lambda context, x: sym.negate(truth(context, x)),
    "round": _round,
    "sym_ite": _choose,
}
