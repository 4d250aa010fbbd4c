"""Each test that takes `gpu` runs on the emulator, and with the marker `gpu` on a real device."""

import functools

import pytest

from relax.errors import DeviceError
from relax_target_cuda.runtime import cupy_driver
from tests.cuda.harness import Bench, Emulated


@functools.cache
def missing_gpu():
    try:
        cupy_driver.connect(0)
    except DeviceError as error:
        return str(error)
    return None


@pytest.fixture
def real_gpu():
    if missing_gpu():
        pytest.skip(missing_gpu())
    return Bench()


@pytest.fixture
def emulator(monkeypatch):
    emulated = Emulated()
    monkeypatch.setattr(cupy_driver, "connect", emulated.connect)
    return emulated


@pytest.fixture(params=["emulator", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)
