"""Calls that skip the interpreter.

A function without control flow checks its inputs, runs one segment, and returns what that made. All but the
run depends on the inputs' shapes alone, so it is done once for each set of shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relax import dtypes, ir, sym
from relax.runtime import program as vm
from relax.runtime.matching import match
from relax.runtime.sizes import REMEMBERED, Sizes
from relax.runtime.target import Runner
from relax.runtime.values import ShapeTuple
from relax.runtime.writable import check_writable

_Shortcut = Callable[[Sequence[Any]], list[Any]]


def _positions(operands: Sequence[vm.Operand], registers: Sequence[int]) -> list[int] | None:
    found = [registers.index(op.index) for op in operands if isinstance(op, vm.Reg) and op.index in registers]
    return found if len(found) == len(operands) else None


def _is_number(ty: ir.Type) -> bool:
    return isinstance(ty, ir.PrimType) and ty.dtype == "int64"


def _needs_no_conversion(arg: Any, ty: ir.Type) -> bool:
    if type(arg) is int or not isinstance(ty, ir.TensorType):
        return type(arg) is int and _is_number(ty) and -(1 << 63) <= arg < 1 << 63
    return bool(arg.flags.c_contiguous and arg.dtype == dtypes.to_numpy(ty.dtype or ""))


class DirectCall:
    """Given arguments, it returns the list of the results, or None to leave the call to the VM.

    `version` gives the call that is specialised for some values of the symbols, if there is one.
    """

    def __init__(
        self,
        routine: vm.Routine,
        runner: Runner,
        sizes: Callable[[vm.Segment, dict[sym.Var, int]], Sizes],
        version: Callable[[dict[sym.Var, int]], DirectCall | None],
    ) -> None:
        self._version = version
        self._routine, self._runner, self._sizes = routine, runner, sizes
        self._known: dict[Any, _Shortcut] = {}
        self._run: vm.Run | None = None
        code = [part for part in routine.code if not isinstance(part, vm.Release)]
        if (
            len(code) < 3
            or not isinstance(run := code[-2], vm.Run)
            or not isinstance(end := code[-1], vm.Return)
        ):
            return
        self._checks = [part for part in code[:-2] if isinstance(part, vm.Match)]
        of_shapes = all(isinstance(source, vm.Dims) for check in self._checks[1:] for source in check.sources)
        numbers = {index for index, ty in enumerate(routine.params) if _is_number(ty)}
        tensors = all(_is_number(ty) or (isinstance(ty, ir.TensorType) and ty.dtype) for ty in routine.params)
        tensors &= isinstance(routine.result, ir.TupleType) == isinstance(end.source, vm.Pack)
        results = end.source.fields if isinstance(end.source, vm.Pack) else (end.source,)
        inputs = _positions(run.args, range(len(routine.params)))
        outputs = _positions(results, [*run.targets, *routine.written])
        tensors &= numbers.isdisjoint(inputs or ())
        plain = len(self._checks) == len(code) - 2 and of_shapes and tensors and runner.is_tensor(np.empty(0))
        if plain and inputs is not None and outputs is not None and len(set(outputs)) == len(outputs):
            self._run, self._inputs, self._outputs = run, inputs, outputs
            # Of many parameters with one type, such as the caches of layers, one is matched for all.
            firsts: dict[ir.Type, int] = {}
            self._leaders = [firsts.setdefault(ty, index) for index, ty in enumerate(routine.params)]
            self._distinct = list(firsts.values())
            labels = tuple(self._checks[0].labels[index] for index in self._distinct)
            self._entry = replace(self._checks[0], types=tuple(firsts), labels=labels)

    def __call__(self, args: Sequence[Any]) -> list[Any] | None:
        forms: list[Any] = []
        for arg in args:
            if type(arg) is np.ndarray:
                forms.append((arg.shape, arg.strides, arg.dtype))
            elif type(arg) is int:
                forms.append(arg)
            else:
                return None
        shortcut = self._known.get(key := tuple(forms)) or self._prepare(key, args)
        return None if shortcut is None else shortcut(args)

    def _prepare(self, key: tuple[Any, ...], args: Sequence[Any]) -> _Shortcut | None:
        if self._run is None or len(args) != len(self._routine.params):
            return None
        distinct = [args[index] for index in self._distinct]
        if not all(map(_needs_no_conversion, distinct, self._entry.types)):
            return None
        symbols: dict[sym.Var, int] = {}
        if tuple([key[leader] for leader in self._leaders]) == key:
            match(self._entry, distinct, symbols, self._runner)
        elif all(map(_needs_no_conversion, args, self._routine.params)):
            match(self._checks[0], args, symbols, self._runner)
        else:
            return None
        version = self._version(symbols)
        shortcut = version._prepare(key, args) if version else self._shortcut(self._run, symbols)
        if len(self._known) >= REMEMBERED:
            self._known = {}
        if shortcut is not None:
            self._known[key] = shortcut
        return shortcut

    def _shortcut(self, instruction: vm.Run, symbols: dict[sym.Var, int]) -> _Shortcut:
        for check in self._checks[1:]:
            dims = [source.values for source in check.sources if isinstance(source, vm.Dims)]
            match(
                check,
                [ShapeTuple(sym.evaluate(dim, symbols) for dim in shape) for shape in dims],
                symbols,
                self._runner,
            )
        run = self._runner.shortcut(instruction.segment, self._sizes(instruction.segment, symbols))
        routine, inputs, outputs, written = self._routine, self._inputs, self._outputs, self._routine.written

        def reordered(args: Sequence[Any]) -> list[Any]:
            if written:
                check_writable(routine, args, args)
            results = run([args[position] for position in inputs])
            results += [args[position] for position in written]
            return [results[position] for position in outputs]

        in_order = [inputs, outputs] == [
            list(range(len(part))) for part in (routine.params, instruction.targets)
        ]
        return run if in_order and not written else reordered
