"""Rules for pooling."""

from relax import ir
from relax.op.authoring import both_sides, per_axis
from relax_patterns.dpl import Match, rule
from relax_patterns.passes.sweep import call_of

_MIN_GAIN = 2.5
"""How many times fewer comparisons two poolings must need than one, to repay storing the first. An estimate,
by which a window of 5 by 5 with a stride of 1 is the smallest that is split."""


@rule(call_of("nn.max_pool2d"))
def max_pool_by_axes(match: Match) -> ir.Expr | None:
    """The greatest value of a large window is the greatest of those of its rows."""
    call, attrs = match.root, match.root.attrs
    height, width = per_axis(attrs.pool_size, 2, "pool_size")
    down, across = per_axis(attrs.strides, 2, "strides")
    if not isinstance(height * width, int) or attrs.out_layout not in (None, attrs.layout):
        return None
    # Each output needs the maxima of as many new rows as the window moves down.
    if height * width < _MIN_GAIN * (width * down + height):
        return None
    top, left, bottom, right = both_sides(attrs.padding, 2)
    rows = call.replace(pool_size=(1, width), strides=(1, across), padding=(0, left, 0, right))
    result: ir.Expr = call.replace(
        args=[rows], pool_size=(height, 1), strides=(down, 1), padding=(top, 0, bottom, 0)
    )
    return result


RULES = (max_pool_by_axes,)
