"""Matrix products and attention, which stay whole so that they reach the fast schedules."""

from typing import Any

from relax import op, sym
from relax.ir import Expr
from relax_frontend_torch.converters.arithmetic import scaled
from relax_frontend_torch.converters.views import permuted
from relax_frontend_torch.node import Node, Operand, cast, reshaped, stretched, working
from relax_frontend_torch.registry import converts


def _product(node: Node, a: Expr, b: Expr) -> Expr:
    """`a @ b`, not yet rounded if the operands have 16 bits."""
    wide = working(node.dtype)
    product: Expr = op.matmul(a, b, None if wide == a.dtype else wide)
    return product


converts("mm bmm matmul mv dot")(lambda node, a, b: op.matmul(a, b))
converts("_int_mm")(lambda node, a, b: op.matmul(a, b, "int32"))


@converts("linear")
def linear(node: Node, x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    product = _product(node, x, permuted(weight, range(len(weight.shape))[::-1]))
    return product if bias is None else product + cast(bias, product.dtype)


@converts("addmm baddbmm addmv")
def add_product(node: Node, bias: Expr, a: Expr, b: Expr, beta: Operand, alpha: Operand) -> Expr:
    product = scaled(_product(node, a, b), alpha)
    if isinstance(beta, int | float) and beta == 0:  # then even NaN in the bias is ignored
        return product
    return product + scaled(cast(bias, product.dtype), beta)


@converts("scaled_dot_product_attention")
def attention(
    node: Node,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None,
    _: float,
    causal: bool,
    scale: float | None,
    grouped: bool = True,
) -> Expr:
    operands = [query, key, value, *([] if mask is None else [mask])]
    rank = max(4, *(len(x.shape) for x in operands))
    operands = [reshaped(x, (1,) * (rank - len(x.shape)) + x.shape) for x in operands]
    batch = [sym.broadcast(*sizes) for sizes in zip(*(x.shape[:-3] for x in operands))]
    if rank > 4:
        operands = [
            reshaped(stretched(x, (*batch, *x.shape[-3:])), (sym.product(batch), *x.shape[-3:]))
            for x in operands
        ]
    query, key, value, *extra = operands
    if not grouped:
        heads = sym.broadcast(*(x.shape[1] for x in (query, key, value)))
        query, key, value = (stretched(x, (x.shape[0], heads, *x.shape[2:])) for x in (query, key, value))
    attended = op.nn.attention(
        *(permuted(x, [0, 2, 1, 3]) for x in (query, key, value)),
        **{"mask" if x.dtype == "bool" else "bias": x for x in extra},
        scale=scale,
        causal_mask="TopLeft" if causal else None,
        hidden_to_zero=True,
    )
    result = permuted(attended, [0, 2, 1, 3])
    shape = (*batch, *result.shape[1:]) if rank > 4 else result.shape
    return reshaped(result, shape[len(shape) - len(node.dims) :])


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    node: Node,
    query: Expr,
    key: Expr,
    value: Expr,
    rate: float,
    causal: bool,
    mask: Expr | None,
    scale: float | None,
) -> list[Any]:
    return [attention(node, query, key, value, mask, rate, causal, scale), None]
