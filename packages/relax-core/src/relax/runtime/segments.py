"""Gathering consecutive kernel calls into a segment, and placing their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from relax import dtypes, ir, sym, te, tir
from relax.runtime.program import Operand, Place, Run, Segment, Step, Weight
from relax.sym import Dim


@dataclass(eq=False)
class Storage:
    """The memory that a kernel writes. It lies in the arena unless something outside the segment needs it."""

    owner: OpenSegment
    ty: ir.TensorType
    wish: int
    """The slot that memory planning proposed, or -1."""
    first: int
    last: int
    register: int | None = None


@dataclass(frozen=True)
class Buffer:
    """A kernel's argument before it is placed. `source` is None for workspace."""

    source: Storage | Operand | None
    shape: tuple[Dim, ...]
    dtype: str


def _bytes(shape: Sequence[Dim], dtype: str | None) -> Dim:
    return sym.product(shape) * dtypes.itemsize(dtype or "")


class OpenSegment:
    """A segment under construction. It is finished once its whole function is known."""

    def __init__(self) -> None:
        self.guards: dict[sym.Cond, te.Guard] = {}
        self.steps: list[tuple[Step, list[Buffer]]] = []
        self.storages: list[Storage] = []

    def new_storage(self, ty: ir.TensorType, wish: int) -> Storage:
        self.storages.append(Storage(self, ty, wish, len(self.steps), len(self.steps)))
        return self.storages[-1]

    def add(self, step: Step, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if isinstance(buffer.source, Storage):
                buffer.source.last = len(self.steps)
        self.steps.append((step, buffers))

    def finish(self) -> Run:
        escaping = [storage for storage in self.storages if storage.register is not None]
        places = {storage: ("output", index) for index, storage in enumerate(escaping)}
        tenants: list[dict[Dim, None]] = []
        current: dict[object, tuple[int, int]] = {}

        def slot(wish: object, first: int, last: int, size: Dim) -> int:
            # A plan is followed only where it is safe, since a later pass may have outdated it.
            index, busy_until = current.get(wish, (-1, first))
            if wish == -1 or busy_until >= first:
                index = len(tenants)
                tenants.append({})
            current[wish] = index, last
            tenants[index][size] = None
            return index

        for storage in self.storages:
            if storage.register is None:
                size = _bytes(storage.ty.known or (), storage.ty.dtype)
                places[storage] = "slot", slot(storage.wish, storage.first, storage.last, size)
        inputs: dict[Operand, ir.TensorType] = {}
        numbers: dict[Operand, int] = {}
        steps = []
        for time, (step, buffers) in enumerate(self.steps):
            placed = []
            for position, buffer in enumerate(buffers):
                source = buffer.source
                if source is None:
                    wish = "workspace", position - step.inputs - step.outputs
                    where = "slot", slot(wish, time, time, _bytes(buffer.shape, buffer.dtype))
                elif isinstance(source, Storage):
                    where = places[source]
                elif isinstance(source, Weight):
                    where = "constant", source.index
                else:
                    inputs.setdefault(source, ir.TensorType(buffer.shape, buffer.dtype))
                    where = "input", numbers.setdefault(source, len(numbers))
                placed.append(Place(*where, buffer.shape, buffer.dtype))
            steps.append(replace(step, buffers=tuple(placed)))
        dims = {
            dim
            for step in steps
            for dim in (
                *step.scalars,
                step.flops,
                step.traffic,
                *(d for place in step.buffers for d in place.shape),
            )
        }
        symbols = sym.free_vars(*dims).union(
            *(cond.vars for cond in self.guards), *(s.ty.symbols for s in escaping)
        )
        segment = Segment(
            tuple(sorted(symbols - {tir.THREADS}, key=lambda var: var.key)),
            tuple(self.guards.values()),
            tuple(inputs.values()),
            tuple(storage.ty for storage in escaping),
            tuple(sym.maximum(*sizes) for sizes in tenants),
            tuple(steps),
        )
        return Run(tuple(s.register for s in escaping if s.register is not None), segment, tuple(inputs))
