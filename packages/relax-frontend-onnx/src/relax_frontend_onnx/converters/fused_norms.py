"""The norms that ONNX Runtime's optimiser fuses with a residual, or with BERT's embeddings."""

from collections.abc import Callable
from typing import Any

from relax import op
from relax.errors import ModelError
from relax.ir import Expr
from relax_frontend_onnx.converters.normalization import layer_norm
from relax_frontend_onnx.indices import positions, rows_at
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import converter
from relax_frontend_onnx.values import narrowed, widened


def _with_skip(node: Node, x: Expr, skip: Expr, bias: Expr | None) -> Any:
    """The sum in at least float32, since a norm can be finite where a sum in 16 bits is not."""
    node.require_shape(skip, [*skip.shape[:-2], *x.shape[-2:]], "skip")  # only the batch is broadcast
    total = widened(x) if bias is None else widened(x) + widened(bias)
    return total + op.broadcast_to(widened(skip), x.shape)


@converter("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    node: Node,
    x: Expr,
    skip: Expr,
    gamma: Expr,
    beta: Expr | None,
    bias: Expr | None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _with_skip(node, x, skip, bias)
    y, *moments = layer_norm(node, total, gamma, beta, epsilon=epsilon)
    return [y.astype(x.dtype), *(moments or [None, None]), narrowed(total, x.dtype)]


@converter("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Node, x: Expr, skip: Expr, gamma: Expr, bias: Expr | None, *, epsilon: float = 1e-12
) -> Any:
    total = _with_skip(node, x, skip, bias)
    y = op.nn.rms_norm(total, gamma, -1, epsilon).astype(x.dtype)
    if not node.wants(1) and not node.wants(2):
        return [y, None, None, narrowed(total, x.dtype)]
    inverse = op.rsqrt(op.mean(total * total, -1, keepdims=True) + epsilon).astype("float32")
    return [y, op.zeros(inverse.shape, "float32"), inverse, narrowed(total, x.dtype)]


def embedded(
    node: Node,
    ids: Expr,
    segment_ids: Expr | None,
    words: Expr,
    position_table: Expr,
    segments: Expr | None,
    mask: Expr | None,
    position_ids: Expr | None,
    look_up: Callable[[Expr, Expr, str], Any] = rows_at,
) -> tuple[Any, Any]:
    """The sum of BERT's embeddings, and the length of each row."""
    batch, length = ids.shape
    for other, name in ((segment_ids, "segment_ids"), (mask, "mask")):
        if other is not None:
            node.require_shape(other, ids.shape, name)
    places = positions(length) if position_ids is None else position_ids
    total = look_up(words, ids, "input_ids") + look_up(position_table, places, "position_ids")
    if (segment_ids is None) != (segments is None):
        raise ModelError("the segments need both their ids and their embeddings")
    if segments is not None and segment_ids is not None:
        total = total + look_up(segments, segment_ids, "segment_ids")
    lengths = op.zeros([batch], "int32") if mask is None else op.sum(op.equal(mask, 1).astype("int32"), 1)
    return total, lengths


@converter("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    ids: Expr,
    segment_ids: Expr | None,
    words: Expr,
    position_table: Expr,
    segments: Expr | None,
    gamma: Expr,
    beta: Expr,
    mask: Expr | None,
    position_ids: Expr | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    one_of("mask_index_type", mask_index_type, 0, 1)
    total, lengths = embedded(node, ids, segment_ids, words, position_table, segments, mask, position_ids)
    return [op.nn.layer_norm(total, gamma, beta, -1, epsilon), lengths, total]
