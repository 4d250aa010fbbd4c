"""Norms. They work out 16-bit floats in float32, and take the variance around the mean."""

from collections.abc import Sequence

from relax import dtypes
from relax.op.definition import float_dtype, normalize_axes, operator
from relax.op.elementwise import rsqrt
from relax.op.manipulation import broadcast_to, expand_dims, permute_dims
from relax.op.statistics import mean
from relax.te import Tensor


def widened(x: Tensor) -> Tensor:
    return x.astype(dtypes.arithmetic(float_dtype(x)))


def along(weight: Tensor, axes: int | Sequence[int], data: Tensor) -> Tensor:
    """`weight`, whose dimensions are the `axes` of `data`, in a shape that broadcasts against it."""
    listed = normalize_axes(axes, data.ndim)
    full = broadcast_to(weight.astype(data.dtype), [data.shape[axis] for axis in listed])
    ordered = permute_dims(full, sorted(range(len(listed)), key=listed.__getitem__))
    return expand_dims(ordered, [axis for axis in range(data.ndim) if axis not in listed])


def standardize(x: Tensor, axes: int | Sequence[int], epsilon: float) -> Tensor:
    centred = x - mean(x, axes, keepdims=True)
    return centred * rsqrt(mean(centred * centred, axes, keepdims=True) + epsilon)


@operator("nn.layer_norm")
def layer_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    axes: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Bring `data` to mean 0 and variance 1 over `axes`, then scale by `gamma` and shift by `beta`."""
    y = standardize(widened(data), axes, epsilon)
    y = y * along(gamma, axes, y) if scale and gamma is not None else y
    y = y + along(beta, axes, y) if center and beta is not None else y
    return y.astype(data.dtype)


@operator("nn.rms_norm")
def rms_norm(
    data: Tensor, weight: Tensor | None, axes: int | Sequence[int] = -1, epsilon: float = 1e-5
) -> Tensor:
    """Scale `data` to unit root mean square over `axes`, then by `weight`."""
    x = widened(data)
    y = x * rsqrt(mean(x * x, axes, keepdims=True) + epsilon)
    return (y if weight is None else y * along(weight, axes, y)).astype(data.dtype)
