"""Native work that other threads do while Python goes on compiling."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """Runs jobs on up to `threads` other threads, which start with the first job."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "relax")

    def start(self, job: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Start `job(*args)`, and return a function that waits for its result."""
        turn, results = threading.Lock(), list[T]()

        def once() -> T:  # a job stays in the queue even if `submit` then fails to start a thread
            with turn:
                if not results:
                    results.append(job(*args))
            return results[0]

        try:
            return self._pool.submit(once).result
        except RuntimeError:  # the main thread has ended, or the system allows no more threads
            result = once()
            return lambda: result

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._pool.shutdown(cancel_futures=True)
