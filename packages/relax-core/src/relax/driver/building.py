"""Importing a model, running the passes, and assembling the result."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relax import ir, plugins, sym, te, transform
from relax.assembly import assemble
from relax.buffers import has_buffers, note_writes_to_caller
from relax.driver.precision import Calibration, Precision
from relax.driver.records import TuningRecord, TuningSource, assemble_tuned
from relax.driver.specializing import Specializations, specializing
from relax.driver.stateful import with_state
from relax.errors import InputError, ModelError, PluginError, limited_nesting
from relax.ir.normal_form import is_inline
from relax.lowering.tracing import kernel_call
from relax.memo import forgetting
from relax.pipeline import Pipeline, get_pipeline
from relax.runtime import Executable, Target
from relax.runtime.forking import delaying_forks
from relax.runtime.saving import is_saved
from relax.transform.collector import collecting_once
from relax.transform.passes import run_pass

_EXTRAS = {
    "onnx": (".onnx", ".ort", "ModelProto"),
    "torch": (".pt2", ".pt", "ExportedProgram"),
    "jax": (".mlir", ".mlirbc", ".stablehlo", "Exported", "Lowered"),
}
"""The endings of files and of class names that each extra reads, to name the one that is missing."""


@delaying_forks()
@collecting_once()
@forgetting()
@limited_nesting()
def build(
    mod: ir.IRModule | ir.Function | te.PrimFunc,
    target: str | Target | None = None,
    *,
    pipeline: Pipeline | str | None = None,
    relax_pipeline: Pipeline | str | None = None,
    specialize: Specializations = (),
    tuning: TuningSource | None = None,
    precision: str | None = None,
    calibration: Calibration | None = None,
    keep_wide: Sequence[str] = (),
) -> Executable:
    """Compile a module under the current `PassContext`. `pipeline` replaces the target's default passes.

    It may be a name for `get_pipeline`, and `relax_pipeline` is TVM's newer word for it.

    `specialize` adds versions for fixed sizes, as in `[{"seq": 128}]`. `tuning` is what `relax.tune` found.

    A `precision` of "bfloat16", "float16", "int8" or "int4" trades accuracy for speed and size. `calibration`
    is an iterable of typical inputs, each a dict, from which the last two take their scales. The layers named
    in `keep_wide`, where `*` stands for anything, stay as they are.
    """
    mod = _as_module(mod)
    if not isinstance(mod, ir.IRModule):
        raise InputError(
            f"relax.build takes an IRModule, not {type(mod).__name__}; relax.compile imports models"
        )
    chosen = Target(target)
    record = None if tuning is None else TuningRecord.of(tuning)
    pipeline = pipeline or relax_pipeline
    backend = chosen.new_backend()  # it can do what does not depend on the model while the passes run
    with chosen:  # for the passes that ask for the current target
        pipeline = get_pipeline(pipeline) if isinstance(pipeline, str) else pipeline
        lowered = lower(mod, chosen, pipeline, specialize, Precision(precision, calibration, keep_wide))
    return assemble(lowered, backend) if record is None else assemble_tuned(lowered, backend, record)


def _solved_inputs(kernel: te.PrimFunc) -> tuple[list[ir.Var], dict[sym.Var, sym.Dim]]:
    """Parameters for the inputs of `kernel`, and the value of each symbol that is no whole size of one.

    A stencil's input may have `n + 2` rows. Its parameter then has a new symbol there, and `n` is 2 less. The
    call checks that the sizes agree.
    """
    whole = {size for tensor in kernel.inputs for size in tensor.shape if isinstance(size, sym.Var)}
    params, values = [], dict[sym.Var, sym.Dim]()
    for tensor in kernel.inputs:
        shape = []
        for axis, size in enumerate(tensor.shape):
            size = sym.substitute(size, values)
            unknown, *others = list(sym.free_vars(size) - whole) or [None]
            if unknown is not None and not others and isinstance(step := sym.stride_of(size, unknown), int):
                rest, size = size - step * unknown, sym.Var(f"{tensor.name}_{axis}")
                values[unknown] = sym.maximum((size - rest) // step, 0)
                whole.add(size)
            shape.append(size)
        params.append(ir.Var(tensor.name, ir.TensorType(shape, tensor.dtype)))
    return params, values


def _with_caller(name: str, kernel: te.PrimFunc) -> ir.IRModule:
    """A module whose `main` takes the inputs of `kernel`, and returns its outputs."""
    name = "kernel" if name == "main" else name
    params, values = _solved_inputs(kernel)
    builder = ir.BlockBuilder()
    callee = builder.add_func(kernel, name)
    with builder.function("main", params):
        builder.emit_func_output(kernel_call(callee, kernel, params, values, len(kernel.outputs) > 1))
    return builder.get()


def _as_module(source: ir.IRModule | ir.Function | te.PrimFunc) -> ir.IRModule:
    """A lone kernel becomes a model too."""
    functions = source.functions if isinstance(source, ir.IRModule) else {"main": source}
    if len(functions) == 1 and isinstance(kernel := next(iter(functions.values())), te.PrimFunc):
        return _with_caller(next(iter(functions)), kernel)
    assert not isinstance(source, te.PrimFunc)
    return ir.IRModule.from_expr(source) if isinstance(source, ir.Function) else source


def _with_plain_entries(mod: ir.IRModule) -> ir.IRModule:
    """A fused or partitioned function is compiled where it is called, so a public one is given a caller."""
    callers = {}
    for name in mod.entry_points():
        if is_inline(func := mod[name]):
            params = [ir.Var(param.name_hint, param.ty) for param in func.params]
            attrs = {key: value for key, value in func.attrs.items() if key == "global_symbol"}
            call = ir.Call(func.without_attr("global_symbol"), params)
            callers[name] = ir.Function(params, call, is_pure=func.is_pure, attrs=attrs)
    return mod.with_functions({**mod.functions, **callers}) if callers else mod


def lower(
    mod: ir.IRModule,
    target: Target,
    pipeline: Callable[[ir.IRModule], ir.IRModule] | None,
    specialize: Specializations,
    precision: Precision | None = None,
) -> ir.IRModule:
    """The module after all passes, the last of which is always the buffer pass."""
    if has_buffers(mod):
        return mod
    ir.check_well_formed(mod)  # first, since normalising hides some faults
    mod = note_writes_to_caller(_with_plain_entries(mod))
    passes = (precision or Precision()).added_to(pipeline or transform.default_pipeline(target), target)
    mod = (specializing(passes, mod, specialize) if specialize else passes)(mod)
    backend = target.backend
    last = transform.StaticPlanBlockMemory(
        writes_in_place=backend.writes_in_place, alignment=backend.alignment
    )
    return run_pass(last, ir.normalize_module(mod), transform.PassContext.current(), optional=False)


@delaying_forks()
@collecting_once()
def import_model(source: Any, **options: Any) -> ir.IRModule:
    """A path, a ModelProto or an ExportedProgram as a module, by the frontend that accepts it."""
    if isinstance(source, ir.IRModule | ir.Function | te.PrimFunc):
        return plugins.with_options(_as_module, source, options)
    if isinstance(source, str | os.PathLike) and os.path.isfile(source) and is_saved(source):
        raise ModelError(f"{os.fspath(source)} is compiled already; relax.load and `relax run` open it")
    frontends = plugins.frontends()
    for frontend in frontends.values():
        if frontend.accepts(source):
            mod: ir.IRModule = frontend.load(source, **options)
            return mod
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else type(source).__name__
    if is_path and not os.path.exists(source):
        raise ModelError(f"{name} does not exist")
    for extra, endings in _EXTRAS.items():
        if extra not in frontends and name.lower().endswith(tuple(map(str.lower, endings))):
            raise PluginError(f"the frontend for {name} is not installed; install the '{extra}' extra")
    raise ModelError(
        f"no frontend reads {name if is_path else f'a {name}'}. Installed: {', '.join(frontends) or 'none'}"
    )


@collecting_once()
@forgetting()
def import_and_build(
    source: Any,
    target: Target,
    options: Mapping[str, Any],
    *,
    specialize: Specializations,
    tuning: TuningSource | None,
    precision: str | None,
    calibration: Calibration | None,
    keep_wide: Sequence[str],
    state: Mapping[str, str] | None,
    pipeline: Pipeline | str | None = None,
) -> Executable:
    """The work of `relax.compile`. A fault in the keywords shows before the model is read."""
    record = None if tuning is None else TuningRecord.of(tuning)
    narrowing = Precision(precision, calibration, keep_wide).keywords()
    mod = import_model(source, **options)
    if state is not None:
        mod = with_state(mod, state)
    return build(mod, target, pipeline=pipeline, specialize=specialize, tuning=record, **narrowing)
