"""Padding, and moving channels into space."""

from collections.abc import Sequence

from relax import sym, te, tir
from relax.errors import IRError, ShapeError
from relax.op.definition import operator
from relax.op.indexing import clamped
from relax.op.manipulation import require_choice, require_sizes, reshape
from relax.sym import Dim
from relax.te import Tensor


def _folded(mode: str, position: Dim, size: Dim, reach: Dim) -> Dim:
    """The index that stands for `position`, which is at most `reach` outside the data."""
    if mode == "replicate":
        return clamped(position, size)
    if mode == "circular":
        return position % sym.maximum(size, 1)
    period = sym.maximum(2 * size - 2, 1)
    if sym.can_prove(reach < size):
        return sym.minimum(abs(position), period - position)
    return sym.minimum(position % period, period - position % period)


def padding_pairs(pad_width: Sequence[Dim | Sequence[Dim]], rank: int) -> list[tuple[Dim, Dim]]:
    widths = [width for entry in pad_width for width in (entry if isinstance(entry, Sequence) else [entry])]
    if len(widths) != 2 * rank:
        raise IRError(f"pad_width needs two values for each of {rank} dimensions, not {pad_width}")
    return list(zip(widths[::2], widths[1::2]))


@operator("nn.pad")
def pad(
    data: Tensor,
    pad_width: Sequence[Dim | Sequence[Dim]],
    pad_mode: str = "constant",
    pad_value: Tensor | None = None,
) -> Tensor:
    """Extend each dimension by a pair (before, after) of `pad_width`, which may also be one flat list.

    `pad_mode` is "constant" (with `pad_value`, or 0), "reflect", "replicate" or "circular". A negative
    width cuts entries off first.
    """
    require_choice(pad_mode, ("constant", "reflect", "replicate", "circular"), "pad_mode")
    pairs = padding_pairs(pad_width, data.ndim)
    shape = require_sizes([size + before + after for size, (before, after) in zip(data.shape, pairs)])

    def constant(*i: Dim) -> tir.Expr:
        index = [k - before for k, (before, _) in zip(i, pairs)]
        inside = sym.all_of(c for k, size in zip(index, data.shape) for c in (k >= 0, k < size))
        return tir.if_then_else(inside, data[index], tir.cast(0 if fill is None else fill[()], data.dtype))

    if pad_mode == "constant":
        fill = None if pad_value is None else reshape(pad_value, ())
        return te.compute(shape, constant, "pad")
    kept = [size + sym.minimum(a, 0) + sym.minimum(b, 0) for size, (a, b) in zip(data.shape, pairs)]
    for size, padded in zip(kept, shape):
        te.require(
            sym.any_of([size > 0, sym.equal(padded, 0)]),
            f"there is nothing to {pad_mode} in an empty dimension",
        )

    def source(k: Dim, size: Dim, pair: tuple[Dim, Dim]) -> Dim:
        if sym.can_prove(sym.maximum(*pair) <= 0):
            return k - pair[0]
        return _folded(pad_mode, k - sym.maximum(pair[0], 0), size, sym.maximum(*pair)) - sym.minimum(
            pair[0], 0
        )

    return te.compute(shape, lambda *i: data[tuple(map(source, i, kept, pairs))], "pad")


@operator("nn.pixel_shuffle")
def pixel_shuffle(data: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange (..., c * r * r, h, w) into (..., c, h * r, w * r), where r is `upscale_factor`."""
    r = upscale_factor
    if data.ndim < 3 or r < 1:
        raise ShapeError("it needs at least 3 dimensions, and a positive factor")
    *lead, channels, height, width = data.shape
    te.require(sym.equal(channels % (r * r), 0), f"{channels} channels are not a multiple of {r * r}")

    def element(*i: Dim) -> tir.Expr:
        *outer, c, y, x = i
        return data[(*outer, (c * r + y % r) * r + x % r, y // r, x // r)]

    return te.compute((*lead, channels // (r * r), height * r, width * r), element, "pixel_shuffle")
