"""Watching a compile, to keep what it throws away: the source's nodes, and each stage's time and program."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from relax import ir
from relax.frontend import SourceNode, recording_source_nodes
from relax.transform import PassContext, PassInfo, PassInstrument

IMPORT, BETWEEN, GENERATE = "Import", "Between passes", "Generate code"


@dataclass(frozen=True)
class Stage:
    """A part of the compile, and the program after it."""

    name: str
    seconds: float
    script: str
    origins: frozenset[str]
    """The source nodes that some binding of the program still stands for."""


def _origins(mod: ir.IRModule) -> frozenset[str]:
    graphs = (func for func in mod.functions.values() if isinstance(func, ir.Function))
    bindings = (binding for func in graphs for seq in ir.sequences(func.seq) for binding in seq.bindings)
    return frozenset(name for binding in bindings for name in binding.var.origin)


class History(PassInstrument):
    """Records the `stages` of a compile. Their times add up to its own, without that of the recording."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.source_nodes: list[SourceNode] = []
        self._running: list[ir.IRModule] = []
        """The input of each pass that has begun and not ended. One pass may run others."""
        self._between = 0.0
        """The seconds so far that were spent outside all passes."""
        self._since = time.perf_counter()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the one compile that happens in the block, which keeps the current `PassContext`."""
        ctx = PassContext.current()
        options = ctx.opt_level, ctx.required_pass, ctx.disabled_pass, [*ctx.instruments, self], ctx.config
        with PassContext(*options, debug=ctx.debug), recording_source_nodes() as self.source_nodes:
            self._lap()
            yield
            generating = self._lap()
        if self.stages:
            self._add(BETWEEN, self._between, None)
            self._add(GENERATE, generating, None)

    def _lap(self) -> float:
        """The seconds since the last call of this."""
        since, self._since = self._since, time.perf_counter()
        return self._since - since

    def _add(self, name: str, seconds: float, changed: ir.IRModule | None) -> None:
        if changed is None:
            self.stages.append(Stage(name, seconds, self.stages[-1].script, self.stages[-1].origins))
        else:
            self.stages.append(Stage(name, seconds, changed.script(), _origins(changed)))
        self._lap()  # the time of printing belongs to no stage

    def run_before_pass(self, mod: ir.IRModule, info: PassInfo) -> None:
        if not self.stages:
            self._add(IMPORT, self._lap(), mod)
        elif not self._running:
            self._between += self._lap()
        self._running.append(mod)

    def run_after_pass(self, mod: ir.IRModule, info: PassInfo) -> None:
        before = self._running.pop()
        if not self._running:  # a pass that another runs is part of that
            self._add(info.name, self._lap(), None if mod is before else mod)
