"""`reduce`, which combines elements by a *region*: a small function on scalars.

A region that is one known operation, such as a sum, becomes our operator. Any other becomes loops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relax import dtypes, op, te, tir
from relax.sym import Dim
from relax_frontend_jax.converters.formulas import scalar_function
from relax_frontend_jax.converters.shapes import scalar_operand, scalar_value
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node
from relax_frontend_jax.tensors import Tensor

_KINDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_KINDS_OF_BOOLEANS = {
    **dict.fromkeys(["or", "add", "maximum"], "max"),
    **dict.fromkeys(["and", "multiply", "minimum"], "min"),
}
_COMBINING = {"sum": op.add, "prod": op.multiply, "max": op.maximum, "min": op.minimum}


def reduction_kind(node: Node) -> str | None:
    """Which of our reductions the node's region is, if it is one: "sum", "prod", "max" or "min"."""
    region = node.regions[0]
    if len(region.nodes) != 1 or len(region.arguments) != 2 or node.operands[0].dtype != node.dtype:
        return None
    (only,) = region.nodes
    if set(only.operands) != set(region.arguments) or only.results != region.results:
        return None
    return (_KINDS_OF_BOOLEANS if node.dtype == "bool" else _KINDS).get(only.name)


def is_identity(kind: str, start: Tensor) -> bool:
    """Whether the value that a reduction starts from leaves its result as it is, as 0 does for a sum."""
    identities = {"sum": 0, "prod": 1, "max": dtypes.lowest(start.dtype), "min": dtypes.highest(start.dtype)}
    return start.number == identities[kind]


def reduced_in_loops(
    combine: Callable[..., list[tir.Expr]],
    starts: Sequence[tir.Expr],
    shape: Sequence[Dim],
    window: Sequence[Dim],
    terms: Callable[[Sequence[Dim], Sequence[Dim]], Sequence[tir.Expr]],
) -> tuple[te.Tensor, ...]:
    """A tensor for each of `starts`. An argmax, for one, reduces the values and their positions together.

    parallel for i in shape:
        totals = starts
        for k in window:
            totals = combine(*totals, *terms(i, k))
    """

    def write(b: tir.Builder, *outputs: te.Tensor) -> None:
        with b.parallel(shape) as i:
            totals = [b.declare(start, "total") for start in starts]
            with b.grid(window) as k:
                given = [b.let(term.astype(total.dtype)) for term, total in zip(terms(i, k), totals)]
                # Each new total may read all the old ones, so all are computed before any is assigned.
                following = [b.declare(value) for value in combine(*totals, *given)]
                for total, value in zip(totals, following):
                    b.assign(total, value)
            for output, total in zip(outputs, totals):
                b.store(output, i, total)

    return te.extern([(shape, start.dtype) for start in starts], write, "reduce")


@converts("reduce")
def _reduce(importer: Importer, node: Node, *operands: Imported) -> Any:
    """The operands are the tensors to reduce, and then the value that each starts from."""
    count, axes = len(node.results), sorted(node.attrs["dimensions"])
    inputs, starts = importer.of_one_shape(operands[:count]), operands[count:]
    kept = [axis for axis in range(len(inputs[0].shape)) if axis not in axes]
    shape = tuple(inputs[0].shape[axis] for axis in kept)
    if kind := reduction_kind(node):
        total = getattr(op, kind)(inputs[0], axes, keepdims=True) if axes else inputs[0]
        if not is_identity(kind, start := importer.tensor(starts[0])):
            total = _COMBINING[kind](total, start.whole)
        return Tensor(total, shape, dropped=tuple(axes)) if shape else op.reshape(total, ())
    combine = scalar_function(importer, node.regions[0])

    def reduce(inputs: Sequence[te.Tensor], starts: Sequence[Any]) -> tuple[te.Tensor, ...]:
        def terms(i: Sequence[Dim], k: Sequence[Dim]) -> list[tir.Expr]:
            at = dict(zip([*kept, *axes], [*i, *k]))
            return [x[tuple(at[axis] for axis in sorted(at))] for x in inputs]

        window = [inputs[0].shape[axis] for axis in axes]
        return reduced_in_loops(combine, list(map(scalar_value, starts)), shape, window, terms)

    scalars = [scalar_operand(importer, start) for start in starts]
    return importer.builder.emit_te(reduce, inputs, scalars)
