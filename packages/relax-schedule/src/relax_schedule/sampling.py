"""The decisions of the steps that sample: drawing one, or checking one that a trace has recorded."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

from relax import sym
from relax.errors import ScheduleError

_ASSUMED_LENGTH = 64
"""The factors for a loop of unknown length are drawn as for this length, a large register tile's."""


def categorical(
    rng: random.Random, candidates: Sequence[int], weights: Sequence[float] | None, decision: int | None
) -> int:
    """A position among `candidates`."""
    if not candidates or (weights is not None and (len(weights) != len(candidates) or not sum(weights) > 0)):
        raise ScheduleError("it needs candidates, and for each a probability if any are given")
    if decision is None:
        (decision,) = rng.choices(range(len(candidates)), weights)
    if type(decision) is not int or not 0 <= decision < len(candidates):
        raise ScheduleError(f"the decision must be a position among {candidates}, not {decision!r}")
    return decision


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def _inner_factors(rng: random.Random, length: int, count: int, max_innermost: int) -> list[int]:
    """`count` numbers whose product divides `length`. A `max_innermost` below 1 is no limit, as in TVM."""
    factors = [rng.choice([d for d in _divisors(length) if max_innermost < 1 or d <= max_innermost])]
    while len(factors) < count:
        factors.insert(0, rng.choice(_divisors(length // math.prod(factors))))
    return factors


def perfect_tile(
    rng: random.Random, length: sym.Dim, count: int, max_innermost: int, decision: Sequence[int | None] | None
) -> list[int | None]:
    """`count` factors that cover `length`, the outermost first. It is None if the length is a symbol."""
    if type(count) is not int or count < 2:
        raise ScheduleError(f"it draws at least 2 factors, not {count!r}")
    if not decision:
        known = length if isinstance(length, int) and length else _ASSUMED_LENGTH
        decision = [None, *_inner_factors(rng, known, count - 1, max_innermost)]
    inner = [factor for factor in decision[1:] if type(factor) is int and factor > 0]
    if len(decision) != count or len(inner) != count - 1:
        raise ScheduleError(f"the decision must be {count} positive factors, not {list(decision)}")
    # The first takes what is left, so a trace also fits a loop of another length.
    outer = max(int(sym.ceildiv(length, math.prod(inner))), 1) if isinstance(length, int) else None
    return [outer, *inner]
