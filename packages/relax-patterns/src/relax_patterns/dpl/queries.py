"""Questions about one expression: whether it matches, what matches what, and why not."""

from __future__ import annotations

from collections.abc import Mapping

from relax import ir
from relax.errors import IRError
from relax_patterns.dpl.graph import Graph
from relax_patterns.dpl.matcher import Matcher
from relax_patterns.dpl.patterns import DFPattern, as_pattern
from relax_patterns.dpl.result import Match


def _graph(expr: ir.Expr, var2val: Mapping[ir.Var, ir.Expr] | None) -> Graph:
    if not isinstance(expr, ir.Expr):
        raise IRError(f"a pattern matches an expression, not a {type(expr).__name__}")
    known = var2val or {}
    return Graph(lambda var: known.get(var) if isinstance(var, ir.Var) else None, expr)


def find_match(
    pattern: DFPattern, expr: ir.Expr, var2val: Mapping[ir.Var, ir.Expr] | None = None
) -> Match | None:
    matcher = Matcher(_graph(expr, var2val), regroup=True)
    return next(matcher.matches(as_pattern(pattern), matcher.enter(expr)), None)


def match(pattern: DFPattern, expr: ir.Expr, var2val: Mapping[ir.Var, ir.Expr] | None = None) -> bool:
    """Whether `expr` matches. A function's body stands for its result, seen through its bindings."""
    return find_match(pattern, expr, var2val) is not None


class _Explainer(Matcher):
    """Keeps the failures that got furthest."""

    def __init__(self, graph: Graph, pattern: DFPattern) -> None:
        super().__init__(graph, regroup=True)
        self.places: dict[DFPattern, tuple[str, ...]] = {}
        pending: list[tuple[DFPattern, tuple[str, ...]]] = [(pattern, ())]
        while pending:
            part, place = pending.pop()
            if part not in self.places:
                self.places[part] = place
                for role, inner in reversed(list(part.parts())):
                    pending.append((inner, (*place, f"{role} of {part.text(1)}") if role else place))
        self.progress = -1
        self.failures: list[str] = []

    def reject(self, pattern: DFPattern, value: ir.Expr, reason: str, *details: object) -> None:
        if pattern not in self.places:
            return
        place = self.places[pattern]
        progress = len(self.bound) + len(place)
        if progress > self.progress:
            self.progress, self.failures = progress, []
        where = ", in ".join(reversed(place)) or "the root"
        failure = f"at {where}: {value} does not match {pattern.text(3)}: {reason.format(*details)}"
        if progress == self.progress and failure not in self.failures:
            self.failures.append(failure)


def explain(pattern: DFPattern, expr: ir.Expr, var2val: Mapping[ir.Var, ir.Expr] | None = None) -> str:
    """Where and why `expr` does not match, a line for each of the attempts that got furthest."""
    explainer = _Explainer(_graph(expr, var2val), pattern)
    if next(explainer.matches(pattern, explainer.enter(expr)), None) is not None:
        return "the pattern matches"
    return "\n".join(explainer.failures[:4]) or f"at the root: {expr} does not match {pattern}"
