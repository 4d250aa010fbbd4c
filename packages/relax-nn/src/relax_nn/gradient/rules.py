"""Gradients of the operators that are loop programs, or whose derived gradient would be slower."""

from collections.abc import Callable
from typing import Any

from relax import ir, op, sym, te, tir
from relax.ir import Call, Expr
from relax.op import nn
from relax.op.authoring import Layout, Sliding, per_axis, spatial_axes
from relax_nn.emitting import emit_te
from relax_nn.gradient.kernels import pull_back
from relax_nn.gradient.registry import register_gradient

_Gradients = dict[str, Expr | None]


def _options(call: Call) -> dict[str, Any]:
    """The attributes of a call, with the defaults of those that it leaves out."""
    assert isinstance(call.op, ir.Op)
    return {**call.op.defaults, **call.attrs}


@register_gradient(op.grad.no_grad)
def _no_grad(call: Call, result: Expr, g: Expr) -> _Gradients:
    return {"x": None}


@register_gradient(nn.softmax)
def _softmax(call: Call, result: Expr, g: Expr) -> _Gradients:
    return {"data": result * (g - op.sum(g * result, _options(call)["axis"], keepdims=True))}


@register_gradient(nn.log_softmax)
def _log_softmax(call: Call, result: Expr, g: Expr) -> _Gradients:
    return {"data": g - op.exp(result) * op.sum(g, _options(call)["axis"], keepdims=True)}


def _mirrored(call: Call) -> tuple[Sliding, dict[str, Any]]:
    """The windows of a convolution or a transposed one, and the options of the other kind that undo it."""
    (data, weight), given = call.args, _options(call)
    space = spatial_axes(sum(map(str.isupper, given["data_layout"])) - 2)
    sizes, taps = (
        Layout(given[layout], others + space).logical_shape(te.placeholder(x.shape))[2:]
        for x, layout, others in ((data, "data_layout", "NC"), (weight, "kernel_layout", "OI"))
    )
    mirrored = {name: given[name] for name in ("strides", "padding", "dilation", "groups")} | {
        "data_layout": given["out_layout"] or given["data_layout"],
        "out_layout": given["data_layout"],
        "kernel_layout": given["kernel_layout"].translate(str.maketrans("IOio", "OIoi")),
        "out_dtype": data.dtype,
    }
    return Sliding.of(sizes, taps, given["strides"], given["padding"], given["dilation"]), mirrored


@register_gradient(nn.conv1d, nn.conv2d, nn.conv3d)
def _convolution(call: Call, result: Expr, g: Expr) -> _Gradients:
    """The gradient of the data is the transposed convolution of `g`. That of the weight is derived."""
    windows, options = _mirrored(call)
    with te.tracing():  # the call itself has checked that the windows fit
        last = windows.positions([n - 1 for n in windows.counts()], [n - 1 for n in windows.taps])
    # A stride may leave entries at the end that no window reads. They get a gradient of 0.
    unread = [padded - 1 - reached for padded, reached in zip(windows.padded, last)]
    transposed: Any = ir.Op.get(f"{call.op_name}_transpose")
    return {"data": transposed(g, call.args[1], output_padding=unread, **options)}


@register_gradient(nn.conv1d_transpose, nn.conv2d_transpose, nn.conv3d_transpose)
def _transposed_convolution(call: Call, result: Expr, g: Expr) -> _Gradients:
    windows, options = _mirrored(call)
    extra = per_axis(_options(call)["output_padding"], len(windows.sizes), "output_padding")
    options["padding"] = [*windows.before, *(n - sym.minimum(e, 0) for n, e in zip(windows.after, extra))]
    convolution: Any = ir.Op.get(str(call.op_name).removesuffix("_transpose"))

    def conv_transpose_gradient(data: te.Tensor, weight: te.Tensor, g: te.Tensor) -> list[te.Tensor]:
        # sum(g * transposed(data, weight)) = sum(data * convolution(g, weight)). So the convolution is the
        # gradient of the data, and the gradient of the weight is that of the convolution, given `data`.
        of_data = te.compute(data.shape, convolution(g, weight, **options))
        return [of_data, *pull_back([weight], {of_data: data}, {of_data: of_data})]

    return dict(zip(("data", "weight"), emit_te(conv_transpose_gradient, *call.args, g)))


@register_gradient(op.cumsum)
def _cumsum(call: Call, result: Expr, g: Expr) -> _Gradients:
    """Each element is in all the sums from it on, so its gradient is a running sum the other way."""
    (data,), given = call.args, _options(call)
    sums = op.cumsum(g, given["axis"], data.dtype, given["exclusive"], not given["reverse"])
    return {"data": op.reshape(sums, data.shape)}


def _cumprod_gradient(
    data: te.Tensor, g: te.Tensor, axis: int | None, exclusive: bool, reverse: bool
) -> te.Tensor:
    """The product before an element, times the weighted sum of the gradients after it.

    Dividing the result by the element would be simpler, but the element may be 0.
    """
    x = op.reshape(data, g.shape)
    along = (axis or 0) % x.ndim

    def write(builder: tir.Builder, out: te.Tensor) -> None:
        with builder.parallel(x.shape[:along] + x.shape[along + 1 :]) as row:
            later = builder.declare(tir.widen(tir.const(0, g.dtype)), "later")
            with builder.loop(x.shape[along]) as step:
                at = (*row[:along], step if reverse else x.shape[along] - 1 - step, *row[along:])
                builder.store(out, at, later if exclusive else later + g[at])
                builder.assign(later, later * x[at] + g[at] if exclusive else (later + g[at]) * x[at])

    (following,) = te.extern([(x.shape, x.dtype)], write, "following")
    return op.reshape(op.cumprod(x, along, exclusive=True, reverse=reverse) * following, data.shape)


@register_gradient(op.cumprod)
def _cumprod(call: Call, result: Expr, g: Expr) -> _Gradients:
    options = [_options(call)[name] for name in ("axis", "exclusive", "reverse")]
    return {"data": emit_te(_cumprod_gradient, call.args[0], g, *options)}


def _scattering(
    put: Callable[[Expr, Expr, str], Expr],
    get: Callable[[Expr], Expr],
    operands: tuple[Expr, Expr],
    reduction: str,
    result: Expr,
    g: Expr,
) -> tuple[Expr, Expr]:
    """The gradients of data and updates. `put(base, values, reduction)` scatters, and `get` gathers back."""
    data, updates = operands
    if reduction == "update":  # of several updates to one place, only the last counts
        turn = op.reshape(op.arange(sym.product(updates.shape)), updates.shape)
        # Scattering each update's number tells which one is last, and -1 is left where the data shows.
        last = put(op.full_like(data, -1, "int64"), turn, "update")
        return op.where(last < 0, g, 0), op.where(op.equal(get(last), turn), get(g), 0)
    if reduction in ("add", "mean"):
        share = g if reduction == "add" else g / put(op.ones_like(data), op.ones_like(updates), "add")
        return share, get(share)
    if reduction in ("max", "min"):  # the values that tie for the result share its gradient
        kept, won = (op.equal(a, b).astype(g.dtype) for a, b in ((data, result), (updates, get(result))))
        share = g / put(kept, won, "add")
        return share * kept, get(share) * won
    # For a product, count the zeros apart, so that the other factors can be had without dividing by one.
    data_zero, update_zero = (op.equal(x, 0).astype(g.dtype) for x in operands)
    zeros = put(data_zero, update_zero, "add")
    product = g * put(data + data_zero, updates + update_zero, "mul")
    return (
        op.where(zeros > data_zero, 0, product / (data + data_zero)),
        op.where(get(zeros) > update_zero, 0, get(product) / (updates + update_zero)),
    )


@register_gradient(op.scatter_elements)
def _scatter_elements(call: Call, result: Expr, g: Expr) -> _Gradients:
    (data, indices, updates), given = call.args, _options(call)
    rank = len(indices.shape)
    of_data, of_used = _scattering(
        lambda base, values, reduction: op.scatter_elements(base, indices, values, given["axis"], reduction),
        lambda x: op.gather_elements(x, indices, given["axis"]),
        (data, op.strided_slice(updates, range(rank), [0] * rank, indices.shape, assume_inbound=True)),
        given["reduction"],
        result,
        g,
    )
    unused = [(0, size - used) for size, used in zip(updates.shape, indices.shape)]
    return {"data": of_data, "updates": nn.pad(of_used, unused)}


def _scattering_slices(
    data: Expr, indices: Expr, updates: Expr, reduction: str, result: Expr, g: Expr
) -> tuple[Expr, Expr]:
    return _scattering(
        lambda base, values, reduction: op.scatter_nd(base, indices, values, reduction),
        lambda x: op.gather_nd(x, indices),
        (data, updates),
        reduction,
        result,
        g,
    )


@register_gradient(op.scatter_nd)
def _scatter_nd(call: Call, result: Expr, g: Expr) -> _Gradients:
    data, indices, updates = call.args
    of_data, of_updates = _scattering_slices(data, indices, updates, _options(call)["reduction"], result, g)
    return {"data": of_data, "updates": of_updates}


@register_gradient(op.index_put)
def _index_put(call: Call, result: Expr, g: Expr) -> _Gradients:
    """It is a `scatter_nd` whose indices and values are broadcast first."""
    data, indices, values = call.args
    selected = op.index_tensor(data, indices).shape
    lead = selected[: len(selected) - len(data.shape) + len(list(indices))]
    places = op.stack([op.broadcast_to(index.astype("int64"), lead) for index in indices], -1)
    reduction = "add" if _options(call)["accumulate"] else "update"
    of_data, of_updates = _scattering_slices(
        data, places, op.broadcast_to(values, selected), reduction, result, g
    )
    return {"data": of_data, "values": op.collapse_sum_like(of_updates, values)}
