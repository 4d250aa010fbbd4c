"""Plain numpy versions of what numpy lacks. They share nothing with the operators' definitions."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from relax.testing.cases import Array


def erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[x.dtype])(x))


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def standardized(x: Array, epsilon: float = 1e-5) -> Array:
    return np.asarray((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon))


def windows(image: Array, size: int, stride: int, padding: int, fill: float) -> Array:
    """The square windows of an NCHW image, as two further axes."""
    padded = np.pad(image, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


def conv2d(image: Array, weight: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
    patches = np.split(windows(image, weight.shape[2], stride, padding, 0), groups, axis=1)
    parts = [np.einsum("nchwij,ocij->nohw", x, w) for x, w in zip(patches, np.split(weight, groups))]
    return np.concatenate(parts, axis=1)


def max_pool2d(image: Array, size: int, stride: int, padding: int) -> Array:
    return np.asarray(windows(image, size, stride, padding, -np.inf).max((4, 5)))


def causal_attention(query: Array, key: Array, value: Array) -> Array:
    """On operands of shape (batch, length, heads, depth)."""
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(query.shape[-1])
    visible = np.tri(*scores.shape[2:], dtype=np.bool_)
    return np.asarray(np.einsum("bhqk,bkhd->bqhd", softmax(np.where(visible, scores, -np.inf)), value))
