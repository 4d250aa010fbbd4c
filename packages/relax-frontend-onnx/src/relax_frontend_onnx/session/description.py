"""A model's inputs and outputs as a session shows them, and the checks that ONNX Runtime makes of a feed."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relax import dtypes
from relax.driver import TensorSpec
from relax.errors import DTypeError, InputError, ShapeError
from relax_frontend_onnx.session.errors import failure
from relax_frontend_onnx.session.values import as_array, tensor_type

Size = int | str | None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[Size]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass
class Declared:
    """An entry of `relax_frontend_onnx.declarations`."""

    name: str
    type: str
    shape: list[Size] | None
    dtype: str | None

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def shown(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.shape or ()))

    def checked(self, value: Any) -> Any:
        """A caller's value as an array. A size with a name is only a hint, but a fixed one is insisted on."""
        if self.dtype is None or (value is None and self.type.startswith("optional")):
            return value
        array, wanted = value, dtypes.to_numpy(self.dtype)
        if type(value) is not np.ndarray:
            array = (
                np.array(value, wanted) if isinstance(value, list | tuple) else np.asarray(as_array(value))
            )
        # The name ignores the order of bytes, but numpy takes a microsecond to make it.
        if array.dtype is not wanted and array.dtype.name != self.dtype:
            message = f"Unexpected input data type. Actual: ({tensor_type(array.dtype.name)}) , expected: "
            raise failure(
                "InvalidArgument", DTypeError, f"{message}({tensor_type(self.dtype)}), for input: {self.name}"
            )
        if self.shape and array.ndim != len(self.shape):
            message = f"Invalid rank for input: {self.name} Got: {array.ndim} Expected: {len(self.shape)}"
            raise failure("InvalidArgument", ShapeError, message)
        for index, (size, declared) in enumerate(zip(array.shape, self.shape or ())):
            if isinstance(declared, int) and size != declared:
                message = f"Got invalid dimensions for input: {self.name} for the following indices\n"
                raise failure(
                    "InvalidArgument",
                    ShapeError,
                    f"{message} index: {index} Got: {size} Expected: {declared}",
                )
        return array


class MissingInputError(InputError, ValueError):
    """ONNX Runtime raises a plain ValueError for this."""


class Description:
    """`declarations` is what the function of that name gave. `sizes` fixes some named sizes."""

    def __init__(self, declarations: str, sizes: Mapping[str, int]) -> None:
        found = json.loads(declarations)
        self.inputs, self.overridable, self.outputs = (
            {entry["name"]: Declared(**entry) for entry in found[key]}
            for key in ("inputs", "overridable", "outputs")
        )
        self.output_names = [entry["name"] for entry in found["outputs"]]
        self.metadata = ModelMetadata(**found["model"])
        for entry in (*self.inputs.values(), *self.outputs.values()):
            entry.shape = entry.shape and [sizes.get(s, s) if isinstance(s, str) else s for s in entry.shape]

    def adopt(self, inputs: Sequence[TensorSpec], inferred: Sequence[TensorSpec]) -> None:
        """Take in a compiled model's inputs and outputs.

        The keywords of `relax.compile` may have left some out. And the compiler has found what the file
        leaves open about the outputs.
        """
        self.inputs = {spec.name: self.inputs[spec.name] for spec in inputs if spec.name in self.inputs}
        self.output_names = [spec.name for spec in inferred]
        self.outputs = {
            name: self.outputs.get(name) or Declared(name, "", None, None) for name in self.output_names
        }
        names = {
            size for entry in self.inputs.values() for size in entry.shape or () if isinstance(size, str)
        }
        for spec in inferred:
            entry = self.outputs[spec.name]
            entry.type = entry.type or (tensor_type(spec.dtype) if spec.dtype else "")
            if spec.shape is not None and entry.type.startswith("tensor"):
                declared = [None] * len(spec.shape) if entry.shape is None else entry.shape
                if len(declared) == len(spec.shape):
                    entry.shape = list(map(_merged, declared, spec.shape, [names] * len(declared)))

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if feed.keys() != self.inputs.keys():
            self._require_inputs(feed)
        values: dict[str, Any] = dict.fromkeys(self.inputs)
        for name, value in feed.items():
            if (entry := self.inputs.get(name) or self.overridable.get(name)) is None:
                raise failure("InvalidArgument", InputError, f"Invalid input name: {name}")
            values[name] = entry.checked(value)
        return values

    def _require_inputs(self, feed: Mapping[str, Any]) -> None:
        required = (name for name, entry in self.inputs.items() if not entry.type.startswith("optional"))
        if missing := [name for name in required if name not in feed]:
            raise MissingInputError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )

    def positions(self, names: Sequence[str]) -> list[int]:
        if unknown := [name for name in names if name not in self.outputs]:
            raise failure("InvalidArgument", InputError, f"Invalid output name:{unknown[0]}")
        return list(map(self.output_names.index, names))


def _merged(declared: Size, inferred: int | str, known_names: set[str]) -> Size:
    if isinstance(inferred, int):
        return inferred
    return inferred if declared is None and inferred in known_names else declared
