"""A whole language model: embeddings, a stack of blocks, and the scores of the next token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from relax import ir, op
from relax.frontend import nn
from relax.sym import Dim
from relax_llm.layers.attention import Attention, Step
from relax_llm.layers.products import Embedding
from relax_llm.layers.weights import Layer


def _unchanged(x: ir.Expr) -> ir.Expr:
    return x


@dataclass(eq=False)
class Block(nn.Module):
    """Attention and a feed-forward layer. Each reads a norm of the residual stream, and adds to it."""

    attention_norm: Layer
    attention: Attention
    feed_forward_norm: Layer
    feed_forward: Layer
    after_attention: Layer = _unchanged
    after_feed_forward: Layer = _unchanged

    def forward(self, x: ir.Expr, step: Step, cache: ir.Expr) -> ir.Expr:
        attended = self.attention(nn.emit(self.attention_norm(x)), step, cache)
        x = nn.emit(x + self.after_attention(attended))
        return x + self.after_feed_forward(self.feed_forward(nn.emit(self.feed_forward_norm(x))))


@dataclass(eq=False)
class Decoder(nn.Module):
    """All blocks have key heads of one number and size. `context` is the longest text that it is made for."""

    embedding: Embedding
    blocks: Sequence[Block]
    norm: Layer
    output: Layer
    context: int
    position_embedding: Embedding | None = None
    softcap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    def forward(
        self,
        tokens: ir.Expr,
        starts: ir.Expr,
        lengths: ir.Expr,
        first: Dim,
        past: Dim,
        caches: Sequence[ir.Expr],
        attention_dtype: str,
    ) -> ir.Expr:
        """For each row of `tokens`, the logits of what follows its last one. `Step` tells the arguments."""
        batch, count = tokens.shape
        step, x = Step(count, starts, lengths, first, past, attention_dtype), self.embedding(tokens)
        if self.position_embedding:
            x = nn.emit(x + self.position_embedding(step.positions))
        for block, cache in zip(self.blocks, caches):
            x = block(x, step, cache)
        last = op.strided_slice(x, [1], [count - 1], [count], assume_inbound=True)
        logits = self.output(self.norm(op.reshape(last, (batch, x.shape[-1]))))
        return op.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
