"""A table that keeps one live object for each key, so that equality is identity."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class InternTable:
    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self.get = self._live.get
        if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def add(self, key: Hashable, candidate: T) -> T:
        """Enter `candidate`, unless another thread was first: then its object is returned."""
        with self._lock:
            winner: T = self._live.setdefault(key, candidate)
        return winner
