"""RNN, GRU and LSTM: one product for the inputs of all steps, and then a loop over the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from relax import dtypes, op, sym
from relax.errors import ModelError
from relax.ir import Expr
from relax_frontend_onnx import control
from relax_frontend_onnx.converters import activations as functions
from relax_frontend_onnx.converters.control_flow import collected
from relax_frontend_onnx.converters.slicing import parts_of
from relax_frontend_onnx.kinds import NO_ITEMS, stacked
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import Floats, converter
from relax_frontend_onnx.values import Value, integers, stored

Activation: TypeAlias = Callable[[Expr], Any]


def _affine(node: Node, x: Expr, alpha: float = 1.0, beta: float = 0.0) -> Any:
    return x * alpha + beta


def _scaled_tanh(node: Node, x: Expr, alpha: float = 1.0, beta: float = 1.0) -> Any:
    return op.tanh(x * beta) * alpha


_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "relu": (lambda node, x: op.nn.relu(x), ()),
    "tanh": (lambda node, x: op.tanh(x), ()),
    "sigmoid": (lambda node, x: op.sigmoid(x), ()),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
    "elu": (functions.elu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}
"""Each function, and the parameters that it takes from the node's lists of them."""

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_UNROLLED = 8
"""The steps in one turn of the loop. A turn costs the VM more than a step of a small layer does."""


@dataclass(frozen=True)
class _Cell:
    """One direction. A step takes the inputs' share of the gates and the state, and gives the next state."""

    node: Node
    weights: list[Expr]
    """For each gate, (hidden, hidden) with the state's features first."""
    all_weights: Expr
    last_bias: Expr | None
    """The part of a GRU's bias that the reset gate applies to."""
    peepholes: list[Expr] | None
    activations: list[Activation]
    clip: float | None

    def _gates(self, x: Expr, count: int) -> list[Any]:
        return parts_of(self.node, self.node.emit(x), [self.all_weights.shape[0]] * count, 1)

    def _activate(self, which: int, x: Expr) -> Any:
        return self.activations[which](x if self.clip is None else op.clip(x, -self.clip, self.clip))

    def rnn(self, x: Expr, h: Expr) -> list[Any]:
        return [self._activate(0, x + h @ self.all_weights)]

    def gru(self, x: Expr, h: Expr, *, linear_before_reset: int = 0) -> list[Any]:
        inputs = self._gates(x, 3)
        own = (
            self._gates(h @ self.all_weights, 3) if linear_before_reset else [h @ w for w in self.weights[:2]]
        )
        update, reset = (self._activate(0, a + b) for a, b in zip(inputs[:2], own))
        recalled = own[2] if linear_before_reset else (reset * h) @ self.weights[2]
        recalled = recalled if self.last_bias is None else recalled + self.last_bias
        candidate = self._activate(1, inputs[2] + (reset * recalled if linear_before_reset else recalled))
        return [(1 - update) * candidate + update * h]

    def lstm(self, x: Expr, h: Expr, c: Expr, *, input_forget: int = 0) -> list[Any]:
        i, o, f, candidate = self._gates(x + h @ self.all_weights, 4)
        if self.peepholes:
            i, f = i + self.peepholes[0] * c, f + self.peepholes[2] * c
        i = self._activate(0, i)
        c = (1 - i if input_forget else self._activate(0, f)) * c + i * self._activate(1, candidate)
        o = self._activate(0, o + self.peepholes[1] * c if self.peepholes else o)
        return [o * self.activations[2](c), c]


def _activations(node: Node, names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    lists, found = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        function, takes = _ACTIVATIONS[one_of("activations", name.lower(), *_ACTIVATIONS)]
        found.append(partial(function, node, **{key: lists[key].pop(0) for key in takes if lists[key]}))
    return found


def _run(
    node: Node,
    step: Callable[..., list[Any]],
    x: Expr,
    state: list[Any],
    lengths: Expr | None,
    backwards: bool,
) -> list[Any]:
    """The outputs of all steps, and then the last state."""
    count, size = x.shape[0], state[0].shape
    if sym.same(count, 0):
        return [op.zeros([0, *size], state[0].dtype), *state]

    def steps(span: int, time: Any, *before: Any) -> list[Any]:
        """The outputs of `span` steps, and the time and the state after them."""
        outputs = []
        for _ in range(span):
            after = step(op.take(x, time, 0), *before)
            output = after[0]
            if lengths is not None:
                active = op.expand_dims(time < lengths, 1)
                output = op.where(active, output, 0)
                after = [op.where(active, a, b) for a, b in zip(after, before)]
            outputs.append(node.emit(output))
            time, before = node.emit(time + (-1 if backwards else 1)), tuple(map(node.emit, after))
        return [node.emit(op.stack(outputs)), time, *before]

    def iteration(span: int, index: Expr, values: Sequence[Any]) -> list[Value]:
        outputs, *rest = steps(span, *values[1:])
        return [*collected(node, values[:1], [outputs]), *rest]

    parts, carried = [], [node.emit(integers(count - 1 if backwards else 0)), *state]
    for span, times in ((_UNROLLED, count // _UNROLLED), (1, count % _UNROLLED)):
        if sym.same(times, 1):
            outputs, *carried = steps(span, *carried)
            parts.append(outputs)
        elif not sym.same(times, 0):
            outputs, *carried = control.repeat(
                node.builder, times, partial(iteration, span), [NO_ITEMS, *carried]
            )
            parts.append(op.reshape(stored(stacked(node.builder, outputs, 0, times)), [times * span, *size]))
    y = op.reshape(op.concat(parts), [count, *size])
    return [op.flip(y, 0) if backwards else y, *carried[1:]]


@converter("RNN", "GRU", "LSTM")
def recurrent(
    node: Node,
    x: Expr,
    w: Expr,
    r: Expr,
    bias: Expr | None,
    lengths: Expr | None,
    initial_h: Expr | None,
    initial_c: Expr | None,
    peepholes: Expr | None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    **options: Any,
) -> Any:
    kind, wide = node.op_type, dtypes.arithmetic(x.dtype)
    ways = (
        2 if one_of("direction", direction, "forward", "reverse", "bidirectional") == "bidirectional" else 1
    )
    gates, each, hidden = _GATES[kind], len(_DEFAULTS[kind]), hidden_size or r.shape[-1]
    names = activations or _DEFAULTS[kind] * ways
    if len(names) != each * ways and (kind, len(names)) != ("RNN", 2):  # an RNN's default list has two
        raise ModelError(f"it needs {each * ways} activations, not {len(names)}")
    chosen = _activations(node, names, activation_alpha, activation_beta)

    def time_first(tensor: Expr) -> Any:
        return op.permute_dims(tensor, [1, 0, 2]) if one_of("layout", layout, 0, 1) else tensor

    def of_way(tensor: Expr, way: int, *shape: sym.Dim) -> Any:
        message = f"a tensor of shape {tensor.shape} is given where {(ways, *shape)} is needed"
        node.require(
            len(tensor.shape) == len(shape) + 1 and sym.all_of(map(sym.equal, tensor.shape, (ways, *shape))),
            message,
        )
        return node.emit(op.reshape(op.take(tensor, integers(way), 0), shape).astype(wide))

    data = time_first(x).astype(wide)
    _, batch, features = data.shape
    if lengths is not None:
        lengths = node.emit(op.reshape(lengths, [batch]).astype("int64"))
        misfits = op.logical_or(lengths < 0, lengths > integers(data.shape[0]))
        node.require(
            sym.equal(node.integer(op.sum(misfits.astype("int64"))), 0),
            f"sequence_lens must lie between 0 and the input's length {data.shape[0]}",
        )
    results = []
    for way in range(ways):
        shares, last_bias = op.linear(data, of_way(w, way, gates * hidden, features)), None
        if bias is not None:
            own, recalled = parts_of(node, of_way(bias, way, 2 * gates * hidden), [gates * hidden] * 2, 0)
            if kind == "GRU":
                recalled, last_bias = parts_of(node, recalled, [2 * hidden, hidden], 0)
                recalled = op.nn.pad(recalled, [(0, hidden)])
            shares = shares + (own + recalled)
        weights = node.emit(op.permute_dims(of_way(r, way, gates * hidden, hidden)))
        cell = _Cell(
            node,
            list(map(node.emit, parts_of(node, weights, [hidden] * gates, 1))),
            weights,
            None if last_bias is None else node.emit(last_bias),
            None
            if peepholes is None
            else parts_of(node, of_way(peepholes, way, 3 * hidden), [hidden] * 3, 0),
            chosen[way * each : (way + 1) * each],
            clip,
        )
        state = [
            node.emit(op.zeros([batch, hidden], wide))
            if given is None
            else of_way(time_first(given), way, batch, hidden)
            for given in ([initial_h, initial_c] if kind == "LSTM" else [initial_h])
        ]
        step = partial(getattr(cell, kind.lower()), **options)
        results.append(
            _run(node, step, node.emit(shares), state, lengths, way == 1 or direction == "reverse")
        )
    outputs, *states = zip(*results)
    y = op.stack(outputs, 1).astype(x.dtype)
    return [
        op.permute_dims(y, [2, 0, 1, 3]) if layout else y,
        *(time_first(op.stack(s)).astype(x.dtype) for s in states),
    ]
