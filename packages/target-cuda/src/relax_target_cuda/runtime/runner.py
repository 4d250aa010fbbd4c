"""Running segments on a GPU. A run returns once its kernels are queued."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from relax import dtypes
from relax.errors import OutOfMemoryError
from relax.host import Place, Segment
from relax.runtime import Compiled, Executable, Observer, Runner, Sizer, Sizes, Tensor
from relax.te import Array
from relax_target_cuda.runtime.checks import Outcome, Reports
from relax_target_cuda.runtime.direct import DirectCall
from relax_target_cuda.runtime.driver import Driver, Memory, require_same_gpu
from relax_target_cuda.runtime.program import Program, is_wide
from relax_target_cuda.runtime.replay import Arena, Replay
from relax_target_cuda.runtime.tensor import DLPACK_CUDA, DLPACK_MANAGED, DeviceTensor


class CUDARunner(Runner):
    """All runs share one arena, so the driver has them follow each other, even on different streams."""

    checks_written_inputs = True

    def __init__(self, exe: Executable, driver: Driver, uses_hopper: bool) -> None:
        self.driver = driver
        with driver.exclusive():
            self._program = Program(exe.code, driver, uses_hopper)
            self._arena, self._reports = Arena(driver), Reports(driver)
        self.constants = [self.to_device(array) for array in exe.constants]
        self._replays: dict[Segment, Replay] = {}
        self._checked = {s for s in exe.segments() if any(map(self._program.has_checks, s.steps))}
        self._output_types = {
            s: [dtypes.to_numpy(ty.dtype or "") for ty in s.outputs] for s in exe.segments()
        }
        self._direct_calls = {name: DirectCall.of(routine, self) for name, routine in exe.routines.items()}

    # Tensors

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, DeviceTensor)

    def to_device(self, array: Array) -> DeviceTensor:
        with self.driver.exclusive():
            return DeviceTensor.uploaded(self.driver, array)

    def to_host(self, tensor: Any) -> Array:
        return tensor.numpy() if isinstance(tensor, DeviceTensor) else np.asarray(tensor)

    def view(self, tensor: Any, shape: tuple[int, ...], offset: int) -> DeviceTensor:
        memory = tensor.data + offset * tensor.dtype.itemsize
        return DeviceTensor(self.driver, memory, shape, tensor.dtype, tensor.outcome)

    def enlarged(self, tensor: Any, shape: tuple[int, ...], axis: int, used: int) -> DeviceTensor:
        with self.driver.exclusive([tensor]):
            larger = DeviceTensor.empty(self.driver, shape, tensor.dtype)
            if larger.size:
                self.driver.clear(larger.data.ptr, larger.nbytes)
            if larger.size and used:
                entry = math.prod(shape[axis + 1 :]) * tensor.dtype.itemsize
                target, source = ((t.data.ptr, t.shape[axis] * entry) for t in (larger, tensor))
                self.driver.copy_rows(*target, *source, used * entry, math.prod(shape[:axis]))
        return larger

    def adopt(self, value: Any) -> DeviceTensor | None:
        """A caller's tensor that is already on the GPU as one of ours, or None for any other value."""
        if isinstance(value, np.ndarray):
            return None
        if hasattr(value, "__dlpack_device__"):
            kind, index = value.__dlpack_device__()
            if kind not in (DLPACK_CUDA, DLPACK_MANAGED):
                return None
            require_same_gpu(index, self.driver.index)
        elif not hasattr(value, "__cuda_array_interface__"):
            return None
        if isinstance(value, DeviceTensor):
            value.raise_any_failure()
            if value.driver is self.driver:
                return value
            with value.driver.exclusive():  # makes the caller's stream wait for the kernels that write it
                return DeviceTensor(self.driver, value.data, value.shape, value.dtype, is_borrowed=True)
        with self.driver.exclusive([value]):
            memory, shape, dtype, is_copy = self.driver.borrow(value)
            return DeviceTensor(self.driver, memory, shape, dtype, is_borrowed=not is_copy)

    def is_own_memory(self, given: Any, tensor: Any) -> bool:
        return tensor.is_borrowed or tensor is (given.data if isinstance(given, Tensor) else given)

    def release_memory(self) -> None:
        with self.driver.exclusive():
            self._replays.clear()
            self._arena.release()

    # Runs

    def compiled(self, name: str) -> Compiled | None:
        return self._direct_calls[name]

    def run(
        self, segment: Segment, inputs: list[Any], sizes: Sizes, observer: Observer | None = None
    ) -> list[Any]:
        if observer is not None:
            return self._run_observed(segment, inputs, sizes, observer)
        symbols = tuple([sizes.symbols[var] for var in segment.symbols])
        if (outputs := self.launch(segment, inputs, symbols, sizes.outputs, may_defer=False)) is None:
            raise OutOfMemoryError(f"the tensors of this call do not fit in cuda({self.driver.index})")
        return outputs

    def launch(
        self,
        segment: Segment,
        inputs: list[Any],
        symbols: tuple[int, ...],
        shapes: Sequence[tuple[int, ...]],
        may_defer: bool,
    ) -> list[DeviceTensor] | None:
        """The outputs, or None if the sizes are not allowed. `inputs` may be on the host.

        With `may_defer`, a failed check is raised only when an output is read or passed on.
        """
        driver = self.driver
        with driver.exclusive(keep := list(inputs)):
            if (replay := self._replays.get(segment)) is None:
                replay = Replay(segment, self._program, driver, self._arena, self.constants)
                self._replays[segment] = replay
            if not replay.geometry.resize(symbols):
                return None
            outputs = self._outputs(segment, shapes)
            if driver.is_captured or not self._program.takes_table:
                self._launch_without_table(segment, inputs, outputs, symbols, keep)
                return outputs
            outcome = self._outcome(segment)
            keep.append(outcome)
            replay(inputs + outputs, outcome.report.ptr if outcome else 0, keep)
            if outcome and may_defer and outputs:
                for output in outputs:
                    output.outcome = outcome
            elif outcome and (failure := outcome.read()):
                raise failure
        return outputs

    def _outputs(self, segment: Segment, shapes: Sequence[tuple[int, ...]]) -> list[DeviceTensor]:
        return [DeviceTensor.empty(self.driver, *pair) for pair in zip(shapes, self._output_types[segment])]

    def _outcome(self, segment: Segment) -> Outcome | None:
        """A report for a run that has checks.

        A caller's graph gets none, since nobody would read it. A kernel then stops the GPU at a failure.
        """
        if segment not in self._checked or self.driver.is_captured:
            return None
        return Outcome(self.driver, self._program, segment, self._reports.take())

    def _launch_without_table(
        self,
        segment: Segment,
        inputs: list[Any],
        outputs: list[Any],
        symbols: tuple[int, ...],
        keep: list[Any],
    ) -> None:
        """Launch each step with its real arguments, and with an arena of its own.

        A caller's graph may be replayed at any number, so it cannot depend on our table or our arena.
        """
        sizes = Sizer(segment, self.threads)(symbols)
        inputs = [x if self.is_tensor(x) else DeviceTensor.uploaded(self.driver, x) for x in inputs]
        memory = _Buffers(self, sizes, inputs, outputs)
        keep += memory, self._program
        self._launch_steps(segment, sizes, memory, range(len(segment.steps)))

    def _launch_steps(self, segment: Segment, sizes: Sizes, memory: _Buffers, numbers: Iterable[int]) -> None:
        scalars, outcome = dict(zip(segment.scalars, sizes.scalars)), self._outcome(segment)
        for number in numbers:
            step = segment.steps[number]
            passed, counts, index_bound = self._program.parts(step, [scalars[dim] for dim in step.scalars])
            arguments = [memory.of(place).ptr for place in step.buffers]
            arguments += [*passed, outcome.report.ptr if outcome else 0, number]
            self.driver.launch(self._program.calls(step, arguments, counts, is_wide(index_bound), table=0))
        if outcome and (failure := outcome.read()):
            raise failure

    def _run_observed(
        self, segment: Segment, inputs: list[Any], sizes: Sizes, observer: Observer
    ) -> list[Any]:
        """Step by step, each to its end, and in an arena of its own, since an observer may run us again."""
        with self.driver.exclusive():
            outputs = self._outputs(segment, sizes.outputs)
            memory = _Buffers(self, sizes, inputs, outputs)

        def tensor(place: Place) -> DeviceTensor:
            shape, dtype = sizes.shape(place.shape), dtypes.to_numpy(place.dtype)
            return DeviceTensor(self.driver, memory.of(place), shape, dtype)

        for number, step in enumerate(segment.steps):

            def run_step() -> None:
                with self.driver.exclusive():
                    self._launch_steps(segment, sizes, memory, [number])
                    self.driver.wait()

            observer(step, run_step, lambda: list(map(tensor, step.buffers[: step.inputs + step.outputs])))
        return outputs


class _Buffers:
    """All buffers of one run, with a new arena. To be made inside `Driver.exclusive`."""

    def __init__(self, runner: CUDARunner, sizes: Sizes, inputs: list[Any], outputs: list[Any]) -> None:
        self._tensors = {"input": inputs, "output": outputs, "constant": runner.constants}
        self._arena, self._offsets = runner.driver.allocate(sizes.arena), sizes.offsets

    def of(self, place: Place) -> Memory:
        if place.kind == "slot":
            return self._arena + self._offsets[place.index]
        memory: Memory = self._tensors[place.kind][place.index].data
        return memory
