"""Reductions."""

from collections.abc import Callable
from typing import Any

from relax import dtypes, op
from relax.ir import Expr, Op
from relax.sym import Dim
from relax_frontend_onnx.axes import are_fixed, marks, pick, without_marked
from relax_frontend_onnx.kernels.dynamic import reduce
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import converter
from relax_frontend_onnx.values import narrowed


class _Reducer:
    """Applies the elementary reductions over one list of axes, which may be known only at run time."""

    def __init__(self, node: Node, rank: int, axes: list[Dim], keepdims: bool) -> None:
        self.node, self.axes, self.keepdims = node, axes, keepdims
        self.marked = [] if are_fixed(axes) else marks(node, axes, rank)

    def __call__(self, kind: str, x: Expr, keepdims: bool = False) -> Any:
        keepdims = keepdims or self.keepdims
        if are_fixed(self.axes):
            return Op.get(kind)(x, self.axes, keepdims) if self.axes else x
        kept = [pick(self.node, mark, [size, 1]) for mark, size in zip(self.marked, x.shape)]
        reduced = [pick(self.node, mark, [1, size]) for mark, size in zip(self.marked, x.shape)]
        result = reduce(x, kept, reduced, kind)
        if keepdims:
            return result
        return op.reshape(result, without_marked(self.node, kept, self.marked, len(self.axes)))


def _log_sum_exp(over: _Reducer, x: Expr) -> Any:
    """The greatest value is taken out first, so that `exp` does not overflow. An infinite one stays in."""
    peak = over("max", x, keepdims=True)
    shift = op.where(op.isfinite(peak), peak, 0)
    total = over("sum", op.exp(x - op.broadcast_to(shift, x.shape)))
    return op.log(total) + op.reshape(shift, total.shape)


_FORMULAS: dict[str, Callable[[_Reducer, Expr], Any]] = {
    "ReduceSum": lambda over, x: over("sum", x),
    "ReduceMean": lambda over, x: over("mean", x),
    "ReduceProd": lambda over, x: over("prod", x),
    "ReduceMax": lambda over, x: over("max", x),
    "ReduceMin": lambda over, x: over("min", x),
    "ReduceL1": lambda over, x: over("sum", op.abs(x)),
    "ReduceSumSquare": lambda over, x: over("sum", x * x),
}
_FLOAT_FORMULAS: dict[str, Callable[[_Reducer, Expr], Any]] = {
    "ReduceL2": lambda over, x: op.sqrt(over("sum", x * x)),
    "ReduceLogSum": lambda over, x: op.log(over("sum", x)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converter(*_FORMULAS, *_FLOAT_FORMULAS)
def reduction(
    node: Node, data: Expr, axes: Expr | None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    listed = [] if axes is None else node.ints(axes)
    if not listed and not noop_with_empty_axes:
        listed = list(range(len(data.shape)))
    over = _Reducer(node, len(data.shape), listed, bool(keepdims))
    if node.op_type in _FORMULAS:
        return _FORMULAS[node.op_type](over, data)
    wide = dtypes.arithmetic(data.dtype) if dtypes.is_float(data.dtype) else "float64"
    return narrowed(_FLOAT_FORMULAS[node.op_type](over, data.astype(wide)), data.dtype)
