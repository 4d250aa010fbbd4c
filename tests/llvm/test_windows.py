"""The window schedule on seeded random geometry, against PyTorch."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import relax
from relax import op
from tests.llvm.conftest import MACHINES
from tests.llvm.reference import assert_close, compiled, conv2d, normal


@pytest.mark.parametrize("seed", range(30))
def test_random_windows(seed):
    rng = random.Random(seed)
    taps, strides, gaps = (
        [rng.choice(among) for _ in "hw"] for among in ([1, 2, 3, 3, 5, 7, 9], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    spans = [(size - 1) * gap + 1 for size, gap in zip(taps, gaps)]
    top, left, bottom, right = padding = [rng.randrange(span + 1) for span in spans * 2]
    depth = rng.choice([1, 1, 1, 2, 4, 8])
    groups = rng.choice([2, 5, 16, 19])
    images = [
        normal(rng.choice([1, 2]), groups * depth, spans[0] + rng.randrange(4), spans[1] + more)
        for more in rng.sample([0, 1, 6, 7, 8, 12, 23, 530], 3)
    ]
    if fixed := rng.random() < 0.5:
        del images[1:]
    x = relax.var("x", images[0].shape if fixed else ("n", groups * depth, "h", "w"))
    weights = normal(groups * depth, depth, *taps)
    results = [
        op.nn.conv2d(x, weights, strides, padding, gaps, groups),
        op.nn.max_pool2d(x, taps, strides, padding, gaps),
    ]
    model = compiled([x], results, rng.choice(sorted(MACHINES.values())))
    for image in images:
        zeros, lowest = (
            functional.pad(torch.from_numpy(image).double(), (left, right, top, bottom), value=fill)
            for fill in (0, -np.inf)
        )
        convolved, pooled = model(image)
        kernel = torch.from_numpy(weights).double()
        assert_close(convolved, functional.conv2d(zeros, kernel, None, strides, 0, gaps, groups).numpy())
        np.testing.assert_array_equal(pooled, functional.max_pool2d(lowest, taps, strides, 0, gaps))


def test_narrow_groups_fill_whole_vectors_and_keep_their_nans_to_themselves(machine):
    x, image, weights = relax.var("x", (1, 22, 9, 11)), normal(1, 22, 9, 11), normal(22, 2, 3, 3)
    image[0, 5, 4, 4], weights[9, 1, 0, 0] = np.nan, np.inf
    model = compiled([x], op.nn.conv2d(x, weights, padding=1, groups=11), machine)
    assert "relax_tile" not in model.exe.source("loops")
    with np.errstate(invalid="ignore"):
        assert_close(model(image), conv2d(image, weights, pad=1, groups=11))


def test_padding_times_an_infinite_weight_is_nan():
    x, image, weights = relax.var("x", (1, 16, 4, 9)), normal(1, 16, 4, 9), normal(16, 1, 3, 3)
    weights[3, 0, 0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = conv2d(image, weights, pad=1, groups=16)
    assert_close(compiled([x], op.nn.conv2d(x, weights, padding=1, groups=16))(image), expected)


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_a_pooling_window_far_larger_than_the_image_visits_only_the_image(kind):
    x, image = relax.var("x", ("n", 20, 7, 5)), normal(2, 20, 7, 5)
    model = compiled([x], getattr(op.nn, f"{kind}_pool2d")(x, 1280, 1280, ceil_mode=True))
    expected = getattr(functional, f"{kind}_pool2d")(torch.from_numpy(image), 1280, ceil_mode=True)
    assert_close(model(image), expected.numpy())
    assert sum(kernel.flops for kernel in model.vm.profile(image, runs=1).kernels) < 10 * image.size
