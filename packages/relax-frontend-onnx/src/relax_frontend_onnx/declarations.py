"""What a model's file says about its inputs, its outputs and itself, in ONNX Runtime's words."""

import json
from typing import Any

import onnx

from relax_frontend_onnx.element_types import dtype_of

_NO_VERSION = 2**63 - 1
"""What ONNX Runtime reports as the version of a model that states none."""
_FIRST_WITH_DEFAULTS = 4
"""The first IR version in which an initialiser that is also an input may be overridden.

Before it, every initialiser had to be listed as an input.
"""


def _type_name(ty: onnx.TypeProto) -> str:
    match ty.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(ty.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(ty.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(ty.map_type.key_type)},{_type_name(ty.map_type.value_type)})"
    return f"tensor({_element_name(ty.tensor_type.elem_type)})" if ty.tensor_type.elem_type else ""


def _element_name(number: int) -> str:
    return str(onnx.TensorProto.DataType.Name(number)).lower()


def _declared(info: onnx.ValueInfoProto, is_input: bool) -> dict[str, Any]:
    """The name, type, shape and dtype of an input or output.

    The shape is None if not even the rank is declared. The dtype is numpy's name, and is given only for an
    input that is a tensor.
    """
    ty = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    tensor = ty.tensor_type
    sizes = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    dtype = dtype_of(tensor.elem_type) if is_input and tensor.elem_type else None
    shape = sizes if tensor.HasField("shape") else None
    return {"name": str(info.name), "type": _type_name(info.type), "shape": shape, "dtype": dtype}


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {str(entry.key): str(entry.value) for entry in model.metadata_props}


def declarations(model: onnx.ModelProto) -> str:
    """The inputs, outputs and metadata of a model, as JSON.

    A compiled model keeps it, so that a session can start from the cache without importing `onnx`.
    """
    graph = model.graph
    constants = {proto.name for proto in graph.initializer}
    constants |= {proto.values.name for proto in graph.sparse_initializer}
    defaults = constants if model.ir_version >= _FIRST_WITH_DEFAULTS else set()
    facts = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": graph.doc_string,
        "version": model.model_version if model.HasField("model_version") else _NO_VERSION,
        "custom_metadata_map": metadata(model),
    }
    described = {
        "inputs": [_declared(info, True) for info in graph.input if info.name not in constants],
        "overridable": [_declared(info, True) for info in graph.input if info.name in defaults],
        "outputs": [_declared(info, False) for info in graph.output],
        "initializers": [proto.name for proto in graph.initializer],
        "model": facts,
    }
    return json.dumps(described, default=str)  # protobuf gives bytes for a string that is not UTF-8
