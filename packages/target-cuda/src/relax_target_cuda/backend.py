"""The cuda target: schedules each distinct kernel, prints it as CUDA C, and has NVRTC compile that."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relax import dtypes, sym, te
from relax.errors import CompileError
from relax.runtime import (
    Backend,
    Code,
    Device,
    Executable,
    Launch,
    Runner,
    Target,
    WeightStore,
    array_identity,
)
from relax.sym import Dim
from relax.te import Array
from relax_target_cuda import nvrtc, self_test
from relax_target_cuda.emit.kernels import Source, emit_kernel
from relax_target_cuda.fusion import GPUFusion
from relax_target_cuda.machine import OPTIONS, describe
from relax_target_cuda.nvrtc import HOPPER
from relax_target_cuda.runtime import cupy_driver
from relax_target_cuda.runtime.program import NARROW_LIMIT
from relax_target_cuda.runtime.runner import CUDARunner
from relax_target_cuda.schedule.choice import schedule, transposed_weights
from relax_target_cuda.schedule.plan import Packed
from relax_target_cuda.schedule.spaces import search_spaces
from relax_target_cuda.statements import VECTOR_BYTES, Phase, Scheduled


@dataclass(frozen=True)
class _Kernel:
    """A distinct kernel. `inputs` has, for each of its own, the position of the argument or what to pack."""

    number: int
    name: str
    scheduled: Scheduled
    inputs: list[int | Packed]
    source: Source

    def expanded(self, dim: Dim) -> Dim:
        """`dim` in the symbols of the `PrimFunc`, without those that the schedule has added."""
        return sym.substitute(dim, self.scheduled.sizes)

    @functools.cached_property
    def scalars(self) -> list[Dim]:
        """What the host works out for each call. `Program.parts` takes this list apart again."""
        blocks = [self.expanded(phase.blocks) for phase in self.scheduled.phases]
        index_bound = sym.minimum(self.expanded(self.source.index_bound), NARROW_LIMIT)
        return [*map(self.expanded, self.scheduled.passed), *blocks, index_bound]

    @functools.cached_property
    def workspace(self) -> list[Dim]:
        """The bytes of each scratch buffer."""
        return [self.expanded(b.size) * dtypes.itemsize(b.dtype) for b in self.scheduled.workspace]


def _described(function: str, phase: Phase) -> dict[str, Any]:
    """What the runtime needs to know of a launch."""
    described: dict[str, Any] = {"function": function, "threads": phase.threads, "shared": phase.shared_bytes}
    if phase.needs_hopper:
        described |= {"needs_hopper": True, "replaces": phase.replaces, "wgmma": phase.wgmma}
    return described


class CUDABackend(Backend):
    options = OPTIONS
    device_kind = "cuda"
    writes_in_place = True
    alignment = VECTOR_BYTES

    def __init__(self, target: Target, weights: WeightStore) -> None:
        super().__init__(target, weights)
        self.machine = describe(target.options)
        self._kernels: dict[tuple[te.PrimFunc, frozenset[int], frozenset[int]], _Kernel] = {}
        self._packed: dict[Hashable, tuple[Array, object]] = {}

    @classmethod
    def native_products(cls, target: Target) -> frozenset[str]:
        machine = describe(target.options)
        return frozenset(each for each in ("bfloat16", "float16", "int8") if machine.multiplies(each, each))

    @classmethod
    def cache_key(cls, target: Target) -> str:
        return f"{nvrtc.version()} {describe(target.options)}"

    @classmethod
    def fusion_policy(cls, target: Target) -> GPUFusion:
        return GPUFusion()

    def add_kernel(self, name: str, func: te.PrimFunc, constants: Mapping[int, Array]) -> Launch:
        transposed = transposed_weights(func, constants)
        key = func, frozenset(constants), transposed
        if key not in self._kernels:
            scheduled, inputs = schedule(*key, self.machine)
            portable = (phase for phase in scheduled.phases if not phase.needs_hopper)
            if any(phase.shared_bytes > self.machine.shared_bytes for phase in portable):
                raise CompileError(f"the kernel needs more shared memory than sm_{self.machine.arch} has")
            text = emit_kernel(scheduled, name)
            self._kernels[key] = _Kernel(len(self._kernels), name, scheduled, inputs, text)
        kernel = self._kernels[key]
        constants = {i: array.T if i in transposed else array for i, array in constants.items()}
        passed: list[int | Array] = []
        for source in kernel.inputs:
            if isinstance(source, Packed):
                passed.append(self._pack(source, constants))
            else:
                passed.append(constants[source] if source in transposed else source)
        return Launch(kernel.number, passed, kernel.scalars, kernel.workspace)

    def search_spaces(self, func: te.PrimFunc) -> Sequence[Sequence[str]]:
        return search_spaces(func)

    def _pack(self, packed: Packed, constants: Mapping[int, Array]) -> Array:
        """The array of `packed`. It is made once for all the kernels that pack the same constants alike."""
        sources = [constants[position] for position in packed.sources.values()]
        key = packed.key, *map(array_identity, sources)
        if key not in self._packed:
            fill = functools.partial(packed.fill, constants=constants)
            array = self.weights.later(packed.shape, packed.dtype, fill, sources)
            self._packed[key] = array, sources  # an identity holds only while its array is alive
        return self._packed[key][0]

    def finish(self) -> Code:
        kernels = list(self._kernels.values())
        built = nvrtc.compile_kernels(nvrtc.prelude(), [k.source.text for k in kernels], self.machine.arch)
        meta = {"arch": self.machine.arch, "toolkit": nvrtc.version()[0], "kernels": []}
        code = Code(meta, {"prelude.cuh": nvrtc.prelude().encode()})
        for kernel, compiled in zip(kernels, built):
            source = kernel.source
            named = zip(source.functions, kernel.scheduled.phases)
            phases = [_described(name, phase) | compiled.usage(name) for name, phase in named]
            checks = list(map(list, source.checks))
            code.meta["kernels"].append({"phases": phases, "checks": checks} | kernel.scheduled.description())
            # The source is kept, so that the kernel can be compiled again for a later GPU.
            blobs = {"cu": source.text.encode(), "cubin": compiled.cubin, "ptx": compiled.ptx}
            code.blobs.update({f"kernel{kernel.number}.{suffix}": blob for suffix, blob in blobs.items()})
            code.listings.append(
                {
                    "loops": functools.partial(kernel.scheduled.text, kernel.name),
                    "source": functools.partial(str, source.text),
                    "assembly": compiled.ptx[:-1].decode,  # without the zero at its end
                }
            )
        return code

    @classmethod
    def load(cls, exe: Executable, device: Device) -> Runner:
        is_hopper = exe.code.meta["arch"] == HOPPER == cupy_driver.connect(device.index).arch
        uses_hopper = is_hopper and self_test.passes(exe, device.index)
        return CUDARunner(exe, cupy_driver.connect(device.index), uses_hopper)
