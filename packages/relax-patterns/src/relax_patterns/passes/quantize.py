"""`QuantizeWeights`: the weights of matmuls in 8 or 4 bits."""

from collections.abc import Hashable

import numpy as np

from relax import dtypes, ir, op
from relax.errors import PassError
from relax.transform import PassContext, function_pass
from relax_patterns.dpl import Match, Rule
from relax_patterns.passes import decompose
from relax_patterns.passes.common_subexpr import array_key
from relax_patterns.passes.constants import Array, array_of
from relax_patterns.passes.sweep import apply_rules, call_of

_CHUNK = 1 << 20
"""How many weights are worked on at a time, which bounds the memory that the work takes."""


def _packed(levels: Array, bits: int) -> Array:
    """Fields along the last axis as bytes, which fill from the low end."""
    if bits == 8:
        return levels.astype(np.uint8)
    fields = np.pad(levels.astype(np.uint8), [(0, 0)] * (levels.ndim - 1) + [(0, levels.shape[-1] % 2)])
    return fields[..., ::2] | fields[..., 1::2] << 4


def _quantized_rows(rows: Array, bits: int, group_size: int) -> tuple[Array, Array, Array]:
    """The operands of `nn.matmul_nbits` for some outputs. A group's levels span its values and 0."""
    padded = np.pad(rows.astype(np.float32), [(0, 0), (0, -rows.shape[1] % group_size)])
    groups, top = padded.reshape(len(rows), -1, group_size), (1 << bits) - 1
    low, high = groups.min(-1, initial=0), groups.max(-1, initial=0)
    scales = (high / top - low / top).astype(rows.dtype)
    steps = np.where(scales == 0, 1, scales.astype(np.float32))
    zeros = np.rint(-low / steps).clip(0, top)
    levels = (np.rint(groups / steps[..., None]) + zeros[..., None]).clip(0, top)
    return _packed(levels, bits), scales, _packed(zeros, bits)


def _quantized(weight: Array, bits: int, group_size: int) -> list[ir.Constant] | None:
    count = max(_CHUNK // len(weight), 1)
    parts = []
    for start in range(0, weight.shape[1], count):
        rows = np.ascontiguousarray(weight[:, start : start + count].T)
        if not np.isfinite(rows).all():
            return None
        parts.append(_quantized_rows(rows, bits, group_size))
    return [ir.Constant(np.concatenate(arrays)) for arrays in zip(*parts)]


@function_pass(name="QuantizeWeights")
class QuantizeWeights:
    """Store the constant weights of matmuls in `bits` bits, 8 or 4. This loses accuracy.

    Each `group_size` weights of one output share a scale and a zero point, and each is rounded to the nearest
    level. Weights of fewer than `min_size` elements stay as they are, and so do any with NaN or infinities.
    """

    def __init__(self, bits: int = 8, group_size: int = 32, min_size: int = 4096) -> None:
        if bits not in (4, 8):
            raise PassError(f"QuantizeWeights: bits must be 4 or 8, not {bits}")
        if group_size < 2 or group_size % 2:
            raise PassError(f"QuantizeWeights: group_size must be a positive even number, not {group_size}")
        self._bits, self._group_size, self._min_size = bits, group_size, max(min_size, 1)

    def transform_function(self, func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
        done: dict[Hashable, list[ir.Constant] | None] = {}

        def quantize(match: Match) -> ir.Expr | None:
            call = match.root
            data, weight = call.args[0], array_of(match.value_of, call.args[1])
            if weight is None or weight.ndim != 2 or weight.size < self._min_size:
                return None
            if {data.dtype, weight.dtype.name} != {call.dtype} or dtypes.arithmetic(call.dtype) != "float32":
                return None
            if (key := array_key(weight)) not in done:
                done[key] = _quantized(weight, self._bits, self._group_size)
            if (operands := done[key]) is None:
                return None
            return op.nn.matmul_nbits(data, *operands, bits=self._bits, block_size=self._group_size)  # type: ignore[no-any-return]

        return apply_rules(func, [decompose.linear_as_matmul, Rule(call_of("matmul"), quantize)])
