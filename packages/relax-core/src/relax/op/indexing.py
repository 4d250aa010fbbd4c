"""Operators that pick elements by position."""

from collections.abc import Sequence

from relax import dtypes, sym, te, tir
from relax.errors import DTypeError, IRError
from relax.op.definition import normalize_axes, normalize_axis, operator
from relax.op.manipulation import replace_at, reshape
from relax.sym import Dim
from relax.te import Tensor

_ENDLESS = 2**31 - 1
"""Exporters spell "to the end" as the largest int32 or int64."""


def _position(position: Dim | None, size: Dim, low: Dim, high: Dim, default: Dim) -> Dim:
    """A Python-style slice bound, counted from the front and clamped to `[low, high]`."""
    if position is None:
        return default
    if (
        isinstance(position, int)
        and not isinstance(size, int)
        and (abs(position) == _ENDLESS or abs(position) >= 2**62)
    ):
        return high if position > 0 else low
    negative = sym.minimum(sym.maximum(-position, 0), 1)
    return sym.minimum(sym.maximum(position + size * negative, low), high)


def slice_extent(size: Dim, begin: Dim | None, end: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first index and the length of Python's `[begin:end:step]`."""
    if not isinstance(step, int) or step == 0:
        raise IRError(f"the step of a slice must be a fixed number other than 0, not {step}")
    if step > 0:
        first = _position(begin, size, 0, size, 0)
        span = _position(end, size, 0, size, size) - first
    else:
        first = _position(begin, size, -1, size - 1, size - 1)
        span = first - _position(end, size, -1, size - 1, -1)
    return first, sym.maximum(sym.ceildiv(span, min(abs(step), 2**62)), 0)


@operator("strided_slice")
def strided_slice(
    x: Tensor,
    axes: Sequence[int],
    begin: Sequence[Dim | None],
    end: Sequence[Dim | None],
    strides: Sequence[int] | None = None,
    assume_inbound: bool = False,
) -> Tensor:
    """Python's `[begin:end:stride]` along each of `axes`.

    With `assume_inbound`, bounds are not clamped but checked, which keeps symbolic sizes simple.
    """
    along = normalize_axes(axes, x.ndim)
    steps = strides or [1] * len(along)
    if not len(along) == len(begin) == len(end) == len(steps):
        raise IRError("axes, begin, end and strides must have one length")
    shape, firsts, factors = list(x.shape), list[Dim]([0] * x.ndim), [1] * x.ndim
    for axis, start, stop, step in zip(along, begin, end, steps):
        if assume_inbound and start is not None and stop is not None and step > 0:
            inside = sym.all_of([start >= 0, start <= stop, stop <= x.shape[axis]])
            te.require(inside, f"the slice {start}:{stop} does not lie within the size {x.shape[axis]}")
            firsts[axis], shape[axis] = start, sym.ceildiv(stop - start, step)
        else:
            firsts[axis], shape[axis] = slice_extent(x.shape[axis], start, stop, step)
        factors[axis] = step
    return te.compute(
        shape, lambda *i: x[tuple(a + k * s for a, k, s in zip(firsts, i, factors))], "strided_slice"
    )


def require_indices(indices: Tensor, size: Dim, what: str) -> None:
    """Insist that `indices` are integers, and that there is something for them to point at."""
    if not dtypes.is_integer(indices.dtype):
        raise DTypeError(f"the indices must be integers, not {indices.dtype}")
    te.require(
        sym.any_of([size > 0, sym.equal(indices.size, 0)]), f"{what} is given indices into an empty dimension"
    )


def checked_index(index: tir.Expr, size: Dim, what: str) -> Dim:
    """An index from data, where a negative one counts from the end and one out of range fails the run."""
    index = index.astype("int64")
    return tir.checked(tir.select((index < 0) & (index >= -size), index + size, index), size, what)


@operator("take")
def take(x: Tensor, indices: Tensor, axis: int | None = None, mode: str = "fast") -> Tensor:
    """The entries at `indices` along `axis`, or of the flattened tensor.

    Negative indices count from the end. One that is out of range is an error, unless `mode` is "clip",
    "wrap" or "nan".
    """
    if mode not in ("fast", "clip", "wrap", "nan"):
        raise IRError(f"the mode must be fast, clip, wrap or nan, not {mode!r}")
    if axis is None:
        x, axis = reshape(x, (-1,)), 0
    along = normalize_axis(axis, x.ndim)
    size, stop = x.shape[along], along + indices.ndim
    require_indices(indices, size, "take")

    def element(*i: Dim) -> tir.Expr:
        raw = tir.as_index(indices[i[along:stop]])
        index = checked_index(tir.as_expr(raw), size, "take") if mode == "fast" else raw % size
        if mode in ("clip", "nan"):
            index = sym.maximum(sym.minimum(raw, size - 1), 0)
        value = x[(*i[:along], index, *i[stop:])]
        return tir.select(sym.equal(raw, index), value, float("nan")) if mode == "nan" else value

    return te.compute(replace_at(x.shape, along, *indices.shape), element, "take")
