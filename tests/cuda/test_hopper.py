"""Large products by `wgmma` and TMA, and the self-test that they must pass first."""

import numpy as np
import pytest

import relax
from relax import op
from relax_target_cuda import nvrtc, self_test
from tests.cuda.emulator import Fault
from tests.cuda.harness import agree, noise, sampled

ONE = "-multiprocessors=1"
pytestmark = pytest.mark.filterwarnings("error:.*differs from mma.sync")


@pytest.fixture
def trusted(monkeypatch):
    monkeypatch.setattr(self_test, "agrees", lambda device, form: True)


def plain(gpu):
    return gpu.compile(op.matmul, (70, 328), (328, 136), dtype="float16", options=ONE)


def check(model):
    agree(model, np.matmul, noise((70, 328), "float16"), noise((328, 136), "float16"))


def test_the_pipeline_goes_round_its_stages(gpu, trusted):
    check(model := plain(gpu))
    gpu.assert_ran("maps", "hopper")
    assert all(word in model.exe.source("assembly") for word in ("wgmma.mma_async", "cp.async.bulk.tensor"))
    (compiled,) = nvrtc.compile_kernels(nvrtc.prelude(), [model.exe.code.blobs["kernel0.cu"].decode()], 90)
    assert "serialized" not in compiled.log
    assert not any(phase["spilled"] for phase in model.exe.code.meta["kernels"][0]["phases"])


@pytest.mark.parametrize(("gpu", "dtype"), sampled(["float16", "bfloat16"]), indirect=["gpu"])
def test_weights_along_the_depth_with_an_epilogue(gpu, dtype, trusted):
    weight, bias = noise((264, 256), dtype), noise((264,), dtype)
    model = gpu.compile(
        lambda x: op.linear(x, relax.const(weight), relax.const(bias)), ("m", 256), dtype=dtype, options=ONE
    )
    for rows, phases in ((130, ["maps", "hopper"]), (40, ["medium"]), (65, ["maps", "hopper"])):
        agree(model, lambda x: x @ weight.astype(float).T + bias.astype(float), noise((rows, 256), dtype))
        gpu.assert_ran(*phases)


@pytest.mark.parametrize(("gpu", "shape"), sampled([(513, 263, 515)]), indirect=["gpu"])
def test_odd_sizes_are_padded_for_tma(gpu, shape, trusted):
    a, b = noise(shape[:2], "float16"), noise(shape[1:], "float16")
    if gpu.target != "cuda":
        gpu.settings.update(fast=True, orders=(True,))
    agree(gpu.compile(op.matmul, a.shape, b.shape, dtype="float16", options=ONE), np.matmul, a, b)
    gpu.assert_ran("map", "map", "maps", "hopper")


@pytest.mark.slow
def test_a_later_gpu_takes_the_other_path(emulator):
    emulator.settings["arch"] = 100
    check(plain(emulator))
    emulator.assert_ran("large")


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_it_steps_aside_if_its_self_test_fails(emulator, is_broken):
    self_test.agrees.cache_clear()
    emulator.settings.update(fast=True, orders=(True,))
    if is_broken:
        emulator.settings["edit"] = lambda source: source.replace(
            "wgmma_float16<true>(&", "wgmma_bfloat16<true>(&"
        )
        with pytest.warns(UserWarning, match="differs from mma.sync"):
            check(plain(emulator))
    else:
        check(plain(emulator))
    emulator.assert_ran(*["large"] if is_broken else ["maps", "hopper"])
    self_test.agrees.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "error"), [("wait_for_wgmma<1>();", "", AssertionError), (" arrive(&", " (void)(&", Fault)]
)
def test_the_emulator_finds_a_broken_pipeline(emulator, trusted, old, new, error):
    emulator.settings["edit"] = lambda source: source.replace(old, new)
    with pytest.raises(error):
        check(plain(emulator))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "form", [f"wgmma_{t}<{flag}>" for t in ("float16", "bfloat16") for flag in ("true", "false")]
)
def test_the_self_test_passes_on_a_card(real_gpu, form):
    if plain(real_gpu).exe.code.meta["arch"] != 90:
        pytest.skip("this GPU is not a Hopper")
    assert self_test.agrees(0, form)
