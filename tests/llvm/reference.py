"""Plain numpy in float64, which shares nothing with the operators' definitions."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import relax


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def compiled(params, result, target="llvm"):
    return relax.compile(relax.Function(params, result), target)


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def windows(x, size, stride, pad, dilation=1, fill=0):
    """(n, c, h, w) as (n, c, oh, ow, kh, kw)."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    span = (size - 1) * dilation + 1
    return sliding_window_view(padded, (span, span), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]


def conv2d(x, w, stride=1, pad=0, dilation=1, groups=1):
    patches = windows(x, w.shape[-1], stride, pad, dilation)
    parts = zip(np.split(patches, groups, 1), np.split(w.astype(np.float64), groups))
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", a, b, optimize=True) for a, b in parts], 1)


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
        return powers / powers.sum(-1, keepdims=True)


def attention(q, k, v, bias=0.0, nan_to_zero=False):
    k, v = (np.repeat(x.astype(np.float64), q.shape[2] // x.shape[2], 2) for x in (k, v))
    weights = softmax(np.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(q.shape[-1]) + bias)
    return np.einsum("bhij,bjhe->bihe", np.nan_to_num(weights) if nan_to_zero else weights, v)
