"""A kernel as a function: tensor expressions with their inputs, outputs and symbols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from relax import sym, tir
from relax.errors import DTypeError, IRError, ShapeError
from relax.printable import Printable
from relax.sym import Dim
from relax.te.fingerprint import fingerprint
from relax.te.guards import Guard, require
from relax.te.tensor import Computed, Loops, Tensor, Written, compute, stages, symbols_of


@dataclass(frozen=True, eq=False)
class PrimFunc(Printable):
    """A pure function from `inputs` to `outputs`.

    A symbol that is a whole dimension of an input or output takes its value from there. The others
    are `scalars`, which `call_tir` passes as `tir_vars`.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scalars: tuple[sym.Var, ...] = ()
    guards: tuple[Guard, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    blocks: Mapping[str, str] = field(default_factory=dict)
    """For the name of each `T.block` in the source, that of the buffer which it writes."""
    loop_orders: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    """For the name of each buffer, the axis that each loop around its formula ran over in the source.

    The buffer's dimensions count first, and then the axes of its reduction. None is a loop of one iteration.
    """

    @staticmethod
    def of(
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        guards: Sequence[Guard] = (),
        attrs: Mapping[str, Any] | None = None,
    ) -> PrimFunc:
        """The function that computes `outputs`, with its scalars worked out."""
        results: list[Tensor] = []
        for tensor in outputs:  # each output needs memory of its own
            shared = tensor in results or tensor in inputs
            results.append(compute(tensor.shape, tensor, "copy") if shared else tensor)
        used = set().union(*(guard.cond.vars for guard in guards), *map(symbols_of, inputs))
        orders: dict[str, tuple[int | None, ...]] = {}
        for tensor in stages(results):
            orders.pop(tensor.name, None)  # a name stands for the last stage that has it
            if isinstance(tensor, Computed) and tensor.loop_order:
                orders[tensor.name] = tensor.loop_order
            if type(tensor) is Tensor and tensor not in inputs:
                raise IRError(f"the kernel reads {tensor.name}, which is not among its inputs")
            used |= symbols_of(tensor)
        # A symbol that is a whole dimension gets its value from that tensor.
        used -= {dim for tensor in (*inputs, *results) for dim in tensor.shape if isinstance(dim, sym.Var)}
        scalars = tuple(sorted(used, key=lambda var: var.key))
        guards = tuple(dict.fromkeys(guards))
        return PrimFunc(tuple(inputs), tuple(results), scalars, guards, dict(attrs or {}), loop_orders=orders)

    @cached_property
    def symbols(self) -> tuple[sym.Var, ...]:
        """All symbols, in a fixed order."""
        dims = [dim for tensor in (*self.inputs, *self.outputs) for dim in tensor.shape]
        return tuple(dict.fromkeys([*(dim for dim in dims if isinstance(dim, sym.Var)), *self.scalars]))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for functions that differ only in names."""
        return fingerprint(self)

    @property
    def schedule(self) -> tuple[str, ...]:
        """The steps that `tir.Schedule` recorded. They say how the formulas run, and change no result."""
        return tuple(self.attrs.get("schedule", ()))

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        return replace(self, attrs={**self.attrs, key: value})

    def bind(self, shapes: Sequence[Sequence[Dim]], scalars: Sequence[Dim] = ()) -> dict[sym.Var, Dim]:
        """The value of each symbol, for a call whose inputs and outputs have `shapes`."""
        tensors = (*self.inputs, *self.outputs)
        if len(shapes) != len(tensors):
            raise IRError(f"the kernel has {len(tensors)} inputs and outputs, but is given {len(shapes)}")
        if len(scalars) != len(self.scalars):
            raise IRError(f"the kernel needs tir_vars for {self.scalars}, but is given {len(scalars)}")
        values: dict[sym.Var, Dim] = dict(zip(self.scalars, scalars))
        for tensor, shape in zip(tensors, shapes):
            for declared, given in zip(tensor.shape, shape):
                if isinstance(declared, sym.Var):
                    values.setdefault(declared, given)
        # Only now are all symbols known, so that dimensions such as `n + 1` can be checked.
        for tensor, shape in zip(tensors, shapes):
            expected = tuple(sym.substitute(dim, values) for dim in tensor.shape)
            if expected != tuple(shape):
                message = f"the kernel's {tensor.name} has the shape {expected}, but is given {tuple(shape)}"
                if len(expected) != len(shape):
                    raise ShapeError(message)
                require(sym.all_of(map(sym.equal, expected, shape)), message)
        for var, value in values.items():
            if not var.signed and not sym.nonnegative(value):
                require(value >= 0, f"the kernel's size {var} is given the negative value {value}")
        for guard in self.guards:
            require(sym.substitute_cond(guard.cond, values), guard.message)
        return values

    def apply(
        self, inputs: Sequence[Tensor], out_shapes: Sequence[Sequence[Dim]], scalars: Sequence[Dim] = ()
    ) -> tuple[Tensor, ...]:
        """The outputs as tensor expressions of `inputs`."""
        values = self.bind([*(tensor.shape for tensor in inputs), *out_shapes], scalars)
        for declared, given in zip(self.inputs, inputs):
            if declared.dtype != given.dtype:
                raise DTypeError(
                    f"the kernel's {declared.name} is {declared.dtype}, but is given {given.dtype}"
                )
        return rebuild(self.outputs, dict(zip(self.inputs, inputs)), values)


def rebuild(
    outputs: Sequence[Tensor], tensors: Mapping[Tensor, Tensor], values: Mapping[sym.Var, Dim]
) -> tuple[Tensor, ...]:
    """A copy of `outputs`, with some of the tensors and symbols that they use replaced."""
    images: dict[Any, Any] = dict(tensors)
    for tensor in stages(outputs, beyond=tensors):
        if tensor in images:
            continue
        rewriter = tir.Rewriter(values, images)
        if isinstance(tensor, Computed):
            axes = tuple(map(rewriter.bind, tensor.axes))
            images[tensor] = Computed(axes, rewriter(tensor.body), tensor.name, tensor.inline)
        elif isinstance(tensor, Written):
            loops = Loops()
            loops.outputs = tuple(
                Written(tuple(map(rewriter.dim, old.shape)), old.dtype, old.name, loops)
                for old in tensor.loops.outputs
            )
            images.update(zip(tensor.loops.outputs, loops.outputs))
            loops.body = rewriter.body(tensor.loops.body)
        else:
            images[tensor] = tensor
    return tuple(images[tensor] for tensor in outputs)
