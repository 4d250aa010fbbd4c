"""Rows of symbolic and odd lengths are moved as vectors too. The emulator traps a misaligned one."""

import numpy as np
import pytest

import relax
from relax import op
from relax.op import nn
from relax.testing import references
from tests.cuda.harness import agree, noise, sampled


def test_rows_of_a_symbolic_length_have_a_version_for_whole_vectors(gpu):
    model = gpu.compile(nn.softmax, (5, "n"))
    for length in (24, 23, 4, 1, 1027):
        agree(model, references.softmax, noise((5, length)))
    phases = model.exe.source().split("KERNEL(")[:-1]
    assert len(phases) == 4
    assert all("copy<4>(&in" in phase and ", &out" in phase for phase in phases)


@pytest.mark.parametrize(("gpu", "dtype"), sampled(["float32", "float16"], 2), indirect=["gpu"])
def test_a_vector_of_a_map_may_span_the_end_of_a_row(gpu, dtype):
    model = gpu.compile(lambda x, bias, scale: (x + bias) * scale, ("n", 7), (7,), ("n", 1), dtype=dtype)
    for rows in (1, 75):
        arrays = noise((rows, 7), dtype), noise((7,), dtype), noise((rows, 1), dtype)
        agree(model, lambda x, bias, scale: (x + bias) * scale, *arrays)
    assert all(f"{access}.v" in model.exe.source("assembly") for access in ("ld.global", "st.global"))


@pytest.mark.parametrize(
    ("gpu", "case"), sampled([(131, "float32"), (2051, "float32"), (258, "float16")], 3), indirect=["gpu"]
)
def test_a_norm_of_odd_rows(gpu, case):
    (length, dtype), shape = case, (9, case[0])
    weight = noise((length,), dtype)
    model = gpu.compile(lambda x: nn.layer_norm(x, relax.const(weight), None), shape, dtype=dtype)
    agree(model, lambda x: references.standardized(x) * weight.astype(float), noise(shape, dtype))
    assert all(f"{access}.v" in model.exe.source("assembly") for access in ("ld.global", "st.global"))


@pytest.mark.parametrize(("gpu", "length"), sampled([1027, 255, 4099], 3), indirect=["gpu"])
def test_equal_rows_have_equal_sums_wherever_they_start(gpu, length):
    row = noise((length,)) * np.float32(10) ** noise((length,), "int32", 1).clip(0, 6).astype(np.float32)
    model = gpu.compile(lambda x: op.sum(x, axis=1), ("n", length))
    sums = model(np.tile(row, (9, 1)))
    assert len(set(sums.tolist())) == 1
    np.testing.assert_allclose(sums[0], row.sum(dtype=float), atol=1e-6 * np.abs(row).sum())
    assert "copy<4>(&in" in model.exe.source()


@pytest.mark.parametrize(
    ("gpu", "case"),
    sampled([("float16", False), ("float32", True), ("int8", False)], 3),
    indirect=["gpu"],
)
def test_an_operand_that_many_tiles_read_is_first_padded(gpu, case):
    dtype, is_transposed = case
    out_dtype = "int32" if dtype == "int8" else dtype

    def build(a, b):
        return op.matmul(a, op.permute_dims(b) if is_transposed else b, out_dtype=out_dtype)

    shape = (37, 19) if is_transposed else (19, 37)
    model = gpu.compile(build, ("m", 19), shape, dtype=dtype, options="-multiprocessors=1")
    b = noise(shape, dtype)
    # Only `b` is worth a copy, since `a` meets just 37 columns.
    for rows, phases in ((67, ["transpose" if dtype == "int8" else "map", "medium"]), (9, ["small"])):
        agree(
            model, lambda a, b: a.astype(float) @ (b.T if is_transposed else b), noise((rows, 19), dtype), b
        )
        gpu.assert_ran(*phases)
