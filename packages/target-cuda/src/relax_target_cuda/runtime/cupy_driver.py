"""A real GPU, through cupy."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from relax.errors import DeviceError, InputError, OutOfMemoryError
from relax.runtime import lendable
from relax.te import Array
from relax_target_cuda.library import load_cupy
from relax_target_cuda.runtime.driver import Call, Driver, Memory, Module, require_same_gpu
from relax_target_cuda.statements import VECTOR_BYTES

# Numbers from CUDA's headers.
_INSUFFICIENT_DRIVER, _NO_DEVICE, _UNSUPPORTED_PTX = 35, 100, 222
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_RELAXED_CAPTURE = 2
_ALWAYS_SHARED = 48 << 10
"""A function must ask for more shared memory than this."""
_MAX_PITCH = 2**31 - 1
"""The most bytes from one row to the next in a two-dimensional copy."""
_DEFAULT_STREAMS = (0, 1)
"""The two handles of the legacy default stream."""


def connect(index: int) -> Driver:
    """A new driver for the GPU with this number, or an error that says what is missing."""
    cupy = load_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            raise DeviceError(_about_old_driver(cupy.cuda.runtime.driverGetVersion() // 1000)) from None
        if error.status != _NO_DEVICE:
            raise DeviceError(
                f"the NVIDIA driver cannot be started ({error}); check it with nvidia-smi"
            ) from None
        count = 0
    if count == 0:
        raise DeviceError("the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if not 0 <= index < count:
        raise DeviceError(f"there is no relax.cuda({index}); the GPUs are numbered from 0 to {count - 1}")
    return CupyDriver(cupy, index)


def _about_old_driver(toolkit: int) -> str:
    if toolkit == 12:
        return "the NVIDIA driver is for CUDA 12; install the 'cuda12' extra in the place of 'cuda'"
    return "there is no NVIDIA driver for CUDA 12 or 13 on this machine; install version 580 or later"


@dataclass(frozen=True)
class _ForeignStream:
    """Another library's stream, in the form that cupy takes without ever destroying it."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _driver_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@contextmanager
def _allowing_allocation() -> Iterator[None]:
    """Exempt this thread from the ban on `cudaMalloc` that holds while PyTorch captures a graph.

    cupy does not offer the call for that, so it is taken from the driver's library.
    """
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _driver_library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver_library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class CupyDriver:
    """The `Driver` of a real GPU. It uses cupy's bindings and memory pool."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self._cuda, self._runtime, self.index = cupy, cupy.cuda, cupy.cuda.runtime, index
        properties = self._runtime.getDeviceProperties(index)
        self.arch: int = properties["major"] * 10 + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.toolkit: int = self._runtime.driverGetVersion() // 1000
        self.is_captured = False
        self._lock = threading.RLock()
        self._stream: Any = None
        self._underway: deque[tuple[Any, list[Any] | None]] = deque()
        """For each section whose work may not be done, an event at its end and what it keeps alive."""
        self._captured: list[Any] = []
        """What callers' graphs refer to. Nothing tells when those are destroyed, so it stays."""

    def _foreign(self, handle: int) -> Any:
        if handle in _DEFAULT_STREAMS:
            return self._cuda.Stream.null
        return self._cuda.Stream.from_external(_ForeignStream(handle))

    def _current_streams(self) -> list[Any]:
        """The current streams of cupy and of PyTorch. One that the caller has switched to comes first."""
        streams, torch = [self._cuda.get_current_stream()], sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            handle = torch.cuda.current_stream(self.index).cuda_stream
            if handle != streams[0].ptr:
                streams.insert(streams[0].ptr not in _DEFAULT_STREAMS, self._foreign(handle))
        return streams

    def _mark(self, stream: Any) -> Any:
        """An event that is done once all the work now on `stream` is."""
        return stream.record(self._cuda.Event(disable_timing=True))

    @contextmanager
    def _in_order(self, others: Sequence[Any], keep: list[Any] | None) -> Iterator[None]:
        """Order the work inside after all our earlier work, which may be on another stream.

        The `others` are current streams too. Work on them may have written our inputs, and may overwrite them
        next. So we wait for them before, and they wait for us after.
        """
        while self._underway and self._underway[0][0].done:
            self._underway.popleft()
        stream = self._stream
        if self._underway:
            stream.wait_event(self._underway[-1][0])
        for other in others:
            stream.wait_event(self._mark(other))
        try:
            yield
        finally:
            self._underway.append((end := self._mark(stream), keep))
            for other in others:
                other.wait_event(end)

    @contextmanager
    def exclusive(self, keep: list[Any] | None = None) -> Iterator[None]:
        with self._lock:
            previous = self._runtime.getDevice()
            try:
                self._runtime.setDevice(self.index)  # even if it is the same: a new thread has no context yet
                self._stream, *others = self._current_streams()
                self.is_captured = self._stream.ptr not in _DEFAULT_STREAMS and self._stream.is_capturing()
                with ExitStack() as stack:
                    if others:
                        stack.enter_context(self._stream)  # cupy allocates and borrows on its current one
                    if self.is_captured:  # in which no event may be queried, and no other stream touched
                        self._captured.append(keep)
                        stack.enter_context(_allowing_allocation())
                    else:
                        stack.enter_context(self._in_order(others, keep))
                    yield
            except self._cuda.memory.OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"cuda({self.index}) is out of memory ({error}); free some, or use smaller inputs"
                ) from None
            except (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
                advice = "; update the NVIDIA driver" if error.status == _UNSUPPORTED_PTX else ""
                raise DeviceError(f"cuda({self.index}) failed with {error}{advice}") from None
            finally:
                if previous != self.index:
                    self._runtime.setDevice(previous)

    def load(self, modules: Sequence[Module]) -> list[dict[str, Any]]:
        loaded = []
        for module in modules:
            handle = self._cuda.function.Module()
            handle.load(module.image)
            loaded.append({name: handle.get_function(name) for name in module.functions})
            for name, shared in module.functions.items():
                if shared > _ALWAYS_SHARED:
                    self._cuda.driver.funcSetAttribute(
                        loaded[-1][name].ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared
                    )
        return loaded

    def allocate(self, size: int) -> Memory:
        memory: Memory = self._cuda.alloc(size)
        return memory

    def _refuse_capture(self) -> None:
        if self.is_captured:
            raise DeviceError(
                "a call that is captured into a CUDA graph cannot copy between the host and the GPU; call "
                "the model once before the capture, and pass it only tensors that are on the GPU"
            )

    def write(self, address: int, array: Array) -> None:
        self._refuse_capture()
        kind = self._runtime.memcpyHostToDevice
        self._runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, self._stream.ptr)
        # Pageable memory has been read by now, but the caller is free to change a pinned array too.
        if self._cuda.pinned_memory.is_memory_pinned(array.ctypes.data):
            self._stream.synchronize()

    def read(self, array: Array, address: int) -> None:
        self._refuse_capture()
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(array.ctypes.data, address, array.nbytes, kind, self._stream.ptr)
        self._stream.synchronize()

    def wait(self) -> None:
        self._stream.synchronize()

    def clear(self, address: int, size: int) -> None:
        self._runtime.memsetAsync(address, 0, size, self._stream.ptr)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, size: int, rows: int
    ) -> None:
        kind, stream = self._runtime.memcpyDeviceToDevice, self._stream.ptr
        if rows > 1 and max(target_pitch, source_pitch) <= _MAX_PITCH:
            self._runtime.memcpy2DAsync(target, target_pitch, source, source_pitch, size, rows, kind, stream)
            return
        for row in range(rows):
            self._runtime.memcpyAsync(
                target + row * target_pitch, source + row * source_pitch, size, kind, stream
            )

    def _launch(self, calls: Sequence[Call], stream: int) -> None:
        launch = self._cuda.driver.launchKernel
        for call in calls:
            grid, block = (call.blocks, 1, 1), (call.threads, 1, 1)
            launch(call.function.ptr, *grid, *block, call.shared, stream, call.parameters, 0)

    def launch(self, calls: Sequence[Call]) -> None:
        self._launch(calls, self._stream.ptr)

    def capture(self, calls: Sequence[Call]) -> Callable[[], None]:
        recorder = self._cuda.Stream(non_blocking=True)  # the default stream cannot be captured
        recorder.begin_capture()
        try:
            self._launch(calls, recorder.ptr)
        finally:
            graph = recorder.end_capture()
        return lambda: graph.launch(self._stream)

    def borrow(self, value: Any) -> tuple[Memory, tuple[int, ...], np.dtype[Any], bool]:
        has_dlpack = hasattr(value, "__dlpack__")
        try:
            array = self._cupy.from_dlpack(lendable(value)) if has_dlpack else self._cupy.asarray(value)
        except (BufferError, TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"a {type(value).__name__} on the GPU cannot be read: {error}") from None
        if array.size:
            require_same_gpu(array.device.id, self.index)
        # cupy has waited for the stream that the interface names, but later work on that stream will not wait
        # for our kernels. So we take a copy, and make the stream wait only for that.
        producer = None if has_dlpack else value.__cuda_array_interface__.get("stream")
        is_foreign = producer is not None and self._foreign(producer).ptr != self._stream.ptr
        if must_copy := is_foreign or not array.flags.c_contiguous or bool(array.data.ptr % VECTOR_BYTES):
            array = array.copy(order="C")
        if is_foreign and producer is not None:
            self._foreign(producer).wait_event(self._mark(self._stream))
        was_negated = hasattr(value, "is_neg") and value.is_neg()  # by `lendable`, which is a copy too
        return array.data, array.shape, array.dtype, must_copy or was_negated

    def lend(
        self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any], options: dict[str, Any]
    ) -> Any:
        return self._cupy.ndarray(shape, dtype, memory).__dlpack__(**options)
