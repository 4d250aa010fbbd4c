"""The register tile that matmul, convolution and attention all run on."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_llvm.emit.dot_products import dot_instruction
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.statements import Invoke, Prefetch, Routine

_LINE = 64
_MOST_ROWS = 8
"""Each row needs a general register for its address."""


@dataclass(frozen=True)
class Tile:
    """Up to `rows` by `vectors` accumulators of `dtype`. The packed operand is kept as `stored`."""

    rows: int
    vectors: int
    width: int
    dtype: str
    stored: str
    unroll: int
    dot: str | None = None
    """"int8" or "int16" if each int32 of the operands holds several such numbers."""

    @staticmethod
    def choose(
        plan: Plan, columns: Dim, dtype: str, stored: str | None = None, dot: str | None = None
    ) -> Tile:
        """The tile that does most with each load, and wastes least of a result with this many columns."""
        machine = plan.machine
        width = machine.lanes(dtypes.itemsize(dtype))
        instruction = dot and dot_instruction(machine, dot)
        spare = (
            2
            if (not instruction.accumulates if instruction else dtype == "int32" or not machine.has_fma)
            else 1
        )

        def shaped(vectors: int) -> Tile:
            # Besides the accumulators there is a row of the packed operand, a broadcast element,
            # and a product where no instruction both multiplies and adds.
            rows = min((machine.registers - vectors - spare) // vectors, _MOST_ROWS)
            return Tile(rows, vectors, width, dtype, stored or dtype, 2 if rows * vectors > 16 else 4, dot)

        def merit(tile: Tile) -> tuple[float, int]:
            used = (
                columns / (sym.ceildiv(columns, tile.columns) * tile.columns)
                if isinstance(columns, int) and columns
                else 1
            )
            products = tile.rows * tile.vectors
            return round(
                used * min(products / (tile.rows + tile.vectors), 1.5) * min(products / 12, 1), 2
            ), tile.vectors

        if plan.knobs.vectors:
            return shaped(plan.knobs.vectors)
        return max(map(shaped, range(1, machine.registers // 8 + 1)), key=merit)

    @property
    def packing(self) -> int:
        """The elements of the first operand that one step of k takes."""
        return 4 // dtypes.itemsize(self.dot) if self.dot else 1

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    @property
    def row_bytes(self) -> int:
        """The size of one row of a packed panel."""
        return self.columns * dtypes.itemsize(self.stored)

    def multiply(
        self,
        builder: tir.Builder,
        *,
        rows: Dim,
        depth: Dim,
        a: tir.Expr,
        offsets: tir.Expr,
        b: tir.Expr,
        c: tir.Expr,
        c_stride: Dim,
        runs: Dim = 1,
        run_stride: Dim = 0,
        add: Dim = 0,
        ahead: tir.Expr | None = None,
        pace: Dim = 0,
    ) -> None:
        """`c[r, :] = sum over k of a[offsets[r] + k] * b[k, :]`, plus the old `c` if `add` is not 0.

        The sum is over `runs` stretches of `depth`, which lie `run_stride` apart in `a` and back to back in
        `b`. Meanwhile memory from `ahead` on is prefetched, `pace` elements for each k.
        """
        scalars = (rows, depth, c_stride, runs, run_stride, add, pace)
        builder.emit(Invoke(_routine(self), (a, offsets, b, c, b if ahead is None else ahead), scalars))


@functools.cache
def _routine(tile: Tile) -> Routine:
    names = (
        ("a", tile.dtype),
        ("offsets", "int64"),
        ("b", tile.stored),
        ("c", tile.dtype),
        ("ahead", tile.stored),
    )
    buffers = tuple(tir.Buffer((1,), dtype, name) for name, dtype in names)
    symbols = tuple(map(sym.Var, ("rows", "depth", "c_stride", "runs", "run_stride", "add", "pace")))
    builder = tir.Builder()
    with builder.lanes(tile.width) as lane:
        for rows in range(tile.rows, 0, -1):
            with builder.when(sym.equal(symbols[0], rows)):
                _body(builder, tile, rows, lane, buffers, symbols)
    name = f"relax_tile_{tile.dtype}_{tile.dot or tile.stored}_{tile.rows}x{tile.vectors}x{tile.width}"
    return Routine(name, tir.Kernel(buffers, symbols, builder.finish()))


def _body(
    builder: tir.Builder,
    tile: Tile,
    rows: int,
    lane: sym.Var,
    buffers: tuple[tir.Buffer, ...],
    symbols: tuple[sym.Var, ...],
) -> None:
    a, offsets, b, c, ahead = buffers
    _, depth, c_stride, runs, run_stride, add, pace = symbols
    columns = [vector * tile.width + lane for vector in range(tile.vectors)]
    starts = [tir.as_index(builder.declare(offsets[row])) for row in range(rows)]
    sums = {
        row * c_stride + column: builder.declare(tir.const(0, tile.dtype), "sum", varying=True)
        for row in range(rows)
        for column in columns
    }
    with builder.when(add != 0):
        for place, total in sums.items():
            builder.assign(total, c[place])
    # Few rows get through a panel so fast that they alone must fetch the next; many share that out.
    unroll = tile.unroll if rows >= tile.rows - 1 else 2
    lines = sym.ceildiv(tile.row_bytes * unroll, _LINE * (2 if rows >= tile.rows - 1 else 1))

    def step(run: Dim, k: Dim) -> None:
        factors = [
            builder.declare(b[(run * depth + k) * tile.columns + column].astype(tile.dtype))
            for column in columns
        ]
        totals = iter(sums.values())
        for start in starts:
            element = builder.declare(a[start + run * run_stride + k], varying=True)
            for factor, total in zip(factors, totals):
                dot = tile.dot and tir.Prim.make(f"dot_{tile.dot}", "int32", element, factor, total)
                builder.assign(total, dot if isinstance(dot, tir.Expr) else tir.fma(element, factor, total))

    with builder.loop(runs) as run:
        with builder.loop(depth // unroll) as block:
            for line in range(int(lines)):
                reach = line * _LINE // dtypes.itemsize(tile.stored)
                builder.emit(Prefetch(ahead[(run * depth + block * unroll) * pace + reach]))
            for k in range(unroll):
                step(run, block * unroll + k)
        with builder.loop(depth % unroll) as rest:
            step(run, depth // unroll * unroll + rest)
    for place, total in sums.items():
        builder.store(c, place, total)
