"""Kernels that are already loops, which run as their annotations say.

    parallel, blockIdx    the outermost such nest is handed to the threads in chunks
    unroll                a copy of the body for each iteration
    vectorized            a copy of the body for each vector, in `Lanes`
    tensorized            the same, with a matrix instruction for the loop inside

A local buffer that is too large for the stack becomes workspace.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from relax import dtypes, sym, tir
from relax.tir.loops import Copier, Relocator, in_lanes
from relax_target_llvm.schedule.accumulators import MAX_VECTORS, lanes_for, without_edges
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.tasks import parallel_for
from relax_target_llvm.schedule.tensorizing import with_instruction

_MAX_STACK_BYTES = 32 << 10
"""The largest local buffer that is put on a thread's stack: a small share of even macOS's 512 KiB."""
_MAX_COPIES = 512
"""How often unrolling may copy one statement. Past this a loop stays one, or compiling would take minutes."""
_ASSUMED_TURNS = 64
"""The length that is assumed for a loop whose length is not known. An estimate."""


def _work(body: tir.Body) -> int:
    """A guess at the instructions in one iteration, where a loop of unknown length counts as long."""
    total = 0
    for stmt in body:
        turns = _ASSUMED_TURNS if isinstance(stmt, tir.For | tir.While) else 1
        if isinstance(stmt, tir.For) and isinstance(stmt.var.extent, int):
            turns = stmt.var.extent
        total += 3 + sum(map(_work, stmt.bodies())) * turns  # a statement is about two loads and a store
    return total


def _is_parallel(stmt: tir.Stmt) -> bool:
    return isinstance(stmt, tir.For) and (stmt.parallel or stmt.mark.startswith("blockIdx"))


def _copies(body: tir.Body, plan: Plan) -> int:
    """How often the most copied statement of `body` is written out."""
    most = 1
    for stmt in body:
        own = 1
        if isinstance(stmt, tir.For) and isinstance(stmt.var.extent, int):
            if stmt.mark == "unroll":
                own = stmt.var.extent
            elif stmt.is_vector:
                vectors = int(sym.ceildiv(stmt.var.extent, lanes_for(stmt, plan.machine)))
                own = vectors if vectors <= MAX_VECTORS else 1
        most = max([most, *(own * _copies(inner, plan) for inner in stmt.bodies())])
    return most


@dataclass(frozen=True)
class _Place:
    """Where in the kernel statements are being written."""

    plan: Plan
    thread: sym.Var | None = None
    """Set inside a parallel loop."""
    in_vector: bool = False
    has_edges: bool = False
    """Whether the loops around have a version of their own for when no index is near its end."""

    def body(self, body: tir.Body) -> tir.Body:
        written: list[tir.Stmt] = []
        for position, stmt in enumerate(body):
            if isinstance(stmt, tir.Allocate) and (moved := self._into_workspace(stmt.buffer)):
                return (*written, *self.body(moved.body(body[position + 1 :])))
            written += self._statement(stmt)
        return tuple(written)

    def _into_workspace(self, buffer: tir.Buffer) -> Relocator | None:
        """What moves a local buffer into scratch memory, or None if it fits the stack."""
        if isinstance(buffer.size, int) and buffer.size * dtypes.itemsize(buffer.dtype) <= _MAX_STACK_BYTES:
            return None
        if self.thread is None:
            return Relocator({buffer: self.plan.scratch(buffer.shape, buffer.dtype, buffer.name).__getitem__})
        private = replace(self.plan.private(buffer.shape, buffer.dtype, buffer.name), thread=self.thread)
        return Relocator({buffer: private.__getitem__})

    def _statement(self, stmt: tir.Stmt) -> tir.Body:
        match stmt:
            case tir.If(cond, then, otherwise):
                if isinstance(cond, tir.Const):
                    return self.body(then if cond.value else otherwise)
                return (tir.If(cond, self.body(then), self.body(otherwise)),)
            case tir.While(cond, body):
                return (tir.While(cond, self.body(body)),)
            case tir.Lanes(var, body):
                return (tir.Lanes(var, replace(self, in_vector=True).body(body)),)
            case tir.For():
                return self._loop(stmt)
        return (stmt,)

    def _loop(self, loop: tir.For) -> tir.Body:
        if _is_parallel(loop) and self.thread is None and not self.in_vector:
            return self._parallel(loop)
        extent, is_vector = loop.var.extent, loop.is_vector and not self.in_vector
        if is_vector and not self._is_short(loop):
            return self._loop(self._by_vectors(loop))
        is_unrolled = loop.mark == "unroll" and _copies((loop,), self.plan) <= _MAX_COPIES
        if not isinstance(extent, int) or not (is_vector or is_unrolled):
            return (tir.For(loop.var, self.body(loop.body)),)
        if not self.has_edges and not self.in_vector and (versions := without_edges(loop)):
            return replace(self, has_edges=True)._statement(versions)
        if is_vector:
            return self._vectors(loop, extent)
        copies = (Copier({loop.var: turn}).body(loop.body) for turn in range(extent))
        return tuple(stmt for copy in copies for stmt in self.body(copy))

    def _is_short(self, loop: tir.For) -> bool:
        """Whether a vectorised loop is written out. A matrix instruction takes only whole vectors."""
        extent, width = loop.var.extent, lanes_for(loop, self.plan.machine)
        fits = isinstance(extent, int) and (loop.mark == "vectorized" or extent % width == 0)
        return fits and sym.can_prove(tir.extent_of(loop.var) <= MAX_VECTORS * width)

    def _by_vectors(self, loop: tir.For) -> tir.For:
        """A long vectorised loop, as a plain loop around one that is a single vector."""
        extent, width = tir.extent_of(loop.var), lanes_for(loop, self.plan.machine)
        vector, lane = sym.Var("vector", extent=sym.ceildiv(extent, width)), sym.Var("lane", extent=width)
        index = vector * width + lane
        body = tir.If(tir.Compare.make("<", index - extent), Copier({loop.var: index}).body(loop.body))
        return tir.For(vector, (tir.For(lane, (body,), mark=loop.mark),))

    def _vectors(self, loop: tir.For, extent: int) -> tir.Body:
        """What is left after the whole vectors goes into narrower ones, which need no mask."""
        written: list[tir.Stmt] = []
        first, width = 0, lanes_for(loop, self.plan.machine)
        while first < extent:
            while first + width > extent:
                width //= 2
            lane = sym.Var("lane", extent=width)
            body = Copier({loop.var: first + lane if width > 1 else first}).body(loop.body)
            body = in_lanes(tir.For(lane, body)).body if width > 1 else body
            if loop.mark != "vectorized":
                body = with_instruction(self.plan, loop.mark.removeprefix(tir.TENSORIZED), lane, body)
            body = replace(self, in_vector=True).body(body)
            written += [tir.Lanes(lane, body)] if width > 1 else body
            first += width
        return tuple(written)

    def _parallel(self, loop: tir.For) -> tir.Body:
        """One parallel loop for `loop` and for the parallel ones straight inside it."""
        nest = [loop]
        while len(nest[-1].body) == 1 and isinstance(inner := nest[-1].body[0], tir.For):
            if not _is_parallel(inner) or not tir.is_size(tir.extent_of(inner.var)):
                break
            nest.append(self._by_vectors(inner) if inner.is_vector else inner)
        extents, body = [sym.maximum(tir.extent_of(each.var), 0) for each in nest], nest[-1].body
        builder, thread = tir.Builder(), self.plan.thread if loop.thread is None else loop.thread
        with parallel_for(builder, sym.product(extents), min(_work(body), 1 << 20), thread) as item:
            indices = zip((each.var for each in nest), sym.unravel(item, extents))
            for stmt in replace(self, thread=thread).body(tir.Rewriter(dict(indices)).body(body)):
                builder.emit(stmt)
        return builder.finish()


def schedule_loops(plan: Plan, body: tir.Body) -> None:
    for stmt in _Place(plan).body(body):
        plan.builder.emit(stmt)
