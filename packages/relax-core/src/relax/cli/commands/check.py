"""`relax check`."""

from dataclasses import asdict
from typing import Annotated

import typer

from relax.cli import options, output, progress, session
from relax.errors import InputError
from relax.runtime.saving import is_saved
from relax.runtime.values import dense


def check(
    model: options.SourcePath,
    files: options.InputFiles = None,
    dims: options.Dims = None,
    seed: options.Seed = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(
            "--tolerance",
            min=0,
            metavar="ERROR",
            help="The relative error allowed. Default: 1e-4 for float32.",
        ),
    ] = None,
    target: options.Target = None,
    specialize: options.Specialize = None,
    tuning: options.Tuning = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Compare an ONNX model's outputs with ONNX Runtime's, and name the first node that differs."""
    from relax.frontend.onnx._comparison import Comparison, reference_runtime

    if is_saved(model) or model.suffix.lower() in (".pt", ".pt2"):
        raise InputError(f"ONNX Runtime cannot run {model}; give check the ONNX file")
    reference_runtime()
    ready = session.start(
        model,
        files=files,
        dims=dims,
        seed=seed,
        target=target,
        threads=threads,
        specialize=specialize,
        tuning=tuning,
    )
    with progress.activity(f"Running {model.name}"):
        results = ready.model.run(ready.inputs)
        # ONNX Runtime converts no input by itself.
        inputs = {
            spec.name: dense(ready.inputs[spec.name], spec.dtype, spec.name) for spec in ready.model.inputs
        }
        comparison = Comparison(model, inputs, target, tolerance)
        differences = comparison.outputs(results)
    wrong, culprit = next((found for found in differences if not found.agrees), None), None
    if wrong is not None:
        with progress.activity("Looking for the first node that differs"):
            culprit = comparison.culprit(wrong)

    if as_json:
        found = {"outputs": list(map(asdict, differences)), "first_node": culprit and asdict(culprit)}
        output.print_json(ready.record() | {"agrees": wrong is None} | found)
    else:
        rows = [
            (d.name, _error_text(d.error), "agrees" if d.agrees else "differs", d.remark) for d in differences
        ]
        output.print_table(("output", "error", "", ""), rows)
        if wrong is None:
            print("\nAll outputs agree with ONNX Runtime.")
        elif culprit is not None:
            value = culprit.difference
            how = value.remark or f"error {_error_text(value.error)}"
            print(f"\nThe first node that differs is {culprit.name!r} ({culprit.op_type}).")
            print(f"Its output {value.name!r}: {how}.")
    if wrong is not None:
        raise typer.Exit(1)


def _error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"
