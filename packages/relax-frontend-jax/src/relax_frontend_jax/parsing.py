"""From text or bytecode to a `Block`, by the MLIR bindings that jaxlib ships."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from relax import dtypes
from relax.errors import ModelError, UnsupportedError
from relax_frontend_jax.complex_numbers import PART_DTYPES
from relax_frontend_jax.plugin import BYTECODE
from relax_frontend_jax.program import Block, Node, Value

MAX_OPERATIONS = 2_000_000
"""The most operations that a program may have once its calls are inlined.

Real models have far fewer, but a short text whose functions each call the next twice would fill the memory.
"""

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_RECORDS = (
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.ConvDimensionNumbers,
    stablehlo.ComparisonDirectionAttr,
    stablehlo.ComparisonTypeAttr,
    stablehlo.FftTypeAttr,
    stablehlo.RngAlgorithmAttr,
)
"""The attributes whose fields the converters read by name."""


@dataclass(frozen=True)
class Program:
    """`inputs` and `outputs` hold the attributes of each, and for an input its "name" if it has one."""

    main: Block
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]


def _from_text(text: str, dtype: str) -> Any:
    """The floats in a printed constant, as a vector. The bindings give some types in no other way."""
    listed, element = text.partition("dense<")[2].partition(">")[0], dtypes.to_numpy(dtype)
    if listed.startswith('"0x'):  # a long constant is printed as its bytes
        return np.frombuffer(bytes.fromhex(listed[3:-1]), element)

    def number(word: str) -> Any:  # an infinity or a NaN is printed as its bits
        return np.array(int(word, 16), f"u{element.itemsize}").view(element) if "x" in word else float(word)

    return np.array(list(map(number, re.findall(r"[^\[\](), ]+", listed))), element)


def _array(attribute: Any) -> Any:
    """A constant as a numpy array. One whose elements are all equal, a *splat*, holds only one of them."""
    shape, dtype = tuple(attribute.type.shape), _DTYPES.get(str(attribute.type.element_type))
    if dtype is None:
        return None  # its node is refused for its type
    if isinstance(attribute, mlir.DenseResourceElementsAttr):
        raise UnsupportedError("constants in a dense_resource cannot be imported; write them as dense<...>")
    if attribute.is_splat:
        element = np.array(attribute.get_splat_value().value).astype(dtypes.to_numpy(dtype))
        return np.broadcast_to(element, shape)
    if dtype == "bfloat16":
        return _from_text(str(attribute), dtype).reshape(shape)
    return np.array(attribute, dtypes.to_numpy(dtype)).reshape(shape)


def _complex_array(constant: Any) -> Any:
    """The value of a complex constant. The bindings fail on its attribute, so the operation is printed."""
    ty = constant.results[0].type
    parts = _from_text(constant.get_asm(use_local_scope=True), PART_DTYPES[str(ty.element_type)])
    numbers = parts.view(f"c{2 * parts.itemsize}")
    return np.broadcast_to(numbers[0], ty.shape) if numbers.size == 1 else numbers.reshape(ty.shape)


def _plain(attribute: Any) -> Any:
    """An attribute as numbers, strings, arrays, lists and dicts."""
    if isinstance(attribute, mlir.DenseElementsAttr | mlir.DenseResourceElementsAttr):
        return _array(attribute)
    if isinstance(attribute, mlir.DenseI64ArrayAttr | mlir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, mlir.ArrayAttr):
        return [_plain(item) for item in attribute]
    if isinstance(attribute, mlir.DictAttr):
        return {item.name: _plain(item.attr) for item in attribute}
    for record in _RECORDS:
        if record.isinstance(attribute):
            names = [name for name, member in vars(record).items() if isinstance(member, property)]
            fields = {name: getattr(record(attribute), name) for name in names}
            return fields.get("value", fields)
    return getattr(attribute, "value", None)


def _attributes_of(op: Any) -> dict[str, Any]:
    if op.name == "stablehlo.constant" and _value(op.results[0]).dtype in PART_DTYPES:
        return {"value": _complex_array(op)}
    return {name: _plain(op.attributes[name]) for name in op.attributes}


def _value(mlir_value: Any, source: Node | None = None) -> Value:
    """A type that we lack keeps its own name, by which it is refused if the program needs the value."""
    ty = mlir_value.type
    if not isinstance(ty, mlir.RankedTensorType):
        return Value((), str(ty), source)
    dims = tuple(None if ty.is_dynamic_dim(axis) else size for axis, size in enumerate(ty.shape))
    return Value(dims, _DTYPES.get(str(ty.element_type), str(ty.element_type)), source)


def _operations(block: Any) -> Iterator[Any]:
    for view in block.operations:
        yield view.operation
        for region in view.operation.regions:
            for inner in region.blocks:
                yield from _operations(inner)


def _fields(value: Value) -> list[Value] | None:
    """What a tuple was made of. Programs that come from XLA return several results as one."""
    return value.source.operands if value.source and value.source.name == "tuple" else None


def _untupled(value: Value) -> list[Value]:
    fields = _fields(value)
    return [value] if fields is None else [tensor for field in fields for tensor in _untupled(field)]


class _Reader:
    """Copies the functions of an MLIR module into `Block`s, and inlines their calls."""

    def __init__(self, module: Any, known: Collection[str]) -> None:
        self._known = known
        self.functions = {
            op.attributes["sym_name"].value: op for op in module.body if op.operation.name == "func.func"
        }
        self._sizes: dict[str, int | None] = {}
        """What `size` has found. It is None for a function that is still being counted."""
        self._calls: list[str] = []
        """The locations of the calls that are being inlined. JAX gives its library's functions no lines."""
        self._attrs = functools.cache(_attributes_of)  # a function that is inlined twice shares its constants

    def body(self, name: str) -> Any:
        if name not in self.functions or not len(self.functions[name].regions[0].blocks):
            raise ModelError(f"the program has no function {name!r}")
        return self.functions[name].regions[0].blocks[0]

    def _callee(self, op: Any) -> str | None:
        """The function to inline for an operation: that of a call, or of a composite with no converter."""
        if op.name == "stablehlo.composite" and op.attributes["name"].value not in self._known:
            return str(op.attributes["decomposition"].value)
        return str(op.attributes["callee"].value) if op.name == "func.call" else None

    def size(self, name: str) -> int:
        """The number of operations in a function once its calls are inlined."""
        if name not in self._sizes:
            self._sizes[name] = None
            callees = map(self._callee, _operations(self.body(name)))
            self._sizes[name] = sum(self.size(callee) if callee else 1 for callee in callees)
        if (size := self._sizes[name]) is None:
            raise UnsupportedError(f"the function {name!r} calls itself")
        return size

    def block(self, source: Any, outer: dict[Any, Value]) -> Block:
        arguments, nodes = list(map(_value, source.arguments)), list[Node]()
        return Block(arguments, nodes, self._inline(source, arguments, outer, nodes))

    def _inline(
        self, source: Any, args: list[Value], values: dict[Any, Value], nodes: list[Node]
    ) -> list[Value]:
        """Add a block's operations to `nodes`, and give the values that it returns."""
        values.update(zip(source.arguments, args))
        *operations, last = (view.operation for view in source.operations)
        for op in operations:
            operands = [values[operand] for operand in op.operands]
            if callee := self._callee(op):
                self._calls.append(str(op.location))
                results = self._inline(self.body(callee), operands, {}, nodes)
                self._calls.pop()
            elif op.name == "stablehlo.get_tuple_element" and (fields := _fields(operands[0])):
                results = [fields[op.attributes["index"].value]]
            else:
                nodes.append(self._node(op, operands, values))
                results = nodes[-1].results
            values.update(zip(op.results, results))
        return [values[operand] for operand in last.operands]

    def _node(self, op: Any, operands: list[Value], values: dict[Any, Value]) -> Node:
        name, attrs = op.name.removeprefix("stablehlo."), self._attrs(op)
        regions = [self.block(region.blocks[0], values) for region in op.regions]
        if name == "composite":
            name, attrs = attrs["name"], attrs.get("composite_attributes", {})
        elif name == "custom_call":
            name, attrs = f"@{attrs['call_target_name']}", attrs | attrs.get("mhlo.attributes", {})
            regions = [self.block(self.body(callee), {}) for callee in attrs.get("called_computations", ())]
        node = Node(name, operands, attrs, regions, (str(op.location), *reversed(self._calls)))
        node.results = [_value(result, node) for result in op.results]
        return node


def _signature(func: Any, key: str, count: int) -> list[dict[str, Any]]:
    """The attributes of each of a function's `count` arguments or results."""
    return list(_plain(func.attributes[key])) if key in func.attributes else [{} for _ in range(count)]


def _module(source: str | bytes, name: str) -> Any:
    messages = []

    def keep(diagnostic: Any) -> bool:
        messages.append(diagnostic.message)
        return True

    try:
        if isinstance(source, bytes) and source.startswith(BYTECODE):
            with mlir.Context.current.attach_diagnostic_handler(keep):
                return stablehlo.deserialize_portable_artifact(mlir.Context.current, source)
        return mlir.Module.parse(source if isinstance(source, str) else source.decode("utf-8-sig"))
    except (mlir.MLIRError, ValueError) as error:
        reason = "\n".join(messages) or str(error)
        raise ModelError(f"{name} is not valid StableHLO: {reason[:500]}") from None


def parse(source: str | bytes, name: str, known: Collection[str]) -> Program:
    """The function "main", or the only public one. `known` are the operations that need no decomposition."""
    with make_ir_context(), mlir.Location.unknown():
        module = _module(source, name)
        # CHLO is a dialect of higher operations, such as erfc. MLIR can spell those out in StableHLO.
        if any(op.name.startswith("chlo.") and op.name not in known for op in _operations(module.body)):
            stablehlo.register_stablehlo_passes()
            PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        reader = _Reader(module, known)
        public = [
            key for key, func in reader.functions.items() if '"private"' not in str(func.sym_visibility)
        ]
        entry = public[0] if len(public) == 1 else "main"
        if reader.size(entry) > MAX_OPERATIONS:
            raise UnsupportedError(
                f"{name} has more than {MAX_OPERATIONS:,} operations with its calls inlined"
            )
        func, body = reader.functions[entry], reader.body(entry)
        main = reader.block(body, {})
        inputs = _signature(func, "arg_attrs", len(main.arguments))
        results = zip(main.results, _signature(func, "res_attrs", len(main.results)))
        outputs = [attrs for result, attrs in results for _ in _untupled(result)]
        main.results = [tensor for result in main.results for tensor in _untupled(result)]
        for attrs, argument in zip(inputs, body.arguments):
            if found := re.fullmatch(r'loc\("([^"]+)"\)', str(argument.location)):
                attrs["name"] = found[1]
    return Program(main, inputs, outputs)
