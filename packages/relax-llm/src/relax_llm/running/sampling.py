"""Choosing the next token from its logits. Only the few likeliest tokens are ever sorted."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relax.errors import ExecutionError
from relax.runtime import VirtualMachine
from relax.te import Array

_COLDEST = 1e-30
"""The least temperature that the logits are divided by. A smaller one could be 0 in float32."""
_NOT_FINITE = "the logits are not finite: the weights are damaged, or the precision overflows"
_WIDENING = 16
"""Each round of the search for the nucleus admits tokens that are this many times less likely."""


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. A temperature of 0 takes the likeliest.

    The steps apply in the order of transformers: penalty, temperature, top-k, top-p, min-p.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None


@dataclass(slots=True)
class DeviceLogits:
    """One text's logits on a GPU. They are a `row` of `logits`, whose `likeliest` tokens came with them."""

    vm: VirtualMachine
    logits: Any
    likeliest: Any
    row: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.vm.runner.to_host(self.logits)[self.row], dtype)


class Sampler:
    """Chooses the tokens that follow one prompt."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int], vocabulary: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None
        self._seen = np.zeros(vocabulary, bool)
        self._seen[list(prompt)] = True
        self._penalises = sampling.repetition_penalty != 1

    def choose(self, logits: Array | DeviceLogits) -> int:
        if isinstance(logits, DeviceLogits):
            return self._on_device([(self, logits)])[0]
        return self._accept(self._on_host(logits))

    @staticmethod
    def choose_together(samplers: Sequence[Sampler], logits: Sequence[Array | DeviceLogits]) -> list[int]:
        """A token for each text of a batch. On a GPU, the rows of one tensor take one call for all."""
        pairs = [(sampler, row) for sampler, row in zip(samplers, logits) if isinstance(row, DeviceLogits)]
        if not pairs:
            return [sampler.choose(row) for sampler, row in zip(samplers, logits)]
        groups = itertools.groupby(pairs, lambda pair: id(pair[1].logits))
        return [token for _, group in groups for token in Sampler._on_device(list(group))]

    def _accept(self, token: int) -> int:
        if token < 0:
            raise ExecutionError(_NOT_FINITE)
        self._seen[token] = True
        return token

    @staticmethod
    def _on_device(pairs: Sequence[tuple[Sampler, DeviceLogits]]) -> list[int]:
        """The tokens for some rows of one tensor. Only their numbers come back to the host."""
        first = pairs[0][1]
        vm, logits, tokens = first.vm, first.logits, first.likeliest
        if any(sampler._penalises or sampler._random for sampler, _ in pairs):
            rows, vocabulary = logits.shape
            # Without a penalty it does not matter what was seen, so one column stands for all.
            columns = vocabulary if any(sampler._penalises for sampler, _ in pairs) else 1
            seen, settings = np.zeros((rows, columns), bool), np.ones((rows, 6))
            for sampler, own in pairs:
                seen[own.row], settings[own.row] = sampler._seen[:columns], sampler._settings()
            tokens = vm.call("draw", (logits, seen, settings))
        found = vm.runner.to_host(tokens).tolist()
        return [sampler._accept(found[own.row]) for sampler, own in pairs]

    def _settings(self) -> list[float]:
        """The row for one draw by `choosing.drawn`. A top-p of 0 keeps only the likeliest token."""
        sampling = self._sampling
        top_p, chance = (0.0, 0.0) if self._random is None else (sampling.top_p, self._random.random())
        temperature, top_k = max(sampling.temperature, _COLDEST), sampling.top_k or len(self._seen)
        return [sampling.repetition_penalty, temperature, top_k, top_p, sampling.min_p, chance]

    def _on_host(self, logits: Array) -> int:
        """The token, or -1 if the logits are not finite, as on a GPU."""
        chance = None if self._random is None else self._random.random()
        if (penalty := self._sampling.repetition_penalty) != 1:
            logits, repeated = logits.copy(), logits[self._seen]
            logits[self._seen] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        token = int(logits.argmax())  # which finds any NaN
        if not math.isfinite(logits[token]):
            return -1
        if chance is not None:
            tokens, weights = candidates(logits, self._sampling)
            totals = np.cumsum(weights, dtype=np.float64)
            token = int(tokens[np.searchsorted(totals, chance * totals[-1], side="right")])
        return token


def candidates(logits: Array, sampling: Sampling) -> tuple[Array, Array]:
    """The tokens that may be drawn, and their odds against the likeliest."""
    if 0 < sampling.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(max(sampling.temperature, _COLDEST)))
    if sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p)
        tokens, weights = tokens[kept], weights[kept]
    if sampling.min_p:
        kept = np.flatnonzero(weights >= sampling.min_p)
        tokens, weights = tokens[kept], weights[kept]
    return tokens, weights


def _nucleus(weights: Array, share: float) -> Array:
    """The positions of the fewest largest weights that make up `share` of them all. The largest is 1."""
    total = float(weights.sum())
    # The weights below this, however many there are, add up to less than what may be left out.
    floor, threshold = (1 - share) * total / len(weights), 1.0
    while True:
        threshold /= _WIDENING
        likely = np.flatnonzero(weights >= threshold)
        if threshold <= floor or weights[likely].sum() >= share * total:
            break
    likely = likely[np.argsort(-weights[likely], kind="stable")]
    return likely[: np.searchsorted(np.cumsum(weights[likely], dtype=np.float64), share * total) + 1]
