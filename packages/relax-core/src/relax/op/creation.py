"""Operators that make tensors from a shape and a rule."""

import math
from fractions import Fraction

from relax import dtypes, sym, te, tir
from relax.errors import IRError, ShapeError
from relax.op.definition import Shape, normalize_axis, operator, require_rank
from relax.op.indexing import require_indices
from relax.op.manipulation import broadcast_to, replace_at, require_sizes
from relax.sym import Dim
from relax.te import Tensor


@operator("full")
def full(shape: Shape, fill_value: Tensor, dtype: str | None = None) -> Tensor:
    """A tensor whose every element is the scalar `fill_value`."""
    require_rank(fill_value, 0, "the value")
    return broadcast_to(fill_value.astype(dtypes.canonical(dtype or fill_value.dtype)), shape)


@operator("full_like")
def full_like(x: Tensor, fill_value: Tensor, dtype: str | None = None) -> Tensor:
    """`full` with the shape of `x`, and by default its dtype."""
    filled: Tensor = full(x.shape, fill_value, dtype or x.dtype)
    return filled


def _constant(shape: Shape, value: int, dtype: str) -> Tensor:
    return te.compute(require_sizes(shape), lambda *i: tir.const(value, dtype), "full")


@operator("zeros")
def zeros(shape: Shape, dtype: str = "float32") -> Tensor:
    """A tensor of zeros."""
    return _constant(shape, 0, dtype)


@operator("ones")
def ones(shape: Shape, dtype: str = "float32") -> Tensor:
    """A tensor of ones."""
    return _constant(shape, 1, dtype)


@operator("zeros_like")
def zeros_like(x: Tensor, dtype: str | None = None) -> Tensor:
    """Zeros in the shape of `x`, and by default its dtype."""
    return _constant(x.shape, 0, dtype or x.dtype)


@operator("ones_like")
def ones_like(x: Tensor, dtype: str | None = None) -> Tensor:
    """Ones in the shape of `x`, and by default its dtype."""
    return _constant(x.shape, 1, dtype or x.dtype)


@operator("eye")
def eye(n: Dim, m: Dim | None = None, k: Dim = 0, dtype: str = "float32") -> Tensor:
    """An `n` by `m` matrix with ones on the diagonal `k` places above the main one."""
    shape = require_sizes((n, n if m is None else m))
    return te.compute(shape, lambda i, j: tir.cast(sym.equal(i + k, j), dtype), "eye")


@operator("eye_like")
def eye_like(x: Tensor, k: Dim = 0, dtype: str | None = None) -> Tensor:
    """`eye` with the shape of the matrix `x`, and by default its dtype."""
    require_rank(x, 2, "the operand")
    return eye.body(*x.shape, k, dtype or x.dtype)


def _range_length(start: Dim | float, end: Dim | float, step: Dim | float) -> Dim:
    numbers = (start, end, step)
    fractional = [x for x in numbers if isinstance(x, float)]
    if not all(map(math.isfinite, fractional)):
        raise IRError(f"the range {numbers} is not finite")
    te.require(step != 0, "the step is 0")
    if fractional and not any(isinstance(x, sym.SymInt) for x in numbers):
        return max(math.ceil((float(end) - float(start)) / float(step)), 0)
    # With symbols, count in the unit that makes every number whole, reading 0.1 as a tenth.
    unit = math.lcm(*(Fraction(str(x)).denominator for x in fractional))
    if unit > 2**31:
        raise IRError(f"beside symbols, the numbers of the range {numbers} may have at most 9 decimals")
    first, stop, stride = (
        int(Fraction(str(x)) * unit) if isinstance(x, float) else x * unit for x in numbers
    )
    if isinstance(stride, int):
        return sym.maximum(sym.ceildiv((stop - first) * (1 if stride > 0 else -1), abs(stride)), 0)
    return sym.maximum(-((first - stop) // stride), 0)


@operator("arange")
def arange(
    start: Dim | float, end: Dim | float | None = None, step: Dim | float = 1, dtype: str | None = None
) -> Tensor:
    """The numbers from `start` up to `end`, or from 0 up to `start`: int64, or float32 if any is a float."""
    first, stop = (0, start) if end is None else (start, end)
    exact = not any(isinstance(x, float) for x in (first, stop, step))
    wide = "int64" if exact else "float64"
    return te.compute(
        (_range_length(first, stop, step),),
        lambda i: tir.cast(i.astype(wide) * step + first, dtype or ("int64" if exact else "float32")),
        "arange",
    )


@operator("hamming_window")
def hamming_window(
    window_size: Dim, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, dtype: str = "float32"
) -> Tensor:
    """`alpha - beta * cos(angle)` over one turn, which stops a step short of the end if `periodic`."""
    steps = tir.cast(window_size - (not periodic), "float64")

    def element(i: sym.Var) -> tir.Expr:
        value = alpha - tir.cos(i.astype("float64") * math.tau / steps) * beta
        return tir.select(sym.equal(window_size, 1), 1, value).astype(dtype)

    return te.compute(require_sizes((window_size,)), element, "hamming_window")


def _triangle(x: Tensor, k: Dim, side: int) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"it needs at least 2 dimensions, not {x.ndim}")
    zero = tir.const(0, x.dtype)
    k = max(min(k, 2**62), -(2**62)) if isinstance(k, int) else k  # so that the comparison cannot overflow
    return te.compute(x.shape, lambda *i: tir.select((i[-1] - i[-2] - k) * side >= 0, x[i], zero), "triangle")


@operator("tril")
def tril(x: Tensor, k: Dim = 0) -> Tensor:
    """Zero what lies above the diagonal `k` of the last two dimensions."""
    return _triangle(x, k, -1)


@operator("triu")
def triu(x: Tensor, k: Dim = 0) -> Tensor:
    """Zero what lies below the diagonal `k` of the last two dimensions."""
    return _triangle(x, k, 1)


@operator("one_hot")
def one_hot(
    indices: Tensor, on_value: float, off_value: float, depth: Dim, axis: int = -1, dtype: str | None = None
) -> Tensor:
    """Along a new `axis` of size `depth`, `on_value` at each index and `off_value` elsewhere.

    An index that is negative or too large matches no position.
    """
    require_indices(indices, 1, "one_hot")
    axis = normalize_axis(axis, indices.ndim + 1)
    on, off = (
        tir.cast(value, dtype or tir.ops.common_dtype(on_value, off_value)) for value in (on_value, off_value)
    )
    return te.compute(
        require_sizes((*indices.shape[:axis], depth, *indices.shape[axis:])),
        lambda *i: tir.select(indices[replace_at(i, axis)].astype("int64") == i[axis], on, off),
        "one_hot",
    )
