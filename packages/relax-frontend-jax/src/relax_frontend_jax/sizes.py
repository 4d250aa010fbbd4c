"""Small integer tensors that are known while importing, as numbers or as formulas of the sizes.

A program with open sizes computes each shape by ordinary operations on such tensors. Working those out here
gives our operators the symbolic shapes that they need.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relax import dtypes, sym
from relax_frontend_jax.program import Node

MOST_ELEMENTS = 32
"""The longest tensor that is held as sizes. The paddings of a tensor of rank 16 still fit."""
_DTYPES = ("bool", "int32", "int64")
_LARGEST_FACTOR = 1 << 20
"""The largest number that a formula multiplies a size by.

No shape needs more. A hash does, and it must wrap round as a tensor's integer does, so it stays a tensor.
"""


@dataclass(frozen=True, eq=False)
class Sizes:
    """A small tensor that is known. `items` is an array of symbolic integers, or conditions on them."""

    items: Any
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.items.shape)

    @staticmethod
    def of(item: Any, dtype: str) -> Sizes:
        items = np.empty((), object)
        items[()] = item
        return Sizes(items, dtype)


def _can_hold(dims: Sequence[int | None], dtype: str) -> bool:
    return dtype in _DTYPES and None not in dims and math.prod(size or 0 for size in dims) <= MOST_ELEMENTS


# The functions below work on one item. They give None where the result cannot be a formula.


def _as_number(truth: Any) -> Any:
    """A condition as 1 or 0. Our formulas have no conditional, so this is spelled with min and max."""
    if not isinstance(truth, sym.Cond):
        return int(truth)
    if truth.op in ("and", "or"):
        return (sym.minimum if truth.op == "and" else sym.maximum)(_as_number(truth.a), _as_number(truth.b))
    gap = truth.b - truth.a
    if truth.op in ("<", "<="):
        return sym.minimum(sym.maximum(gap + (truth.op == "<="), 0), 1)
    differs = sym.minimum(sym.maximum(gap, -gap), 1)
    return differs if truth.op == "!=" else 1 - differs


def _select(truth: Any, yes: Any, no: Any) -> Any:
    if not isinstance(truth, sym.Cond):
        return yes if truth else no
    return None if isinstance(yes, bool | sym.Cond) else no + _as_number(truth) * (yes - no)


def _has_index(*dims: sym.Dim) -> bool:
    """Whether any of these formulas depends on the index of a loop."""
    return any(isinstance(var, sym.LoopIndex) for var in sym.free_vars(*dims))


def _fits(item: sym.Dim, dtype: str) -> bool:
    low, high = sym.bounds(item)
    return bool(dtypes.lowest(dtype) <= low and high <= dtypes.highest(dtype))


def _floor_divide(a: Any, b: Any) -> Any:
    # StableHLO can divide by 0, and our formulas cannot, so a divisor that may be 0 stays a tensor. A size is
    # the exception: JAX requires it to be at least 1, and `assumptions` checks that it is.
    least = 1 if isinstance(b, int) or _has_index(b) else 0
    return None if sym.bounds(b)[0] < least else a // b


def _divide(a: Any, b: Any) -> Any:
    """StableHLO's division, which rounds towards zero."""
    return None if _floor_divide(a, b) is None else sym.maximum(a, 0) // b - sym.maximum(-a, 0) // b


def _remainder(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: None if (quotient := divide(a, b)) is None else a - quotient * b


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "abs": lambda a: sym.maximum(a, -a),
    "sign": lambda a: sym.minimum(sym.maximum(a, -1), 1),
    "maximum": sym.maximum,
    "minimum": sym.minimum,
    "clamp": lambda low, a, high: sym.minimum(sym.maximum(a, low), high),
    "divide": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder(_divide),
    "floor_remainder": _remainder(_floor_divide),
    "convert": lambda a: a,
    "EQ": sym.equal,
    "NE": lambda a, b: sym.negate(sym.equal(a, b)),
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_ON_TRUTHS: dict[str, Callable[..., Any]] = {
    "and": lambda *truths: sym.all_of(truths),
    "or": lambda *truths: sym.any_of(truths),
    "not": sym.negate,
    "select": _select,
    "convert": _as_number,
}


def _is_product(atoms: Collection[Any], factor: int) -> bool:
    """Whether a term of a formula is more than a number or one symbol with a sign."""
    return len(atoms) * abs(factor) > 1


def _fitted(item: Any, dtype: str) -> Any:
    """The item as a value of `dtype`, or None if it might wrap round."""
    if item is None or dtype == "bool":
        return sym.simplify(item) if isinstance(item, bool | sym.Cond) else None
    if _fits(item, dtype):
        return item
    # Sizes have no upper bound, so few formulas provably fit. `assumptions` checks the others in each call.
    for atoms, factor in sym.terms_of(item).items():
        # An index may count to the end of its type, so it stays a formula only while it is not multiplied.
        if abs(factor) > _LARGEST_FACTOR or (_has_index(*atoms) and _is_product(atoms, factor)):
            return None
    return item


def assumptions(node: Node, operands: Sequence[Any]) -> Iterator[tuple[sym.Truth, str]]:
    """What the sizes must satisfy for the result of `folded` to be right, and what is wrong if they do not.

    A formula does not wrap round. That makes no difference to a sum or a product, which wraps once it becomes
    a tensor, but it does to a quotient or a comparison.
    """
    name = node.operation
    if name not in _ON_INTEGERS or name in ("add", "subtract", "multiply", "negate"):
        return
    for operand in operands:
        for item in operand.items.flat:
            if isinstance(item, sym.SymInt) and _is_multiplied(item):
                limit = int(dtypes.highest(operand.dtype))
                yield sym.all_of([-limit <= item, item <= limit]), f"{item} does not fit in {operand.dtype}"
    if name.endswith(("divide", "remainder")):
        yield from ((sym.negate(sym.equal(x, 0)), f"the divisor {x} is 0") for x in operands[1].items.flat)


def _is_multiplied(item: sym.Dim) -> bool:
    return not _has_index(item) and any(_is_product(*term) for term in sym.terms_of(item).items())


def _rearranged(node: Node, arrays: Sequence[Any]) -> Any:
    """The items of a constant, or of an operation that only moves them. None for any other."""
    shape, attrs = tuple(size or 0 for size in node.results[0].dims), node.attrs
    match node.name:
        case "constant":
            return attrs["value"].astype(object)
        case "reshape":
            return arrays[0].reshape(shape)
        case "concatenate":
            return np.concatenate(arrays, attrs["dimension"])
        case "slice":
            slices = map(slice, attrs["start_indices"], attrs["limit_indices"], attrs["strides"])
            return arrays[0][tuple(slices)]
        case "broadcast_in_dim" if (axes := attrs["broadcast_dimensions"]) == sorted(axes):
            others = tuple(axis for axis in range(len(shape)) if axis not in axes)
            return np.broadcast_to(np.expand_dims(arrays[0], others), shape)
    return None


def folded(node: Node, operands: Sequence[object]) -> Sizes | None:
    """The result of `node`, if it is sizes that follow from those among its operands."""
    if len(node.results) != 1 or not _can_hold(node.results[0].dims, node.dtype):
        return None
    arrays = [operand.items for operand in operands if isinstance(operand, Sizes)]
    if len(arrays) < len(operands):
        return None
    if (items := _rearranged(node, arrays)) is not None:
        return Sizes(items, node.dtype)
    table = _ON_TRUTHS if operands and node.operands[0].dtype == "bool" else _ON_INTEGERS
    if (function := table.get(node.operation)) is None:
        return None
    items, arrays = np.empty(node.results[0].dims, object), list(np.broadcast_arrays(*arrays))
    for at in np.ndindex(items.shape):
        items[at] = _fitted(function(*(array[at] for array in arrays)), node.dtype)
        if items[at] is None:
            return None
    return Sizes(items, node.dtype)
