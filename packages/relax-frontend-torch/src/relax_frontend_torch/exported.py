"""A `torch.export` program as a Relax module."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from relax import ir
from relax.errors import InputError, UnsupportedError
from relax.sym import Dim
from relax_frontend_torch.assumptions import guard_checks, range_checks
from relax_frontend_torch.decompositions import decomposed
from relax_frontend_torch.graph import Translator, recorded_value
from relax_frontend_torch.interface import Input, parameters, value_of
from relax_frontend_torch.node import Node, require
from relax_frontend_torch.refusals import refuse_training, refuse_unsupported

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def from_exported_program(
    exported_program: ExportedProgram,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
) -> ir.IRModule:
    """Import the result of `torch.export.export`. Its dynamic dimensions become symbols.

    Nested inputs and outputs are flattened, and `main` returns a tuple, unless it has one output and
    `unwrap_unit_return_tuple` is set. Weights are constants, unless `keep_params_as_input` makes them
    further parameters, whose values `relax.frontend.detach_params` gives.
    """
    if not isinstance(exported_program, ExportedProgram):
        raise InputError(
            f"from_exported_program takes the result of torch.export.export, not "
            f"{type(exported_program).__name__}; from_pytorch takes a module, and relax.compile a file"
        )
    return import_program(exported_program, keep_params_as_input, unwrap_unit_return_tuple)


def _refuse_effects(program: ExportedProgram) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            message = (
                f"the model writes into its input '{spec.target}'; the compiled model leaves it as it is"
            )
            warnings.warn(message, stacklevel=4)
        elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise UnsupportedError(
                f"the model changes '{spec.target}' as it runs, but a compiled model keeps no state. Call "
                "model.eval(), or make the state an input and an output"
            )
        elif spec.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(f"the program has gradients or side effects ({spec.kind.name.lower()})")


def _output_names(program: ExportedProgram, count: int) -> list[str]:
    """Each output's place in the model's result, such as "logits" or "hidden_states.2"."""
    paths = [f"output{index}" for index in range(count)]
    spec = program.call_spec.out_spec
    if spec is not None and spec.num_leaves == count:
        for path, index in pytree.tree_flatten_with_path(pytree.tree_unflatten(range(count), spec))[0]:
            if path and isinstance(index, int):
                steps = [str(key).strip("[].'") for key in path]
                paths[index] = "output" * steps[0].isdigit() + ".".join(steps)
    return paths


def import_program(
    program: ExportedProgram,
    keep_params: bool,
    unwrap: bool,
    names: Sequence[str] = (),
    symbols: Mapping[tuple[str, int], Dim] | None = None,
) -> ir.IRModule:
    """`names` replace those of the inputs, and `symbols` those of their sizes, by name and axis."""
    translator = Translator()
    refuse_training(program.graph_module)
    original, program = program, decomposed(program, translator.converters)
    refuse_unsupported(program.graph_module, translator.converters)
    _refuse_effects(program)

    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
    state: dict[Any, Any] = {**program.constants, **program.state_dict}
    values: dict[torch.fx.Node, Any] = {}
    inputs: dict[torch.fx.Node, Input] = {}
    for node, spec in specs.items():
        if spec.kind in _WEIGHTS:
            values[node] = translator.constant(state[spec.target])
        elif spec.kind != InputKind.USER_INPUT:
            raise UnsupportedError(f"the program's input '{node.name}' is a {spec.kind.name.lower()}")
        elif isinstance(spec.arg, ConstantArgument):
            values[node] = spec.arg.value
        else:
            inputs[node] = Input(names[len(inputs)] if names else node.name, recorded_value(node))
    params = parameters(list(inputs.values()), translator.sizes, symbols)
    values.update(zip(inputs, map(value_of, inputs.values(), params)))

    attrs: dict[str, Any] = {}
    if keep_params:
        weights: dict[ir.Constant, ir.Var] = {}
        for node in (node for node, spec in specs.items() if spec.kind in _WEIGHTS):
            values[node] = weights.setdefault(values[node], ir.Var(node.name, values[node].ty))
        attrs = {"num_input": len(params), "params": list(weights)}
        params += weights.values()

    with translator.scope(params):
        leaves = [values[node] for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        checks = (
            *range_checks(original, list(inputs.values()), translator.sizes),
            *guard_checks(original, leaves, translator.sizes),
        )
        for cond, message in checks:
            require(translator.emitter, cond, message)
        for node, entry in inputs.items():
            values[node] = translator.settle(Node(translator, node), values[node], entry.recorded)
        results = translator.run(program.graph_module, [values[node] for node in specs])
        kinds = [spec.kind for spec in program.graph_signature.output_specs]
        results = [value for value, kind in zip(results, kinds) if kind == OutputKind.USER_OUTPUT]
        outputs = {
            name: value
            for name, value in zip(_output_names(program, len(results)), results)
            if value is not None and not isinstance(value, str)
        }
        body = translator.close(list(outputs.values()), bare=unwrap and len(outputs) == 1)
    return translator.module(params, body, output_names=list(outputs), **attrs)
