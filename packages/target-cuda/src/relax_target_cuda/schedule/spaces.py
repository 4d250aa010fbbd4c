"""The schedules that tuning searches for a formula which comes with none. Each `?` is drawn.

a block for each batch, and each tile of rows and columns:
    ? by ? threads:
        for the terms of the reduction, ? at a time:
            perhaps copy what the block reads for those terms to shared memory
            for those terms:
                unrolled for ? rows, ? columns: the formula, into registers
        store the results

A thread's columns lie a row of threads apart, so that neighbouring threads touch neighbouring elements.
"""

from __future__ import annotations

from relax import sym, te, tir
from relax.lowering import Attention, Contraction, Nest
from relax.schedule import Block, Loop, Schedule, ScheduleError

_THREADS_ACROSS, _THREADS_DOWN = [16, 32, 64], [2, 4, 8, 16]
"""The choices for a block of two dimensions. It has from one warp to the most threads that CUDA allows."""
_THREADS_IN_LINE = [64, 128, 256, 512]
"""The choices for a block of one dimension."""
_PER_THREAD = [1, 2, 4]
"""The rows, and the columns, of one thread. Its sums then take at most 16 registers."""
_TERMS_AT_A_TIME = [4, 8, 16, 32]


def _split(sch: Schedule, loop: Loop, *choices: list[int]) -> list[Loop]:
    return sch.split(loop, [None, *map(sch.sample_categorical, choices)])


def _operands_of_terms(block: Block) -> list[int]:
    """The positions of the operands that only the reduction reads, at places that do not come from data."""
    others = {
        load.buffer
        for load in block.loads()
        if load.vars.isdisjoint(block.reduced) or tir.FROM_DATA in load.vars
    }
    return [position for position, buffer in enumerate(block.reads()) if buffer not in others]


def _tiled(func: te.PrimFunc, shares_operands: bool) -> tuple[str, ...] | None:
    sch = Schedule(func, seed=0)
    loops = sch.get_loops(block := sch.get_block(0))
    batch, terms = [loop for loop in loops if not loop.reduces], [loop for loop in loops if loop.reduces]
    batch.sort(key=lambda loop: not sym.same(loop.extent, 1))  # so that the threads get the real axes
    operands = _operands_of_terms(block) if shares_operands else []
    if not batch or (shares_operands and not operands):
        return None
    has_rows = len(batch) > 1
    tile, own, across = _split(
        sch, batch.pop(), _PER_THREAD, _THREADS_ACROSS if has_rows else _THREADS_IN_LINE
    )
    tiles, threads, unrolled = [tile], {across: "threadIdx.x"}, [own]
    if has_rows:
        tile, down, own = _split(sch, batch.pop(), _THREADS_DOWN, _PER_THREAD)
        tiles, threads, unrolled = [tile, *tiles], {down: "threadIdx.y", **threads}, [own, *unrolled]
    if terms:
        chunks, within_chunk = _split(sch, terms.pop(), _TERMS_AT_A_TIME)
        terms = [chunks, *terms, within_chunk]
    sch.reorder(*batch, *tiles, *threads, *terms, *unrolled)
    sch.bind(sch.fuse(*batch, *tiles), "blockIdx.x")
    for loop, axis in threads.items():
        sch.bind(loop, axis)
    for loop in unrolled:
        sch.unroll(loop)
    if terms:
        sch.reverse_compute_at(sch.cache_write(block, 0, "local"), across, preserve_unit_loops=True)
    for position in operands:
        sch.compute_at(copy := sch.cache_read(block, position, "shared"), terms[0], preserve_unit_loops=True)
        sch.bind(sch.fuse(*sch.get_loops(copy)[-len(copy.axes) :]), "threadIdx.x")
    return sch.trace.as_python()


def search_spaces(func: te.PrimFunc) -> list[tuple[str, ...]]:
    """Products and attention get none: their own schedules use the tensor cores, which these do not."""
    output = func.outputs[0]
    if len(func.outputs) > 1 or not isinstance(output, te.Computed):
        return []
    nest = Nest.of(output)
    if not set(func.inputs).issuperset(output.inputs) or Contraction.find(nest) or Attention.find(nest):
        return []
    try:
        found = [_tiled(func, shares_operands) for shares_operands in (True, False)]
    except ScheduleError:  # the kernel has several reductions
        return []
    return [trace for trace in found if trace]
