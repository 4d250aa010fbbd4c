"""A segment's launches at one set of sizes, ready to be made again and again.

A CUDA graph holds fixed addresses, and the caller's tensors lie somewhere else in each call. So the few
launches that touch those are made directly, which spares copying them, and each run between is a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from relax_target_cuda.runtime.driver import Call, Driver


@dataclass(frozen=True)
class Planned:
    """A launch, and for each argument that is an input or output, its position and which of those it is."""

    call: Call
    moving: tuple[tuple[int, int], ...]


class Replay:
    def __init__(self, driver: Driver, planned: Sequence[Planned]) -> None:
        self._driver = driver
        self._moving = [(entry.call.arguments, *pair) for entry in planned for pair in entry.moving]
        self._runs = [
            (fixed, [entry.call for entry in entries])
            for fixed, entries in groupby(planned, lambda entry: not entry.moving)
        ]
        self._actions: list[Callable[[], None]] = [
            functools.partial(driver.launch, calls) for _, calls in self._runs
        ]
        self._uses = 0

    def __call__(self, addresses: Sequence[int]) -> None:
        """Launch it all, given the addresses of the inputs and then the outputs."""
        self._uses += 1
        if self._uses == 2:  # capturing costs more than launching, and many shapes come only once
            for position, (fixed, calls) in enumerate(self._runs):
                if fixed and len(calls) > 1:
                    self._actions[position] = self._driver.capture(calls)
        for arguments, position, tensor in self._moving:
            arguments[position] = addresses[tensor]
        for action in self._actions:
            action()
