"""What the GPU adds to fusion: padding and widening as operands are loaded, and rounding with its scales."""

from __future__ import annotations

from relax import te, tir
from relax.lowering import FusionPolicy, Kind, PlannedKernel, kind_of
from relax_target_cuda.schedule.product.staging import unwidened
from relax_target_cuda.schedule.scaled_blocks import ScaledBlocks


def _is_zero(expr: tir.Expr) -> bool:
    while isinstance(expr, tir.Load) and isinstance(expr.buffer, te.Computed):  # a scalar operand
        expr = expr.buffer.body
    return expr is tir.const(0, expr.dtype)


def _only_widens(stage: te.Computed) -> bool:
    """Whether `stage` only casts a tensor from 8 or 16 bits to 32."""
    source = unwidened(stage.body)
    return source is not stage.body and isinstance(source, tir.Load)


class GPUFusion(FusionPolicy):
    follows_schedules = True
    longest_chain = 2

    def may_chain(self, producer: PlannedKernel, reader: PlannedKernel) -> bool:
        return producer.kind is Kind.REDUCTION and reader.kind < Kind.REDUCTION

    def takes_chain(self, func: te.PrimFunc, constant: frozenset[int]) -> bool:
        return ScaledBlocks.find(func) is not None

    def feeds_attention(self, stage: te.Computed) -> bool:
        return _only_widens(stage)

    def feeds_contraction(self, stage: te.Computed) -> bool:
        """Widening and padding with zeros are free, since `cp.async` itself fills in zeros."""
        if kind_of(stage) is not Kind.SELECTION:
            return _only_widens(stage)
        _, inside, outside = stage.body.args
        return isinstance(inside, tir.Load) and _is_zero(outside)
