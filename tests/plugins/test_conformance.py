"""Our own targets pass the suite that plugin authors are given, and faulty targets do not."""

from types import SimpleNamespace

import numpy as np
import pytest

from relax import plugins, testing
from relax.runtime.numpy_target import NumpyBackend, NumpyRunner

HOST_TARGETS = [name for name in plugins.target_names() if plugins.get_target(name).device_kind == "cpu"]


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("case", testing.conformance_cases(), ids=str)
def test_conformance(case, target):
    case.check(target)


class FaultyRunner(NumpyRunner):
    """Loses NaNs, and the last element of rows that are one longer than a power of two."""

    def run_kernel(self, kernel, buffers, scalars):
        super().run_kernel(kernel, buffers, scalars)
        np.nan_to_num(buffers[-1], copy=False)
        if buffers[-1].shape[-1:] == (33,):
            buffers[-1][..., -1] = 0


class FaultyBackend(NumpyBackend):
    load = FaultyRunner


def test_the_suite_catches_a_faulty_target():
    plugin = SimpleNamespace(relax_targets=plugins.hookimpl(lambda: {"faulty": FaultyBackend}))
    with (
        plugins.registered(plugin, "faulty"),
        pytest.raises(ExceptionGroup, match="'faulty' fails") as caught,
    ):
        testing.check_target("faulty")
    failures = " ".join(map(str, caught.value.exceptions))
    assert "nan_and_infinity" in failures
    assert "broadcast_float32 on shapes [(13, 33)" in failures
    assert "pooling" not in failures
