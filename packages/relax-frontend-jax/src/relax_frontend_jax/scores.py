"""Keeping the scores of attention in the order of axes that their product gives.

`jax.nn.dot_product_attention` maps over the heads that share a key, which transposes the scores between one
step and the next. Each step is moved in front of those transposes. They then cancel, and what is left is the
spelling that our passes recognise.
"""

from __future__ import annotations

import numpy as np

from relax import ir
from relax_frontend_jax.tensors import permuted

_ELEMENTWISE = ("add", "subtract", "multiply", "divide", "exp", "tanh", "where", "astype")
_REDUCTIONS = ("max", "sum")


def _shares_keys(value: ir.Expr) -> bool:
    """Whether it is a matmul as `dot_general` writes it for groups of heads."""
    is_matmul = isinstance(value, ir.Call) and value.op_name == "matmul" and len(value.shape) >= 4
    return is_matmul and value.operands[2].shape[-3:-2] == (1,)


class _Untransposer:
    """Rewrites `step(transpose(scores))` as `transpose(step(scores))`, one binding after another."""

    def __init__(self) -> None:
        self._scores: set[ir.Expr] = set()
        """The steps that have been moved. Their results have their axes in the order of the matmul."""

    def _as_transpose(self, emitter: ir.Emitter, expr: ir.Expr) -> tuple[ir.Expr, list[int]] | None:
        """The scores of which `expr` is a transpose, and the order of its axes. None if it is no scores."""
        call, order = emitter.value_of(expr), range(len(expr.shape))
        if isinstance(call, ir.Call) and call.op_name == "permute_dims":
            expr, order = call.args[0], call.attrs.axes
        source = emitter.value_of(expr)
        return (expr, list(order)) if source in self._scores or _shares_keys(source) else None

    def _transposed(self, emitter: ir.Emitter, expr: ir.Expr, order: list[int]) -> ir.Expr:
        """`expr` with its axes in `order`. Two transposes of scores become one, or none."""
        source, first = self._as_transpose(emitter, expr) or (expr, range(len(order)))
        return permuted(source, [first[axis] for axis in order]) if expr.shape else expr

    def visit(self, emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call = binding.value
        if not isinstance(call, ir.Call) or call.op_name not in ("permute_dims", *_ELEMENTWISE, *_REDUCTIONS):
            return None
        found = [self._as_transpose(emitter, arg) for arg in call.args]
        if (order := next((entry[1] for entry in found if entry), None)) is None:
            return None
        if call.op_name == "permute_dims":
            return self._transposed(emitter, call.args[0], call.attrs.axes)
        # The importer's reductions keep their axes, and its operands are scalars or have the result's rank.
        # So one transpose fits all operands, and its inverse fits the result.
        args = [self._transposed(emitter, arg, np.argsort(order).tolist()) for arg in call.args]
        if call.op_name in _REDUCTIONS:
            moved = emitter.emit(
                call.replace(args=args, axis=sorted(order[axis] for axis in call.attrs.axis))
            )
        else:
            moved = emitter.emit(call.replace(args=args))
        self._scores.add(emitter.value_of(moved))
        return permuted(moved, order)


def untransposed_scores(func: ir.Function, mod: ir.IRModule) -> ir.Function:
    if not any(map(_shares_keys, ir.post_order(func))):
        return func
    return ir.remove_unused(ir.rewrite_bindings(func, _Untransposer().visit, ir.Emitter(mod)))
