"""Sorts and scans of a few long rows."""

import numpy as np
import pytest

from relax import op
from tests.cuda.harness import noise, sampled


def with_ties(shape):
    x = np.round(noise(shape) * 20)
    x.flat[::7] = np.nan
    return x


@pytest.mark.parametrize(("gpu", "descending"), sampled([True, False], 2), indirect=["gpu"])
def test_a_long_sort_is_stable_and_puts_nan_at_the_top(gpu, descending):
    model = gpu.compile(lambda x: op.argsort(x, 0, descending), ("n", 2))
    for length, passes in ((300, 3), (17, 2), (16, 1), (1, 1), (0, 0)):
        x = with_ties((length, 2))
        keys = np.nan_to_num(x, nan=99)
        np.testing.assert_array_equal(model(x), np.argsort(-keys if descending else keys, 0, kind="stable"))
        gpu.assert_ran(*["parallel"] * passes, *["map"] * bool(length))


@pytest.mark.parametrize(("gpu", "largest"), sampled([True, False]), indirect=["gpu"])
def test_the_top_of_a_long_row(gpu, largest):
    x = noise((4099,), "int32")
    values, indices = gpu.compile(lambda x: op.topk(x, 70, largest=largest), x.shape, dtype="int32")(x)
    np.testing.assert_array_equal(indices, np.argsort(-x if largest else x, kind="stable")[:70])
    np.testing.assert_array_equal(values, x[indices])


@pytest.mark.parametrize(("gpu", "backwards"), sampled([True, False], 2), indirect=["gpu"])
def test_a_long_running_sum(gpu, backwards):
    model = gpu.compile(lambda x: op.cumsum(x, 1, None, backwards, backwards), (2, "n"), dtype="int64")
    for length, launches in ((128 * 129 + 1, 5), (129, 3), (128, 1), (0, 0)):
        x = noise((2, length), "int64")
        np.testing.assert_array_equal(
            model(x), x[:, ::-1].cumsum(1)[:, ::-1] - x if backwards else x.cumsum(1)
        )
        gpu.assert_ran(*["parallel"] * launches)


@pytest.mark.parametrize(("gpu", "dtype"), sampled(["float32", "float64", "int64"], 3), indirect=["gpu"])
def test_a_long_running_product(gpu, dtype):
    model = gpu.compile(lambda x: op.cumprod(x, 1), (2, "n"), dtype=dtype)
    x = noise((2, 128 * 129 + 1), dtype)
    x = x | 1 if dtype == "int64" else np.copysign(1 + x / 16, x)  # odd numbers never wrap to 0
    expected = x.cumprod(1) if dtype == "int64" else x.astype(float).cumprod(1)
    np.testing.assert_allclose(model(x), expected, rtol=0 if dtype == "int64" else 1e-5)
    gpu.assert_ran(*["parallel"] * 5)


@pytest.mark.parametrize(("gpu", "dtype"), sampled(["float32", "float64"], 2), indirect=["gpu"])
def test_a_running_product_survives_a_chunk_whose_own_product_is_out_of_range(gpu, dtype):
    big = np.finfo(dtype).max ** 0.75
    x = np.ones((5, 400), dtype)
    x[0, 0], x[0, 1:] = 0, big
    x[1, [0, 130, 131]] = 1 / big, big, big
    x[2, [0, 130, 131]] = -big, 1 / big, 1 / big
    x[3, 140], x[4, 140] = np.inf, np.nan
    actual = gpu.compile(lambda x: op.cumprod(x, 1), (5, "n"), dtype=dtype)(x)
    np.testing.assert_allclose(actual, x.cumprod(1), rtol=1e-6)


@pytest.mark.parametrize(("gpu", "axis"), sampled([1, None], 2), indirect=["gpu"])
def test_the_median_of_a_long_row(gpu, axis):
    model, x = gpu.compile(lambda x: op.median(x, axis), (2, "n")), noise((2, 300))
    if axis is None:
        assert model(x) == np.sort(x, None)[299]
    else:
        x[1, 7] = np.nan
        values, positions = model(x)
        np.testing.assert_array_equal(values, [np.sort(x[0])[149], np.nan])
        np.testing.assert_array_equal(positions, [np.argsort(x[0])[149], 7])
    assert gpu.target == "cuda" or sum("parallel" in name for name in gpu.device.launched) == 3
