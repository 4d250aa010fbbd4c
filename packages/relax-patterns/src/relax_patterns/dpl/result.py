"""What a successful match tells."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from relax import ir
from relax_patterns.dpl.graph import Graph

if TYPE_CHECKING:
    from relax_patterns.dpl.patterns import DFPattern


class Hit(NamedTuple):
    """What one pattern matched."""

    named: ir.Expr
    """What users get: the operand for a wildcard, and the value for a pattern that looks inside."""
    operand: ir.Expr
    """As it stands in the program, which may be a variable."""
    value: ir.Expr
    """What is behind the variables."""


class Match(Mapping["DFPattern", Any]):
    """Maps each pattern that took part in a match to its expression.

    A wildcard gives the operand as it stands, which is often a variable. A call pattern gives the `Call`,
    and a constant pattern the `Constant`. Either kind can be used in a replacement.
    """

    def __init__(
        self,
        graph: Graph,
        root: ir.Expr,
        bound: Mapping[DFPattern, Hit],
        steps: Sequence[Match],
    ) -> None:
        self.root: Any = root
        """The value that the whole pattern matched."""
        self.graph, self._bound, self._steps = graph, bound, steps

    def __getitem__(self, pattern: DFPattern) -> Any:
        return self._hit(pattern).named

    def __contains__(self, pattern: object) -> bool:
        return pattern in self._bound

    def __iter__(self) -> Iterator[DFPattern]:
        return iter(self._bound)

    def __len__(self) -> int:
        return len(self._bound)

    def _hit(self, pattern: DFPattern) -> Hit:
        if pattern not in self._bound:
            raise KeyError(f"the pattern {pattern} took no part in this match")
        return self._bound[pattern]

    def hits(self) -> list[tuple[DFPattern, Hit]]:
        """All that was matched, with the steps of a dominator's path."""
        return [*(hit for step in self._steps for hit in step.hits()), *self._bound.items()]

    def names(self) -> dict[ir.Expr, ir.Expr]:
        """The variables of the inner values that were matched, which spare computing those again."""
        inner = (hit for _, hit in self.hits() if hit.value is not self.root and hit.value.operands)
        return {hit.value: hit.operand for hit in inner if isinstance(hit.operand, ir.Var)}

    def covered(self, structural: tuple[type, ...]) -> set[ir.Expr]:
        """The values that patterns of these kinds matched, and the steps of paths."""
        found = {hit.value for pattern, hit in self.hits() if isinstance(pattern, structural)}
        return found.union(step.root for step in self._steps)

    def value_of(self, item: DFPattern | ir.Expr) -> Any:
        """What is behind a variable, or behind what a pattern matched, as far as a replacement may use it."""
        if not isinstance(item, ir.Expr):
            return self._hit(item).value
        while isinstance(item, ir.Var) and (value := self.graph.definition(item)) is not None:
            item = value
        return item

    def uses(self, item: DFPattern | ir.Expr) -> int:
        """How often the program uses a value, or what a pattern matched."""
        return self.graph.count_uses(self.graph.resolve(self.value_of(item)))

    def single_use(self, *items: DFPattern | ir.Expr) -> bool:
        """Whether each of these has one use, and so goes away with the root."""
        return all(self.uses(item) == 1 for item in items)
