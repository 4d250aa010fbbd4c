"""The attention operators that ONNX Runtime's optimisers write into models."""

from collections.abc import Sequence
from typing import Any

from relax import ir, op, sym
from relax.errors import ModelError, ShapeError, UnsupportedError
from relax.ir import Expr
from relax.sym import Dim
from relax_frontend_onnx.converters.slicing import parts_of
from relax_frontend_onnx.flags import flag
from relax_frontend_onnx.heads import (
    after_past,
    join_heads,
    per_row,
    positions,
    rotated,
    split_heads,
    swapped,
)
from relax_frontend_onnx.kernels.caches import append_to_cache
from relax_frontend_onnx.node import Node, one_of
from relax_frontend_onnx.registry import Ints, converter
from relax_frontend_onnx.values import integers


def _unpadded(node: Node, mask: Expr, batch: Dim, keys: Dim) -> Any:
    """Which keys count, from lengths, from ends and then starts, or from ones and zeros."""
    if len(mask.shape) in (2, 3):
        return op.expand_dims(mask > 0, [1, 2] if len(mask.shape) == 2 else [1])
    if len(mask.shape) != 1:
        raise UnsupportedError(f"a mask of shape {mask.shape} is not supported")
    rows = mask.shape[0]
    node.require(
        sym.equal(rows, batch) | sym.equal(rows, 2 * batch), f"a mask of {rows} entries is not supported"
    )
    if sym.same(rows, batch):
        return positions(keys) < per_row(mask)
    ends, starts = parts_of(node, op.nn.pad(mask, [(0, 2 * batch - rows)]), [batch, batch], 0)
    return op.logical_and(positions(keys) < per_row(ends), positions(keys) >= per_row(starts))


def _attend(
    node: Node,
    heads: Sequence[Expr],
    mask: Expr | None,
    bias: Expr | None,
    scale: float,
    causal: int,
    filter_value: float,
) -> Any:
    query, key, value = heads
    if mask is not None:
        # The filter value is added, so a row without any key weighs them as if none were hidden.
        visible = _unpadded(node, mask, query.shape[0], key.shape[1])
        penalty = op.where(visible, ir.const(0, "float32"), filter_value)
        bias = penalty if bias is None else bias.astype("float32") + penalty
    return join_heads(
        op.nn.attention(query, key, value, bias, scale or None, "BottomRight" if causal else None)
    )


@converter("com.microsoft.Attention")
def projected_attention(
    node: Node,
    x: Expr,
    weights: Expr,
    bias: Expr | None,
    mask: Expr | None,
    past: Expr | None,
    attention_bias: Expr | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    projected = op.matmul(x, weights) if bias is None else op.matmul(x, weights) + bias
    widths: Sequence[Dim] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    query, key, value = (split_heads(part, num_heads) for part in parts_of(node, projected, widths, 2))
    past_key, past_value = (None if past is None else op.take(past, integers(i), 0) for i in (0, 1))
    (key, present_key), (value, present_value) = after_past(past_key, key), after_past(past_value, value)
    y = _attend(node, (query, key, value), mask, attention_bias, scale, unidirectional, mask_filter_value)
    return y, op.stack([present_key, present_value]) if node.wants(1) else None


def _unpacked(packed: Expr, count: int) -> list[Any]:
    if len(packed.shape) != 5 or packed.shape[3] != count:
        raise ShapeError(f"the shape {packed.shape} is not (batch, length, heads, {count}, features)")
    return [op.take(packed, integers(i), 3) for i in range(count)]


@converter("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    q: Expr,
    k: Expr | None,
    v: Expr | None,
    bias: Expr | None,
    mask: Expr | None,
    attention_bias: Expr | None,
    past_key: Expr | None,
    past_value: Expr | None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    if k is None:
        heads = _unpacked(q, 3)
    elif v is None:
        heads = [split_heads(q, num_heads), *_unpacked(k, 2)]
    else:
        heads = [split_heads(x, num_heads) for x in (q, k, v)]
    if bias is not None:
        biases = parts_of(node, bias, [sym.product(x.shape[2:]) for x in heads], 0)
        # Keys and values that come split into heads are from a cache, and have had their bias.
        for i in range(1 if k is not None and len(k.shape) == 4 else 3):
            heads[i] = heads[i] + op.reshape(biases[i], heads[i].shape[2:])
    if unidirectional:
        node.require(
            sym.equal(heads[0].shape[1], heads[1].shape[1]), "causal attention needs a key for each query"
        )
    (key, present_key), (value, present_value) = (
        after_past(past_key, heads[1]),
        after_past(past_value, heads[2]),
    )
    y = _attend(node, (heads[0], key, value), mask, attention_bias, scale, unidirectional, mask_filter_value)
    return y, present_key, present_value


@converter("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    q: Expr,
    k: Expr | None,
    v: Expr | None,
    past_key: Expr | None,
    past_value: Expr | None,
    last_positions: Expr,
    total_length: Expr,
    cos: Expr | None,
    sin: Expr | None,
    position_ids: Expr | None,
    attention_bias: Expr | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Any:
    one_of("smooth_softmax", smooth_softmax, 0, -1)
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if k is None or v is None:
        query, key, value = parts_of(node, split_heads(q, sum(counts)), counts, 2)
    else:
        query, key, value = map(split_heads, (q, k, v), counts)
    (batch, queries), total = query.shape[:2], node.size(total_length)
    # A first prompt is padded at its end, and any later step is not.
    lengths = op.reshape(last_positions.astype("int64"), [batch]) + 1
    filled = (lengths - integers(queries)) * integers(flag(total != queries))
    places = op.expand_dims(filled, 1) + positions(queries)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the caches of cosines and sines")
        angles = [op.take(table, places if position_ids is None else position_ids, 0) for table in (cos, sin)]
        query, key = (rotated(x, angles[0], angles[1], rotary_interleaved) for x in (query, key))
    caches = []
    for past, new in ((past_key, key), (past_value, value)):
        past = op.zeros([batch, kv_num_heads, 0, new.shape[3]], new.dtype) if past is None else past
        caches.append(
            node.emit(append_to_cache(past, swapped(new), filled, sym.maximum(total, past.shape[2])))
        )
    key, value = (swapped(op.strided_slice(x, [2], [0], [total], assume_inbound=True)) for x in caches)
    behind = op.reshape(places, [batch, 1, queries, 1]) - positions(total)
    mask = behind >= 0 if local_window_size < 0 else op.logical_and(behind >= 0, behind < local_window_size)
    y = op.nn.attention(query, key, value, attention_bias, scale or None, mask=mask, softcap=softcap or None)
    return [join_heads(y), *caches]


@converter("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Expr,
    position_ids: Expr,
    cos: Expr,
    sin: Expr,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("scale", scale, 1.0)
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if len(position_ids.shape) < 2:  # it holds only the first position
        position_ids = op.reshape(position_ids, [1, 1]) + positions(heads.shape[1])
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    angles = [
        op.strided_slice(op.take(t, position_ids, 0), [2], [0], [pairs], assume_inbound=True)
        for t in (cos, sin)
    ]
    y = rotated(heads, angles[0], angles[1], interleaved)
    return join_heads(y) if len(x.shape) == 3 else swapped(y)
