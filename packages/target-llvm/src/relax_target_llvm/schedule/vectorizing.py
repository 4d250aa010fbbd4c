"""Choosing the loops to vectorise in a kernel that is written as plain loops, such as a scan or a scatter.

An innermost loop is taken if its iterations are independent and walk along memory. Where there is none, an
axis of the parallel loop around may be. A running sum down the columns of a matrix then becomes:

    parallel for each vector of columns:
        total = 0                         # a vector
        for each row:
            total += data[row, columns]
            result[row, columns] = total

Each lane does exactly what one iteration did, so no result changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from relax import sym, tir
from relax.sym import Dim
from relax.tir.loops import Copier, accesses, dependence_of, obstacle_to_lockstep, varying_in

_MIN_ITERATIONS = 8
"""The shortest loop that is vectorised: half the lanes of AVX-512. An estimate."""


def with_vector_loops(body: tir.Body) -> tir.Body:
    """`body`, in which the loops that gain by it are marked as vectorised."""
    return tuple(map(_statement, body))


def _statement(stmt: tir.Stmt) -> tir.Stmt:
    if isinstance(stmt, tir.If):
        return replace(stmt, then=with_vector_loops(stmt.then), otherwise=with_vector_loops(stmt.otherwise))
    if not isinstance(stmt, tir.For):
        return stmt
    if not stmt.parallel and not any(_loops_in(stmt)):
        suits = _can_be_lanes(stmt) and _walks_along_memory(stmt) and dependence_of(stmt) is None
        return replace(stmt, mark="vectorized") if suits else stmt
    loop = replace(stmt, body=with_vector_loops(stmt.body))
    if not loop.parallel or loop.thread is not None or any(inner.is_vector for inner in _loops_in(loop)):
        return loop
    for outer, axis in _with_each_axis_inside(loop):
        if _can_be_lanes(axis) and (_walks_along_memory(axis) or _shares_most_work(axis)):
            return tir.For(outer, (replace(axis, parallel=True, mark="vectorized"),), parallel=True)
    return loop


def _loops_in(loop: tir.For) -> Iterator[tir.For]:
    return (stmt for stmt in tir.walk(loop.body) if isinstance(stmt, tir.For))


def _can_be_lanes(loop: tir.For) -> bool:
    return sym.bounds(tir.extent_of(loop.var))[1] >= _MIN_ITERATIONS and obstacle_to_lockstep(loop) is None


def _walks_along_memory(loop: tir.For) -> bool:
    """Whether each access is to the next element in each iteration, or always to the same."""
    others = varying_in(loop) - {loop.var}
    places = [access.place for access in accesses(loop.body)]
    return all(
        others.isdisjoint(place.vars)
        and (loop.var not in place.vars or sym.same(sym.stride_of(place.offset, loop.var), 1))
        for place in places
    )


def _shares_most_work(loop: tir.For) -> bool:
    """Whether most arithmetic is the same in all iterations, so that doing it once repays a gather.

    The channels of a region of interest are like that: all are sampled at the same points.
    """
    varying = varying_in(loop)
    exprs = (expr for stmt in tir.walk(loop.body) for expr in stmt.exprs())
    are_shared = [varying.isdisjoint(node.vars) for node in tir.nodes(*exprs) if node.args]
    return 2 * sum(are_shared) > len(are_shared)


def _with_each_axis_inside(loop: tir.For) -> Iterator[tuple[sym.Var, tir.For]]:
    """The ways to write a parallel loop as an outer index and one inner loop, the last axis first."""
    extents = _axes_of(loop)
    for position in reversed(range(len(extents))):
        others = [*extents[:position], *extents[position + 1 :]]
        outer, inner = sym.Var("task", extent=sym.product(others)), sym.Var("i", extent=extents[position])
        indices = list(sym.unravel(outer, others))
        indices.insert(position, inner)
        yield outer, tir.For(inner, Copier({loop.var: sym.ravel(indices, extents)}).body(loop.body))


def _axes_of(loop: tir.For) -> list[Dim]:
    """The extents that a parallel loop joins into its one index, going by where it stores its results."""
    whole = tir.extent_of(loop.var)
    for access in accesses(loop.body):
        place = access.place
        extents = [size for at, size in zip(place.dims, place.buffer.shape) if loop.var in sym.free_vars(at)]
        if access.writes and sym.same(sym.product(extents), whole):
            return extents
    return [whole]
