"""`relax.tune`: measuring other schedules for a model's hottest kernels.

Kernels are timed inside the model, since their speed depends on what the others leave in the caches.
One trial changes a parameter of every hot kernel at once, and takes turns with the default build. A kernel
without parameters has its schedules searched first: a trial gives each such kernel its next candidate.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relax import dtypes, ir
from relax.assembly import assemble
from relax.driver import Choice, Model, Tuned, TuningRecord
from relax.errors import CompileError, ModelError, UnsupportedError
from relax.runtime import Target
from relax_schedule.search import Search
from relax_schedule.survey import Survey

_HOT = 0.01
"""The share of the model's time from which a kernel is tuned."""
_MARGIN = 0.02
"""How much faster a choice must surely be. Builds that differ only in their addresses differ by this."""
_FEWEST_TURNS, _MOST_TURNS = 10, 400
_CLOSING_TRIALS = 3
"""The time that is kept back for confirming the winners."""
_SCREENING_RUNS, _FINALISTS = 5, 3
"""A candidate schedule is timed a few times. Only the fastest ones are then raced against the default."""
_SCREENING_SHARE = 0.85
"""The part of its time that a search spends on candidates. The rest is for that race."""
_TOLERANCE = 2e-5
"""The relative error that another order of a sum may bring."""
_WHOLE = ""
"""Stands for the model among the fingerprints of its kernels."""


def surely_below(ratios: list[float]) -> float:
    """A bound that the median of such ratios is below, with 99% confidence by the sign test."""
    rank = math.ceil(len(ratios) / 2 + 1.17 * math.sqrt(len(ratios)))
    return sorted(ratios)[rank] if rank < len(ratios) else math.inf


def _agree(actual: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_agree, actual, expected))
    a, b = np.asarray(actual), np.asarray(expected)
    if a.shape != b.shape or not dtypes.is_float(b.dtype.name):
        return np.array_equal(a, b)
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(b)
    close = np.linalg.norm(a[finite] - b[finite]) <= _TOLERANCE * np.linalg.norm(b[finite])
    return bool(close) and np.array_equal(a[~finite], b[~finite], equal_nan=True)


class _Build:
    """The model under one record, with inputs of its own, which it may overwrite."""

    def __init__(self, mod: ir.IRModule, target: Target, tuned: Tuned, inputs: Mapping[str, Any]) -> None:
        self.model, self._keys = Model(assemble(mod, target.new_backend(), tuned)), tuned.keys
        self._inputs = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
        self.outputs = [np.copy(y) if isinstance(y, np.ndarray) else y for y in self.model.run(self._inputs)]

    def whole(self) -> dict[str, float]:
        self.model.reset()
        start = time.perf_counter()
        self.model.run(self._inputs)
        return {_WHOLE: time.perf_counter() - start}

    def kernels(self) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        steps = self.model.exe.steps()
        for call in self.model.profile(self._inputs, runs=1, warmup=0).runs[0].calls:
            if call.step is not None:
                seconds[self._keys[steps[call.step].kernel]] += call.seconds
        return seconds


class _Search:
    def __init__(
        self, mod: ir.IRModule, target: Target, inputs: Mapping[str, Any], report: Callable[[str], None]
    ) -> None:
        self._mod, self._target, self._inputs, self._report = mod, target, inputs, report
        self._default = _Build(mod, target, survey := Survey(), inputs)
        self._shortest_trial = 0.0
        self._machine = survey.machine or str(target)
        self._names = {
            survey.keys[step.kernel]: step.name for step in reversed(self._default.model.exe.steps())
        }
        if not any(survey.parameters.values()) and not survey.spaces:
            raise UnsupportedError(f"no kernel of this model has parameters to tune on '{target}'")
        runs = [self._default.kernels() for _ in range(3)]
        seconds = {key: min(run[key] for run in runs) for key in runs[0]}
        self._untried = {
            key: [(name, value) for name, values in survey.parameters[key].items() for value in values]
            for key, spent in seconds.items()
            if spent >= _HOT * sum(seconds.values())
        }
        self._searches = {key: Search(*space) for key, space in survey.spaces.items() if key in self._untried}
        searched, others = (
            sum(seconds[key] for key in keys) for keys in (self._searches, filter(self._untried.get, seconds))
        )
        self._searching_share = searched / (searched + others) if searched else 0

    def _record(self, choices: Mapping[str, Choice]) -> TuningRecord:
        return TuningRecord(self._machine, dict(choices))

    def _ratios(
        self, choices: Mapping[str, Choice], measure: Callable[[_Build], dict[str, float]], until: float
    ) -> dict[str, list[float]]:
        """For each turn, the time with `choices` over the default's. Nothing if the outputs differ."""
        start = time.perf_counter()
        rival = _Build(self._mod, self._target, Tuned(self._record(choices)), self._inputs)
        ratios: dict[str, list[float]] = defaultdict(list)
        if not _agree(rival.outputs, self._default.outputs):
            self._report("a trial changed the outputs, and is dropped")
            return ratios
        for turn in range(_MOST_TURNS):
            if turn == _FEWEST_TURNS:
                self._shortest_trial = time.perf_counter() - start
            if turn >= _FEWEST_TURNS and time.perf_counter() > until:
                break
            # Each goes first in turn, since the second of two finds the caches and the clock changed.
            times = {build: measure(build) for build in (rival, self._default)[:: -1 if turn % 2 else 1]}
            for key in times[rival].keys() & times[self._default].keys():
                ratios[key].append(times[rival][key] / max(times[self._default][key], 1e-9))
        return ratios

    def _winners(
        self, trial: Mapping[str, Choice], best: Mapping[str, Choice], until: float
    ) -> dict[str, Choice]:
        """The choices of `trial` that beat both the default and the `best` so far."""
        ratios = self._ratios({**best, **trial}, _Build.kernels, until)
        return {
            key: replace(choice, name=self._names[key], speedup=round(1 / float(np.median(ratios[key])), 3))
            for key, choice in trial.items()
            if surely_below(ratios[key]) * ((key in best and best[key].speedup) or 1) < 1 - _MARGIN
        }

    def _screen(self, trial: Mapping[str, Choice], best: Mapping[str, float]) -> dict[str, float]:
        """The seconds of each kernel of `trial`. Nothing if it does not compile, or if the outputs differ."""
        try:
            rival = _Build(self._mod, self._target, Tuned(self._record(trial)), self._inputs)
        except (ModelError, CompileError):
            return {}
        if not _agree(rival.outputs, self._default.outputs):
            self._report("a trial changed the outputs, and is dropped")
            return {}
        seconds = dict.fromkeys(trial, math.inf)
        for _ in range(_SCREENING_RUNS):
            seconds = {
                key: min(spent, seconds[key]) for key, spent in rival.kernels().items() if key in seconds
            }
            if all(spent > 3 * best[key] for key, spent in seconds.items()):  # no noise explains that
                break
        return seconds

    def _best_schedules(self, until: float) -> dict[str, Choice]:
        searches, start = dict(self._searches), time.perf_counter()
        while searches:
            proposed = {key: found for key, search in searches.items() if (found := search.propose())}
            searches = {key: searches[key] for key in proposed}
            fastest = {
                key: min(search.seconds.values(), default=math.inf) for key, search in searches.items()
            }
            trial = {key: Choice({}, schedule=candidate.lines) for key, candidate in proposed.items()}
            seconds = self._screen(trial, fastest) if trial else {}
            for key, candidate in proposed.items():
                searches[key].learn(candidate, seconds.get(key, math.inf))
            self._report(f"{sum(len(search.seconds) for search in self._searches.values())} schedules tried")
            if time.perf_counter() > start + (until - start) * _SCREENING_SHARE:
                break
        best: dict[str, Choice] = {}
        for rank in range(_FINALISTS):
            now = time.perf_counter()
            trial = {
                key: Choice({}, schedule=candidate.lines)
                for key, search in self._searches.items()
                for candidate in search.fastest(_FINALISTS)[rank : rank + 1]
            }
            if trial and (not rank or now < until):
                best |= self._winners(trial, best, now + (until - now) / (_FINALISTS - rank + 1))
        return best

    def run(self, deadline: float) -> TuningRecord:
        now = time.perf_counter()
        best = self._best_schedules(now + (deadline - now) * self._searching_share)
        trials = max(map(len, self._untried.values()), default=0)
        for number in range(trials):
            start = time.perf_counter()
            if number and start + self._shortest_trial * (1 + _CLOSING_TRIALS) > deadline:
                break
            self._report(f"trial {number + 1} of {trials}, {len(best)} kernels faster")
            trial = {
                key: Choice({**(best[key].settings if key in best else {}), **dict([untried[number]])})
                for key, untried in self._untried.items()
                if number < len(untried)
            }
            best |= self._winners(
                trial, best, start + (deadline - start) / (trials - number + _CLOSING_TRIALS)
            )
        return self._record(self._confirmed(best, deadline))

    def _confirmed(self, best: dict[str, Choice], deadline: float) -> dict[str, Choice]:
        """Measure the winners afresh, since the best of many trials is also the luckiest."""
        self._report(f"confirming {len(best)} kernels")
        if best:
            best = self._winners(best, {}, (time.perf_counter() + deadline) / 2)
        # A kernel may gain at the cost of its neighbours.
        whole = self._ratios(best, _Build.whole, deadline)[_WHOLE] if best else []
        return best if whole and np.median(whole) < 1 else {}


def faster_choices(
    mod: ir.IRModule,
    target: Target,
    inputs: Mapping[str, Any],
    deadline: float,
    report: Callable[[str], None],
) -> TuningRecord:
    """The choices that make the lowered `mod` faster, found by about `deadline` on `time.perf_counter`."""
    return _Search(mod, target, inputs, report).run(deadline)
