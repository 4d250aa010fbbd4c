"""Writing the program that every thread of a block runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_cuda.statements import VECTOR_BYTES, WARP, Barrier, Exchange, Let, Rolled, Shared, Unrolled

_MAX_UNROLLED_ITERATIONS = 8
"""The most iterations of a `strided` loop that are unrolled. An estimate: more would mainly add code."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def power_of_two(least: int) -> int:
    """The smallest power of two that is no less than `least`."""
    return 1 << max(least - 1, 0).bit_length()


class Block(tir.Builder):
    """A builder with the statements of a GPU. `number` is `blockIdx.x`, and `thread` is `threadIdx.x`."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self.number, self.thread = sym.Var("block"), sym.Var("thread", extent=threads)
        self.shared_bytes = self._shared_top = 0

    def name(self, index: Dim, name: str, extent: Dim | None = None) -> Dim:
        """`index` as a variable that is computed once. It must not be negative, or reach any `extent`."""
        if isinstance(index, int | sym.Var):
            return index
        var = sym.Var(name, extent=extent)
        self.emit(Let(var, tir.as_expr(index)))
        return var

    def coordinates(self, **extents: Dim) -> list[Dim]:
        """The place of this block in a grid of these sizes. The last one varies fastest."""
        indices = sym.unravel(self.number, list(extents.values()))
        return [self.name(index, name) for index, name in zip(indices, extents)]

    @contextmanager
    def unrolled(self, extent: int, name: str = "u") -> Iterator[Dim]:
        """An unrolled loop. A local buffer stays in registers only if such loops alone index it."""
        if extent == 1:
            yield 0
            return
        with self.unrolled_over(var := sym.Var(name, extent=extent)):
            yield var

    @contextmanager
    def unrolled_over(self, var: sym.Var) -> Iterator[None]:
        """An unrolled loop whose index is the existing `var`."""
        with self.collect() as body:
            yield
        self.emit(Unrolled(var, tuple(body)))

    @contextmanager
    def rolled(self, extent: int, name: str) -> Iterator[Dim]:
        """A loop that the CUDA compiler is told not to unroll."""
        var = sym.Var(name, extent=extent)
        with self.collect() as body:
            yield var
        self.emit(Rolled(var, tuple(body)))

    @contextmanager
    def only_if(self, *conds: sym.Truth) -> Iterator[None]:
        """Like `when`, but writes no branch for a condition that always holds."""
        cond = sym.simplify(sym.all_of(conds))
        if cond is True:
            yield
            return
        with self.when(cond):
            yield

    @contextmanager
    def strided(self, count: Dim, member: Dim, members: int, unroll: bool = True) -> Iterator[Dim]:
        """The loop `for item in range(member, count, members)`, by which a group of threads shares work.

        Neighbouring threads get neighbouring items, so that a warp's accesses to memory are coalesced.
        """
        iterations = sym.ceildiv(count, members)
        is_short = unroll and isinstance(iterations, int) and 0 < iterations <= _MAX_UNROLLED_ITERATIONS
        with self.unrolled(int(iterations), "i") if is_short else self.loop(iterations) as iteration:
            item = iteration * members + member
            with self.only_if(item < count):
                yield item

    @contextmanager
    def strided_in_batches(self, count: Dim, member: Dim, members: int, batch: int) -> Iterator[Dim]:
        """Like `strided`, with `batch` iterations unrolled at a time, so that their loads overlap."""
        iterations = sym.ceildiv(count, members)
        batch = max(min(iterations, batch), 1) if isinstance(iterations, int) else batch
        with self.loop(sym.ceildiv(iterations, batch)) as outer, self.unrolled(batch) as inner:
            item = (outer * batch + inner) * members + member
            with self.only_if(item < count):
                yield item

    def shared(self, shape: Sequence[int], dtype: str, name: str) -> tir.Buffer:
        """A new buffer in shared memory."""
        buffer = tir.Buffer(shape, dtype, name)
        self.emit(Shared(buffer, self._shared_top))
        self._shared_top += round_up(int(buffer.size) * dtypes.itemsize(dtype), VECTOR_BYTES)
        self.shared_bytes = max(self.shared_bytes, self._shared_top)
        return buffer

    @contextmanager
    def reusing_shared(self) -> Iterator[None]:
        """The shared buffers made inside give their memory to later ones. A barrier must lie between."""
        top = self._shared_top
        yield
        self._shared_top = top

    def barrier(self) -> None:
        self.emit(Barrier())

    def all_reduce(self, op: str, value: tir.Register, members: int, apart: int = 1) -> None:
        """Reduce `value` over each group of `members` threads, and give all of them the result.

        A group is a part of a warp, or the whole block. With `apart`, only those lanes of a warp are combined
        whose numbers differ by a multiple of it.
        """
        # A butterfly: each lane combines its value with that of a lane half as far away as before.
        distance = min(members, WARP) // 2
        while distance >= apart:
            other = tir.Register("other", value.dtype)
            self.emit(Exchange(other, value, distance))
            self.assign(value, tir.combine(op, value, other))
            distance //= 2
        if (warps := members // WARP) > 1:
            # Shuffles do not leave a warp. So each warp publishes its result, and then reduces all of those.
            partial = self.shared((warps,), value.dtype, "partial")
            with self.when(sym.equal(self.thread % WARP, 0)):
                self.store(partial, self.thread // WARP, value)
            self.barrier()
            self.assign(value, partial[self.thread % warps])
            self.all_reduce(op, value, warps)
