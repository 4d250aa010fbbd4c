"""Conditions on sizes that an operator needs: proved now, refuted now, or checked at run time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from relax import sym
from relax.errors import ShapeError


@dataclass(frozen=True)
class Guard:
    cond: sym.Cond
    message: str


_guards: ContextVar[list[Guard] | None] = ContextVar("guards", default=None)


@contextmanager
def tracing() -> Iterator[list[Guard]]:
    """Gather the guards of the tensors that are defined inside."""
    guards: list[Guard] = []
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def is_tracing() -> bool:
    return _guards.get() is not None


def require(cond: sym.Truth, message: str) -> None:
    """Insist on `cond`. `message` says what is wrong when it does not hold."""
    remaining = sym.simplify(cond)
    if remaining is False:
        raise ShapeError(message)
    if isinstance(remaining, sym.Cond):
        guards = _guards.get()
        if guards is None:
            raise ShapeError(
                f"{message}, unless {remaining}; only an operator or emit_te can check that at run time"
            )
        guards.append(Guard(remaining, message))
