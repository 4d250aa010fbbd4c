"""StaticPlanBlockMemory: let tensors that are never alive together share a slot of the arena.

A slot's size is the symbolic maximum of its tenants, so no upper bounds are needed.
"""

from __future__ import annotations

from typing import Any

from relax import dtypes, ir, sym
from relax.lowering.stage_kinds import is_reshape
from relax.lowering.tracing import kernel_of, shape_of_type
from relax.op.core import CALL_TIR, fields_of
from relax.op.inplace import CALL_TIR_INPLACE
from relax.sym import Dim
from relax.transform import PassContext, module_pass

_Tensor = tuple[ir.Var, int]
"""An output of a kernel call."""
_CANDIDATES = 16
"""Only the slots freed last are considered: they are still in the cache, and planning stays linear."""


def byte_size(ty: ir.Type) -> Dim:
    return sym.product(shape_of_type(ty)) * dtypes.itemsize(getattr(ty, "dtype", None) or "int64")


def _pick(free: list[int], sizes: list[Dim], size: Dim) -> int:
    recent = free[: -_CANDIDATES - 1 : -1]
    for fits in (sym.same, lambda have, need: sym.nonnegative(have - need), lambda have, need: True):
        for slot in recent:
            if fits(sizes[slot], size):
                free.remove(slot)
                sizes[slot] = sym.maximum(sizes[slot], size)
                return slot
    sizes.append(size)
    return len(sizes) - 1


def _plan(seq: ir.SeqExpr, functions: Any, slots: dict[_Tensor, int]) -> None:
    holds: dict[ir.Var, list[_Tensor]] = {}
    last_use: dict[_Tensor, int] = {}
    made: dict[int, list[tuple[_Tensor, Dim]]] = {}
    bindings = seq.bindings
    for step, binding in enumerate(bindings):
        var, value = binding.var, binding.value
        used = [tensor for source in ir.used_vars(value) for tensor in holds.get(source, ())]
        kernel = kernel_of(value, functions) if isinstance(value, ir.Call) and value.op is CALL_TIR else None
        if kernel is not None and not is_reshape(kernel):
            made[step] = [
                ((var, index), byte_size(ty)) for index, ty in enumerate(fields_of(var.ty or ir.ObjectType()))
            ]
            holds[var] = [tensor for tensor, _ in made[step]]
            last_use |= {tensor: max(step, last_use.get(tensor, 0)) for tensor in used + holds[var]}
        elif isinstance(value, ir.Call) and value.op is CALL_TIR_INPLACE:
            holds[var] = used
            last_use |= {tensor: max(step, last_use[tensor]) for tensor in used}
        elif kernel is not None or isinstance(value, ir.Var | ir.Tuple | ir.TupleGetItem):
            picked = isinstance(value, ir.TupleGetItem) and {source for source, _ in used} == {
                value.tuple_value
            }
            holds[var] = [used[value.index]] if picked and isinstance(value, ir.TupleGetItem) else used
        else:
            last_use |= dict.fromkeys(used, len(bindings))  # whatever the VM sees, it may keep
    last_use |= {
        tensor: len(bindings) for source in ir.used_vars(seq.body) for tensor in holds.get(source, ())
    }
    sizes: list[Dim] = []
    free: list[int] = []
    dying: dict[int, list[int]] = {}
    for step, tensors in made.items():
        for tensor, size in tensors:
            if last_use[tensor] < len(bindings):
                slots[tensor] = _pick(free, sizes, size)
                dying.setdefault(last_use[tensor], []).append(slots[tensor])
        free += dying.pop(step, [])


@module_pass(name="StaticPlanBlockMemory", required=["FuseTIR", "LegalizeOps"])
def static_plan_block_memory(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Give each `call_tir` the attribute `slots`: for each output its place in the arena, or -1."""
    slots: dict[_Tensor, int] = {}

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call = binding.value
        if not isinstance(call, ir.Call) or call.op is not CALL_TIR:
            return None
        count = len(fields_of(call.ty_args[0]))
        return call.replace(slots=[slots.get((binding.var, index), -1) for index in range(count)])

    def prepare(func: ir.Function) -> ir.emitter.Visit:
        for seq in ir.post_order(func):
            if isinstance(seq, ir.SeqExpr):
                _plan(seq, mod.functions, slots)
        return visit

    return ir.rewrite_module(mod, prepare)
