"""Self-attention over a cache of keys and values.

A layer's cache is (batch, key heads and then value heads, capacity, features). The texts of a batch are
padded on the left, so they all end at the same index of the third axis. One slice then takes every text's new
keys, and one slice holds every text's window. A mask hides the padding.
"""

from __future__ import annotations

from dataclasses import dataclass

from relax import ir, op, sym
from relax.frontend import nn
from relax.sym import Dim
from relax_llm.layers.rotary import Rotary, rotated
from relax_llm.layers.weights import Layer


class Step:
    """Where the tokens of one call lie, and what all layers work out from that in the same way.

    They go into the cache from the index `past` on. `starts` has the index of each text's first token, and
    `first` is the least of those. `lengths` has each text's length once its whole prompt is read, by which
    LongRoPE chooses its frequencies. `dtype` is the type of the queries, keys and values in attention.
    """

    def __init__(
        self, count: Dim, starts: ir.Expr, lengths: ir.Expr, first: Dim, past: Dim, dtype: str
    ) -> None:
        self.first, self.past, self.end, self.dtype = first, past, past + count, dtype
        self._starts, self._lengths = op.reshape(starts, (*starts.shape, 1)), lengths
        self.positions = nn.emit(op.arange(count, dtype="int64") + past - self._starts)
        self._tables: dict[Rotary, tuple[ir.Expr, ir.Expr]] = {}
        self._masks: dict[Dim, ir.Expr] = {}

    def tables(self, rotary: Rotary) -> tuple[ir.Expr, ir.Expr]:
        if rotary not in self._tables:
            self._tables[rotary] = rotary.tables(self.positions, self._lengths)
        return self._tables[rotary]

    def mask(self, oldest: Dim) -> ir.Expr:
        """Which of the cache's entries from `oldest` on belong to each text, and are not padding."""
        if oldest not in self._masks:
            keys = self.end - oldest
            owned = op.arange(keys, dtype="int64") + oldest >= self._starts
            self._masks[oldest] = nn.emit(op.reshape(owned, (self._starts.shape[0], 1, 1, keys)))
        return self._masks[oldest]


@dataclass(eq=False)
class Attention(nn.Module):
    """Causal attention, in which groups of the `heads` share each of the `key_heads`.

    `projection` gives the queries, the keys and the values side by side. `query_norm` and `key_norm` are
    given (batch, count, heads, `head_size`), before the rotation. `scale` multiplies the scores, and is
    `head_size ** -0.5` by default.
    """

    projection: Layer
    output: Layer
    heads: int
    key_heads: int
    head_size: int
    rotary: Rotary | None = None
    window: int | None = None
    """How many of the latest tokens each one sees, itself included."""
    scale: float | None = None
    softcap: float | None = None
    query_norm: Layer | None = None
    key_norm: Layer | None = None

    def forward(self, x: ir.Expr, step: Step, cache: ir.Expr) -> ir.Expr:
        batch, count, _ = x.shape
        heads = op.reshape(
            self.projection(x), (batch, count, self.heads + 2 * self.key_heads, self.head_size)
        )
        query, key, value = nn.emit(op.split(heads, [self.heads, self.heads + self.key_heads], axis=2))
        query, key = self._prepared(query, self.query_norm, step), self._prepared(key, self.key_norm, step)

        new = op.astype(op.permute_dims(op.concat([key, value], axis=2), (0, 2, 1, 3)), cache.dtype)
        cache = nn.emit_te_inplace(op.slice_scatter, cache, new, step.past, step.end, axis=2)

        # Keys before the window of the first new token are never read, so a long text costs no more.
        oldest = sym.maximum(step.first, step.past + 1 - self.window) if self.window else step.first
        seen = op.strided_slice(cache, [2], [oldest], [step.end], assume_inbound=True)
        keys, values = op.split(op.astype(op.permute_dims(seen, (0, 2, 1, 3)), step.dtype), 2, axis=2)
        mixed = op.nn.attention(
            op.astype(query, step.dtype),
            keys,
            values,
            scale=self.scale,
            causal_mask="BottomRight",
            window_size=self.window,
            mask=step.mask(oldest),
            softcap=self.softcap,
        )
        mixed = op.reshape(op.astype(mixed, "float32"), (batch, count, self.heads * self.head_size))
        return self.output(mixed)

    def _prepared(self, x: ir.Expr, norm: Layer | None, step: Step) -> ir.Expr:
        x = nn.emit(norm(x) if norm else x)
        return rotated(x, *step.tables(self.rotary)) if self.rotary else x
