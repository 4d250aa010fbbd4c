"""Finding out whether a kernel met a bad index. Reading its report makes the host wait for the GPU."""

from __future__ import annotations

import numpy as np

from relax.errors import ExecutionError
from relax.host import Segment
from relax_target_cuda.runtime.driver import Driver, Memory
from relax_target_cuda.runtime.program import Program

_REPORT_WORDS = 4
"""The size of `Report` in the prelude."""
_REPORTS_AT_ONCE = 256
"""So many reports are allocated and cleared together, so that most calls do neither."""


class Reports:
    """Gives each call a clear report of its own, since several may be under way.

    To be used inside `Driver.exclusive`.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._unused: list[Memory] = []

    def take(self) -> Memory:
        if not self._unused:
            size = _REPORT_WORDS * 8
            page = self._driver.allocate(size * _REPORTS_AT_ONCE)
            self._driver.clear(page.ptr, size * _REPORTS_AT_ONCE)
            self._unused = [page + size * number for number in range(_REPORTS_AT_ONCE)]
        return self._unused.pop()


class Outcome:
    """The outcome of the checks of one run of a segment."""

    def __init__(self, driver: Driver, program: Program, segment: Segment, report: Memory) -> None:
        self._driver, self._program, self._segment, self.report = driver, program, segment, report
        self._words: list[int] | None = None

    def read(self) -> ExecutionError | None:
        """Wait for the run, and give its failure if it had one. To be called inside `Driver.exclusive`."""
        if self._words is None:
            self._driver.read(words := np.empty(_REPORT_WORDS, np.int64), self.report.ptr)
            self._words = words.tolist()
        check, step, index, extent = self._words
        return self._program.failure(self._segment.steps[step], check, index, extent) if check else None

    def require(self) -> None:
        """Wait for the run, and raise its failure if it had one."""
        with self._driver.exclusive():
            if failure := self.read():
                raise failure
