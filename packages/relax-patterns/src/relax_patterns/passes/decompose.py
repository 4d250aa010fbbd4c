"""`DecomposeOpsForInference`: composite operators as the plain ones that other passes know."""

from typing import Any

import numpy as np

from relax import dtypes, ir, op
from relax.op.authoring import normalize_axis
from relax.transform import PassContext, function_pass
from relax_patterns.dpl import Match, is_tuple_get_item, rule
from relax_patterns.passes.constants import array_of
from relax_patterns.passes.operators import Lookup, as_type, is_tensor
from relax_patterns.passes.sweep import apply_rules, call_of, calls_any, is_decisive
from relax_patterns.passes.views import reshaped


def _along(value_of: Lookup, vector: ir.Expr, axis: int, rank: int) -> ir.Expr:
    """`vector` in the shape that broadcasts it along `axis`."""
    data, trailing = array_of(value_of, vector), (1,) * (rank - 1 - normalize_axis(axis, rank))
    if data is not None:
        return ir.Constant(data.reshape(data.shape + trailing))
    return reshaped(vector, vector.shape + trailing)


_MAX_MEAN_IN_DEVIATIONS = 256
"""How far from 0 a batch norm's mean may lie for it to become `x * scale + shift`. Those two terms then
cancel, which at this limit costs 8 of float32's 24 bits."""

norm = call_of("nn.batch_norm")


@rule(is_tuple_get_item(norm))
def batch_norm_as_affine(match: Match) -> ir.Expr | None:
    call, value_of = match[norm], match.value_of
    data, gamma, beta, mean, variance = call.op.named_operands(call).values()
    given = [gamma if call.attrs.scale else None, beta if call.attrs.center else None, mean, variance]
    channels = (data.shape[call.attrs.axis],)
    if call.attrs.training or any(p is not None and (not is_tensor(p) or p.shape != channels) for p in given):
        return None
    field = match.root.index % 3  # the results are the data, the mean and the variance
    if field:
        return mean if field == 1 else variance  # type: ignore[no-any-return]
    wide = dtypes.arithmetic(data.dtype)

    def along(vector: ir.Expr) -> ir.Expr:
        return _along(value_of, vector, call.attrs.axis, len(data.shape))

    def narrowed(result: ir.Expr) -> ir.Expr:
        return result if wide == data.dtype else op.narrowed(result, data.dtype)

    affine = None if is_decisive(match) else _scale_and_shift(value_of, given, call.attrs.epsilon, wide)
    if affine is not None:
        return narrowed(as_type(data, wide) * along(affine[0]) + along(affine[1]))
    # The operator's own steps, which round as it does.
    widened: list[Any] = [p and as_type(p, wide) for p in given]
    gamma, beta, mean, variance = widened
    factor = op.rsqrt(variance + call.attrs.epsilon)
    scaled = (as_type(data, wide) - along(mean)) * along(factor if gamma is None else factor * gamma)
    return narrowed(scaled if beta is None else scaled + along(beta))


def _scale_and_shift(
    value_of: Lookup, parameters: list[ir.Expr | None], epsilon: float, dtype: str
) -> tuple[ir.Expr, ir.Expr] | None:
    """A batch norm as `x * scale + shift`, if its parameters are constants for which that is as accurate."""
    if any(p is not None and array_of(value_of, p) is None for p in parameters):
        return None
    arrays: list[Any] = [p and np.asarray(array_of(value_of, p), np.float64) for p in parameters]
    gamma, beta, mean, variance = arrays
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + epsilon)
        if not (np.abs(mean) < _MAX_MEAN_IN_DEVIATIONS * deviation).all():
            return None
        scale = (1 if gamma is None else gamma) / deviation
        shift = -(mean * scale) if beta is None else beta - mean * scale
        return ir.const(scale, dtype), ir.const(shift, dtype)


dropout = call_of("nn.dropout")


@rule(is_tuple_get_item(dropout))
def drop_dropout(match: Match) -> ir.Expr:
    data = match[dropout].args[0]
    is_mask = match.root.index % 2 == 1
    return op.ones_like(data) if is_mask else data  # type: ignore[no-any-return]


@rule(call_of("linear", "nn.dense"))
def linear_as_matmul(match: Match) -> ir.Expr:
    data, weight, *bias = match.root.args
    product: ir.Expr = op.matmul(data, op.permute_dims(weight), match.root.attrs.get("out_dtype"))
    return product + bias[0] if bias else product


@rule(call_of("nn.bias_add"))
def bias_as_sum(match: Match) -> ir.Expr | None:
    data, bias = match.root.args
    if not is_tensor(bias) or len(bias.shape) != 1:
        return None
    return data + _along(match.value_of, bias, match.root.attrs.axis, len(data.shape))  # type: ignore[no-any-return]


RULES = (batch_norm_as_affine, drop_dropout, linear_as_matmul, bias_as_sum)
COMPOSITES = ("nn.batch_norm", "nn.dropout", "linear", "nn.dense", "nn.bias_add")


@function_pass(opt_level=1, name="DecomposeOpsForInference")
def decompose_ops_for_inference(
    func: ir.Function, mod: ir.IRModule, ctx: PassContext, *, func_name: str | None = None
) -> ir.Function:
    """Spell batch norm as a scale and a shift, a linear layer as a matmul and a sum, and drop dropout."""
    if func_name is not None and func is not mod[func_name]:
        return func
    return apply_rules(func, RULES, mod) if calls_any(func, *COMPOSITES) else func
