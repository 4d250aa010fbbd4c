"""Symbolic sizes as native code, and the checks of values against types that give symbols their values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from relax import dtypes, ir, sym
from relax.runtime.program import Match
from relax.sym import Dim
from relax_target_llvm.export.values import (
    COUNT,
    DTYPE,
    DTYPES,
    ENTRIES,
    KIND,
    Context,
    Kind,
    Status,
    dtype_name,
    literal,
)
from relax_target_llvm.export.words import Word

_CONDITIONS: dict[str, Callable[[Word, Word], Word]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": Word.equals,
    "!=": Word.differs,
    "and": operator.and_,
    "or": operator.or_,
}


class Sizes:
    """The symbols of one routine, which lie on its stack."""

    def __init__(self, context: Context, symbols: Sequence[sym.Var]) -> None:
        self._context, self._f = context, context.f
        self._slots = {var: index for index, var in enumerate(dict.fromkeys(symbols))}
        self._values = self._f.stack(len(self._slots))

    def bind(self, var: sym.Var, value: Word) -> None:
        self._values[self._slots[var]] = value

    def __call__(self, sizes: Sequence[Dim | sym.Cond]) -> list[Word]:
        known: dict[Dim | sym.Cond, Word] = {}

        def evaluate(size: Dim | sym.Cond) -> Word:
            if size not in known:
                known[size] = work_out(size)
            return known[size]

        def work_out(size: Dim | sym.Cond) -> Word:
            if isinstance(size, int):
                return self._number(size)
            if isinstance(size, sym.Var):
                return self._values[self._slots[size]]
            if isinstance(size, sym.Cond):
                return _CONDITIONS[size.op](evaluate(size.a), evaluate(size.b))
            if isinstance(size, sym.Apply):
                return reduce(lambda a, b: self._apply(size.op, a, b), map(evaluate, size.args))
            terms = [
                reduce(
                    lambda a, b: self._context.checked("mul", a, b), map(evaluate, atoms), evaluate(factor)
                )
                for atoms, factor in sym.terms_of(size).items()
            ]
            return reduce(lambda a, b: self._context.checked("add", a, b), terms)

        results = list(map(evaluate, sizes))
        if not all(isinstance(size, sym.Var) for size in sizes):
            self._context.check_overflow()
        return results

    def _number(self, value: int) -> Word:
        return (
            self._f.word(value) if -(1 << 63) <= value < 1 << 63 else self._context.checked("mul", 1 << 62, 2)
        )

    def _apply(self, op: str, a: Word, b: Word) -> Word:
        if op in ("min", "max"):
            return (a < b if op == "min" else a > b).choose(a, b)
        if op == "broadcast":
            return (b.equals(1) | (a.differs(1) & (a > b))).choose(a, b)
        # The hardware traps on a divisor of 0, and may on -1. By 0, the result is 0.
        small = (b >= -1) & (b <= 1)
        divisor = small.choose(1, b)
        remainder = a.remainder(divisor)
        rounded_up = remainder.differs(0) & ((remainder ^ b) < 0)
        if op == "floormod":
            return remainder + rounded_up * b
        return self._context.checked("mul", a.quotient(divisor) - rounded_up, small.choose(b, 1))

    def _dimensions(self, value: Word, ty: ir.Type, label: str) -> Iterator[tuple[Dim, Word, str, ir.Type]]:
        """Check all but the sizes, and give each declared one with the actual one."""

        def require(cond: Word, ending: str = "", *args: Word) -> None:
            message = literal(f"{label} must be {ty}") + ending
            self._context.fail_if(cond.equals(0), Status.BAD_INPUT, message, *args)

        kind = value[KIND]
        declared: Sequence[Dim | None] | None = None
        if isinstance(ty, ir.TensorType | ir.ShapeType):
            require(kind.equals(Kind.TENSOR if isinstance(ty, ir.TensorType) else Kind.SHAPE))
            if isinstance(ty, ir.TensorType) and ty.dtype:
                require(value[DTYPE].equals(DTYPES.index(ty.dtype)), ", but is %s", dtype_name(value[DTYPE]))
            if (declared := ty.dims) is not None:
                require(value[COUNT].equals(len(declared)), ", but has %lld dimensions", value[COUNT])
        elif isinstance(ty, ir.PrimType):
            require(kind.equals(Kind.INTEGER) | (kind.equals(Kind.REAL) & dtypes.is_float(ty.dtype)))
            declared = (ty.value,)
        elif isinstance(ty, ir.TupleType):
            require(kind.equals(Kind.TUPLE) & value[COUNT].equals(len(ty.fields)))
            for index, field in enumerate(ty.fields):
                yield from self._dimensions(value[ENTRIES + index], field, f"{label}[{index}]")
        elif isinstance(ty, ir.FuncType):
            require(kind >= Kind.CLOSURE)
        for index, dim in enumerate(declared or ()):
            if dim is not None:
                yield dim, value[ENTRIES + index], label, ty

    def match(self, instruction: Match, values: Sequence[Word]) -> None:
        """What `relax.runtime.matching.match` does."""
        parts = zip(values, instruction.types, instruction.labels)
        found = [entry for part in parts for entry in self._dimensions(*part)]
        givers: dict[Dim, str] = {}
        for dim, size, label, _ in found:
            if isinstance(dim, sym.Var) and dim in instruction.binds and dim not in givers:
                if not dim.signed:
                    message = literal(f"{label} gives the size {dim} the negative value") + " %lld"
                    self._context.fail_if(size < 0, Status.BAD_INPUT, message, size)
                self.bind(dim, size)
                givers[dim] = label.removeprefix("input ")
        for (dim, size, label, ty), expected in zip(found, self([entry[0] for entry in found])):
            if dim in givers:
                message = f"{literal(label)} has {literal(dim)} = %lld, but {literal(givers[dim])} gave "
                message += f"{literal(dim)} = %lld"
            else:
                message = literal(f"{label} must be {ty}") + ", but has a size of %lld in the place of %lld"
            self._context.fail_if(size.differs(expected), Status.BAD_INPUT, message, size, expected)
