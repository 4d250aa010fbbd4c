"""Batch norms. JAX spells them out, but TensorFlow and PyTorch/XLA write them as one operation."""

from __future__ import annotations

from typing import Any

from relax import ir, op
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node


@converts("batch_norm_inference", "batch_norm_training")
def _batch_norm(importer: Importer, node: Node, *operands: Imported) -> list[Any]:
    """The form for training is given no mean and variance. It uses those of its batch, and returns them."""
    x, scale, offset, *statistics = map(importer.whole, operands)
    axis, measured = node.attrs["feature_index"], list[ir.Expr]()
    if not statistics:
        others = [other for other in range(len(x.shape)) if other != axis]
        statistics = measured = [importer.builder.emit(each(x, others)) for each in (op.mean, op.variance)]
    return [op.nn.batch_norm(x, scale, offset, *statistics, axis, node.attrs["epsilon"])[0], *measured]
