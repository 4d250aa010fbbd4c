"""`ShareLongRows`: the pass that gives sorts and scans of few, long rows their parallel forms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from relax import dtypes, ir, sym, te
from relax.lowering import Tracer, is_arithmetic, kernel_call
from relax.op.authoring import axis_or_flat, median_by, normalize_axis, replace_at, topk_by
from relax.te import Tensor
from relax.transform import PassContext, module_pass
from relax_target_cuda.long_rows.scanning import scan
from relax_target_cuda.long_rows.sorting import sorted_along

_MAX_SERIAL_ROW = 256
"""A row that cannot be longer than this stays with one thread. An estimate of what a few launches cost."""
_MANY_ROWS = 1 << 14
"""With this many rows, a thread for each occupies the GPU. An estimate: four warps a multiprocessor."""


def _sort(x: Tensor, attrs: ir.Attrs) -> Tensor:
    return sorted_along(*axis_or_flat(x, attrs.axis), attrs.descending)[0]


def _argsort(x: Tensor, attrs: ir.Attrs) -> Tensor:
    return sorted_along(*axis_or_flat(x, attrs.axis), attrs.descending)[1].astype(
        dtypes.canonical(attrs.dtype)
    )


def _topk(x: Tensor, attrs: ir.Attrs) -> Any:
    return topk_by(sorted_along, x, attrs.k, attrs.axis, attrs.ret_type, attrs.largest, attrs.dtype)


def _median(x: Tensor, attrs: ir.Attrs) -> Any:
    return median_by(sorted_along, x, attrs.axis, attrs.keepdims)


def _scan(kind: str, x: Tensor, attrs: ir.Attrs) -> Tensor:
    return scan(kind, *axis_or_flat(x, attrs.axis), attrs.dtype, attrs.exclusive, attrs.reverse)


_FORMS: dict[str, Callable[[Tensor, ir.Attrs], Any]] = {
    "sort": _sort,
    "argsort": _argsort,
    "topk": _topk,
    "median": _median,
    "cumsum": functools.partial(_scan, "sum"),
    "cumprod": functools.partial(_scan, "prod"),
}


def _has_long_rows(call: ir.Call) -> bool:
    if call.op_name not in _FORMS or not is_arithmetic(call):
        return False
    shape = tuple(call.args[0].shape)
    # With no axis, the operator works on the flattened tensor.
    shape, axis = ((sym.product(shape),), 0) if call.attrs.axis is None else (shape, call.attrs.axis)
    axis = normalize_axis(axis, len(shape))
    are_many = sym.bounds(sym.product(replace_at(shape, axis)))[0] >= _MANY_ROWS
    return sym.bounds(shape[axis])[1] > _MAX_SERIAL_ROW and not are_many


def _visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
    if not isinstance(call := binding.value, ir.Call) or not _has_long_rows(call):
        return None
    tracer, name = Tracer(emitter.functions), call.op_name or ""
    with te.tracing() as guards:
        result = _FORMS[name](tracer.operand(call.args[0]), call.attrs)
    func, args = tracer.function(result, guards)
    return kernel_call(emitter.add_func(func, name), func, args, {}, isinstance(result, tuple))


@module_pass(name="ShareLongRows", required=["ResolveShapes"])
def share_long_rows(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Let many threads of a GPU work on one long row of a sort or a scan."""
    # Most modules have none, and looking is quicker than rebuilding them.
    functions = (func for func in mod.functions.values() if isinstance(func, ir.Function))
    values = (
        binding.value for func in functions for seq in ir.sequences(func.seq) for binding in seq.bindings
    )
    if not any(isinstance(value, ir.Call) and _has_long_rows(value) for value in values):
        return mod
    return ir.rewrite_module(mod, lambda func: _visit)
