"""Tensors defined by a formula for each element, or by loops."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relax import sym, tir
from relax.errors import IRError, ShapeError
from relax.sym import Dim
from relax.sym.truth import in_formula
from relax.te.reduction import written_reductions
from relax.tir.ops import binary, unary


def _operator(op: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        operands = (other, self) if reflected else (self, other)
        return _broadcasting.elementwise(lambda a, b: binary(op, a, b), *operands, name=op)

    return method


class Tensor(tir.Buffer):
    """A tensor inside a kernel. This base class is an input; Python's operators broadcast."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that this one is computed from."""
        return ()

    def at(self, indices: Sequence[Dim]) -> tir.Expr:
        """The formula for one element."""
        return self[tuple(indices)]

    def __call__(self, *indices: Any) -> tir.Expr:
        return self[indices]

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__, __pow__ = _operator("floordiv"), _operator("floormod"), _operator("pow")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> Tensor:
        return _broadcasting.elementwise(lambda x: unary("neg", x), self, name="negative")

    def __invert__(self) -> Tensor:
        return _broadcasting.elementwise(lambda x: unary("not", x), self, name="not")

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return _broadcasting.elementwise(lambda x: tir.cast(x, dtype), self, name="astype")


def _tensors(buffers: Any) -> tuple[Tensor, ...]:
    return tuple(sorted((b for b in buffers if isinstance(b, Tensor)), key=lambda tensor: tensor.serial))


class Computed(Tensor):
    """A tensor whose element at `axes` is `body`. An `inline` one is never stored if it can be avoided."""

    loop_order: tuple[int | None, ...] | None = None
    """Set if its reduction was written with an axis of length 1, which `body` lacks. See `PrimFunc`."""

    def __init__(self, axes: tuple[sym.Var, ...], body: tir.Expr, name: str, inline: bool = False) -> None:
        super().__init__(tuple(map(tir.extent_of, axes)), body.dtype, name)
        self.axes, self.body, self.inline = axes, body, inline

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return _tensors(self.body.reads)

    def at(self, indices: Sequence[Dim]) -> tir.Expr:
        return tir.substitute(self.body, dict(zip(self.axes, indices)))


@dataclass(eq=False)
class Loops:
    """A loop program that fills `outputs`, for work that has no formula for each element."""

    outputs: tuple[Written, ...] = ()
    body: tir.Body = ()

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return _tensors(set(tir.buffers_of(self.body)) - set(self.outputs))


class Written(Tensor):
    """An output of `Loops`."""

    def __init__(self, shape: Sequence[Dim], dtype: str, name: str, loops: Loops) -> None:
        super().__init__(shape, dtype, name)
        self.loops = loops

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.loops.inputs


class DataSize(sym.Var):
    """A size that is the value of the integer scalar `source`. To later kernels it is just `symbol`."""

    __slots__ = ("source", "symbol")

    def __init__(self, source: Tensor, name: str) -> None:
        super().__init__(name)
        self.source, self.symbol = source, sym.Var(name)


def _shape(shape: Any) -> tuple[Dim, ...]:
    dims = tuple(map(sym.as_dim, (shape,) if isinstance(shape, int | np.integer | sym.SymInt) else shape))
    if any(sym.bounds(dim)[1] < 0 for dim in dims):
        raise ShapeError(f"the shape {dims} has a negative size")
    return dims


def placeholder(shape: Any, dtype: str = "float32", name: str = "placeholder") -> Tensor:
    """An input of a kernel."""
    return Tensor(_shape(shape), dtype, name)


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Any = None,
    *,
    inline: bool = False,
) -> Tensor:
    """The tensor whose element at `indices` is `fcompute(*indices)`, or a list if that gives several.

    `tag` and `attrs` are hints for TVM's schedules. Ours read the formula itself, and ignore them.
    """
    axes = tir.loop_vars(_shape(shape))
    reductions: list[list[sym.Var]] = []
    token, collecting = in_formula.set(True), written_reductions.set(reductions)
    try:
        value = fcompute(*axes)
    except TypeError:
        try:
            inspect.signature(fcompute).bind(*axes)
        except TypeError:
            raise IRError(
                f"the function of '{name}' must take {len(axes)} indices, one for each dimension"
            ) from None
        raise
    finally:
        in_formula.reset(token)
        written_reductions.reset(collecting)
    if isinstance(value, list | tuple):
        return [  # type: ignore[return-value]
            compute(shape, lambda *indices: fcompute(*indices)[k], f"{name}{k}", inline=inline)
            for k in range(len(value))
        ]
    tensor = Computed(axes, value[()] if isinstance(value, Tensor) else tir.as_expr(value), name, inline)
    if len(reductions) == 1 and any(sym.same(axis.extent, 1) for axis in reductions[0]):
        positions = itertools.count(len(axes))
        reduced = [None if sym.same(axis.extent, 1) else next(positions) for axis in reductions[0]]
        tensor.loop_order = (*range(len(axes)), *reduced)
    return tensor


def extern(
    outputs: Sequence[tuple[Sequence[Dim], str]], write: Callable[..., None], name: str = "extern"
) -> tuple[Tensor, ...]:
    """Tensors of the given shapes and types, filled by the loops of `write(builder, *outputs)`.

    The loops may read any tensor, the outputs included, and must write every element that is used
    later. Scratch space of symbolic size is one more output.
    """
    loops = Loops()
    loops.outputs = tuple(Written(_shape(shape), dtype, name, loops) for shape, dtype in outputs)
    builder = tir.Builder()
    write(builder, *loops.outputs)
    loops.body = builder.finish()
    return loops.outputs


def size_from(count: Tensor, name: str = "count") -> sym.Var:
    """A symbol for the value of the scalar `count`, for shapes that depend on data."""
    return DataSize(count.astype("int64"), name)


def scalar(value: tir.Operand, dtype: str | None = None) -> Tensor:
    """A tensor of rank 0."""
    return compute((), lambda: value if dtype is None else tir.cast(value, dtype), "scalar")


def from_dims(values: Sequence[Dim]) -> Tensor:
    """The int64 vector of symbolic integers."""

    def element(i: sym.Var, start: int = 0, stop: int = len(values)) -> tir.Expr:
        # A binary search, since a chain of conditions would nest as deeply as there are values.
        if stop - start <= 1:
            return tir.cast(values[start] if values else 0, "int64")
        middle = (start + stop) // 2
        return tir.select(i < middle, element(i, start, middle), element(i, middle, stop))

    return compute((len(values),), element, "shape")


def symbols_of(tensor: Tensor) -> set[sym.Var]:
    """The size symbols that a tensor's shape and definition mention."""
    found = set(sym.free_vars(*tensor.shape))
    if isinstance(tensor, Computed):
        found |= tensor.body.vars
    elif isinstance(tensor, Written):
        found.update(*(expr.vars for stmt in tir.walk(tensor.loops.body) for expr in stmt.exprs()))
        found.update(*(sym.free_vars(*output.shape) for output in tensor.loops.outputs))
    return set(filter(tir.is_size, found))


def stages(outputs: Sequence[Tensor], beyond: Container[Tensor] = ()) -> list[Tensor]:
    """`outputs` and all that they need, each after its inputs and the sources of its sizes.

    What only the tensors in `beyond` need is left out.
    """
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            if tensor in beyond:
                order.append(tensor)
                continue
            sources = _tensors(var.source for var in symbols_of(tensor) if isinstance(var, DataSize))
            stack += [(tensor, True), *((needed, False) for needed in reversed(sources + tensor.inputs))]
    return order


from relax.te import broadcasting as _broadcasting  # noqa: E402  (it builds on the classes above)
