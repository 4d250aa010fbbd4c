"""From a read inside loops to the sum, for each element, over the iterations that read it.

Where `y[i]` reads `x[i + k]` for each `k`, the gradient of `x[e]` is a sum over `k` with `i = e - k`. If the
indices can be solved for the loops like this, the gradient is a formula: a gather. Otherwise, as for an index
from data, the loops run again and add into the gradient: a scatter.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from operator import add
from typing import Any

from relax import dtypes, sym, te, tir
from relax.sym import Dim
from relax_nn.gradient.primitives import Share, guarded

_Solution = tuple[dict[sym.Var, Dim], list[sym.Truth]]
"""Loop indices in terms of an element's indices and the other loops, and when that is a real iteration."""


def _solve_reshape(load: tir.Load, loops: Sequence[sym.Var], element: Sequence[Dim]) -> _Solution | None:
    """Solve a read that visits each element once and in order, as that of a reshape does."""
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
    for index, wanted, size in zip(load.dims, element, load.buffer.shape):
        index = sym.substitute(index, solved)
        present = [var for var in loops if var in sym.free_vars(index)]
        steps = {var: step for var in present if isinstance(step := sym.stride_of(index, var), int)}
        if not present:
            conditions.append(sym.equal(index, wanted))
            continue
        if not steps:
            return None
        # index = var * step + rest, so var = (wanted - rest) / step.
        var, step = next(iter(steps.items()))
        gap = wanted - (index - var * step)
        # Unless the loop simply runs over the axis, the solution must be a whole number within its range.
        if index is not var or not sym.same(var.extent, size):
            conditions += [sym.equal(gap % step, 0), gap // step >= 0, gap // step < tir.extent_of(var)]
        solved = {known: sym.substitute(value, {var: gap // step}) for known, value in solved.items()}
        conditions = [sym.substitute_cond(condition, {var: gap // step}) for condition in conditions]
        solved[var] = gap // step
    return solved, conditions


def _gathered(load: tir.Load, shares: Sequence[Share], loops: Sequence[sym.Var]) -> te.Tensor | None:
    """The gradient of what `load` reads, as a formula. None if its indices cannot be solved."""
    if tir.FROM_DATA in load.vars or not sym.free_vars(*map(tir.extent_of, loops)).isdisjoint(loops):
        return None
    element = tir.loop_vars(load.buffer.shape)
    # A reshape first: solved index by index, an axis that it splits would leave a loop to search through.
    solution = _solve_reshape(load, loops, element) or _solve_linear(load, loops, element)
    if solution is None:
        return None
    solved, conditions = solution
    rest = {var: te.reduce_axis(var.extent, var.name) for var in loops if var not in solved}
    values: dict[Any, Dim] = {var: sym.substitute(value, rest) for var, value in solved.items()} | rest
    amount = tir.substitute(reduce(add, (guarded(s.amount, s.conditions) for s in shares)), values)
    real = sym.substitute_cond(sym.all_of(conditions), rest)
    return te.Computed(element, te.sum(amount, list(rest.values()), where=real), "gradient")


def _scattered(source: tir.Buffer, shares: Sequence[Share], loops: Sequence[sym.Var]) -> te.Tensor:
    """The gradient of `source`, as a loop program.

    fill the gradient with zeros
    parallel for the loops whose iterations write to different places:
        for the other loops:
            add each share to the element that it was read from
    """
    # Iterations that differ in a loop which is always one whole index write to different places.
    indices = [set(column) for column in zip(*(share.load.dims for share in shares))]
    apart = [var for var in loops if {var} in indices and sym.free_vars(var.extent).isdisjoint(loops)]

    def write(builder: tir.Builder, out: te.Tensor) -> None:
        with builder.parallel(out.shape[:-1]) as row, builder.grid(out.shape[-1:]) as last:
            builder.store(out, row + last, 0)
        with builder.parallel(list(map(tir.extent_of, apart))) as chosen, ExitStack() as nest:
            values: dict[Any, Dim] = dict(zip(apart, chosen))
            for var in loops:
                if var not in values:
                    values[var] = nest.enter_context(builder.loop(sym.substitute(tir.extent_of(var), values)))
            rewriter = tir.Rewriter(values)
            for load, amount, conditions in shares:
                with ExitStack() as branches:
                    for condition in conditions:
                        branches.enter_context(builder.when(rewriter(condition)))
                    place = tuple(map(rewriter.dim, load.dims))
                    builder.store(out, place, out[place] + tir.widen(rewriter(amount)))

    (sums,) = te.extern([(source.shape, dtypes.arithmetic(source.dtype))], write, "gradient")
    return sums.astype(source.dtype)


def summed(shares: Iterable[Share], loops: Sequence[sym.Var]) -> Iterator[tuple[tir.Buffer, te.Tensor]]:
    """The tensors that are read, each with a part of its gradient: `shares`, added up over `loops`.

    A part is a formula, which fuses and vectorises, wherever the indices can be solved for the loops.
    """
    by_load: dict[tir.Load, list[Share]] = defaultdict(list)
    unsolved: dict[tir.Buffer, list[Share]] = defaultdict(list)
    for share in shares:
        by_load[share.load].append(share)
    for load, alike in by_load.items():
        if (part := _gathered(load, alike, loops)) is None:
            unsolved[load.buffer] += alike
        else:
            yield load.buffer, part
    for source, left in unsolved.items():
        yield source, _scattered(source, left, loops)
