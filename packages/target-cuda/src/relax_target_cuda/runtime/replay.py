"""Running a segment as one CUDA graph.

A graph holds the arguments of its launches, but sizes and the caller's addresses differ from call to call.
So the launches are given places in a table in device memory, and a call is one copy and one graph launch:

    the segment's scalars | the addresses of inputs, outputs and report | inputs that are small host arrays
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relax.host import Place, Segment
from relax.te import Array
from relax_target_cuda.runtime.driver import Call, Driver
from relax_target_cuda.runtime.geometry import Geometry
from relax_target_cuda.runtime.program import Program
from relax_target_cuda.runtime.tensor import DeviceTensor
from relax_target_cuda.statements import VECTOR_BYTES

REMEMBERED_GRAPHS = 32
"""The most graphs of one segment, which bounds their memory. The least recently used is dropped."""
_STAGED_BYTES = 16 << 10
"""The room for inputs from the host that travel with the table. It holds 2,048 token numbers."""


class Arena:
    """The memory of the slots, which all segments of a runner share. It grows to the largest call so far."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.generation = 0
        """Counts the times that it has moved."""
        self.release()

    def release(self) -> None:
        self.generation += 1
        self.memory, self._size = self._driver.allocate(0), 0

    def reserve(self, size: int) -> None:
        if size > self._size:
            self.release()  # first, since there may be no room for both
            self.memory, self._size = self._driver.allocate(size), size


class _Launches:
    """The launches for one range of sizes. They become a graph on their second use.

    Capturing a graph costs more than launching, and many shapes come only once.
    """

    def __init__(self, driver: Driver, calls: list[Call]) -> None:
        self._driver, self._calls, self._uses = driver, calls, 0
        self._start: Callable[[], None] = functools.partial(driver.launch, calls)

    def __call__(self) -> None:
        self._uses += 1
        if self._uses == 2 and len(self._calls) > 1:
            self._start = self._driver.capture(self._calls)
        self._start()


class Replay:
    """A segment's table and graphs. To be made and used inside `Driver.exclusive`."""

    def __init__(
        self,
        segment: Segment,
        program: Program,
        driver: Driver,
        arena: Arena,
        constants: Sequence[DeviceTensor],
    ) -> None:
        self._segment, self._program, self._driver = segment, program, driver
        self._arena, self._constants = arena, constants
        self._cells = {dim: cell for cell, dim in enumerate(segment.scalars)}
        self._report_cell = len(self._cells) + len(segment.inputs) + len(segment.outputs)
        self._header_bytes = _aligned((self._report_cell + 1) * 8)
        self._bytes = np.zeros(self._header_bytes + _STAGED_BYTES, np.uint8)
        cells = self._bytes.view(np.int64)
        self._addresses = cells[len(self._cells) : self._report_cell + 1]
        self.geometry = Geometry(segment, program, cells[: len(self._cells)])
        self._table = driver.allocate(self._bytes.size)
        self._uploaded = b""
        self._graphs: OrderedDict[tuple[int, ...], _Launches] = OrderedDict()
        self._generation = arena.generation

    def _argument(self, place: Place, offsets: Sequence[int]) -> int:
        """The address of a buffer or, with its bits inverted, the cell of the table that holds it."""
        if place.kind == "slot":
            return self._arena.memory.ptr + offsets[place.index]
        if place.kind == "constant":
            return self._constants[place.index].data.ptr
        return ~(len(self._cells) + place.index + len(self._segment.inputs) * (place.kind == "output"))

    def _planned(self) -> _Launches:
        *offsets, size = self.geometry.offsets()
        self._arena.reserve(size)
        calls: list[Call] = []
        for number, step in enumerate(self._segment.steps):
            passed, counts, index_bound = self._program.parts(step, step.scalars)
            arguments = [self._argument(place, offsets) for place in step.buffers]
            arguments += [*map(self._cells.__getitem__, passed), ~self._report_cell, number]
            grids, is_wide = self.geometry.grids(counts), self.geometry.is_wide(index_bound)
            calls += self._program.calls(step, arguments, grids, is_wide, self._table.ptr)
        return _Launches(self._driver, calls)

    def _launches(self) -> _Launches:
        """Those for the current sizes, which are planned if they are not remembered."""
        key = self.geometry.key
        if key in self._graphs and self._generation == self._arena.generation:
            self._graphs.move_to_end(key)
            return self._graphs[key]
        launches = self._planned()
        if self._generation != self._arena.generation:
            self._graphs.clear()  # they hold addresses in an earlier arena
            self._generation = self._arena.generation
        self._graphs[key] = launches
        if len(self._graphs) > REMEMBERED_GRAPHS:
            self._graphs.popitem(last=False)
        return launches

    def __call__(self, tensors: Sequence[DeviceTensor | Array], report: int, keep: list[Any]) -> None:
        """Launch it all on the inputs and then the outputs, at the sizes of `geometry`."""
        launches, addresses, end = self._launches(), [], self._header_bytes
        for tensor in tensors:
            if isinstance(tensor, DeviceTensor):
                addresses.append(tensor.data.ptr)
            elif end + tensor.nbytes <= self._bytes.size:
                addresses.append(self._table.ptr + end)
                self._bytes.data[end : end + tensor.nbytes] = tensor.tobytes()
                end += _aligned(tensor.nbytes)
            else:
                keep.append(uploaded := DeviceTensor.uploaded(self._driver, tensor))
                addresses.append(uploaded.data.ptr)
        addresses.append(report)
        self._addresses[:] = addresses
        keep += self._arena.memory, self._table, launches
        used = self._bytes[:end]
        if (contents := used.tobytes()) != self._uploaded:  # a repeated call often needs no copy
            self._driver.write(self._table.ptr, used)
            self._uploaded = contents
        launches()


def _aligned(size: int) -> int:
    return -(-size // VECTOR_BYTES) * VECTOR_BYTES
