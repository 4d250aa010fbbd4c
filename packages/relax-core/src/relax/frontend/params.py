"""Weights that an importer kept as inputs."""

from typing import Any

from numpy.typing import NDArray

from relax import ir


def detach_params(mod: ir.IRModule) -> tuple[ir.IRModule, dict[str, list[NDArray[Any]]]]:
    """Take the values of the weights off a module that was imported with `keep_params_in_input`.

    Returns the module without them, and for each function the arrays to pass after its ordinary inputs.
    """
    functions, weights = dict(mod.functions), {}
    for name, func in mod.functions.items():
        if isinstance(func, ir.Function) and "params" in func.attrs:
            weights[name] = [constant.data for constant in func.attrs["params"]]
            functions[name] = func.without_attr("params")
    return mod.with_functions(functions), weights
