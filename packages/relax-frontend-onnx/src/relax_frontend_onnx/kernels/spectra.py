"""The Fourier transform, and the mel filter bank."""

import math

from relax import dtypes, sym, te, tir
from relax.op.definition import Shape, float_dtype, operator, require_equal, require_rank
from relax.sym import Dim
from relax.te import Tensor


def _least_factor(builder: tir.Builder, number: tir.Expr) -> tir.Expr:
    factor = builder.declare(tir.const(2), "factor")
    with builder.repeat_while(number % factor != 0):
        builder.assign(factor, tir.select(factor * factor > number, number, factor + 1))
    return factor


@operator("onnx.fourier")
def fourier(x: Tensor, inverse: bool = False) -> Tensor:
    """The unscaled transform along axis 1 of (before, length, after, 2), whose last axis is complex.

    It is Stockham's algorithm, with a pass for each prime factor of the length. Before a pass,
    `work[s * done + k]` is the `k`th coefficient of the `done` samples at `s`, `s + length / done` and so on.
    """
    require_rank(x, 4, "the signal")
    require_equal(x.shape[3], 2, "the parts of a complex number and 2")
    before, length, after, _ = x.shape
    turn = (2 if inverse else -2) * math.pi

    def root(k: Dim, part: Dim) -> tir.Expr:
        angle = tir.cast(k, "float64") * turn / length
        return tir.select(sym.equal(part, 0), tir.cos(angle), tir.sin(angle))

    roots = te.compute((length, 2), root, "roots")

    def write(builder: tir.Builder, out: Tensor, work: Tensor) -> None:
        with builder.parallel((before, after)) as (b, a):
            with builder.grid((length, 2)) as (k, part):
                builder.store(work, (b, a, 0, k, part), x[b, k, a, part])
            done, side = builder.declare(tir.const(1), "done"), builder.declare(tir.const(0), "side")
            with builder.repeat_while(done < length):
                radix = _least_factor(builder, builder.let(tir.as_expr(length // done)))
                groups = builder.let(length // (done * radix))
                with builder.grid((groups, radix, done)) as (s, high, low):
                    real, imaginary = (builder.declare(tir.const(0, "float64")) for _ in range(2))
                    step = builder.let((done * high + low) * groups)
                    power = builder.declare(tir.const(0), "power")
                    with builder.loop(radix) as q:
                        u, v = (work[b, a, side, (groups * q + s) * done + low, part] for part in (0, 1))
                        builder.assign(real, real + u * roots[power, 0] - v * roots[power, 1])
                        builder.assign(imaginary, imaginary + u * roots[power, 1] + v * roots[power, 0])
                        builder.assign(power, power + tir.select(power + step < length, step, step - length))
                    for part, value in enumerate((real, imaginary)):
                        builder.store(work, (b, a, 1 - side, (radix * s + high) * done + low, part), value)
                builder.assign(done, done * radix)
                builder.assign(side, 1 - side)
            with builder.grid((length, 2)) as (k, part):
                builder.store(out, (b, k, a, part), work[b, a, side, k, part])

    buffers = [(x.shape, dtypes.arithmetic(float_dtype(x))), ((before, after, 2, length, 2), "float64")]
    return te.extern(buffers, write, "fourier")[0]


@operator("onnx.mel_weights")
def mel_weights(shape: Shape, length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    """Triangular filters of equal width on the mel scale, as (frequencies, filters), in float64."""
    low, high = (tir.log1p(edge[()].astype("float64") / 700) for edge in (lowest, highest))

    def corner(k: Dim) -> tir.Expr:
        hertz = tir.expm1((high - low) / (shape[1] + 2) * k + low) * 700
        return tir.floor(hertz * (length[()] + 1) / rate[()])

    corners = te.compute([shape[1] + 2], corner, "corners")

    def weight(j: Dim, m: Dim) -> tir.Expr:
        at, left, peak, right = tir.cast(j, "float64"), corners[m], corners[m + 1], corners[m + 2]
        slope = tir.select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return tir.select(at == peak, 1, tir.select((at > left) & (at < right), slope, 0))

    return te.compute(shape, weight, "mel_weights")
