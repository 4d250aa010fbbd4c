"""Modules, FX graphs and TorchScript, which `torch.export` traces on inputs of the types that are given."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from relax import dtypes, ir, sym
from relax.errors import InputError, ModelError, RelaxError
from relax.sym import Dim
from relax.sym.named import named
from relax_frontend_torch.branches import unrecorded_branches
from relax_frontend_torch.exported import import_program
from relax_frontend_torch.tensors import dtype_name, torch_dtype
from relax_frontend_torch.torchscript import Interpreter

_EXAMPLE_SIZES = ((5, 2), (64, 32), (224, 0))
"""The first size and the step between those that stand in for symbols. Models of images need the larger."""


@dataclass(frozen=True)
class _Declared:
    name: str
    shape: tuple[Dim, ...]
    dtype: str


def _size(size: Any, place: str) -> Dim:
    if size is None or (isinstance(size, int) and size == -1):
        return sym.Var(place)
    if isinstance(size, str) and size.isidentifier():
        return named(size)
    if isinstance(size, sym.Var) or (isinstance(size, int | np.integer) and size >= 0):
        return sym.as_dim(size)
    raise InputError(f"a size in input_info is a number, a name or None, not {size!r}")


def _declared(entry: Any, name: str) -> _Declared:
    match entry:
        case torch.Tensor():
            return _Declared(name, tuple(entry.shape), dtype_name(entry.dtype))
        case [str() as name, [[*shape], dtype]]:
            pass
        case [str() as name, [*shape]]:
            dtype = "float32"
        case [[*shape], dtype]:
            pass
        case _:
            raise InputError(f'an entry of input_info looks like (("batch", 768), "float32"), not {entry!r}')
    sizes = tuple(_size(size, f"{name}_dim{axis}") for axis, size in enumerate(shape))
    return _Declared(
        name, sizes, dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtypes.canonical(dtype)
    )


def _input_names(model: torch.nn.Module, count: int) -> list[str]:
    if isinstance(model, Interpreter):
        names, least, most = (
            model.input_names,
            len(model.input_names) - len(model.defaults),
            len(model.input_names),
        )
    else:
        listed = inspect.signature(model.forward).parameters.values()
        positional = [p for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names, least = [p.name for p in positional], sum(p.default is p.empty for p in positional)
        most = count if any(p.kind == p.VAR_POSITIONAL for p in listed) else len(names)
    if not least <= count <= most:
        raise InputError(f"input_info has {count} entries, but the model takes ({', '.join(names)})")
    return [*names, *(f"input{index}" for index in range(len(names), count))][:count]


def _export(model: torch.nn.Module, inputs: Sequence[_Declared]) -> ExportedProgram:
    symbols = list(
        dict.fromkeys(size for entry in inputs for size in entry.shape if isinstance(size, sym.Var))
    )
    failures = []
    for first, step in _EXAMPLE_SIZES if symbols else _EXAMPLE_SIZES[:1]:
        sizes = {symbol: first + step * index for index, symbol in enumerate(symbols)}
        examples, dynamic = [], torch.export.ShapesCollection()
        for entry in inputs:
            # Tracing reads no values, so the memory is never touched.
            examples.append(
                torch.empty([sym.evaluate(s, sizes) for s in entry.shape], dtype=torch_dtype(entry.dtype))
            )
            dynamic[examples[-1]] = {
                axis: torch.export.Dim.DYNAMIC
                for axis, size in enumerate(entry.shape)
                if isinstance(size, sym.Var)
            }
        try:
            with torch.no_grad(), unrecorded_branches() as places:
                program = torch.export.export(
                    model, tuple(examples), dynamic_shapes=dynamic if symbols else None
                )
        except RelaxError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        if places:
            warnings.warn(
                f"the model branches on whether a size is 1, at {', '.join(places)}. The compiled model "
                "takes the branch for larger sizes even then; torch.cond or a fixed size avoids that",
                stacklevel=3,
            )
        return program
    raise ModelError(f"PyTorch cannot trace the model on these inputs: {failures[0]}") from failures[0]


def from_pytorch(
    model: torch.nn.Module, input_info: Sequence[Any], *, keep_params_as_input: bool = False
) -> ir.IRModule:
    """Import an `nn.Module`, an FX graph or a TorchScript module.

    `input_info` has a pair (shape, dtype) for each input, or an example tensor. A size is a number, the
    name of a symbol, or None for a symbol of its own. One output comes bare, and several as a flat tuple.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(input_info, list | tuple):
        raise InputError(f"input_info must be a list with an entry for each input, not {input_info!r}")
    model = Interpreter(model) if isinstance(model, torch.jit.ScriptModule) else model
    inputs = list(map(_declared, input_info, _input_names(model, len(input_info))))
    names = [entry.name for entry in inputs]
    if len(set(names)) < len(names):
        raise InputError(f"two inputs have one name: {', '.join(names)}")
    symbols = {(entry.name, axis): size for entry in inputs for axis, size in enumerate(entry.shape)}
    return import_program(_export(model, inputs), keep_params_as_input, True, names, symbols)


def from_fx(
    model: torch.fx.GraphModule, input_info: Sequence[Any], *, keep_params_as_input: bool = False
) -> ir.IRModule:
    """Import the result of `torch.fx.symbolic_trace`, as `from_pytorch` does."""
    return from_pytorch(model, input_info, keep_params_as_input=keep_params_as_input)
