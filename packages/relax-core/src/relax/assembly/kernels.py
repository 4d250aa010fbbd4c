"""Handing kernels to the backend, and collecting the constants that the program needs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from relax import host, ir, sym, te
from relax.op import memory
from relax.profiling.work import work_of
from relax.runtime import Backend, Launch
from relax.runtime.memory import array_identity
from relax.sym import Dim
from relax.te.evaluate import Array

AddKernel: TypeAlias = Callable[[Backend, str, te.PrimFunc, Mapping[int, Array]], Launch]
"""Stands in for `Backend.add_kernel`, to tune the kernel."""


@dataclass(frozen=True)
class Call:
    """A `Launch` in the symbols of its caller, with the work that it does."""

    launch: Launch
    flops: Dim | None
    traffic: Dim | None


class Kernels:
    def __init__(self, mod: ir.IRModule, backend: Backend, add_kernel: AddKernel | None) -> None:
        self.mod, self.backend = mod, backend
        self.constants: list[Array] = []
        self._add_kernel = functools.partial(add_kernel, backend) if add_kernel else backend.add_kernel
        self._numbers: dict[object, tuple[int, Array]] = {}
        self._bare: dict[te.PrimFunc, tuple[te.PrimFunc, Sequence[sym.Var]]] = {}
        self._distinct: dict[str, te.PrimFunc] = {}
        self._work = functools.cache(work_of)

    def weight(self, array: Array) -> host.Weight:
        key = array_identity(array)
        if key not in self._numbers:
            self._numbers[key] = len(self.constants), array  # an identity holds only while its array is alive
            self.constants.append(self.backend.weights.own(array))
        return host.Weight(self._numbers[key][0])

    def _without_names(self, func: te.PrimFunc) -> tuple[te.PrimFunc, Sequence[sym.Var]]:
        if func not in self._bare:
            # Kernels that differ only in names and guards are compiled once. The guards are checked already.
            attrs = {"schedule": func.schedule} if func.schedule else {}
            plain = te.PrimFunc.of(func.inputs, func.outputs, attrs=attrs)
            self._bare[func] = self._distinct.setdefault(plain.fingerprint, plain), plain.symbols
        return self._bare[func]

    def show_shared_constants(self, graphs: Iterable[ir.Function]) -> None:
        """Let the backend see the calls whose constants other kernels use too, so it can store them once."""
        calls, users = [], defaultdict[int, set[te.PrimFunc]](set)
        for seq in (seq for graph in graphs for seq in ir.sequences(graph.seq)):
            for call in (binding.value for binding in seq.bindings):
                if (
                    isinstance(call, ir.Call)
                    and call.op is memory.LAUNCH
                    and isinstance(call.args[0], ir.GlobalVar)
                ):
                    func, _ = self._without_names(self.mod[call.args[0].name_hint])
                    given = enumerate(call.args[1].operands)
                    calls.append((func, {at: x.data for at, x in given if isinstance(x, ir.Constant)}))
                    for array in calls[-1][1].values():
                        users[array.ctypes.data].add(func)
        self.backend.foresee(
            [call for call in calls if any(len(users[array.ctypes.data]) > 1 for array in call[1].values())]
        )

    def call(self, name: str, values: Sequence[Dim], constants: Mapping[int, Array]) -> Call:
        """Compile a call of the module's kernel `name`, whose symbols have `values`."""
        func = self.mod[name]
        bare, own_symbols = self._without_names(func)
        given = dict(zip(func.symbols, values))
        sizes = {theirs: given[ours] for theirs, ours in zip(bare.symbols, own_symbols)}
        launch = self._add_kernel(name, bare, constants)
        scalars, workspace = (
            [sym.substitute(dim, sizes) for dim in dims] for dims in (launch.scalars, launch.workspace)
        )
        return Call(
            Launch(launch.kernel, launch.inputs, scalars, workspace), *self._work(bare).substitute(sizes)
        )
