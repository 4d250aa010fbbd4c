"""From a read inside loops to the sum, for each element, over the iterations that read it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from relax import sym, te, tir
from relax.sym import Dim
from relax_nn.gradient.primitives import Share, guarded

_Solution = tuple[dict[sym.Var, Dim], list[sym.Truth]]
"""Loop indices in terms of an element's indices and the other loops, and when that is a real iteration."""


def _solve_reshape(load: tir.Load, loops: Sequence[sym.Var], element: Sequence[Dim]) -> _Solution | None:
    extents = list(map(tir.extent_of, loops))
    flat = sym.ravel([0 if sym.same(size, 1) else var for var, size in zip(loops, extents)], extents)
    offset = sym.substitute(load.offset, {var: 0 for var, size in zip(loops, extents) if sym.same(size, 1)})
    if not sym.same(offset, flat) or not sym.same(sym.product(extents), load.buffer.size):
        return None
    return dict(zip(loops, sym.unravel(sym.ravel(element, load.buffer.shape), extents))), []


def _solve_linear(load: tir.Load, loops: Sequence[sym.Var], element: Sequence[Dim]) -> _Solution | None:
    """Solve each index for one loop that it follows with a fixed step: the outermost, as it is longest."""
    solved: dict[sym.Var, Dim] = {}
    conditions: list[sym.Truth] = []
    for index, wanted in zip(load.dims, element):
        index = sym.substitute(index, solved)
        present = [var for var in loops if var in sym.free_vars(index)]
        steps = {var: step for var in present if isinstance(step := sym.stride_of(index, var), int)}
        if not present:
            conditions.append(sym.equal(index, wanted))
            continue
        if not steps:
            return None
        var, step = next(iter(steps.items()))
        gap = wanted - (index - var * step)
        conditions += [sym.equal(gap % step, 0), gap // step >= 0, gap // step < tir.extent_of(var)]
        solved = {known: sym.substitute(value, {var: gap // step}) for known, value in solved.items()}
        conditions = [sym.substitute_cond(condition, {var: gap // step}) for condition in conditions]
        solved[var] = gap // step
    return solved, conditions


def _gathered(share: Share, loops: Sequence[sym.Var]) -> te.Tensor | None:
    load = share.load
    if tir.FROM_DATA in load.vars or not sym.free_vars(*map(tir.extent_of, loops)).isdisjoint(loops):
        return None
    element = tir.loop_vars(load.buffer.shape)
    solution = _solve_linear(load, loops, element) or _solve_reshape(load, loops, element)
    if solution is None:
        return None
    solved, conditions = solution
    rest = {var: te.reduce_axis(var.extent, var.name) for var in loops if var not in solved}
    values: dict[Any, Dim] = {var: sym.substitute(value, rest) for var, value in solved.items()} | rest
    amount = tir.substitute(guarded(share.amount, share.conditions), values)
    real = sym.substitute_cond(sym.all_of(conditions), rest)
    return te.Computed(element, te.sum(amount, list(rest.values()), where=real), "gradient")


def _scattered(share: Share, loops: Sequence[sym.Var]) -> te.Tensor:
    load, wide = share.load, tir.widen(share.amount).dtype
    # Iterations that differ in a loop which is a whole index write to different places.
    apart = [var for var in loops if var in load.dims and sym.free_vars(var.extent).isdisjoint(loops)]

    def write(builder: tir.Builder, out: te.Tensor) -> None:
        with builder.parallel(out.shape[:-1]) as row, builder.grid(out.shape[-1:]) as last:
            builder.store(out, row + last, 0)
        with builder.parallel(list(map(tir.extent_of, apart))) as chosen, ExitStack() as nest:
            values: dict[Any, Dim] = dict(zip(apart, chosen))
            for var in loops:
                if var not in values:
                    values[var] = nest.enter_context(builder.loop(sym.substitute(tir.extent_of(var), values)))
            rewriter = tir.Rewriter(values)
            for condition in share.conditions:
                nest.enter_context(builder.when(rewriter(condition)))
            place = tuple(map(rewriter.dim, load.dims))
            builder.store(out, place, out[place] + tir.widen(rewriter(share.amount)))

    return te.extern([(load.buffer.shape, wide)], write, "gradient")[0].astype(load.dtype)


def summed(share: Share, loops: Sequence[sym.Var]) -> te.Tensor:
    """The tensor that holds `share`, added up over all values of `loops`.

    It is a formula, which fuses and vectorises, wherever the indices can be solved for the loops.
    """
    return _gathered(share, loops) or _scattered(share, loops)
