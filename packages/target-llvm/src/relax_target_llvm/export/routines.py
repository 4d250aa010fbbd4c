"""The VM's routines as native functions: `routine(call, callee, args)` borrows both values and gives one."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from relax import sym, tir
from relax.errors import UnsupportedError
from relax.runtime import Executable
from relax.runtime import program as vm
from relax_target_llvm.export import state
from relax_target_llvm.export.builtins import BUILTINS
from relax_target_llvm.export.segments import Segments
from relax_target_llvm.export.sizes import Sizes
from relax_target_llvm.export.values import (
    COUNT,
    DATA,
    ENTRIES,
    MODEL,
    TAIL_ARGS,
    TAIL_CALLEE,
    Context,
    Kind,
    Status,
    literal,
)
from relax_target_llvm.export.words import Like, Module, Word, address

_NATIVE_BUILTINS = (*BUILTINS, "assert_op")


def _callbacks(operand: vm.Operand) -> Iterator[str]:
    if isinstance(operand, vm.Pack):
        for field in operand.fields:
            yield from _callbacks(field)
    elif isinstance(operand, vm.FunctionRef) and operand.extern:
        yield f"the callback '{operand.name}'"


def refuse_python(exe: Executable) -> None:
    """Raise an error that names all in `exe` that only Python can do."""
    found: list[str] = []
    for routine in exe.routines.values():
        for instruction in routine.code:
            named = [name for operand in vm.operands_of(instruction) for name in _callbacks(operand)]
            if isinstance(instruction, vm.Builtin) and instruction.name not in _NATIVE_BUILTINS and not named:
                codegen = instruction.attrs.get("codegen")
                named = [f"the codegen '{codegen}'" if codegen else f"the operator '{instruction.name}'"]
            found += named
    if found:
        raise UnsupportedError(
            f"the model cannot be exported to C, since it needs Python for {', '.join(dict.fromkeys(found))}"
        )


class Routines:
    def __init__(self, exe: Executable) -> None:
        self.exe, self.segments = exe, Segments(exe)
        self._symbols = {name: f"routine{index}" for index, name in enumerate(exe.routines)}
        instructions = (part for routine in exe.routines.values() for part in routine.code)
        self.closings = {part.function: part for part in instructions if isinstance(part, vm.Close)}

    def define(self, module: Module) -> None:
        for name, symbol in self._symbols.items():
            _Writer(self, Context(module.function(symbol, 3)), name).write()

    def closure(self, context: Context, name: str, entries: Sequence[Like] = ()) -> Word:
        closure = context.record(Kind.CLOSURE, entries)
        closure[DATA] = Word(context.f, address(self._symbols[name]))
        return closure


class _Writer:
    def __init__(self, routines: Routines, context: Context, name: str) -> None:
        self.routines, self.context, self.f, self.name = routines, context, context.f, name
        self.routine, self.closing = routines.exe.routines[name], routines.closings.get(name)
        bound = [var for part in self.routine.code if isinstance(part, vm.Match) for var in part.binds]
        self.sizes = Sizes(context, [tir.THREADS, *bound, *(self.closing.symbols if self.closing else ())])
        self.registers = self.f.stack(self.routine.registers)

    def write(self) -> None:
        self._enter()
        for pc, instruction in enumerate(self.routine.code):
            self.f.place(f"pc{pc}")
            self._instruction(instruction, list(map(self._read, vm.operands_of(instruction))))
            if pc == 0 and isinstance(instruction, vm.Match):
                self._pick_version(instruction.binds)
        self.f.place(f"pc{len(self.routine.code)}")

    def _enter(self) -> None:
        call, callee, args = self.f.params
        message = literal(f"'{self.name}'") + " cannot be called with %lld arguments"
        self.context.fail_if(
            args[COUNT].differs(len(self.routine.params)), Status.FAILED, message, args[COUNT]
        )
        self.f.c("memset", self.registers, 0, 8 * self.routine.registers)
        self.sizes.bind(tir.THREADS, call[MODEL][state.THREADS])
        values = [args[ENTRIES + index] for index in range(len(self.routine.params))]
        if self.closing:
            values += [*(callee[ENTRIES + 1 + index] for index in range(len(self.closing.captured))), callee]
            for index, var in enumerate(self.closing.symbols):
                self.sizes.bind(var, callee[ENTRIES][ENTRIES + index])
        for register, value in enumerate(values):
            self.registers[register] = self.f.call("retain", value)

    def _pick_version(self, symbols: Sequence[sym.Var]) -> None:
        """Hand the call to what `Routine.version_for` would choose."""
        call, _, args = self.f.params
        for name, sizes in self.routine.attrs.get("versions", ()):
            fixed, suits = dict(sizes), self.f.word(1)
            for var, value in zip(symbols, self.sizes(symbols)):
                suits &= value.equals(fixed.get(var.name, value))
            with self.f.when(suits):
                call[TAIL_CALLEE] = self.routines.closure(self.context, name)
                call[TAIL_ARGS] = self.f.call("retain", args)
                self._leave(0)

    def _leave(self, result: Like) -> None:
        with self.f.each(self.routine.registers) as index:
            self.f.call("release", self.registers[index])
        self.f.give(result)

    def _set(self, register: int, value: Like) -> None:
        self.f.call("release", self.registers[register])
        self.registers[register] = value

    def _drop(self, values: Sequence[Word]) -> None:
        for value in values:
            self.f.call("release", value)

    def _read(self, operand: vm.Operand) -> Word:
        """A new reference to the operand's value."""
        f, context = self.f, self.context
        match operand:
            case vm.Reg(index):
                return f.call("retain", self.registers[index])
            case vm.Weight(index):
                array = self.routines.exe.constants[index]
                data = context.call[MODEL][state.WEIGHTS] + self.routines.segments.offsets[index]
                return context.tensor(array.dtype.name, array.shape, data)
            case vm.Pack(fields):
                return context.record(Kind.TUPLE, list(map(self._read, fields)))
            case vm.View(source, shape):
                dims = f.stack(len(shape), *self.sizes(shape))
                return f.call("view", context.call, self._read(source), len(shape), dims)
            case vm.Dims(values):
                return context.record(Kind.SHAPE, self.sizes(values))
            case vm.Literal(value):
                return self._literal(value.item() if isinstance(value, np.generic) else value)
        return self.routines.closure(context, operand.name)

    def _literal(self, value: object) -> Word:
        if isinstance(value, float):
            return self.context.record(Kind.REAL, struct.unpack("q", struct.pack("d", value)))
        if isinstance(value, int | sym.SymInt):
            return self.context.record(
                Kind.INTEGER, [value] if isinstance(value, int) else self.sizes([value])
            )
        return self.context.record(Kind.NOTHING if value is None else Kind.TEXT, [])

    def _instruction(self, instruction: vm.Instruction, values: list[Word]) -> None:
        """Carry out `instruction`, and pass on or drop the references in `values`."""
        f, context, call = self.f, self.context, self.context.call
        match instruction:
            case vm.Run(targets, segment):
                outputs = self.routines.segments.run(context, self.sizes, segment, values)
                for target, output in zip(targets, outputs):
                    self._set(target, output)
                self._drop(values)
            case vm.Match():
                self.sizes.match(instruction, values)
                self._drop(values)
            case vm.Return():
                self._leave(values[0])
            case vm.Move(target):
                self._set(target, values[0])
            case vm.Release(dead):
                for register in dead:
                    self._set(register, 0)
            case vm.Jump(to):
                stays = f.call("truth", call, values[0]) if values else f.word(0)
                self._drop(values)
                with f.when(stays.equals(0)):
                    f.jump(f"pc{to}")
            case vm.Item(target, _, index):
                self._set(target, f.call("item", call, values[0], index))
                self._drop(values)
            case vm.Invoke(tail=True):
                call[TAIL_CALLEE], call[TAIL_ARGS] = values[0], context.record(Kind.TUPLE, values[1:])
                self._leave(0)
            case vm.Invoke(target):
                self._set(target, f.call("invoke", call, values[0], context.record(Kind.TUPLE, values[1:])))
            case vm.Close(target, function, _, symbols):
                entries = [context.record(Kind.SHAPE, self.sizes(symbols)), *values]
                self._set(target, self.routines.closure(context, function, entries))
            case vm.Builtin(target, "assert_op", args):
                text = args[1].value if isinstance(args[1], vm.Literal) else ""
                failed = f.call("truth", call, values[0]).equals(0)
                context.fail_if(failed, Status.FAILED, literal(text or "an assertion failed"))
                self._set(target, context.record(Kind.TUPLE, []))
                self._drop(values)
            case vm.Builtin(target, name, _, attrs):
                self._set(target, BUILTINS[name](context, attrs, *values))
                self._drop(values)
            case _:
                raise UnsupportedError(
                    f"the instruction {type(instruction).__name__} cannot be exported to C"
                )
