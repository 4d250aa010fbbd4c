"""The registry of back ends' patterns, and the patterns that most back ends want."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from relax import transform
from relax_patterns.dpl.fusion import FusionPattern, PatternCheckContext, as_fusion_pattern
from relax_patterns.dpl.patterns import DFPattern
from relax_patterns.dpl.syntax import is_op, wildcard

__all__ = [
    "DispatchSampling",
    "DispatchSortScan",
    "get_pattern",
    "get_patterns_with_prefix",
    "has_leaking_intermediate_variables",
    "make_conv2d_pattern",
    "make_fused_bias_activation_pattern",
    "make_matmul_pattern",
    "make_residual_block_pattern",
    "register_patterns",
]

Annotated: TypeAlias = tuple[DFPattern, dict[str, DFPattern]]
"""A pattern, and names for its parts."""

# TVM keeps these two passes beside the patterns.
DispatchSampling, DispatchSortScan = transform.DispatchSampling, transform.DispatchSortScan

_registered: dict[str, FusionPattern] = {}


def register_patterns(patterns: Iterable[FusionPattern | Sequence[Any]]) -> None:
    """Keep named patterns for `get_patterns_with_prefix`. Later ones take precedence."""
    for entry in map(as_fusion_pattern, patterns):
        _registered.pop(entry.name, None)
        _registered[entry.name] = entry


def get_patterns_with_prefix(prefix: str) -> list[FusionPattern]:
    """The registered patterns whose names start so, the latest first, as `FuseOpsByPattern` takes them."""
    return [entry for name, entry in reversed(_registered.items()) if name.startswith(prefix)]


def get_pattern(name: str) -> FusionPattern | None:
    return _registered.get(name)


def _finished(
    parts: Mapping[str, DFPattern], with_bias: bool, activation: str | None, allow_reshape: bool = False
) -> Annotated:
    out, named = parts["root"], dict(parts)
    if with_bias:
        bias = named["bias"] = wildcard()
        out = out + (is_op("reshape")(bias, wildcard()) | bias if allow_reshape else bias)
    return is_op(activation)(out) if activation else out, named


def make_fused_bias_activation_pattern(
    op_name: str, with_bias: bool = False, activation: str | None = None, allow_reshape: bool = False
) -> Annotated:
    """`activation(op(lhs, rhs) + bias)`. With `allow_reshape` the bias may be reshaped first."""
    lhs, rhs = wildcard(), wildcard()
    parts = {"lhs": lhs, "rhs": rhs, "root": is_op(op_name)(lhs, rhs)}
    return _finished(parts, with_bias, activation, allow_reshape)


def make_bare_pattern(op_name: str, *args: Any, **options: Any) -> DFPattern:
    """`make_fused_bias_activation_pattern` without the names, which is what `relax.dpl` means by it."""
    return make_fused_bias_activation_pattern(op_name, *args, **options)[0]


def make_matmul_pattern(
    with_bias: bool = False, activation: str | None = None, transposed_rhs: bool = False
) -> Annotated:
    """`activation(lhs @ rhs + bias)`. With `transposed_rhs` there is a `permute_dims` around `rhs`."""
    lhs, rhs = wildcard(), wildcard()
    root = is_op("matmul")(lhs, is_op("permute_dims")(rhs) if transposed_rhs else rhs)
    return _finished({"lhs": lhs, "rhs": rhs, "root": root}, with_bias, activation)


def make_conv2d_pattern(with_bias: bool = False, activation: str | None = None) -> Annotated:
    """`activation(conv2d(input, weight) + bias)`."""
    data, weight = wildcard(), wildcard()
    parts = {"input": data, "weight": weight, "root": is_op("nn.conv2d")(data, weight)}
    return _finished(parts, with_bias, activation)


def make_residual_block_pattern(
    node_output: DFPattern | Annotated, binary_op: str = "relax.add", activation: str | None = None
) -> Annotated:
    """`activation(binary_op(node_output, residual))`, with the operands in either order."""
    out, named = node_output if isinstance(node_output, tuple) else (node_output, {})
    residual = wildcard()
    joined = is_op(binary_op)(out, residual) | is_op(binary_op)(residual, out)
    return is_op(activation)(joined) if activation else joined, {**named, "residual": residual}


def has_leaking_intermediate_variables(context: PatternCheckContext) -> bool:
    """Whether a value inside the match, other than its result, is used outside it."""
    inside, result = context.matched_bindings, context.value_to_bound_var[context.matched_expr]
    return any(user not in inside for var in inside if var is not result for user in context.var_usages[var])
