"""Choosing which schedule of a kernel to measure next, by a cost model that learns from the measurements.

A *space* is a trace with steps that sample, and a *candidate* is that trace with all its decisions made. The
model is a Gaussian process over the logarithms of the sampled numbers: it estimates a candidate's time from
those of similar ones. It needs only tens of measurements. It also knows how unsure each estimate is, so the
search goes on trying candidates that are unlike all that it has measured.

The constants below are estimates, checked only by the results of `benchmarks/schedules.py`.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from relax import te
from relax.errors import ScheduleError
from relax_schedule.schedule import Schedule
from relax_schedule.trace import Trace

_FIRST_DRAWS = 3
"""How many candidates of each space are measured before the model is asked."""
_POOL = 16
"""How many candidates the model chooses among. Each costs a replay, which is far less than a measurement."""
_MAX_ATTEMPTS = 8 * _POOL
"""After so many draws that were all refused or measured before, the spaces count as used up."""
_PARENTS = 3
"""Most of the pool is made by changing a decision or two of one of this many fastest candidates."""
_FRESH_EVERY = 4
"""One in so many of the pool is drawn afresh instead, so that the search can leave a local optimum."""
_LENGTH_SCALE = 2.5
"""Candidates are similar while their numbers are within about this many doublings of each other."""
_SHARED_BY_SPACE = 0.3
"""The similarity of any two candidates of one space, since a whole space may suit a kernel or not."""
_NOISE = 0.03
"""The share of the times' variance that is put down to errors of measurement."""
_WORST_COST = math.log(8)
"""A failure, or a time beyond 8 times the best, counts as that. Its true size would swamp the good ones."""


@dataclass(frozen=True)
class Candidate:
    space: int
    lines: tuple[str, ...]
    """Its trace."""
    numbers: tuple[float, ...]
    """The logarithms of what it sampled, to the base 2."""


def _similarities(these: Sequence[Candidate], those: Sequence[Candidate]) -> te.Array:
    """The Gaussian process's covariance of each pair, from 0 to 1."""

    def similarity(a: Candidate, b: Candidate) -> float:
        if a.space != b.space:
            return 0
        closeness = math.exp(-((math.dist(a.numbers, b.numbers) / _LENGTH_SCALE) ** 2) / 2)
        return _SHARED_BY_SPACE + (1 - _SHARED_BY_SPACE) * closeness

    return np.array([[similarity(a, b) for b in those] for a in these])


def _sampled_numbers(trace: Trace) -> Iterator[int]:
    for at, decision in trace.decisions.items():
        if isinstance(decision, list):  # the factors of a tile, of which the first may be None
            yield from (factor or 1 for factor in decision)
        else:  # a position among the candidates of `sample_categorical`
            yield trace.steps[at].args[0][decision]


class Search:
    """`propose` gives candidates for `func`, and `learn` is told how each did."""

    def __init__(self, func: te.PrimFunc, spaces: Sequence[Sequence[str]], seed: int = 0) -> None:
        self._func, self._random = func.with_attr("schedule", ()), random.Random(seed)
        self._spaces = list(map(Trace.from_lines, spaces))
        self.seconds: dict[Candidate, float] = {}
        """The time of each candidate that has been measured."""

    def learn(self, candidate: Candidate, seconds: float) -> None:
        """Note a candidate's time, which is infinite if it failed."""
        self.seconds[candidate] = seconds

    def fastest(self, count: int) -> list[Candidate]:
        ranked = sorted(self.seconds, key=self.seconds.__getitem__)
        return [candidate for candidate in ranked[:count] if self.seconds[candidate] < math.inf]

    def _draw(self, space: int, parent: Candidate | None) -> Candidate | None:
        """A new candidate, with all decisions but one or two from `parent` if there is one."""
        trace = Trace.from_lines(parent.lines) if parent else self._spaces[space]
        decisions = list(trace.decisions.items()) if parent else []
        kept = self._random.sample(decisions, max(len(decisions) - self._random.randint(1, 2), 0))
        sch = Schedule(self._func, seed=self._random.getrandbits(32))
        try:
            trace.with_decisions(dict(kept)).apply_to_schedule(sch)
        except ScheduleError:  # these decisions do not go together
            return None
        numbers = tuple(math.log2(max(number, 1)) for number in _sampled_numbers(sch.trace))
        candidate = Candidate(space, sch.trace.as_python(), numbers)
        return None if candidate in self.seconds else candidate

    def _optimistic_costs(self, pool: Sequence[Candidate]) -> te.Array:
        """For each of `pool`, the estimated logarithm of its time, less one standard deviation."""
        known, costs = list(self.seconds), np.log(np.maximum(list(self.seconds.values()), 1e-9))
        costs = np.minimum(costs - costs.min(), _WORST_COST)
        # These are the textbook formulas for the mean and the variance of a Gaussian process.
        across = _similarities(known, pool)
        weights = np.linalg.solve(_similarities(known, known) + _NOISE * np.eye(len(known)), across)
        estimates = (costs - costs.mean()) @ weights
        deviations = costs.std() * np.sqrt(np.maximum(1 - (weights * across).sum(0), 0))
        return np.asarray(estimates - deviations)

    def propose(self) -> Candidate | None:
        """A candidate that has not been measured, or None if no more are found."""
        parents, spaces, measured = self.fastest(_PARENTS), len(self._spaces), len(self.seconds)
        can_ask_model = measured >= _FIRST_DRAWS * spaces and bool(parents)
        pool: list[Candidate] = []
        for attempt in range(_MAX_ATTEMPTS):
            parent = self._random.choice(parents) if can_ask_model and attempt % _FRESH_EVERY else None
            # Fresh draws take the spaces in turn.
            space = parent.space if parent else (measured + attempt // _FRESH_EVERY) % spaces
            if candidate := self._draw(space, parent):
                if not can_ask_model:
                    return candidate
                pool.append(candidate)
            if pool and attempt >= _POOL:
                break
        return pool[int(self._optimistic_costs(pool).argmin())] if pool else None
