"""Running sums and products, by chunks.

    for each level, upwards:                    # a launch
        for each chunk, in parallel:
            its total becomes one element of the next level
    for each level, downwards:                  # a launch
        for each chunk, in parallel:
            scan it, starting from the level above, which now has the total of all earlier chunks

Level 0 is the row itself. Nothing follows the last chunk of a level, so its total is not needed, and a row of
one chunk takes only the last launch.
"""

from __future__ import annotations

from collections.abc import Sequence

from relax import dtypes, sym, te, tir
from relax.op.authoring import replace_at
from relax.sym import Dim
from relax.te import Tensor

_CHUNK = 128
"""The elements that one thread takes. An estimate: three levels then cover any vocabulary."""
_MAX_LEVELS = 4
"""Limits the launches. The top level is scanned by one thread, and is one chunk for up to 2**28 elements."""

_MANTISSA_BITS, _EXPONENT_MASK, _BIAS = 52, 0x7FF, 1023
"""The layout of a float64."""

Total = Sequence[tir.Expr]


class _Totals:
    """How the totals of chunks are held and combined: as plain numbers."""

    def __init__(self, kind: str, dtype: str) -> None:
        self.kind, self.dtype = kind, dtype
        self.identity = self.of(tir.identity(kind, dtype))

    def of(self, value: tir.Expr) -> Total:
        return [value]

    def combined(self, a: Total, b: Total) -> Total:
        return [tir.combine(self.kind, a[0], b[0])]

    def value(self, total: Total) -> tir.Expr:
        return total[0]


class _ScaledProducts(_Totals):
    """Products of floats, as a float64 mantissa and an int64 power of two, which cannot overflow.

    The product of one chunk may be out of range where the running product is not. After a 0, for instance,
    128 tens must leave it at 0, but as a float32 their product is infinite, and would make it NaN.
    """

    def of(self, value: tir.Expr) -> Total:
        return [value.astype("float64"), tir.const(0, "int64")]

    def combined(self, a: Total, b: Total) -> Total:
        bits = tir.reinterpret(a[0] * b[0], "int64")
        field = bits >> _MANTISSA_BITS & _EXPONENT_MASK
        # This brings the mantissa between 0.5 and 1. Zero, infinity and NaN stay as they are.
        shift = tir.select((field > 0) & (field < _EXPONENT_MASK), field - (_BIAS - 1), 0)
        return [tir.reinterpret(bits - (shift << _MANTISSA_BITS), "float64"), a[1] + b[1] + shift]

    def value(self, total: Total) -> tir.Expr:
        # Two powers of two, each of which is a float64, together reach past both ends of its range.
        exponent = tir.max(tir.min(total[1], 2 * _BIAS), 2 - 2 * _BIAS)
        halves = exponent >> 1, exponent - (exponent >> 1)
        first, second = (tir.reinterpret(half + _BIAS << _MANTISSA_BITS, "float64") for half in halves)
        return tir.cast(total[0] * first * second, self.dtype)


class _Scan:
    """The loops of one scan. `levels` has the buffers of each level's totals, and for level 0 the result."""

    def __init__(self, x: Tensor, axis: int, totals: _Totals, exclusive: bool, reverse: bool) -> None:
        self.x, self.axis, self.totals, self.exclusive, self.reverse = x, axis, totals, exclusive, reverse
        self.rows, self.sizes = replace_at(x.shape, axis), [x.shape[axis]]
        while len(self.sizes) < _MAX_LEVELS and sym.bounds(self.sizes[-1])[1] > _CHUNK:
            self.sizes.append(sym.maximum(self.sizes[-1] - 1, 0) // _CHUNK)

    def write(self, builder: tir.Builder, result: Tensor, *buffers: Tensor) -> None:
        count = len(self.totals.identity)
        self.builder = builder
        self.levels = [(result,), *(buffers[at : at + count] for at in range(0, len(buffers), count))]
        for level in range(len(self.sizes) - 1):
            self._total_chunks(level)
        for level in reversed(range(len(self.sizes))):
            self._scan_chunks(level)

    def _place(self, level: int, row: Sequence[Dim], step: Dim) -> tuple[Dim, ...]:
        if level:
            return *row, step
        return *row[: self.axis], self.sizes[0] - 1 - step if self.reverse else step, *row[self.axis :]

    def _read(self, level: int, row: Sequence[Dim], step: Dim, totals: _Totals) -> Total:
        place = self._place(level, row, step)
        if level:
            return [buffer[place] for buffer in self.levels[level]]
        return totals.of(self.x[place].astype(totals.dtype))

    def _store(self, level: int, row: Sequence[Dim], step: Dim, total: Total) -> None:
        for buffer, part in zip(self.levels[level], total):
            self.builder.store(buffer, self._place(level, row, step), part)

    def _assign(self, registers: Sequence[tir.Register], total: Total) -> None:
        parts = [self.builder.let(part, "next") for part in total]  # all of them read the old values
        for register, part in zip(registers, parts):
            self.builder.assign(register, part)

    def _total_chunks(self, level: int) -> None:
        builder, totals = self.builder, self.totals
        with builder.parallel((*self.rows, self.sizes[level + 1])) as (*row, chunk):
            total = [builder.declare(part, "total") for part in totals.identity]
            with builder.loop(_CHUNK) as step:
                term = self._read(level, row, chunk * _CHUNK + step, totals)
                self._assign(total, totals.combined(total, term))
            self._store(level + 1, row, chunk, total)

    def _scan_chunks(self, level: int) -> None:
        builder, size, is_top = self.builder, self.sizes[level], level == len(self.sizes) - 1
        # The row itself is scanned in plain numbers, as on a CPU.
        totals = self.totals if level else _Totals(self.totals.kind, self.totals.dtype)
        chunks = sym.minimum(size, 1) if is_top else sym.ceildiv(size, _CHUNK)
        with builder.parallel((*self.rows, chunks)) as (*row, chunk):
            running = [builder.declare(part, "running") for part in totals.identity]
            if not is_top:
                with builder.when(chunk > 0):
                    earlier = self._read(level + 1, row, chunk - 1, self.totals)
                    self._assign(running, earlier if level else [self.totals.value(earlier)])
            with builder.loop(size if is_top else sym.minimum(size - chunk * _CHUNK, _CHUNK)) as step:
                at, before = chunk * _CHUNK + step, builder.declare(running[0], "before")
                self._assign(running, totals.combined(running, self._read(level, row, at, totals)))
                self._store(level, row, at, [before] if self.exclusive and not level else running)


def scan(kind: str, x: Tensor, axis: int, dtype: str | None, exclusive: bool, reverse: bool) -> Tensor:
    """The running "sum" or "prod" along `axis`, with the options of `cumsum`."""
    result = dtypes.canonical(dtype or ("int64" if x.dtype == "bool" else x.dtype))
    may_overflow = kind == "prod" and dtypes.is_float(result)
    totals = (_ScaledProducts if may_overflow else _Totals)(kind, dtypes.arithmetic(result))
    loops = _Scan(x, axis, totals, exclusive, reverse)
    levels = [((*loops.rows, size), part.dtype) for size in loops.sizes[1:] for part in totals.identity]
    return te.extern([(x.shape, result), *levels], loops.write, f"cum{kind}")[0]
