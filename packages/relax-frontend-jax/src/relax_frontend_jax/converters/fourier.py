"""Fourier transforms over the last axes. `complex_numbers` has made each complex tensor two real ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from relax import ir, op
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node
from relax_frontend_jax.tensors import permuted


def _along(transform: Any, signal: ir.Expr, axes: Iterable[int]) -> ir.Expr:
    """Transform each of `axes` in turn. Our operators work on the axis before that of the two parts."""
    for axis in axes:
        swap = list(range(len(signal.shape)))
        swap[axis], swap[-2] = swap[-2], swap[axis]
        signal = permuted(transform(permuted(signal, swap)), swap)
    return signal


@converts("fft")
def _fft(importer: Importer, node: Node, *operands: Imported) -> Any:
    kind, lengths = node.attrs["fft_type"], node.attrs["fft_length"]
    parts = importer.of_one_shape(operands)
    axes = range(len(parts[0].shape))[-len(lengths) :]
    # Of a real signal's axes, only the last is transformed as real, and keeps half of its coefficients.
    if kind == "IRFFT":
        return op.irfft(_along(op.ifft, op.stack(parts, -1), axes[:-1]), lengths[-1])
    if kind == "RFFT":
        spectrum = _along(op.fft, op.rfft(parts[0]), axes[:-1])
    else:
        spectrum = _along(op.fft if kind == "FFT" else op.ifft, op.stack(parts, -1), axes)
    return [op.squeeze(part, -1) for part in importer.builder.emit(op.split(spectrum, 2, -1))]
