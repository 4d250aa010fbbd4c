"""What the schedules know of a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from relax.errors import CompileError, DeviceError
from relax_target_cuda import nvrtc
from relax_target_cuda.instructions import BY_OPERANDS
from relax_target_cuda.runtime import cupy_driver

OPTIONS = ("arch", "multiprocessors", "tf32")
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132}
"""Those of a common card of each architecture. The number steers the choice of tiles, and nothing else."""


@dataclass(frozen=True)
class Machine:
    """`arch` is the generation, such as 90 for sm_90. `tf32` is whether float32 may use the tensor cores."""

    arch: int
    multiprocessors: int
    tf32: bool

    def multiplies(self, a: str, b: str) -> bool:
        """Whether the tensor cores have an instruction for operands of these types, and it may be used."""
        found = BY_OPERANDS.get((a, b))
        return found is not None and self.arch >= found.arch and (self.tf32 or not found.rounds_operands)

    @property
    def has_wgmma(self) -> bool:
        """Whether to use `wgmma` and TMA. Compilers before CUDA 12.8 may get a tensor map's strides wrong."""
        return self.arch == nvrtc.HOPPER and nvrtc.version() >= (12, 8)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a block may use here and on every later GPU, which must run the code too."""
        return (99 if self.arch >= 80 else 64) << 10


def describe(options: Mapping[str, str]) -> Machine:
    """The machine of a target's options. Without `-arch` it is the first device."""
    supported = nvrtc.architectures()
    if "arch" in options:
        found = re.fullmatch(r"sm_(\d+)", options["arch"])
        arch = int(found[1]) if found else 0
        multiprocessors = _MULTIPROCESSORS.get(arch, 132)
    else:
        try:
            driver = cupy_driver.connect(0)
        except DeviceError as error:
            raise DeviceError(f"{error}. To compile without a GPU, name one: 'cuda -arch=sm_90'") from None
        arch, multiprocessors = min(driver.arch, max(supported)), driver.multiprocessors
    if arch not in supported:
        raise CompileError(
            f"NVRTC cannot compile for {options.get('arch', f'sm_{arch}')!r}; "
            f"-arch may be {', '.join(f'sm_{known}' for known in supported)}"
        )
    count, tf32 = options.get("multiprocessors", str(multiprocessors)), options.get("tf32", "0")
    if not count.isdecimal() or int(count) < 1:
        raise CompileError(f"-multiprocessors must be a positive number, not {count!r}")
    if tf32 not in ("", "0", "1"):
        raise CompileError(f"-tf32 must be 0 or 1, not {tf32!r}")
    machine = Machine(arch, int(count), tf32 != "0")
    if machine.tf32 and not machine.multiplies("float32", "float32"):
        raise CompileError(f"-tf32 needs sm_80 or later, not sm_{arch}")
    return machine
