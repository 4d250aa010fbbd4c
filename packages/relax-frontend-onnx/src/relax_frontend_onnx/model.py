"""A whole ONNX model as a Relax module."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from relax import ir, plugins
from relax.errors import InputError, ModelError, UnsupportedError
from relax.ir import normal_function
from relax_frontend_onnx import schemas
from relax_frontend_onnx.changes import Changes, given_or_default
from relax_frontend_onnx.declarations import declarations, metadata
from relax_frontend_onnx.files import ModelFile, Source, open_model
from relax_frontend_onnx.graph import Frame
from relax_frontend_onnx.importer import Importer
from relax_frontend_onnx.interface import parameter
from relax_frontend_onnx.kinds import packed
from relax_frontend_onnx.values import Labelled, Narrow, OptionalValue, Tensor, Value, as_type, stored


def _opsets(file: ModelFile) -> dict[str, int]:
    opsets = schemas.opsets_of(file.proto.opset_import)
    if not opsets:
        raise ModelError(f"{file.label} is truncated or not an ONNX model: it imports no opset")
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        raise UnsupportedError(
            f"{file.label} has opset {opsets['']}, but the installed onnx knows up to {newest}"
        )
    return opsets


def from_onnx(
    model: Source,
    shape_dict: Mapping[str, Sequence[Any]] | None = None,
    dtype_dict: str | Mapping[str, Any] | None = None,
    keep_params_in_input: bool = False,
    *,
    outputs: Sequence[str] | None = None,
    initializers: Mapping[str, Any] | None = None,
    overridable: Sequence[str] = (),
) -> ir.IRModule:
    """Import an ONNX model from a path, from bytes or from a ModelProto.

    `shape_dict` and `dtype_dict` override the types of inputs by name. A size is a number, the name of a
    symbol, or None for an open one. One dtype in place of `dtype_dict` serves the inputs that declare none.

    Weights are constants, unless `keep_params_in_input` makes them further parameters of `main`, whose
    values `relax.frontend.detach_params` gives.

    `outputs` names the values to compute in the place of the graph's outputs; any node's output will do.
    `initializers` replaces the values of some. Those that are `overridable` become inputs that a caller may
    leave out.
    """
    file = open_model(model)
    changes = Changes(outputs, initializers or {}, overridable)
    return import_file(file, shape_dict or {}, dtype_dict or {}, keep_params_in_input, changes)


def _liftable_weights(constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The initialisers that `keep_params_in_input` makes parameters.

    Strings stay constants. So do scalars and vectors of int64: they are shapes and axes, without which the
    ranks in the graph would be unknown.
    """
    return {
        name: constant
        for name, constant in constants.items()
        if not isinstance(constant, Labelled) and (constant.dtype != "int64" or len(constant.shape) > 1)
    }


def _type_attributes(inputs: Sequence[Value | None], outputs: Sequence[Value]) -> dict[str, Any]:
    """The attributes that tell a model which of its integer inputs and outputs stand for other types."""
    attrs: dict[str, Any] = {}
    for key, values in (("input_dtypes", inputs), ("output_dtypes", outputs)):
        if any(isinstance(value, Narrow) for value in values):
            attrs[key] = [value.dtype if isinstance(value, Narrow) else None for value in values]
    if any(isinstance(value, Labelled) for value in outputs):
        attrs["output_labels"] = [value.labels if isinstance(value, Labelled) else () for value in outputs]
    return attrs


def import_file(
    file: ModelFile,
    shapes: Mapping[str, Sequence[Any]],
    types: str | Mapping[str, Any],
    keep_params: bool,
    changes: Changes | None = None,
) -> ir.IRModule:
    """`from_onnx` for a file that is already open."""
    graph, importer, changes = file.proto.graph, Importer(file), changes or Changes()
    frame = Frame(importer, _opsets(file))
    importer.refuse_unsupported()
    constants = changes.replaced(frame.constants(graph, file.detached))
    output_names = changes.output_names(graph)
    inputs = {info.name: info for info in graph.input if info.name not in constants}
    if not isinstance(types, Mapping):
        types = {name: types for name, info in inputs.items() if not info.type.tensor_type.elem_type}
    for name in (*shapes, *types):
        if name not in inputs and name not in constants:
            raise InputError(f"{file.label} has no input {name!r}{plugins.suggestion(name, inputs)}")

    frame.values.update(constants)
    params, attrs = [], dict[str, Any](global_symbol="main")
    for name, info in inputs.items():
        var, frame.values[name] = parameter(info, shapes.get(name), types.get(name))
        params.append(var)
    given = [frame.values[name] for name in inputs]
    overrides = [ir.Var(name, ir.ObjectType()) for name in changes.overridden(constants)]
    params += overrides
    optional = [name for name in inputs if isinstance(frame.values[name], OptionalValue)]
    attrs |= {"onnx_declarations": declarations(file.proto), "metadata": list(metadata(file.proto).items())}
    if optional or overrides:
        attrs["optional_inputs"] = [*optional, *changes.overridable]
    if keep_params:
        weights = _liftable_weights(constants)
        attrs |= {"num_input": len(params), "params": [stored(weight) for weight in weights.values()]}
        for name, weight in weights.items():
            params.append(ir.Var(str(name), stored(weight).ty))
            frame.values[name] = as_type(params[-1], weight.dtype)

    with importer.builder.scope(params):
        for var in overrides:
            default = constants[var.name_hint]
            frame.values[var.name_hint] = given_or_default(importer.builder, var, default, graph)
        results = frame.outputs(graph, names=output_names)
        outputs = list(map(packed, results))
        # A sequence may be a tuple itself, which alone would pass for several outputs.
        is_bare = len(results) == 1 and isinstance(results[0], ir.Expr | Narrow)
        body = importer.builder.close(outputs[0] if is_bare else ir.Tuple(outputs))
    attrs |= {"output_names": output_names, **_type_attributes(given, results)}
    if file.locations:
        attrs["onnx_external_data"] = file.locations
    main = ir.remove_unused(normal_function(params, body, None, importer.builder.is_pure, attrs))
    return ir.IRModule({**importer.builder.emitter.functions, "main": main})
