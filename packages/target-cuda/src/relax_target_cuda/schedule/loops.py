"""Kernels that are already loops, such as scans and scatters.

    for each statement at the top of the kernel:
        a parallel loop                  a launch, with a thread for each iteration
        loops that a user has bound      a launch, which `bound` writes
        anything else                    a launch of one thread, shared with its neighbours of this kind

A launch ends before the next begins, so each statement sees all that the earlier ones have written.
"""

from __future__ import annotations

from itertools import groupby

from relax import sym, tir
from relax_target_cuda.schedule.bound import for_one_thread, has_bound_loops, in_global_memory, schedule_bound
from relax_target_cuda.schedule.plan import Plan

_THREADS = 64
"""The threads of a block. An estimate: iterations are long and few, and small blocks spread them out."""


def _is_parallel(stmt: tir.Stmt) -> bool:
    """Whether `stmt` is a loop that can be a launch. The host must know its length.

    A loop that keeps scratch memory for each thread of a CPU cannot, since it is given enough for one.
    """
    return (
        isinstance(stmt, tir.For)
        and stmt.parallel
        and stmt.thread is None
        and tir.FROM_DATA not in sym.free_vars(stmt.var.extent)
    )


def _with_inner_loop(loop: tir.For) -> list[tir.For]:
    """`loop`, and also its body if that is a loop which only fills a row. Threads can then share both."""
    match loop.body:
        case (tir.For(var, (tir.Store(target, value),)) as inner,):
            is_independent = target.buffer not in value.reads and tir.FROM_DATA not in target.vars
            has_fixed_length = not sym.free_vars(var.extent) & {loop.var, tir.FROM_DATA}
            if is_independent and has_fixed_length and sym.same(sym.stride_of(target.offset, var), 1):
                return [loop, inner]
    return [loop]


def _in_parallel(plan: Plan, loop: tir.For) -> None:
    loops = _with_inner_loop(loop)
    extents = [sym.maximum(tir.extent_of(stmt.var), 0) for stmt in loops]
    count = sym.product(extents)
    with plan.phase("parallel", sym.ceildiv(count, _THREADS), _THREADS) as block:
        item = block.name(block.number * _THREADS + block.thread, "item")
        with block.when(item < count):
            indices = zip(loops, sym.unravel(item, extents))
            rewriter = tir.Rewriter({stmt.var: block.name(index, "task") for stmt, index in indices})
            for stmt in for_one_thread(plan, rewriter.body(loops[-1].body), item, count):
                block.emit(stmt)


def _in_one_thread(plan: Plan, body: tir.Body) -> None:
    # Loops that ask which thread of a CPU runs them are told that it is the first.
    threads = {stmt.thread: 0 for stmt in body if isinstance(stmt, tir.For) and stmt.thread is not None}
    with plan.phase("serial", 1, 1) as block:
        for stmt in for_one_thread(plan, tir.Rewriter(threads).body(body) if threads else body):
            block.emit(stmt)


def schedule_loops(plan: Plan, body: tir.Body) -> None:
    # A variable at the top lives in a register, and so cannot last from one launch to the next.
    needs_one_launch = any(isinstance(stmt, tir.Declare) for stmt in body)

    def is_launch(stmt: tir.Stmt) -> bool:
        return not needs_one_launch and (_is_parallel(stmt) or has_bound_loops(stmt))

    if any(map(is_launch, body)):  # a buffer at the top can last, if it moves to global memory
        for allocation in [stmt for stmt in body if isinstance(stmt, tir.Allocate)]:
            rest = tuple(stmt for stmt in body if stmt is not allocation)
            body = in_global_memory(plan, allocation.buffer).body(rest)
    for are_launches, statements in groupby(body, is_launch):
        if not are_launches:
            _in_one_thread(plan, tuple(statements))
            continue
        for stmt in statements:
            if isinstance(stmt, tir.For) and not has_bound_loops(stmt):
                _in_parallel(plan, stmt)
            else:
                schedule_bound(plan, stmt)
