"""What `dataflow` finds in an executable: the boxes of the graph, and the tensors that pass between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from relax import host
from relax.lowering import Reason
from relax.sym import Dim


@dataclass(frozen=True)
class Edge:
    reason: Reason | None
    """Why its two kernels are not one. None if one end is no kernel, or if a saved file has lost it."""
    carried: bool
    """Whether the value comes from the previous turn of a loop."""


@dataclass(eq=False)
class Node:
    """An "input", "state" or "output", a "kernel" call, other work of the "host", or the head of a frame.

    A *frame* holds the nodes of a "loop", of one side of a branch ("if" or "else"), or of a "function".
    """

    kind: str
    name: str
    frame: Node | None
    """The head of the innermost frame around it."""
    origin: tuple[str, ...] = ()
    """The nodes of the source model that it stands for."""
    sources: dict[Node, Edge] = field(default_factory=dict)
    """The nodes whose results it reads."""
    step: host.Step | None = None
    segment: host.Segment | None = None
    block: host.Block = ()
    """What the frame runs. It is empty for a loop that is all one kernel."""

    @property
    def is_head(self) -> bool:
        return self.kind in ("loop", "if", "else", "function")

    def note(self, key: str, default: Any = None) -> Any:
        """What fusion recorded on this kernel call."""
        return self.step.notes.get(key, default) if self.step else default

    def innermost(self, kind: str) -> Node | None:
        """The head of the nearest frame of this kind around it."""
        frame = self.frame
        while frame is not None and frame.kind != kind:
            frame = frame.frame
        return frame


@dataclass(eq=False)
class Tensor:
    """A piece of memory: an "input", "state", "output", "intermediate" tensor or kernel's "workspace"."""

    kind: str
    shape: Sequence[Dim | None] | None
    dtype: str | None
    maker: host.Segment | host.Builtin | str
    """What decides its sizes. An input has its name here."""
    node: Node | None = None
    """What first gave it a value."""
    slot: int | None = None
    """Its slot in the arena of `maker`, unless it has memory of its own."""
    first: int | None = None
    last: int = 0
    """The times of the first write and of the last use. See `Graph.moments`."""
    gaps: list[range] = field(default_factory=list)
    """The times between those at which it is not alive, since they are on the other side of its branch."""


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    """In the order in which they run. A frame's nodes follow its head."""
    tensors: list[Tensor] = field(default_factory=list)
    moments: dict[Node, int] = field(default_factory=dict)
    """The time of each kernel call. In a loop it is that of a turn which has others before and after it."""
