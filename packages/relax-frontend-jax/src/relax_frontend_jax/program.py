"""A StableHLO program as plain Python objects, with its calls inlined. The later stages read only these."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Value:
    """A tensor. A size that the program leaves open is None, and so is the `source` of a block's argument."""

    dims: tuple[int | None, ...]
    dtype: str
    source: Node | None = None


@dataclass(eq=False)
class Node:
    """An operation. `name` lacks the prefix "stablehlo.", and a custom call is named "@target"."""

    name: str
    operands: list[Value]
    attrs: Mapping[str, Any]
    regions: list[Block]
    locations: tuple[str, ...]
    """Its location as MLIR prints it, and then those of the calls that it was inlined through."""
    results: list[Value] = field(default_factory=list)

    @property
    def dtype(self) -> str:
        return self.results[0].dtype

    @property
    def operation(self) -> str:
        """Its name, but for a comparison the direction, such as "LT"."""
        return str(self.attrs.get("comparison_direction", self.name))

    @property
    def label(self) -> str:
        """The name that the framework gave it, such as "jit(predict)/Dense_0/dot_general"."""
        names = (re.match(r'loc\("([^"]+)"[()]', location) for location in reversed(self.locations))
        return "/".join(found[1] for found in names if found) or self.name

    @property
    def line(self) -> str:
        """Its file and line in the model's source, or else its line in the StableHLO text."""
        found = re.search(r'"([^"]*)":(\d+)', " ".join(self.locations))
        return f"{found[1]}:{found[2]}" if found else "an unknown line"

    def reads(self) -> Iterator[Value]:
        """Its operands, and all that its regions read."""
        yield from self.operands
        for region in self.regions:
            yield from region.reads()


@dataclass(eq=False)
class Block:
    """The body of a function or of an operation. It may also read values of the blocks around it."""

    arguments: list[Value]
    nodes: list[Node]
    results: list[Value]

    def reads(self) -> Iterator[Value]:
        for node in self.nodes:
            yield from node.reads()
        yield from self.results

    def walk(self) -> Iterator[Node]:
        """All its nodes, also those inside their regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def remove_unused(self) -> None:
        """Drop the nodes that no result needs. Assertions stay."""
        needed, kept = set(self.results), []
        for node in reversed(self.nodes):
            if node.attrs.get("has_side_effect") or not node.results or not needed.isdisjoint(node.results):
                for region in node.regions:
                    region.remove_unused()
                needed.update(node.reads())
                kept.append(node)
        self.nodes = kept[::-1]
