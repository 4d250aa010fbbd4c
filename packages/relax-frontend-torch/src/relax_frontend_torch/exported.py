"""A `torch.export` program as a Relax module."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from relax import ir, op
from relax.errors import InputError
from relax.op.objects import random_key
from relax.sym import Dim
from relax_frontend_torch.aliases import copying_sizes
from relax_frontend_torch.decompositions import decomposed
from relax_frontend_torch.effects import changing_weights, overwrite
from relax_frontend_torch.gradients import with_detached_regions
from relax_frontend_torch.interface import Input, complex_types, parameters
from relax_frontend_torch.layouts import refuse_unknown_layouts, required_layouts
from relax_frontend_torch.main_function import MainFunction
from relax_frontend_torch.refusals import calls, is_random, refuse_training, refuse_unsupported
from relax_frontend_torch.translator import FailedNode, Translator, as_tensor, recorded_value
from relax_frontend_torch.versions import Version, user_inputs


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
    version = Version(exported_program, list(copying_sizes(exported_program)))
    return import_program([version], keep_params_as_input, unwrap_unit_return_tuple)


def _prepared(version: Version, translator: Translator) -> ExportedProgram:
    """The version's program, decomposed. Whatever cannot be imported is refused here, before any work."""
    refuse_training(version.program.graph_module, version.is_evaluating)
    program = with_detached_regions(version.program) if translator.may_be_trained else version.program
    program = decomposed(program, translator.converters)
    refuse_unsupported(program.graph_module, translator.converters)
    refuse_unknown_layouts(program.graph_module)
    return program


def import_program(
    versions: Sequence[Version],
    keep_params: bool,
    unwrap: bool,
    names: Sequence[str] = (),
    symbols: Mapping[tuple[str, int], Dim] | None = None,
    example: Sequence[Sequence[int]] = (),
) -> ir.IRModule:
    """Import a model's versions, of which the first is for all sizes that the others do not take.

    `names` replace those of the inputs, and `symbols` those of their sizes, by name and axis. The result is
    sure to take inputs of the shapes in `example`.
    """
    translator = Translator(may_be_trained=keep_params)
    programs = {version: _prepared(version, translator) for version in versions}
    nodes = user_inputs(programs[versions[0]])
    inputs = [
        Input(name, recorded_value(node)) for node, name in zip(nodes, names or [n.name for n in nodes])
    ]
    params = parameters(inputs, translator.sizes, symbols)
    changing = set[str]().union(*map(changing_weights, programs.values()))
    function = MainFunction(translator, inputs, params, changing, {} if keep_params else None)
    with translator.scope(params):
        if any(is_random(node) for program in programs.values() for node in calls(program.graph_module)):
            translator.leave_dataflow([])  # drawing a key is an effect
            translator.key = translator.emitter.bind(random_key())
            translator.emitter.start_block(True)
        try:
            results = function.emit_versions(programs)
        except FailedNode as failure:
            raise failure.error from None
        for (kind, which), value in results.items():
            if kind == "state":
                translator.emitter.emit(op.update_state(which, as_tensor(value)))
            elif kind == "input":
                overwrite(translator, params[which], value)
        outputs = {name: value for (kind, name), value in results.items() if kind == "output"}
        body = translator.close(list(outputs.values()), bare=unwrap and len(outputs) == 1)
    if example:
        function.check_example(example)

    attrs: dict[str, Any] = {"output_names": list(outputs), **complex_types(inputs, list(outputs.values()))}
    for program in programs.values():
        named = {node: entry.name for node, entry in zip(user_inputs(program), inputs)}
        if layouts := required_layouts(program.graph_module, named):
            attrs["input_layouts"] = [*attrs.get("input_layouts", ()), *layouts]
    if function.weights is not None:
        attrs |= {"num_input": len(params), "params": list(function.weights)}
        attrs["trainable_params"] = list(function.trainable)
        params += function.weights.values()
    return translator.module(params, body, **attrs)
