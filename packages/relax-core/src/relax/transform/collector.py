"""Keeping Python's garbage collector from walking a large program over and over."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_MIDDLE_THRESHOLD = 1000
"""How many collections of the youngest generation come before one that ages objects into the oldest."""
_holder = threading.Lock()


@contextmanager
def collecting_once() -> Iterator[None]:
    """Keep what the block allocates out of the oldest generation, and collect its cycles when it ends.

    Passes allocate many objects that live on, and each quarter by which the oldest generation grows sets off
    a walk over all of it. With those walks the benchmark's models take 11% longer to compile. And a cycle
    that dies there can hold a model's weights for as long as the process stays quiet.
    """
    if not _holder.acquire(blocking=False):  # an outer pipeline, or another thread's, has done it
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, max(middle, _MIDDLE_THRESHOLD), old)
        yield
    finally:
        gc.set_threshold(young, middle, old)
        _holder.release()
        if gc.isenabled():
            gc.collect(1)
