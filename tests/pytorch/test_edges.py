"""Sizes, types and values at the edge of what eager mode takes."""

import functools

import pytest
import torch
import torch.nn.functional as F

import relax
from tests.pytorch.harness import Lambda, assert_close, check, mostly_slow, rand

TOO_SHORT = {
    "amax": (lambda x: x.amax(1), 0),
    "min": (lambda x: x.min(1).values, 0),
    "norm": (lambda x: torch.linalg.vector_norm(x, torch.inf), 0),
    "unfold": (lambda x: x.unfold(1, 2, 1).sum(), 1),
    "reflect": (lambda x: F.pad(x, (0, 0, 1, 1), "reflect"), 1),
    "crop": (lambda x: F.pad(x, (0, 0, -2, 3)), 1),
    "gru": (Lambda(lambda layer, x: layer(x)[1], torch.nn.GRU(3, 2, batch_first=True)), 0),
}


@pytest.mark.parametrize("name", mostly_slow(TOO_SHORT, "amax", "reflect"))
def test_a_length_that_eager_mode_refuses_is_refused(name):
    function, length = TOO_SHORT[name]
    model = function if isinstance(function, Lambda) else Lambda(function)
    compiled = relax.compile(model.eval(), "numpy", example_inputs=(rand(2, 5, 3),))
    assert_close([compiled(rand(2, 7, 3))], [model(rand(2, 7, 3)).detach()])
    with pytest.raises((RuntimeError, IndexError)):
        model(rand(2, length, 3))
    with pytest.raises(relax.errors.ShapeError):
        compiled(rand(2, length, 3))


def test_ranges_of_integers_between_fractions():
    def ranges(x):
        return torch.arange(2.1, -2.9, -1.0, dtype=x.dtype) + x, torch.linspace(
            4.3, 50, 50, dtype=x.dtype
        ) + x

    check(ranges, (torch.tensor(1),), dynamic=False)


def test_an_infinity_stays_inside_an_antialiasing_filter():
    image = rand(1, 1, 12, 20)
    image[0, 0, 5, 9] = torch.inf
    check(lambda x: F.interpolate(x, (10, 7), mode="bilinear", antialias=True), (image,), dynamic=False)


def test_a_write_into_the_result_of_an_idle_dropout_reaches_its_input():
    def function(x):
        doubled = x * 2
        F.dropout(doubled, 0.5, training=False).add_(1)
        return doubled

    check(function, (x := rand(2, 3),), dynamic=False)
    assert_close([torch.compile(function, backend="relax")(x)], [function(x)])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_sample_far_outside_takes_the_border(mode):
    grid = rand(1, 2, 4, 2)
    grid[0, 0, :, 0] = torch.tensor([1e8, -1e8, 3e7, -1e30])
    sample = functools.partial(F.grid_sample, mode=mode, padding_mode="border", align_corners=False)
    check(sample, (rand(1, 2, 5, 7), grid), dynamic=False)


def test_a_long_running_sum_does_not_drift():
    check(lambda x: x.cumsum(0), (torch.full((100_000,), 0.1),))
