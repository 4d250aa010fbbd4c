"""Activation functions."""

import math

from relax import dtypes, te, tir
from relax.op.definition import float_dtype, operator
from relax.op.elementwise import exp, in_float32, log
from relax.op.statistics import max, sum
from relax.te import Tensor


@operator("nn.relu")
def relu(data: Tensor) -> Tensor:
    """`max(data, 0)`. NaN stays NaN."""
    return te.elementwise(lambda x: tir.max(x, 0), data, name="relu")


@operator("nn.gelu")
def gelu(data: Tensor) -> Tensor:
    """`data` times the standard normal distribution function of it."""
    return te.elementwise(
        in_float32(lambda x: x * 0.5 * (tir.erf(x * math.sqrt(0.5)) + 1)), data, name="gelu"
    )


@operator("nn.gelu_tanh")
def gelu_tanh(data: Tensor) -> Tensor:
    """GELU's approximation by tanh."""
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    formula = in_float32(lambda x: x / (tir.exp(x * (x * x * (-0.044715 * slope) - slope)) + 1))
    return te.elementwise(formula, data, name="gelu_tanh")


@operator("nn.silu")
def silu(data: Tensor) -> Tensor:
    """`data * sigmoid(data)`."""
    return te.elementwise(in_float32(lambda x: x / (tir.exp(-x) + 1)), data, name="silu")


def _below_peak(data: Tensor, axis: int) -> Tensor:
    wide = data.astype(dtypes.arithmetic(float_dtype(data)))
    return wide - max(wide, axis, keepdims=True)


@operator("nn.softmax")
def softmax(data: Tensor, axis: int = -1) -> Tensor:
    """Exponentials, scaled to add up to 1 along `axis`."""
    powers: Tensor = exp(_below_peak(data, axis))
    return (powers * (1 / sum(powers, axis, keepdims=True))).astype(data.dtype)


@operator("nn.log_softmax")
def log_softmax(data: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of the softmax."""
    shifted = _below_peak(data, axis)
    return (shifted - log(sum(exp(shifted), axis, keepdims=True))).astype(data.dtype)
