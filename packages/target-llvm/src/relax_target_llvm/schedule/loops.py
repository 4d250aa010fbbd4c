"""Kernels that are already loops: their parallel loops are handed out in chunks."""

from relax import sym, te, tir
from relax_target_llvm.schedule.tasks import chunked


def _work(body: tir.Body) -> int:
    """A guess at the instructions in one iteration, where a loop of unknown length counts as long."""
    total = 0
    for stmt in body:
        length = stmt.var.extent if isinstance(stmt, tir.For) else None if isinstance(stmt, tir.While) else 1
        total += 3 + sum(map(_work, stmt.bodies())) * (length if isinstance(length, int) else 64)
    return total


def schedule_loops(builder: tir.Builder, loops: te.Loops) -> None:
    for stmt in loops.body:
        if not isinstance(stmt, tir.For) or not stmt.parallel:
            builder.emit(stmt)
        elif any(isinstance(other, tir.Declare | tir.Allocate) for other in loops.body):
            builder.emit(tir.For(stmt.var, stmt.body))  # what the top level declares, a task cannot see
        else:
            count = sym.maximum(tir.extent_of(stmt.var), 0)
            with chunked(builder, count, min(_work(stmt.body), 1 << 20), stmt.thread) as item:
                for inner in tir.Rewriter({stmt.var: item}).body(stmt.body):
                    builder.emit(inner)
