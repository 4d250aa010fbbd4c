"""The operators that reach outside the graph: Python functions, closures, assertions and printing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from relax import ir
from relax.errors import DTypeError, IRError
from relax.ir.infer import bind_arguments, require_scalar, stated_type
from relax.op.core import Builtin, as_tuple, destination_type

Types: TypeAlias = ir.Type | Sequence[ir.Type] | None
_NOTHING = ir.TupleType([])


def _assertion(call: ir.Call) -> ir.Type:
    ty = call.args[0].ty
    require_scalar(ty, "the condition of assert_op")
    if getattr(ty, "dtype", None) not in ("bool", None):
        raise DTypeError(f"the condition of assert_op must be a bool, not {ty}")
    return _NOTHING


def _closure(call: ir.Call) -> ir.Type:
    func, captured = call.args[0].ty, call.args[1].ty
    if not isinstance(func, ir.FuncType) or not isinstance(captured, ir.TupleType):
        raise IRError(f"make_closure needs a function and a tuple of values, not {func} and {captured}")
    if func.params is not None:
        last = func.params[max(len(func.params) - len(captured.fields), 0) :]
        bind_arguments(last, captured.fields, f"the closure of {call.args[0]}")
    return ir.ObjectType()


def _stated(call: ir.Call) -> ir.Type:
    return stated_type(call.ty_args)


CALL_DPS_PACKED = Builtin("call_dps_packed", _stated)
CALL_PURE_PACKED = Builtin("call_pure_packed", _stated)
MAKE_CLOSURE = Builtin("make_closure", _closure)
INVOKE_CLOSURE = Builtin("invoke_closure", _stated, pure=False)
INVOKE_PURE_CLOSURE = Builtin("invoke_pure_closure", _stated)
ASSERT_OP = Builtin("assert_op", _assertion, pure=False)
PRINT = Builtin("print", lambda call: _NOTHING, pure=False)


def _extern(func: str | ir.Expr) -> ir.Expr:
    return ir.ExternFunc(func) if isinstance(func, str) else func


def _types(*spellings: Types) -> list[ir.Type]:
    given = next((types for types in spellings if types is not None), ())
    return [ir.types.as_type(ty) for ty in (given if isinstance(given, Sequence) else [given])]


def call_packed(func: str | ir.Expr, *args: Any, ty_args: Types = None, sinfo_args: Types = None) -> ir.Call:
    """Call the Python function that `register_func` knows as `func`. It may have effects.

    `ty_args` is the type of its result, which is checked when it returns.
    """
    return ir.Call(_extern(func), args, ty_args=_types(ty_args, sinfo_args))


def call_pure_packed(
    func: str | ir.Expr, *args: Any, ty_args: Types = None, sinfo_args: Types = None
) -> ir.Call:
    """Like `call_packed`, for a function without effects: the call may be moved, merged or removed."""
    return ir.Call(CALL_PURE_PACKED, [_extern(func), *args], ty_args=_types(ty_args, sinfo_args))


def call_dps_packed(
    func: str | ir.Expr, args: Any, out_ty: Types = None, *, out_sinfo: Types = None
) -> ir.Call:
    """Call the registered function `func` on `args` and then on new tensors of `out_ty`, which it fills."""
    ty = destination_type("call_dps_packed", out_sinfo if out_ty is None else out_ty)
    return ir.Call(CALL_DPS_PACKED, [_extern(func), as_tuple(args)], ty_args=[ty])


def make_closure(func: ir.Expr, args: Any) -> ir.Call:
    """The function `func` with `args` as its last arguments."""
    return ir.Call(MAKE_CLOSURE, [func, as_tuple(args)])


def invoke_closure(
    closure: ir.Expr, args: Any, ty_args: Types = None, *, sinfo_args: Types = None
) -> ir.Call:
    """Call the result of `make_closure` with the arguments that it still lacks."""
    return ir.Call(INVOKE_CLOSURE, [closure, as_tuple(args)], ty_args=_types(ty_args, sinfo_args))


def invoke_pure_closure(
    closure: ir.Expr, args: Any, ty_args: Types = None, *, sinfo_args: Types = None
) -> ir.Call:
    """Like `invoke_closure`, for a function without effects."""
    return ir.Call(INVOKE_PURE_CLOSURE, [closure, as_tuple(args)], ty_args=_types(ty_args, sinfo_args))


def assert_op(condition: Any, format_args: Any = (), format: str | ir.Expr = "") -> ir.Call:
    """Stop the program unless the scalar `condition` is true. Each {} in `format` shows an argument."""
    return ir.Call(ASSERT_OP, [condition, format, *as_tuple(() if format_args is None else format_args)])


def print(*values: Any, format: str | ir.Expr = "") -> ir.Call:
    """Print `values` when the program runs, each in the place of a {} if there is a `format`."""
    return ir.Call(PRINT, [format, *values])
