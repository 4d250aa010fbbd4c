"""Symbolic integers as Python source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relax.sym.cond import Cond, Truth
from relax.sym.expr import Apply, Atom, Dim, Var, terms_of


def _plain(atom: Any) -> str:
    return atom.name if isinstance(atom, Var) else str(atom.describe())


def to_source(value: Dim | Truth, name: Callable[[Any], str] = _plain, prefix: str = "") -> str:
    """Python source for `value`.

    `name` spells variables and opaque atoms, and `prefix` goes before min, max and broadcast.
    """

    def operand(dim: Dim) -> str:
        bare = dim >= 0 if isinstance(dim, int) else isinstance(dim, Atom) and not _is_division(dim)
        return to_source(dim, name, prefix) if bare else f"({to_source(dim, name, prefix)})"

    if isinstance(value, int):
        return str(value)
    if isinstance(value, Cond):
        sides = [to_source(side, name, prefix) for side in (value.a, value.b)]
        if value.op == "and":
            sides = [
                f"({text})" if side.op == "or" else text for text, side in zip(sides, (value.a, value.b))
            ]
        return f" {value.op} ".join(sides)
    if isinstance(value, Apply):
        if _is_division(value):
            return (" // " if value.op == "floordiv" else " % ").join(map(operand, value.args))
        return f"{prefix}{value.op}({', '.join(to_source(arg, name, prefix) for arg in value.args)})"
    if isinstance(value, Atom):
        return name(value)
    text = ""
    for monomial, coefficient in sorted(terms_of(value).items(), key=lambda term: term[1] < 0):
        alone = len(monomial) == 1 and abs(coefficient) == 1 and (coefficient > 0 or bool(text))
        factors = [to_source(atom, name, prefix) if alone else operand(atom) for atom in monomial]
        if abs(coefficient) != 1 or not monomial:
            factors.append(str(abs(coefficient)))
        sign = (" + " if coefficient > 0 else " - ") if text else ("" if coefficient > 0 else "-")
        text += sign + " * ".join(factors)
    return text


def _is_division(dim: Dim) -> bool:
    return isinstance(dim, Apply) and dim.op in ("floordiv", "floormod")
