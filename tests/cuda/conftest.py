"""Each test that takes `gpu` runs on the emulator, and with the marker `gpu` on a real device."""

import functools
import os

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
def real_gpu(request):
    if missing_gpu():
        # Whoever asks for these tests by name must not be told that all is well.
        (pytest.fail if request.config.option.markexpr == "gpu" else pytest.skip)(missing_gpu())
    yield Bench()
    try:
        with (driver := cupy_driver.connect(0)).exclusive():
            driver.wait()
    except DeviceError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # a fault lasts as long as the process, and pytest-xdist starts another
        raise


@pytest.fixture
def emulator(monkeypatch):
    emulated = Emulated()
    monkeypatch.setattr(cupy_driver, "connect", emulated.connect)
    return emulated


@pytest.fixture(params=["emulator", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)
