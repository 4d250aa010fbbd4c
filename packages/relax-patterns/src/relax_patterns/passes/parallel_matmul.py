"""`CombineParallelMatmul`: the products of one input with several weights, as one product."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from relax import dtypes, ir, op
from relax.transform import PassContext, function_pass
from relax_patterns.dpl.rules import scopes
from relax_patterns.passes.common_subexpr import array_key
from relax_patterns.passes.constants import Array, array_of
from relax_patterns.passes.operators import Lookup, is_concrete, is_elementwise

_LONGEST_EPILOGUE = 12


@dataclass(eq=False)
class _Branch:
    product: ir.Var
    weight: Array
    result: ir.Var
    """The product, or its sum with `bias`."""
    bias: Array | None = None


_Users = dict[ir.Var, list[ir.Binding | None]]
"""The bindings that use each variable, with None for the result of a function or a branch."""


def _with_bias(branch: _Branch, users: _Users, look: Lookup) -> _Branch:
    [user, *others] = users.get(branch.product) or [None]
    if user is None or others or not isinstance(user.value, ir.Call) or user.value.op_name != "add":
        return branch
    [other] = [arg for arg in user.value.args if arg is not branch.product]
    bias, width = array_of(look, other), branch.weight.shape[1]
    if bias is None or user.var.ty != branch.product.ty or bias.shape[-1:] != (width,) or bias.size != width:
        return branch
    return _Branch(branch.product, branch.weight, user.var, bias.reshape(width))


def _independent(branches: list[_Branch], users: _Users) -> list[_Branch]:
    """The branches that meet no other in an elementwise expression, as the two of a gated unit do.

    Apart, the epilogue of the later product does that arithmetic; combined, it would take another kernel.
    """
    reached: dict[ir.Var, set[_Branch]] = defaultdict(set)
    for branch in branches:
        pending = [branch.result]
        for var in pending:
            for user in users.get(var, ()):
                value = user and user.value
                if user is None or not isinstance(value, ir.Call) or len(pending) > _LONGEST_EPILOGUE:
                    continue
                if branch not in reached[user.var] and (value.op_name == "reshape" or is_elementwise(value)):
                    reached[user.var].add(branch)
                    pending.append(user.var)
    meeting = {branch for found in reached.values() if len(found) > 1 for branch in found}
    return [branch for branch in branches if branch not in meeting]


def _groups(func: ir.Function) -> list[list[_Branch]]:
    """The matmuls of each block that have the same input and attributes, and a constant matrix."""
    values: dict[ir.Expr, ir.Expr] = {}
    found: dict[Hashable, list[_Branch]] = defaultdict(list)

    def look(expr: ir.Expr) -> ir.Expr:
        return values.get(expr, expr)

    for block in (block for seq in scopes(func) for block in seq.blocks):
        for binding in block.bindings:
            call = binding.value
            if isinstance(binding, ir.MatchCast):
                continue
            values[binding.var] = look(call)
            if isinstance(call, ir.Call) and call.op_name == "matmul" and is_concrete(call):
                weight = array_of(look, call.args[1])
                if weight is not None and weight.ndim == 2:
                    key = block, call.args[0], call.attrs, weight.dtype, weight.shape[0]
                    found[key].append(_Branch(binding.var, weight, binding.var))
    groups = [group for group in found.values() if len(group) > 1]
    users: _Users = defaultdict(list)
    for seq in scopes(func) if groups else ():
        for user, value in (*((binding, binding.value) for binding in seq.bindings), (None, seq.body)):
            for var in ir.used_vars(value):
                users[var].append(user)
    groups = [_independent([_with_bias(branch, users, look) for branch in group], users) for group in groups]
    return [group for group in groups if len(group) > 1]


def _joined_bias(group: Sequence[_Branch], dtype: str) -> ir.Constant:
    # Adding -0.0 changes nothing, not even the sign of a zero.
    parts = [
        np.full(b.weight.shape[1], -0.0, dtypes.to_numpy(dtype)) if b.bias is None else b.bias for b in group
    ]
    return ir.Constant(np.concatenate(parts))


@function_pass(opt_level=2, name="CombineParallelMatmul")
def combine_parallel_matmul(func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
    """Replace the matmuls of one input by constant weights, and their biases, by one matmul and slices."""
    groups = {group[0].product: group for group in _groups(func)}
    if not groups:
        return func
    weights: dict[Hashable, ir.Constant] = {}
    slices: dict[ir.Var, ir.Expr] = {}
    biased = {b.result: b.product for group in groups.values() for b in group if b.bias is not None}
    emitted: dict[ir.Var, ir.Expr] = {}

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        var, call = binding.var, binding.value
        if (group := groups.get(var)) and isinstance(call, ir.Call):
            # Layers that share their weights share the joined ones too.
            key = tuple(array_key(branch.weight) for branch in group)
            if key not in weights:
                weights[key] = ir.Constant(np.concatenate([branch.weight for branch in group], axis=1))
            whole: ir.Expr = call.replace(args=[call.args[0], weights[key]])
            if any(branch.bias is not None for branch in group):
                whole = whole + _joined_bias(group, call.dtype)
            whole = emitter.emit(whole)
            ends = accumulate(branch.weight.shape[1] for branch in group)
            for branch, end in zip(group, ends):
                start = end - branch.weight.shape[1]
                slices[branch.product] = op.strided_slice(whole, [len(call.shape) - 1], [start], [end])
        if var in slices:
            emitted[var] = emitter.bind(
                slices[var], var.name_hint, output=not isinstance(var, ir.DataflowVar)
            )
        return emitted.get(biased.get(var, var))

    return ir.remove_unused(ir.rewrite_bindings(func, visit, ir.Emitter(mod)))
