"""Operators that create, rearrange, gather and scatter."""

import numpy as np
import torch

from relax import op
from tests.op.cases.table import case, floats, given, indices, ints, size, torch_case

MATRIX = floats("n", "m")
CUBE = floats("n", "m", "k")
SLICES = [(1, None, 1), (-3, 100, 2), (None, None, -1), (5, -9, -3), (4, 2, 1)]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "mean": "mean", "max": "amax", "min": "amin"}


def written(x, where, values, combine=None):
    result = x.copy()
    if combine:
        combine.at(result, where, values)
    else:
        result[where] = values
    return result


def reversed_prefixes(x, lengths):
    return np.array(
        [[*row[:length][::-1], *row[length:]] for row, length in zip(x, lengths)], x.dtype
    ).reshape(x.shape)


def ranges(arange, n):
    return [
        arange(n),
        arange(n, -3, -2),
        arange(2, n + 9, n + 1),
        arange(0.5, n, 0.25),
        arange(1.0, 2.0, 0.3),
    ]


CASES = [
    case(
        "full",
        lambda x: [
            op.full((size(x, 1), 2), 0.1, "float64"),
            op.full((2,), 2**60 + 1, "int64"),
            op.full((2,), size(x, 0), "int64"),
            op.full_like(x, 3),
            op.zeros(x.ty.dims, "int8"),
            op.ones(x.ty.dims, "bool"),
            op.zeros_like(x),
            op.ones_like(x, "uint8"),
        ],
        lambda x: [
            np.full((x.shape[1], 2), 0.1),
            np.full(2, 2**60 + 1),
            np.full(2, len(x)),
            np.full_like(x, 3),
            np.zeros(x.shape, "int8"),
            np.ones(x.shape, "bool"),
            np.zeros_like(x),
            np.ones_like(x, "uint8"),
        ],
        MATRIX,
        tolerance=0,
    ),
    case(
        "arange",
        lambda x: ranges(op.arange, size(x, 0)),
        lambda x: [r.astype("float32") if r.dtype.kind == "f" else r for r in ranges(np.arange, len(x))],
        floats("n"),
    ),
    case(
        "eye",
        lambda x: [op.eye(size(x, 0)), op.eye_like(x, -1, "int32")],
        lambda x: [np.eye(len(x), dtype="float32"), np.eye(*x.shape, -1, "int32")],
        MATRIX,
    ),
    torch_case(
        "hamming_window",
        lambda x: [op.hamming_window(size(x, 0), periodic) for periodic in (True, False)],
        lambda x: [torch.hamming_window(len(x), periodic) for periodic in (True, False)],
        floats("m"),
    ),
    case(
        "triangles",
        lambda x: [op.tril(x, -1), op.triu(x, size(x, 0))],
        lambda x: [np.tril(x, -1), np.triu(x, len(x))],
        CUBE,
    ),
    case(
        "one_hot",
        lambda i: op.one_hot(i, 2.5, -1, 4, axis=1),
        lambda i: np.where(i[:, None] == np.arange(4)[:, None], np.float32(2.5), np.float32(-1)),
        ints("n", "k", low=-1, high=4),
    ),
    case(
        "reshape",
        lambda x: [
            op.reshape(x, (size(x, 2), size(x, 0) * size(x, 1))),
            op.flatten(x),
            op.nn.batch_flatten(x),
        ],
        lambda x: [
            x.reshape(x.shape[2], len(x) * x.shape[1]),
            x.ravel(),
            x.reshape(len(x), np.prod(x.shape[1:])),
        ],
        CUBE,
    ),
    case("permute_dims", lambda x: op.permute_dims(x, (2, 0, 1)), lambda x: x.transpose(2, 0, 1), CUBE),
    case("squeeze", lambda x: op.squeeze(op.expand_dims(x, (0, -1)), 0), lambda x: x[..., None], MATRIX),
    case(
        "broadcast_to",
        lambda x: op.broadcast_to(x, (2, size(x, 0), 5)),
        lambda x: np.broadcast_to(x, (2, len(x), 5)),
        floats("n", 1),
    ),
    case(
        "concat",
        lambda a, b: [op.concat([a, b, a], 1), op.stack([a, a], -2)],
        lambda a, b: [np.concatenate([a, b, a], 1), np.stack([a, a], -2)],
        MATRIX,
        floats("n", "k"),
    ),
    case("split", lambda x: op.split(x, [2, 5], 1), lambda x: np.split(x, [2, 5], 1), MATRIX),
    case(
        "repeat",
        lambda x: [op.repeat(x, 3, 0), op.repeat(x, size(x, 0)), op.tile(x, (2, 1, 3)), op.tile(x, 2)],
        lambda x: [x.repeat(3, 0), x.repeat(len(x)), np.tile(x, (2, 1, 3)), np.tile(x, 2)],
        floats("k", "n"),
    ),
    case("flip", lambda x: [op.flip(x, 1), op.flip(x)], lambda x: [np.flip(x, 1), np.flip(x)], CUBE),
    case("meshgrid", lambda *v: op.meshgrid(v, "xy"), np.meshgrid, floats("n"), floats("k"), floats(2)),
    case(
        "layout_transform",
        lambda x: [
            op.layout_transform(x, lambda n, c, w: (n, c // 4, w, c % 4), pad_value=7),
            op.layout_transform(x, lambda n, c, w: (w, n * 6 + c)),
            op.layout_transform(x, "NCW", "CWN"),
        ],
        lambda x: [
            np.pad(x, ((0, 0), (0, 2), (0, 0)), constant_values=7)
            .reshape(len(x), 2, 4, x.shape[2])
            .swapaxes(2, 3),
            x.reshape(len(x) * 6, x.shape[2]).T,
            x.transpose(1, 2, 0),
        ],
        floats("n", 6, "k"),
    ),
    case(
        "strided_slice",
        lambda x: [op.strided_slice(x, [1], [a], [b], [step]) for a, b, step in SLICES],
        lambda x: [x[:, a:b:step] for a, b, step in SLICES],
        MATRIX,
    ),
    case(
        "dynamic_strided_slice",
        op.dynamic_strided_slice,
        lambda x, *bounds: x[tuple(map(slice, *bounds))],
        CUBE,
        given([1, -2, -(2**63)], "int64"),
        given([2**63 - 1, -30, 2], "int64"),
        given([2, -3, 1], "int64"),
    ),
    case(
        "take",
        lambda x, i: op.take(x, i, 1),
        lambda x, i: x[:, i],
        MATRIX,
        indices("k", 2, into="m"),
        empty="nk",
    ),
    case(
        "take_modes",
        lambda x, i: [op.take(x, i, mode=mode) for mode in ("clip", "wrap")],
        lambda x, i: [x.take(i, mode=mode) for mode in ("clip", "wrap")],
        floats("k", 2),
        ints("m"),
        empty="m",
    ),
    case(
        "gather_elements",
        lambda x, i: op.gather_elements(x, i, -1),
        lambda x, i: np.take_along_axis(x, i, -1),
        MATRIX,
        indices("n", "k", into="m"),
        empty="nk",
    ),
    case(
        "gather_nd",
        lambda x, i: op.gather_nd(x, i, batch_dims=1),
        lambda x, i: x[np.arange(len(x))[:, None], i[..., 0], i[..., 1]],
        floats("n", "m", 3, 2),
        indices("n", "k", 2, into=["m", 3]),
        empty="nk",
    ),
    case(
        "index_tensor",
        lambda x, i, j: op.index_tensor(x, [i, j]),
        lambda x, i, j: x[i, j],
        CUBE,
        indices(3, 1, into="n"),
        indices("k", into="m"),
        empty="k",
    ),
    case(
        "reverse_sequence", op.reverse_sequence, reversed_prefixes, floats("n", 5), ints("n", low=0, high=5)
    ),
    torch_case(
        "scatter_elements",
        lambda x, i, u: [op.scatter_elements(x, i, u, 1, name) for name in ("update", *TORCH_REDUCTIONS)],
        lambda x, i, u: [
            x.scatter(1, i, u),
            *[x.scatter_reduce(1, i, u, name) for name in TORCH_REDUCTIONS.values()],
        ],
        MATRIX,
        indices("n", "k", into="m", negative=False),
        floats("n", "k"),
        empty="nk",
    ),
    case(
        "scatter_nd",
        lambda x, i, u: [op.scatter_nd(x, i, u, name) for name in ("update", *UFUNCS)],
        lambda x, i, u: [written(x, tuple(i.T), u, combine) for combine in (None, *UFUNCS.values())],
        floats("n", 2, "k"),
        indices("m", 2, into=["n", 2]),
        floats("m", "k"),
        empty="mk",
    ),
    case(
        "index_put",
        lambda x, i, u: [op.index_put(x, [i], u, accumulate) for accumulate in (False, True)],
        lambda x, i, u: [written(x, i, u), written(x, i, np.broadcast_to(u, (len(i), 5, 13)), np.add)],
        floats(2, 5, 13),
        indices("k", into=2),
        floats(13),
    ),
    case(
        "slice_scatter",
        lambda x, u: [op.slice_scatter(x, u, a, b, step, 1) for a, b, step in SLICES],
        lambda x, u: [written(x, np.s_[:, a:b:step], u) for a, b, step in SLICES],
        MATRIX,
        floats("n", 1),
    ),
]
