"""Elementwise operations on tensors, whose broadcasts stay implicit."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from relax import dtypes, ir, op, sym, te, tir
from relax_frontend_jax.converters.formulas import ELEMENTWISE, element, operator_for
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node
from relax_frontend_jax.tensors import Tensor


def _as_known_step(importer: Importer, node: Node, tensors: list[Tensor]) -> Tensor | None:
    """A step of JAX's softmax, ReLU or mean, in the spelling that our passes know. None for anything else."""
    if len(tensors) != 2 or not dtypes.is_float(node.dtype):
        return None
    first, second = tensors
    if node.name == "maximum":
        for tensor, other in (first, second), (second, first):
            if other.number == -math.inf:  # softmax does this to the largest score, in case there is none
                return tensor
            if other.number == 0:
                return replace(tensor, expr=op.nn.relu(tensor.expr))
    total = importer.builder.value_of(first.expr)
    if node.name == "divide" and isinstance(total, ir.Call) and total.op is op.sum and second.number:
        terms = sym.product(total.args[0].shape[axis] for axis in total.attrs.axis)
        if isinstance(terms, int) and terms == second.number:
            return replace(first, expr=op.mean(total.args[0], **total.attrs))
    return None


@converts(*ELEMENTWISE)
def _elementwise(importer: Importer, node: Node, *operands: Imported) -> Tensor | ir.Expr:
    if node.name == "bitcast_convert" and node.results[0].dims != node.operands[0].dims:
        return importer.builder.emit_te(_bitcast, importer.whole(operands[0]), node.dtype)
    # The condition of a select and the limits of a clamp may be scalars.
    shape = max((operand.shape for operand in operands), key=len)
    tensors = [importer.with_shape(x, shape if x.shape else ()) for x in operands]
    if step := _as_known_step(importer, node, tensors):
        return step
    # If all operands still hold the same reduced axes, the result does too, as it would with `keepdims`.
    forms = {tensor.dropped for tensor in tensors if tensor.expr.shape}
    dropped = forms.pop() if len(forms) == 1 else ()
    exprs = [tensor.expr if dropped else tensor.compact for tensor in tensors]
    if operator := operator_for(node, has_safe_divisor=bool(tensors[-1].number)):
        return Tensor(operator(*exprs), shape, dropped)

    def formula(*args: te.Tensor) -> te.Tensor:
        return te.elementwise(lambda *values: element(node, *values), *args)

    return Tensor(importer.builder.emit_te(formula, *exprs, primfunc_name_hint=node.name), shape, dropped)


def _bitcast(x: te.Tensor, dtype: str) -> te.Tensor:
    """The same bits as a type of another width. A last axis holds the wider's parts, the lowest first."""
    old, new = 8 * dtypes.itemsize(x.dtype), 8 * dtypes.itemsize(dtype)
    wide = f"uint{max(old, new)}"

    def bits(*at: Any) -> Any:
        return tir.reinterpret(x[at], f"uint{old}").astype(wide)

    def part(*i: Any) -> tir.Expr:
        return tir.reinterpret((bits(*i[:-1]) >> tir.cast(i[-1] * new, wide)).astype(f"uint{new}"), dtype)

    def joined(*i: Any) -> tir.Expr:
        first, *others = (bits(*i, k) << k * old for k in range(new // old))
        return tir.reinterpret(sum(others, first), dtype)

    return te.compute((*x.shape, old // new), part) if old > new else te.compute(x.shape[:-1], joined)
