"""A logarithm is whole at the powers of its base, since programs go on to round it."""

import numpy as np
import pytest
import torch

import relax


class Logarithms(torch.nn.Module):
    def forward(self, twos, tens):
        return torch.log2(twos), torch.log10(tens)


@pytest.mark.parametrize(("dtype", "twos", "tens"), [("float32", 127, 37), ("float64", 1023, 307)])
def test_powers_of_the_base(dtype, twos, tens):
    inputs = [2.0 ** np.arange(-twos, twos + 1), [float(f"1e{k}") for k in range(-tens, tens + 1)]]
    powers = [np.array(x, dtype) for x in inputs]
    others = [0, -1, np.inf, np.nan, 0.3, 1.4, 1e-40, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal]
    given = tuple(torch.from_numpy(np.append(x, np.array(others, dtype))) for x in powers)
    found = relax.compile(torch.export.export(Logarithms(), given))(*given)
    for ours, theirs, most in zip(found, Logarithms()(*given), (twos, tens)):
        np.testing.assert_array_equal(ours[: 2 * most + 1], np.arange(-most, most + 1))
        np.testing.assert_allclose(ours, theirs, rtol=4 * np.finfo(dtype).eps)
