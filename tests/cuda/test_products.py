"""Matrix products, convolution and attention, at sizes one past a tile."""

import numpy as np
import pytest

import relax
from relax import op
from relax.op import nn
from relax.testing import assert_close, references
from tests.cuda.harness import agree, noise

FEW = "-multiprocessors=4"
"""With so few, small problems get the large tiles."""


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_number_of_rows_chooses_the_tile(gpu, dtype):
    weight, bias = noise((264, 72), dtype), noise((72,), dtype)
    model = gpu.compile(
        lambda x: nn.relu(x @ relax.const(weight) + relax.const(bias)),
        ("m", 264),
        dtype=dtype,
        options="-multiprocessors=6",
    )
    for rows, phases in (
        (513, ["large"]),
        (129, ["medium"]),
        (33, ["small"]),
        (5, ["small", "map"]),
        (3, ["dot"]),
        (0, []),
    ):
        if dtype == "float16" and rows == 5:
            phases = ["small"]  # its steps are twice as deep, and so too few to split
        agree(model, lambda x: np.maximum(x @ weight.astype(float) + bias, 0), noise((rows, 264), dtype))
        gpu.assert_ran(*phases)
    assert ("mma.sync" in model.exe.source("assembly")) == (dtype == "float16")


@pytest.mark.parametrize(
    ("dtype", "flips"),
    [
        *(("float32", flips) for flips in ("a", "b")),
        *(("float16", flips) for flips in ("a", "b")),
        ("bfloat16", "ab"),
        ("float64", ""),
        ("int32", "b"),
    ],
)
def test_operands_in_either_order(gpu, dtype, flips):
    shapes = [(2, 24, 72) if "a" in flips else (2, 72, 24), (2, 40, 24) if "b" in flips else (2, 24, 40)]

    def product(transpose):
        return lambda a, b: (
            (transpose(a, [0, 2, 1]) if "a" in flips else a)
            @ (transpose(b, [0, 2, 1]) if "b" in flips else b)
        )

    model = gpu.compile(product(op.permute_dims), *shapes, dtype=dtype, options=FEW)
    agree(model, product(np.transpose), *(noise(shape, dtype, i) for i, shape in enumerate(shapes)))
    gpu.assert_ran("medium")
    assert "start_copy" in model.exe.source()


def test_odd_sizes_on_the_tensor_cores(gpu):
    model = gpu.compile(op.matmul, (5, "k"), ("k", 19), dtype="float16")
    for depth, phases in ((1031, ["small", "map"]), (1, ["small"]), (0, ["small"])):
        agree(model, np.matmul, noise((5, depth), "float16"), noise((depth, 19), "float16"))
        gpu.assert_ran(*phases)


def test_tf32_is_used_only_when_asked_for(gpu):
    a, b = noise((70, 36)), noise((36, 44))
    exact = a.astype(float) @ b
    errors = []
    for options in (FEW, "-tf32", "-tf32 -multiprocessors=1"):
        model = gpu.compile(op.matmul, a.shape, b.shape, options=options)
        errors.append(np.linalg.norm(model(a, b) - exact) / np.linalg.norm(exact))
        assert ("tf32" in model.exe.source("assembly")) == ("tf32" in options)
    assert errors[0] < 1e-6 < min(errors[1:]) <= max(errors[1:]) < 1e-3


def test_unaligned_weights_are_packed_and_the_originals_dropped(gpu):
    weight = noise((21, 35))
    model = gpu.compile(lambda x: x @ relax.const(weight), (5, 21))
    agree(model, lambda x: x @ weight, noise((5, 21)))
    assert [array.shape for array in model.exe.constants] == [(1, 21, 36)]


def test_padding_of_the_depth_hides_nothing_and_adds_no_nan(gpu):
    a, b = noise((3, 5)), noise((5, 4))
    a[0, 4], b[4, 1] = np.inf, np.nan
    agree(gpu.compile(op.matmul, a.shape, b.shape), np.matmul, a, b)


@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("float16", 1), ("float32", 2)])
def test_convolution_is_a_product(gpu, dtype, groups):
    weight, x = noise((48, 16 // groups, 3, 3), dtype), noise((2, 16, 11, 13), dtype)
    model = gpu.compile(
        lambda x: nn.relu(nn.conv2d(x, relax.const(weight), strides=2, padding=1, groups=groups)),
        x.shape,
        dtype=dtype,
        options="-multiprocessors=1",
    )
    agree(model, lambda x: np.maximum(references.conv2d(x, weight.astype(float), 2, 1, groups), 0), x)
    assert "start_copy" in model.exe.source()


def test_a_convolution_pads_as_it_reads(gpu):
    weight = noise((40, 8, 3, 3))
    model = gpu.compile(
        lambda x: nn.conv2d(x, relax.const(weight), padding=1, data_layout="NHWC"), ("n", "h", "w", 8)
    )

    def reference(x):
        return references.conv2d(x.transpose(0, 3, 1, 2), weight, 1, 1).transpose(0, 2, 3, 1)

    for shape in ((2, 5, 7, 8), (1, 1, 1, 8)):
        agree(model, reference, noise(shape))
        gpu.assert_ran("small" if shape[0] == 2 else "dot")


def attended(q, k, v, hidden=False):
    """`hidden` broadcasts to (batch, heads, queries, keys)."""
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.where(hidden, -np.inf, np.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(q.shape[-1]))
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return np.einsum("bhij,bjhe->bihe", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_causal_attention_with_shared_keys(gpu, dtype):
    model = gpu.compile(
        lambda q, k, v: nn.attention(q, k, v, causal_mask="BottomRight"),
        (1, "n", 4, 24),
        *[(1, "m", 2, 24)] * 2,
        dtype=dtype,
    )
    for n, m in ((33, 131), (1, 65), (3, 0), (5, 0)):
        hidden = np.arange(m) > np.arange(n)[:, None] + m - n
        arrays = (
            noise((1, n, 4, 24), dtype) * 4,
            noise((1, m, 2, 24), dtype, 1),
            noise((1, m, 2, 24), dtype, 2),
        )
        agree(model, lambda *x: attended(*x, hidden), *arrays)
        gpu.assert_ran(*["attention"] if n > 4 else ["splits", "map"])
    assert ("mma.sync" in model.exe.source("assembly")) == (dtype == "float16")


@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_attention_to_hidden_keys(gpu, nan_to_zero):
    mask = np.ones((3, 70), bool)
    mask[0], mask[1, :66] = False, False  # a whole row, and a whole first tile
    q, k, v = noise((1, 3, 1, 8)), noise((1, 70, 1, 8)), noise((1, 70, 1, 8), seed=1)
    model = gpu.compile(
        lambda q, k, v, mask: nn.attention(q, k, v, mask=mask, nan_to_zero=nan_to_zero),
        *(x.shape for x in (q, k, v, mask)),
        dtype=["float32"] * 3 + ["bool"],
    )
    with np.errstate(invalid="ignore"):
        expected = attended(q, k, v, ~mask).astype(np.float32)
    assert np.isnan(expected[0, 0]).all()
    assert_close(model(q, k, v, mask), np.nan_to_num(expected) if nan_to_zero else expected)


@pytest.mark.parametrize("queries", [3, 40])
def test_attention_tells_a_hidden_row_from_a_nan(gpu, queries):
    q, k, v = noise((1, queries, 1, 8)), noise((1, 70, 1, 8)), noise((1, 70, 1, 8), seed=1)
    mask = np.ones((queries, 70), bool)
    mask[0], q[0, 1, 0, 3] = False, np.nan
    model = gpu.compile(
        lambda q, k, v, mask: nn.attention(q, k, v, mask=mask, hidden_to_zero=True),
        *(x.shape for x in (q, k, v, mask)),
        dtype=["float32"] * 3 + ["bool"],
    )
    with np.errstate(invalid="ignore"):
        expected = attended(q, k, v, ~mask).astype(np.float32)
    expected[0, 0] = 0
    assert_close(model(q, k, v, mask), expected)


def test_attention_with_heads_wider_than_a_tile(gpu):
    model = gpu.compile(nn.attention, (1, 2, 1, "d"), (1, 5, 1, "d"), (1, 5, 1, "e"))
    agree(model, attended, noise((1, 2, 1, 131)), noise((1, 5, 1, 131)), noise((1, 5, 1, 67)))


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.slow
def test_the_widest_heads_fit_in_shared_memory(emulator, arch, dtype):
    emulator.target, emulator.settings["arch"] = f"cuda -arch=sm_{arch}", arch
    for width in (64, 128, 256):
        arrays = [noise((1, 3, 1, width), dtype, seed) for seed in range(3)]
        agree(emulator.compile(nn.attention, *[arrays[0].shape] * 3, dtype=dtype), attended, *arrays)
