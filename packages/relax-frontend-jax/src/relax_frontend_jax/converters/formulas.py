"""The elementwise operations on single values, by StableHLO's rules, and regions as functions of those.

Where StableHLO leaves a result open, as for an integer divided by 0, these give what XLA gives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relax import dtypes, op, te, tir
from relax.errors import UnsupportedError
from relax_frontend_jax.importer import Importer
from relax_frontend_jax.program import Block, Node, Value
from relax_frontend_jax.sizes import Sizes

_SAME_NAMES = "abs add atan2 ceil divide floor log maximum minimum multiply power rsqrt sign sqrt subtract"
_OPERATORS: dict[str, Any] = {
    **{name: getattr(op, name) for name in _SAME_NAMES.split()},
    "cosine": op.cos,
    "sine": op.sin,
    "tan": op.tan,
    "tanh": op.tanh,
    "logistic": op.sigmoid,
    "exponential": op.exp,
    "exponential_minus_one": op.expm1,
    "log_plus_one": op.log1p,
    "and": op.bitwise_and,
    "or": op.bitwise_or,
    "xor": op.bitwise_xor,
    "not": op.bitwise_not,
    **dict.fromkeys(["chlo.erf", "mhlo.erf", "@mhlo.erf"], op.erf),
    "chlo.square": op.square,
    "is_finite": op.isfinite,
    "remainder": op.mod,
    "floor_divide": op.floor_divide,
    "floor_remainder": op.floor_mod,
    "EQ": op.equal,
    "NE": op.not_equal,
    "LT": op.less,
    "LE": op.less_equal,
    "GT": op.greater,
    "GE": op.greater_equal,
    "select": op.where,
    "round_nearest_even": op.round,
    "negate": op.negative,
    "clamp": lambda low, x, high: op.minimum(op.maximum(x, low), high),
}
"""Our operator for each operation that has one. A comparison is listed under its direction."""
_ON_BOOLEANS = {
    **dict.fromkeys(["add", "maximum", "or"], op.logical_or),
    **dict.fromkeys(["multiply", "minimum", "and"], op.logical_and),
    "xor": op.logical_xor,
    "not": op.logical_not,
}
_DIVISIONS = ("divide", "remainder", "floor_divide", "floor_remainder")


def _bits(dtype: str) -> int:
    return 8 * dtypes.itemsize(dtype)


def _unsigned(x: tir.Expr) -> Any:
    return tir.reinterpret(x, f"uint{_bits(x.dtype)}")


def _signed(x: tir.Expr) -> Any:
    return tir.reinterpret(x, f"int{_bits(x.dtype)}")


def _shift(node: Node, x: tir.Expr, amount: Any) -> tir.Expr:
    # A negative amount counts as a huge one, which shifts everything out.
    value = _signed(x) if node.name.endswith("arithmetic") else _unsigned(x)
    steps = tir.min(_unsigned(amount), _bits(x.dtype)).astype(value.dtype)
    return tir.reinterpret(value << steps if node.name == "shift_left" else value >> steps, x.dtype)


def _set_bits(x: tir.Expr) -> Any:
    """How many bits are set: neighbouring counts are added in fields that double in width."""
    counts, width = _unsigned(x), 1
    while width < _bits(x.dtype):
        mask = ((1 << _bits(x.dtype)) - 1) // ((1 << width) + 1)
        counts, width = (counts & mask) + ((counts >> width) & mask), 2 * width
    return counts.astype(x.dtype)


def _leading_zeros(node: Node, x: tir.Expr) -> Any:
    """Set all the bits below the highest set one. Those that are then still clear are the leading zeros."""
    filled = _unsigned(x)
    for power in range(_bits(x.dtype).bit_length() - 1):
        filled |= filled >> (1 << power)
    return _set_bits(~filled).astype(x.dtype)


def _round_away(node: Node, x: Any) -> Any:
    """Halves go away from zero. Adding 0.5 first would round the float just below 0.5 up."""
    whole = tir.trunc(x)
    return tir.select(abs(x - whole) >= 0.5, whole + tir.copysign(tir.const(1, x.dtype), x), whole)


def _cube_root(node: Node, x: Any) -> Any:
    wide = x.astype("float64")
    return tir.copysign(tir.power(abs(wide), 1 / 3), wide).astype(x.dtype)


def _reduce_precision(node: Node, x: tir.Expr) -> Any:
    """`x` as a float with fewer bits would hold it, but in its own type."""
    wide = x.astype(dtypes.arithmetic(x.dtype))
    bits, mantissa = _unsigned(wide), 23 if wide.dtype == "float32" else 52
    if (cut := mantissa - node.attrs["mantissa_bits"]) > 0:  # to the nearest, and halves to the even one
        bits = (bits + ((1 << cut - 1) - 1) + ((bits >> cut) & 1)) >> cut << cut
    rounded: Any = tir.reinterpret(bits, wide.dtype)
    # With fewer bits of exponent, what is too large becomes infinite, and what is too small becomes 0.
    if node.attrs["exponent_bits"] < _bits(wide.dtype) - mantissa - 1:
        highest = (1 << node.attrs["exponent_bits"] - 1) - 1
        scale = tir.select(abs(rounded) >= 2.0 ** (highest + 1), tir.const(float("inf"), wide.dtype), 1)
        rounded = rounded * tir.select(abs(rounded) < 2.0 ** (1 - highest), 0, scale)
    return tir.select(tir.isnan(x), x, rounded.astype(x.dtype))


def _saturated(node: Node, x: Any) -> Any:
    """A float as an integer: NaN is 0, and what does not fit is the nearest that does."""
    low, high = (tir.const(limit(node.dtype), node.dtype) for limit in (dtypes.lowest, dtypes.highest))
    wide = x.astype(dtypes.arithmetic(x.dtype))
    inside = tir.select(wide > float(dtypes.lowest(node.dtype)), wide.astype(node.dtype), low)
    return tir.select(tir.isnan(wide), 0, tir.select(wide >= dtypes.highest(node.dtype) + 1.0, high, inside))


def _divided(node: Node, a: Any, b: Any) -> Any:
    """A division of integers by what may be 0. Then XLA gives -1 as the quotient and `a` as the remainder."""
    result = _on_scalars(_OPERATORS[node.name], a, tir.select(b == 0, 1, b))
    all_ones = ~tir.const(0, a.dtype)
    if node.name == "floor_divide":  # JAX's spelling of it then subtracts 1 more, unless `a` is 0 too
        return tir.select(b == 0, all_ones - (a != 0).astype(a.dtype), result)
    return tir.select(b == 0, all_ones if node.name == "divide" else a, result)


def in_total_order(x: tir.Expr) -> Any:
    """An integer that orders floats as -NaN < -inf < -0 < 0 < inf < NaN. It is its own inverse on bits."""
    bits = _signed(x)
    return tir.select(bits < 0, bits ^ int(dtypes.highest(bits.dtype)), bits)


def _compared(node: Node, a: tir.Expr, b: tir.Expr) -> tir.Expr:
    """A comparison of booleans, or of floats in their total order."""
    keys = [x.astype("uint8") if x.dtype == "bool" else in_total_order(x) for x in (a, b)]
    return _on_scalars(_OPERATORS[node.operation], *keys)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "shift_left": _shift,
    "shift_right_logical": _shift,
    "shift_right_arithmetic": _shift,
    "popcnt": lambda node, x: _set_bits(x),
    "count_leading_zeros": _leading_zeros,
    "round_nearest_afz": _round_away,
    "cbrt": _cube_root,
    "reduce_precision": _reduce_precision,
    "bitcast_convert": lambda node, x: tir.reinterpret(x, node.dtype),
    "convert": _saturated,
    "compare": _compared,
    **dict.fromkeys(_DIVISIONS, _divided),
}
"""The formula for when `operator_for` finds no operator. It takes the node and its operands."""
ELEMENTWISE = {*(name for name in _OPERATORS if not name.isupper()), *_FORMULAS}


def operator_for(node: Node, has_safe_divisor: bool = False) -> Any:
    """The operator of ours that has the same rules as an elementwise node, if there is one."""
    source = node.operands[-1].dtype
    if node.name == "convert":
        saturates = dtypes.is_float(source) and dtypes.is_integer(node.dtype)
        return None if saturates else lambda x: x if source == node.dtype else op.astype(x, node.dtype)
    if node.name == "compare":
        is_plain = source != "bool" and node.attrs.get("compare_type") != "TOTALORDER"
        return _OPERATORS[node.operation] if is_plain else None
    if node.name in _DIVISIONS and not dtypes.is_float(source) and not has_safe_divisor:
        return None
    if source == "bool" and node.name in _ON_BOOLEANS:
        return _ON_BOOLEANS[node.name]
    return _OPERATORS.get(node.name)


def _on_scalars(operator: Any, *values: tir.Expr) -> tir.Expr:
    """An operator applied to single values, as one expression.

    The operator is called on tensors of rank 0, and the formulas of the tensors that it makes are inlined.
    """
    scalars = [te.scalar(value) for value in values]
    given = {scalar[()]: value for scalar, value in zip(scalars, values)}

    def expanded(node: tir.Expr) -> tir.Expr:
        is_stage = isinstance(node, tir.Load) and isinstance(node.buffer, te.Computed)
        return rewriter(node.buffer.at(())) if is_stage else node  # type: ignore[attr-defined]

    rewriter = tir.Rewriter(given, after=expanded)
    return rewriter(operator(*scalars)[()])


def element(node: Node, *values: tir.Expr) -> tir.Expr:
    """The result of an elementwise node for single values."""
    if operator := operator_for(node):
        return _on_scalars(operator, *values)
    return tir.as_expr(_FORMULAS[node.name](node, *values))


def scalar_function(importer: Importer, region: Block) -> Callable[..., list[tir.Expr]]:
    """A region on scalars, such as the comparison of a sort, as a function that a kernel can call."""

    def constant(value: Value) -> tir.Expr:
        """A constant of the region, or a number that it captures from outside."""
        node = value.source
        if node is not None and node.name == "constant":
            return tir.const(node.attrs["value"].item(), value.dtype)
        outer = importer.values[value]
        number = outer.items.item() if isinstance(outer, Sizes) else outer.number
        if number is None:
            raise UnsupportedError(
                "the region of a reduction, a scatter or a sort reads a tensor from outside"
            )
        return tir.cast(tir.as_expr(number), value.dtype)

    def apply(*arguments: tir.Expr) -> list[tir.Expr]:
        known = dict(zip(region.arguments, arguments))

        def read(values: Sequence[Value]) -> list[tir.Expr]:
            return [known[value] if value in known else constant(value) for value in values]

        for node in region.nodes:
            if node.name in ("reshape", "broadcast_in_dim") and not node.results[0].dims:
                known[node.results[0]] = read(node.operands)[0]
            elif node.name in ELEMENTWISE:
                known[node.results[0]] = element(node, *read(node.operands))
            elif node.name != "constant":
                raise UnsupportedError(f"{node.name} at {node.line} cannot be imported inside this region")
        return read(region.results)

    return apply
