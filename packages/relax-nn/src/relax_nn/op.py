"""The operators as TVM's `nn.op` spells them. Each also takes `name=`, for the variable of its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from relax import op, sym
from relax.errors import IRError, UnsupportedError
from relax.ir import Expr
from relax.op.authoring import Sizes
from relax_nn.emitting import (
    debug_func,
    extern,
    print_,
    tensor_expr_op,
    tensor_ir_inplace_op,
    tensor_ir_op,
    wrap_nested,
)

__all__ = [
    "add",
    "arange",
    "argsort",
    "astype",
    "broadcast_to",
    "chunk",
    "concat",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv3d",
    "cumsum",
    "debug_func",
    "divide",
    "empty",
    "equal",
    "exp",
    "extern",
    "floor",
    "full",
    "gelu",
    "get_timestep_embedding",
    "greater",
    "greater_equal",
    "group_norm",
    "interpolate",
    "layer_norm",
    "less",
    "less_equal",
    "log",
    "matmul",
    "max",
    "maximum",
    "min",
    "minimum",
    "multinomial_from_uniform",
    "multiply",
    "negative",
    "not_equal",
    "ones",
    "pad",
    "permute",
    "permute_dims",
    "prelu",
    "print_",
    "relu",
    "relu6",
    "renormalize_top_p_top_k_prob",
    "repeat",
    "reshape",
    "rms_norm",
    "sample_top_p_top_k_from_sorted_prob",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "subtract",
    "sum",
    "take",
    "tanh",
    "tensor_expr_op",
    "tensor_ir_inplace_op",
    "tensor_ir_op",
    "topk",
    "triu",
    "unsqueeze",
    "where",
    "wrap_nested",
    "zeros",
]


def _named(function: Any) -> Callable[..., Any]:
    """`function`, with its result bound under `name`."""

    @functools.wraps(function, updated=())
    def spelled(*args: Any, name: str | None = None, **options: Any) -> Any:
        return wrap_nested(function(*args, **options), name or function.__name__)

    return spelled


add, subtract, multiply, divide, matmul = map(
    _named, (op.add, op.subtract, op.multiply, op.divide, op.matmul)
)
maximum, minimum, negative, where = map(_named, (op.maximum, op.minimum, op.negative, op.where))
less, less_equal, equal = map(_named, (op.less, op.less_equal, op.equal))
greater, greater_equal, not_equal = map(_named, (op.greater, op.greater_equal, op.not_equal))
exp, log, floor, sqrt, square = map(_named, (op.exp, op.log, op.floor, op.sqrt, op.square))
sigmoid, tanh, relu, relu6, silu = map(_named, (op.sigmoid, op.tanh, op.nn.relu, op.nn.relu6, op.nn.silu))
softmax, softplus, prelu, rms_norm = map(_named, (op.nn.softmax, op.nn.softplus, op.nn.prelu, op.nn.rms_norm))
sum, max, min, sort, argsort, topk = map(_named, (op.sum, op.max, op.min, op.sort, op.argsort, op.topk))
astype, broadcast_to, reshape, repeat = map(_named, (op.astype, op.broadcast_to, op.reshape, op.repeat))
permute_dims, split, take, zeros, ones = map(_named, (op.permute_dims, op.split, op.take, op.zeros, op.ones))
permute = permute_dims
empty = zeros  # a value is never left undefined here


@_named
def unsqueeze(x: Expr, dim: int) -> Any:
    return op.expand_dims(x, dim)


@_named
def squeeze(x: Expr, axis: int = -1) -> Any:
    return op.squeeze(x, axis)


@_named
def concat(x: Sequence[Expr], dim: int) -> Any:
    return op.concat(x, dim)


@_named
def chunk(x: Expr, chunks: int, dim: int = 0) -> Any:
    return op.split(x, chunks, dim)


@_named
def triu(x: Expr, diagonal: int = 0) -> Any:
    return op.triu(x, diagonal)


@_named
def full(shape: Sequence[sym.Dim], fill_value: Any, dtype: str = "float32") -> Any:
    return op.full(shape, fill_value, dtype)


@_named
def arange(start: Any, end: Any = None, step: Any = 1, dtype: str = "float32") -> Any:
    return op.arange(start, end, step, dtype)


@_named
def cumsum(
    data: Expr, axis: int | None = None, dtype: str | None = None, exclusive: bool | None = None
) -> Any:
    return op.cumsum(data, axis, dtype, bool(exclusive))


@_named
def pad(x: Expr, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> Any:
    """`pad` has what goes before and what after, for each dimension from the first."""
    return op.nn.pad(x, pad, mode, value if mode == "constant" else None)


@_named
def gelu(x: Expr, approximate: str | None = None) -> Any:
    if approximate not in (None, "none", "tanh"):
        raise IRError(f"approximate must be None or 'tanh', not {approximate!r}")
    return op.nn.gelu_tanh(x) if approximate == "tanh" else op.nn.gelu(x)


def _convolution(operator: Any, layout: str) -> Callable[..., Any]:
    def convolve(
        x: Expr,
        weight: Expr,
        bias: Expr | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        data_layout: str = layout,
    ) -> Any:
        y = operator(x, weight, stride, padding, dilation, groups, data_layout)
        return y if bias is None else op.nn.bias_add(y, bias, data_layout.index("C"))

    convolve.__name__ = operator.__name__
    return _named(convolve)


conv1d, conv2d, conv3d = map(
    _convolution, (op.nn.conv1d, op.nn.conv2d, op.nn.conv3d), ("NCW", "NCHW", "NCDHW")
)


@_named
def conv1d_transpose(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    y = op.nn.conv1d_transpose(x, weight, stride, padding, output_padding, dilation, groups)
    return y if bias is None else op.nn.bias_add(y, bias, 1)


@_named
def layer_norm(
    x: Expr, normalized_shape: Sizes, weight: Expr | None = None, bias: Expr | None = None, eps: float = 1e-5
) -> Any:
    rank = len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1
    return op.nn.layer_norm(x, weight, bias, range(-rank, 0), eps)


@_named
def group_norm(
    x: Expr,
    num_groups: int,
    weight: Expr | None,
    bias: Expr | None,
    eps: float = 1e-5,
    channel_axis: int = 1,
    axes: Sequence[int] | None = None,
) -> Any:
    return op.nn.group_norm(x, weight, bias, num_groups, channel_axis, axes, eps)


@_named
def scaled_dot_product_attention(
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    """Attention on (batch, length, heads, width), as in TVM and unlike PyTorch. The mask is added."""
    return op.nn.attention(query, key, value, attn_mask, scale, "TopLeft" if is_causal else None)


@_named
def interpolate(
    x: Expr,
    size: sym.Dim | Sequence[sym.Dim] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: None = None,
    antialias: None = None,
    data_layout: str = "NCHW",
) -> Any:
    """Resize images to `size`, or by `scale_factor`."""
    if recompute_scale_factor is not None or antialias is not None:
        raise UnsupportedError("interpolate takes no recompute_scale_factor or antialias; use image.resize2d")
    if size is None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor or 1] * 2
        old = [x.shape[data_layout.index(axis)] for axis in "HW"]
        # A whole factor scales a symbol too. Any other needs a fixed size.
        size = [n * int(f) if f % 1 == 0 else int(n.__index__() * f) for n, f in zip(old, factors)]
    if mode == "nearest":
        return op.image.resize2d(x, size, None, data_layout, "nearest_neighbor", "asymmetric")
    corners = "align_corners" if align_corners else "half_pixel"
    return op.image.resize2d(x, size, None, data_layout, mode.removeprefix("bi"), corners)


@_named
def get_timestep_embedding(
    x: Expr,
    embedding_dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1,
    scale: float = 1,
    max_period: int = 10000,
) -> Any:
    """Sines and cosines of each time in `x`, at frequencies from 1 down to about 1 / `max_period`."""
    half = embedding_dim // 2
    rates = op.exp(op.arange(0, half, 1, "float32") * (-math.log(max_period) / (half - downscale_freq_shift)))
    angles = op.expand_dims(x.astype("float32"), 1) * rates * scale
    waves = [op.cos(angles), op.sin(angles)] if flip_sin_to_cos else [op.sin(angles), op.cos(angles)]
    return op.nn.pad(op.concat(waves, -1), [0, 0, 0, embedding_dim % 2])


def _own_rows(samples: Expr) -> Any:
    """The row of probabilities for each sample, if each has its own."""
    return op.reshape(op.arange(0, samples.shape[0], 1, "int64"), [samples.shape[0], 1])


@_named
def multinomial_from_uniform(
    prob: Expr, uniform_sample: Expr, sample_indices: Expr | None = None, dtype: str = "int64"
) -> Any:
    """For each uniform number in a column, a position drawn from the row of `prob` that its index names."""
    rows = _own_rows(uniform_sample) if sample_indices is None else sample_indices
    return op.multinomial_from_uniform(prob, uniform_sample, rows, dtype)


def _is_among_likeliest(sorted_prob: Expr, top_p: Expr, top_k: Expr) -> Any:
    """Whether each of the falling probabilities is among the first `top_k`, and needed to reach `top_p`."""
    rank = op.arange(0, sorted_prob.shape[1], 1, top_k.dtype)
    needed = (op.cumsum(sorted_prob, 1, exclusive=True) < top_p) & (rank < top_k)
    return needed | op.equal(rank, 0)


@_named
def sample_top_p_top_k_from_sorted_prob(
    sorted_prob: Expr,
    sorted_index: Expr,
    top_p: Expr,
    top_k: Expr,
    uniform_sample: Expr,
    sample_indices: Expr | None = None,
) -> Any:
    """For each uniform number, an entry of `sorted_index`, drawn from the likeliest of its row."""
    rows = op.reshape(_own_rows(uniform_sample) if sample_indices is None else sample_indices, [-1])
    is_kept = _is_among_likeliest(sorted_prob, top_p, top_k)
    # The sample is the first entry whose share of the running sum exceeds the uniform number.
    sums = op.take(op.cumsum(op.where(is_kept, sorted_prob, 0), 1), rows, 0)
    passed = op.sum((sums / op.max(sums, 1, True) <= uniform_sample).astype("int64"), 1, True)
    return op.gather_elements(op.take(sorted_index, rows, 0), op.minimum(passed, sorted_prob.shape[1] - 1), 1)


@_named
def renormalize_top_p_top_k_prob(prob: Expr, sorted_prob: Expr, top_p: Expr, top_k: Expr) -> Any:
    """`prob` with all but the likeliest of each row set to 0, and scaled to add up to 1 again."""
    least = op.min(op.where(_is_among_likeliest(sorted_prob, top_p, top_k), sorted_prob, math.inf), 1, True)
    kept = op.where(prob >= least, prob, 0)
    return kept / op.sum(kept, 1, True)
