"""Proofs about symbolic integers. An answer of False means "not proved", never "proved false"."""

from __future__ import annotations

from relax.sym.expr import Apply, Atom, Dim, Var, atoms_of, bounds, split_linear
from relax.sym.samples import has_negative_sample

_EFFORT = 48
"""How many eliminations one proof may try. Indices of real models need fewer than ten."""


def nonnegative(dim: Dim) -> bool:
    return _prove(dim, [_EFFORT])


def within(index: Dim, extent: Dim, effort: int = _EFFORT) -> bool:
    """Whether `0 <= index < extent` always holds."""
    return _prove(index, [effort]) and _prove(extent - index - 1, [effort])


def _prove(dim: Dim, effort: list[int]) -> bool:
    low, high = bounds(dim)
    if low >= 0 or isinstance(dim, int) or high < 0 or has_negative_sample(dim):
        return low >= 0
    # Compound atoms and inner loop indices go first, since their bounds mention the others.
    for atom in sorted(atoms_of(dim), key=lambda atom: atom.key, reverse=True):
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
            if all(_prove(goal, effort) for goal in goals):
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
