"""The result of `relax.build`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relax.errors import InputError, UnsupportedError
from relax.runtime import program as vm
from relax.runtime.forking import delaying_forks
from relax.runtime.target import Code, Target
from relax.te.evaluate import Array


@dataclass(eq=False, repr=False)
class Executable:
    """Routines for the VM, their constants, and the target's code for their kernels."""

    target: str
    routines: dict[str, vm.Routine]
    constants: Sequence[Array]
    code: Code

    def get_global_symbols(self) -> list[str]:
        """The functions that a `VirtualMachine` offers."""
        return [name for name, routine in self.routines.items() if routine.public]

    def segments(self) -> list[vm.Segment]:
        return [
            part.segment
            for routine in self.routines.values()
            for part in routine.code
            if isinstance(part, vm.Run)
        ]

    def steps(self) -> list[vm.Step]:
        """Every kernel call in the program."""
        return [step for segment in self.segments() for step in segment.steps]

    def source(self, form: str = "source") -> str:
        """The kernels as generated "source", scheduled "loops", or "assembly"."""
        if not all(form in listing for listing in self.code.listings) or (
            self.steps() and not self.code.listings
        ):
            raise UnsupportedError(f"this executable for '{self.target}' has no {form} to show")
        return "\n\n".join(listing[form]() for listing in self.code.listings)

    def as_text(self) -> str:
        """A listing of what will run."""
        lines = []
        for name, routine in self.routines.items():
            params = ", ".join(f"%{index}: {ty}" for index, ty in enumerate(routine.params))
            lines.append(f"{name}({params}) -> {routine.result}:")
            for pc, instruction in enumerate(routine.code):
                head, *rest = _instruction_lines(instruction)
                lines += [f"{pc:4}  {head}", *(f"        {line}" for line in rest)]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.rlx` file, which `relax.load` and `relax.runtime.load_module` open without compiling."""
        from relax.runtime.saving import save

        save(self, path)

    def export_library(self, folder: str | os.PathLike[str], name: str = "model") -> list[Path]:
        """Write an object file, weights and a C header whose names start with `name`. Returns the files."""
        if Path(folder).suffix in (".so", ".dylib", ".tar", ".rlx"):
            raise InputError(
                f"export_library takes a folder for C to use, not {folder}; "
                "for a file that Python loads, use save('model.rlx')"
            )
        with delaying_forks():
            return Target(self.target).backend.export(self, Path(folder), name)

    def __reduce__(self) -> tuple[Any, ...]:
        from relax.runtime.saving import reduce

        return reduce(self)

    def __repr__(self) -> str:
        return f"Executable({self.target!r}, functions={self.get_global_symbols()})"


def _operands(operands: Sequence[vm.Operand]) -> str:
    return ", ".join(map(_operand, operands))


def _operand(operand: vm.Operand) -> str:
    match operand:
        case vm.Reg(index):
            return f"%{index}"
        case vm.Weight(index):
            return f"constant{index}"
        case vm.Pack(fields):
            return f"({_operands(fields)})"
        case vm.View(source, shape):
            return f"view({_operand(source)}, {shape})"
        case vm.Dims(values):
            return f"shape{values}"
        case vm.Literal(value):
            return repr(value)
    return operand.name


def _instruction_lines(instruction: vm.Instruction) -> Iterator[str]:
    match instruction:
        case vm.Run(targets, segment, args):
            yield f"{''.join(f'%{target} ' for target in targets)}= run({_operands(args)})"
            yield from (f"check {guard.cond}" for guard in segment.guards)
            yield from (f"slot{index}: {size} bytes" for index, size in enumerate(segment.slots))
            for step in segment.steps:
                names = [f"{place.kind}{place.index}" for place in step.buffers]
                written = ", ".join(names[step.inputs : step.inputs + step.outputs])
                yield f"{written} = {step.name}({', '.join(names[: step.inputs])})"
        case vm.Move(target, source):
            yield f"%{target} = {_operand(source)}"
        case vm.Item(target, source, index):
            yield f"%{target} = {_operand(source)}[{index}]"
        case vm.Match(sources, types):
            yield "match " + ", ".join(f"{_operand(source)}: {ty}" for source, ty in zip(sources, types))
        case vm.Invoke(target, callee, args, tail):
            yield f"{'return' if tail else f'%{target} ='} {_operand(callee)}({_operands(args)})"
        case vm.Builtin(target, name, args):
            yield f"%{target} = {name}({_operands(args)})"
        case vm.Close(target, function, captured):
            yield f"%{target} = closure({function}, [{_operands(captured)}])"
        case vm.Jump(to, unless):
            yield f"goto {to}" + ("" if unless is None else f" unless {_operand(unless)}")
        case vm.Release(registers):
            yield "release " + ", ".join(f"%{register}" for register in registers)
        case vm.Return(source):
            yield f"return {_operand(source)}"
