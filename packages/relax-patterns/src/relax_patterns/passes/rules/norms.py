"""Recognising norms and softmax that are spelled out in arithmetic.

    x * rsqrt(mean(x * x) + epsilon)        ->  rms_norm(x)
    the same, where x is d - mean(d)        ->  layer_norm(d)
    norm * weight, and then norm + shift    ->  the norm, with those as its operands

Each line is a rule of its own, so a norm is recognised whichever of its outer parts a model has.
"""

from collections.abc import Callable

from relax import dtypes, ir, op, sym
from relax.op.authoring import normalize_axes
from relax_patterns.dpl import Match, is_op, rule, wildcard
from relax_patterns.passes.constants import scalar_value
from relax_patterns.passes.operators import is_tensor, padded_shape
from relax_patterns.passes.sweep import call_of, producer, unless_decisive
from relax_patterns.passes.views import reshaped

x, y, epsilon, exponent = wildcard(), wildcard(), wildcard(), wildcard()


def _reduced_axes(call: ir.Call) -> tuple[int, ...] | None:
    """The axes of a reduction whose result broadcasts back against its float operand."""
    if not call.attrs.get("keepdims") or not dtypes.is_float(call.dtype):
        return None
    return tuple(sorted(normalize_axes(call.attrs.get("axis"), len(call.shape)))) or None


average, mean_square = is_op("mean")(x), is_op("mean")(x * x)


@unless_decisive
@rule(is_op("nn.relu")(mean_square - average * average))
def recognize_variance(match: Match) -> ir.Expr | None:
    """Flax finds it in one pass, and cuts off what rounding makes negative. Ours is the stable form."""
    axes = _reduced_axes(match[average])
    if axes is None or _reduced_axes(match[mean_square]) != axes:
        return None
    return op.variance(match[x], axes, keepdims=True)  # type: ignore[no-any-return]


spread = is_op("mean")(x * x) | is_op("variance")(y)
shifted = spread + epsilon
weight = wildcard()


@unless_decisive
@rule(x * (is_op("rsqrt")(shifted) * weight))
def recognize_weighted_norm(match: Match) -> ir.Expr | None:
    """Flax multiplies the weight into the factor first, which hides the norm inside."""
    normalized = _as_norm(match)
    return None if normalized is None else normalized * match[weight]


@unless_decisive
@rule(x * is_op("rsqrt")(shifted) | x / is_op("sqrt")(shifted) | x * is_op("power")(shifted, exponent))
def recognize_norm(match: Match) -> ir.Expr | None:
    return _as_norm(match)


def _as_norm(match: Match) -> ir.Expr | None:
    """The norm that `x` divided by the root of `shifted` is, if it is one."""
    value_of, axes = match.value_of, _reduced_axes(match[spread])
    number = scalar_value(value_of, match[epsilon])
    if axes is None or number is None:
        return None
    if exponent in match and scalar_value(value_of, match[exponent]) != -0.5:
        return None
    is_by_variance = y in match
    data = _before_centring(match, match[x], axes)
    if data is not None and (not is_by_variance or value_of(y) is value_of(data)):
        return op.nn.layer_norm(data, None, None, axes, number)  # type: ignore[no-any-return]
    return None if is_by_variance else op.nn.rms_norm(match[x], None, axes, number)


def _before_centring(match: Match, expr: ir.Expr, axes: tuple[int, ...]) -> ir.Expr | None:
    """`data`, if `expr` is `data - mean(data)` over `axes`."""
    value_of = match.value_of
    difference = producer(value_of, expr, "subtract")
    if difference is None or (mean := producer(value_of, difference.args[1], "mean")) is None:
        return None
    data = difference.args[0]
    return data if value_of(mean.args[0]) is value_of(data) and _reduced_axes(mean) == axes else None


def _as_parameter(match: Match, name: str) -> ir.Expr | None:
    """The norm with `y` as its operand `name`, if it has none yet and `y` varies only along its axes."""
    call, value = match[norm], match[y]
    operands = call.op.named_operands(call)
    if name not in operands:
        return None
    # The norm applies its operands in their order, so a weight cannot be taken in after a shift.
    this_and_later = list(operands)[list(operands).index(name) :]
    if any(operands[other] is not None for other in this_and_later):
        return None
    if not is_tensor(value) or not match.single_use(norm) or len(value.shape) > len(call.shape):
        return None
    axes, sizes = normalize_axes(call.attrs.axes, len(call.shape)), padded_shape(value, len(call.shape))
    wanted = [size if axis in axes else 1 for axis, size in enumerate(call.shape)]
    if list(axes) != sorted(axes) or not all(map(sym.same, sizes, wanted)):
        return None
    switch = {"gamma": {"scale": True}, "beta": {"center": True}}.get(name, {})
    operands[name] = reshaped(value, [sizes[axis] for axis in axes])
    return call.op(**operands, **{**call.attrs, **switch})  # type: ignore[no-any-return]


norm = call_of("nn.layer_norm", "nn.rms_norm")


@rule(norm * y)
def absorb_weight(match: Match) -> ir.Expr | None:
    return _as_parameter(match, "gamma" if match[norm].op_name == "nn.layer_norm" else "weight")


@rule(norm + y)
def absorb_shift(match: Match) -> ir.Expr | None:
    return _as_parameter(match, "beta")


@rule(call_of("reshape"))
def recognize_group_norm(match: Match) -> ir.Expr | None:
    """PyTorch exports it as an instance norm between two reshapes, which would pin the channels first."""
    inner = producer(match.value_of, match.root.args[0], "nn.instance_norm")
    split = inner and producer(match.value_of, inner.args[0], "reshape")
    if not inner or not split or inner.attrs.channel_axis != 1 or inner.attrs.axes is not None:
        return None
    data, (_, *affine) = split.args[0], op.nn.instance_norm.named_operands(inner).values()
    if not is_tensor(data) or data.shape != match.root.shape or min(len(data.shape), len(split.shape)) < 3:
        return None
    (batch, channels, *_), groups = data.shape, split.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and 0 < groups < channels):
        return None
    if channels % groups or not sym.same(batch, split.shape[0]):
        return None
    if any(weight is not None and weight.shape != (groups,) for weight in affine):
        return None
    # The instance norm has a weight for each group, and the group norm one for each channel.
    weights = [None if weight is None else op.repeat(weight, channels // groups, 0) for weight in affine]
    return op.nn.group_norm(data, *weights, groups, **inner.attrs)  # type: ignore[no-any-return]


peak = is_op("max")(x)
below_peak = x - peak
powers = is_op("exp")(below_peak)
total = is_op("sum")(powers)


def _along_one_axis(match: Match, function: Callable[..., ir.Expr]) -> ir.Expr | None:
    axes = _reduced_axes(match[total])
    if axes is None or len(axes) != 1 or _reduced_axes(match[peak]) != axes:
        return None
    return function(match[x], axes[0])


@unless_decisive
@rule(powers / total)
def recognize_softmax(match: Match) -> ir.Expr | None:
    return _along_one_axis(match, op.nn.softmax)


@unless_decisive
@rule(below_peak - is_op("log")(total))
def recognize_log_softmax(match: Match) -> ir.Expr | None:
    return _along_one_axis(match, op.nn.log_softmax)


RULES = (
    recognize_variance,
    recognize_weighted_norm,
    recognize_norm,
    absorb_weight,
    absorb_shift,
    recognize_group_norm,
    recognize_softmax,
    recognize_log_softmax,
)
