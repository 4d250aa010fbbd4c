"""The virtual machine. It handles what lies between runs of kernels: branches, calls and checks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from relax import ir, sym
from relax.errors import ExecutionError, InputError, IRError
from relax.plugins import suggestion
from relax.runtime import program as vm
from relax.runtime.direct import DirectCall
from relax.runtime.executable import Executable
from relax.runtime.forking import delaying_forks
from relax.runtime.interpreter import Interpreter
from relax.runtime.matching import match
from relax.runtime.sizes import Sizer, Sizes
from relax.runtime.target import Device, Observer, Runner, Target
from relax.runtime.values import Closure, Tensor, to_vm
from relax.runtime.writable import check_writable

if TYPE_CHECKING:
    from relax.profiling import Profile


class VMInstrumentReturnKind(IntEnum):
    """What an instrument may answer before a call."""

    NO_OP = 0
    SKIP_RUN = 1


class VirtualMachine:
    """Runs an executable on a device: `vm["main"](*args)`. Many threads may call it at once."""

    def __init__(self, exe: Executable, device: Device | None = None) -> None:
        exe = getattr(exe, "exe", exe)  # a Model, which is what `relax.compile` gives
        if not isinstance(exe, Executable):
            raise InputError(f"a VirtualMachine runs the result of relax.build, not {type(exe).__name__}")
        self._backend = Target(exe.target).backend
        self.exe, self.device = exe, Device(self._backend.device_kind) if device is None else device
        self._backend.check_device(exe, self.device)
        self._sizers: dict[vm.Segment, Sizer] = {}
        self._runner: Runner | None = None
        self._loading = threading.Lock()
        self._direct: dict[str, DirectCall] = {}
        self._instrument: Callable[..., Any] | None = None
        self.observer: Observer | None = None

    @property
    def runner(self) -> Runner:
        """The loaded code. The device is first touched here."""
        return self._runner or self._load()

    def _load(self) -> Runner:
        with delaying_forks(), self._loading:
            if self._runner is None:
                runner = self._backend.load(self.exe, self.device)
                self._constant_memory = set(map(_memory, runner.constants))
                self._interpreter = Interpreter(self.exe.routines, runner)
                self._runner = runner
            return self._runner

    def routine(self, name: str) -> vm.Routine:
        public = self.exe.get_global_symbols()
        if name not in public:
            raise IRError(
                f"the executable has no function '{name}'{suggestion(name, public) or '.'} "
                f"It has: {', '.join(public)}"
            )
        return self.exe.routines[name]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        self.routine(name)
        return lambda *args: self.to_python(self.call(name, args))

    def profile(self, *args: Any, runs: int = 10, warmup: int = 3) -> Profile:
        """Time each kernel over `runs` calls of "main", or of the function that a first string names."""
        from relax.runtime.profiler import profile

        name, *inputs = args if args and isinstance(args[0], str) else ("main", *args)
        return profile(self, name, inputs, runs, warmup)

    def set_instrument(self, callback: Callable[..., Any] | None) -> None:
        """Call `callback(func, name, before_run, result, *args)` before and after each kernel and builtin.

        A kernel's arguments are its inputs and then its outputs, and are valid only during the callback.
        An answer of `VMInstrumentReturnKind.SKIP_RUN` before a call leaves the call out.
        """

        def observer(step: vm.Step, run: Callable[[], None], tensors: Callable[[], list[Any]]) -> None:
            self.observed(step, step.name, run, tensors)

        self._instrument, self.observer = callback, callback and observer

    def observed(self, func: Any, name: str, run: Callable[[], Any], args: Callable[[], list[Any]]) -> Any:
        if self._instrument is None:
            return run()
        answer = self._instrument(func, name, True, None, *map(self.to_python, args()))
        if answer is VMInstrumentReturnKind.SKIP_RUN:
            return ()
        result = run()
        self._instrument(func, name, False, self.to_python(result), *map(self.to_python, args()))
        return result

    def to_python(self, value: Any) -> Any:
        """A value of the VM as its caller sees it."""
        if self.runner.is_tensor(value):
            return Tensor(value, self.device, self.runner)
        return tuple(map(self.to_python, value)) if type(value) is tuple else value

    def from_python(self, value: Any, ty: ir.Type | None = None, label: str = "a callback's result") -> Any:
        return to_vm(value, ty or ir.ObjectType(), label, self.runner)

    def direct(self, name: str) -> DirectCall:
        if name not in self._direct:
            sizes = functools.partial(_sizes, self._sizers, self.runner.threads)
            routine = self.exe.routines[name]
            versions = {version: self.direct(version) for version, _ in routine.attrs.get("versions", ())}
            self._direct[name] = DirectCall(
                routine, self.runner, sizes, lambda symbols: versions.get(routine.version_for(symbols))
            )
        return self._direct[name]

    def call(self, name: str, args: Sequence[Any]) -> Any:
        """Call a function on a caller's values. Its tensors come back unwrapped, and belong to the caller."""
        routine = self.exe.routines[name]
        if self.observer is None and (results := self.direct(name)(args)) is not None:
            return tuple(results) if isinstance(routine.result, ir.TupleType) else results[0]
        if len(args) != len(routine.params):
            raise InputError(
                f"'{name}' takes {len(routine.params)} inputs ({', '.join(routine.names)}), "
                f"but is given {len(args)}"
            )
        values = [
            self.from_python(arg, ty, f"input '{label}'")
            for arg, ty, label in zip(args, routine.params, routine.names)
        ]
        if routine.written:
            check_writable(routine, args, values)
        if "versions" in routine.attrs and isinstance(check := routine.code[0], vm.Match):
            symbols: dict[sym.Var, int] = {}
            match(check, values, symbols, self.runner)
            name = routine.version_for(symbols) or name
        read = [value for position, value in enumerate(values) if position not in routine.written]
        taken = {_memory(tensor) for tensor in self._tensors(tuple(read))}
        return self._owned(self.invoke(Closure(name), values), taken)

    def _tensors(self, value: Any) -> list[Any]:
        if type(value) is tuple:
            return [tensor for item in value for tensor in self._tensors(item)]
        return [value] if self.runner.is_tensor(value) else []

    def _owned(self, value: Any, taken: set[int]) -> Any:
        """`value`, with a copy of each tensor whose memory is an input's, a weight's or another result's."""
        if type(value) is tuple:
            return tuple(self._owned(item, taken) for item in value)
        if not self.runner.is_tensor(value):
            return value
        memory = _memory(value)
        if memory in taken or memory in self._constant_memory:
            return value.copy()
        taken.add(memory)
        return value

    def sizes(self, segment: vm.Segment, symbols: dict[sym.Var, int]) -> Sizes:
        return _sizes(self._sizers, self.runner.threads, segment, symbols)

    def invoke_closure(self, closure: Any, *args: Any) -> Any:
        """Call a closure that one of the functions returned."""
        if not isinstance(closure, Closure) or closure.function not in self.exe.routines:
            raise InputError(f"invoke_closure takes a closure of this executable, not {closure!r}")
        types = [*self.exe.routines[closure.function].params, *[ir.ObjectType()] * len(args)]
        values = [self.from_python(arg, ty, f"argument {i}") for i, (arg, ty) in enumerate(zip(args, types))]
        kept = self._tensors((*values, *closure.captured, *closure.last))
        return self.to_python(self._owned(self.invoke(closure, values), set(map(_memory, kept))))

    def invoke(self, callee: Any, args: Sequence[Any]) -> Any:
        """Call a closure or a Python function on values of the VM."""
        runner = self.runner
        if isinstance(callee, Closure):
            return self._interpreter.run(self, callee, args)
        if not callable(callee):
            raise ExecutionError(f"a value of type {type(callee).__name__} cannot be called")
        return to_vm(callee(*map(self.to_python, args)), ir.ObjectType(), "a callback's result", runner)


def _sizes(
    sizers: dict[vm.Segment, Sizer], threads: int, segment: vm.Segment, symbols: dict[sym.Var, int]
) -> Sizes:
    if segment not in sizers:
        sizers[segment] = Sizer(segment, threads)
    return sizers[segment](tuple([symbols[var] for var in segment.symbols]))


def _memory(tensor: Any) -> int:
    """Where a dense tensor starts. The VM's views keep the start of what they view."""
    return int(tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data.ptr)
