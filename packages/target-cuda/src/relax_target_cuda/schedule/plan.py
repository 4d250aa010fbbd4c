"""A kernel while it is scheduled: its launches, and what the host prepares for them.

Sizes are symbols, so a schedule often cannot know which of its launches suits a call. It writes them all, and
multiplies the number of blocks of each by a *switch*, a formula of the sizes that comes to 0 or 1. The host
skips a launch of no blocks. `sym.minimum` of switches is their "and", and `1 - switch` is "not".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from relax import sym, te, tir
from relax.lowering import flatten
from relax.sym import Dim
from relax.te import Array
from relax_target_cuda.machine import Machine
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.statements import Phase, Scheduled

_PACKED_AT_ONCE = 1 << 22
"""How many elements of a constant are evaluated at a time. Each temporary then takes up to 32 MB."""


def at_least(value: Dim, least: Dim) -> Dim:
    """The switch that is 1 if `value >= least`."""
    return sym.minimum(sym.maximum(value - least + 1, 0), 1)


@dataclass(frozen=True, eq=False)
class Packed:
    """A kernel's input that is computed from its constants at compile time, such as weights in a new layout.

    `sources` has the position of each constant that `formula` reads. `layout` may rearrange each row of the
    formula's values. Where the last axis of `shape` is longer than the result, it is padded with zeros.
    """

    formula: te.Computed
    sources: dict[te.Tensor, int]
    shape: tuple[int, ...]
    dtype: str
    layout: Callable[[Array], Array] | None

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for two that make the same array of the same constants."""
        return te.PrimFunc.of(list(self.sources), [self.formula]).fingerprint, self.shape, self.layout

    def fill(self, zeros: Array, constants: Mapping[int, Array]) -> None:
        """Write the values into `zeros`, a few rows at a time."""
        given = {tensor: constants[position] for tensor, position in self.sources.items()}
        rows, *others = self.formula.axes
        step = max(_PACKED_AT_ONCE * len(zeros) // int(self.formula.size), 1)
        for first in range(0, len(zeros), step):
            part = zeros[first : first + step]
            row = sym.Var("row", extent=len(part))
            body = tir.substitute(self.formula.body, {rows: first + row})
            (values,) = te.evaluate([te.Computed((row, *others), body, "packed")], given)
            values = (self.layout(values) if self.layout else values).reshape(*part.shape[:-1], -1)
            part[..., : values.shape[-1]] = values


class Plan:
    """Collects the launches of `func`. `constant` has the positions of the inputs whose values are known."""

    def __init__(self, func: te.PrimFunc, constant: frozenset[int], machine: Machine) -> None:
        self.func, self.machine = func, machine
        self._constants = {func.inputs[position]: position for position in sorted(constant)}
        is_formula = isinstance(func.outputs[0], te.Computed)
        self.flat: dict[tir.Buffer, tir.Buffer] = {
            t: tir.Buffer((t.size,), t.dtype, t.name) if is_formula else t for t in func.inputs + func.outputs
        }
        """The buffer that is passed for each tensor. With one axis, it shows which loads are contiguous."""
        self._sizes: dict[sym.Var, Dim] = {var: var for var in (*func.symbols, tir.THREADS)}
        self._inputs: dict[tir.Buffer, int | Packed] = {self.flat[t]: i for i, t in enumerate(func.inputs)}
        self._workspace: list[tir.Buffer] = []
        self._phases: list[Phase] = []
        self._version: Dim = 1

    def size(self, dim: Dim, name: str) -> Dim:
        """`dim`, which is not negative, as a symbol that the host works out once for all threads."""
        if isinstance(dim, int | sym.Var):
            return dim
        value = sym.substitute(dim, self._sizes)
        known = next((var for var, other in self._sizes.items() if other is value), None)
        var = sym.Var(name) if known is None else known
        self._sizes[var] = value
        return var

    def flattened(self, expr: tir.Expr) -> tir.Expr:
        """`expr`, reading the buffers that the kernel is passed."""
        return flatten(expr, self.flat)

    def is_constant(self, tensor: tir.Buffer) -> bool:
        return tensor in self._constants

    def with_transposed_input(self, expr: tir.Expr, position: int) -> tir.Expr:
        """`expr`, where the constant matrix at `position` is from now on passed as its transpose."""
        old = self.func.inputs[position]
        new = te.placeholder(old.shape[::-1], old.dtype, old.name)
        self.flat[new] = self.flat[old]
        self._constants[new] = self._constants.pop(old)
        loads = (node for node in tir.nodes(expr) if isinstance(node, tir.Load) and node.buffer is old)
        return tir.substitute(expr, {load: tir.Load.make(new, load.dims[::-1]) for load in loads})

    @contextmanager
    def version(self, enabled: Dim) -> Iterator[None]:
        """The launches and the workspace that are added inside exist only if the switch `enabled` is 1."""
        self._version = self.size(enabled, "version")
        yield
        self._version = 1

    @contextmanager
    def phase(self, name: str, blocks: Dim, threads: int, **options: Any) -> Iterator[Block]:
        """Add a launch, whose program is written inside. `options` are further fields of its `Phase`."""
        block = Block(threads)
        yield block
        if not sym.same(blocks, 0):
            count, body = self.size(blocks * self._version, "blocks"), block.finish()
            self._phases.append(
                Phase(name, count, threads, block.number, block.thread, block.shared_bytes, body, **options)
            )

    @property
    def last_phase(self) -> int:
        """The position of the launch that was added last."""
        return len(self._phases) - 1

    def scratch(self, size: Dim, dtype: str, name: str) -> tir.Buffer:
        """A buffer in global memory, by which one launch of the kernel passes values to a later one."""
        self._workspace.append(tir.Buffer((size * self._version,), dtype, name))
        return self._workspace[-1]

    def is_known(self, expr: tir.Expr, axes: Sequence[sym.Var]) -> bool:
        """Whether `expr` can be computed at compile time, for all values of `axes`."""
        numbers = [*map(tir.extent_of, axes), *(buffer.size for buffer in expr.reads)]
        return (
            bool(expr.reads)
            and expr.reads <= self._constants.keys()
            and expr.vars <= {*axes, tir.FROM_DATA}
            and all(isinstance(number, int) and number > 0 for number in numbers)
            and not any(map(tir.can_fail, tir.nodes(expr)))
        )

    def pack(
        self,
        expr: tir.Expr,
        axes: Sequence[sym.Var],
        shape: Sequence[Dim],
        dtype: str | None = None,
        layout: Callable[[Array], Array] | None = None,
    ) -> tir.Buffer:
        """A new input that holds `expr`, which `is_known`, for all values of `axes`. See `Packed`."""
        buffer = tir.Buffer(shape, dtype or expr.dtype, "packed")
        sources = {tensor: position for tensor, position in self._constants.items() if tensor in expr.reads}
        formula = te.Computed(tuple(axes), expr, "packed")
        self._inputs[buffer] = Packed(formula, sources, tuple(map(int, shape)), buffer.dtype, layout)
        return buffer

    def finish(self, schedule: str) -> tuple[Scheduled, list[int | Packed]]:
        """The kernel, and what to pass for each of its inputs. One that no launch reads is left out."""
        used = {buffer for phase in self._phases for buffer in tir.buffers_of(phase.body)}
        inputs = {buffer: source for buffer, source in self._inputs.items() if buffer in used}
        outputs = tuple(self.flat[tensor] for tensor in self.func.outputs)
        kernel = Scheduled(
            tuple(inputs), outputs, tuple(self._workspace), self._sizes, tuple(self._phases), schedule
        )
        return kernel, list(inputs.values())
