"""The calls to cupy, against mocks that allow only what the installed cupy has, and the errors of set-up."""

import functools
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import pytest

import relax
from relax import op
from relax.errors import CompileError, DeviceError, OutOfMemoryError, PluginError
from relax_target_cuda import nvrtc
from relax_target_cuda.runtime import cupy_driver
from relax_target_cuda.runtime.driver import Call, Module
from tests.cuda.harness import function, noise

NEGATIVE = function(op.negative, ("n",))
REAL = cupy.cuda.Stream, cupy.cuda.Event, cupy.cuda.function.Module, cupy.cuda.Graph


@pytest.fixture
def cuda(monkeypatch):
    """`cupy.cuda` as if it had two GPUs. A name that cupy lacks cannot be replaced, and fails the test."""
    replaced = {
        cupy.cuda: ["get_current_stream", "alloc", "Event", "Stream"],
        cupy.cuda.runtime: [
            "getDeviceCount",
            "getDeviceProperties",
            "getDevice",
            "setDevice",
            "memcpyAsync",
            "memcpy2DAsync",
            "driverGetVersion",
        ],
        cupy.cuda.driver: ["launchKernel", "funcSetAttribute"],
        cupy.cuda.function: ["Module"],
        cupy.cuda.pinned_memory: ["is_memory_pinned"],
    }
    for module, names in replaced.items():
        for name in names:
            monkeypatch.setattr(module, name, mock.Mock(name=name))
    cupy.cuda.runtime.getDeviceCount.return_value = 2
    cupy.cuda.runtime.getDevice.return_value = 0
    cupy.cuda.runtime.driverGetVersion.return_value = 13000
    cupy.cuda.Stream.from_external.side_effect = functools.cache(
        lambda given: stream(given.__cuda_stream__()[1])
    )
    cupy.cuda.runtime.getDeviceProperties.return_value = {"major": 9, "minor": 0, "multiProcessorCount": 132}
    cupy.cuda.get_current_stream.return_value = stream(7)
    cupy.cuda.Stream.return_value = stream(8)
    cupy.cuda.function.Module.return_value = mock.Mock(REAL[2])
    return cupy.cuda


def stream(handle):
    made = mock.MagicMock(REAL[0], ptr=handle)
    made.is_capturing.return_value = made.__exit__.return_value = False
    made.record.side_effect = lambda _: mock.Mock(REAL[1], done=False)
    made.end_capture.return_value = mock.Mock(REAL[3])
    return made


def test_launches_and_graphs_go_to_the_callers_stream(cuda):
    driver = cupy_driver.connect(1)
    with driver.exclusive():
        (functions,) = driver.load([Module("", b"image", {"small": 100, "large": 60000})])
        call = Call(functions["large"], 5, 128, 60000, [1, 2])
        driver.launch([call])
        driver.capture([call])()
        driver.read(np.empty(3, np.int32), 4096)
    handle, current = functions["large"].ptr, cuda.get_current_stream()
    cuda.driver.funcSetAttribute.assert_called_once_with(handle, 8, 60000)
    assert cuda.driver.launchKernel.mock_calls == [
        mock.call(handle, 5, 1, 1, 128, 1, 1, 60000, queue, call.parameters, 0) for queue in (7, 8)
    ]
    cuda.Stream().end_capture().launch.assert_called_once_with(current)
    cuda.runtime.memcpyAsync.assert_called_once_with(mock.ANY, 4096, 12, cuda.runtime.memcpyDeviceToHost, 7)
    current.synchronize.assert_called_once()
    assert cuda.runtime.setDevice.mock_calls == [mock.call(1), mock.call(0)]


def test_a_section_follows_the_last_and_keeps_its_tensors_until_it_is_done(cuda):
    driver, kept = cupy_driver.connect(0), []
    unheld = sys.getrefcount(kept)
    with driver.exclusive(kept):
        pass
    cuda.get_current_stream.return_value = second = stream(9)
    with driver.exclusive():
        (event,) = second.wait_event.call_args.args
    assert sys.getrefcount(kept) > unheld
    event.done = True
    with driver.exclusive():
        assert sys.getrefcount(kept) == unheld


@pytest.mark.parametrize(
    ("contiguous", "address", "copied"), [(True, 4096, False), (True, 4100, True), (False, 4096, True)]
)
def test_only_a_tensor_that_kernels_cannot_read_is_copied(cuda, monkeypatch, contiguous, address, copied):
    array = borrowed(monkeypatch, "from_dlpack", contiguous, address)
    memory, _, _, is_copy = cupy_driver.connect(0).borrow(SimpleNamespace(__dlpack__=None))
    assert (memory, is_copy) == ((array.copy() if copied else array).data, copied)


def borrowed(monkeypatch, function, contiguous=True, address=4096):
    array = mock.Mock(cupy.ndarray)
    array.flags.c_contiguous, array.data.ptr, array.device.id = contiguous, address, 0
    monkeypatch.setattr(cupy, function, lambda value: array)
    return array


@pytest.mark.parametrize(("producer", "copied"), [(None, False), (7, False), (21, True)])
def test_the_array_interface_is_safe_from_its_own_stream(cuda, monkeypatch, producer, copied):
    borrowed(monkeypatch, "asarray")
    driver = cupy_driver.connect(0)
    with driver.exclusive():
        assert driver.borrow(SimpleNamespace(__cuda_array_interface__={"stream": producer}))[3] == copied
    assert driver._foreign(21).wait_event.called == copied


def under_torch_stream(monkeypatch, handle):
    current = SimpleNamespace(cuda_stream=handle)
    fake = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda index: current)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=fake))


@pytest.mark.parametrize(("cupys", "chosen"), [(0, 21), (7, 7)])
def test_work_is_ordered_with_the_stream_of_pytorch(cuda, monkeypatch, cupys, chosen):
    under_torch_stream(monkeypatch, 21)
    cuda.get_current_stream.return_value = own = stream(cupys)
    driver = cupy_driver.connect(0)
    used, other = (own, driver._foreign(21))[:: 1 if chosen == cupys else -1]
    with driver.exclusive():
        used.wait_event.assert_called_once()
        driver.launch([Call(mock.Mock(), 1, 1, 0, [])])
        other.wait_event.assert_not_called()
    assert cuda.driver.launchKernel.call_args.args[8] == chosen
    other.wait_event.assert_called_once()


def test_a_callers_capture_meets_no_event_and_no_other_stream(cuda, monkeypatch):
    monkeypatch.setattr(cupy_driver, "_driver_library", library := mock.Mock())
    cuda.get_current_stream.return_value = legacy = stream(0)
    driver = cupy_driver.connect(0)
    with driver.exclusive():
        pass
    under_torch_stream(monkeypatch, 21)
    capturing = driver._foreign(21)
    capturing.is_capturing.return_value = True
    legacy.reset_mock()
    with driver.exclusive(), pytest.raises(DeviceError, match="once before the capture"):
        driver.write(4096, np.zeros(1))
    assert legacy.mock_calls == capturing.record.mock_calls == capturing.wait_event.mock_calls == []
    assert library().cuThreadExchangeStreamCaptureMode.call_count == 2


def test_a_driver_of_cuda_12_is_told_its_extra(cuda):
    cuda.runtime.getDeviceCount.side_effect = cuda.runtime.CUDARuntimeError(35)
    cuda.runtime.driverGetVersion.return_value = 12040
    with pytest.raises(DeviceError, match="'cuda12' extra"):
        cupy_driver.connect(0)


@pytest.mark.parametrize(
    ("status", "message"), [(35, "no NVIDIA driver.*install"), (100, "finds no GPU"), (999, "nvidia-smi")]
)
def test_without_a_gpu_only_running_fails(cuda, status, message):
    cuda.runtime.getDeviceCount.side_effect = cuda.runtime.CUDARuntimeError(status)
    model = relax.compile(NEGATIVE, "cuda -arch=sm_90")
    assert "KERNEL(128) negative" in model.exe.source()
    assert "blocks of 128 threads" in model.exe.source("loops")
    cuda.runtime.getDeviceCount.assert_not_called()
    with pytest.raises(DeviceError, match=message):
        model(noise((3,)))
    with pytest.raises(DeviceError, match=f"{message}.*-arch=sm_90"):
        relax.compile(NEGATIVE, "cuda")


def test_a_wrong_device(cuda):
    exe = relax.build(NEGATIVE, "cuda -arch=sm_90")
    with pytest.raises(DeviceError, match=r"no relax.cuda\(2\).*from 0 to 1"):
        relax.VirtualMachine(exe, relax.cuda(2))["main"](noise((3,)))
    with pytest.raises(DeviceError, match=r"runs on relax.cuda\(\)"):
        relax.VirtualMachine(exe, relax.cpu())


def test_errors_of_the_device_are_translated(cuda):
    cuda.alloc.side_effect = cuda.memory.OutOfMemoryError(2**40, 0)
    with pytest.raises(OutOfMemoryError, match=r"cuda\(0\) is out of memory.*1,099,511,627,776"):
        relax.compile(NEGATIVE, "cuda -arch=sm_90")(noise((3,)))
    cuda.function.Module().load.side_effect = cuda.runtime.CUDARuntimeError(222)
    with pytest.raises(DeviceError, match="update the NVIDIA driver"):
        relax.compile(NEGATIVE, "cuda -arch=sm_80")(noise((3,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-arch=sm_35", "may be sm_75, sm_80"),
        ("-arch=hopper", "'hopper'"),
        ("-arch=sm_75 -tf32", "needs sm_80"),
        ("-arch=sm_90 -tf32=maybe", "0 or 1"),
        ("-arch=sm_90 -multiprocessors=0", "positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(CompileError, match=message):
        relax.build(NEGATIVE, f"cuda {options}")


def test_a_failure_of_nvrtc_shows_its_log_and_the_kernel():
    with pytest.raises(CompileError, match=r'(?s)kernel.cu\(2\).*"nothing" is undefined.*   2    nothing'):
        nvrtc.compile_kernels(nvrtc.prelude(), ["KERNEL(1) broken() {\n  nothing = 1;\n}\n"], 90)


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(PluginError, match="install the 'cuda' extra"):
        relax.build(NEGATIVE, "cuda -arch=sm_90")


def test_naming_the_target_does_not_import_cupy():
    script = "import relax, sys; relax.Target('cuda'); relax.cuda(); assert 'cupy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
