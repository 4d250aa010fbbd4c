"""Weights in narrow types and formats: they stay narrow, and their products are right."""

import numpy as np
import pytest

import relax
from relax import formats, op
from relax.op import nn
from tests.cuda.harness import agree, function, noise, sampled

FORMATS = ["q4_0", "q6_k", "q5_1", "iq4_nl", "q8_0", "q4_1", "q5_0", "q4_k", "q5_k"]


def rounded(x, block):
    """`x` in 8 bits with a scale for each block, as `data_block` asks."""
    blocks = x.astype(np.float32).reshape(len(x), -1, block or x.shape[-1])
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(blocks / scales).astype(float) * scales).reshape(x.shape)


def packed(name, shape):
    record = formats.get_format(name)
    return (blocks := record.encode(noise(shape))), record.decode_array(blocks).astype(float)


def stored_bytes(model):
    return sum(array.nbytes for array in model.exe.constants)


@pytest.mark.parametrize(("gpu", "name"), sampled(FORMATS[1:], 8), indirect=["gpu"])
def test_each_format_in_registers_and_on_the_tensor_cores(gpu, name):
    blocks, weights = packed(name, (35, 512))

    def build(*xs):
        table = relax.const(blocks)
        return relax.Tuple([nn.packed_linear(x, table, name, data_block=32) for x in xs])

    inputs = noise((2, 512)), noise((7, 512))
    model = gpu.compile(build, *(x.shape for x in inputs), options="-multiprocessors=2")
    for x, result in zip(inputs, model(*inputs)):
        np.testing.assert_allclose(result, rounded(x, 32) @ weights.T, atol=2e-4)
    assert stored_bytes(model) <= blocks.nbytes * 1.03
    assert all(word in model.exe.source("assembly") for word in ("dp4a", "m16n8k32"))


@pytest.mark.parametrize(("gpu", "name"), sampled(["q4_0", "q5_k"]), indirect=["gpu"])
def test_every_tile_of_a_quantised_product(gpu, name):
    depth = 256 if name == "q5_k" else 288
    blocks, weights = packed(name, (66, depth))
    model = gpu.compile(
        lambda x: nn.packed_linear(x, relax.const(blocks), name, data_block=32) + 1,
        ("m", depth),
        options="-multiprocessors=2",
    )
    for rows in (129, 33, 5, 1):
        x = noise((rows, depth))
        np.testing.assert_allclose(model(x), rounded(x, 32) @ weights.T + 1, atol=2e-4)


@pytest.mark.parametrize(
    ("gpu", "case"),
    sampled([("float16", 9), ("float32", 1), ("float32", 9), ("float16", 1)], 3),
    indirect=["gpu"],
)
def test_float_data_meets_decoded_weights(gpu, case):
    (dtype, rows), (blocks, weights) = case, packed("q4_1", (19, 90))
    model = gpu.compile(lambda x: nn.packed_linear(x, relax.const(blocks), "q4_1"), (rows, 90), dtype=dtype)
    agree(model, lambda x: x @ weights[:, :90].T, noise((rows, 90), dtype))
    assert ("mma.sync" in model.exe.source("assembly")) == (case == ("float16", 9))
    assert stored_bytes(model) == blocks.nbytes


def test_a_table_that_is_looked_up_and_multiplied_by_is_stored_once(gpu):
    blocks, weights = packed("q4_0", (50, 64))
    table = relax.const(blocks)
    model = gpu.compile(
        lambda i: nn.packed_linear(nn.packed_take(table, i, "q4_0"), table, "q4_0"), (2,), dtype="int64"
    )
    agree(model, lambda i: weights[i] @ weights.T, np.array([49, -2]))
    assert stored_bytes(model) == blocks.nbytes


@pytest.mark.parametrize(
    ("gpu", "case"), sampled([(4, 32, 1), (2, 16, 9), (8, 64, 9), (4, 16, 2), (8, 16, 65)]), indirect=["gpu"]
)
def test_fields_with_zero_points(gpu, case):
    """The last case has so many scales that the large tile would not fit in shared memory."""
    (bits, size, rows), random = case, np.random.default_rng(0)
    fields, zeros = random.integers(0, 1 << bits, (66, 128)), random.integers(0, 1 << bits, (66, 128 // size))
    scales, x = noise(zeros.shape), noise((rows, 128))
    weight = (fields.reshape(66, -1, size * bits // 8, 8 // bits) << np.arange(0, 8, bits)).sum(-1)
    constants = map(relax.const, (weight.astype(np.uint8), scales, zeros.astype(np.float32)))
    model = gpu.compile(
        lambda x: nn.matmul_nbits(x, *constants, bits, size, data_block=32),
        x.shape,
        options="-multiprocessors=1",
    )
    expected = rounded(x, 32) @ ((fields - zeros.repeat(size, 1)) * scales.repeat(size, 1)).T
    np.testing.assert_allclose(model(x), expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("gpu", "case"), sampled([(32, 96), (0, 96), (0, 1031), (32, 90)], 4), indirect=["gpu"]
)
def test_one_launch_gives_the_scales_and_the_levels_of_the_data(gpu, case):
    (block, depth), (levels, scales) = case, formats.channel_levels(noise((20, case[1])))
    constants = relax.const(levels), relax.const(scales)
    model = gpu.compile(lambda x: nn.scaled_linear(x, *constants, block), ("m", depth))
    for rows in (3, 0):
        x = noise((rows, depth))
        padded = np.pad(x, [(0, 0), (0, -depth % (block or depth))])
        expected = (
            rounded(padded, block)[:, :depth] @ (levels * scales[:, None]).T if rows else np.ones((0, 20))
        )
        np.testing.assert_allclose(model(x), expected, atol=1e-4)
    assert len(model.exe.steps()) == 2


def test_one_scale_a_row_leaves_the_sums_in_integers(gpu):
    (levels, scales), x = formats.channel_levels(noise((20, 80))), noise((9, 80))
    model = gpu.compile(lambda x: nn.scaled_linear(x, relax.const(levels), relax.const(scales), 0), x.shape)
    np.testing.assert_allclose(model(x), rounded(x, 0) @ (levels * scales[:, None]).T, atol=1e-4)
    assert "s32.s8.s8" in model.exe.source("assembly")


@pytest.mark.parametrize(
    ("gpu", "case"),
    sampled([("uint8", "int8", 9), ("int8", "uint8", 9), ("uint8", "uint8", 9), ("int8", "int8", 1)], 4),
    indirect=["gpu"],
)
def test_integer_products_with_zero_points_are_exact(gpu, case):
    *types, rows = case
    random = np.random.default_rng(0)
    a, b, a_zero, b_zero = (
        random.integers(0, 256, shape).astype(dtype)
        for shape, dtype in zip([(rows, 70), (70, 19), (), (19,)], types * 2)
    )
    constants = map(relax.const, (b, a_zero, b_zero))
    model = gpu.compile(lambda a: nn.quantized_matmul(a, *constants), a.shape, dtype=types[0])
    np.testing.assert_array_equal(model(a), (a.astype(int) - a_zero) @ (b.astype(int) - b_zero))
    assert ("m16n8k32" in model.exe.source("assembly")) == (rows > 1)


@pytest.mark.parametrize(("gpu", "rows"), sampled([1, 9], 2), indirect=["gpu"])
def test_weights_of_16_bits_are_widened_as_they_are_read(gpu, rows):
    weight = noise((24, 72), "bfloat16")
    model = gpu.compile(lambda x: op.linear(x, relax.const(weight), out_dtype="float32"), (rows, 72))
    agree(model, lambda x: x @ weight.astype(float).T, noise((rows, 72)))
    assert stored_bytes(model) == weight.nbytes


@pytest.mark.parametrize(
    ("gpu", "case"), sampled([("bfloat16", 1), ("float16", 9), ("float32", 9)], 3), indirect=["gpu"]
)
def test_a_table_of_floats_is_multiplied_by_as_it_lies(gpu, case):
    (dtype, rows), weight = case, noise((40, 40), case[0])
    table = relax.const(weight)
    model = gpu.compile(lambda i: op.linear(op.take(table, i, axis=0), table), (rows,), dtype="int64")
    agree(model, lambda i: weight[i].astype(float) @ weight.astype(float).T, np.arange(rows) * 3)
    assert stored_bytes(model) == weight.nbytes * (2 if dtype == "float32" else 1)  # a small one is packed


def test_four_bit_weights_are_saved_in_under_three_quarters_of_a_byte(tmp_path):
    weight = noise((2048, 1024))
    mod = function(lambda x: x @ relax.const(weight), (1, 2048))
    relax.compile(mod, "cuda -arch=sm_90", precision="int4").save(path := tmp_path / "model.rlx")
    print(path.stat().st_size / weight.size)
    assert path.stat().st_size < 0.75 * weight.size


@pytest.mark.parametrize(
    ("gpu", "case"),
    sampled([("int8", 0.03), ("bfloat16", 0.01), ("float16", 0.002), ("int4", 0.2), ("calibrated", 0.05)]),
    indirect=["gpu"],
)
def test_each_precision(gpu, case):
    (precision, tolerance), x = case, noise((1, 16, 6, 6))
    filters, weight = noise((32, 16, 3, 3)), noise((512, 64))

    def build(x):
        features = nn.relu(nn.conv2d(x, relax.const(filters)))
        return op.reshape(features, (1, 512)) @ relax.const(weight)

    mod = function(build, x.shape)
    options = (
        {"precision": "int8", "calibration": [{"x0": x}]}
        if precision == "calibrated"
        else {"precision": precision}
    )
    model, exact = relax.compile(mod, gpu.target, **options), relax.compile(mod, "numpy")(x)
    assert 0 < np.linalg.norm(model(x) - exact) < tolerance * np.linalg.norm(exact)
    assert stored_bytes(model) < 0.6 * (filters.nbytes + weight.nbytes)
