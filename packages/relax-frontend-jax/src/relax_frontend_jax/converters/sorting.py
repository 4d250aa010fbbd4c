"""Sorting by a region that compares two entries, and taking the largest entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relax import dtypes, op, sym, te, tir
from relax.op.authoring import replace_at, sorting_order
from relax.sym import Dim
from relax_frontend_jax.converters.formulas import in_total_order, scalar_function
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node


@converts("sort")
def _sort(importer: Importer, node: Node, *operands: Imported) -> Any:
    """All operands are put into one order. The region is given two entries of each to compare."""
    shape = operands[0].shape
    if sym.same(sym.product(shape), 0):
        return list(operands)
    axis, compare = node.attrs.get("dimension", -1) % len(shape), scalar_function(importer, node.regions[0])

    def sort(inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
        def is_before(b: tir.Builder, row: Sequence[Dim], *positions: tir.Expr) -> tir.Expr:
            return compare(*(b.let(x[(*row[:axis], k, *row[axis:])]) for x in inputs for k in positions))[0]

        order = sorting_order(replace_at(shape, axis), shape[axis], is_before)

        def in_order(x: te.Tensor) -> te.Tensor:
            def element(*i: Dim) -> tir.Expr:
                source = order[(*replace_at(i, axis), i[axis])]
                return x[replace_at(i, axis, tir.as_index(source))]

            return te.compute(shape, element)

        return list(map(in_order, inputs))

    return importer.builder.emit_te(sort, importer.of_one_shape(operands))


@converts("chlo.top_k", "mhlo.topk", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def _top_k(importer: Importer, node: Node, x: Imported, *given: Imported) -> list[Any]:
    builder, data, index_dtype = importer.builder, importer.whole(x), node.results[1].dtype
    count = importer.dims(given[0])[0] if given else node.attrs["k"]
    if not dtypes.is_float(x.dtype):
        return list(builder.emit(op.topk(data, count, dtype=index_dtype)))

    # To XLA, 0 is larger than -0, and a NaN with a sign, such as x86 makes of 0 / 0, is the smallest of all.
    # So the floats become integers that have that order, and the largest of those become floats again.
    def keys(data: te.Tensor) -> te.Tensor:
        return te.elementwise(in_total_order, data)

    def values(keys: te.Tensor) -> te.Tensor:
        return te.elementwise(lambda key: tir.reinterpret(in_total_order(key), x.dtype), keys)

    largest, indices = builder.emit(op.topk(builder.emit_te(keys, data), count, dtype=index_dtype))
    return [builder.emit_te(values, largest), indices]
