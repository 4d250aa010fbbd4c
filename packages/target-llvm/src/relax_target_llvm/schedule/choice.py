"""Which schedule a kernel gets. That depends on the structure of its formula, never on an operator's name.

The first line that fits is taken:

    loops with a user's annotations             loops
    a product and its padding                   padded, around the product's own schedule
    several stages                              chain, or narrowing
    a loop around products                      recurrence
    other loops                                 loops, after vectorizing
    a convolution with few filters              planar
    a sum of products                           window for narrow groups; integer, quantized, winograd, floats
    a sum over a constant sparse matrix         sparse
    a softmax-weighted sum                      attention
    a few taps for each channel                 window
    anything else                               rows
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from relax import sym, te, tir
from relax.errors import CompileError
from relax.lowering import Attention, Contraction, Nest, reductions, size_of
from relax.schedule import lowered
from relax.te import Array
from relax.tir.loops import without_races
from relax_target_llvm.instructions import MULTIPLY_ADD, Instruction
from relax_target_llvm.machine import Machine
from relax_target_llvm.schedule.accumulators import with_accumulators
from relax_target_llvm.schedule.attention.decoding import has_few_rows, schedule_decoding
from relax_target_llvm.schedule.attention.formula import Formula
from relax_target_llvm.schedule.attention.strips import schedule_strips
from relax_target_llvm.schedule.block_choice import Blocks
from relax_target_llvm.schedule.chain import Chain, schedule_chain
from relax_target_llvm.schedule.floats import (
    half_instruction,
    narrowest_weight_type,
    schedule_floats,
    schedule_halves,
)
from relax_target_llvm.schedule.integer import Integers, schedule_integer
from relax_target_llvm.schedule.knobs import Knobs
from relax_target_llvm.schedule.loops import schedule_loops
from relax_target_llvm.schedule.narrowing import (
    Narrowing,
    has_narrow_copy,
    schedule_narrowing,
    write_narrow_copy,
)
from relax_target_llvm.schedule.packing import has_constant_weights, is_decoded_float, weight_axes
from relax_target_llvm.schedule.padded import Padded
from relax_target_llvm.schedule.plan import Plan, computed_stages
from relax_target_llvm.schedule.planar import planar_window, schedule_planar
from relax_target_llvm.schedule.prepared import Prepared
from relax_target_llvm.schedule.quantized import schedule_quantized
from relax_target_llvm.schedule.recurrence.kernel import schedule_recurrence
from relax_target_llvm.schedule.recurrence.products import recurrence_of, weight_types
from relax_target_llvm.schedule.rows import schedule_rows
from relax_target_llvm.schedule.sparse.kernel import schedule_sparse
from relax_target_llvm.schedule.sparse.matrix import Sparse
from relax_target_llvm.schedule.transposes import interleaves
from relax_target_llvm.schedule.vectorizing import with_vector_loops
from relax_target_llvm.schedule.window import across_groups, schedule_window, window_of
from relax_target_llvm.schedule.winograd.choice import patch_side, suits_weights
from relax_target_llvm.schedule.winograd.kernel import schedule_winograd

_MAX_ROWS_WITHOUT_PACKING = 3
"""So few rows do not repay packing weights at run time, which reads and writes them all. An estimate."""
_MAX_WEIGHTS_ALWAYS_PACKED = 1 << 14
"""So few weights are packed even then, since the copy stays in the cache. An estimate."""


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A kernel as loops."""

    kernel: tir.Kernel
    inputs: list[int | Prepared]
    """What to pass for each of its inputs: one of the formula's by its position, or a prepared array."""
    description: dict[str, object]
    """The name of the schedule, and the name and the peak rate of its instruction if it has one."""


@dataclass(frozen=True)
class _Choice:
    """A schedule for a formula, chosen before the values of its constants are known."""

    name: str
    write: Callable[[Plan, Any], None]
    """Writes the loops, given the variant."""
    variant: Callable[[Mapping[int, Array]], Hashable] = lambda constants: None
    """All that the loops depend on among the constants' values. Equal variants share their code."""
    instead: Callable[[Mapping[int, Array]], _Choice | None] = lambda constants: None
    """Gives another schedule for constants that do not suit this one."""


def _for_contraction(plan: Plan, contraction: Contraction) -> _Choice:
    if interleaves(contraction.nest):  # a product with a 3x3 matrix would leave most of the tile idle
        return _Choice("rows", lambda plan, _: schedule_rows(plan, contraction.nest.flattened(plan.flat)))
    halves = half_instruction(plan.machine, contraction.a, contraction.b)
    if not has_constant_weights(plan, contraction):
        return _Choice("contraction", lambda plan, _: _with_run_time_weights(plan, contraction, halves))
    nest = across_groups(plan, contraction)
    if nest and _is_window(plan, nest):
        return _for_any_formula(plan, nest)
    if integers := Integers.find(contraction):
        return _for_integers(plan, contraction, integers)
    if halves:
        direct = _Choice("contraction", lambda plan, _: schedule_halves(plan, contraction, halves))
    else:
        direct = _for_blocks_or_floats(plan, contraction)
    if (side := patch_side(plan, contraction, halves.peak if halves else 1)) is None:
        return direct
    known = plan.known([contraction.b], weight_axes(contraction))
    return _Choice(
        "winograd",
        lambda plan, _: schedule_winograd(plan, contraction, side),
        instead=lambda constants: None if suits_weights(*known(constants)) else direct,
    )


def _with_run_time_weights(plan: Plan, contraction: Contraction, halves: Instruction | None) -> None:
    rows, weights = size_of(contraction.rows), size_of((*contraction.columns, *contraction.node.axes))

    def in_place() -> None:
        if is_decoded_float(contraction.b):  # `_general` would keep a transposed copy of them
            schedule_rows(plan, contraction.nest.flattened(plan.flat))
        else:
            _general(plan, contraction.nest)

    def packed() -> None:
        if halves:
            schedule_halves(plan, contraction, halves)
        else:
            schedule_floats(plan, contraction)

    plan.either(
        sym.all_of([rows <= _MAX_ROWS_WITHOUT_PACKING, weights > _MAX_WEIGHTS_ALWAYS_PACKED]),
        in_place,
        packed,
    )


def _for_integers(plan: Plan, contraction: Contraction, integers: Integers) -> _Choice:
    """The instruction depends on the range of the weights, and there may be none for it."""
    known = plan.known([integers.weights], weight_axes(contraction))
    otherwise = _for_blocks_or_floats(plan, contraction)

    def variant(constants: Mapping[int, Array]) -> Hashable:
        return integers.instruction(plan, *known(constants)) or otherwise.variant(constants)

    def write(plan: Plan, chosen: Hashable) -> None:
        if isinstance(chosen, Instruction):
            schedule_integer(plan, contraction, integers, chosen)
        else:
            otherwise.write(plan, chosen)

    return _Choice("integer", write, variant)


def _for_blocks_or_floats(plan: Plan, contraction: Contraction) -> _Choice:
    if blocks := Blocks.find(plan.machine, contraction):
        return _Choice("quantized", lambda plan, _: schedule_quantized(plan, contraction, blocks))
    if is_decoded_float(contraction.b):
        # No tile suits this format, so its formula runs in every call.
        return _Choice("contraction", lambda plan, _: _with_run_time_weights(plan, contraction, None))
    return _Choice(
        "contraction",
        lambda plan, stored: schedule_floats(plan, contraction, stored),
        narrowest_weight_type(plan, contraction),
    )


def _for_any_formula(plan: Plan, nest: Nest) -> _Choice:
    return _Choice("window" if _is_window(plan, nest) else "rows", lambda plan, _: _general(plan, nest))


def _is_window(plan: Plan, nest: Nest) -> bool:
    # On a blank plan, so that asking leaves no copy of a constant behind.
    return bool(reductions(nest.value)) and window_of(_along_lanes(plan.blank(), nest)) is not None


def _attention(plan: Plan, formula: Formula) -> None:
    plan.either(
        has_few_rows(formula),
        lambda: schedule_decoding(plan, formula),
        lambda: schedule_strips(plan, formula),
    )


def _along_lanes(plan: Plan, nest: Nest) -> Nest:
    return plan.with_constants_along_lanes(nest).flattened(plan.flat)


def _general(plan: Plan, nest: Nest) -> None:
    nest = _along_lanes(plan, nest)
    if (window := window_of(nest)) is not None:
        schedule_window(plan, nest, window)
    else:
        schedule_rows(plan, nest)


def _choose(plan: Plan, is_scheduled: bool) -> _Choice:
    stage = plan.func.outputs[0]
    if isinstance(stage, te.Written) and (is_scheduled or tir.has_marks(stage.loops.body)):
        body = stage.loops.body if is_scheduled else without_races(stage.loops.body)
        return _Choice("user", lambda plan, _: schedule_loops(plan, with_accumulators(body, plan.machine)))
    if padded := Padded.find(plan.func):
        return _for_nest(plan, padded.nest())
    of_one_stage = stage.loops.outputs if isinstance(stage, te.Written) else (stage,)
    if set(computed_stages(plan.func)) != set(of_one_stage) and not has_narrow_copy(plan.func):
        if chain := Chain.find(plan):
            return _Choice("chain", lambda plan, _: schedule_chain(plan, chain))
        if narrowing := Narrowing.find(plan.func):
            return _Choice("narrowing", lambda plan, _: schedule_narrowing(plan, narrowing))
        raise CompileError("the kernel has several stages; the pipeline needs SplitKernels")
    if recurrence := recurrence_of(plan.func):
        return _Choice(
            "recurrence",
            lambda plan, stored: schedule_recurrence(plan, recurrence, stored),
            lambda constants: weight_types(plan, recurrence, constants),
        )
    if isinstance(stage, te.Written):
        loops = with_vector_loops(without_races(stage.loops.body))
        return _Choice("loops", lambda plan, _: schedule_loops(plan, loops))
    if not isinstance(stage, te.Computed) or sym.same(stage.size, 0):
        return _Choice("empty", lambda plan, _: None)
    return _for_nest(plan, Nest.of(stage))


def _for_nest(plan: Plan, nest: Nest) -> _Choice:
    if planar := planar_window(plan, nest):
        return _Choice("planar", lambda plan, _: schedule_planar(plan, planar.flattened(plan.flat)))
    if (contraction := Contraction.find(nest)) and contraction.node.dtype in MULTIPLY_ADD:
        return _for_contraction(plan, contraction)
    if sparse := Sparse.find(plan, nest):
        return _Choice(
            "sparse",
            lambda plan, extents: schedule_sparse(plan, sparse, *extents),
            lambda constants: sparse.extents(plan, constants),
        )
    if attention := Attention.find(nest):
        return _Choice("attention", lambda plan, _: _attention(plan, Formula.of(plan, attention)))
    return _for_any_formula(plan, nest)


class Scheduler:
    """Schedules one kernel, for calls whose inputs at the positions `constant` are known."""

    def __init__(self, func: te.PrimFunc, constant: frozenset[int], machine: Machine, knobs: Knobs) -> None:
        self._plan = Plan(lowered(func) if func.schedule else func, constant, machine, knobs)
        self._choice = _choose(self._plan, bool(func.schedule))
        self._versions: dict[Hashable, Scheduled] = {}

    def for_call(self, constants: Mapping[int, Array]) -> Scheduled:
        """The version that suits these values of the constants."""
        choice = self._choice.instead(constants) or self._choice
        variant = choice.variant(constants)
        if (key := (choice.name, variant)) not in self._versions:
            plan = self._plan.blank()
            if has_narrow_copy(plan.func):
                write_narrow_copy(plan)
            if padded := Padded.find(plan.func):
                padded.write_border(plan)
            choice.write(plan, variant)
            description: dict[str, object] = {"schedule": choice.name}
            if plan.instruction:
                description |= {"instruction": plan.instruction.name, "peak": plan.instruction.peak}
            self._versions[key] = Scheduled(*plan.finish(), description)
        return self._versions[key]
