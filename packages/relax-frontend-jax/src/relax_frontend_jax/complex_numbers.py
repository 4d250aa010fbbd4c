"""Rewrites a program so that it holds each complex tensor as two real ones, its real and imaginary parts.

Our tensors have no complex types. After this rewrite, the converters never see one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relax_frontend_jax.program import Block, Node, Value

PART_DTYPES = {"complex<f32>": "float32", "complex<f64>": "float64"}
"""The type of each part of a complex number."""


def _as_part(value: Value, source: Node | None) -> Value:
    return Value(value.dims, PART_DTYPES.get(value.dtype, value.dtype), source)


@dataclass
class _Writer:
    """Adds to `nodes` the real operations that stand for the one operation `node`."""

    node: Node
    nodes: list[Node]
    parts: dict[Value, list[Value]]

    def emit(self, name: str, *operands: Value, dtype: str | None = None) -> Value:
        """An elementwise operation, whose result is like its last operand unless `dtype` is given."""
        self.nodes.append(node := Node(name, list(operands), {}, [], self.node.locations))
        node.results = [Value(operands[-1].dims, dtype or operands[-1].dtype, node)]
        return node.results[0]

    def again(self, *operands: Value, results: int = 1, **changes: Any) -> list[Value]:
        """The operation itself, on real `operands`."""
        self.nodes.append(node := replace(self.node, operands=list(operands), **changes))
        node.results = [_as_part(self.node.results[0], node) for _ in range(results)]
        return node.results

    def pair(self, position: int) -> list[Value]:
        """Both parts of an operand. The imaginary part of a real one is zeros."""
        first, *others = self.parts.get(operand := self.node.operands[position], [operand])
        return [first, *(others or [self.emit("zeros_like", first)])]

    def widened(self, position: int) -> list[Value]:
        """Both parts of an operand as float64, in which the squares of float32 numbers cannot overflow."""
        return [self.emit("convert", part, dtype="float64") for part in self.pair(position)]

    def narrowed(self, value: Value) -> Value:
        """`value` in the type of the parts of the result."""
        return self.emit("convert", value, dtype=PART_DTYPES.get(self.node.dtype, self.node.dtype))

    def squared_length(self, a: Value, b: Value) -> Value:
        return self.emit("add", self.emit("multiply", a, a), self.emit("multiply", b, b))


# Each rule gives the parts of the result, or the result if it is real. The operands are a + bi and c + di.


def _on_each_part(w: _Writer, **changes: Any) -> list[Value]:
    """For an operation that moves or adds elements. Its real operands are indices, sizes or conditions."""
    parts = [w.parts.get(operand, [operand]) for operand in w.node.operands]
    return [w.again(*(each[side] for each in parts), **changes)[0] for side in (0, -1)]


def _constant(w: _Writer) -> list[Value]:
    array = w.node.attrs["value"]
    return [w.again(attrs={"value": part})[0] for part in (array.real, array.imag)]


def _product(w: _Writer) -> list[Value]:
    """(ac - bd) + (ad + bc)i, which holds for matmuls and convolutions too."""
    (a, b), (c, d), sizes = w.pair(0), w.pair(1), w.node.operands[2:]
    ac, bd, ad, bc = (w.again(x, y, *sizes)[0] for x, y in ((a, c), (b, d), (a, d), (b, c)))
    return [w.emit("subtract", ac, bd), w.emit("add", ad, bc)]


def _square(w: _Writer) -> list[Value]:
    return _product(replace(w, node=replace(w.node, name="multiply", operands=w.node.operands * 2)))


def _quotient(w: _Writer) -> list[Value]:
    """((ac + bd) + (bc - ad)i) / (c² + d²)."""
    (a, b), (c, d) = w.widened(0), w.widened(1)
    ac, bd, ad, bc = (w.emit("multiply", x, y) for x, y in ((a, c), (b, d), (a, d), (b, c)))
    divisor = w.squared_length(c, d)
    dividends = w.emit("add", ac, bd), w.emit("subtract", bc, ad)
    return [w.narrowed(w.emit("divide", dividend, divisor)) for dividend in dividends]


def _length(w: _Writer) -> Value:
    """The operand's distance from 0, as float64."""
    return w.emit("sqrt", w.squared_length(*w.widened(0)))


def _exponential(w: _Writer) -> list[Value]:
    a, b = w.pair(0)
    length = w.emit("exponential", a)
    return [w.emit("multiply", length, w.emit(wave, b)) for wave in ("cosine", "sine")]


def _logarithm(w: _Writer) -> list[Value]:
    a, b = w.pair(0)
    return [w.narrowed(w.emit("log", _length(w))), w.emit("atan2", b, a)]


def _converted(w: _Writer) -> list[Value]:
    """A conversion to a real type drops the imaginary part."""
    parts = w.pair(0)
    return list(map(w.narrowed, parts if w.node.dtype in PART_DTYPES else parts[:1]))


def _compared(w: _Writer) -> list[Value]:
    """Complex numbers are compared only for equality."""
    answers = [w.again(x, y)[0] for x, y in zip(w.pair(0), w.pair(1))]
    return [w.emit("and" if w.node.attrs["comparison_direction"] == "EQ" else "or", *answers)]


def _fourier_transform(w: _Writer) -> list[Value]:
    """Its converter takes and gives a complex tensor as its two parts."""
    (signal,) = w.node.operands
    return w.again(*w.parts.get(signal, [signal]), results=2 if w.node.dtype in PART_DTYPES else 1)


def _sum(w: _Writer) -> list[Value]:
    """A sum of each part is an operator of ours, where one reduction of both would be slow loops."""
    (addition,) = w.node.regions[0].nodes
    arguments = [_as_part(argument, None) for argument in addition.operands]
    region = Block(arguments, [], [])
    region.results = _Writer(addition, region.nodes, {}).again(*arguments)
    return _on_each_part(w, regions=[region])


_MOVING_OR_ADDING = """
    add subtract negate select reshape dynamic_reshape broadcast_in_dim dynamic_broadcast_in_dim transpose
    reverse concatenate slice dynamic_slice real_dynamic_slice dynamic_update_slice pad dynamic_pad gather
    dynamic_gather @Sharding sdy.sharding_constraint
"""
_RULES: dict[str, Callable[[_Writer], list[Value]]] = {
    **dict.fromkeys(_MOVING_OR_ADDING.split(), _on_each_part),
    **dict.fromkeys(["multiply", "dot", "dot_general", "convolution", "dynamic_conv"], _product),
    "constant": _constant,
    "complex": lambda w: [w.parts.get(operand, [operand])[0] for operand in w.node.operands],
    "real": lambda w: w.pair(0)[:1],
    "imag": lambda w: w.pair(0)[1:],
    "get_dimension_size": lambda w: w.again(w.pair(0)[0]),
    "abs": lambda w: [w.narrowed(_length(w))],
    "chlo.square": _square,
    "divide": _quotient,
    "exponential": _exponential,
    "log": _logarithm,
    "convert": _converted,
    "compare": _compared,
    "fft": _fourier_transform,
}
_REDUCTIONS = ("reduce", "reduce_window", "@stablehlo.dynamic_reduce_window")
_OF_ANY_NUMBER_OF_TENSORS = (*_REDUCTIONS, "scatter", "while", "if", "case", "optimization_barrier")
"""These need no rule: they and their regions take both parts in the place of each complex tensor."""


def is_complex(node: Node) -> bool:
    """Whether `node` is rewritten. The parts of a real number are asked for by "real" and "imag" too."""
    types = (value.dtype for value in (*node.operands, *node.results))
    return node.name in ("real", "imag") or any(dtype in PART_DTYPES for dtype in types)


def can_split(node: Node) -> bool:
    return node.name in _RULES or node.name in _OF_ANY_NUMBER_OF_TENSORS


def _rule(node: Node) -> Callable[[_Writer], list[Value]] | None:
    if not is_complex(node):
        return None
    if node.name in _REDUCTIONS and len(node.results) == 1:
        region = node.regions[0]
        if [(inner.name, inner.operands) for inner in region.nodes] == [("add", region.arguments)]:
            return _sum
    return _RULES.get(node.name)


def split_complex_numbers(main: Block) -> None:
    """Rewrite `main` in place. `can_split` must hold for each of its nodes that `is_complex`."""
    parts: dict[Value, list[Value]] = {}

    def used(values: Sequence[Value]) -> list[Value]:
        return [part for value in values for part in parts.get(value, [value])]

    def defined(values: Sequence[Value], source: Node | None) -> list[Value]:
        for value in values:
            if value.dtype in PART_DTYPES:
                parts[value] = [_as_part(value, source), _as_part(value, source)]
        return used(values)

    def split(block: Block) -> None:
        block.arguments, nodes = defined(block.arguments, None), list[Node]()
        for node in block.nodes:
            if rule := _rule(node):
                parts[node.results[0]] = rule(_Writer(node, nodes, parts))
                continue
            for region in node.regions:
                split(region)
            node.operands, node.results = used(node.operands), defined(node.results, node)
            nodes.append(node)
        block.nodes, block.results = nodes, used(block.results)

    split(main)
    main.remove_unused()
