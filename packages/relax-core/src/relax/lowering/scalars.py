"""Which scalar constants a kernel is given, rather than having them written into its code.

Each layer of a quantised model has scales and zero points of its own. Written in, they would make every
layer a kernel of its own to compile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from relax import ir
from relax.lowering.tracing import is_immediate

Members: TypeAlias = list[tuple[ir.Var, ir.Expr]]
"""The bindings that share a kernel."""

_PLAIN = frozenset(
    {"add", "subtract", "multiply", "divide", "quantize", "dequantize", "nn.pad", "nn.quantized_matmul"}
)
"""The operators that are as fast for any value. A power or a shift, say, is not."""
_FEWEST_VERSIONS = 3


def _scalars(members: Members) -> dict[tuple[int, int], bytes]:
    """The value at each place, a member and an argument, where a scalar could be passed."""
    return {
        (number, position): arg.data.tobytes()
        for number, (_, value) in enumerate(members)
        if isinstance(value, ir.Call) and value.op_name in _PLAIN
        for position, arg in enumerate(value.args)
        if isinstance(arg, ir.Constant) and is_immediate(arg)
    }


def _outline(value: ir.Expr) -> Hashable:
    if not isinstance(value, ir.Call):
        return value.ty
    return value.op, value.attrs, *(arg.ty for arg in value.args)


def pass_varying_scalars(groups: Sequence[Members]) -> set[ir.Expr]:
    """Give each scalar in which like groups differ a constant of its own, and return those."""
    alike: dict[Hashable, list[tuple[Members, dict[tuple[int, int], bytes]]]] = defaultdict(list)
    for members in groups:
        if scalars := _scalars(members):
            alike[(*scalars, *(_outline(value) for _, value in members))].append((members, scalars))
    passed: set[ir.Expr] = set()
    for family in alike.values():
        if len({tuple(scalars.values()) for _, scalars in family}) < _FEWEST_VERSIONS:
            continue
        varying = [place for place in family[0][1] if len({scalars[place] for _, scalars in family}) > 1]
        for members, _ in family:
            for number, position in varying:
                var, call = members[number]
                old = call.args[position] if isinstance(call, ir.Call) else None
                assert isinstance(call, ir.Call) and isinstance(old, ir.Constant)
                passed.add(own := ir.Constant(old.data))
                members[number] = (
                    var,
                    call.replace(args=[*call.args[:position], own, *call.args[position + 1 :]]),
                )
    return passed
