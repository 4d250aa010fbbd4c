"""Which schedule a kernel gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from relax import te, tir
from relax.errors import CompileError
from relax.lowering.nest import Attention, Contraction, Nest
from relax.te.evaluate import Array
from relax_target_llvm.emit.arithmetic import has_half_instructions
from relax_target_llvm.machine import Machine
from relax_target_llvm.schedule.attention import schedule_attention
from relax_target_llvm.schedule.contraction import DTYPES, schedule_contraction
from relax_target_llvm.schedule.loops import schedule_loops
from relax_target_llvm.schedule.packing import is_constant, narrowest_type
from relax_target_llvm.schedule.plan import Plan, Prepared
from relax_target_llvm.schedule.rows import schedule_rows


@dataclass(frozen=True, eq=False)
class Scheduled:
    kernel: tir.Kernel
    inputs: list[int | Prepared]


class Scheduler:
    """Schedules one kernel, for calls whose inputs at the positions `constant` are known."""

    def __init__(self, func: te.PrimFunc, constant: frozenset[int], machine: Machine) -> None:
        self.func, self.constant, self.machine = func, constant, machine
        stages = [stage for stage in te.stages(func.outputs) if stage not in func.inputs]
        stage = func.outputs[0]
        whole = stage.loops.outputs if isinstance(stage, te.Written) else (stage,)
        if set(stages) != set(whole):
            raise CompileError("the kernel has several stages; the pipeline needs SplitKernels")
        self.nest = Nest.of(stage) if isinstance(stage, te.Computed) else None
        found = self.nest and Contraction.find(self.nest)
        self.contraction = found if found and found.node.dtype in DTYPES else None
        self._weights = None
        plan = Plan(func, constant, machine)
        if self.contraction and is_constant(plan, self.contraction):
            c = self.contraction
            self._weights = plan.known(c.b, (*c.batch, *c.columns, *c.node.axes))[2]
        self._versions: dict[str | None, Scheduled] = {}

    def for_call(self, constants: Mapping[int, Array]) -> Scheduled:
        """The version that suits these values of the constants."""
        stored = self._weights and narrowest_type(
            self._weights(constants), has_half_instructions(self.machine, "float16")
        )
        if stored not in self._versions:
            self._versions[stored] = self._schedule(stored)
        return self._versions[stored]

    def _schedule(self, stored: str | None) -> Scheduled:
        plan, stage = Plan(self.func, self.constant, self.machine), self.func.outputs[0]
        if self.nest is None:
            assert isinstance(stage, te.Written)
            schedule_loops(plan.builder, stage.loops)
        elif self.contraction:
            schedule_contraction(plan, self.contraction, stored)
        elif attention := Attention.find(self.nest):
            schedule_attention(plan, attention)
        else:
            schedule_rows(plan.builder, self.nest.flattened(plan.flat), self.machine)
        return Scheduled(*plan.finish())
