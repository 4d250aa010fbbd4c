"""`relax inspect`."""

from collections import Counter
from typing import Annotated

import typer
from rich.filesize import decimal

from relax import driver, ir
from relax.cli import options, output, progress


def inspect(
    model: options.ModelPath,
    show_ir: Annotated[bool, typer.Option("--ir", help="Also print the imported program.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs and operators."""
    with progress.activity(f"Reading {model.name}"):
        mod = driver.import_model(model)
    inputs, outputs = ([output.tensor_record(s.name, s) for s in specs] for specs in driver.signature(mod))
    functions = [func for func in mod.functions.values() if isinstance(func, ir.Function)]
    exprs = list(ir.post_order(ir.Tuple(functions)))
    operators = Counter(sorted(e.op_name for e in exprs if isinstance(e, ir.Call) and e.op_name))
    constants = [expr.data for expr in exprs if isinstance(expr, ir.Constant)]
    weights = {
        "values": sum(data.size for data in constants),
        "bytes": sum(data.nbytes for data in constants),
    }
    if as_json:
        record = {"model": str(model), "inputs": inputs, "outputs": outputs, "weights": weights}
        record["operators"] = dict(operators.most_common())
        output.print_json(record | ({"ir": mod.script()} if show_ir else {}))
        return
    output.print_tensors("input", inputs)
    print()
    output.print_tensors("output", outputs)
    print()
    output.print_table(("operator", "calls"), operators.most_common())
    print(f"\n{operators.total():,} calls. {weights['values']:,} weights in {decimal(weights['bytes'])}.")
    if show_ir:
        print(f"\n{mod.script()}")
