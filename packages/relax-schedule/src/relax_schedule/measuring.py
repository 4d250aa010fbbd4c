"""`relax.tune`: measuring other schedules for a model's hottest kernels.

Kernels are timed inside the model, since their speed depends on what the others leave in the caches.
A *trial* is one build of the model, with another choice for every hot kernel at once. There are three phases:

1. The kernels that have no parameters have their schedules searched. A trial gives each its next candidate.
2. For the others, each trial changes one parameter of each, and takes turns with the default build.
3. The winners are measured again, and then the whole model is.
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
from relax_schedule.search import Candidate, Search
from relax_schedule.survey import Survey

_HOT_SHARE = 0.01
"""The share of the model's time from which a kernel is tuned. Below it, any gain is lost in noise."""
_MARGIN = 0.02
"""How much faster a choice must surely be. Builds that differ only in their addresses differ by this."""
_FEWEST_TURNS = 10
"""The fewest times that two builds take turns. With fewer, the sign test can be sure of nothing."""
_MOST_TURNS = 400
"""The most, however much time is left. By then the median is known far more closely than `_MARGIN`."""
_CLOSING_TRIALS = 3
"""The time of this many trials is kept back for confirming the winners."""
_SCREENING_RUNS = 5
"""How often a candidate schedule is timed. The least of a few times is enough to rank it."""
_HOPELESS = 3
"""A candidate that takes this many times the best is not timed again, since no noise explains that."""
_FINALISTS = 3
"""How many of the fastest candidates then take turns with the default, which decides."""
_SCREENING_SHARE = 0.85
"""The part of its time that a search spends on candidates. The rest is for the finalists."""
_TOLERANCE = 2e-5
"""The relative error that another order of a sum may bring."""
_WHOLE = ""
"""Stands for the model among the fingerprints of its kernels."""


def surely_below(ratios: list[float]) -> float:
    """A bound that the median of such ratios is below, with 99% confidence by the sign test."""
    # The number of ratios below the median is binomial, with a deviation of sqrt(n) / 2. 99% takes 2.33.
    rank = math.ceil(len(ratios) / 2 + 1.17 * math.sqrt(len(ratios)))
    return sorted(ratios)[rank] if rank < len(ratios) else math.inf


def _agree(actual: Any, expected: Any) -> bool:
    """Whether outputs are the same: floats within `_TOLERANCE`, and all else exactly."""
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_agree, actual, expected))
    a, b = np.asarray(actual), np.asarray(expected)
    if a.shape != b.shape or not dtypes.is_float(b.dtype.name):
        return np.array_equal(a, b)
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(b)
    close = np.linalg.norm(a[finite] - b[finite]) <= _TOLERANCE * np.linalg.norm(b[finite])
    return bool(close) and np.array_equal(a[~finite], b[~finite], equal_nan=True)


def _as_choices(candidates: Mapping[str, Candidate]) -> dict[str, Choice]:
    return {key: Choice({}, schedule=candidate.lines) for key, candidate in candidates.items()}


class _Build:
    """The model under one record, with inputs of its own, which it may overwrite."""

    def __init__(self, mod: ir.IRModule, target: Target, tuned: Tuned, inputs: Mapping[str, Any]) -> None:
        self.model, self._keys = Model(assemble(mod, target.new_backend(), tuned)), tuned.keys
        self._inputs = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
        self.outputs = [np.copy(y) if isinstance(y, np.ndarray) else y for y in self.model.run(self._inputs)]

    def whole(self) -> dict[str, float]:
        """The seconds of one call of the model."""
        self.model.reset()
        start = time.perf_counter()
        self.model.run(self._inputs)
        return {_WHOLE: time.perf_counter() - start}

    def kernels(self) -> dict[str, float]:
        """The seconds of each kernel in one call of the model, by its fingerprint."""
        seconds: dict[str, float] = defaultdict(float)
        steps = self.model.exe.steps()
        for call in self.model.profile(self._inputs, runs=1, warmup=0).runs[0].calls:
            if call.step is not None:
                seconds[self._keys[steps[call.step].kernel]] += call.seconds
        return seconds


class _Tuner:
    """One run of `relax.tune`. Kernels are known by their fingerprints, the keys."""

    def __init__(
        self, mod: ir.IRModule, target: Target, inputs: Mapping[str, Any], report: Callable[[str], None]
    ) -> None:
        self._mod, self._target, self._inputs, self._report = mod, target, inputs, report
        self._default = _Build(mod, target, survey := Survey(), inputs)
        if not any(survey.parameters.values()) and not survey.spaces:
            raise UnsupportedError(f"no kernel of this model has parameters to tune on '{target}'")
        self._machine = survey.machine or str(target)
        steps = self._default.model.exe.steps()
        self._names = {survey.keys[step.kernel]: step.name for step in reversed(steps)}
        self._shortest_trial = 0.0
        """The seconds that the last trial needed at least: for its build, and for its fewest turns."""

        runs = [self._default.kernels() for _ in range(3)]  # the first runs find the caches cold
        seconds = {key: min(run[key] for run in runs) for key in runs[0]}
        hot = [key for key in seconds if seconds[key] >= _HOT_SHARE * sum(seconds.values())]
        self._settings = {
            key: [{name: value} for name, values in survey.parameters[key].items() for value in values]
            for key in hot
        }
        """For each hot kernel, each value of each of its parameters."""
        self._searches = {key: Search(*survey.spaces[key]) for key in hot if key in survey.spaces}
        searched = sum(seconds[key] for key in self._searches)
        with_parameters = sum(seconds[key] for key in hot if self._settings[key])
        self._searching_share = searched / (searched + with_parameters) if searched else 0
        """The searches get the share of the budget that their kernels have of the time."""

    def _record(self, choices: Mapping[str, Choice]) -> TuningRecord:
        return TuningRecord(self._machine, dict(choices))

    def _rival(self, choices: Mapping[str, Choice]) -> _Build | None:
        """The model with `choices`, or None if its outputs differ from the default's."""
        rival = _Build(self._mod, self._target, Tuned(self._record(choices)), self._inputs)
        if _agree(rival.outputs, self._default.outputs):
            return rival
        self._report("a trial changed the outputs, and is dropped")
        return None

    def _ratios(
        self, choices: Mapping[str, Choice], measure: Callable[[_Build], dict[str, float]], until: float
    ) -> dict[str, list[float]]:
        """For each key and each turn, the time with `choices` divided by the default's."""
        start = time.perf_counter()
        ratios: dict[str, list[float]] = defaultdict(list)
        if (rival := self._rival(choices)) is None:
            return ratios
        for turn in range(_MOST_TURNS):
            if turn == _FEWEST_TURNS:
                self._shortest_trial = time.perf_counter() - start
            if turn >= _FEWEST_TURNS and time.perf_counter() > until:
                break
            # Each goes first in turn, since the second of two finds the caches and the clock changed.
            order = (self._default, rival) if turn % 2 else (rival, self._default)
            times = {build: measure(build) for build in order}
            for key in times[rival].keys() & times[self._default].keys():
                ratios[key].append(times[rival][key] / max(times[self._default][key], 1e-9))
        return ratios

    def _winners(
        self, trial: Mapping[str, Choice], best: Mapping[str, Choice], until: float
    ) -> dict[str, Choice]:
        """The choices of `trial` that beat both the default and the `best` so far."""
        ratios, winners = self._ratios({**best, **trial}, _Build.kernels, until), {}
        for key, choice in trial.items():
            speedup_to_beat = (best[key].speedup if key in best else None) or 1
            if surely_below(ratios[key]) * speedup_to_beat < 1 - _MARGIN:
                speedup = round(1 / float(np.median(ratios[key])), 3)
                winners[key] = replace(choice, name=self._names[key], speedup=speedup)
        return winners

    def _screen(self, candidates: Mapping[str, Candidate]) -> dict[str, float]:
        """The seconds of each candidate. They are infinite if the trial does not compile, or is wrong."""
        seconds = dict.fromkeys(candidates, math.inf)
        try:
            rival = self._rival(_as_choices(candidates))
        except (ModelError, CompileError):
            rival = None
        if rival is None:
            return seconds
        best = {key: min(self._searches[key].seconds.values(), default=math.inf) for key in candidates}
        for _ in range(_SCREENING_RUNS):
            times = rival.kernels()
            seconds = {key: min(spent, times.get(key, math.inf)) for key, spent in seconds.items()}
            if all(spent > _HOPELESS * best[key] for key, spent in seconds.items()):
                break
        return seconds

    def _try_candidates(self, until: float) -> None:
        """Time what the searches propose, until the time is up or they have no more."""
        keys = list(self._searches)
        while candidates := {key: found for key in keys if (found := self._searches[key].propose())}:
            keys = list(candidates)
            for key, seconds in self._screen(candidates).items():
                self._searches[key].learn(candidates[key], seconds)
            self._report(f"{sum(len(search.seconds) for search in self._searches.values())} schedules tried")
            if time.perf_counter() > until:
                break

    def _best_schedules(self, until: float) -> dict[str, Choice]:
        """The first phase."""
        start = time.perf_counter()
        self._try_candidates(start + (until - start) * _SCREENING_SHARE)
        finalists = {key: search.fastest(_FINALISTS) for key, search in self._searches.items()}
        best: dict[str, Choice] = {}
        for rank in range(_FINALISTS):
            now = time.perf_counter()
            trial = _as_choices({key: found[rank] for key, found in finalists.items() if rank < len(found)})
            if trial and (rank == 0 or now < until):
                best |= self._winners(trial, best, now + (until - now) / (_FINALISTS - rank + 1))
        return best

    def _with_best_settings(self, best: dict[str, Choice], deadline: float) -> dict[str, Choice]:
        """The second phase. Each kernel keeps the settings that have won, while it tries its next one."""
        trials = max(map(len, self._settings.values()), default=0)
        for number in range(trials):
            start = time.perf_counter()
            if number and start + self._shortest_trial * (1 + _CLOSING_TRIALS) > deadline:
                break
            self._report(f"trial {number + 1} of {trials}, {len(best)} kernels faster")
            trial = {
                key: Choice({**(best[key].settings if key in best else {}), **settings[number]})
                for key, settings in self._settings.items()
                if number < len(settings)
            }
            trials_left = trials - number + _CLOSING_TRIALS
            best |= self._winners(trial, best, start + (deadline - start) / trials_left)
        return best

    def run(self, deadline: float) -> TuningRecord:
        now = time.perf_counter()
        best = self._best_schedules(now + (deadline - now) * self._searching_share)
        return self._record(self._confirmed(self._with_best_settings(best, deadline), deadline))

    def _confirmed(self, best: dict[str, Choice], deadline: float) -> dict[str, Choice]:
        """The third phase measures afresh, since the best of many trials is also the luckiest."""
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
    return _Tuner(mod, target, inputs, report).run(deadline)
