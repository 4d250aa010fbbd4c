"""All that the page shows, as plain data."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relax import driver, host
from relax.errors import RelaxError
from relax.lowering import Kind, Reason
from relax.profiling import KernelTotal, Limits, Profile
from relax.runtime import Executable, Target
from relax_explain import dataflow
from relax_explain.changes import changes
from relax_explain.fates import fates
from relax_explain.graph import Node
from relax_explain.history import History
from relax_explain.layout import lay_out
from relax_explain.memory import Record, memory_record, type_text
from relax_explain.observing import Observation
from relax_explain.roofline import LeastTime, least_times


def _description(exe: Executable, node: Node) -> Mapping[str, Any]:
    """What the target says about a kernel, such as its schedule. A target need not say anything."""
    described = exe.code.meta.get("kernels")
    entry = described[node.step.kernel] if node.step and isinstance(described, list) else {}
    return entry if isinstance(entry, dict) else {}


def _effort(node: Node) -> int:
    """Ranks the boxes that share a source node. A product outranks its padding, and a loop its copies."""
    return len(Kind) + 1 if node.is_head else Kind[node.note("kind", "view").upper()]


def _outputs(step: host.Step) -> Sequence[host.Place]:
    return step.buffers[step.inputs : step.inputs + step.outputs]


def _precision(step: host.Step) -> str:
    """The types that a kernel reads, and those that it writes if they are others."""
    read = ", ".join(sorted({place.dtype for place in step.buffers[: step.inputs]}))
    written = ", ".join(sorted({place.dtype for place in _outputs(step)}))
    return f"{read} → {written}" if read not in ("", written) else written


def _speed(total: KernelTotal | None, least_times: Sequence[LeastTime]) -> Record | None:
    """A time, and how it compares with the machine's limit for the calls in it."""
    if total is None:
        return None
    record = {key: value for key, value in total.to_json().items() if key not in ("name", "nodes")}
    if not least_times or not total.seconds:
        return record
    least = sum(map(max, least_times))
    bound = "memory" if sum(time.memory - time.arithmetic for time in least_times) > 0 else "arithmetic"
    return record | {"limit": least / total.seconds, "lost": max(total.seconds - least, 0), "bound": bound}


def _listing(forms: dict[str, Callable[[], str]]) -> dict[str, str]:
    """A kernel's code in each form that its target prints, such as loops and assembly."""
    texts = {}
    for form, text in forms.items():
        try:
            texts[form] = text()
        except RelaxError as error:  # a target may need a tool for one form, and that spoils no other
            texts[form] = f"Not available: {error}"
    return texts


class _Contents:
    """The records of the graph and of the kernels. They refer to a node by its position, its `number`."""

    def __init__(
        self, model: driver.Model, profile: Profile | None, seen: Observation, limits: Limits | None
    ) -> None:
        self.exe, self.profile, self.seen = model.exe, profile, seen
        self.graph = dataflow.trace(self.exe.routines, model.function)
        self.numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        node_of_step = {id(node.step): node for node in self.graph.nodes}
        by_position = profile.totals(lambda call: call.step) if profile else {}
        self.totals = {
            node_of_step[id(step)]: by_position[position]
            for position, step in enumerate(self.exe.steps())
            if position in by_position
        }
        """The measurements of each kernel call that ran."""
        peaks = {node: _description(self.exe, node).get("peak", 1) for node in self.totals}
        self.least_times = least_times(self.totals, peaks, limits, self.exe, seen) if limits else {}
        self.seconds_inside: dict[Node, float] = defaultdict(float)
        """The time of the kernels in each frame."""
        for node, total in self.totals.items():
            frame = node.frame
            while frame is not None:
                self.seconds_inside[frame] += total.seconds
                frame = frame.frame

    def _entries(self, head: Node) -> int:
        """How many turns a loop ran, or how often a side of a branch or a function did."""
        if head.kind != "loop" or head.block:
            return self.seen.entries(head.block)
        # The loop is all one kernel, so nobody saw its turns. Fusion has noted the formula for their number.
        entries = 0
        for node, total in self.totals.items():
            if node.frame is head and (turns := self.seen.numbers([node.note("turns")], node.segment)):
                entries += total.calls * turns[0]
        return entries

    def _least_times(self, *nodes: Node) -> list[LeastTime]:
        return [self.least_times[node] for node in nodes if node in self.least_times]

    def node(self, node: Node) -> Record:
        frame = node.frame and self.numbers[node.frame]
        record: Record = {"kind": node.kind, "name": node.name, "frame": frame, "effort": _effort(node)}
        record["nodes"] = list(dict.fromkeys(node.origin))
        if node.is_head and self.seen.ran:
            return record | {"entries": self._entries(node), "seconds": self.seconds_inside[node]}
        if (step := node.step) is None:
            return record
        outputs, description = _outputs(step), _description(self.exe, node)
        shapes = [self.seen.numbers(place.shape, node.segment) or place.shape for place in outputs]
        return record | {
            "operators": list(node.note("operators", ())),
            "stored": node.note("stored") and Reason.of(node.note("stored")).value,
            "declared": [type_text(place.dtype, place.shape) for place in outputs],
            "types": [type_text(place.dtype, shape) for place, shape in zip(outputs, shapes)],
            "precision": _precision(step),
            "schedule": description.get("schedule"),
            "instruction": description.get("instruction"),
            "listing": step.kernel,
            "speed": _speed(self.totals.get(node), self._least_times(node)),
        }

    def kernels(self) -> list[Record]:
        """The rows of the profile's table, the slowest first, and then the kernels that did not run."""
        totals = {total.name: total for total in self.profile.kernels} if self.profile else {}
        callers: dict[str, list[Node]] = {name: [] for name in totals}
        for node in self.graph.nodes:
            if node.step is not None:
                callers.setdefault(node.name, []).append(node)
        records = []
        for name, nodes in callers.items():
            nodes.sort(key=lambda node: node not in self.totals)  # the page shows the code of the first
            speed = _speed(totals.get(name), self._least_times(*nodes))
            records.append({"name": name, "callers": [self.numbers[node] for node in nodes], "speed": speed})
        return records

    def drawing(self, has_reasons: bool) -> Record:
        """The nodes and the edges, with their places."""
        nodes, numbers = self.graph.nodes, self.numbers
        edges = [(source, user, edge) for user in nodes for source, edge in user.sources.items()]
        forward = [(numbers[source], numbers[user]) for source, user, edge in edges if not edge.carried]
        # A frame's head has a row to itself, and no row has nodes of two frames.
        bands = itertools.groupby(nodes, lambda node: (node.frame, node if node.is_head else None))
        layout = lay_out([len(list(band)) for _, band in bands], forward)
        bends = dict(zip(forward, layout.bends))
        return {
            "nodes": [self.node(node) | {"at": point} for node, point in zip(nodes, layout.nodes)],
            "edges": [
                {
                    "from": numbers[source],
                    "to": numbers[user],
                    "bends": bends.get((numbers[source], numbers[user])),
                    "carried": edge.carried,
                    "reason": edge.reason.value if edge.reason and has_reasons else None,
                }
                for source, user, edge in edges
            ],
        }

    def main_boxes(self) -> dict[str, int]:
        """For each source node, the box that does most of its work."""
        # A later entry replaces an earlier one, so the best box is sorted last.
        ranked = sorted(self.graph.nodes, key=lambda node: (_effort(node), -self.numbers[node]))
        return {name: self.numbers[node] for node in ranked for name in node.origin}


def contents(
    title: str,
    model: driver.Model,
    history: History,
    inputs: Mapping[str, Any] | None,
    *,
    runs: int = 10,
    warmup: int = 3,
) -> Record:
    """Profile `model` on `inputs`, unless they are None, and gather the page's data."""
    exe, seen, profile, limits = model.exe, Observation(inputs), None, None
    if inputs is not None:
        profile = model.profile(inputs, runs=runs, warmup=warmup)
        model.watch(inputs, seen)
        target = Target(exe.target)
        limits = target.backend.measure_limits(target, profile.threads)
    parts = _Contents(model, profile, seen, limits)
    rates = limits and {"flops": limits.flops_per_second, "bandwidths": sorted(limits.bandwidths.items())}
    return parts.drawing(has_reasons=bool(history.stages)) | {
        "title": title,
        "target": exe.target,
        "profile": profile and {"threads": profile.threads, "seconds": profile.kernel_seconds},
        "limits": rates,
        "kernels": parts.kernels(),
        "gone": fates(history, parts.main_boxes()),
        "passes": changes(history.stages),
        "memory": memory_record(exe, parts.graph, seen, parts.numbers),
        "listings": list(map(_listing, exe.code.listings)),
    }
