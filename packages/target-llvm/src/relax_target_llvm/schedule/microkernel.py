"""The register tile that matmul, convolution and attention all run on."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from relax import dtypes, sym, tir
from relax.sym import Dim
from relax_target_llvm.emit.dot_products import WEIGHTS, dot_instruction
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
    """A kind of `WEIGHTS`, if each int32 of the operands holds several small numbers."""
    bits: int = 0
    """The size of a weight, if panels are laid out as `quantized` describes. A run is then a block."""

    @staticmethod
    def choose(
        plan: Plan, columns: Dim, dtype: str, stored: str | None = None, dot: str | None = None
    ) -> Tile:
        """The tile that does most with each load, and wastes least of a result with this many columns."""
        machine = plan.machine
        width = machine.lanes(dtypes.itemsize(dtype))
        instruction = dot_instruction(machine, dot) if dot else None
        temporaries = instruction.temporaries if instruction else int(dtype == "int32" or not machine.has_fma)
        fused, spare = not temporaries, 1 + temporaries

        def shaped(vectors: int) -> Tile:
            # Besides the accumulators there is a row of the packed operand, a broadcast element,
            # and a product where no instruction both multiplies and adds.
            rows = min((machine.registers - vectors - spare) // vectors, _MOST_ROWS)
            # LLVM regroups the integer additions of several steps, which takes more registers than there are.
            unroll = 1 if dtype == "int32" and not fused else 2 if rows * vectors > 16 else 4
            return Tile(rows, vectors, width, dtype, stored or dtype, unroll, dot)

        def merit(tile: Tile) -> tuple[float, int]:
            used, products = 1.0, tile.rows * tile.vectors
            if isinstance(columns, int) and columns:
                used = columns / (columns + -columns % tile.columns)
            # From 1.5 products for each load, and 12 sums in flight, the multipliers are never idle.
            # At 1 and 8 they are just kept fed.
            reuse = products / (tile.rows + tile.vectors)
            busy = 1 if reuse >= 1.5 and products >= 12 else 0.85 * min(reuse, 1) * min(products / 8, 1)
            return round(used * busy, 2), -abs(tile.vectors - usual)

        if plan.knobs.vectors:
            return shaped(plan.knobs.vectors)
        usual = machine.registers // 8
        return max(map(shaped, range(1, max(usual, 3) + 1)), key=merit)

    @property
    def packing(self) -> int:
        """The elements of the first operand that one step of k takes."""
        return 4 // dtypes.itemsize(WEIGHTS[self.dot].dtype) if self.dot else 1

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    @property
    def row_bytes(self) -> int:
        """The size of one row of a packed panel."""
        return self.columns * dtypes.itemsize(self.stored)

    def panel_rows(self, depth: Dim, runs: Dim) -> Dim:
        """How many rows of a panel that many runs take."""
        return runs * (2 + depth * self.bits // 32 if self.bits else depth)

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
        `b`. Meanwhile `ahead` is prefetched, `pace` elements for each row of `b`.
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
    weights = tile.bits or tile.dot or tile.stored
    name = f"relax_tile_{tile.dtype}_{weights}_{tile.rows}x{tile.vectors}x{tile.width}"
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

    def prefetch(row: Dim, count: int) -> None:
        # Few rows get through a panel so fast that they alone must fetch the next; many share that out.
        for reach in range(0, tile.row_bytes * count // (2 if rows >= tile.rows - 1 else 1), _LINE):
            builder.emit(Prefetch(ahead[row * pace + reach // dtypes.itemsize(tile.stored)]))

    def read(row: Dim) -> list[tir.Expr]:
        return [b[row * tile.columns + column] for column in columns]

    def step(k: Dim, weights: list[tir.Expr]) -> None:
        factors, totals = (
            [builder.declare(weight.astype(tile.dtype)) for weight in weights],
            iter(sums.values()),
        )
        for start in starts:
            element = builder.declare(a[start + run * run_stride + k], varying=True)
            for factor, total in zip(factors, totals):
                if tile.dot:
                    builder.assign(total, tir.Prim.make(f"dot_{tile.dot}", "int32", element, factor, total))
                else:
                    builder.assign(total, tir.fma(element, factor, total))

    unroll = 32 // tile.bits if tile.bits else tile.unroll if rows >= tile.rows - 1 else min(tile.unroll, 2)
    with builder.loop(runs) as run:
        first = tile.panel_rows(depth, run)
        if tile.bits:
            prefetch(first, 2)
            scales, shifts = ([tir.reinterpret(x, "float32") for x in read(first + row)] for row in (0, 1))
            with builder.loop(depth // unroll) as word:
                prefetch(first + 2 + word, 1)
                for k in range(unroll):
                    fields = [
                        (x >> k * tile.bits & (1 << tile.bits) - 1).astype("float32")
                        for x in read(first + 2 + word)
                    ]
                    step(word * unroll + k, list(map(tir.fma, fields, scales, shifts)))
        else:
            with builder.loop(depth // unroll) as block:
                prefetch(first + block * unroll, unroll)
                for k in range(unroll):
                    step(block * unroll + k, read(first + block * unroll + k))
            with builder.loop(depth % unroll) as rest:
                step(depth // unroll * unroll + rest, read(first + depth // unroll * unroll + rest))
    with builder.when(add != 0):  # last, so that each chunk is rounded as a short sum of its own
        for place, total in sums.items():
            builder.assign(total, total + c[place])
    for place, total in sums.items():
        builder.store(c, place, total)
