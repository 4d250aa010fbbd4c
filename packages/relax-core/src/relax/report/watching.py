"""Compiling a model while keeping what a build throws away: each pass's change, and fusion's reasons."""

from __future__ import annotations

import time
from dataclasses import dataclass

from relax import driver, ir, transform
from relax.driver.records import TuningSource
from relax.driver.specializing import Specializations
from relax.lowering.fuse import MAX_DEPTH, Grouping, fuse_ops
from relax.op.core import CALL_TIR
from relax.runtime import Target
from relax.transform import PassContext, PassInfo, PassInstrument
from relax.transform.passes import ModulePass, is_sealed


@dataclass(frozen=True, eq=False)
class Operation:
    """A binding as fusion saw it."""

    name: str
    reason: str | None
    """Why its result is not fused into its users, if it is not."""
    inner_reasons: tuple[str, ...]
    """Why the results of its own earlier stages are stored."""


class Tag(str):
    """A source node's name that knows its binding. Passes hand origins on, so the tags reach the steps."""

    operation: Operation

    # One source node may become several bindings, whose tags must not be taken for duplicates.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)


def _tags(binding: ir.Binding, reason: str | None, inner: tuple[str, ...]) -> tuple[Tag, ...]:
    value, name = binding.value, ""
    if isinstance(value, ir.Call):
        name = str(value.args[0] if value.op is CALL_TIR else value.op).rpartition(".")[2]
    tags, operation = (
        tuple(map(Tag, binding.var.origin or [binding.var.name_hint])),
        Operation(name, reason, inner),
    )
    for tag in tags:
        tag.operation = operation
    return tags


def _tag_operators(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Put a `Tag` in the place of each origin, and change nothing else."""
    most = max(ctx.options_for("FuseOps").get("max_depth", MAX_DEPTH), 1)

    def prepare(func: ir.Function) -> ir.emitter.Visit:
        fusing = ctx.enables(fuse_ops.info) and not is_sealed(func)
        sequences = [seq for seq in ir.post_order(func) if isinstance(seq, ir.SeqExpr)] if fusing else []
        groupings = [Grouping(seq, dict(mod.functions), most) for seq in sequences]
        grouping_of = {var: grouping for grouping in groupings for var in grouping.values}

        def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
            var, grouping = binding.var, grouping_of.get(binding.var)
            if grouping is not None:
                emitter.origin = _tags(binding, grouping.roots.get(var), grouping.inner.get(var, ()))
            elif isinstance(binding, ir.VarBinding) and isinstance(binding.value, ir.Call):
                reason = "it was a function of its own before fusion" if fusing else "fusion is turned off"
                emitter.origin = _tags(binding, reason, ())
            else:
                return None
            return binding.value

        return visit

    return ir.rewrite_module(mod, prepare)


_TAGGING = ModulePass(_tag_operators, PassInfo("TagOperators", 0))


@dataclass(frozen=True)
class Stage:
    """The program after a pass."""

    name: str
    seconds: float
    script: str


class _History(PassInstrument):
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._running: list[tuple[ir.IRModule, float]] = []

    def run_before_pass(self, mod: ir.IRModule, info: PassInfo) -> None:
        if not self.stages:
            self.stages.append(Stage("Input", 0.0, mod.script()))
        self._running.append((mod, time.perf_counter()))

    def run_after_pass(self, mod: ir.IRModule, info: PassInfo) -> None:
        before, started = self._running.pop()
        seconds = time.perf_counter() - started
        if not self._running and info is not _TAGGING.info:  # a pass that another runs is part of that
            self.stages.append(
                Stage(info.name, seconds, self.stages[-1].script if mod is before else mod.script())
            )


def build_watched(
    mod: ir.IRModule, target: Target, specialize: Specializations, tuning: TuningSource | None
) -> tuple[driver.Model, list[Stage]]:
    """An ordinary build, but the steps' origins are tags, and the program's stages are returned too."""
    history, ctx, pipeline = _History(), PassContext.current(), transform.default_pipeline(target)
    if "FuseOps" in pipeline.plan(PassContext()).names:
        pipeline = pipeline.insert_before("FuseOps", _TAGGING)
    instruments = [*ctx.instruments, history]
    with PassContext(
        ctx.opt_level, ctx.required_pass, ctx.disabled_pass, instruments, ctx.config, debug=ctx.debug
    ):
        exe = driver.build(mod, target, pipeline=pipeline, specialize=specialize, tuning=tuning)
    return driver.Model(exe), history.stages
