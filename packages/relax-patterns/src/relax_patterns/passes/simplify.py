"""`SimplifyExpr` and `FuseAttention`: the rule tables as passes."""

from relax import ir
from relax.transform import PassContext, function_pass
from relax_patterns.passes.rules import (
    activations,
    algebra,
    attention,
    attention_operands,
    motion,
    norms,
    padding,
    pooling,
    positions,
    rearranging,
)
from relax_patterns.passes.sweep import apply_rules, calls_any

_CANONICAL = (*rearranging.RULES, *algebra.RULES)


@function_pass(opt_level=1, name="SimplifyExpr")
def simplify_expr(func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
    """Shorten chains of views, casts and arithmetic, and recognise activations, norms and softmax."""
    windows = (*padding.RULES, *pooling.RULES)
    rules = (*_CANONICAL, *positions.RULES, *windows, motion.slice_first, *activations.RULES, *norms.RULES)
    return apply_rules(func, rules, mod)


@function_pass(opt_level=2, name="FuseAttention")
def fuse_attention(func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
    """Make one `nn.attention` of two matmuls around a softmax, with their scales, masks and head splits."""
    if not calls_any(func, "nn.softmax", "nn.attention"):
        return func
    return apply_rules(
        func, (*_CANONICAL, motion.transpose_last, *attention.RULES, *attention_operands.RULES), mod
    )
