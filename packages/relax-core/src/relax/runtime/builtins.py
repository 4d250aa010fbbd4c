"""The operators that the VM carries out itself, and the Python functions that programs can call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relax import ir, sym
from relax.errors import ExecutionError
from relax.plugins import suggestion
from relax.runtime.values import ShapeTuple

if TYPE_CHECKING:
    from relax.runtime.vm import VirtualMachine


@dataclass(frozen=True)
class Context:
    """What a builtin knows besides its arguments. `ty` is the type of its result."""

    vm: VirtualMachine
    attrs: ir.Attrs
    ty: ir.Type
    symbols: dict[sym.Var, int]


BUILTINS: dict[str, Callable[..., Any]] = {
    "shape_of": lambda context, tensor: ShapeTuple(tensor.shape),
    "tensor_to_shape": lambda context, tensor: ShapeTuple(
        context.vm.runner.to_host(tensor).reshape(-1).tolist()
    ),
}

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def get_global_func(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise ExecutionError(f"no function is registered as '{name}'{suggestion(name, _FUNCTIONS)}")
    return _FUNCTIONS[name]
