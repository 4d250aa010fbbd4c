"""The result of `relax.build`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from relax import host
from relax.errors import InputError, UnsupportedError
from relax.runtime import manifest
from relax.runtime.forking import delaying_forks
from relax.runtime.target import Code, Target
from relax.te.evaluate import Array


@dataclass(eq=False, repr=False)
class Executable:
    """The routines of a host program, their constants, and the target's code for their kernels."""

    target: str
    routines: dict[str, host.Routine]
    constants: Sequence[Array]
    code: Code

    def __post_init__(self) -> None:
        self.alternatives: Sequence[Executable] = ()
        """The same program for other machines, which `save` writes too."""
        self.attachments: dict[str, bytes] = {}
        """Files that are saved with it and mean nothing to it, such as a language model's tokenizer."""
        self.compile_again: Callable[[], Executable] | None = None
        """For an executable from the cache, which has no listings: a way to get one that has."""

    @staticmethod
    def best_of(executables: Sequence[Executable]) -> Executable:
        """The one that suits this machine best, with the others as its `alternatives`."""
        best = max(executables, key=lambda exe: Target(exe.target).backend.suitability(exe.code.meta))
        best.alternatives = [exe for exe in executables if exe is not best]
        return best

    def get_global_symbols(self) -> list[str]:
        """The functions that a `VirtualMachine` offers."""
        return [name for name, routine in self.routines.items() if routine.public]

    def segments(self) -> list[host.Segment]:
        return [
            part.segment
            for routine in self.routines.values()
            for part in host.walk(routine.code)
            if isinstance(part, host.Run)
        ]

    def steps(self) -> list[host.Step]:
        """Every kernel call in the program."""
        return [step for segment in self.segments() for step in segment.steps]

    def source(self, form: str = "source") -> str:
        """The kernels as generated "source", scheduled "loops", or "assembly"."""
        if self.compile_again is not None:
            return self.compile_again().source(form)
        if not all(form in listing for listing in self.code.listings) or (
            self.steps() and not self.code.listings
        ):
            raise UnsupportedError(f"this executable for '{self.target}' has no {form} to show")
        return "\n\n".join(listing[form]() for listing in self.code.listings)

    @property
    def mod(self) -> Executable:
        """The module that TVM keeps inside an executable. Here the two are one."""
        return self

    @property
    def imports(self) -> list[Executable]:
        """The modules that hold the kernels, as TVM asks for them."""
        return [self]

    imported_modules, inspect_source, get_source = imports, source, source

    def __getitem__(self, name: str) -> NoReturn:
        """TVM calls a built kernel as `lib["name"](a, b, out)`."""
        raise UnsupportedError(
            "an executable runs in a VirtualMachine, and a kernel returns its outputs: "
            f"write `out = relax.compile(mod[{name!r}])(a, b)`"
        )

    def as_text(self) -> str:
        """The host program as text."""
        return "\n".join(host.routine_text(*entry) for entry in self.routines.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.rlx` file, which `relax.load` and `relax.runtime.load_module` open without compiling."""
        manifest.save(self, path)

    def export_library(self, folder: str | os.PathLike[str], name: str = "model") -> list[Path]:
        """Write an object file, weights and a C header whose names start with `name`. Returns the files."""
        if Path(folder).suffix in (".so", ".dylib", ".tar", ".rlx"):
            raise InputError(
                f"export_library takes a folder for C to use, not {folder}; "
                "for a file that Python loads, use save('model.rlx')"
            )
        with delaying_forks():
            return Target(self.target).backend.export(self, Path(folder), name)

    def __repr__(self) -> str:
        return f"Executable({self.target!r}, functions={self.get_global_symbols()})"
