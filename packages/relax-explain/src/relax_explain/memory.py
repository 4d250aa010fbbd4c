"""The Memory tab's data: which tensors are alive at each kernel call, the arenas, and the weights."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from relax import dtypes, host
from relax.runtime import Executable
from relax_explain.graph import Graph, Node, Tensor
from relax_explain.observing import Observation

Record = dict[str, Any]


def type_text(dtype: object, shape: Sequence[object] | None) -> str:
    """A type as in "float32[n, ?, 4]"."""
    if shape is None:
        return f"{dtype}[...]"
    return f"{dtype}[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def _spans(tensor: Tensor, times: Sequence[int]) -> list[tuple[int, int]]:
    """The calls at which `tensor` is alive, as ranges of positions among their `times`."""
    if tensor.first is None:
        return []
    # Its life is cut by its gaps, so these times are in turn a start and a stop.
    ends = [tensor.first, *(end for gap in tensor.gaps for end in (gap.start, gap.stop)), tensor.last + 1]
    positions = [bisect.bisect_left(times, min(end, tensor.last + 1)) for end in ends]
    return [(start, stop) for start, stop in zip(positions[::2], positions[1::2]) if start < stop]


def _ran(tensor: Tensor, seen: Observation) -> bool:
    """Whether a run made the tensor, which it did not on the side of a branch that it skipped."""
    segment = tensor.node.segment if tensor.node else None
    return seen.shape(tensor) is not None and (segment is None or seen.sizes(segment) is not None)


def _tensors(
    graph: Graph, calls: Sequence[Node], seen: Observation, numbers: Mapping[Node, int]
) -> list[Record]:
    records, times = [], [graph.moments[node] for node in calls]
    for tensor in graph.tensors:
        if tensor.dtype is None or tensor.node is None or (seen.ran and not _ran(tensor, seen)):
            continue
        if spans := _spans(tensor, times):
            shape = seen.shape(tensor)
            records.append(
                {
                    "kind": tensor.kind,
                    "node": numbers[tensor.node],
                    "type": type_text(tensor.dtype, tensor.shape if shape is None else shape),
                    "bytes": None if shape is None else math.prod(shape) * dtypes.itemsize(tensor.dtype),
                    "slot": tensor.slot,
                    "spans": spans,
                }
            )
    return records


def _totals(tensors: Sequence[Record], calls: int) -> dict[str, list[int]] | None:
    """For each kind of tensor, the bytes that are alive at each call. None if some size is unknown."""
    growth: dict[str, list[int]] = defaultdict(lambda: [0] * (calls + 1))  # from each call to the next
    for tensor in tensors:
        if tensor["bytes"] is None:
            return None
        changes = growth[tensor["kind"]]
        for start, stop in tensor["spans"]:
            changes[start] += tensor["bytes"]
            changes[stop] -= tensor["bytes"]
    return {kind: list(itertools.accumulate(changes[:-1])) for kind, changes in growth.items()}


def _arena(segment: host.Segment, seen: Observation) -> Record:
    sizes = seen.sizes(segment)
    return {
        "formulas": list(map(str, segment.slots)),
        "slots": seen.numbers(segment.slots, segment),
        "bytes": sizes and sizes.arena,
        "sizes": [f"{var} = {sizes.symbols[var]}" for var in segment.symbols] if sizes else [],
    }


def _weights(exe: Executable, numbers: Mapping[Node, int]) -> list[Record]:
    """The constants as they are stored, which may be packed. The largest come first."""
    readers: dict[int, int] = {}
    for node, number in numbers.items():
        for place in node.step.buffers if node.step else ():
            if place.kind == "constant":
                readers.setdefault(place.index, number)
    records = [
        {"node": readers.get(index), "type": type_text(array.dtype, array.shape), "bytes": array.nbytes}
        for index, array in enumerate(exe.constants)
    ]
    return sorted(records, key=lambda record: record["bytes"], reverse=True)


def memory_record(exe: Executable, graph: Graph, seen: Observation, numbers: Mapping[Node, int]) -> Record:
    """All the tab's data. If the model ran, the calls that it did not reach are left out."""
    segments = {
        node: node.segment
        for node in graph.moments
        if node.segment is not None and (not seen.ran or seen.sizes(node.segment))
    }
    arenas = {segment: index for index, segment in enumerate(dict.fromkeys(segments.values()))}
    tensors = _tensors(graph, list(segments), seen, numbers)
    totals = _totals(tensors, len(segments))
    sums = [sum(column) for column in zip(*(totals or {}).values())]
    return {
        "calls": [{"node": numbers[node], "arena": arenas[segment]} for node, segment in segments.items()],
        "tensors": tensors,
        "totals": totals,
        "peak": {"call": sums.index(max(sums)), "bytes": max(sums)} if sums else None,
        "arenas": [_arena(segment, seen) for segment in arenas],
        "weights": _weights(exe, numbers),
    }
