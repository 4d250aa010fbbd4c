"""Activation functions."""

from collections.abc import Callable
from typing import Any

from relax import dtypes, op, sym
from relax.ir import Expr
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import converter
from relax_frontend_onnx.values import narrowed, widened


@converter("LeakyRelu")
def leaky_relu(node: Node, x: Expr, *, alpha: float = 0.01) -> Any:
    return op.nn.leakyrelu(x, alpha)


@converter("PRelu")
def prelu(node: Node, x: Expr, slope: Expr) -> Any:
    """Before opset 7, a vector of slopes is one for each channel. Since then, it broadcasts as in numpy."""
    if node.opset < 7 and len(slope.shape) == 1 and not sym.same(slope.shape[0], 1):
        return op.nn.prelu(x, slope, 1)
    return op.where(x < 0, x * op.broadcast_to(slope, x.shape), x)


@converter("ThresholdedRelu")
def thresholded_relu(node: Node, x: Expr, *, alpha: float = 1.0) -> Any:
    return op.where(x > alpha, x, 0)


@converter("Shrink")
def shrink(node: Node, x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    """Integers go through floats, since the standard's function would cut `bias` and `lambd` first."""
    wide = widened(x) if dtypes.is_float(x.dtype) else x.astype("float64")
    return narrowed(op.where(wide < -lambd, wide + bias, op.where(wide > lambd, wide - bias, 0)), x.dtype)


@converter("Elu")
def elu(node: Node, x: Expr, *, alpha: float = 1.0) -> Any:
    return op.nn.elu(x, alpha)


@converter("Selu")
def selu(node: Node, x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return narrowed(op.nn.elu(widened(x), alpha) * gamma, x.dtype)


@converter("Celu")
def celu(node: Node, x: Expr, *, alpha: float = 1.0) -> Any:
    wide = widened(x)
    return narrowed(op.where(wide > 0, wide, op.expm1(wide / alpha) * alpha), x.dtype)


@converter("HardSigmoid")
def hard_sigmoid(node: Node, x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return narrowed(op.clip(widened(x) * alpha + beta, 0, 1), x.dtype)


@converter("HardSwish")
def hard_swish(node: Node, x: Expr) -> Any:
    wide = widened(x)
    return narrowed(wide * hard_sigmoid(node, wide, alpha=1 / 6), x.dtype)


@converter("Softplus")
def softplus(node: Node, x: Expr) -> Any:
    return op.log_add_exp(x, 0)


@converter("Softsign")
def softsign(node: Node, x: Expr) -> Any:
    wide = widened(x)
    return narrowed(wide / (op.abs(wide) + 1), x.dtype)


@converter("Mish")
def mish(node: Node, x: Expr) -> Any:
    wide = widened(x)
    return narrowed(wide * op.tanh(softplus(node, wide)), x.dtype)


@converter("Swish")
def swish(node: Node, x: Expr, *, alpha: float = 1.0) -> Any:
    wide = widened(x)
    return op.nn.silu(x) if alpha == 1 else narrowed(wide * op.sigmoid(wide * alpha), x.dtype)


@converter("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Expr, *, alpha: float = 1.702) -> Any:
    return swish(node, x, alpha=alpha)


@converter("Gelu", "com.microsoft.Gelu")
def gelu(node: Node, x: Expr, *, approximate: str = "none") -> Any:
    one_of("approximate", approximate, "none", "tanh")
    return op.nn.gelu_tanh(x) if approximate == "tanh" else op.nn.gelu(x)


@converter("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(node: Node, x: Expr, bias: Expr | None) -> Any:
    if bias is not None:
        node.require_shape(bias, x.shape[-1:], "the bias")
        x = x + bias
    return op.nn.gelu(x) if node.op_type == "BiasGelu" else op.nn.gelu_tanh(x)


@converter("ScaledTanh")
def scaled_tanh(node: Node, x: Expr, *, alpha: float, beta: float) -> Any:
    return op.tanh(x * beta) * alpha


@converter("ParametricSoftplus")
def parametric_softplus(node: Node, x: Expr, *, alpha: float, beta: float) -> Any:
    return softplus(node, x * beta) * alpha


@converter("Affine")
def affine(node: Node, x: Expr, *, alpha: float = 1.0, beta: float = 0.0) -> Any:
    return x * alpha + beta


BY_NAME: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "Relu": (lambda node, x: op.nn.relu(x), ()),
    "Tanh": (lambda node, x: op.tanh(x), ()),
    "Sigmoid": (lambda node, x: op.sigmoid(x), ()),
    "Clip": (lambda node, x, low, high: op.clip(x, low, high), ("low", "high")),
    "Elu": (elu, ("alpha",)),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (hard_swish, ()),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "ParametricSoftplus": (parametric_softplus, ("alpha", "beta")),
    "ScaledTanh": (scaled_tanh, ("alpha", "beta")),
    "Selu": (selu, ("alpha", "gamma")),
    "Softplus": (softplus, ()),
    "Softsign": (softsign, ()),
    "ThresholdedRelu": (thresholded_relu, ("alpha",)),
}
"""The activations that another layer's attribute may name, each with the names of its parameters in order."""
