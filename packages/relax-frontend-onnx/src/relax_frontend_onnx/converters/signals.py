"""Fourier transforms and filter banks."""

from typing import Any

from relax import op, sym
from relax.errors import ShapeError
from relax.ir import Expr
from relax.sym import Dim
from relax_frontend_onnx.axes import around_axis, from_front, spread
from relax_frontend_onnx.element_types import dtype_of
from relax_frontend_onnx.kernels.spectra import fourier, mel_weights
from relax_frontend_onnx.node import Node
from relax_frontend_onnx.registry import converter
from relax_frontend_onnx.values import integers


def _complex(x: Expr, length: Dim) -> Any:
    """(before, samples, after, 1 or 2), cut or filled with zeros to `length` complex samples."""
    return op.nn.pad(x, [(0, 0), (0, length - x.shape[1]), (0, 0), (0, 2 - x.shape[3])])


def _first(x: Expr, count: Dim, axis: int = 1) -> Any:
    return op.strided_slice(x, [axis], [0], [count], assume_inbound=True)


def _require_parts(node: Node, x: Expr, *counts: int) -> None:
    message = f"the last dimension of {x.shape} must be {' or '.join(map(str, counts))}"
    node.require(sym.any_of(sym.equal(x.shape[-1], count) for count in counts), message)


def _whole_spectrum(half: Expr, length: Dim) -> Any:
    """The spectrum of a real signal from its first half: the rest are the conjugates, backwards."""
    k = op.arange(0, length, 1, "int64")
    mirrored = op.take(_complex(half, length // 2 + 1), op.minimum(k, integers(length) - k), 1)
    conjugated = op.logical_and(
        op.reshape(k > integers(length // 2), [length, 1, 1]), integers([0, 1], "bool")
    )
    return op.where(conjugated, -mirrored, mirrored)


@converter("DFT")
def dft(
    node: Node, x: Expr, dft_length: Expr | None, axis: Expr | None, *, inverse: int = 0, onesided: int = 0
) -> Any:
    *sizes, parts = x.shape
    chosen = (1 if node.opset < 20 else -2) if axis is None else node.integer(axis)
    (along,) = from_front(node, [chosen], len(x.shape))
    before, samples, after = around_axis(node, sizes, along)
    to_real = bool(inverse and onesided)
    _require_parts(node, x, *([2] if to_real else [1] if onesided else [1, 2]))
    length = 2 * (samples - 1) if to_real else samples
    length = length if dft_length is None else node.size(dft_length)
    node.require(length >= 1, "the length of the transform must be at least 1")
    rows = op.reshape(x, [before, samples, after, parts])
    y = fourier(_whole_spectrum(rows, length) if to_real else _complex(rows, length), bool(inverse))
    if inverse:
        y = y / integers(length).astype(y.dtype)
    if onesided:
        y = _first(y, 1, axis=3) if inverse else _first(y, length // 2 + 1)
    shape = node.builder.sizes(spread(node, [along], [y.shape[1]], sizes))
    return op.reshape(y.astype(x.dtype), [*shape, y.shape[3]])


@converter("STFT")
def stft(
    node: Node,
    signal: Expr,
    frame_step: Expr,
    window: Expr | None,
    frame_length: Expr | None,
    *,
    onesided: int = 1,
) -> Any:
    if len(signal.shape) == 2:  # as PyTorch exports a real signal
        signal = op.expand_dims(signal, 2)
    if len(signal.shape) != 3:
        raise ShapeError(f"the signal must be (batch, length, 1 or 2), not {signal.shape}")
    _require_parts(node, signal, *([1] if onesided else [1, 2]))
    (batch, samples, parts), step = signal.shape, node.size(frame_step)
    length = samples if window is None else sym.product(window.shape)
    length = length if frame_length is None else node.size(frame_length)
    node.require(sym.all_of([step >= 1, length >= 1, length <= samples]), "the frames do not fit the signal")
    count = (samples - length) // step + 1
    starts = op.reshape(op.arange(0, count, 1, "int64") * integers(step), [count, 1])
    frames = op.take(signal, starts + op.arange(0, length, 1, "int64"), 1)
    if window is not None:
        frames = frames * op.reshape(window, [length, 1])
    y = fourier(_complex(op.reshape(frames, [batch * count, length, 1, parts]), length))
    bins = length // 2 + 1 if onesided else length
    return op.reshape(_first(y, bins).astype(signal.dtype), [batch, count, bins, 2])


@converter("MelWeightMatrix")
def mel_weight_matrix(
    node: Node,
    filters: Expr,
    length: Expr,
    rate: Expr,
    lowest: Expr,
    highest: Expr,
    *,
    output_datatype: int = 1,
) -> Any:
    scalars = [op.reshape(x, ()) for x in (length, rate, lowest, highest)]
    return mel_weights([node.size(length) // 2 + 1, node.size(filters)], *scalars).astype(
        dtype_of(output_datatype)
    )
