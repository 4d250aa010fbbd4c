"""Gradients through tensor expressions.

The stages are first rewritten so that each is either one reduction or free of reductions. They are then
visited from the last to the first, and each passes its gradient to the tensors that it reads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from relax import dtypes, op, sym, te, tir
from relax.errors import UnsupportedError
from relax.tir import Expr
from relax_nn.gradient.primitives import guarded, shares
from relax_nn.gradient.transposing import summed

_Loops = tuple[sym.Var, ...]


def _stored(value: Expr, loops: _Loops) -> Expr:
    """`value`, read from a new tensor that holds it for all the values of `loops` that it depends on."""
    used = tuple(var for var in loops if var in value.vars)
    if not sym.free_vars(*map(tir.extent_of, used)).isdisjoint(loops):
        raise UnsupportedError("a reduction inside another, whose length differs by element, has no gradient")
    tensor = te.compute(list(map(tir.extent_of, used)), lambda *i: tir.substitute(value, dict(zip(used, i))))
    return tensor[used]


def _reduced(kind: str, source: Expr, axes: _Loops, loops: _Loops) -> Expr:
    """The reduction `kind` of `source` over `axes`, read from a new tensor."""
    fresh = {var: te.reduce_axis(var.extent, var.name) for var in axes}
    return _stored(getattr(te, kind)(tir.substitute(source, fresh), axis=list(fresh.values())), loops)


def _hoisted(expr: Expr, loops: _Loops, conditions: tuple[Expr, ...] = ()) -> Expr:
    """`expr` with each reduction moved into a tensor whose whole formula it is.

    `conditions` are those of the lazy branches around `expr`. A hoisted reduction keeps them, since it may
    read out of bounds where they do not hold.
    """
    if not any(isinstance(node, tir.Reduce) for node in tir.nodes(expr)):
        return expr
    if isinstance(expr, tir.Prim):
        args = list(expr.args)
        args[0] = _hoisted(args[0], loops, conditions)
        for k in range(1, len(args)):
            around = conditions
            if expr.op == "if_then_else":
                around += (args[0] if k == 1 else ~args[0],)
            args[k] = _hoisted(args[k], loops, around)
        return tir.substitute(expr, dict(zip(expr.args, args)))
    if not isinstance(expr, tir.Reduce):
        return expr
    axes, inner = expr.axes, loops + expr.axes
    source, *others = (_hoisted(arg, inner, conditions) for arg in expr.args)
    if not others:
        return _reduced(expr.op, guarded(source, conditions, tir.identity(expr.op, expr.dtype)), axes, loops)
    return _softmax_dot_in_stages(expr, source, others[0], loops, conditions)


def _softmax_dot_in_stages(
    expr: tir.Reduce, score: Expr, value: Expr, loops: _Loops, conditions: tuple[Expr, ...]
) -> Expr:
    """Attention's reduction, a sum of `value` weighted by the softmax of `score`, as plain reductions."""
    axes, inner = expr.axes, loops + expr.axes
    logit = _stored(guarded(score, conditions), inner)
    # The result does not depend on the shift. Rounding it up says so, since `ceil` passes no gradient.
    shift = tir.ceil(_reduced("max", logit, axes, loops))
    power = _stored(tir.exp(logit - shift), inner)
    if expr.op != "softmax_dot":  # the forms that give a fully hidden row the weights 0
        lowest = dtypes.lowest(expr.dtype)
        seen = shift > lowest if expr.op == "softmax_dot_or_zero" else shift != lowest  # they differ at NaN
        power = _stored(tir.select(seen, tir.exp(logit - shift), 0), inner)
    total = _reduced("sum", power, axes, loops)
    weight = _stored(tir.select(total == 0, 0, power / total), inner)
    return _reduced("sum", guarded(weight * value, conditions), axes, loops)


def _term_gradient(reduction: tir.Reduce, loops: _Loops, result: Expr, g: Expr) -> Expr:
    """The gradient of one term of a reduction, given its `result` and the gradient `g` of that."""
    (x,), axes = reduction.args, reduction.axes
    if reduction.op == "sum":
        return g
    if reduction.op == "prod":  # the product of the other terms, without dividing by 0
        other_zeros = _reduced("sum", (x == 0).astype("int64"), axes, loops) - (x == 0).astype("int64")
        nonzero = tir.select(x == 0, 1, x)
        return tir.select(other_zeros > 0, 0, g * _reduced("prod", nonzero, axes, loops) / nonzero)
    # The terms that tie for a maximum or a minimum share its gradient equally.
    return tir.select(x == result, g / _reduced("sum", (x == result).astype("int64"), axes, loops), 0)


def _contributions(
    stage: te.Computed, gradient: te.Tensor, known: te.Tensor, active: frozenset[tir.Buffer]
) -> Iterator[tuple[tir.Buffer, te.Tensor]]:
    """The gradients that `stage`, whose values are in `known`, passes to the tensors that it reads."""
    body, loops, g = stage.body, stage.axes, gradient[stage.axes]
    if isinstance(body, tir.Reduce):
        g = _term_gradient(body, loops, known[loops], g)
        loops, body = loops + body.axes, body.args[0]
    # Derivatives such as that of exp use the result, which is then read and not computed again.
    reuse = {} if known is stage or isinstance(stage.body, tir.Load) else {stage.body: known[stage.axes]}
    rewriter = tir.Rewriter(reuse)
    return summed((share._replace(amount=rewriter(share.amount)) for share in shares(body, g, active)), loops)


def _simple_stages(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The same tensors, from formulas that are one reduction or have none."""
    images: dict[Any, Any] = {}
    for stage in te.stages(outputs):
        if isinstance(stage, te.Computed):
            body = _hoisted(tir.Rewriter(buffers=images)(stage.body), stage.axes)
            images[stage] = te.Computed(stage.axes, body, stage.name)
    return [images.get(output, output) for output in outputs]


def pull_back(
    inputs: Sequence[te.Tensor],
    gradients: Mapping[te.Tensor, te.Tensor],
    results: Mapping[te.Tensor, te.Tensor],
) -> list[te.Tensor]:
    """The gradients of `inputs`, given the `gradients` of tensors that are computed from them.

    `results` holds the values of those tensors, so that they need not be computed again.
    """
    outputs = _simple_stages(list(gradients))
    found = dict(zip(outputs, gradients.values()))
    known = dict(zip(outputs, map(results.__getitem__, gradients)))
    order, active = te.stages(outputs), set[Any](inputs)
    for stage in order:
        if dtypes.is_float(stage.dtype) and not active.isdisjoint(stage.inputs):
            active.add(stage)
    for stage in reversed(order):
        if stage not in found or stage not in active or stage in inputs:
            continue
        if not isinstance(stage, te.Computed):
            raise UnsupportedError(
                f"the loops of '{stage.name}' cannot be differentiated; register a gradient"
            )
        for source, part in _contributions(stage, found[stage], known.get(stage, stage), frozenset(active)):
            assert isinstance(source, te.Tensor)
            found[source] = found[source] + part if source in found else part
    return [found[tensor] if tensor in found else op.zeros_like(tensor) for tensor in inputs]


def kernel_gradient(
    forward: Callable[..., Any],
    args: Sequence[Any],
    inputs: Sequence[te.Tensor],
    seeds: Sequence[tuple[int, te.Tensor, te.Tensor]],
) -> list[te.Tensor]:
    """For `emit_te`. Each seed is the position of a result of `forward(args)`, its value and its gradient."""
    outputs = forward(args)
    listed = [outputs] if isinstance(outputs, te.Tensor) else outputs
    # Two results may be one tensor, or one may be an input. A copy then gives each a gradient of its own.
    distinct = [te.compute(x.shape, x) if x in inputs or listed.count(x) > 1 else x for x in listed]
    gradients = {distinct[k]: op.broadcast_to(gradient, distinct[k].shape) for k, _, gradient in seeds}
    return pull_back(inputs, gradients, {distinct[k]: value for k, value, _ in seeds})
