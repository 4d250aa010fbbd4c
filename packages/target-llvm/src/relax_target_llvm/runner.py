"""Running segments: each is a table that one native call walks through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from relax import dtypes
from relax.errors import BoundsError, DeviceError, ExecutionError
from relax.runtime import Device, Executable, Runner
from relax.runtime.memory import empty, pages
from relax.runtime.numpy_target import locate
from relax.runtime.program import Segment
from relax.runtime.sizes import Sizes, scalar_dims
from relax.runtime.target import Observer
from relax.te.evaluate import Array, bounds_message
from relax_target_llvm import native
from relax_target_llvm.cores import thread_count
from relax_target_llvm.machine import describe, host_features, runs_here

REPORT = 64
"""The bytes at the start of an arena where a failed check is described."""
_ROOMY = 64 << 20
"""An arena above this size is given up once calls need less than a quarter of it."""


def step_table(
    segment: Segment, kernels: Sequence[int], constants: Sequence[int], weights: int = 0
) -> tuple[list[int], list[int]]:
    """The steps as `relax_run` reads them, and where each starts. Its `sizes` are 0, slots, then scalars.

    `constants` are addresses, or offsets from the base with the number `weights`.
    """
    scalars = {dim: 1 + len(segment.slots) + index for index, dim in enumerate(scalar_dims(segment))}
    table: list[int] = []
    starts = []
    for step in segment.steps:
        starts.append(len(table))
        table += [kernels[step.kernel], len(step.buffers) + len(step.scalars)]
        for place in step.buffers:
            if place.kind == "slot":
                table += [1, 1 + place.index, REPORT]
            elif place.kind == "constant":
                table += [weights, 0, constants[place.index]]
            else:
                table += [2 + place.index + (len(segment.inputs) if place.kind == "output" else 0), 0, 0]
        for dim in step.scalars:
            table += [0, scalars[dim], 0]
    return table, [*starts, len(table)]


def _check_host(meta: dict[str, Any]) -> None:
    if meta["interface"] != native.INTERFACE:
        raise DeviceError("this code needs a newer release of relax-target-llvm")
    if not runs_here(meta["triple"]):
        raise DeviceError(
            f"this code is for {meta['triple']}, but this machine is {describe({}).triple}; compile for it"
        )
    if missing := sorted(set(meta["features"]) - host_features()):
        raise DeviceError(
            f"this code needs {', '.join(missing)}, which this CPU lacks; compile for an older -mcpu"
        )


class NativeRunner(Runner):
    def __init__(self, exe: Executable, device: Device) -> None:
        super().__init__(exe, device)
        _check_host(exe.code.meta)
        self._kernels = exe.code.meta["kernels"]
        self._runtime = native.runtime(exe.code.blobs["runtime.o"])
        self.threads = thread_count()
        self._pool = self._runtime.pool(self.threads)
        symbols = [kernel["symbol"] for kernel in self._kernels]
        objects = [image for name, image in exe.code.blobs.items() if name != "runtime.o"]
        self._library = native.Library(objects, set(symbols)) if symbols else dict[str, int]()
        addresses = [self._library[symbol] for symbol in symbols]
        constants = [array.ctypes.data for array in self.constants]
        self._tables = {}
        for segment in exe.segments():
            table, starts = step_table(segment, addresses, constants)
            array = np.array(table, np.int64)
            self._tables[segment] = array, [array.ctypes.data + 8 * start for start in starts]
        self._arenas: list[Array] = []
        """Idle arenas. A call takes one, so there are as many as there were calls at once."""

    def _arena(self, size: int) -> Array:
        try:
            arena = self._arenas.pop()
            if size <= len(arena) <= max(4 * size, _ROOMY):
                return arena
            del arena
        except IndexError:
            pass
        return pages(size + size // 8)  # with room to grow, as a cache of keys does with every token

    def _job(self, segment: Segment, sizes: Sizes, first: int, stop: int) -> Array:
        """The first argument of `relax_run_arrays`, followed by the sizes that it points to."""
        starts, arrays = self._tables[segment][1], 1 + len(segment.inputs) + len(segment.outputs)
        head = [
            starts[first],
            starts[stop],
            0,
            self._pool.address.ctypes.data,
            arrays,
            *native.object_layout(),
        ]
        job = np.array([*head, 0, *sizes.offsets, *sizes.scalars], np.int64)
        job[2] = job.ctypes.data + 8 * len(head)
        return job

    def _raise(self, segment: Segment, arena: Array) -> NoReturn:
        where, check, index, extent = arena[:32].view(np.int64).tolist()
        step = segment.steps[self._tables[segment][1].index(where)]
        is_index, message = self._kernels[step.kernel]["checks"][check - 1]
        if is_index:
            raise BoundsError(f"{step.label}: {bounds_message(message, index, extent)}")
        raise ExecutionError(f"{step.label}: {message}")

    def shortcut(self, segment: Segment, sizes: Sizes) -> Callable[[Sequence[Any]], list[Any]]:
        job = self._job(segment, sizes, 0, len(segment.steps))
        address, size = job.ctypes.data, sizes.arena + REPORT
        specs = [
            (shape, dtypes.to_numpy(ty.dtype or "")) for shape, ty in zip(sizes.outputs, segment.outputs)
        ]
        pool, native_run, take, arenas = self._pool, self._runtime.run, self._arena, self._arenas

        def run(inputs: Sequence[Any], job: Array = job) -> list[Any]:
            if not pool.started:
                pool.start()
            try:
                outputs = [np.empty(shape, dtype) for shape, dtype in specs]
            except (MemoryError, ValueError):
                outputs = [empty(shape, dtype.name) for shape, dtype in specs]
            arena = take(size)
            if native_run(address, (arena, *inputs, *outputs)):
                self._raise(segment, arena)
            arenas.append(arena)
            return outputs

        return run

    def run(
        self, segment: Segment, inputs: list[Any], sizes: Sizes, observer: Observer | None = None
    ) -> list[Any]:
        if observer is None:
            if "run" not in sizes.prepared:
                sizes.prepared["run"] = self.shortcut(segment, sizes)
            return sizes.prepared["run"](inputs)  # type: ignore[no-any-return]
        self._pool.start()
        outputs = [empty(shape, ty.dtype or "") for shape, ty in zip(sizes.outputs, segment.outputs)]
        arena = self._arena(sizes.arena + REPORT)
        arrays = (arena, *inputs, *outputs)
        jobs = [self._job(segment, sizes, index, index + 1) for index in range(len(segment.steps))]
        for step, address in zip(segment.steps, [job.ctypes.data for job in jobs]):

            def run_step() -> None:
                if self._runtime.run(address, arrays):
                    self._raise(segment, arena)

            def tensors() -> list[Array]:
                places = step.buffers[: step.inputs + step.outputs]
                return [
                    locate(place, inputs, outputs, self.constants, arena[REPORT:], sizes) for place in places
                ]

            observer(step, run_step, tensors)
        self._arenas.append(arena)
        return outputs
