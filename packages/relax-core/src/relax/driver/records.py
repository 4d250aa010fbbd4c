"""Tuning records: their file, and compiling with one."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from relax import ir, te
from relax.assembly import assemble
from relax.errors import InputError, ModelError, ScheduleError, TuningWarning
from relax.plugins import suggestion
from relax.runtime import Backend, Executable, Launch
from relax.runtime.files import replacing
from relax.te.evaluate import Array

_FORMAT, _VERSIONS = "relax-tuning", (1, 2)
"""Version 2 added schedules. A record without any is still written as version 1."""
Settings: TypeAlias = Mapping[str, int]
TuningSource: TypeAlias = "TuningRecord | str | os.PathLike[str]"


@dataclass(frozen=True)
class Choice:
    """A kernel's `settings`, or the trace of its `schedule`. `name` and `speedup` are for the reader."""

    settings: Settings
    name: str = ""
    speedup: float | None = None
    schedule: tuple[str, ...] = ()


@dataclass(frozen=True)
class TuningRecord:
    """Schedule parameters for one `machine`, by the fingerprints of kernels."""

    machine: str
    kernels: Mapping[str, Choice]
    source: str = field(default="the tuning record", compare=False, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the record as a JSON file."""
        kernels = {key: asdict(choice) for key, choice in self.kernels.items()}
        for entry in kernels.values():
            if not entry["schedule"]:
                del entry["schedule"]
        version = _VERSIONS[any(choice.schedule for choice in self.kernels.values())]
        content = {"format": _FORMAT, "version": version, "machine": self.machine, "kernels": kernels}
        with replacing(path) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> TuningRecord:
        """Read what `save` wrote."""
        try:
            content = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
            return _parsed(content, os.fspath(path))
        except OSError as error:
            raise ModelError(
                f"the tuning record {os.fspath(path)} cannot be read: {error.strerror}"
            ) from None
        except json.JSONDecodeError as error:
            line = error.doc.split("\n")[error.lineno - 1].strip()[:60]
            problem = (
                f"line {error.lineno}, {line!r}: {error.msg}. It must be plain JSON, with no comments, "
                "and no comma after a last entry"
            )
            problem = problem if error.doc.strip() else "it is empty"
            raise ModelError(f"{os.fspath(path)} is not a valid tuning record: {problem}") from None
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{os.fspath(path)} is not a valid tuning record: {error}") from None

    @staticmethod
    def of(source: TuningSource) -> TuningRecord:
        if not isinstance(source, TuningRecord | str | os.PathLike):
            raise InputError(f"tuning takes a path or the result of relax.tune, not {type(source).__name__}")
        return source if isinstance(source, TuningRecord) else TuningRecord.load(source)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f'"{key}" is given twice')
        seen[key] = value
    return seen


def _fields(value: Any, what: str, required: Mapping[str, type], optional: Sequence[str] = ()) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    for key in value.keys() - {*required, *optional}:
        raise ValueError(f'{what} has the unknown field "{key}"{suggestion(key, [*required, *optional])}')
    for key, kind in required.items():
        if not isinstance(value.get(key), kind):
            raise ValueError(f'{what} needs "{key}", {"a string" if kind is str else "a JSON object"}')


def _parsed(content: Any, source: str) -> TuningRecord:
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    if content.get("version") not in _VERSIONS or content["version"] is True:
        version = json.dumps(content.get("version"))
        raise ValueError(f'its "version" is {version}, and this release of Relax reads 1 and 2')
    _fields(content, "it", {"machine": str, "kernels": dict}, ("format", "version"))
    kernels = {}
    for key, entry in content["kernels"].items():
        _fields(entry, f"kernel {key}", {"settings": dict}, ("name", "speedup", "schedule"))
        steps = entry.get("schedule", [])
        if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
            raise ValueError(f'"schedule" of kernel {key} must be a list of steps, each a string')
        for name, value in entry["settings"].items():
            if type(value) not in (int, float) or value % 1:
                raise ValueError(f'"{name}" of kernel {key} must be a whole number, not {json.dumps(value)}')
        settings = {name: int(value) for name, value in entry["settings"].items()}
        kernels[key] = Choice(settings, str(entry.get("name") or ""), entry.get("speedup"), tuple(steps))
    return TuningRecord(content["machine"], kernels, source)


class Tuned:
    """An `AddKernel` that gives each kernel its choice from `record`, and notes which kernels it meets."""

    def __init__(self, record: TuningRecord | None) -> None:
        self._record = record
        self.machine: str | None = None
        """The backend's name for the machine, once a kernel has been added."""
        self.keys: dict[int, str] = {}
        """The fingerprint behind each `Step.kernel`."""
        self.applied: set[str] = set()
        """The fingerprints of the record that the model has."""
        self._known: dict[tuple[te.PrimFunc, frozenset[int]], str] = {}
        self._scheduled: dict[te.PrimFunc, te.PrimFunc] = {}

    def key_of(self, func: te.PrimFunc, constants: Mapping[int, Array]) -> str:
        """The fingerprint under which a record holds this kernel."""
        identity = func, frozenset(constants)
        if identity not in self._known:
            self._known[identity] = _fingerprint(func, sorted(constants))
        return self._known[identity]

    def __call__(
        self, backend: Backend, name: str, func: te.PrimFunc, constants: Mapping[int, Array]
    ) -> Launch:
        self.machine = self.machine or backend.machine_name()
        record, key = self._record, self.key_of(func, constants)
        if record and record.machine == self.machine and key in record.kernels:
            self.applied.add(key)
            where = f"{record.source}: kernel {key} ({name})"
            launch = self._add_as_chosen(backend, name, func, constants, record.kernels[key], where)
        else:
            launch = backend.add_kernel(name, func, constants)
        self.keys[launch.kernel] = key
        return launch

    def _add_as_chosen(
        self,
        backend: Backend,
        name: str,
        func: te.PrimFunc,
        constants: Mapping[int, Array],
        choice: Choice,
        where: str,
    ) -> Launch:
        if choice.schedule:
            _check(choice.settings, {}, where)
            # Backends tell kernels apart by identity, so all calls of `func` must get the same copy.
            scheduled = self._scheduled.setdefault(func, func.with_attr("schedule", choice.schedule))
            try:
                return backend.add_kernel(name, scheduled, constants)
            except ScheduleError as error:
                raise ModelError(f"{where} has a schedule that does not apply: {error}") from None
        if choice.settings:
            _check(choice.settings, backend.parameters(func, constants), where)
            return backend.add_tuned_kernel(name, func, constants, choice.settings)
        return backend.add_kernel(name, func, constants)


def _fingerprint(func: te.PrimFunc, constant_inputs: list[int]) -> str:
    """A hash of the kernel's formula, of which inputs are constant, and of the steps of its own schedule.

    Of a step, such as `l3, l4 = split(l1, [None, 8])`, only the name counts: each run may draw other numbers.
    """
    formula = replace(func, attrs={}) if func.schedule else func
    steps = [line.partition("(")[0].rpartition("=")[2].strip() for line in func.schedule]
    text = "\n".join([formula.fingerprint, str(constant_inputs), *steps])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _check(settings: Settings, parameters: Mapping[str, Sequence[int]], where: str) -> None:
    for name, value in settings.items():
        if name not in parameters:
            hint, known = suggestion(name, parameters) or ".", ", ".join(parameters) or "none"
            raise ModelError(f"{where} has no parameter '{name}'{hint} It has: {known}")
        if type(value) is not int or value not in parameters[name]:
            valid = ", ".join(map(str, parameters[name]))
            raise ModelError(f"{where} cannot have {name} = {value!r}. The valid values are: {valid}")


def assemble_tuned(mod: ir.IRModule, backend: Backend, record: TuningRecord) -> Executable:
    exe = assemble(mod, backend, tuned := Tuned(record))
    problem = None
    if tuned.machine not in (None, record.machine):
        problem = f"is for '{record.machine}', but this is '{tuned.machine}'; it is ignored"
    elif record.kernels and not tuned.applied:
        problem = "has no kernel of this model; it was made for another model, specialisation or release"
    elif missing := [
        choice.name or key for key, choice in record.kernels.items() if key not in tuned.applied
    ]:
        problem = f"has kernels that this model lacks, which are ignored: {', '.join(missing)}"
    if problem:
        warnings.warn(f"{record.source} {problem}", TuningWarning, stacklevel=2)
    return exe
