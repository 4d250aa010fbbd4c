"""Host memory for weights and arenas."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from relax import dtypes
from relax.errors import OutOfMemoryError
from relax.runtime.background import Background
from relax.runtime.spilling import drop_pages
from relax.te.evaluate import Array

ALIGNMENT = 64
"""The bytes that weights and slots are aligned to: a cache line, and the widest vector."""
_HUGE_PAGE = 2 << 20
"""The bytes of a huge page on x86-64, and on AArch64 with pages of 4 KB."""
_MAX_CHUNK = 64 << 20
"""The most bytes that are mapped ahead for weights. Up to it, each mapping is as large as all before it."""
_MAX_FILLING_THREADS = 4
"""The most threads that write weights while a model is compiled or loaded."""
_BYTES_PER_FAULTING_JOB = 4 * _HUGE_PAGE
"""The memory that one job of `faulted_in` touches: about a millisecond, beside which a job costs little."""


def uninitialized(shape: Sequence[int], dtype: str) -> Array:
    return _allocated(np.empty, shape, dtype)


def zeros(shape: Sequence[int], dtype: str) -> Array:
    return _allocated(np.zeros, shape, dtype)


def _allocated(make: Callable[..., Array], shape: Sequence[int], dtype: str) -> Array:
    try:
        return make(shape, dtypes.to_numpy(dtype))
    except (MemoryError, ValueError, OverflowError):
        raise OutOfMemoryError(f"a {dtype} tensor of shape {tuple(shape)} does not fit in memory") from None


def _private_mapping(size: int) -> mmap.mmap:
    """Where there is `fork`, the default would be memory that the child shares."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def pages(size: int) -> Array:
    """`size` zero bytes in a mapping of their own. Huge pages spare faults and TLB misses."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        mapping = _private_mapping(max(size + slack, 1))
    except (OSError, OverflowError):
        raise OutOfMemoryError(f"{size:,} bytes cannot be allocated") from None
    memory = np.frombuffer(mapping, np.uint8)
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    start = -memory.ctypes.data % _HUGE_PAGE if slack else 0
    return memory[start : start + size]


def _filling_threads() -> Background:
    return Background(min(os.cpu_count() or 1, _MAX_FILLING_THREADS))


def faulted_in(memory: Array) -> Iterator[Array]:
    """The parts of new `memory` in order, each once other threads have touched its pages.

    The system finds and clears a page when it is first written, which takes longer than to fill it.
    """
    step = _BYTES_PER_FAULTING_JOB
    first, *others = (memory[start : start + step] for start in range(0, max(len(memory), 1), step))
    with contextlib.closing(_filling_threads()) as threads:
        waits = [threads.start(np.copyto, part[:: mmap.PAGESIZE], 0) for part in others]
        yield first
        for part, wait in zip(others, waits):
            wait()
            yield part


class WeightStore:
    """Hands out aligned, zeroed memory for an executable's constants, in the order they are used."""

    def __init__(self) -> None:
        self._free = pages(0)
        self._total = 0
        self._owned: dict[int, Array] = {}
        self._fillers: Background | None = None
        self._pending: list[Callable[[], None]] = []

    def allocate(self, shape: Sequence[int], dtype: str) -> Array:
        size = math.prod(shape) * dtypes.itemsize(dtype)
        padded = -(-size // ALIGNMENT) * ALIGNMENT
        if padded > len(self._free):
            self._free = pages(max(padded, min(max(self._total, mmap.PAGESIZE), _MAX_CHUNK)))
        array: Array = self._free[:size].view(dtypes.to_numpy(dtype)).reshape(shape)
        self._free, self._total = self._free[padded:], self._total + padded
        self._owned[id(array)] = array
        return array

    def later(
        self, shape: Sequence[int], dtype: str, fill: Callable[[Array], object], sources: Iterable[Array] = ()
    ) -> Array:
        """An array that `fill` will have written from `sources` when `filling` ends."""
        array = self.allocate(shape, dtype)
        # The job gets a view, which stays writable when `own` makes the array read-only.
        job = fill, array.view(), list(sources)
        if self._fillers is None or self._total < _HUGE_PAGE:  # a small model is not worth a thread
            _fill(*job)
        else:
            self._pending.append(self._fillers.start(_fill, *job))
        return array

    def own(self, array: Array) -> Array:
        """`array` in this store. A copy cuts all ties to a mapped file, which might change."""
        if id(array) not in self._owned:
            source = array
            array = self.later(
                source.shape, source.dtype.name, lambda copy: np.copyto(copy, source), [source]
            )
        array.flags.writeable = False
        return array

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Write the arrays on other threads while the block runs. Page faults are most of that work."""
        self._fillers = _filling_threads()
        try:
            yield
            for wait in self._pending:
                wait()
        finally:
            self._fillers.close()
            self._fillers, self._pending = None, []


def _fill(fill: Callable[[Array], object], array: Array, sources: list[Array]) -> None:
    fill(array)
    for source in sources:
        drop_pages(source)


def array_identity(array: Array) -> Hashable:
    """Equal for views of the same memory in the same way, for as long as one of them is alive."""
    return array.ctypes.data, array.shape, array.strides, array.dtype
