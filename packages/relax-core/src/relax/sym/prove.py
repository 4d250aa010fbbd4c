"""Proofs about symbolic integers. An answer of False means "not proved", never "proved false"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relax.memo import memoized
from relax.sym.expr import Apply, Atom, Dim, Var, atoms_of, bounds, split_linear
from relax.sym.samples import has_negative_sample

_EFFORT = 48
"""How many eliminations one proof may try. Indices of real models need fewer than ten."""


@memoized
def nonnegative(dim: Dim) -> bool:
    return _holds(dim, _EFFORT)


@memoized
def within(index: Dim, extent: Dim, effort: int = _EFFORT) -> bool:
    """Whether `0 <= index < extent` always holds."""
    return _holds(index, effort) and _holds(extent - index - 1, effort)


def _holds(dim: Dim, effort: int) -> bool:
    # No one order of elimination finds every proof: broadcasts need the first, windows the second.
    return _prove(dim, _compound_first, [effort]) or _prove(dim, _indices_first, [effort])


def _compound_first(atom: Atom) -> tuple[Any, ...]:
    return atom.key


def _depth(dim: Dim) -> int:
    return max(
        (1 + max(map(_depth, atom.args)) for atom in atoms_of(dim) if isinstance(atom, Apply)), default=0
    )


def _indices_first(atom: Atom) -> tuple[Any, ...]:
    return any(getattr(var, "extent", None) is not None for var in atom.vars), _depth(atom), atom.key


def _prove(dim: Dim, order: Callable[[Atom], tuple[Any, ...]], effort: list[int]) -> bool:
    low, high = bounds(dim)
    if low >= 0 or isinstance(dim, int) or high < 0 or has_negative_sample(dim):
        return low >= 0
    for atom in sorted(atoms_of(dim), key=order, reverse=True):
        if effort[0] <= 0:
            break
        parts = split_linear(dim, atom)
        if parts is None:
            continue
        slope, rest = parts
        slope_low, slope_high = bounds(slope)
        if slope_low < 0 < slope_high:
            continue
        for goals in _eliminations(atom, slope, rest, rising=slope_low >= 0):
            effort[0] -= 1
            if all(_prove(goal, order, effort) for goal in goals):
                return True
        if isinstance(atom, Var) and atom.extent is not None:
            break  # an index reaches both its ends, so no other order of elimination does better
    return False


def _eliminations(atom: Atom, slope: Dim, rest: Dim, rising: bool) -> list[list[Dim]]:
    """Sets of goals without `atom`, each of which implies `slope * atom + rest >= 0`."""
    options: list[list[Dim]] = []
    if isinstance(atom, Var) and atom.extent is not None and not rising:
        return [[slope * (atom.extent - 1) + rest]]
    if isinstance(atom, Apply):
        cases = [slope * arg + rest for arg in atom.args] if atom.op in ("min", "max", "broadcast") else []
        if atom.op == ("max" if rising else "min"):
            options += [[case] for case in cases]
        elif cases:
            options.append(cases)
        elif bounds(atom.args[1])[0] >= 0:
            numerator, divisor = atom.args
            if atom.op == "floormod" and not rising:
                options.append([slope * (divisor - 1) + rest])
                if bounds(numerator)[0] >= 0:
                    options.append([slope * numerator + rest])
            elif atom.op == "floordiv":
                # Both sides times the divisor; an integer above -1 is not negative.
                extreme = numerator - divisor + 1 if rising else numerator
                options.append([slope * extreme + rest * divisor + divisor - 1])
    limit = atom.low if rising else atom.high
    if abs(limit) != float("inf"):
        options.append([slope * int(limit) + rest])
    return options
