"""Operators that make, copy or convert tensors. Devices and memory formats mean nothing here."""

import math
from collections.abc import Sequence
from typing import Any

from relax import dtypes, op, sym
from relax.ir import Expr
from relax.sym import Dim
from relax_frontend_torch.gradients import stopped
from relax_frontend_torch.node import Node, Operand, broadcast_to, cast
from relax_frontend_torch.registry import converts


@converts(
    "alias clone contiguous lift_fresh_copy alias_copy _to_copy "
    "to.dtype to.device to.dtype_layout to.other type_as real resolve_conj resolve_neg _conj_physical"
)
@converts("convert_element_type", "prims")
def same_values(node: Node, x: Expr, *_: Any) -> Expr:
    return x


converts("detach detach_ detach_copy")(stopped)


@converts("copy fill.Scalar fill.Tensor full_like")
def fill(node: Node, x: Expr, value: Operand, *_: Any) -> Expr:
    return full(node, x.shape, value)


@converts("full")
def full(node: Node, shape: Sequence[Dim], value: Operand, *_: Any) -> Expr:
    return broadcast_to(cast(value, node.dtype), shape)


def _constant(names: str, value: int) -> None:
    """Register operators that fill a tensor with `value`, with their `new_` and `_like` forms."""
    for name in names.split():
        converts(name)(lambda node, shape, *_: full(node, shape, value))
        name = name.partition(".")[0]
        converts(f"new_{name}")(lambda node, x, shape, *_: full(node, shape, value))
        if name != "empty_strided":
            converts(f"{name}_like")(lambda node, x, *_: full(node, x.shape, value))


_constant("zeros empty.memory_format empty_strided", 0)
_constant("ones", 1)
converts("empty_permuted")(lambda node, shape, *_: full(node, shape, 0))
converts("new_full")(lambda node, x, shape, value, *_: full(node, shape, value))
converts("scalar_tensor")(lambda node, value, *_: full(node, (), value))


@converts("arange.start_step")
def arange(node: Node, start: Any, end: Any, step: Any, *_: Any) -> Any:
    (length,) = node.dims
    counts_by_one = all(isinstance(x, int | sym.SymInt) for x in (start, end, step)) and sym.same(step, 1)
    if length is None or counts_by_one:
        return op.arange(start, end, step, node.dtype)
    # With the length that PyTorch found, a float step cannot round to one element more or less.
    # For a result of integers, eager mode cuts the start and the step to whole numbers first.
    is_whole = dtypes.is_integer(node.dtype) or all(isinstance(x, int | sym.SymInt) for x in (start, step))
    wide = "int64" if is_whole else "float64"
    return op.arange(0, length, 1, wide) * cast(step, wide) + cast(start, wide)


converts("arange")(lambda node, end, *_: arange(node, 0, end, 1))
converts("arange.start")(lambda node, start, end, *_: arange(node, start, end, 1))
converts("iota", "prims")(
    lambda node, length, start, step, *_: arange(node, start, start + length * step, step)
)
converts("tril")(lambda node, x, diagonal: op.tril(x, diagonal))
converts("triu")(lambda node, x, diagonal: op.triu(x, diagonal))


def _window(name: str, *weights: float) -> None:
    """Register a window function that is a sum of cosines, with these `weights` and alternating signs."""

    @converts(f"{name}_window {name}_window.periodic")
    def convert(node: Node, length: Dim, periodic: Any, *_: Any) -> Any:
        # The default overload is periodic, and has the dtype in this place.
        period = length - 1 if periodic is False else length
        angle = op.arange(0, length, 1, "float64") * (2 * math.pi) / cast(period, "float64")
        terms = [op.cos(angle * k) * (weight * (-1) ** k) for k, weight in enumerate(weights)]
        return op.where(cast(sym.equal(length, 1), "bool"), 1, sum(terms[1:], terms[0]))


_window("hann", 0.5, 0.5)
_window("hamming", 0.54, 0.46)
_window("blackman", 0.42, 0.5, 0.08)
