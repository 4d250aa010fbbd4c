"""The statements that CPU schedules add to the kernel IR. A `Load` among their fields is an address."""

from __future__ import annotations

from dataclasses import dataclass

from relax import sym, tir
from relax.sym import Dim

PICK = "pick"
"""A primitive of a vector, a position and a size. Lanes form groups of that size, and each lane is given the
value at that position of its group."""


@dataclass(frozen=True, eq=False)
class Define(tir.Stmt):
    """Name a size, which keeps the polynomials that use it small."""

    var: sym.Var
    value: Dim

    @property
    def title(self) -> str:
        return "define"

    def exprs(self) -> tuple[tir.Expr, ...]:
        return tir.as_expr(self.var), tir.as_expr(self.value)


def define(builder: tir.Builder, value: Dim, name: str, extent: Dim | None = None) -> Dim:
    """`value`, which is not negative and is below `extent`, as a symbol of its own."""
    if isinstance(value, int | sym.Var):
        return value
    var = sym.Var(name, extent=extent)
    builder.emit(Define(var, value))
    return var


@dataclass(frozen=True, eq=False)
class Routine:
    """A function that kernels share, and that is compiled once. Its name tells it from all others."""

    name: str
    kernel: tir.Kernel


@dataclass(frozen=True, eq=False)
class Invoke(tir.Stmt):
    routine: Routine
    places: tuple[tir.Expr, ...]
    scalars: tuple[Dim, ...]

    @property
    def title(self) -> str:
        return self.routine.name

    def exprs(self) -> tuple[tir.Expr, ...]:
        return (*self.places, *map(tir.as_expr, self.scalars))


@dataclass(frozen=True, eq=False)
class Prefetch(tir.Stmt):
    """Start bringing a line into the second-level cache. The address need not be valid."""

    place: tir.Expr
    write: bool = False

    def exprs(self) -> tuple[tir.Expr, ...]:
        return (self.place,)


@dataclass(frozen=True, eq=False)
class Transpose(tir.Stmt):
    """Transpose a square local buffer, a vector wide, in place."""

    tile: tir.Buffer

    def exprs(self) -> tuple[tir.Expr, ...]:
        return (self.tile[0, 0],)
