"""Python's arithmetic on sizes and on numbers read from tensors, and the assertions about them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from relax import dtypes, op, sym
from relax.errors import UnsupportedError
from relax.ir import Expr
from relax.sym import Dim
from relax_frontend_torch.node import Node, Real, Scalar, cast, reshaped
from relax_frontend_torch.refusals import place_of
from relax_frontend_torch.registry import converts


def _result(node: Node, value: Expr) -> Scalar:
    """A tensor of one element as the kind of Python number that `node` returns."""
    if isinstance(node.recorded, float | torch.SymFloat) or (
        node.recorded is None and dtypes.is_float(value.dtype)
    ):
        return Real(reshaped(cast(value, "float64"), ()))
    number = node.integer(value)
    return number != 0 if value.dtype == "bool" else number


def _number(names: str, exact: Callable[..., Any] | None, real: Callable[..., Any]) -> None:
    """Register a function that is `exact` on integers where it can be, and otherwise `real` on tensors."""

    @converts(names, "python")
    def convert(node: Node, *operands: Scalar) -> Any:
        if isinstance(node.recorded, int | float):
            return node.recorded
        if exact and all(isinstance(x, int | sym.SymInt | sym.Cond) for x in operands):
            integers = (node.integer(cast(x, "int64")) if isinstance(x, sym.Cond) else x for x in operands)
            if (result := exact(*integers)) is not NotImplemented:
                return result
        if (
            isinstance(node.recorded, torch.SymInt)
            and (known := node.translator.sizes.get(node.recorded)) is not None
        ):
            return known
        return _result(node, real(*(cast(x, "float64") for x in operands)))


for _name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "lt", "le", "gt", "ge"):
    _number(_name, getattr(operator, _name), getattr(operator, _name))
for _name in ("floor", "ceil", "trunc"):
    _number(_name, lambda x: x, getattr(op, _name))
for _name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    _number(f"{_name} sym_{_name} _sym_{_name}", None, getattr(op, _name))
_number("log2 sym_log2 _sym_log2", None, lambda x: op.log(x) / math.log(2))
_number("eq", operator.eq, op.equal)
_number("ne", operator.ne, op.not_equal)
_number("pos sym_float", None, lambda x: x)
_number("sym_int", lambda x: x, op.trunc)
_number("sym_max max", sym.maximum, op.maximum)
_number("sym_min min", sym.minimum, op.minimum)
_number("truediv", None, op.divide)
_number("pow", lambda a, b: a**b if isinstance(b, int) and b >= 0 else NotImplemented, op.power)


@converts("round", "python")
def round_number(node: Node, x: Scalar, digits: int | None = None) -> Scalar:
    if digits is not None:
        raise UnsupportedError("a number that is known only at run time cannot be rounded to decimal digits")
    return _result(node, op.round(cast(x, "float64")))


converts("and_", "python")(lambda node, a, b: sym.all_of(map(_truth, (a, b))))
converts("or_", "python")(lambda node, a, b: sym.any_of(map(_truth, (a, b))))
converts("sym_not not_", "python")(lambda node, a: sym.negate(_truth(a)))
converts("sym_sum", "python")(lambda node, terms: sym.total(terms))
converts("getitem", "python")(lambda node, items, index: items[index])
converts("sym_size.int")(lambda node, x, axis: x.shape[axis])
converts("sym_numel")(lambda node, x: sym.product(x.shape))
converts("_local_scalar_dense item")(_result)


def _truth(value: Any) -> sym.Truth:
    if not isinstance(value, bool | sym.Cond):
        raise UnsupportedError("bitwise operations on sizes are not supported")
    return value


@converts("sym_ite", "python")
def choose(node: Node, cond: sym.Truth, a: Scalar, b: Scalar) -> Scalar:
    dtype = {torch.SymFloat: "float64", torch.SymBool: "bool"}.get(type(node.recorded), "int64")
    return _result(node, op.where(cast(cond, "bool"), cast(a, dtype), cast(b, dtype)))


@converts("sym_stride.int sym_storage_offset")
def memory_layout(node: Node, *_: Any) -> Dim:
    """Our tensors have no strides of their own, so these are the ones that PyTorch traced."""
    if (known := node.translator.sizes.get(node.recorded)) is None:
        raise UnsupportedError(f"{node.recorded} does not follow from the shapes of the inputs")
    return known


@converts("_assert_scalar")
def assert_scalar(node: Node, cond: Any, message: str) -> None:
    holds = cond if isinstance(cond, bool | sym.Cond) else cond != 0
    node.require(holds, f"a check of the model failed at {place_of(node.source)}: {message}")


@converts("sym_constrain_range sym_constrain_range_for_size")
def constrain(node: Node, value: Dim, low: int | None = 0, high: int | None = None) -> None:
    inside = sym.all_of([low is None or value >= low, high is None or value <= high])
    node.require(inside, f"{value} must lie between {low} and {high} at {place_of(node.source)}")


@converts("_assert_async _assert_async.msg")
def assert_tensor(node: Node, cond: Expr, message: str = "the assertion is false") -> None:
    assert_scalar(node, node.integer(cast(cond, "bool")), message)


@converts("_assert_tensor_metadata")
def assert_metadata(node: Node, *_: Any) -> None:
    """It repeats types, which the inputs' own types settle."""
