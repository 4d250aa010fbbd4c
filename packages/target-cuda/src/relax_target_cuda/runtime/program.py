"""An executable's kernels, loaded on a device, and the launches that make up each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from relax.errors import BoundsError, DeviceError, ExecutionError
from relax.host import Step
from relax.runtime import Code
from relax.te import bounds_message
from relax_target_cuda import nvrtc
from relax_target_cuda.runtime.driver import Call, Driver, Module

NARROW_LIMIT = 2**31 - 1
"""Indices below this fit the 32-bit build of a kernel."""
MAX_BLOCKS = 2**31 - 1
"""The hardware's limit on the blocks of one launch. More take several launches."""

Scalar = TypeVar("Scalar")


def is_wide(index_bound: int) -> bool:
    """Whether a kernel needs its build with 64-bit indices."""
    return index_bound >= NARROW_LIMIT


class Program:
    """To be used inside `Driver.exclusive`."""

    def __init__(self, code: Code, driver: Driver, uses_hopper: bool) -> None:
        self._driver, self._blobs, self._kernels = driver, code.blobs, code.meta["kernels"]
        arch = code.meta["arch"]
        if driver.arch < arch:
            raise DeviceError(
                f"this code is for sm_{arch}, but cuda({driver.index}) is the older sm_{driver.arch}; "
                f"compile for 'cuda -arch=sm_{driver.arch}'"
            )
        self.takes_table = "toolkit" in code.meta
        """False for a file of version 1, whose kernels are given all their arguments directly."""
        self._uses_hopper = uses_hopper
        self._header = self._blobs["prelude.cuh"].decode()
        numbers = range(len(self._kernels))
        # Machine code runs only within its own generation, and not on the driver of an earlier CUDA.
        if driver.arch // 10 == arch // 10 and code.meta.get("toolkit", 13) <= driver.toolkit:
            self._narrow = self._load(self._header, {n: self._blobs[f"kernel{n}.cubin"] for n in numbers})
        else:
            self._narrow = self._compile(self._header, numbers)
        self._wide: dict[int, dict[str, Any]] = {}

    def _can_run(self, phase: dict[str, Any]) -> bool:
        return self._uses_hopper or not phase.get("needs_hopper")

    def _text(self, number: int) -> str:
        return self._blobs[f"kernel{number}.cu"].decode()

    def _load(self, header: str, images: dict[int, bytes]) -> list[dict[str, Any]]:
        modules = []
        for number, image in images.items():
            # Hopper's launches ask for more shared memory than other GPUs have.
            phases = filter(self._can_run, self._kernels[number]["phases"])
            functions = {phase["function"]: phase["shared"] for phase in phases}
            modules.append(Module(header + self._text(number), image, functions))
        return self._driver.load(modules)

    def _compile(self, header: str, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """Build kernels for this very GPU.

        A driver takes the machine code of any NVRTC of its major version, but no PTX that is newer than
        itself. So PTX is used only for a GPU that NVRTC does not know.
        """
        arch = max(known for known in nvrtc.architectures() if known <= self._driver.arch)
        built = nvrtc.compile_kernels(header, list(map(self._text, numbers)), arch)
        is_known = arch // 10 == self._driver.arch // 10
        return self._load(
            header, {n: code.cubin if is_known else code.ptx for n, code in zip(numbers, built)}
        )

    def _functions(self, number: int, is_wide: bool) -> dict[str, Any]:
        """Few programs ever need the build with 64-bit indices, so it is compiled on first use."""
        if is_wide and number not in self._wide:
            (self._wide[number],) = self._compile(nvrtc.WIDE + self._header, [number])
        return self._wide[number] if is_wide else self._narrow[number]

    def parts(
        self, step: Step, scalars: Sequence[Scalar]
    ) -> tuple[Sequence[Scalar], Sequence[Scalar], Scalar]:
        """A step's scalars as the sizes for its kernel, the blocks of each phase, and its index bound."""
        passed = len(scalars) - len(self._kernels[step.kernel]["phases"]) - 1
        return scalars[:passed], scalars[passed:-1], scalars[-1]

    def calls(
        self, step: Step, arguments: Sequence[int], grids: Sequence[int], is_wide: bool, table: int
    ) -> list[Call]:
        """A step's launches, with `grids` blocks for each phase.

        `arguments` are its buffers, its sizes, the report and the step's number. `table` is an address, or 0.
        """
        phases, grids = self._kernels[step.kernel]["phases"], list(grids)
        for position, phase in enumerate(phases):
            if not self._can_run(phase):
                grids[position] = 0
            elif grids[position] and (replaced := phase.get("replaces")) is not None:
                grids[replaced] = 0
        last = [table] if self.takes_table else []
        return [
            Call(
                self._functions(step.kernel, is_wide)[phase["function"]],
                min(blocks - first, MAX_BLOCKS),
                phase["threads"],
                phase["shared"],
                [*arguments, first, *last],
            )
            for phase, blocks in zip(phases, grids)
            for first in range(0, blocks, MAX_BLOCKS)
        ]

    def has_checks(self, step: Step) -> bool:
        return bool(self._kernels[step.kernel]["checks"])

    def failure(self, step: Step, check: int, index: int, extent: int) -> ExecutionError:
        """The error for what a kernel of `step` has written into its report."""
        is_index, message = self._kernels[step.kernel]["checks"][check - 1]
        kind, text = (
            (BoundsError, bounds_message(message, index, extent)) if is_index else (ExecutionError, message)
        )
        return kind(f"{step.label}: {text}")
