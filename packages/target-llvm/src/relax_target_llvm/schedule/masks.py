"""Telling from an attention's logit which keys it hides, whatever their scores are."""

from __future__ import annotations

from relax import tir

HIDDEN = -1e30
"""A logit this low for a score of 0 has the weight 0 beside any that is higher, if scores are tame."""
TAME = 1e6
"""Queries, keys and values below this in size give scores that are lost in rounding beside `HIDDEN`."""
_LARGEST_SCALE = 1e3


def _is_scaled(expr: tir.Expr, score: tir.Register) -> bool:
    if isinstance(expr, tir.Prim) and expr.op == "mul" and isinstance(factor := expr.args[1], tir.Const):
        return expr.args[0] is score and abs(factor.value) <= _LARGEST_SCALE
    return expr is score


def mask_of(logit: tir.Expr, score: tir.Register) -> tir.Expr | None:
    """`logit` for a score of 0, if it is the scaled score with terms added or other values selected."""
    if _is_scaled(logit, score):
        return tir.const(0, logit.dtype)
    if not isinstance(logit, tir.Prim) or logit.op not in ("add", "select"):
        return None
    position = int(logit.op == "select")
    inner, others = (
        mask_of(logit.args[position], score),
        (*logit.args[:position], *logit.args[position + 1 :]),
    )
    if inner is None or any(score in other.vars for other in others):
        return None
    return inner + others[0] if logit.op == "add" else tir.select(others[0], inner, others[1])
