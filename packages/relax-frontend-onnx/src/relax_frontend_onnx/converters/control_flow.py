"""If, Loop and Scan."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx

from relax import ir, op, sym
from relax.errors import DTypeError, ModelError, UnsupportedError
from relax.ir import Expr
from relax.op.definition import normalize_axis
from relax_frontend_onnx import control
from relax_frontend_onnx.kinds import NO_ITEMS, inserted, stacked
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import Ints, converter
from relax_frontend_onnx.values import Narrow, SequenceValue, Value, as_type, integers, stored


def _condition(value: Value) -> Expr:
    if not isinstance(value, Expr) or value.dtype != "bool":
        raise DTypeError("a condition must be a tensor of bool")
    result: Expr = op.reshape(value, ())
    return result


def collected(node: Node, sequences: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
    """Each sequence with one more row."""
    if len(rows) != len(sequences):
        raise ModelError(f"the body gives {len(rows)} values to collect, but {len(sequences)} are needed")
    grown: list[Value] = []
    for sequence, row in zip(sequences, rows):
        if not isinstance(sequence, SequenceValue) or not isinstance(row, Expr | Narrow):
            raise DTypeError("only tensors can be collected")
        grown.append(inserted(node.builder, sequence, row))
    return grown


@converter("If")
def if_(node: Node, cond: Expr, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto) -> Any:
    branches = [partial(node.frame.subgraph, graph, ()) for graph in (then_branch, else_branch)]
    return list(control.branch(node.builder, _condition(cond), branches, same_ranks=True))


@converter("Loop")
def loop(node: Node, trips: Expr | None, cond: Expr | None, *initial: Value, body: onnx.GraphProto) -> Any:
    carried = 1 + len(initial)
    ranks = [len(info.type.tensor_type.shape.dim) for info in body.input[:2]]
    limit = None if trips is None else node.emit(op.reshape(trips, ()).astype("int64"))

    def going_on(index: Expr, state: Sequence[Any]) -> Any:
        return state[0] if limit is None else op.logical_and(state[0], index < limit)

    def step(index: Expr, state: Sequence[Any]) -> list[Value]:
        scalars = [node.emit(op.reshape(x, [1] * rank)) for x, rank in zip((index, state[0]), ranks)]
        keep_going, *results = node.subgraph(body, [*scalars, *state[1:carried]])
        rows = collected(node, state[carried:], results[carried - 1 :])
        return [node.emit(_condition(keep_going)), *results[: carried - 1], *rows]

    start = ir.const(True) if cond is None else node.emit(_condition(cond))
    state = control.loop(
        node.builder, going_on, step, [start, *initial, *[NO_ITEMS] * (len(body.output) - carried)]
    )
    return [*state[1:carried], *(stacked(node.builder, rows, 0, None) for rows in state[carried:])]


def _options(name: str, values: Ints | None, count: int) -> Ints:
    if values and len(values) != count:
        raise ModelError(f"{name} must have {count} entries, not {len(values)}")
    return values or [0] * count


def _scan_batches(node: Node, inputs: Sequence[Any], **attributes: Any) -> list[Value]:
    """The Scan of opset 8, whose every tensor has a batch dimension first."""

    def step(index: Expr, rows: Sequence[Value]) -> list[Value]:
        return collected(
            node, rows, _scan(node, [node.emit(op.take(x, index, 0)) for x in inputs], **attributes)
        )

    batch = inputs[0].shape[0]
    results = control.repeat(node.builder, batch, step, [NO_ITEMS] * len(attributes["body"].output))
    return [stacked(node.builder, rows, 0, batch) for rows in results]


def _scan(
    node: Node,
    inputs: Sequence[Any],
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> list[Value]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    carried = len(inputs) - num_scan_inputs
    scanned, produced = inputs[carried:], len(body.output) - carried
    axes = _options("scan_input_axes", scan_input_axes, num_scan_inputs)
    backwards = _options("scan_input_directions", scan_input_directions, num_scan_inputs)
    count, *others = (x.shape[normalize_axis(axis, len(x.shape))] for x, axis in zip(scanned, axes))
    node.require(
        sym.all_of(sym.equal(count, other) for other in others), "the scanned inputs differ in length"
    )

    def step(index: Expr, state: Sequence[Value]) -> list[Value]:
        slices = [
            as_type(
                node.emit(op.take(stored(x), integers(count - 1) - index if back else index, axis)), x.dtype
            )
            for x, axis, back in zip(scanned, axes, backwards)
        ]
        results = node.subgraph(body, [*state[:carried], *slices])
        return [*results[:carried], *collected(node, state[carried:], results[carried:])]

    state = control.repeat(node.builder, count, step, [*inputs[:carried], *[NO_ITEMS] * produced])
    outputs = state[:carried]
    for rows, axis, back in zip(
        state[carried:],
        _options("scan_output_axes", scan_output_axes, produced),
        _options("scan_output_directions", scan_output_directions, produced),
    ):
        whole = stacked(node.builder, rows, axis, count)
        outputs.append(as_type(node.emit(op.flip(stored(whole), axis)), whole.dtype) if back else whole)
    return outputs


@converter("Scan")
def scan(node: Node, *inputs: Expr | Narrow | None, directions: Ints | None = None, **attributes: Any) -> Any:
    if None in inputs[node.opset < 9 :]:
        raise ModelError("an input is missing")
    if node.opset >= 9:
        return _scan(node, inputs, **attributes)
    if inputs[0] is not None:
        raise UnsupportedError("the input 'sequence_lens' is not supported")
    return _scan_batches(node, inputs[1:], scan_input_directions=directions, **attributes)
