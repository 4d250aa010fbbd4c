"""Which schedule a kernel gets."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from relax import sym, te, tir
from relax.errors import CompileError
from relax.lowering.nest import Attention, Contraction, Nest
from relax.te.evaluate import Array
from relax_target_llvm.emit.arithmetic import has_half_instructions
from relax_target_llvm.machine import Machine
from relax_target_llvm.schedule.attention import schedule_attention
from relax_target_llvm.schedule.contraction import DTYPES, schedule_contraction
from relax_target_llvm.schedule.integer import narrowest_integers, schedule_integer
from relax_target_llvm.schedule.knobs import Knobs
from relax_target_llvm.schedule.loops import schedule_loops
from relax_target_llvm.schedule.packing import is_constant, narrowest_type, weight_axes
from relax_target_llvm.schedule.plan import Plan, Prepared
from relax_target_llvm.schedule.quantized import blocks_of, schedule_quantized
from relax_target_llvm.schedule.rows import schedule_rows
from relax_target_llvm.schedule.window import schedule_window, window_of
from relax_target_llvm.schedule.winograd import output_tile, schedule_winograd


@dataclass(frozen=True, eq=False)
class Scheduled:
    kernel: tir.Kernel
    inputs: list[int | Prepared]


class Scheduler:
    """Schedules one kernel, for calls whose inputs at the positions `constant` are known."""

    def __init__(self, func: te.PrimFunc, constant: frozenset[int], machine: Machine, knobs: Knobs) -> None:
        self._new_plan = functools.partial(Plan, func, constant, machine, knobs)
        self._stage = stage = func.outputs[0]
        whole = stage.loops.outputs if isinstance(stage, te.Written) else (stage,)
        if set(te.stages(func.outputs)) - set(func.inputs) != set(whole):
            raise CompileError("the kernel has several stages; the pipeline needs SplitKernels")
        self._nest = (
            Nest.of(stage) if isinstance(stage, te.Computed) and not sym.same(stage.size, 0) else None
        )
        found = self._nest and Contraction.find(self._nest)
        self._contraction = found if found and found.node.dtype in DTYPES else None
        self._plan = self._new_plan()
        self._weights, self._winograd, self._blocks = None, None, None
        if self._contraction and is_constant(self._plan, self._contraction):
            self._weights = self._plan.known([self._contraction.b], weight_axes(self._contraction))
            self._winograd, self._blocks = (
                output_tile(self._plan, self._contraction),
                blocks_of(self._contraction),
            )
        self._versions: dict[str | None, Scheduled] = {}

    def for_call(self, constants: Mapping[int, Array]) -> Scheduled:
        """The version that suits these values of the constants."""
        stored = None
        if self._contraction and self._weights and not self._winograd and not self._blocks:
            (weights,) = self._weights(constants)
            if weights.dtype.kind == "i":
                stored = narrowest_integers(self._plan, self._contraction, weights)
            else:
                stored = narrowest_type(weights, has_half_instructions(self._plan.machine, "float16"))
        if stored not in self._versions:
            plan = self._new_plan()
            self._schedule(plan, stored)
            self._versions[stored] = Scheduled(*plan.finish())
        return self._versions[stored]

    def _schedule(self, plan: Plan, stored: str | None) -> None:
        if self._nest is None:
            if isinstance(self._stage, te.Written):
                schedule_loops(plan.builder, self._stage.loops)
        elif self._contraction and self._winograd:
            schedule_winograd(plan, self._contraction, self._winograd)
        elif self._contraction and self._blocks:
            schedule_quantized(plan, self._contraction, self._blocks)
        elif self._contraction and stored in ("int8", "int16"):
            schedule_integer(plan, self._contraction, stored)
        elif self._contraction:
            schedule_contraction(plan, self._contraction, stored)
        elif attention := Attention.find(self._nest):
            schedule_attention(plan, attention)
        else:
            nest = plan.with_constants_along_lanes(self._nest).flattened(plan.flat)
            if (window := window_of(nest)) is not None:
                schedule_window(plan, nest, window)
            else:
                schedule_rows(plan, nest)
