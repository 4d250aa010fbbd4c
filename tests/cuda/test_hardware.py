"""The smallest checks, which `make gpu` begins with: a launch, each inline instruction against what it is
defined to do, and the exchange of tensors. On the emulator they check that, and themselves."""

import numpy as np
import pytest

from relax import dtypes, op
from relax.errors import BoundsError
from relax.testing import assert_close
from relax_target_cuda import nvrtc
from relax_target_cuda.emit.primitives import memory_type
from relax_target_cuda.instructions import INSTRUCTIONS
from relax_target_cuda.runtime import cupy_driver
from relax_target_cuda.runtime.driver import Call, Module
from relax_target_cuda.runtime.tensor import DeviceTensor
from tests.cuda.harness import agree, noise, sampled

LANES = np.arange(32)
GROUP, MEMBER = LANES // 4, LANES % 4
slow_on_the_emulator = pytest.mark.parametrize(
    "gpu",
    [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("real_gpu", marks=pytest.mark.gpu)],
    indirect=True,
)


def in_a_warp(body, given, count):
    """Run `body` for each lane, with its row of the words `given` as `in`, and `count` words as `out`."""
    given = np.ascontiguousarray(given).view(np.uint32).reshape(32, -1)
    text = f"""KERNEL(32) probe(const uint32* all, uint32* results,
        void* report, int64 step, int64 first, void* table) {{
      const uint32* in = all + threadIdx.x * {given.shape[1]};
      uint32* out = results + threadIdx.x * {count};
      uint32* shared = (uint32*)shared_memory + threadIdx.x * 4;
      {body}
    }}"""
    driver = cupy_driver.connect(0)
    if driver.arch < 80:
        pytest.skip("these instructions need sm_80")
    (code,) = nvrtc.compile_kernels(nvrtc.prelude(), [text], driver.arch)
    with driver.exclusive():
        (functions,) = driver.load([Module(nvrtc.prelude() + text, code.cubin, {"probe": 512})])
        source, result = (
            DeviceTensor.uploaded(driver, given),
            DeviceTensor.empty(driver, (32, count), given.dtype),
        )
        driver.launch([Call(functions["probe"], 1, 32, 512, [source.data.ptr, result.data.ptr, 0, 0, 0, 0])])
    return result.numpy()


def words(*shape):
    return np.random.default_rng(0).integers(0, 1 << 32, shape, np.uint32)


@slow_on_the_emulator
def test_one_launch(gpu):
    np.testing.assert_array_equal(
        in_a_warp("out[0] = in[0] + threadIdx.x;", LANES.astype(np.uint32), 1)[:, 0], 2 * LANES
    )


@slow_on_the_emulator
def test_a_graph_follows_its_table(gpu):
    model = gpu.compile(lambda x: op.cumsum(op.negative(x), axis=1) + 1, ("n", 8))
    for rows in (3, 4, 5, 2):
        agree(model, lambda x: 1 - x.cumsum(1), noise((rows, 8)))


@slow_on_the_emulator
def test_conversions(gpu):
    x = noise((32,)) * np.float32(3) ** (LANES - 22).astype(np.float32)
    body = """float x = bit_cast<float>(in[0]); out[0] = float_to_half(x);
      out[1] = bit_cast<uint32>(half_to_float(out[0])); out[2] = to_tf32(x);"""
    half, widened, tf32 = in_a_warp(body, x, 3).T
    np.testing.assert_array_equal(half, x.astype(np.float16).view(np.uint16))
    np.testing.assert_array_equal(widened.view(np.float32), x.astype(np.float16))
    np.testing.assert_array_equal(tf32 >> 13, x.view(np.uint32) + 0x1000 >> 13)


@slow_on_the_emulator
def test_instructions_on_bytes(gpu):
    given = words(32, 4)
    body = """out[0] = dot4(in[0], in[1], 5); out[2] = exchange(in[0], 5);
      out[1] = look_up(in[0] & 0x0F0F0F0F, in[0], in[1], in[2], in[3]);"""
    dot, found, exchanged = in_a_warp(body, given, 3).T.copy()
    signed = given.view(np.int8).astype(int)
    np.testing.assert_array_equal(dot.view(np.int32), (signed[:, :4] * signed[:, 4:8]).sum(1) + 5)
    np.testing.assert_array_equal(
        found.view(np.int8).reshape(32, 4), np.take_along_axis(signed, signed[:, :4] & 15, 1)
    )
    np.testing.assert_array_equal(exchanged, given[LANES ^ 5, 0])


@pytest.mark.parametrize(("gpu", "count"), sampled([1, 2, 4]), indirect=["gpu"])
def test_a_copy_in_the_background(gpu, count):
    body = f"""start_copy<{4 * count}>(shared, in, threadIdx.x % 3); commit_copies(); wait_for_copies<0>();
      for (int i = 0; i < {count}; ++i) out[i] = shared[i];"""
    given = words(32, 4)
    np.testing.assert_array_equal(in_a_warp(body, given, count), given[:, :count] * (LANES % 3 > 0)[:, None])


@pytest.mark.parametrize(("gpu", "transposed"), sampled([False, True]), indirect=["gpu"])
def test_loading_matrices(gpu, transposed):
    body = f"copy<4>(shared, in); __syncthreads(); load_matrices<{int(transposed)}>(out, shared);"
    matrices = (given := words(32, 4)).view(np.uint16).reshape(4, 8, 8)
    expected = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(4, 32, 2).swapaxes(0, 1)
    np.testing.assert_array_equal(in_a_warp(body, given, 4).view(np.uint16).reshape(32, 4, 2), expected)


@pytest.mark.parametrize(
    ("gpu", "instruction"), sampled(INSTRUCTIONS), indirect=["gpu"], ids=lambda x: getattr(x, "function", x)
)
def test_the_tensor_cores(gpu, instruction):
    types = list(map(dtypes.to_numpy, instruction.operands))
    depth, random = 32 // types[0].itemsize, np.random.default_rng(0)
    a, b = (random.integers(-99, 99, (rows, depth)).astype(dtype) for rows, dtype in zip((16, 8), types))
    left, right = a.view(np.uint32), b.view(np.uint32)
    fragments = [left[GROUP + 8 * lower, MEMBER + 4 * later] for later in (0, 1) for lower in (0, 1)]
    fragments += [right[GROUP, MEMBER + 4 * later] for later in (0, 1)]
    sums = memory_type(instruction.sums)
    body = f"""{sums} c[4] = {{1, 1, 1, 1}}; {instruction.function}(c, in, in + 4);
      for (int i = 0; i < 4; ++i) out[i] = (int32)c[i];"""
    product = a.astype(float) @ b.astype(float).T + 1
    expected = np.stack(
        [product[GROUP + 8 * lower, MEMBER * 2 + odd] for lower in (0, 1) for odd in (0, 1)], 1
    )
    np.testing.assert_array_equal(in_a_warp(body, np.stack(fragments, 1), 4).view(np.int32), expected)


# Other libraries, which only a card can show


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.gpu
def test_cupy_arrays_pass_both_ways_on_any_stream(real_gpu):
    import cupy

    main, x = real_gpu.compile(op.negative, ("n", 8)).vm["main"], noise((64, 8))
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream()):
        with stream:
            array = cupy.asarray(x)
            for given, same in ((array, x), (array[::2], x[::2]), (OnlyInterface(array), x)):
                np.testing.assert_array_equal(cupy.from_dlpack(main(given)).get(), -same)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_tensors_pass_both_ways(real_gpu, dtype):
    import torch

    main = real_gpu.compile(op.negative, ("n", 8), dtype=dtype).vm["main"]
    x = torch.randn(64, 8, device="cuda", dtype=getattr(torch, dtype))
    for given in (x, x[::2], torch._neg_view(x), x.clone().requires_grad_()):
        assert torch.equal(torch.from_dlpack(main(given)), -given)


@pytest.mark.gpu
def test_an_input_may_be_overwritten_on_the_stream_of_pytorch(real_gpu):
    import torch

    main = real_gpu.compile(lambda x: x @ x @ x, (2048, 2048)).vm["main"]
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            x = torch.ones(2048, 2048, device="cuda")
            result = main(x)
            x.zero_()
            assert bool((torch.from_dlpack(result) == 2048**2).all())


@pytest.mark.gpu
def test_pytorch_captures_a_call(real_gpu):
    import torch

    main = real_gpu.compile(lambda x: op.cumsum(-x, axis=1) + 1, (3, 8)).vm["main"]
    x, graph = torch.zeros(3, 8, device="cuda"), torch.cuda.CUDAGraph()
    main(x)
    with torch.cuda.graph(graph):
        y = torch.from_dlpack(main(x))
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(y.cpu().numpy(), (1 - x.cumsum(1)).cpu().numpy())


@pytest.mark.gpu
def test_a_bad_index_on_the_device_is_raised_by_its_result(real_gpu):
    import torch

    main = real_gpu.compile(lambda x, i: op.take(x, i, axis=0), (4,), (1,), dtype=["float32", "int64"]).vm[
        "main"
    ]
    x = torch.ones(4, device="cuda")
    main(x, torch.tensor([3], device="cuda"))
    result = main(x, torch.tensor([4], device="cuda"))
    with pytest.raises(BoundsError):
        torch.from_dlpack(result)
