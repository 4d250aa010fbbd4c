"""Layers with a matrix of weights, in whichever type or format that is held."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from relax import dtypes, formats, ir, op, runtime
from relax.errors import ModelError
from relax.frontend import nn
from relax.runtime import Target
from relax.sym import Dim
from relax.te import Array
from relax_llm.sources.checkpoint import Checkpoint, Stored

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_KINDS = {"bfloat16": "bfloat16", "float16": "float16", "int8": "q8_0", "int4": "q4_0"}
"""How each precision holds weights."""
_DATA_BLOCK = 32
"""How many activations share a scale when they are rounded to 8 bits, as in llama.cpp."""


@dataclass(frozen=True)
class Matrix:
    """Weights with a row for each output. With an axis before those, there is a matrix for each expert."""

    values: Array
    kind: str

    @property
    def is_packed(self) -> bool:
        return self.kind not in _FLOATS

    @staticmethod
    def joined(parts: Sequence[Matrix]) -> Matrix:
        """The rows of all the parts, which are of one kind."""
        if len(parts) == 1:
            return parts[0]
        rows = np.concatenate([part.values for part in parts], -3 if parts[0].is_packed else -2)
        for part in parts:  # the copy replaces them, so their pages of the file need not stay in memory
            runtime.drop_pages(part.values)
        return Matrix(runtime.spilled(rows), parts[0].kind)


@dataclass(frozen=True)
class Arithmetic:
    """How a model's weights are held, and what they are multiplied by."""

    precision: str | None
    rounded_to: frozenset[str]
    """The 16-bit types that activations are rounded to, where they are multiplied by values of that type."""
    cache_dtype: str
    data_block: int | None = _DATA_BLOCK
    """How many activations share a scale in a product with quantised weights. With None, they stay floats."""

    @staticmethod
    def of(checkpoint: Checkpoint, precision: str | None, target: Target) -> Arithmetic:
        """The arithmetic for a checkpoint.

        A GGUF file with narrow weights was narrowed on purpose, so it gets a 16-bit cache and products. Other
        checkpoints compute in float32 unless a precision is given.
        """
        kinds = {tensor.kind for tensor in checkpoint.tensors.values()}
        is_narrow = precision is not None or (checkpoint.is_gguf and kinds != {"float32"})
        if not is_narrow:
            return Arithmetic(precision, frozenset(), "float32")
        return Arithmetic(precision, target.backend.native_products(target) - {"int8"}, "float16")

    @property
    def attention_dtype(self) -> str:
        """The type in which queries meet the cache. A GPU's tensor cores need them in the cache's own."""
        return self.cache_dtype if self.cache_dtype in self.rounded_to else "float32"

    def kind_of(self, tensor: Stored, sensitive: bool = False) -> str:
        """The type or format to hold `tensor` in. A `sensitive` one, as an embedding is, keeps 8 bits."""
        if tensor.kind not in _FLOATS or self.precision is None:
            return "float32" if tensor.kind == "float64" else tensor.kind
        return _KINDS["int8" if sensitive and self.precision == "int4" else self.precision]

    def bytes_of(self, tensor: Stored) -> float:
        if (kind := self.kind_of(tensor)) in _FLOATS:
            return math.prod(tensor.shape) * dtypes.itemsize(kind)
        record = formats.get_format(kind)
        return math.prod(tensor.shape) * record.block_bytes / record.block_size


def converted(name: str, tensor: Stored, kind: str, magnitudes: Array | None = None) -> Matrix:
    """`tensor` in the type or format `kind`.

    `magnitudes` are the typical sizes of what each column is multiplied by. The search for a 4-bit block's
    scale weighs its errors by them.
    """
    values = tensor.read()
    if kind == tensor.kind:
        return Matrix(values, kind)

    def narrowed(rows: Array) -> tuple[Array]:
        # A block's scale is a float16. The comparison is false for NaN too.
        if not np.abs(rows).max() <= float(dtypes.highest(kind if kind in _FLOATS else "float16")):
            raise ModelError(f"the tensor {name!r} has weights that {kind} cannot hold")
        if kind in _FLOATS:
            return (rows.astype(dtypes.to_numpy(kind)),)
        if kind == "q4_0":
            return (
                formats.searched_q4_0(rows, np.ones(rows.shape[1]) if magnitudes is None else magnitudes),
            )
        return (formats.get_format(kind).encode(rows),)

    (narrow,) = formats.by_rows(narrowed, values.reshape(-1, values.shape[-1]))
    runtime.drop_pages(values)
    return Matrix(runtime.spilled(narrow.reshape(*values.shape[:-1], *narrow.shape[1:])), kind)


class Linear(nn.Module):
    """Several projections of one input, with their outputs side by side.

    Neighbours of one kind are a single product, so that the input is read and rounded once.
    """

    def __init__(self, parts: Sequence[Matrix], bias: Array | None, arithmetic: Arithmetic) -> None:
        groups = itertools.groupby(parts, lambda part: part.kind)
        self._matrices = [Matrix.joined(list(group)) for _, group in groups]
        self._bias, self._arithmetic = bias, arithmetic

    def forward(self, x: ir.Expr, expert: Dim | None = None) -> ir.Expr:
        outputs = [self._product(x, matrix, expert) for matrix in self._matrices]
        y = outputs[0] if len(outputs) == 1 else op.concat(outputs, axis=-1)
        return y if self._bias is None else y + ir.Constant(self._bias)

    def _product(self, x: ir.Expr, matrix: Matrix, expert: Dim | None) -> ir.Expr:
        weights: ir.Expr = ir.Constant(matrix.values)
        if expert is not None:
            chosen = op.strided_slice(weights, [0], [expert], [expert + 1], assume_inbound=True)
            weights = op.reshape(chosen, matrix.values.shape[1:])
        if matrix.is_packed:
            return nn.emit(
                op.nn.packed_linear(x, weights, format=matrix.kind, data_block=self._arithmetic.data_block)
            )
        if matrix.kind in self._arithmetic.rounded_to:
            x = op.astype(x, matrix.kind)
        return nn.emit(op.linear(x, weights, out_dtype="float32"))


class Embedding(nn.Module):
    """A row of a table for each index, times `scale`."""

    def __init__(self, table: Matrix, width: int, arithmetic: Arithmetic, scale: float = 1.0) -> None:
        self.rows = len(table.values)
        self._table, self._width, self._arithmetic, self._scale = table, width, arithmetic, scale

    def forward(self, indices: ir.Expr) -> ir.Expr:
        table = ir.Constant(self._table.values)
        if self._table.is_packed:
            rows = op.nn.packed_take(table, indices, format=self._table.kind, width=self._width)
        else:
            rows = op.astype(op.take(table, indices, axis=0), "float32")
        return nn.emit(rows if self._scale == 1 else rows * self._scale)

    def as_output_layer(self) -> Linear:
        """The product with the same table, which is stored once.

        Its input is not rounded. That error would go straight into the logits, and with one row for each text
        the product is limited by the memory's bandwidth anyway.
        """
        return Linear([self._table], None, replace(self._arithmetic, rounded_to=frozenset(), data_block=None))

    def has_table_of(self, other: Embedding) -> bool:
        """Whether the tables are equal. They are compared by rows, so that a difference shows at once."""
        mine, theirs = self._table, other._table
        return mine.kind == theirs.kind and all(map(np.array_equal, mine.values, theirs.values))
