"""Choosing the next token on a GPU, so that only its number comes back and not all the logits.

These are the steps of `Sampler` as operators. The random number still comes from the host, so a seed gives
the same text on every target. Both give -1 for logits that are not finite.
"""

from __future__ import annotations

from relax import ir, op
from relax.frontend import nn


def _unless_broken(token: ir.Expr, greatest: ir.Expr) -> ir.Expr:
    return nn.emit(op.where(op.isfinite(greatest), token, -1))


def likeliest(logits: ir.Expr) -> ir.Expr:
    """The token of the highest score in each row."""
    return _unless_broken(op.argmax(logits, axis=-1), op.max(logits, axis=-1))


def drawn(logits: ir.Expr, seen: ir.Expr, settings: ir.Expr) -> ir.Expr:
    """A token for each row. `seen` marks the penalised ones, and `settings` has a row from each `Sampler`."""
    rows, vocabulary = logits.shape
    penalty, temperature, top_k, top_p, min_p, chance = nn.emit(op.split(settings, 6, axis=1))
    penalty, temperature, min_p = (op.astype(x, "float32") for x in (penalty, temperature, min_p))
    places = op.arange(vocabulary, dtype="int64")
    logits = nn.emit(op.where(seen, op.where(logits > 0, logits / penalty, logits * penalty), logits))
    ordered, order = nn.emit(op.topk(logits, vocabulary, dtype="int64"))
    greatest = op.strided_slice(ordered, [1], [0], [1])
    in_top_k = op.where(places < op.astype(top_k, "int64"), ordered, float("inf"))
    least = nn.emit(op.min(in_top_k, 1, keepdims=True))

    def odds(scores: ir.Expr) -> ir.Expr:
        return nn.emit(op.where(scores >= least, op.exp((scores - greatest) / temperature), 0.0))

    by_rank = odds(ordered)
    wide = op.astype(by_rank, "float64")
    is_needed = op.cumsum(wide, 1, exclusive=True) < top_p * op.sum(wide, 1, keepdims=True)
    in_nucleus = op.logical_or(is_needed, op.equal(places, 0))
    # As on the host, a nucleus is drawn from by rank, and the whole vocabulary in its own order.
    weights = op.where(top_p < 1, op.where(in_nucleus, by_rank, 0.0), odds(logits))
    weights = nn.emit(op.astype(op.where(weights >= min_p, weights, 0.0), "float64"))
    totals = nn.emit(op.cumsum(weights, 1))
    may_be_drawn = nn.emit(weights > 0)
    goal = chance * op.max(op.where(may_be_drawn, totals, 0.0), 1, keepdims=True)
    # The token drawn is the first whose running total passes the goal.
    passing = op.where(op.logical_and(may_be_drawn, totals > goal), places, vocabulary)
    is_drawn = op.equal(places, op.min(passing, 1, keepdims=True))
    token = op.max(op.where(is_drawn, op.where(top_p < 1, order, places), -1), 1)
    return _unless_broken(token, op.reshape(greatest, (rows,)))
