"""Kernels that are written as plain loops, some of which the target vectorises."""

import numpy as np
import pytest

import relax
from relax import op, te
from tests.llvm.reference import compiled, normal, windows


def has_lanes(model):
    return "lanes" in model.exe.source(form="loops").lower()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_down_columns_is_vectorised_and_exact(machine, reverse):
    x = relax.var("x", ("b", "m", "n"))
    model = compiled([x], op.cumsum(x, 1, reverse=reverse), machine)
    assert has_lanes(model)
    step = -1 if reverse else 1
    for shape in [(1, 1, 1), (2, 0, 3), (3, 5, 0), (2, 7, 16), (3, 40, 37)]:
        a = normal(*shape)
        np.testing.assert_array_equal(model(a), np.cumsum(a[:, ::step], 1)[:, ::step])


def test_a_running_sum_along_rows_stays_scalar():
    x = relax.var("x", ("m", "n"))
    assert not has_lanes(compiled([x], op.cumsum(x, 1)))


def test_scattered_rows_that_collide_are_added_in_order(machine):
    x, at, new = relax.var("x", (5, "n")), relax.var("at", ("k", 1), "int64"), relax.var("new", ("k", "n"))
    model = compiled([x, at, new], op.scatter_nd(x, at, new, "add"), machine)
    assert has_lanes(model)
    for n in (1, 16, 45):
        data, rows, updates = normal(5, n), np.array([3, 0, 3, 3, 4]), normal(5, n, seed=1)
        expected = data.copy()
        np.add.at(expected, rows, updates)
        np.testing.assert_array_equal(model(data, rows[:, None], updates), expected)


@pytest.mark.parametrize("distance", [1, 5, 20])
def test_a_loop_that_reads_its_earlier_results_keeps_its_order(distance):
    def echo(x):
        def write(builder, out):
            with builder.loop(60) as i:
                builder.store(out, i, x[i])
            with builder.loop(60 - distance) as i:
                builder.store(out, i + distance, out[i + distance] + out[i])

        return te.extern([(x.shape, x.dtype)], write, "echo")[0]

    x, bb = relax.var("x", (60,)), relax.BlockBuilder()
    with bb.function("main", [x]):
        bb.emit_func_output(bb.emit_te(echo, x))
    data = normal(60)
    expected = data.copy()
    for i in range(60 - distance):
        expected[i + distance] += expected[i]
    np.testing.assert_array_equal(relax.compile(bb.get(), "llvm")(data), expected)


@pytest.mark.parametrize("sample_ratio", [2, -1])
def test_the_channels_of_a_region_give_what_each_gives_alone(sample_ratio):
    def aligned(channels):
        x, regions = relax.var("x", (2, channels, 9, 11)), relax.var("regions", ("k", 5))
        return compiled([x, regions], op.vision.roi_align(x, regions, (2, 3), 1.0, sample_ratio))

    together, alone = aligned(19), aligned(1)
    assert has_lanes(together) and not has_lanes(alone)
    data, regions = (
        normal(2, 19, 9, 11),
        np.float32([[1, 0.5, 1, 9, 7.5], [0, -3, -2, 14, 4], [1, 2, 2, 2, 2]]),
    )
    expected = np.concatenate([alone(data[:, [c]], regions) for c in range(19)], 1)
    np.testing.assert_array_equal(together(data, regions), expected)


@pytest.mark.parametrize(("size", "stride", "pad", "dilation"), [(5, 1, 2, 1), (9, 2, 3, 1), (7, 1, 5, 2)])
def test_a_large_max_pool_goes_axis_by_axis(size, stride, pad, dilation):
    x = relax.var("x", (1, 2, "h", "w"))
    model = compiled([x], op.nn.max_pool2d(x, size, stride, pad, dilation))
    data = normal(1, 2, 17, 38)
    data[0, 1, 3, 30] = np.nan
    np.testing.assert_array_equal(
        model(data), windows(data, size, stride, pad, dilation, -np.inf).max((4, 5))
    )
