"""A tensor while importing: an expression, and the broadcast that has not been applied to it yet.

StableHLO broadcasts every operand explicitly, and drops the axes that it reduces. Our passes recognise norms,
softmax and attention as numpy spells them, with `keepdims` and implicit broadcasting. Holding both back gives
that spelling.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from relax import ir, op, sym
from relax.sym import Dim


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(sym.same, a, b))


def reshaped(expr: ir.Expr, shape: Sequence[Dim]) -> ir.Expr:
    if isinstance(expr, ir.Constant) and all(isinstance(size, int) for size in shape):
        return ir.const(expr.data.reshape(tuple(map(int, shape))))
    return expr if same_shape(expr.shape, shape) else op.reshape(expr, tuple(shape))


def permuted(expr: ir.Expr, order: Sequence[int]) -> ir.Expr:
    return expr if list(order) == sorted(order) else op.permute_dims(expr, list(order))


@dataclass(frozen=True, eq=False)
class Tensor:
    """`expr` without its axes `dropped`, which have the size 1, and then broadcast to `shape`.

    `expr` is a scalar, or has an axis for each one of `shape`.
    """

    expr: ir.Expr
    shape: tuple[Dim, ...]
    dropped: tuple[int, ...] = ()

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    @property
    def compact(self) -> ir.Expr:
        """The expression that numpy's rules broadcast to `shape`."""
        kept = [size for axis, size in enumerate(self.expr.shape) if axis not in self.dropped]
        return reshaped(self.expr, kept)

    @property
    def whole(self) -> ir.Expr:
        """The expression with the broadcast applied."""
        compact = self.compact
        return compact if same_shape(compact.shape, self.shape) else op.broadcast_to(compact, self.shape)

    @property
    def number(self) -> float | None:
        """The one number that every element is, if it is known."""
        if isinstance(self.expr, ir.Constant) and self.expr.data.size == 1:
            return self.expr.data.item()  # type: ignore[no-any-return]
        return None

    def broadcast(self, shape: Sequence[Dim], axes: Sequence[int]) -> ir.Expr:
        """What to broadcast to `shape`, so that each axis of this tensor becomes its entry of `axes`."""
        if not self.expr.shape:
            return self.expr
        if sorted([*axes, *self.dropped]) == list(range(len(shape))) and list(axes) == sorted(axes):
            return self.expr  # the broadcast puts back just the axes that a reduction dropped
        sizes = dict(zip(axes, self.compact.shape))
        in_order = permuted(self.compact, sorted(range(len(axes)), key=axes.__getitem__))
        return reshaped(in_order, [sizes.get(axis, 1) for axis in range(len(shape))])
