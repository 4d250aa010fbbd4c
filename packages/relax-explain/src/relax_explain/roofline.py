"""The least time that this machine could take for each kernel call: for its arithmetic, or for its bytes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from relax import dtypes
from relax.profiling import KernelTotal, Limits
from relax.runtime import Executable
from relax_explain.graph import Node
from relax_explain.observing import Observation


class LeastTime(NamedTuple):
    """The seconds of all turns of a call. At best the two overlap wholly, so the larger is the limit."""

    arithmetic: float
    memory: float


def _traffic(node: Node, total: KernelTotal, exe: Executable, seen: Observation) -> tuple[float, float]:
    """The bytes that one turn moves: of weights as they are stored, and of all else."""
    assert node.step is not None
    places = node.step.buffers[: node.step.inputs + node.step.outputs]
    stored = sum(exe.constants[place.index].nbytes for place in places if place.kind == "constant")
    tensors = sum(
        math.prod(seen.numbers(place.shape, node.segment) or ()) * dtypes.itemsize(place.dtype)
        for place in places
        if place.kind != "constant"
    )
    # A look-up reads only a few rows of its table, and a slice a part of its tensor. The profile's count of
    # bytes knows that, so it caps both.
    counted = (total.bytes or 0) / max(total.calls, 1)
    return min(stored, max(counted - tensors, 0)), min(tensors, counted)


def least_times(
    totals: Mapping[Node, KernelTotal],
    peaks: Mapping[Node, float],
    limits: Limits,
    exe: Executable,
    seen: Observation,
) -> dict[Node, LeastTime]:
    """`peaks` are the rates of the calls' instructions, as multiples of that of float32 FMAs."""
    traffic = {node: _traffic(node, total, exe, seen) for node, total in totals.items()}
    # Before a weight is read again, all others of its loop or its model have passed through the caches. So
    # the size of them all says which cache it comes from. The key None stands for the whole model.
    working_set: Counter[Node | None] = Counter()
    for node, (weights, _) in traffic.items():
        for loop in {node.innermost("loop"), None}:
            working_set[loop] += round(weights)

    def least_time(node: Node, total: KernelTotal) -> LeastTime:
        weights, others = traffic[node]
        turn = weights / limits.bytes_per_second(working_set[node.innermost("loop")])
        turn += others / limits.bytes_per_second(others)
        return LeastTime((total.flops or 0) / (peaks[node] * limits.flops_per_second), turn * total.calls)

    # The operations of a sort or a scatter are not counted, so there is no telling what limits it.
    return {node: least_time(node, total) for node, total in totals.items() if total.flops is not None}
