"""Object code loaded into this process, and the process's one thread pool."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from relax.errors import DeviceError
from relax.runtime.memory import pages
from relax_target_llvm import codegen

_MOST_THREADS = 1024
_libraries = itertools.count()


@functools.cache
def _jit() -> llvm.LLJIT:
    codegen.initialize()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(objects: Iterable[bytes], symbols: Iterable[str]) -> llvm.ResourceTracker:
    """Load object files. The result maps `symbols` to addresses, and unloads the code when it is dropped."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for image in objects:
        builder.add_object_img(image)
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_jit(), f"relax{next(_libraries)}")


def _quota() -> float:
    """The cores' worth of time that the container allows."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            time, period = (int(word) for name in files for word in (root / name).read_text().split())
        except (OSError, ValueError):
            continue
        if time > 0:
            return time / period
    return math.inf


def _cores() -> int:
    """The physical cores that this process may use. A second thread on a core only shares its FMA units."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        return len(
            {
                Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
                for cpu in allowed
            }
        )
    except OSError:
        return len(allowed)


def thread_count() -> int:
    setting = os.environ.get("RELAX_NUM_THREADS", "").strip()
    if not setting:
        return max(int(min(_cores(), _quota() + 0.5, _MOST_THREADS)), 1)
    if not setting.isdecimal() or not 1 <= int(setting) <= _MOST_THREADS:
        raise DeviceError(f"RELAX_NUM_THREADS must be a number from 1 to {_MOST_THREADS}, not {setting!r}")
    return int(setting)


class Pool:
    """Worker threads, which start on first use and live as long as the process."""

    def __init__(self, runtime: Runtime, threads: int) -> None:
        self._runtime, self.threads = runtime, threads
        self.address = np.zeros(1, np.int64)
        """Where calls look for the pool. It holds 0 until the workers have started."""
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must: it has the pool's memory, but none of its threads."""
        self.address[0], self.started, self._lock = 0, self.threads == 1, threading.Lock()

    def start(self) -> None:
        with self._lock:
            if not self.started:
                memory = pages(640 + 136 * self.threads)
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # workers use it until the very end
                self._runtime.start_pool(
                    memory.ctypes.data, self.threads, memory[640 + 128 * self.threads :].ctypes.data
                )
                self.address[0], self.started = memory.ctypes.data, True


class Runtime:
    """The entry points of `runtime.ll`."""

    def __init__(self, image: bytes) -> None:
        library = link([image], ["relax_run_arrays", "relax_pool_start"])
        library.detach()  # workers run this code until the very end
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(word, pointer, ctypes.py_object)(library["relax_run_arrays"])
        self.start_pool = ctypes.CFUNCTYPE(word, pointer, word, pointer)(library["relax_pool_start"])
        self._pools: dict[int, Pool] = {}
        os.register_at_fork(after_in_child=self._forget_pools)

    def _forget_pools(self) -> None:
        for pool in self._pools.values():
            pool.forget()

    def pool(self, threads: int) -> Pool:
        return self._pools.get(threads) or self._pools.setdefault(threads, Pool(self, threads))


@functools.cache
def runtime(image: bytes) -> Runtime:
    return Runtime(image)


@functools.cache
def object_layout() -> tuple[int, int]:
    """Where a tuple keeps its items and an array its data pointer, checked against this interpreter."""
    items, data = tuple.__basicsize__, object.__basicsize__
    probe = (np.empty(1),)
    found = [
        ctypes.c_size_t.from_address(id(owner) + at).value for owner, at in ((probe, items), (probe[0], data))
    ]
    if found != [id(probe[0]), probe[0].ctypes.data]:
        raise DeviceError("the llvm target needs CPython")
    return items, data
