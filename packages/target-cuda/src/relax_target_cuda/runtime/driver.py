"""All that the runner asks of a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from relax.errors import DeviceError
from relax.te import Array


class Memory(Protocol):
    """Device memory, which lives as long as this object. It starts on a multiple of 16 bytes."""

    @property
    def ptr(self) -> int: ...

    def __add__(self, offset: int) -> Memory:
        """The part from `offset` on, which keeps the whole alive."""


@dataclass(frozen=True)
class Module:
    """A kernel's `source`, the cubin or PTX made from it, and the shared bytes of each of its functions."""

    source: str
    image: bytes
    functions: dict[str, int]


class Call:
    """A launch. Its `arguments` have 8 bytes each."""

    __slots__ = ("_addresses", "arguments", "blocks", "function", "parameters", "shared", "threads")

    def __init__(
        self, function: Any, blocks: int, threads: int, shared: int, arguments: Sequence[int]
    ) -> None:
        self.function, self.blocks, self.threads, self.shared = function, blocks, threads, shared
        self.arguments = np.array(arguments, np.int64)
        self._addresses = self.arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
        self.parameters: int = self._addresses.ctypes.data
        """The address of the addresses of the arguments, as `cuLaunchKernel` takes it."""


def require_same_gpu(tensor: int, program: int) -> None:
    if tensor != program:
        raise DeviceError(
            f"a tensor is on cuda({tensor}), but the program runs on cuda({program}); "
            f"move it there, or run on relax.cuda({tensor})"
        )


class Driver(Protocol):
    """One device. All other methods are called only inside `exclusive`."""

    index: int
    arch: int
    multiprocessors: int
    toolkit: int
    """The major version of CUDA that the driver supports."""
    is_captured: bool
    """Whether the caller is recording the current work into a graph of its own, so that nothing runs now."""

    def exclusive(self, keep: list[Any] | None = None) -> AbstractContextManager[None]:
        """A section in which only this thread queues work, on the caller's stream, after all earlier work.

        The GPU does that work later. So whatever is in `keep` at the end stays alive until it is done.
        """

    def load(self, modules: Sequence[Module]) -> list[dict[str, Any]]:
        """The functions of each module, by name."""

    def allocate(self, size: int) -> Memory: ...

    def write(self, address: int, array: Array) -> None:
        """Copy `array` to the device. The caller may change it as soon as this returns."""

    def read(self, array: Array, address: int) -> None:
        """Fill `array`, once all earlier work is done."""

    def wait(self) -> None:
        """Return once all earlier work is done."""

    def clear(self, address: int, size: int) -> None: ...

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, size: int, rows: int
    ) -> None:
        """Copy `rows` runs of `size` bytes, each a pitch after the one before."""

    def launch(self, calls: Sequence[Call]) -> None:
        """Queue these launches one by one."""

    def capture(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that makes these launches, with the arguments they have now, as one graph."""

    def borrow(self, value: Any) -> tuple[Memory, tuple[int, ...], np.dtype[Any], bool]:
        """The memory, shape and type of another library's tensor, and whether it had to be copied."""

    def lend(
        self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any], options: dict[str, Any]
    ) -> Any:
        """A DLPack capsule, for the `options` of `__dlpack__`."""
