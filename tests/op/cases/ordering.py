"""Searching, sorting and sets."""

import numpy as np
import torch

from relax import op
from tests.op.cases.table import Input, bools, case, floats, indices, ints, size, specials, torch_case

TOPS = [(0, True), (1, False), (6, True), (5, False)]


def in_order_of_appearance(x, axis=None):
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    seen = np.argsort(first)
    return values.take(seen, axis), first[seen], np.argsort(seen)[inverse.ravel()], counts[seen]


def stable_top(x, k, largest):
    values, order = torch.sort(x, dim=-1, descending=largest, stable=True)
    return [values[:, :k], order[:, :k].int()]


CASES = [
    case(
        "argmax",
        lambda x: [op.argmax(x, 1), op.argmin(x, -1, True), op.argmax(x, 1, select_last_index=True)],
        lambda x: [x.argmax(1), x.argmin(-1, keepdims=True), x.shape[1] - 1 - x[:, ::-1].argmax(1)],
        specials("m", "k"),
        empty="m",
    ),
    case(
        "argmax_flat",
        lambda x: [op.argmax(x), op.argmin(x, keepdims=True)],
        lambda x: [x.argmax(), x.argmin(keepdims=True)],
        ints("n", "m", low=2**60, high=2**60 + 50, dtype="int64"),
        empty="",
    ),
    case(
        "bucketize",
        lambda x, edges: [op.bucketize(x, edges), op.bucketize(x, edges, out_int32=True, right=True)],
        lambda x, edges: [edges.searchsorted(x), edges.searchsorted(x, "right").astype("int32")],
        specials("m"),
        Input(("n",), "float32", lambda rng, shape, _: np.sort(rng.integers(-4, 4, shape)) / 2),
    ),
    case(
        "multinomial_from_uniform",
        op.multinomial_from_uniform,
        lambda p, u, rows: (p.cumsum(1)[rows[:, 0]] <= u).sum(1, keepdims=True),
        Input((3, "n"), "float32", lambda rng, shape, _: rng.dirichlet(np.ones(shape[1]), 3)),
        floats("m", 1, low=0, high=0.999),
        indices("m", 1, into=3),
        empty="m",
    ),
    case("sort", lambda x: op.sort(x, 0), lambda x: np.sort(x, 0), floats("m", "k")),
    torch_case(
        "argsort",
        lambda x: [op.argsort(x), op.argsort(x, descending=True, dtype="int64")],
        lambda x: [x.argsort(stable=True).int(), x.argsort(descending=True, stable=True)],
        specials("k", "m"),
    ),
    torch_case(
        "topk", lambda x: op.topk(x, 3), lambda x: stable_top(x, 3, True), floats(2, "m"), least=2, empty=""
    ),
    torch_case(
        "topk_of_symbolic_k",
        lambda x: op.topk(x, size(x, 1) // 3, largest=False),
        lambda x: stable_top(x, x.shape[1] // 3, False),
        ints("k", "m"),
    ),
    torch_case(
        "topk_of_ties_and_nans",
        lambda x: [op.topk(x, k, largest=largest)[field] for k, largest in TOPS for field in (0, 1)],
        lambda x: [field for k, largest in TOPS for field in stable_top(x, k, largest)],
        specials("k", "m"),
        least=5,
        empty="k",
    ),
    torch_case("median", lambda x: op.median(x, 1), lambda x: list(x.median(1)), floats("k", "m"), empty="k"),
    torch_case("median_of_all", op.median, torch.median, specials("k", 2), empty=""),
    case("nonzero", op.nonzero, lambda x: np.array(x.nonzero()), bools("n", 2, "k")),
    case("nonzero_floats", op.nonzero, lambda x: np.array(x.nonzero()), specials("m")),
    case("unique", op.unique, np.unique, specials("m")),
    case(
        "unique_unsorted",
        lambda x: op.unique(x, False, True, True, True),
        in_order_of_appearance,
        ints("n", "k"),
    ),
    case(
        "unique_columns",
        lambda x: op.unique(x, True, True, True, True, axis=1),
        lambda x: np.unique(x, True, True, True, axis=1),
        ints("k", "m", low=0, high=1),
        empty="m",
    ),
]
