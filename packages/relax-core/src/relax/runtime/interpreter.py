"""Running routines. Each instruction is made into a Python closure once, since loops repeat them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from relax import dtypes, sym
from relax.errors import ExecutionError, InputError
from relax.runtime import builtins
from relax.runtime import program as vm
from relax.runtime.matching import matcher
from relax.runtime.target import Runner
from relax.runtime.values import Closure, ShapeTuple, truth

if TYPE_CHECKING:
    from relax.runtime.vm import VirtualMachine

_DEEPEST = 1_000_000
"""How deep calls may nest, so that endless recursion is an error before memory runs out."""

_Symbols: TypeAlias = dict[sym.Var, int]
_Reader: TypeAlias = Callable[[list[Any], _Symbols], Any]
_Action: TypeAlias = "Callable[[list[Any], _Symbols, VirtualMachine], Any]"
"""Carries out an instruction. It gives None to go on, a position to jump to, or a `_Call` or a `_Return`."""


class _Call(tuple[Closure, list[Any], int | None]):
    """A callee, its arguments, and the register for its result, which a tail call does not have."""


class _Return(tuple[Any]):
    """A routine's result."""


def _numbers(dims: Sequence[sym.Dim]) -> Callable[[_Symbols], tuple[int, ...]]:
    needed = list(sym.free_vars(*dims))
    evaluate = sym.compile_function(needed, dims)
    return lambda symbols: evaluate(*[symbols[var] for var in needed])


class Interpreter:
    """Runs the routines of one executable. It holds no reference to its VM, which can so be freed at once."""

    def __init__(self, routines: dict[str, vm.Routine], runner: Runner) -> None:
        self.routines, self.runner = routines, runner
        self._prepared: dict[str, tuple[list[_Action], int, int]] = {}

    def run(self, machine: VirtualMachine, callee: Closure, args: Sequence[Any]) -> Any:
        """Call a closure on values of the VM. Nested calls use a stack of our own."""
        code, registers, symbols = self._enter(callee, args)
        stack: list[tuple[list[_Action], list[Any], _Symbols, int, int]] = []
        position = 0
        while True:
            outcome = code[position](registers, symbols, machine)
            position += 1
            if outcome is None:
                continue
            if type(outcome) is int:
                position = outcome
            elif type(outcome) is _Call:
                callee, args, target = outcome
                if target is not None:
                    stack.append((code, registers, symbols, position, target))
                    if len(stack) > _DEEPEST:
                        raise ExecutionError(f"calls nest more than {_DEEPEST:,} deep in '{callee.function}'")
                code, registers, symbols = self._enter(callee, args)
                position, args = 0, ()  # so that a released argument is freed
            elif stack:
                code, registers, symbols, position, target = stack.pop()
                registers[target] = outcome[0]
            else:
                return outcome[0]

    def _enter(self, callee: Closure, args: Sequence[Any]) -> tuple[list[_Action], list[Any], _Symbols]:
        name = callee.function
        if name not in self._prepared:
            if name not in self.routines:
                raise InputError(f"the closure of '{name}' belongs to another executable")
            routine = self.routines[name]
            self._prepared[name] = (
                list(map(self._action, routine.code)),
                len(routine.params),
                routine.registers,
            )
        code, arity, size = self._prepared[name]
        if len(args) + len(callee.last) != arity:
            raise InputError(f"'{name}' cannot be called with {len(args)} arguments here")
        registers = [*args, *callee.last, *callee.captured]
        if callee.symbols is not None:
            registers.append(replace(callee, last=()) if callee.last else callee)
        registers += [None] * (size - len(registers))
        return code, registers, dict(callee.symbols or ())

    def _reader(self, operand: vm.Operand) -> _Reader:
        value: Any
        match operand:
            case vm.Reg(index):
                return lambda registers, symbols: registers[index]
            case vm.Pack(fields):
                return self._readers(fields)
            case vm.View(source, shape):
                read, sizes = self._reader(source), _numbers(shape)
                return lambda registers, symbols: read(registers, symbols).reshape(sizes(symbols))
            case vm.Dims(values):
                sizes = _numbers(values)
                return lambda registers, symbols: ShapeTuple(sizes(symbols))
            case vm.Literal(sym.SymInt() as dim):
                sizes = _numbers([dim])
                return lambda registers, symbols: sizes(symbols)[0]
            case vm.FunctionRef(name, True):
                return lambda registers, symbols: builtins.get_global_func(name)
            case vm.FunctionRef(name):
                value = Closure(name)
            case vm.Weight(index):
                value = self.runner.constants[index]
            case _:
                value = operand.value
        return lambda registers, symbols: value

    def _readers(self, operands: Sequence[vm.Operand]) -> _Reader:
        """Reads all of `operands` into a tuple."""
        indices = [operand.index for operand in operands if isinstance(operand, vm.Reg)]
        if len(indices) == len(operands) > 1:
            pick = itemgetter(*indices)
            return lambda registers, symbols: pick(registers)
        readers = list(map(self._reader, operands))
        return lambda registers, symbols: tuple([read(registers, symbols) for read in readers])

    def _action(self, instruction: vm.Instruction) -> _Action:
        runner, operands = self.runner, vm.operands_of(instruction)
        read, first = self._readers(operands), self._reader(operands[0] if operands else vm.Literal(False))
        match instruction:
            case vm.Run():
                return _kernels(instruction, read, runner)
            case vm.Match():
                check = matcher(instruction, runner)
                return lambda registers, symbols, machine: check(read(registers, symbols), symbols)
            case vm.Return():
                return lambda registers, symbols, machine: _Return(read(registers, symbols))
            case vm.Jump(to, None):
                return lambda registers, symbols, machine: to
            case vm.Jump(to):
                return lambda registers, symbols, machine: (
                    None if truth(first(registers, symbols), runner) else to
                )
            case vm.Invoke():
                return _invocation(instruction, read)
            case vm.Release(dead):

                def release(registers: list[Any], symbols: _Symbols, machine: VirtualMachine) -> None:
                    for register in dead:
                        registers[register] = None

                return release
        compute, target = _computation(instruction), instruction.target

        def assign(registers: list[Any], symbols: _Symbols, machine: VirtualMachine) -> None:
            registers[target] = compute(read(registers, symbols), symbols, machine)

        return assign


def _kernels(instruction: vm.Run, read: _Reader, runner: Runner) -> _Action:
    segment, targets = instruction.segment, instruction.targets
    small = [(i, dtypes.to_numpy(ty.dtype or "")) for i, ty in enumerate(segment.inputs) if ty.ndim <= 1]

    def action(registers: list[Any], symbols: _Symbols, machine: VirtualMachine) -> None:
        sizes = machine.sizes(segment, symbols)
        inputs = list(read(registers, symbols))
        for position, dtype in small:  # a kernel takes a number or a shape as a tensor
            if not runner.is_tensor(inputs[position]):
                inputs[position] = runner.to_device(np.array(inputs[position], dtype))
        for target, output in zip(targets, runner.run(segment, inputs, sizes, machine.observer)):
            registers[target] = output

    return action


def _invocation(instruction: vm.Invoke, read: _Reader) -> _Action:
    target = None if instruction.tail else instruction.target

    def action(registers: list[Any], symbols: _Symbols, machine: VirtualMachine) -> Any:
        callee, *args = read(registers, symbols)
        if isinstance(callee, Closure):
            return _Call((callee, args, target))
        registers[instruction.target] = result = machine.invoke(callee, args)
        return _Return((result,)) if target is None else None

    return action


def _item(whole: Any, index: int) -> Any:
    if not isinstance(whole, tuple) or not -len(whole) <= index < len(whole):
        raise ExecutionError(f"a value of type {type(whole).__name__} has no entry {index}")
    return whole[index]


def _computation(instruction: vm.Instruction) -> Callable[[tuple[Any, ...], _Symbols, VirtualMachine], Any]:
    """The value that an instruction puts in its register, from its operands."""
    match instruction:
        case vm.Item(_, _, index):
            return lambda values, symbols, machine: _item(values[0], index)
        case vm.Close(_, function, _, captured):
            return lambda values, symbols, machine: Closure(
                function, values, {v: symbols[v] for v in captured}
            )
        case vm.Builtin(_, name, _, attrs, ty):
            builtin = builtins.BUILTINS[name]

            def call(values: tuple[Any, ...], symbols: _Symbols, machine: VirtualMachine) -> Any:
                context = builtins.Context(machine, attrs, ty, symbols)
                if machine.observer is None:
                    return builtin(context, *values)
                return machine.observed(
                    builtin, name, lambda: builtin(context, *values), lambda: list(values)
                )

            return call
    return lambda values, symbols, machine: values[0]
