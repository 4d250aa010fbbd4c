"""Running sums and products."""

from relax import dtypes, te, tir
from relax.op.definition import operator
from relax.op.elementwise import narrowed
from relax.op.manipulation import axis_or_flat, replace_at
from relax.te import Tensor


def _scan(
    kind: str, data: Tensor, axis: int | None, dtype: str | None, exclusive: bool, reverse: bool
) -> Tensor:
    x, along = axis_or_flat(data, axis)
    result = dtypes.canonical(dtype or ("int64" if x.dtype == "bool" else x.dtype))
    size, wide = x.shape[along], dtypes.arithmetic(result)
    # A running sum of float16 soon leaves its range, and what reads it may bring it back.
    stored = wide if result == "float16" else result
    x = x.astype(wide) if x.dtype == result == "float16" else x

    def write(builder: tir.Builder, out: Tensor) -> None:
        with builder.parallel(replace_at(x.shape, along)) as row:
            running = builder.declare(tir.identity(kind, wide), "running")
            with builder.loop(size) as step:
                at = (*row[:along], size - 1 - step if reverse else step, *row[along:])
                if exclusive:
                    builder.store(out, at, running)
                builder.assign(running, tir.combine(kind, running, x[at].astype(wide)))
                if not exclusive:
                    builder.store(out, at, running)

    return narrowed(te.extern([(x.shape, stored)], write, f"cum{kind}")[0], result)


@operator("cumsum")
def cumsum(
    data: Tensor,
    axis: int | None = None,
    dtype: str | None = None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor. Booleans are counted as int64.

    If `exclusive`, each sum stops short of its own element. With `reverse`, it runs from the end.
    """
    return _scan("sum", data, axis, dtype, exclusive, reverse)


@operator("cumprod")
def cumprod(
    data: Tensor,
    axis: int | None = None,
    dtype: str | None = None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """The running product, with the options of `cumsum`."""
    return _scan("prod", data, axis, dtype, exclusive, reverse)
