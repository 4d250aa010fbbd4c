"""Changes of layout: dimensions reordered, cut into blocks and joined."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from relax import sym, te, tir
from relax.errors import IRError
from relax.op.definition import Operator, require_equal
from relax.op.manipulation import reshape
from relax.op.nn.sliding import Layout
from relax.sym import Dim
from relax.te import Tensor

Digit = tuple[int, int, int, int]
"""The term `factor * (i[axis] // divisor % modulus)` of a new index. A modulus of 0 is none."""


def _digits(index: Dim, old: Sequence[sym.Var]) -> tuple[Digit, ...]:
    found = []
    for atoms, factor in sym.terms_of(index).items():
        inner: Dim | None = atoms[0] if len(atoms) == 1 and factor > 0 else None
        constants = {"floormod": 0, "floordiv": 1}
        for name in constants:
            if isinstance(inner, sym.Apply) and inner.op == name and isinstance(inner.args[1], int):
                constants[name] = inner.args[1]
                inner = inner.args[0]
        if inner not in old:
            raise IRError(f"layout_transform can reorder, cut and join dimensions, but not index by {index}")
        found.append((factor, old.index(inner), constants["floordiv"], constants["floormod"]))
    return tuple(sorted(found))


def _from_function(index_map: Callable[..., Sequence[Dim]]) -> list[tuple[Digit, ...]]:
    old = [sym.Var(name) for name in inspect.signature(index_map).parameters]
    return [_digits(index, old) for index in index_map(*old)]


def _from_names(src_layout: str, dst_layout: str) -> list[tuple[Digit, ...]]:
    axes = "".join(re.findall("[A-Z]", src_layout))
    source = Layout(src_layout, axes)
    old = [sym.Var(letter, extent=block or None) for letter, block in source.parts]
    return [_digits(index, old) for index in Layout(dst_layout, axes).physical(source.logical(old))]


class _LayoutTransform(Operator[Tensor]):
    """Turns a function or two names into numbers, so that the call can be printed and compared."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        names = [keywords.pop(name) for name in ("src_layout", "dst_layout") if name in keywords]
        given = [*args[1:], *names, *(keywords.pop(name) for name in ["index_map"] if name in keywords)]
        if len(given) > 1 and isinstance(given[0], str):
            given[:2] = [_from_names(*given[:2])]
        elif given and callable(given[0]):
            given[0] = _from_function(given[0])
        return super().__call__(*args[:1], *given, **keywords)


def _layout_transform(
    x: Tensor, index_map: Sequence[Sequence[Digit]], pad_value: Tensor | None = None
) -> Tensor:
    """Move each element to where `index_map` sends its indices, as in `lambda n, c: (c // 4, n, c % 4)`.

    Two names such as "NCHW" and "NCHW4c" (`src_layout`, `dst_layout`) may stand for the function. A last
    block that is not full needs a `pad_value`.
    """
    digits = [digit for index in index_map for digit in index]
    for axis in {*range(x.ndim), *(digit[1] for digit in digits)}:
        cuts = sorted(digit[2:] for digit in digits if digit[1] == axis)
        if axis >= x.ndim or [1, *(a * b for a, b in cuts)] != [*(a for a, _ in cuts), 0]:
            raise IRError(f"the index map must use each of the {x.ndim} indices, whole and just once")

    def extent(digit: Digit) -> Dim:
        _, axis, divisor, modulus = digit
        if not modulus and pad_value is None:
            message = f"the size {x.shape[axis]} is not a multiple of {divisor}; give a pad_value"
            te.require(sym.equal(x.shape[axis] % divisor, 0), message)
        return modulus or sym.ceildiv(x.shape[axis], divisor)

    for index in index_map:
        for k, digit in enumerate(index):
            require_equal(sym.product(map(extent, index[:k])), digit[0], "a joined size and its factor")

    def element(*i: Dim) -> tir.Expr:
        old: list[Dim] = [0] * x.ndim
        for new, index in zip(i, index_map):
            for value, digit in zip(sym.unravel(new, [extent(d) for d in reversed(index)]), reversed(index)):
                old[digit[1]] += value * digit[2]
        if pad_value is None:
            return x[old]
        inside = sym.all_of(k < size for k, size in zip(old, x.shape))
        return tir.if_then_else(inside, x[old], reshape(pad_value, ())[()].astype(x.dtype))

    return te.compute([sym.product(map(extent, index)) for index in index_map], element, "layout_transform")


layout_transform = _LayoutTransform("layout_transform", _layout_transform)
