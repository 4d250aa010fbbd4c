"""What the name of an ONNX value stands for while its graph is imported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relax import dtypes, ir, op
from relax.sym import Dim
from relax_frontend_onnx.element_types import NARROW_BITS


class Symbolic(ir.Expr):
    """A small tensor whose elements are symbolic integers, with 0 and 1 for booleans.

    It is no part of the IR: the builder works with its contents, or else replaces it by operators.
    """

    def __init__(self, contents: NDArray[np.object_], dtype: str) -> None:
        self.contents = contents
        self._ty = ir.TensorType(contents.shape, dtype)


@dataclass(frozen=True)
class Narrow:
    """A tensor of one of the types in `NARROW_BITS`, whose bit patterns are the uint8 tensor `bits`."""

    bits: ir.Expr
    dtype: str

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.bits.shape


@dataclass(frozen=True)
class Labelled(Narrow):
    """A value that kernels see only as numbers, and that gets its `labels` as it leaves the model.

    With the dtype "string", `bits` holds positions among the labels. With "map" it is a sequence of maps:
    `bits` has a row for each, and a column for each label.
    """

    labels: tuple[str | int, ...]


def strings(texts: Sequence[str], shape: Sequence[int]) -> Labelled:
    """A constant tensor of strings."""
    return Labelled(ir.Constant(np.arange(len(texts)).reshape(shape)), "string", tuple(texts))


@dataclass(frozen=True)
class Kind:
    """What is known of a value on import. `dtype` and `dims` are those of the tensors in it."""

    dtype: str
    dims: tuple[Dim | None, ...] | None
    sequence: bool = False
    optional: bool = False
    vacant: bool = False
    """Whether it is known to hold no tensor, so that `dims` says nothing."""

    def __str__(self) -> str:
        what = "sequence" if self.sequence else "tensor"
        return f"{'an optional' if self.optional else 'a'} {what} of {self.dtype}"


@dataclass(frozen=True)
class SequenceValue:
    """An ONNX sequence. `held` is a `Tuple` if the items are known on import, and else a run-time list."""

    kind: Kind
    held: ir.Expr


@dataclass(frozen=True)
class OptionalValue:
    """An ONNX optional.

    If it is known on import whether the value is present, `content` is that value or None. Otherwise `held`
    is the run-time object.
    """

    kind: Kind
    content: Tensor | SequenceValue | None = None
    held: ir.Expr | None = None


Tensor: TypeAlias = ir.Expr | Narrow
Value: TypeAlias = Tensor | SequenceValue | OptionalValue


def as_type(stored: ir.Expr, dtype: str) -> Tensor:
    """The tensor of `dtype` that `stored` holds."""
    return Narrow(stored, dtype) if dtype in NARROW_BITS else stored


def stored(tensor: Tensor) -> ir.Expr:
    """The IR's tensor that holds `tensor`: the inverse of `as_type`."""
    return tensor.bits if isinstance(tensor, Narrow) else tensor


def has_open_rank(value: Value | None) -> bool:
    """Whether `value` is a tensor whose rank is known only at run time."""
    ty = stored(value).ty if isinstance(value, ir.Expr | Narrow) else None
    return isinstance(ty, ir.TensorType) and ty.dims is None


def objects(dims: Any) -> NDArray[np.object_]:
    """An array of symbolic integers, from one or from a list."""
    if isinstance(dims, np.ndarray):
        return dims
    listed = isinstance(dims, list | tuple)
    array = np.empty(len(dims) if listed else 1, object)
    for position, dim in enumerate(dims if listed else [dims]):
        array[position] = dim
    return array if listed else array.reshape(())


def integers(dims: Any, dtype: str = "int64") -> ir.Expr:
    """The tensor with these contents, which is a constant if no symbol is among them."""
    contents = objects(dims)
    if all(isinstance(dim, int) for dim in contents.flat):
        return ir.Constant(contents.astype(np.int64).astype(dtypes.to_numpy(dtype)))
    return Symbolic(contents, dtype)


def contents_of(expr: ir.Expr) -> NDArray[Any] | None:
    """The elements of a tensor, if they are known on import."""
    if isinstance(expr, ir.Constant):
        return expr.data
    return expr.contents if isinstance(expr, Symbolic) else None


def widened(x: ir.Expr) -> ir.Expr:
    """`x` in the type that arithmetic on it is done in: float32 for 16-bit floats."""
    return x.astype(dtypes.arithmetic(x.dtype))


def narrowed(x: ir.Expr, dtype: str) -> ir.Expr:
    """A result that was worked out in a wider type, as `dtype`.

    A cast would round it, and so overflow where ONNX Runtime, which stays in float32 between nodes, does not.
    """
    if x.dtype == dtype:
        return x
    return op.narrowed(x, dtype) if x.dtype == dtypes.arithmetic(dtype) else x.astype(dtype)
