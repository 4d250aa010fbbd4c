"""Quantisation-aware training: products see their operands as 8-bit integers would give them.

Rounding has no useful gradient, so it is passed *straight through*, as if the value had not been rounded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relax import ir, op, te
from relax.errors import InputError
from relax.transform import PassContext, module_pass
from relax_nn.gradient.registry import register_gradient
from relax_nn.training.backbone import Backbone

_LEVELS = 255
"""The highest level of an activation, which is a uint8."""
_WEIGHT_LEVELS = 127
"""The highest level of a weight, which is an int8 that is symmetric around 0."""
_TINY = 1e-30
"""The least scale, so that a tensor of zeros is not divided by 0."""


def _grid(low: Any, high: Any, functions: Any) -> tuple[Any, Any]:
    """The scale and the zero point for a range that holds 0. `functions` is `op` or numpy."""
    scale = functions.maximum((high - low) / _LEVELS, _TINY)
    return scale, functions.round(-low / scale)


@op.operator("training.fake_quantize")
def fake_quantize(data: te.Tensor, low: te.Tensor, high: te.Tensor) -> te.Tensor:
    """The nearest of 256 evenly spaced values from about `low` to `high`, one of which is 0.

    If those two are equal, no range has been seen yet, and `data` stays as it is.
    """
    scale, zero = _grid(low, high, op)
    return op.where(low < high, (op.clip(op.round(data / scale) + zero, 0, _LEVELS) - zero) * scale, data)


@op.operator("training.fake_quantize_weights")
def fake_quantize_weights(weights: te.Tensor, axis: int) -> te.Tensor:
    """The nearest of 255 values around 0, with a scale for each place along `axis`."""
    others = [other for other in range(weights.ndim) if other != axis]
    scale = op.maximum(op.max(op.abs(weights), others, keepdims=True) / _WEIGHT_LEVELS, _TINY)
    return op.round(weights / scale) * scale


@register_gradient(fake_quantize)
def _through_data(call: ir.Call, result: ir.Expr, gradient: ir.Expr) -> dict[str, ir.Expr | None]:
    """Straight through, but for the values that were clipped: a small change of those changes nothing."""
    data, low, high = call.args
    is_clipped = op.logical_and(op.logical_or(data < low, data > high), low < high)
    return {"data": op.where(is_clipped, 0, gradient), "low": None, "high": None}


@register_gradient(fake_quantize_weights)
def _through_weights(call: ir.Call, result: ir.Expr, gradient: ir.Expr) -> dict[str, ir.Expr | None]:
    return {"weights": gradient}


def _output_axis(call: ir.Call) -> int | None:
    """The axis of a product's weights along which its outputs lie, or None if this is no such product."""
    if call.op_name in ("matmul", "linear") and len(call.args[1].shape) == 2:
        return int(call.op_name == "matmul")
    is_convolution = call.op_name in ("nn.conv1d", "nn.conv2d", "nn.conv3d")
    return int(call.attrs.kernel_layout.index("O")) if is_convolution else None


@module_pass(name="InsertFakeQuantization")
class InsertFakeQuantization:
    """Simulate int8 in each float32 matmul and convolution by a weight. Run it before `SetupTrainer`.

    The range of each product's input is state: a moving average, of which `momentum` stays in each step. The
    products of weights that match a pattern in `keep_wide` are left alone.
    """

    def __init__(self, momentum: float = 0.99, keep_wide: Sequence[str] = ()) -> None:
        if not 0 <= momentum < 1:
            raise InputError(f"momentum must be at least 0 and less than 1, not {momentum!r}")
        self.momentum, self.keep_wide = momentum, [keep_wide] if isinstance(keep_wide, str) else keep_wide

    def _observed(self, emitter: ir.Emitter, data: ir.Expr, name: str) -> ir.Expr:
        """`data` with fake quantisation, and the update of the range that is kept as the state `name`.

        The range is that of the earlier steps, so that one row's result does not depend on its batch.
        """
        states = f"{name}.low", f"{name}.high"
        old = [emitter.emit(op.read_state(state, ir.TensorType((), "float32"))) for state in states]
        seen, is_first_step = op.grad.no_grad(data), op.equal(*old)
        ends = op.minimum(op.min(seen), 0), op.maximum(op.max(seen), 0)  # 0 must be one of the levels
        for state, kept, new in zip(states, old, list(map(emitter.emit, ends))):
            average = kept * self.momentum + new * (1 - self.momentum)
            emitter.emit(op.update_state(state, op.where(is_first_step, new, average)))
        return emitter.emit(fake_quantize(data, *old))

    def transform_module(self, mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
        backbone, inputs = Backbone.of(mod), dict[ir.Expr, ir.Expr]()
        weights = set(backbone.weights) - backbone.matching(self.keep_wide, "keep_wide")
        outermost = {binding.var for binding in backbone.func.seq.bindings}  # only there can state be updated

        def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
            call = binding.value
            if not isinstance(call, ir.Call) or binding.var not in outermost:
                return None
            if (axis := _output_axis(call)) is None:
                return None
            data, operand, *rest = call.args
            view = emitter.value_of(operand)
            weight = view.args[0] if isinstance(view, ir.Call) and view.op_name == "permute_dims" else view
            if weight not in weights or (data.dtype, weight.dtype) != ("float32", "float32"):
                return None
            if data not in inputs:  # products that share an input share its rounding
                inputs[data] = self._observed(emitter, data, f"input_range.{len(inputs)}")
            return call.replace(args=[inputs[data], fake_quantize_weights(operand, axis), *rest])

        func = ir.rewrite_bindings(backbone.func, visit, ir.Emitter(mod))
        if not inputs:
            raise InputError(
                f"'{backbone.name}' has no float32 matmul or convolution by a weight to quantise"
            )
        return mod.with_functions({**mod.functions, backbone.name: func})


def made_real(call: ir.Call) -> ir.Expr | None:
    """What stands for `call` once weights and ranges are constants: real levels for simulated ones."""
    first = call.args[0] if call.args else None
    # A transposed weight is folded here, so that its rounding finds a constant.
    if call.op_name == "permute_dims" and isinstance(first, ir.Constant):
        return ir.Constant(first.data.transpose(call.attrs.axes))
    if call.op is fake_quantize_weights and isinstance(first, ir.Constant):
        axis, weights = call.attrs.axis, first.data
        others = tuple(other for other in range(weights.ndim) if other != axis)
        scale = np.maximum(np.abs(weights).max(others, keepdims=True) / np.float32(_WEIGHT_LEVELS), _TINY)
        levels, zeros = np.round(weights / scale).astype(np.int8), np.zeros(scale.size, np.int8)
        return op.dequantize(*map(ir.Constant, (levels, scale.ravel(), zeros)), axis)  # type: ignore[no-any-return]
    if call.op is fake_quantize:
        low, high = (end.data for end in call.args[1:] if isinstance(end, ir.Constant))
        if low == high:
            return first
        scale, zero = _grid(low, high, np)
        grid = ir.const(scale, "float32"), ir.const(zero, "uint8")
        return op.dequantize(op.quantize(first, *grid, out_dtype="uint8"), *grid)  # type: ignore[no-any-return]
    return None
