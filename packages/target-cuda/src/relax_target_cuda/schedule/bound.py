"""Loops that a user has bound to blocks and threads.

    for each nest of blockIdx loops:       a launch
        a local buffer                     shared memory
        a nest of threadIdx loops          the threads share its iterations, after a barrier
            a local buffer                 each thread's own, unless it is `shared` and all fill it alike:
                                           then the statements that fill it are run by the block, as above
        any other statement                the first thread runs it, after a barrier

The loops mean what they would if they ran in order, so the barriers follow from their nesting alone.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

from relax import dtypes, sym, tir
from relax.errors import ScheduleError
from relax.sym import Dim
from relax.tir.loops import Relocator, dependence_of
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.statements import Unrolled

_MAX_THREADS = 1024
"""The hardware's limit for a block. The threads take a longer nest in several iterations."""
_USUAL_THREADS = 128
"""The threads for a nest whose length is a symbol. An estimate."""
_MAX_UNROLLED = 64
"""The longest loop that is unrolled when the schedule asks for it. An estimate, which bounds the code."""
_MAX_SHARED_BYTES = 32 << 10
"""The largest buffer of a block that is kept in shared memory. Two such fit on every supported GPU."""
_MAX_PRIVATE_BYTES = 4 << 10
"""The largest buffer of a thread that is kept on its stack. The driver reserves a stack for every thread that
the GPU can hold, so this already takes 1 GB on an H100. Larger buffers of both kinds go to global memory."""


def _is_bound(stmt: tir.Stmt, kind: str) -> bool:
    return isinstance(stmt, tir.For) and stmt.mark.startswith(kind)


def has_bound_loops(stmt: tir.Stmt, kind: str | None = None) -> bool:
    kinds = [kind] if kind else ["blockIdx", "threadIdx"]
    return any(_is_bound(inner, each) for inner in tir.walk((stmt,)) for each in kinds)


def _nest(stmt: tir.Stmt, kind: str) -> tuple[list[sym.Var], tir.Body]:
    """The indices of the loops of this kind that begin `stmt`, with x last, and what stands in them."""
    loops: list[tir.For] = []
    body: tir.Body = (stmt,)
    while len(body) == 1 and isinstance(loop := body[0], tir.For) and _is_bound(loop, kind):
        if loops and not tir.is_size(tir.extent_of(loop.var)):
            break
        loops, body = [*loops, loop], loop.body
    return [loop.var for loop in sorted(loops, key=lambda loop: loop.mark, reverse=True)], body


def _extents(indices: list[sym.Var]) -> list[Dim]:
    return [sym.maximum(tir.extent_of(var), 0) for var in indices]


def _threads_for(body: tir.Body) -> int:
    """How many threads a block needs: as many as its longest nest of threadIdx loops has iterations."""
    most = 1
    for stmt in body:
        if indices := _nest(stmt, "threadIdx")[0]:
            count = sym.product(_extents(indices))
            most = max(most, min(count, _MAX_THREADS) if isinstance(count, int) else _USUAL_THREADS)
        else:
            most = max([most, *map(_threads_for, stmt.bodies())])
    return most


def _fits(buffer: tir.Buffer, limit: int) -> bool:
    return isinstance(buffer.size, int) and buffer.size * dtypes.itemsize(buffer.dtype) <= limit


def in_global_memory(plan: Plan, buffer: tir.Buffer, owner: Dim = 0, owners: Dim = 1) -> Relocator:
    """Moves `buffer` to the part of new workspace that belongs to one of several `owners`."""
    memory = plan.scratch(owners * buffer.size, buffer.dtype, buffer.name)
    return Relocator({buffer: lambda at: memory[owner * buffer.size + sym.ravel(at, buffer.shape)]})


def for_one_thread(plan: Plan, body: tir.Body, thread: Dim = 0, threads: Dim = 1) -> tir.Body:
    """`body` in the statements that CUDA has, for one of the `threads` of a launch."""

    def inner(statements: tir.Body) -> tir.Body:
        return for_one_thread(plan, statements, thread, threads)

    written: list[tir.Stmt] = []
    for position, stmt in enumerate(body):
        match stmt:
            case tir.Allocate(buffer) if not _fits(buffer, _MAX_PRIVATE_BYTES):
                moved = in_global_memory(plan, buffer, thread, threads)
                return (*written, *inner(moved.body(body[position + 1 :])))
            case tir.For(mark=mark) if mark.startswith(tir.TENSORIZED):
                raise ScheduleError("tensorize: cuda uses its matrix instructions only in its own schedules")
            case tir.For(var, statements, mark=mark):
                is_short = isinstance(var.extent, int) and 0 < var.extent <= _MAX_UNROLLED
                is_unrolled = is_short and mark.startswith(("unroll", "vectorized", "vthread"))
                stmt = (Unrolled if is_unrolled else tir.For)(var, inner(statements))
            case tir.Lanes(var, statements):
                nodes = tir.nodes(*(expr for each in tir.walk(statements) for expr in each.exprs()))
                if dependence_of(stmt) or any(getattr(x, "op", "").startswith("lanes_") for x in nodes):
                    raise ScheduleError("cuda runs lanes one after the other, so they must be independent")
                stmt = Unrolled(var, inner(statements))
            case tir.If(cond, then, otherwise):
                stmt = tir.If(cond, inner(then), inner(otherwise))
            case tir.While(cond, statements):
                stmt = tir.While(cond, inner(statements))
        written.append(stmt)
    return tuple(written)


def _stored(stmt: tir.Stmt) -> set[Any]:
    """The buffers and registers that `stmt` changes and does not declare."""
    statements = list(tir.walk((stmt,)))
    changed: set[Any] = {each.target.buffer for each in statements if isinstance(each, tir.Store)}
    changed |= {each.register for each in statements if isinstance(each, tir.Assign)}
    changed -= {each.buffer for each in statements if isinstance(each, tir.Allocate)}
    return changed - {each.register for each in statements if isinstance(each, tir.Declare)}


@dataclass
class _Launch:
    """Writes the body of a nest of blockIdx loops, which has `blocks` iterations."""

    plan: Plan
    block: Block
    blocks: Dim

    def _alone(self, *body: tir.Stmt) -> None:
        """Statements that a thread runs for itself, and that hold no barrier."""
        block = self.block
        thread, threads = block.number * block.threads + block.thread, self.blocks * block.threads
        for stmt in for_one_thread(self.plan, body, thread, threads):
            block.emit(stmt)

    def _shared(self, buffer: tir.Buffer) -> tuple[tir.Rewriter, tir.Buffer | None]:
        """Room for a buffer that the whole block uses: what moves it there, and any shared memory for it."""
        if not _fits(buffer, _MAX_SHARED_BYTES):
            return in_global_memory(self.plan, buffer, self.block.number, self.blocks), None
        memory = self.block.shared([int(size) for size in buffer.shape], buffer.dtype, buffer.name)
        return tir.Rewriter(buffers={buffer: memory}), memory

    def _around(self, stmt: tir.For | tir.If, write: Callable[[tir.Body], None]) -> None:
        """A loop or a branch that all threads take alike, so that `write` may put barriers in it."""
        bodies = []
        for body in stmt.bodies():
            with self.block.collect() as written:
                write(body)
            bodies.append(tuple(written))
        self.block.emit(
            tir.If(stmt.cond, *bodies) if isinstance(stmt, tir.If) else tir.For(stmt.var, bodies[0])
        )

    def together(self, body: tir.Body, is_first: bool = False) -> None:
        """Statements that all threads of the block reach. Barriers keep those statements in order."""
        block = self.block
        for position, stmt in enumerate(body):
            if isinstance(stmt, tir.Allocate):
                return self.together(self._shared(stmt.buffer)[0].body(body[position + 1 :]), is_first)
            if not is_first:
                block.barrier()
            is_first, changed = False, _stored(stmt)
            if _is_bound(stmt, "threadIdx"):
                self._thread_loops(*_nest(stmt, "threadIdx"))
            elif isinstance(stmt, tir.For | tir.If) and has_bound_loops(stmt):
                self._around(stmt, self.together)
            elif all(isinstance(each, tir.Register) for each in changed):
                self._alone(stmt)  # each thread has the variables for itself
            elif any(isinstance(each, tir.Register) for each in changed):
                raise ScheduleError(
                    "outside the threadIdx loops, a loop cannot both store and assign a variable"
                )
            else:
                with block.when(sym.equal(block.thread, 0)):
                    self._alone(stmt)

    def _thread_loops(self, indices: list[sym.Var], body: tir.Body) -> None:
        """A nest of threadIdx loops."""
        block, extents = self.block, _extents(indices)
        count = sym.product(extents)
        with block.strided(count, block.thread, block.threads, unroll=False) as item:
            named = [
                block.name(x, var.name, var.extent) for var, x in zip(indices, sym.unravel(item, extents))
            ]
            body = tir.Rewriter(dict(zip(indices, named))).body(body)
            if sym.same(count, block.threads):
                self._in_step(body, sym.free_vars(*named))
            else:  # not all threads would reach a barrier
                self._alone(*body)

    def _in_step(self, body: tir.Body, private: Set[Any], shared: Set[Any] = frozenset()) -> None:
        """Statements that every thread runs for itself, and so may hold barriers.

        `private` has the indices, variables and buffers whose values differ among the threads. `shared` has
        the buffers that have already moved to shared memory, and that the block fills together.
        """
        own = [stmt.buffer for stmt in body if isinstance(stmt, tir.Allocate)]
        private = {*private, *own, *(stmt.register for stmt in body if isinstance(stmt, tir.Declare))}

        def is_alike(exprs: tuple[tir.Expr, ...], but: tir.Buffer | None = None) -> bool:
            return all((private - {but}).isdisjoint(expr.vars | expr.reads) for expr in exprs)

        def is_filled_alike(buffer: tir.Buffer) -> bool:
            """Whether each thread would put the same values into `buffer`, so that one copy serves all."""
            fills = [stmt for stmt in body if buffer in _stored(stmt)]
            exprs = tuple(expr for stmt in tir.walk(tuple(fills)) for expr in stmt.exprs())
            return (
                _fits(buffer, _MAX_SHARED_BYTES)
                and is_alike(exprs, buffer)
                and all(len(_stored(stmt)) == 1 for stmt in fills)
            )

        for stmt in body:
            if isinstance(stmt, tir.Allocate) and stmt.shared and is_filled_alike(stmt.buffer):
                moved, memory = self._shared(stmt.buffer)
                rest = moved.body(tuple(other for other in body if other is not stmt))
                return self._in_step(rest, private, {*shared, memory})
            if isinstance(stmt, tir.Allocate) and not _fits(stmt.buffer, _MAX_PRIVATE_BYTES):
                thread = self.block.number * self.block.threads + self.block.thread
                moved = in_global_memory(self.plan, stmt.buffer, thread, self.blocks * self.block.threads)
                rest = moved.body(tuple(other for other in body if other is not stmt))
                return self._in_step(rest, {*private, self.block.thread}, shared)
        for stmt in body:
            allocates = any(isinstance(each, tir.Allocate) and each.shared for each in tir.walk((stmt,)))
            if not shared.isdisjoint(_stored(stmt)):
                self.together((stmt,))  # which first waits until all have read the old values
                self.block.barrier()
            elif allocates and isinstance(stmt, tir.For | tir.If) and is_alike(stmt.exprs()):
                self._around(stmt, lambda inner: self._in_step(inner, private))
            else:
                self._alone(stmt)


def schedule_bound(plan: Plan, stmt: tir.Stmt) -> None:
    """One launch for a statement at the top of the kernel."""
    indices, body = _nest(stmt, "blockIdx")
    if any(has_bound_loops(inner, "blockIdx") for inner in body):
        raise ScheduleError("on a GPU, the blockIdx loops must be the outermost, with nothing between them")
    extents = _extents(indices)
    blocks = sym.product(extents)
    if tir.FROM_DATA in sym.free_vars(blocks):
        raise ScheduleError("the length of a blockIdx loop must be known before the kernel starts")
    with plan.phase("bound", blocks, _threads_for(body)) as block:
        places = sym.unravel(block.number, extents)
        named = {var: block.name(index, var.name, var.extent) for var, index in zip(indices, places)}
        _Launch(plan, block, blocks).together(tir.Rewriter(named).body(body), is_first=True)
