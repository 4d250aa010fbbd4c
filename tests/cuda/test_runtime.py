"""Launch plans, graphs, memory, checks, and tensors that are already on the device."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import relax
from relax import op
from relax.errors import BoundsError, DeviceError, DTypeError, InputError, OutOfMemoryError, ShapeError
from relax.op import nn
from relax.testing import assert_close, references
from relax_target_cuda import nvrtc
from relax_target_cuda.runtime import program, replay
from tests.cuda.harness import agree, function, noise

SCALE = noise((8,)) / 4 + 1


def layers(x):
    for _ in range(5):
        x = op.cumsum(x * relax.const(SCALE), axis=1)
    return x


def layers_in_numpy(x):
    for _ in range(5):
        x = (x * SCALE).cumsum(1)
    return x


def test_replays_follow_new_inputs_and_leave_earlier_outputs_alone(gpu):
    main = gpu.compile(layers, ("n", 8)).vm["main"]
    inputs = [noise((rows, 8), seed=seed) for seed, rows in enumerate((3, 3, 3, 50, 3, 3, 50, 0, 50))]
    for x, result in zip(inputs, list(map(main, inputs))):
        assert result.device == relax.cuda()
        assert_close(result.numpy(), layers_in_numpy(x))


def test_one_graph_serves_nearby_shapes(emulator):
    model = emulator.compile(layers, ("n", 8))
    model(noise((3, 8)))
    assert emulator.device.counts["capture"] == 0
    model(noise((4, 8)))
    for rows in (5, 1, 70):
        emulator.device.counts.clear()
        agree(model, layers_in_numpy, noise((rows, 8)))
        assert emulator.device.counts == {"allocate": 1, "write": 1, "replay": 1, "read": 1}


def test_the_least_recent_graphs_are_dropped(emulator, monkeypatch):
    monkeypatch.setattr(replay, "REMEMBERED_GRAPHS", 2)
    emulator.settings["orders"] = (False,)
    model = emulator.compile(layers, ("n", 8))
    captures = []
    for rows in (4000, 4000, 3000, 3000, 4000, 2, 4000, 3000, 3000):
        agree(model, layers_in_numpy, noise((rows, 8)))
        captures.append(emulator.device.counts["capture"])
    assert captures == [0, 1, 1, 2, 2, 2, 2, 2, 3]


def test_many_threads_share_a_model(gpu):
    model = gpu.compile(layers, ("n", 8))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: agree(model, layers_in_numpy, noise((1 + i % 3, 8), seed=i)), range(12)))


def test_an_instrument_sees_each_kernel(gpu):
    model, x, seen = gpu.compile(layers, ("n", 8)), noise((3, 8)), []
    model.vm.set_instrument(lambda _, name, before, result, *args: before or seen.append(args[-1].numpy()))
    np.testing.assert_array_equal(model(x), seen[-1])
    np.testing.assert_allclose(seen[0], x * SCALE)
    assert len(seen) == len(model.exe.steps())


def test_a_failed_check_names_the_index_also_from_a_graph(gpu):
    def build(x, i):
        return op.cumsum(op.take(op.cumsum(x, axis=0), op.cumsum(i, axis=0), axis=0), axis=0)

    model, x = gpu.compile(build, ("n",), ("m",), dtype=["float32", "int64"]), noise((6,))
    for _ in range(3):
        with pytest.raises(BoundsError, match=r"take.*size 6 \(it came to 1099511627777\)"):
            model(x, np.array([1, 2**40]))
        agree(model, lambda x, i: x.cumsum()[i.cumsum()].cumsum(), x, np.array([1, 2]))


def test_a_result_can_be_the_next_input_without_leaving_the_device(emulator):
    first, second = (emulator.compile(op.negative, ("n",)).vm["main"] for _ in range(2))
    result = second(second(first(noise((5,)))))
    assert emulator.device.counts["read"] == 0
    np.testing.assert_array_equal(np.from_dlpack(result), -noise((5,)))


def foreign(emulator, model, shape, dtype, index=0):
    """A stand-in for another library's tensor on the GPU."""
    with model.vm.runner.driver.exclusive():
        memory = emulator.device.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return SimpleNamespace(
        memory=memory, shape=shape, dtype=np.dtype(dtype), __dlpack_device__=lambda: (2, index)
    )


def test_foreign_tensors_are_not_copied_and_must_fit(emulator):
    model = emulator.compile(op.negative, ("n",))
    x = foreign(emulator, model, (3,), "float32")
    x.memory.array(x.shape, x.dtype)[:] = [1, 2, 3]
    emulator.device.counts.clear()
    assert model(x).tolist() == [-1, -2, -3]
    assert emulator.device.counts == {"borrow": 1, "allocate": 2, "write": 1, "launch": 1, "read": 1}
    with pytest.raises(DeviceError, match=r"on cuda\(1\), but the program runs on cuda\(0\)"):
        model(foreign(emulator, model, (3,), "float32", index=1))
    with pytest.raises(DTypeError, match="must be float32"):
        model(foreign(emulator, model, (3,), "int32"))


def filled(emulator, model, array):
    tensor = foreign(emulator, model, array.shape, array.dtype)
    tensor.memory.array(array.shape, array.dtype)[:] = array
    return tensor


def test_a_check_makes_no_caller_wait_whose_tensors_are_on_the_device(emulator):
    table = noise((6, 4))
    model = emulator.compile(lambda i: op.take(relax.const(table), i, axis=0), ("n",), dtype="int64")
    main, (good, bad) = model.vm["main"], (filled(emulator, model, np.array([1, i])) for i in (5, 6))
    main(good)
    emulator.device.counts.clear()
    results = [main(good), main(bad), main(good)]
    assert emulator.device.counts["read"] == emulator.device.counts["wait"] == 0
    for look in (lambda x: x.numpy(), np.from_dlpack, emulator.compile(op.negative, ("n", 4))):
        with pytest.raises(BoundsError, match="it came to 6"):
            look(results[1])
    for result in results[::2]:
        np.testing.assert_array_equal(result.numpy(), table[[1, 5]])


def test_a_callers_graph_gets_plain_launches(emulator):
    model, x = emulator.compile(layers, ("n", 8)), noise((3, 8))
    given = filled(emulator, model, x)
    model(given)
    emulator.device.counts.clear()
    emulator.device.is_captured = True
    result = model.vm["main"](given)
    assert emulator.device.counts.keys() == {"borrow", "allocate", "launch"}
    assert_close(result.numpy(), layers_in_numpy(x))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((noise((3, 8)), noise((4, 8))), ShapeError),
        ((noise((3, 7)), noise((3, 7))), ShapeError),
        ((noise((3, 8)), noise((24,))), ShapeError),
        ((noise((3, 8)), noise((3, 8), "float64") / 3), DTypeError),
        ((noise((3, 8)),), InputError),
    ],
)
def test_a_later_call_is_checked_like_the_first(emulator, arguments, error):
    main, x = emulator.compile(op.add, ("n", 8), ("n", 8)).vm["main"], noise((8, 3)).T
    for _ in range(2):
        np.testing.assert_array_equal(main(x, x).numpy(), x + x)
    with pytest.raises(error):
        main(*arguments)


def test_a_tensor_is_enlarged_on_the_device(gpu):
    runner, x = gpu.compile(op.negative, ("n",)).vm.runner, noise((2, 3, 5, 4))
    larger = runner.enlarged(runner.to_device(x), (2, 3, 9, 4), 2, 4)
    np.testing.assert_array_equal(larger.numpy(), np.pad(x[:, :, :4], [(0, 0), (0, 0), (0, 5), (0, 0)]))


def test_an_update_in_place_reaches_the_caller_or_is_refused(gpu):
    builder = relax.BlockBuilder()
    x, row = (relax.Var(name, relax.TensorType((n, 4), "float32")) for name, n in (("x", 3), ("row", 1)))
    with builder.function("main", [x, row]):
        builder.emit_te_inplace(op.slice_scatter, x, row, 1, 2, axis=0)
        builder.emit_func_output(op.negative(row))
    vm = relax.compile(builder.get(), gpu.target).vm
    held, expected = vm.runner.to_device(noise((3, 4))), noise((3, 4))
    for seed in range(2):
        expected[1] = noise((1, 4), seed=seed)
        vm["main"](held, expected[1:2])
        np.testing.assert_array_equal(held.numpy(), expected)
        with pytest.raises(InputError, match="must be a contiguous, aligned tensor on the device"):
            vm["main"](expected, expected[1:2])
        with pytest.raises(InputError, match="shares memory"):
            vm["main"](held, vm.runner.view(held, (1, 4), 8))


def test_indices_past_two_to_the_31(emulator):
    model = emulator.compile(lambda x: op.strided_slice(x, [1], [7], [8]), ("n", "m"), dtype="uint8")
    agree(model, lambda x: x[:, 7:8], noise((3, 9), "uint8"))
    assert not any(module.source.startswith(nvrtc.WIDE) for module in emulator.device.modules)
    x = foreign(emulator, model, (5, 2**30 + 1), "uint8")
    x.memory.array(x.shape, x.dtype)[:, 7] = [1, 2, 3, 4, 5]
    assert model(x).ravel().tolist() == [1, 2, 3, 4, 5]


def test_a_large_product_of_small_indices_does_not_wrap(gpu):
    def build(x):
        return op.arange(0, x.shape[0] * x.shape[0] * x.shape[0], x.shape[0] * x.shape[0], dtype="int64")

    assert gpu.compile(build, ("n",))(noise((2000,))).tolist() == list(range(0, 2000**3, 2000**2))


def test_the_wide_build_and_launches_past_the_limit_of_a_grid(gpu, monkeypatch):
    monkeypatch.setattr(program, "NARROW_LIMIT", 0)
    monkeypatch.setattr(program, "MAX_BLOCKS", 2)
    model = gpu.compile(lambda x, y: nn.softmax(x @ y), (9, 8), (8, 130))
    agree(model, lambda x, y: references.softmax(x @ y), noise((9, 8)), noise((8, 130)))
    gpu.assert_ran(*["small"] * 3, *["rows"] * 2)


def test_running_out_of_memory_spoils_nothing(gpu):
    model = gpu.compile(lambda x: op.cumsum(op.outer(x, x), axis=0), ("n",))
    with pytest.raises(OutOfMemoryError):
        model(np.zeros(2**20, np.float32))
    agree(model, lambda x: np.outer(x, x).cumsum(0), noise((3,)))


def test_a_saved_model_runs_without_being_compiled_again(gpu, tmp_path, monkeypatch):
    model = gpu.compile(layers, ("n", 8))
    model.save(tmp_path / "model.rlx")
    monkeypatch.delattr(nvrtc, "compile_kernels")
    for copy in (relax.load(tmp_path / "model.rlx"), pickle.loads(pickle.dumps(model))):
        agree(copy, layers_in_numpy, noise((3, 8)))


@pytest.mark.parametrize(
    ("arch", "form"), [(80, b"\x7fELF"), (86, b"\x7fELF"), (90, b"\x7fELF"), (990, b"//"), (75, None)]
)
def test_only_an_unknown_gpu_is_given_ptx_and_an_earlier_one_is_refused(emulator, arch, form):
    emulator.settings["arch"] = arch
    model = relax.compile(function(op.negative, ("n",)), "cuda -arch=sm_80")
    assert emulator.device is None
    if form is None:
        with pytest.raises(DeviceError, match="compile for 'cuda -arch=sm_75'"):
            model(noise((3,)))
    else:
        agree(model, np.negative, noise((3,)))
        image = emulator.device.modules[0].image
        assert image.startswith(form)
        assert (image == model.exe.code.blobs["kernel0.cubin"]) == (arch < 90)


def test_plain_cuda_asks_the_device(emulator):
    emulator.settings["arch"] = 86
    assert relax.build(function(op.negative, ("n",)), "cuda").code.meta["arch"] == 86


def test_a_callback_fills_a_tensor_on_the_device(gpu):
    relax.register_func("tests.cuda.double", lambda x, out: out.copyfrom(x.numpy() * 2), override=True)
    ty = relax.TensorType((4,), "float32")
    model = gpu.compile(lambda x: -relax.call_dps_packed("tests.cuda.double", (op.exp(x),), ty), (4,))
    agree(model, lambda x: -2 * np.exp(x), noise((4,)))
