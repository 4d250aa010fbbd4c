"""The values that stand for a script's statements until the parser acts on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relax import ir
from relax.errors import ScriptError


@dataclass(frozen=True)
class Directive:
    """A call such as `R.dataflow()` or `T.grid(n, m)`, which means something only as part of a statement."""

    kind: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def __enter__(self) -> None:
        raise ScriptError(f"{self} belongs inside an @R.function or a @T.prim_func")

    def __exit__(self, *details: object) -> None:
        """Never reached."""

    def __repr__(self) -> str:
        return f"{self.kind}(...)"


class Cast(ir.SeqExpr):
    """`R.match_cast(value, ty)`: a binding where it is assigned, and an expression anywhere else."""

    def __init__(self, value: Any, ty: ir.Type) -> None:
        self.binding = ir.MatchCast(ir.DataflowVar("cast", ty), ir.expr.as_expr(value), ty)
        super().__init__([ir.BindingBlock([self.binding])], self.binding.var)
        self._ty = ty


def directive(kind: str) -> Callable[..., Any]:
    def make(*args: Any, **options: Any) -> Directive:
        return Directive(kind, args, options)

    make.__name__ = make.__qualname__ = kind
    return make
