"""Depthwise convolution and pooling over channel-last data: a few fixed taps for each vector of channels.

Away from the border, several neighbouring pixels are computed together, with no tests of position, and
share their loads.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from relax import sym, tir
from relax.lowering.nest import Nest, size_of, spread, unconditional_nodes
from relax.lowering.stage_kinds import cost, reductions
from relax.sym import Dim
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.tasks import chunked
from relax_target_llvm.schedule.vectors import Vectors, accumulate, adjacent, strides
from relax_target_llvm.statements import define

_MOST_TAPS = 49
_PIXELS = 4


def window_of(nest: Nest) -> tir.Reduce | None:
    """The reduction of a flattened nest that this schedule suits."""
    found = reductions(nest.value)
    if (
        len(found) != 1
        or len(nest.axes) < 2
        or len(found[0].args) > 1
        or found[0] not in set(unconditional_nodes(nest.value))
    ):
        return None
    node, (x, channel) = found[0], nest.axes[-2:]
    taps = size_of(node.axes)
    if (
        not isinstance(taps, int)
        or not 0 < taps <= _MOST_TAPS
        or x not in node.vars
        or tir.FROM_DATA in node.vars
    ):
        return None
    along = len(strides(node, channel))
    guards_channels = any(channel in cond.vars for cond in _conditions(node.args[0]))
    return node if along and adjacent(node, channel) == along and not guards_channels else None


def _conditions(term: tir.Expr) -> list[tir.Expr]:
    """The tests of position that guard the loads of `term`."""
    lazy = (node for node in tir.nodes(term) if isinstance(node, tir.Prim) and node.op == "if_then_else")
    return [node.args[0] for node in lazy if not node.args[0].reads]


def _all_hold(conds: Sequence[tir.Expr]) -> tir.Expr:
    """Their conjunction. Of comparisons that differ only in a constant, the strictest decides."""
    strictest: dict[Dim, int] = {}
    result, pending = tir.const(True), list(conds)
    while pending:
        cond = pending.pop()
        if isinstance(cond, tir.Prim) and cond.op == "and":
            pending += cond.args
        elif isinstance(cond, tir.Compare) and cond.op == "<":
            constant = sym.terms_of(cond.dims[0]).get((), 0)
            rest = cond.dims[0] - constant
            strictest[rest] = max(strictest.get(rest, constant), constant)
        else:
            result &= cond
    for rest, constant in strictest.items():
        result &= rest + constant < 0
    return result


def schedule_window(plan: Plan, nest: Nest, node: tir.Reduce) -> None:
    b, width = plan.builder, plan.machine.lanes()
    *outer, x, channel = nest.axes
    length, channels = tir.extent_of(x), tir.extent_of(channel)
    # A single long row, as in one dimension, is cut up so that all threads have some.
    piece = 256
    pieces = define(b, sym.ceildiv(length, piece), "pieces")
    work = sym.minimum(length, piece) * channels * (size_of(node.axes) + cost(nest.value)) // width + 8
    with chunked(b, size_of(outer) * pieces, work) as item, Vectors.open(b, width) as vectors:
        fixed = {axis: define(b, index, axis.name) for axis, index in spread(outer, item // pieces).items()}
        stop = define(b, sym.minimum((item % pieces + 1) * piece, length), "stop")
        write_pixels(vectors, nest, node, fixed, item % pieces * piece, stop)


def write_pixels(
    vectors: Vectors, nest: Nest, node: tir.Reduce, fixed: dict[sym.Var, Dim], start: Dim, stop: Dim
) -> None:
    """Part of one row, which `fixed` picks."""
    b, (x, channel) = vectors.builder, nest.axes[-2:]
    taps = [dict(zip(node.axes, tap)) for tap in itertools.product(*(range(int(size)) for size in node.dims))]
    conds, position = _conditions(node.args[0]), b.declare(start, "x")

    def advance(term: tir.Expr, pixels: list[dict[sym.Var, Dim]]) -> None:
        vectors.sweep(
            tir.extent_of(channel),
            lambda c: _block(vectors, nest, node, term, [p | {channel: c} for p in pixels], taps),
        )
        b.assign(position, first + len(pixels))

    with b.repeat_while(position < stop):
        first = define(b, tir.as_index(position), "first")
        pixels = [{**fixed, x: first + offset} for offset in range(_PIXELS)]
        tests = [tir.substitute(cond, pixel | tap) for cond in conds for pixel in pixels for tap in taps]
        with b.when(_all_hold(tests) & (first + _PIXELS <= stop)):
            advance(tir.substitute(node.args[0], dict.fromkeys(conds, tir.const(True))), pixels)
        with b.otherwise():
            advance(node.args[0], pixels[:1])


def _block(
    vectors: Vectors,
    nest: Nest,
    node: tir.Reduce,
    term: tir.Expr,
    pixels: list[dict[sym.Var, Dim]],
    taps: list[dict[sym.Var, int]],
) -> None:
    b = vectors.builder
    totals = [tir.identity(node.op, node.dtype) for _ in pixels]
    loaded: dict[tir.Expr, tir.Expr] = {}
    for tap in taps:
        for number, pixel in enumerate(pixels):
            value = tir.substitute(term, pixel | tap)
            loads = [load for load in unconditional_nodes(value) if isinstance(load, tir.Load)]
            loaded |= {load: b.let(load) for load in loads if load not in loaded}
            value = tir.substitute(value, {load: loaded[load] for load in loads})
            totals[number] = b.let(accumulate(node.op, totals[number], value))
    for pixel, total in zip(pixels, totals):
        at = tir.Rewriter({**pixel, node: total})
        vectors.store(at(nest.place), at(nest.value))
