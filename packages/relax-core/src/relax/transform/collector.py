"""Keeping Python's garbage collector from walking a large program over and over."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 1000
_holder = threading.Lock()


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Put off collections of the oldest generation within the block. Young garbage is collected as usual.

    Passes allocate many objects that live on, and each quarter by which the heap grows sets off a walk over
    all of it. On 10,000 bindings those walks were a seventh of the time.
    """
    if not _holder.acquire(blocking=False):  # an outer pipeline, or another thread's, has done it
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, middle, max(old, _RARELY))
        yield
    finally:
        gc.set_threshold(young, middle, old)
        _holder.release()
