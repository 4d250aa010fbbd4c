"""Recurrent layers, as loops over a length that may be symbolic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from relax import op
from relax.frontend import GRUCell, LSTMCell, RNNCell, recurrent_layer
from relax.ir import Expr
from relax_frontend_torch.converters.views import permuted, sliced
from relax_frontend_torch.node import Node, reshaped, widened
from relax_frontend_torch.registry import converts


def _layers(
    make_cell: Callable[..., Any],
    node: Node,
    x: Expr,
    state: Expr | Sequence[Expr],
    params: Sequence[Expr],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Expr]:
    """A stack of recurrent layers. It gives the last layer's output, and the final states of all.

    `params` has, for each layer and direction: two weights, perhaps two biases, perhaps a projection.
    """
    directions, emitter = 1 + bidirectional, node.translator.emitter
    group = len(params) // (layers * directions)
    x, state, params = node.translator.leave_dataflow(
        [x, [state] if isinstance(state, Expr) else state, params]
    )
    x = widened(permuted(x, [1, 0, 2]) if batch_first else x)
    node.require(x.shape[0] > 0, "a recurrent layer is given a sequence of length 0")
    last = []
    # Both directions of a layer run in one loop, so each of their parameters is stacked.
    for start in range(0, layers * directions, directions):
        own = params[start * group : (start + directions) * group]
        of_input, of_state, *rest = (emitter.emit(widened(op.stack(own[i::group]))) for i in range(group))
        input_bias, state_bias, *projection = rest if has_biases else [None, None, *rest]
        cell = make_cell(weights=of_state, bias=state_bias, **dict(zip(["projection"], projection)))
        first = [emitter.emit(widened(sliced(part, 0, start, start + directions))) for part in state]
        outputs, *final = recurrent_layer(emitter, cell, x, of_input, input_bias, first)
        length, _, batch, size = outputs.shape
        x = reshaped(permuted(outputs, [0, 2, 1, 3]), (length, batch, directions * size))
        last.append(final)
    emitter.start_block(True)
    return [permuted(x, [1, 0, 2]) if batch_first else x, *map(op.concat, zip(*last))]


CELLS: dict[str, Callable[..., Any]] = {
    "lstm": LSTMCell,
    "gru": GRUCell,
    "rnn_tanh": RNNCell,
    "rnn_relu": partial(RNNCell, activation=op.nn.relu),
}
for _name, _cell in CELLS.items():
    converts(f"{_name}.input")(partial(_layers, _cell))
