"""The emulator behind the interface of `relax_target_cuda.runtime.driver`."""

import contextlib
import ctypes
import functools
import mmap
import sys
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from relax.errors import OutOfMemoryError
from relax_target_cuda.runtime.driver import Call
from tests.cuda.emulator import building

GUARD = 16 * mmap.PAGESIZE
POISON = 0xFF
POISONED = 64 << 20
"""Larger buffers stay untouched, and so take no real memory."""
LOCK = threading.RLock()
"""The machine is one set of globals."""


@functools.cache
def mprotect():
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("mprotect", ctypes.CDLL(None))
    )


class Fault(AssertionError):
    """A kernel or its launch broke a rule of the hardware."""


@dataclass(frozen=True)
class Memory:
    mapping: np.ndarray
    ptr: int

    def __add__(self, offset):
        return Memory(self.mapping, self.ptr + offset)

    def array(self, shape, dtype):
        start = self.ptr - self.mapping.ctypes.data
        return np.ndarray(shape, dtype, self.mapping, start)


class EmulatedGPU:
    """Runs each launch twice, unless `orders` says otherwise: with its threads in order, and in reverse.

    Both must leave the same bytes. `edit` is applied to each module's source, to plant faults.
    """

    def __init__(self, index=0, arch=90, orders=(False, True), fast=False, capacity=1 << 33, edit=None):
        if sys.platform != "linux":
            pytest.skip("the emulator needs Linux")
        self.index, self.arch, self.multiprocessors = index, arch, 132
        self.toolkit, self.is_captured = 13, False
        self.orders, self.fast, self.capacity, self.edit = orders, fast, capacity, edit
        self.counts = Counter()
        self.launched, self.modules = [], []
        self._buffers = {}
        self._sections = 0

    @contextlib.contextmanager
    def exclusive(self, keep=None):
        with LOCK:
            self._sections += 1
            try:
                yield
            finally:
                self._sections -= 1

    def _count(self, action):
        assert self._sections, f"{action} outside `exclusive`"
        self.counts[action] += 1

    def load(self, modules):
        self._count("load")
        self.modules += modules
        if self.edit:
            modules = [replace(module, source=self.edit(module.source)) for module in modules]
        loaded = building.load(modules, self.fast)
        return [{name: (name, *entry) for name, entry in functions.items()} for functions in loaded]

    def allocate(self, size):
        """Memory that ends, but for alignment, at a guard, with another before its first page."""
        self._count("allocate")
        if size > self.capacity:
            raise OutOfMemoryError(f"the emulator has no {size:,} bytes")
        padded = -(-size // 16) * 16
        pages = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = np.frombuffer(mmap.mmap(-1, pages + 2 * GUARD, flags=mmap.MAP_PRIVATE), np.uint8)
        if size <= POISONED:
            mapping[GUARD:-GUARD] = POISON
        for guard in (mapping[:GUARD], mapping[-GUARD:]):
            assert mprotect()(guard.ctypes.data, GUARD, 0) == 0
        memory = Memory(mapping, mapping.ctypes.data + GUARD + pages - padded)
        if 0 < size <= POISONED:
            self._buffers[id(mapping)] = mapping.ctypes.data + GUARD, memory.ptr, size, pages
            weakref.finalize(mapping, self._buffers.pop, id(mapping))
        return memory

    def write(self, address, array):
        self._count("write")
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def read(self, array, address):
        self._count("read")
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def wait(self):
        self._count("wait")

    def clear(self, address, size):
        self._count("clear")
        ctypes.memset(address, 0, size)

    def copy_rows(self, target, target_pitch, source, source_pitch, size, rows):
        self._count("copy")
        for row in range(rows):
            ctypes.memmove(target + row * target_pitch, source + row * source_pitch, size)

    def launch(self, calls):
        for call in calls:
            self._count("launch")
            self._run(call)

    def capture(self, calls):
        self._count("capture")
        frozen = [Call(c.function, c.blocks, c.threads, c.shared, c.arguments.tolist()) for c in calls]

        def replay():
            self._count("replay")
            for call in frozen:
                self._run(call)

        return replay

    def _run(self, call):
        name, function, parameters = call.function
        most_shared = (227 if self.arch == 90 else 99 if self.arch >= 80 else 64) << 10
        if not (0 < call.blocks < 2**31 and 0 < call.threads <= 1024 and call.shared <= most_shared):
            raise Fault(f"{name}: {call.blocks} blocks of {call.threads} threads with {call.shared} bytes")
        if parameters != len(call.arguments):
            raise Fault(f"{name} takes {parameters} arguments, but is given {len(call.arguments)}")
        self.launched.append(name)
        # The report is left out: which of several failures comes first may depend on the order.
        *given, _, _, _, table = call.arguments.tolist()
        addresses = [ctypes.c_int64.from_address(table + 8 * ~a).value if a < 0 < table else a for a in given]
        used = [b for b in list(self._buffers.values()) if any(b[1] <= a < b[1] + b[2] for a in addresses)]
        before = [ctypes.string_at(start, size) for _, start, size, _ in used] if self.orders[1:] else []
        results = set()
        for reverse in self.orders:
            for (_, start, size, _), contents in zip(used, before):
                ctypes.memmove(start, contents, size)
            launch = building.machine().launch
            if fault := launch(function, call.parameters, call.blocks, call.threads, call.shared, reverse):
                raise Fault(f"{name}: {fault.decode()}")
            results.add(tuple(ctypes.string_at(start, size) for _, start, size, _ in used if before))
        for first, start, size, pages in used:
            slack = ctypes.string_at(first, start - first) + ctypes.string_at(
                start + size, first + pages - start - size
            )
            if slack.strip(bytes([POISON])):
                raise Fault(f"{name}: a write just outside a buffer")
        if len(results) > 1:
            raise Fault(f"{name}: a race, for the result depends on the order of the threads")

    def borrow(self, value):
        self._count("borrow")
        return value.memory, value.shape, value.dtype, False

    def lend(self, memory, shape, dtype, options):
        self._count("lend")
        return memory.array(shape, dtype).__dlpack__()
