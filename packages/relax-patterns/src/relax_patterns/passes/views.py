"""Any chain of reshapes, transposes and broadcasts as one map, and the fewest operators that spell it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from relax import ir, op, sym
from relax.op.definition import normalize_axes, normalize_axis
from relax.sym import Dim
from relax_patterns.passes.operators import VIEWS, Lookup, is_tensor

_LONGEST_CHAIN = 8


class Run(NamedTuple):
    """`size` steps of `stride` elements through the source. A stride of 0 repeats."""

    size: Dim
    stride: Dim

    @property
    def repeats(self) -> bool:
        return sym.same(self.stride, 0)

    @property
    def span(self) -> Dim:
        return self.size * self.stride


def _joined(runs: Iterable[Run]) -> tuple[Run, ...]:
    """The same walk in the fewest runs."""
    result: list[Run] = []
    for run in runs:
        if result and sym.same(result[-1].stride, run.span):
            result[-1] = Run(result[-1].size * run.size, run.stride)
        elif not sym.same(run.size, 1):
            result.append(run)
    return tuple(result)


def reshaped(expr: ir.Expr, shape: Sequence[Dim]) -> ir.Expr:
    return expr if is_tensor(expr) and expr.shape == tuple(shape) else op.reshape(expr, shape)


def permuted(expr: ir.Expr, order: Sequence[int]) -> ir.Expr:
    return expr if list(order) == sorted(order) else op.permute_dims(expr, order)


def stretched(expr: ir.Expr, shape: Sequence[Dim]) -> ir.Expr:
    return expr if is_tensor(expr) and expr.shape == tuple(shape) else op.broadcast_to(expr, shape)


def with_rank(expr: ir.Expr, rank: int) -> ir.Expr:
    """`expr` with the leading dimensions of size 1 that broadcasting to `rank` would give it."""
    shape = expr.shape if is_tensor(expr) else ()
    return reshaped(expr, (1,) * (rank - len(shape)) + shape)


@dataclass(frozen=True)
class View:
    """The elements of `source`, rearranged. Each axis is a nest of runs, outermost first."""

    source: ir.Expr
    axes: tuple[tuple[Run, ...], ...]

    @staticmethod
    def whole(source: ir.Expr) -> View:
        shape = source.shape
        runs = [Run(size, sym.product(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        return View(source, tuple(_joined([run]) for run in runs))

    @staticmethod
    def of(look: Lookup, expr: ir.Expr) -> tuple[View, int]:
        """`expr` as a view of the furthest tensor that it is one of, and the number of calls in between."""
        chain: list[ir.Call] = []
        while len(chain) < _LONGEST_CHAIN:
            call = look(chain[-1].args[0] if chain else expr)
            if not isinstance(call, ir.Call) or call.op_name not in VIEWS or not is_tensor(call.args[0]):
                break
            if 0 in call.shape or 0 in call.args[0].shape:
                break
            chain.append(call)
        while chain:
            view: View | None = View.whole(chain[-1].args[0])
            for call in reversed(chain):
                view = view and view._after(call)
            if view is not None:
                return view, len(chain)
            chain.pop()
        return View.whole(expr), 0

    @property
    def shape(self) -> tuple[Dim, ...]:
        return tuple(sym.product(run.size for run in axis) for axis in self.axes)

    @property
    def runs(self) -> tuple[Run, ...]:
        return _joined(run for axis in self.axes for run in axis)

    def with_axis(self, axis: int, runs: Iterable[Run]) -> View:
        return View(self.source, (*self.axes[:axis], _joined(runs), *self.axes[axis + 1 :]))

    def _after(self, call: ir.Call) -> View | None:
        rank = len(self.axes)
        if call.op_name == "reshape":
            return self.reshape(call.shape)
        if call.op_name == "permute_dims":
            axes = call.attrs.get("axes")
            order = reversed(range(rank)) if axes is None else normalize_axes(axes, rank)
            return View(self.source, tuple(self.axes[axis] for axis in order))
        if call.op_name == "repeat":
            if call.attrs.get("axis") is None or not isinstance(call.attrs.repeats, int):
                return None
            axis = normalize_axis(call.attrs.axis, rank)
            return self.with_axis(axis, [*self.axes[axis], Run(call.attrs.repeats, 0)])
        view = View(self.source, ((),) * (len(call.shape) - rank) + self.axes)
        for axis, (size, full) in enumerate(zip(view.shape, call.shape)):
            if not sym.same(size, full):
                if view.axes[axis]:
                    return None
                view = view.with_axis(axis, [Run(full, 0)])
        return view

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """The view in another shape, or None if that would cut a run unevenly."""
        pending, axes = list(reversed(self.runs)), []
        for missing in shape:
            axis = []
            while not sym.same(missing, 1):
                if not pending:
                    return None
                run = pending.pop()
                if (rest := sym.exact_quotient(missing, run.size)) is not None:
                    axis.append(run)
                    missing = rest
                elif (inner := sym.exact_quotient(run.size, missing)) is not None:
                    axis.append(Run(missing, run.stride * inner))
                    pending.append(Run(inner, run.stride))
                    missing = 1
                else:
                    return None
            axes.append(tuple(axis))
        return None if pending else View(self.source, tuple(axes))

    def build(self) -> ir.Expr:
        """The view as at most a reshape, a transpose, a broadcast and a reshape."""
        runs = self.runs
        simple = all(len(axis) <= 1 for axis in self.axes)
        if any(run.repeats for run in runs):
            if all(len(axis) == 1 or not any(run.repeats for run in axis) for axis in self.axes):
                once = tuple(() if axis and axis[0].repeats else axis for axis in self.axes)
                return stretched(View(self.source, once).build(), self.shape)
        elif len(runs) <= 1:
            return reshaped(self.source, self.shape)
        elif simple:
            return self._transposed()
        elif (order := self._source_order(runs)) is not None:
            return reshaped(permuted(self.source, order), self.shape)
        return reshaped(View(self.source, tuple((run,) for run in runs)).build(), self.shape)

    def _transposed(self) -> ir.Expr:
        """A reshape and a transpose, for a view with at most one run in each axis."""
        by_stride = {runs[0].stride: axis for axis, runs in enumerate(self.axes) if runs}
        stored: list[int] = []
        stride: Dim = 1
        while stride in by_stride:
            stored.insert(0, by_stride.pop(stride))
            stride = self.axes[stored[0]][0].span
        units = [axis for axis, runs in enumerate(self.axes) if not runs]
        places = [axis for axis, size in enumerate(self.source.shape) if sym.same(size, 1)]
        for unit, place in zip(units, places if len(places) == len(units) else units):
            stored.insert(place, unit)
        shape = self.shape
        source = reshaped(self.source, [shape[axis] for axis in stored])
        return permuted(source, [stored.index(axis) for axis in range(len(stored))])

    def _source_order(self, runs: Sequence[Run]) -> list[int] | None:
        """The order in which `runs` walk the source's own dimensions, if they split none of them."""
        whole = View.whole(self.source).axes
        by_span = {axis[0].span: index for index, axis in enumerate(whole) if axis}
        order = [index for index, axis in enumerate(whole) if not axis]
        for run in runs:
            span = run.span
            while not sym.same(span, run.stride):
                if span not in by_span:
                    return None
                order.append(by_span.pop(span))
                span = whole[order[-1]][0].stride
        return order

    def cost(self, built: ir.Expr) -> int:
        """The number of calls in what `build` returned."""
        count = 0
        while built is not self.source:
            assert isinstance(built, ir.Call)
            built, count = built.args[0], count + 1
        return count
