"""`relax inspect`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from relax import driver, ir
from relax.cli import options, output, progress
from relax.cli.tensor_files import Array
from relax.runtime.saving import is_saved, load_module


@dataclass(frozen=True)
class _Contents:
    signature: tuple[Sequence[driver.TensorSpec], Sequence[driver.TensorSpec]]
    calls: list[str]
    constants: Sequence[Array]
    text: Callable[[], str]
    target: str | None = None


def inspect(
    model: options.ModelPath,
    show_ir: Annotated[bool, typer.Option("--ir", help="Also print the program.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs and operators, or a .rlx file's kernels."""
    with progress.activity(f"Reading {model.name}"):
        found = _compiled(model) if is_saved(model) else _imported(model)
    inputs, outputs = ([output.tensor_record(s.name, s) for s in specs] for specs in found.signature)
    calls = Counter(sorted(found.calls))
    weights = {
        "values": sum(data.size for data in found.constants),
        "bytes": sum(data.nbytes for data in found.constants),
    }
    if as_json:
        record = {"model": str(model), "inputs": inputs, "outputs": outputs, "weights": weights}
        record |= {"target": found.target} if found.target else {}
        record["kernels" if found.target else "operators"] = dict(calls.most_common())
        output.print_json(record | ({"ir": found.text()} if show_ir else {}))
        return
    output.print_tensors("input", inputs)
    print()
    output.print_tensors("output", outputs)
    print()
    output.print_table(("kernel" if found.target else "operator", "calls"), calls.most_common())
    print(f"\n{calls.total():,} calls. {weights['values']:,} weights in {decimal(weights['bytes'])}.")
    if found.target:
        print(f"Compiled for {found.target}.")
    if show_ir:
        print(f"\n{found.text()}")


def _imported(path: Path) -> _Contents:
    mod = driver.import_model(path)
    functions = [func for func in mod.functions.values() if isinstance(func, ir.Function)]
    exprs = list(ir.post_order(ir.Tuple(functions)))
    operators = [expr.op_name for expr in exprs if isinstance(expr, ir.Call) and expr.op_name]
    constants = [expr.data for expr in exprs if isinstance(expr, ir.Constant)]
    return _Contents(driver.signature(mod), operators, constants, mod.script)


def _compiled(path: Path) -> _Contents:
    """The code is not loaded, so this works for a file that is meant for another machine."""
    model = driver.Model(exe := load_module(path))
    meta, target = exe.code.meta, exe.target
    if "triple" in meta:
        target += f" ({', '.join([meta['triple'], *meta.get('features', ())])})"
    kernels = [step.name for step in exe.steps()]
    return _Contents((model.inputs, model.outputs), kernels, exe.constants, exe.as_text, target)
