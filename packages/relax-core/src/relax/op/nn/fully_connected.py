"""Fully connected layers."""

from relax import sym
from relax.op.definition import operator, require_equal, require_rank, same_dtype
from relax.op.linear_algebra import linear
from relax.op.manipulation import reshape
from relax.op.nn.normalization import along
from relax.sym import Dim
from relax.te import Tensor


@operator("nn.dense")
def dense(data: Tensor, weight: Tensor, units: Dim | None = None, out_dtype: str | None = None) -> Tensor:
    """`data @ weight.T`, where `weight` is (units, features)."""
    require_rank(weight, 2, "the weight")
    if units is not None:
        require_equal(weight.shape[0], units, "the rows of the weight and units")
    return linear(data, weight, out_dtype=out_dtype)


@operator("nn.bias_add")
def bias_add(data: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """Add the vector `bias` along `axis`."""
    same_dtype(data, bias)
    require_rank(bias, 1, "the bias")
    return data + along(bias, axis, data)


@operator("nn.batch_flatten")
def batch_flatten(data: Tensor) -> Tensor:
    """Join all dimensions but the first."""
    return reshape(data, (*data.shape[:1], sym.product(data.shape[1:])))
