"""The operators that the VM carries out itself, and the Python functions that programs can call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from relax import dtypes, ir, sym
from relax.errors import ExecutionError, FailedAssertionError, InputError, PluginError
from relax.op.core import fields_of
from relax.plugins import suggestion
from relax.runtime.objects import OBJECT_BUILTINS
from relax.runtime.offloaded import offloaded
from relax.runtime.values import Closure, ShapeTuple, truth

if TYPE_CHECKING:
    from relax.runtime.vm import VirtualMachine


@dataclass(frozen=True)
class Context:
    """What a builtin knows besides its arguments. `ty` is the type of its result."""

    vm: VirtualMachine
    attrs: ir.Attrs
    ty: ir.Type
    symbols: dict[sym.Var, int]


def _without_dtypes(ty: ir.Type) -> ir.Type:
    if isinstance(ty, ir.TupleType):
        return ir.TupleType(list(map(_without_dtypes, ty.fields)))
    return ir.TensorType(ty.dims, None) if isinstance(ty, ir.TensorType) else ty


def _call_packed(context: Context, func: Any, *args: Any) -> Any:
    vm = context.vm
    if isinstance(func, Closure) or not callable(func):
        return vm.invoke(func, args)
    result = func(*map(vm.to_python, args))
    if context.ty == ir.TupleType([]):
        return ()
    # A wrong dtype is reported by the check that follows, rather than converted.
    return vm.from_python(
        result, _without_dtypes(context.ty), f"the result of {getattr(func, '__name__', func)}"
    )


def _call_dps_packed(context: Context, func: Any, args: tuple[Any, ...]) -> Any:
    outputs = []
    for ty in fields_of(context.ty):
        assert isinstance(ty, ir.TensorType) and ty.known is not None and ty.dtype
        shape = [sym.evaluate(dim, context.symbols) for dim in ty.known]
        if min(shape, default=0) < 0:
            raise ExecutionError(f"the output {ty} of call_dps_packed has the negative size {min(shape)}")
        outputs.append(context.vm.runner.to_device(np.zeros(shape, dtypes.to_numpy(ty.dtype))))
    _call_packed(replace(context, ty=ir.TupleType([])), func, *args, *outputs)
    return tuple(outputs) if isinstance(context.ty, ir.TupleType) else outputs[0]


def _make_closure(context: Context, func: Any, last: tuple[Any, ...]) -> Any:
    if isinstance(func, Closure):
        return replace(func, last=(*last, *func.last))
    return lambda *args: func(*args, *context.vm.to_python(last))


def _shown(context: Context, value: Any) -> str:
    if context.vm.runner.is_tensor(value):
        return str(context.vm.runner.to_host(value))
    if type(value) is tuple:
        return f"({', '.join(_shown(context, item) for item in value)})"
    return str(value)


def _formatted(context: Context, template: str, values: tuple[Any, ...]) -> str:
    """`template` with a value in the place of each {}, and those that are left over after it."""
    first, *pieces = template.split("{}", len(values))
    shown = [_shown(context, value) for value in values]
    text = first + "".join(value + piece for value, piece in zip(shown, pieces))
    return " ".join([text] * bool(text) + shown[len(pieces) :])


def _assert(context: Context, cond: Any, template: str, *values: Any) -> tuple[()]:
    if not truth(cond, context.vm.runner):
        raise FailedAssertionError(_formatted(context, template, values) or "an assertion failed")
    return ()


def _print(context: Context, template: str, *values: Any) -> tuple[()]:
    print(_formatted(context, template, values))
    return ()


BUILTINS: dict[str, Callable[..., Any]] = {
    **OBJECT_BUILTINS,
    "shape_of": lambda context, tensor: ShapeTuple(tensor.shape),
    "tensor_to_shape": lambda context, tensor: ShapeTuple(
        context.vm.runner.to_host(tensor).reshape(-1).tolist()
    ),
    "call_packed": _call_packed,
    "call_pure_packed": _call_packed,
    "call_dps_packed": _call_dps_packed,
    "call_codegen": lambda context, *args: _call_packed(
        context, offloaded(context.vm, **context.attrs), *args
    ),
    "make_closure": _make_closure,
    "assert_op": _assert,
    "print": _print,
}

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_func(func_name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """Let programs call `f` as `func_name`. Without `f` it is a decorator, and bare it takes the def's name.

    The function is given each tensor as a `relax.runtime.Tensor`, and may return arrays.
    """
    if callable(func_name):
        return register_func(func_name.__name__, func_name, override)
    if f is None:
        return lambda f: register_func(func_name, f, override)
    if not isinstance(func_name, str) or not callable(f):
        raise InputError(f"register_func takes a name and a function, not {func_name!r} and {f!r}")
    if _FUNCTIONS.get(func_name, f) is not f and not override:
        raise PluginError(f"a function is already registered as '{func_name}'; override=True replaces it")
    _FUNCTIONS[func_name] = f
    return f


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    """The function that is registered as `name`, or None if there is none and that is allowed."""
    if name not in _FUNCTIONS and not allow_missing:
        raise ExecutionError(f"no function is registered as '{name}'{suggestion(name, _FUNCTIONS)}")
    return _FUNCTIONS.get(name)
