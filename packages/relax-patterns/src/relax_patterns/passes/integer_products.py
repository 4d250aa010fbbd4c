"""`FakeQuantizationToInteger`: products of dequantised tensors, on their 8-bit integers."""

import math
from typing import Any, NamedTuple

import numpy as np

from relax import ir, op, sym
from relax.op.nn.sliding import both_sides, spatial_axes
from relax.transform import PassContext, function_pass
from relax_patterns.dpl import Match, rule
from relax_patterns.passes.constants import Array, array_of
from relax_patterns.passes.operators import Lookup, shape_of
from relax_patterns.passes.sweep import apply_rules, call_of, calls_in, producer

_BYTES = ("int8", "uint8")
_LONGEST_SUM = {"int32": 1 << 15, "float32": 1 << 7}
"""How many products of bytes each type is sure to add up exactly."""


class _Data(NamedTuple):
    """`(levels - zero) * scale`, where those two are scalars. Without a scale, the value is an int32."""

    levels: ir.Expr
    zero: ir.Expr
    scale: ir.Expr | None


def _is_single(expr: ir.Expr) -> bool:
    return sym.same(sym.product(shape_of(expr)), 1)


def _dequantized(look: Lookup, expr: ir.Expr) -> ir.Call | None:
    call = producer(look, expr, "dequantize")
    if call is None or call.dtype != "float32" or call.attrs.block_size:
        return None
    levels, scale, zero = call.args
    return call if levels.dtype == zero.dtype in _BYTES and scale.dtype == "float32" else None


def _data(look: Lookup, expr: ir.Expr) -> _Data | None:
    if call := _dequantized(look, expr):
        levels, scale, zero = call.args
        single = _is_single(scale) and _is_single(zero)
        return _Data(levels, op.reshape(zero, ()), op.reshape(scale, ())) if single else None
    difference = producer(look, expr, "subtract")
    widened = producer(look, difference.args[0] if difference else expr, "astype")
    if expr.dtype != "int32" or widened is None or (levels := widened.args[0]).dtype not in _BYTES:
        return None
    if difference is None:
        return _Data(levels, ir.const(0, levels.dtype), None)
    if widened.shape != expr.shape or not _is_single(offset := difference.args[1]):
        return None
    while view := producer(look, offset, "reshape"):
        offset = view.args[0]
    if (cast := producer(look, offset, "astype")) and cast.args[0].dtype == levels.dtype:
        return _Data(levels, op.reshape(cast.args[0], ()), None)
    known = array_of(look, offset)
    if known is None or (narrow := known.astype(levels.dtype)) != known:
        return None
    return _Data(levels, ir.Constant(narrow.reshape(())), None)


def _weights(look: Lookup, expr: ir.Expr, outputs: int) -> tuple[Array, Array, Array] | None:
    """Constant levels, and their zero point and scale for each place along the axis `outputs`."""
    turned = producer(look, expr, "permute_dims")
    call = _dequantized(look, turned.args[0] if turned else expr)
    arrays = [array_of(look, arg) for arg in call.args] if call else []
    if call is None or any(array is None for array in arrays):
        return None
    levels, scale, zero = (array for array in arrays if array is not None)
    order = list(turned.attrs.axes or range(levels.ndim)[::-1]) if turned else list(range(levels.ndim))
    if scale.size * zero.size != 1 and (call.attrs.axis - order[outputs]) % levels.ndim:
        return None
    return levels.transpose(order), zero.ravel(), scale.ravel()


def _scaled(sums: Any, data: _Data, scale: Array) -> Any:
    assert data.scale is not None
    return sums.astype("float32") * (data.scale * ir.Constant(scale))


@rule(call_of("matmul", "linear"))
def integer_matmul(match: Match) -> ir.Expr | None:
    (a, b, *bias), is_linear = match.root.args, match.root.op_name == "linear"
    data = _data(match.value_of, a)
    if data is None or data.scale is None or len(shape_of(b)) != 2 or match.root.dtype != "float32":
        return None
    weights = _weights(match.value_of, b, 0 if is_linear else 1)
    if weights is None or not sym.can_prove(a.shape[-1] <= _LONGEST_SUM["int32"]):
        return None
    levels, zero, scale = weights
    weight = ir.Constant(levels.T if is_linear else levels)
    result = _scaled(op.nn.quantized_matmul(data.levels, weight, data.zero, ir.Constant(zero)), data, scale)
    return result + bias[0] if bias and bias[0].ty != ir.TupleType([]) else result  # type: ignore[no-any-return]


def _convolved(conv: ir.Call, data: _Data, weight: Any, dtype: str) -> Any:
    """`conv` of the levels, padded with their zero point, which then comes off each whole sum."""
    rank, levels = len(conv.shape) - 2, data.levels
    pads = both_sides(conv.attrs.padding, rank)
    if set(pads) != {0}:
        widths = [0, 0, 0, 0, *(width for pair in zip(pads, pads[rank:]) for width in pair)]
        levels = op.nn.pad(levels, widths, pad_value=data.zero)
    sums = conv.replace(args=[levels, weight], padding=(0,) * 2 * rank, out_dtype=dtype)
    axes = tuple(range(1, rank + 2))
    totals = (
        ir.Constant(weight.data.sum(axes, dtype)) if isinstance(weight, ir.Constant) else op.sum(weight, axes)
    )
    return sums - data.zero.astype(dtype) * op.reshape(totals, [-1, *[1] * rank])


@rule(call_of("nn.conv1d", "nn.conv2d", "nn.conv3d"))
def integer_convolution(match: Match) -> ir.Expr | None:
    conv, look = match.root, match.value_of
    attrs, space = conv.attrs, spatial_axes(len(conv.shape) - 2)
    layouts = attrs.data_layout, attrs.out_layout or attrs.data_layout, attrs.kernel_layout
    if layouts != (f"NC{space}", f"NC{space}", f"OI{space}") or (data := _data(look, conv.args[0])) is None:
        return None
    weight = conv.args[1]
    fixed = all(isinstance(size, int) and size for size in weight.shape)
    if conv.dtype != conv.args[0].dtype or conv.dtype != weight.dtype or not fixed:
        return None
    if data.scale is None:
        return _convolved(conv, data, weight, "int32")  # type: ignore[no-any-return]
    if (weights := _weights(look, weight, 0)) is None:
        return None
    levels, zero, scale = weights
    terms = math.prod(levels.shape[1:])
    # A depthwise filter has no dot products, and floats multiply faster than int32 does.
    dtype = "float32" if levels.shape[1] == 1 and terms <= _LONGEST_SUM["float32"] else "int32"
    if terms > _LONGEST_SUM[dtype]:
        return None
    if zero.any() or dtype == "float32":
        zero = zero.reshape(-1, *[1] * (levels.ndim - 1))
        levels = np.subtract(levels, zero, dtype="float32" if dtype == "float32" else "int16")
    sums = _convolved(conv, data, ir.Constant(levels), dtype)
    return _scaled(sums, data, scale.reshape(-1, *[1] * len(space)))  # type: ignore[no-any-return]


@function_pass(opt_level=2, name="FakeQuantizationToInteger")
def fake_quantization_to_integer(func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
    """Multiply the 8-bit integers behind the operands of matmuls and convolutions, and scale the sums."""
    if not any(getattr(arg.ty, "dtype", None) in _BYTES for call in calls_in(func) for arg in call.args):
        return func
    return apply_rules(func, [integer_matmul, integer_convolution])
