"""Targets, devices, and what a plugin implements to add one."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from relax import plugins, te
from relax.errors import CompileError, DeviceError, InputError, UnsupportedError
from relax.host import Routine, Segment, Step
from relax.profiling import Limits
from relax.runtime.memory import WeightStore, zeros
from relax.runtime.sizes import Sizes
from relax.sym import Dim
from relax.te.evaluate import Array

if TYPE_CHECKING:
    from relax.lowering import FusionPolicy
    from relax.runtime.executable import Executable


MAX_THREADS = 1024
"""The most threads that one call may be given."""


@dataclass(frozen=True)
class Device:
    """Where a model runs. `cpu()` and `cuda()` make one."""

    kind: str = "cpu"
    index: int = 0
    threads: int | None = field(default=None, compare=False)
    """How many threads a call computes on. None leaves it to the target."""

    def __post_init__(self) -> None:
        threads = self.threads
        if threads is not None and not (type(threads) is int and 1 <= threads <= MAX_THREADS):
            raise DeviceError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")

    def __repr__(self) -> str:
        return f"{self.kind}({self.index})"


def cpu(index: int = 0, *, threads: int | None = None) -> Device:
    """The CPU. `threads` is how many a call computes on, in the place of one for each core."""
    return Device("cpu", index, threads)


def cuda(index: int = 0) -> Device:
    """An NVIDIA GPU. Whether it exists is found out by the first run on it."""
    return Device("cuda", index)


_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


def _as_text(target: Mapping[str, Any]) -> str:
    """`{"kind": "llvm", "mattr": ["+a", "+b"]}` as `"llvm -mattr=+a,+b"`."""
    words = [target.get("kind", "")]
    for key, value in target.items():
        if key != "kind":
            values = value if isinstance(value, list | tuple) else [value]
            words.append(f"-{key}={','.join(map(str, values))}")
    return shlex.join(words)


class Target:
    """What to compile for, as in `Target("llvm -mcpu=core-avx2")` or `Target({"kind": "llvm", "mcpu": ...})`.

    The default is that of the innermost `with Target(...)`, or else the best for this CPU. The `host` of a
    GPU is always this machine.
    """

    def __init__(self, target: str | Mapping[str, Any] | Target | None = None, host: object = None) -> None:
        if target is None:
            target = Target.current() or plugins.default_target()
        if isinstance(target, Mapping):
            target = _as_text(target)
        try:
            self.name, *words = shlex.split(str(target))
        except ValueError:
            raise CompileError(
                f"{target!r} is not a target; one is written like 'llvm -mcpu=core-avx2'"
            ) from None
        self.backend: type[Backend] = plugins.get_target(self.name)
        self.options = {key.lstrip("-"): value for key, _, value in (word.partition("=") for word in words)}
        for key in self.options:
            if key not in self.backend.options:
                known = ", ".join(f"-{option}" for option in self.backend.options) or "none"
                raise CompileError(f"the target '{self.name}' has no option -{key}. Its options: {known}")

    @staticmethod
    def several(given: Any) -> list[Target]:
        """One target, or a list of those that can share a saved file."""
        targets = list(map(Target, given if isinstance(given, list | tuple) else [given]))
        if len({target.name for target in targets}) != 1:
            raise InputError(f"a list of targets names one kind with different options, not {given!r}")
        return targets

    def new_backend(self) -> Backend:
        """A backend that is ready for the kernels of one module."""
        return self.backend(self, WeightStore())

    @property
    def kind(self) -> Target:
        """TVM asks for `target.kind.name`."""
        return self

    @staticmethod
    def from_device(device: Device | str) -> Target:
        return Target("cuda" if getattr(device, "kind", device) == "cuda" else plugins.default_target())

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost `with` block of this thread."""
        if not (entered := _entered.get()) and not allow_none:
            raise CompileError("there is no current target; enter one as `with Target(...)`")
        return entered[-1] if entered else None

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *details: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __str__(self) -> str:
        return shlex.join([self.name, *(f"-{key}={value}" for key, value in self.options.items())])

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and (self.name, self.options) == (other.name, other.options)

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Launch:
    """How to call a kernel.

    It is passed `inputs`, then its outputs, then a scratch buffer for each size in `workspace`, and the
    values of `scalars`. An input is a position among those of the `PrimFunc`, or an array that the
    backend made from constants. Sizes and scalars are in the `PrimFunc`'s symbols and `tir.THREADS`.
    """

    kernel: int
    inputs: Sequence[int | Array]
    scalars: Sequence[Dim]
    workspace: Sequence[Dim] = ()


@dataclass
class Code:
    """A backend's output: `meta` is plain JSON data, and `blobs` are files such as object code.

    `listings`, which is not saved, has functions that print each kernel as "loops", "source" or "assembly".
    Nor are `sources`, from which the backend made the blobs.
    """

    meta: dict[str, Any] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    listings: list[dict[str, Callable[[], str]]] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)


Observer = Callable[[Step, Callable[[], None], Callable[[], list[Any]]], None]
"""Is given each step, a function that runs it, and one that returns its inputs and outputs."""

Compiled = Callable[[Array, tuple[Any, ...], tuple[Any, ...]], Any]
"""A routine as `routine(stop, given, converted)`, where `stop` is the word of a `StopFlag`.

Its arguments are those `given` by a caller, and then those already `converted` to the VM's values.
The result belongs to the caller. It is NotImplemented, and nothing has run, if an argument needs converting.
"""


class Runner:
    """An executable's code and constants, loaded on a device. These defaults keep tensors in numpy arrays."""

    threads = 1
    checks_written_inputs = False
    """Whether its `compiled` routines themselves decline inputs that they must not overwrite."""

    def __init__(self, exe: Executable, device: Device) -> None:
        self.constants: Sequence[Any] = exe.constants

    def run(
        self, segment: Segment, inputs: list[Any], sizes: Sizes, observer: Observer | None = None
    ) -> list[Any]:
        """Run the steps on dense `inputs`, and return new tensors for the segment's outputs."""
        raise NotImplementedError

    def compiled(self, name: str) -> Compiled | None:
        """The routine `name` as the target has compiled it, or None if it is to be interpreted."""
        return None

    def view(self, tensor: Any, shape: tuple[int, ...], offset: int) -> Any:
        """The memory of `tensor` from the element `offset` on, as a tensor of `shape`."""
        return tensor.reshape(-1)[offset : offset + math.prod(shape)].reshape(shape)

    def enlarged(self, tensor: Any, shape: tuple[int, ...], axis: int, used: int) -> Any:
        """A new tensor of `shape`: the first `used` entries of `tensor` along `axis`, and then zeros."""
        larger, kept = zeros(shape, tensor.dtype.name), (*[slice(None)] * axis, slice(used))
        if used:
            larger[kept] = self.to_host(tensor)[kept]
        return self.to_device(larger)

    def release_memory(self) -> None:
        """Give back the scratch memory that no call is using."""

    def adopt(self, value: Any) -> Any:
        """A tensor from a caller that is already on the device, or None if it is to be read as host data."""
        return None

    def is_own_memory(self, given: Any, tensor: Any) -> bool:
        """Whether writing to `tensor`, which is on the device, changes what the caller has `given`."""
        return False

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def to_device(self, array: Array) -> Any:
        """`array` as a tensor of this runner."""
        return array

    def to_host(self, tensor: Any) -> Array:
        """The values of one of this runner's tensors."""
        return np.asarray(tensor)


class Backend:
    """Compiles the kernels of one module. A plugin's `relax_targets` hook names a subclass."""

    options: ClassVar[Sequence[str]] = ()
    device_kind: ClassVar[str] = "cpu"
    writes_in_place: ClassVar[bool] = False
    """Whether a step's output may be one of its segment's inputs, whose other elements then stay."""
    alignment: ClassVar[int] = 1
    """The bytes that kernels may assume a buffer to be aligned to, if more than its element's size."""

    def __init__(self, target: Target, weights: WeightStore) -> None:
        self.target, self.weights = target, weights

    @classmethod
    def native_products(cls, target: Target) -> frozenset[str]:
        """Those of "bfloat16", "float16" and "int8" that the machine has a matrix instruction for.

        Rounding activations to another of these types gains little or nothing on it.
        """
        return frozenset({"bfloat16", "float16", "int8"})

    @classmethod
    def fusion_policy(cls, target: Target) -> FusionPolicy:
        """What fusion may put into one kernel for `target`."""
        from relax.lowering import FusionPolicy  # not at the top, since loading a model needs no pass

        return FusionPolicy()

    @classmethod
    def measure_limits(cls, target: Target, threads: int) -> Limits | None:
        """What this machine can do at best, if the target can measure that."""
        return None

    def foresee(self, calls: Sequence[tuple[te.PrimFunc, Mapping[int, Array]]]) -> None:
        """Before any kernel is added, this is shown the calls that share a constant with another kernel."""

    def add_kernel(self, name: str, func: te.PrimFunc, constants: Mapping[int, Array]) -> Launch:
        """Compile one call of `func`, where the inputs at some positions are known `constants`.

        Equal kernels arrive as one object, and their guards are checked by the host program.
        """
        raise NotImplementedError

    def parameters(self, func: te.PrimFunc, constants: Mapping[int, Array]) -> Mapping[str, Sequence[int]]:
        """What tuning may choose in this kernel's schedule, each with all the values that are valid."""
        return {}

    def search_spaces(self, func: te.PrimFunc) -> Sequence[Sequence[str]]:
        """Traces of `tir.Schedule` that sample, for tuning a kernel without parameters or a schedule."""
        return ()

    def add_tuned_kernel(
        self, name: str, func: te.PrimFunc, constants: Mapping[int, Array], settings: Mapping[str, int]
    ) -> Launch:
        """`add_kernel`, with valid values for some of its `parameters`."""
        raise NotImplementedError

    def machine_name(self) -> str:
        """What the code is for. A tuning record applies only where this is the same."""
        return str(self.target)

    def add_routines(self, routines: Mapping[str, Routine], constants: Sequence[Array]) -> None:
        """Is shown the host program once all kernels are added, and may compile it for `Runner.compiled`."""

    @classmethod
    def cache_key(cls, target: Target) -> str | None:
        """What decides the code besides the target's text and the plugin's own files, such as the CPU.

        With None, compiled models are not cached.
        """
        return None

    @classmethod
    def suitability(cls, meta: Mapping[str, Any]) -> float:
        """How well code with this `Code.meta` suits this machine: the higher the better, 0 not at all."""
        return 1

    def finish(self) -> Code:
        """The code of all the kernels that were added."""
        raise NotImplementedError

    @classmethod
    def load(cls, exe: Executable, device: Device) -> Runner:
        """A runner for the executable's code on `device`."""
        raise NotImplementedError

    @classmethod
    def save_code(cls, code: Code) -> Code:
        """`code` as nothing but `meta` and `blobs`. A backend that subclasses `Code` overrides this."""
        if type(code) is not Code:
            raise UnsupportedError(f"{cls.__name__} does not say how to save its {type(code).__name__}")
        return code

    @classmethod
    def load_code(cls, saved: Code) -> Code:
        """The inverse of `save_code`."""
        return saved

    @classmethod
    def export(cls, exe: Executable, folder: Path, name: str) -> list[Path]:
        """Write `exe` as a library that needs no Python, and return the files."""
        raise UnsupportedError(f"code for '{exe.target}' cannot be exported to C; compile for 'llvm'")

    @classmethod
    def check_device(cls, exe: Executable, device: Device) -> None:
        """Raise unless `exe` can run on `device`. The device itself is not touched."""
        if not isinstance(device, Device) or device.kind != cls.device_kind:
            raise DeviceError(f"code for '{exe.target}' runs on relax.{cls.device_kind}(), not on {device!r}")
