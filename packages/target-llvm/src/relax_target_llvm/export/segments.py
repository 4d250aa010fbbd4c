"""A run of kernels as native code: its guards, its memory, and the call of `relax_run` on its table."""

from __future__ import annotations

from collections.abc import Sequence

from relax import dtypes, ir
from relax.runtime import Executable
from relax.runtime.archive import weight_offsets
from relax.runtime.memory import ALIGNMENT
from relax.runtime.program import Segment
from relax.runtime.sizes import scalar_dims
from relax.te.evaluate import bounds_message
from relax_target_llvm.export import state
from relax_target_llvm.export.sizes import Sizes
from relax_target_llvm.export.values import DATA, ENTRIES, KIND, MODEL, Context, Kind, Status, literal
from relax_target_llvm.export.words import Word, address
from relax_target_llvm.runner import REPORT, step_table


class Segments:
    def __init__(self, exe: Executable) -> None:
        self._kernels = exe.code.meta["kernels"]
        self.offsets = weight_offsets(exe.constants)

    def run(self, context: Context, sizes: Sizes, segment: Segment, inputs: Sequence[Word]) -> list[Word]:
        """Run `segment`, and give its outputs."""
        f, call = context.f, context.call
        _check_guards(context, sizes, segment)
        outputs = [context.tensor(ty.dtype or "", sizes(ty.known or ())) for ty in segment.outputs]
        if not segment.steps:
            return outputs
        offsets = [f.word(0)]
        for size in sizes(segment.slots):
            context.fail_if(size < 0, Status.BAD_INPUT, "an intermediate tensor has a negative size")
            padded = context.checked("add", size, ALIGNMENT - 1) & -ALIGNMENT
            offsets.append(context.checked("add", offsets[-1], padded))
        total = context.checked("add", offsets.pop(), REPORT)
        context.check_overflow()
        numbers = [f.word(0), *offsets, *sizes(scalar_dims(segment))]
        arena = f.call("arena", call, total)
        bases = [f.word(0), arena, *map(lambda *pair: _memory(context, *pair), inputs, segment.inputs)]
        bases += [*(output[DATA] for output in outputs), call[MODEL][state.WEIGHTS]]

        words, starts = step_table(segment, range(len(self._kernels)), self.offsets, len(bases) - 1)
        entries: list[int | str] = list(words)
        for step, start in zip(segment.steps, starts):
            symbol = self._kernels[step.kernel]["symbol"]
            f.module.declarations[f"declare void @{symbol}(ptr, ptr)"] = None
            entries[start] = address(symbol)
        table = f.table(entries)
        arrays = f.stack(len(numbers), *numbers), f.stack(len(bases), *bases)
        pool = state.pool(call[MODEL])
        with f.when(f.c("relax_run", table, table.at(len(entries)), arrays[0], pool, arrays[1])):
            self._report(context, segment, [table.at(start) for start in starts], arena)
        return outputs

    def _report(self, context: Context, segment: Segment, starts: Sequence[Word], arena: Word) -> None:
        where, check, index, extent = (arena[position] for position in range(4))
        for step, start in zip(segment.steps, starts):
            for number, (is_index, message) in enumerate(self._kernels[step.kernel]["checks"], 1):
                text = literal(f"{step.label}: {message}")
                text = bounds_message(text, "%lld", "%lld") if is_index else text
                context.fail_if(
                    where.equals(start) & check.equals(number), Status.FAILED, text, extent, index
                )


def _check_guards(context: Context, sizes: Sizes, segment: Segment) -> None:
    for guard, holds in zip(segment.guards, sizes([guard.cond for guard in segment.guards])):
        involved = sorted(guard.cond.vars, key=lambda var: var.key)
        where = ", ".join(f"{literal(var)} = %lld" for var in involved)
        message = literal(guard.message) + (f", where {where}" if where else "")
        context.fail_if(holds.equals(0), Status.BAD_INPUT, message, *sizes(involved))


def _memory(context: Context, value: Word, ty: ir.TensorType) -> Word:
    """Where a kernel finds `value`. The first bytes of an integer are that integer in any narrower type."""
    f = context.f
    if ty.ndim or not dtypes.is_float(ty.dtype or ""):
        return value[DATA]
    is_number, converted = value[KIND].differs(Kind.TENSOR), f.stack(1)
    if ty.dtype not in ("float32", "float64"):
        context.fail_if(is_number, Status.FAILED, f"a bare {ty.dtype} number needs Python; use a tensor")
    with f.when(is_number):
        whole = f.emit(f"bitcast double {f.emit(f'sitofp i64 {value[ENTRIES]} to double')} to i64")
        converted[0] = value[KIND].equals(Kind.REAL).choose(value[ENTRIES], whole)
        if ty.dtype == "float32":
            narrow(converted)
    return is_number.choose(converted, value[DATA])


def narrow(place: Word) -> None:
    """Replace the double at `place` by the nearest float."""
    f = place.f
    value = f.emit(f"fptrunc double {f.emit(f'load double, {place.pointer()}')} to float")
    f.lines.append(f"store float {value}, {place.pointer()}")
