"""Elementwise operators, reductions, scans, products and quantisation."""

import numpy as np
import torch

from relax import const, op
from relax.formats import q4_0_blocks
from tests.op.cases.table import bools, case, floats, given, ints, specials, torch_case

MATRIX = floats("n", "m")
CUBE = floats("n", "m", "k")
ON_FLOATS = "abs negative sign square floor ceil round trunc isnan isinf isfinite logical_not"
SMOOTH = "exp expm1 erf sin cos tan atan sinh cosh tanh asinh sigmoid"
PARTIAL = {"sqrt rsqrt log log2 log10 log1p": (0.1, 9), "asin acos atanh": (-0.9, 0.9), "acosh": (1.1, 9)}
COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"
NUMPY_NAMES = {"mod": "fmod", "floor_mod": "mod", "log_add_exp": "logaddexp", "variance": "var"}

LEVELS, SCALES = (np.arange(192) * 7 % 16 - 8).reshape(3, 2, 32), np.float32([[1, -2], [3, 4], [0, 6]]) / 8
WEIGHTS = (LEVELS * SCALES[..., None]).reshape(3, 64).astype(np.float32)


def each(names, *inputs, library=np, label="", **options):
    """One case for several operators that have the same name in `library`."""
    listed = names.split()
    return (case if library is np else torch_case)(
        f"{listed[0]}_to_{listed[-1]}{label}",
        lambda *xs: [getattr(op, name)(*xs) for name in listed],
        lambda *xs: [getattr(library, NUMPY_NAMES.get(name, name))(*xs) for name in listed],
        *inputs,
        **options,
    )


def reductions(names, axis, keepdims, x=CUBE, **options):
    listed = names.split()
    return case(
        f"{listed[0]}_{x.dtype}_over_{axis}",
        lambda x: [getattr(op, name)(x, axis, keepdims) for name in listed],
        lambda x: [
            getattr(np, NUMPY_NAMES.get(f, f))(x, axis, keepdims=keepdims).astype(x.dtype) for f in listed
        ],
        x,
        **options,
    )


def einsum(subscripts, *shapes):
    return case(
        f"einsum {subscripts}",
        lambda *xs: op.einsum(xs, subscripts),
        lambda *xs: np.einsum(subscripts, *xs),
        *[floats(*shape) for shape in shapes],
    )


def fourier(x):
    return [op.fft(x), op.ifft(x), op.rfft(x), op.irfft(x, 7)]


def numpy_fourier(x):
    z = x[..., 0] + 1j * x[..., 1]
    spectra = [np.fft.fft(z), np.fft.ifft(z), np.fft.rfft(x)]
    return [*(np.stack([s.real, s.imag], -1) for s in spectra), np.fft.irfft(z, 7)]


def quantized(x, scale, zero, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(x / scale).astype(np.float64) + zero, limits.min, limits.max).astype(dtype)


def four_bit_product(x, weight, scales):
    fields = np.stack([weight & 15, weight >> 4], -1).reshape(len(weight), 2, 16).astype("float32")
    return x @ ((fields - 8) * scales[..., None]).reshape(len(weight), 32).T


CASES = [
    each(ON_FLOATS, MATRIX),
    each(ON_FLOATS, specials("n", "m"), label="_special"),
    each("abs negative sign square bitwise_not", ints("m")),
    each(SMOOTH, floats("n", "m", low=-1.4, high=1.4), library=torch),
    each(" ".join([SMOOTH, *PARTIAL]), specials("m"), library=torch),
    *[
        each(names, floats("m", low=a, high=b), library=torch, label="_inside")
        for names, (a, b) in PARTIAL.items()
    ],
    each("add subtract multiply maximum minimum atan2 log_add_exp", floats("n", 1, "m"), floats("k", 1)),
    each("divide floor_divide mod floor_mod power", floats("n", "m", low=0.5), floats("m", low=0.5)),
    each(f"add divide maximum minimum log_add_exp {COMPARISONS}", specials("n", "m"), specials("n", "m")),
    each("atan2 floor_divide mod floor_mod power", specials("m", 1), specials("m")),
    each("floor_divide mod floor_mod", ints("n", "m"), ints("m", low=1), label="_positive"),
    each("floor_divide mod floor_mod", ints("n", "m"), ints("m", high=-1), label="_negative"),
    each("bitwise_and bitwise_or bitwise_xor", ints("n", "m"), ints("m")),
    each("left_shift right_shift", ints("m"), ints("m", low=0, high=40)),
    each("add multiply maximum less", *[ints("m", low=2**60, high=2**62, dtype="int64")] * 2),
    each("add multiply divide", *[floats("m", low=1, dtype="float16")] * 2, tolerance=1e-3),
    case(
        "integer_divide", op.divide, lambda a, b: np.trunc(a / b).astype(a.dtype), ints("m"), ints("m", low=1)
    ),
    case("where", op.where, np.where, bools("n", 1), floats("m"), floats()),
    case("clip", lambda x, t: op.clip(x, -1, t), lambda x, t: np.clip(x, -1, t), MATRIX, given(0.5)),
    case("ewise_fma", op.ewise_fma, lambda a, b, c: a * b + c, MATRIX, MATRIX, MATRIX),
    case(
        "masked_fill",
        lambda x, m: op.masked_fill(x, m, -3),
        lambda x, m: np.where(m, -3, x),
        MATRIX,
        bools("m"),
    ),
    case(
        "astype",
        lambda x: [
            op.astype(x, "int8"),
            op.astype(x, "bool"),
            op.wrap_param(x, "float64"),
            op.narrowed(x, "float16"),
        ],
        lambda x: [x.astype("int8"), x.astype("bool"), x.astype("float64"), x.astype("float16")],
        MATRIX,
    ),
    reductions("sum prod", (0, 2), False),
    reductions("sum prod", None, True, ints("n", "k")),
    reductions("mean variance std", -2, True, least=1, empty="nk"),
    reductions("mean", 1, False, ints("n", "m", low=100, high=127, dtype="int8"), empty="n"),
    reductions("max min", 1, False, empty="nk"),
    reductions("min max", -1, False, specials("m", "k"), empty="m"),
    case(
        "collapse_sum",
        lambda x, y: [op.collapse_sum_like(x, y), op.collapse_sum_to(x, ())],
        lambda x, y: [x.sum(0).sum(1, keepdims=True), x.sum()],
        CUBE,
        floats("m", 1),
    ),
    case("cumsum", lambda x: [op.cumsum(x, 1), op.cumsum(x)], lambda x: [x.cumsum(1), x.cumsum()], CUBE),
    case("cumprod", lambda x: op.cumprod(x, 0), lambda x: x.cumprod(0), MATRIX),
    case(
        "cumsum_exclusive_reverse",
        lambda x: op.cumsum(x, -1, exclusive=True, reverse=True),
        lambda x: x[:, ::-1].cumsum(1)[:, ::-1] - x,
        MATRIX,
    ),
    case("cumsum_counts", op.cumsum, np.cumsum, bools("m")),
    case("matmul", op.matmul, np.matmul, floats(2, 1, "n", "k"), floats(3, "k", "m")),
    case(
        "matmul_vectors",
        lambda a, v: [op.matmul(a, v), op.matmul(v, v), op.outer(v, v)],
        lambda a, v: [a @ v, v @ v, np.outer(v, v)],
        MATRIX,
        floats("m"),
    ),
    case(
        "matmul_int8",
        lambda a, b: op.matmul(a, b, out_dtype="int32"),
        lambda a, b: a.astype("int32") @ b,
        ints("n", "m", low=-128, high=127, dtype="int8"),
        ints("m", "k", low=0, high=255, dtype="uint8"),
    ),
    case(
        "quantized_matmul",
        op.nn.quantized_matmul,
        lambda a, b, a_zero, b_zero: (a.astype("int32") - a_zero) @ (b.astype("int32") - b_zero),
        ints("n", "m", low=0, high=255, dtype="uint8"),
        ints("m", "k", low=-128, high=127, dtype="int8"),
        given(200, "uint8"),
        ints("k", dtype="int8"),
    ),
    case(
        "matmul_nbits",
        lambda *xs: op.nn.matmul_nbits(*xs, block_size=16),
        four_bit_product,
        floats("n", 32),
        ints("m", 2, 8, low=0, high=255, dtype="uint8"),
        floats("m", 2, low=0, high=0.1),
    ),
    case(
        "packed_linear",
        lambda x: op.nn.packed_linear(x, q4_0_blocks(LEVELS, SCALES), "q4_0"),
        lambda x: x @ WEIGHTS[:, :50].T,
        floats("n", 50),
    ),
    case(
        "sparse_dense",
        lambda x, values: op.nn.sparse_dense(x, values, const([4, 0, 2]), const([0, 1, 1, 3])),
        lambda x, v: np.hstack([x[:, [4]] @ v[:1], np.zeros((len(x), 2), x.dtype), x[:, [0, 2]] @ v[1:]]),
        floats("n", 5),
        floats(3, 2),
    ),
    case(
        "packed_take",
        lambda rows: op.nn.packed_take(q4_0_blocks(LEVELS, SCALES), rows, "q4_0", width=50),
        lambda rows: WEIGHTS[rows, :50],
        ints("n", "m", low=-3, high=2),
    ),
    case(
        "scaled_linear",
        op.nn.scaled_linear,
        lambda x, levels, scales: x @ (levels * scales[:, None]).T,
        floats("n", "k"),
        ints("m", "k", low=-128, high=127, dtype="int8"),
        floats("m", low=0, high=0.1),
    ),
    case("linear", op.linear, lambda x, w, b: x @ w.T + b, floats("n", "k"), floats("m", "k"), floats("m")),
    einsum("bij,bjk->bki", (2, "n", "m"), (2, "m", "k")),
    einsum("...ii->...i", ("n", "m", "m")),
    einsum("ii", ("m", "m")),
    case("fourier", fourier, numpy_fourier, floats("n", 6, 2)),
    einsum("kj, ji", ("k", "m"), ("m", "n")),
    einsum("...a,...ab", (2, 1, "n"), (3, "n", "k")),
    einsum("ab,cd,bc,ae->d", ("n", "m"), ("k", 2), ("m", "k"), ("n", 3)),
    case(
        "quantize",
        lambda x, s, z: [op.quantize(x, s, z, 0, "uint8"), op.quantize(x, 1e-10, 0, out_dtype="int32")],
        lambda x, s, z: [quantized(x, s[:, None], z[:, None], "uint8"), quantized(x, 1e-10, 0, "int32")],
        MATRIX,
        floats("n", low=0.005, high=0.02),
        ints("n", low=100, high=150, dtype="uint8"),
    ),
    case(
        "dequantize_blocks",
        lambda x, s, z: op.dequantize(x, s, z, block_size=4),
        lambda x, s, z: (x.astype("float32") - z) * s.repeat(4, 1)[:, :7],
        ints("n", 7, low=-128, high=127, dtype="int8"),
        floats("n", 2),
        given(100, "int8"),
    ),
]
