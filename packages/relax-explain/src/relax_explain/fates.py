"""What became of the source's nodes that no box of the graph names."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from relax.frontend import SourceNode
from relax_explain.history import History, Stage

# What the page says, by the stage after which the node is gone.
_ON_IMPORT = {
    "unused": "No output needs it, so it was not imported.",
    "constant": "Its result is a constant, which was worked out on import.",
    "variable": "Its result is a value that the program had already, so it needs no operator.",
    "other": "It works on sizes or on a sequence, which the importer followed without an operator.",
}
_IN_A_PASS = {
    "FoldConstant": "It was computed while compiling, since its operands are constants.",
    "DeadCodeElimination": "By then nothing needed its result.",
    "ResolveShapes": "Its result follows from the sizes of tensors.",
    "FuseOps": "No kernel reads the elements of its result.",
    "StaticPlanBlockMemory": "It needs no kernel: its result is a view of its operand, or a size.",
}
_REWRITTEN = "A rewrite made it unnecessary."
_ON_THE_HOST = "It needs no kernel: it is a view, or the host checks or computes it between kernels."
_MOST_READERS = 8
"""How many of the calls that depend on a node are named. A mask's shape may reach every layer."""
_MOST_STEPS = 64
"""How many nodes the search for them passes, so that a long chain of folded nodes stays quick."""


def _readers(
    node: SourceNode, users: Mapping[Hashable, list[SourceNode]], drawn: Mapping[str, int]
) -> list[int]:
    """The nearest boxes that depend on `node`, by a search outwards through the nodes that have none."""
    boxes: dict[int, None] = {}
    queue, seen = [node], {node.name}
    for current in itertools.islice(queue, _MOST_STEPS):
        for user in (user for value in current.writes for user in users.get(value, ())):
            if user.name in drawn:
                boxes[drawn[user.name]] = None
            elif user.name not in seen:
                seen.add(user.name)
                queue.append(user)
    return list(boxes)[:_MOST_READERS]


def _fate(last: int, stages: Sequence[Stage]) -> dict[str, Any]:
    """For a node that is last seen after the stage at `last`."""
    if last + 1 == len(stages):
        return {"fate": _ON_THE_HOST, "stage": None}
    return {"fate": _IN_A_PASS.get(stages[last + 1].name, _REWRITTEN), "stage": last + 1}


def fates(history: History, drawn: Mapping[str, int]) -> list[dict[str, Any]]:
    """A record for each source node that has no box. `drawn` gives the main box of each that has one."""
    nodes = {node.name: node for node in history.source_nodes}
    last_seen = {name: index for index, stage in enumerate(history.stages) for name in stage.origins}
    users: dict[Hashable, list[SourceNode]] = defaultdict(list)
    for node in nodes.values():
        for value in node.reads:
            users[value].append(node)
    records = []
    for name in dict.fromkeys([*nodes, *sorted(last_seen)]):
        if name in drawn:
            continue
        record = {"name": name, "operator": nodes[name].operator if name in nodes else None}
        if name in last_seen:
            record |= _fate(last_seen[name], history.stages)
        else:
            record |= {"fate": _ON_IMPORT[nodes[name].outcome], "stage": None}
        records.append(record | {"readers": _readers(nodes[name], users, drawn) if name in nodes else []})
    return records
