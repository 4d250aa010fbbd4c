"""Exports for AArch64 under qemu-user, for `nox -s aarch64`, which checks that the tools are there."""

import itertools

import numpy as np
import pytest

import relax
from relax.testing import assert_close, conformance_cases
from tests.deploy.exported import StatusError, run_in_c
from tests.deploy.programs import DYNAMIC_CALLS, Dynamic, encoded, encoder, tokens

pytestmark = pytest.mark.slow

TOOLS = {
    "compiler": ("aarch64-linux-gnu-gcc", "-static"),
    "launcher": ("qemu-aarch64", "-cpu", "neoverse-n1"),
}


def export(mod, folder, cpu="generic"):
    return relax.build(mod, f"llvm -mtriple=aarch64-linux-gnu -mcpu={cpu}").export_library(folder)


@pytest.mark.parametrize("cpu", ["generic", "neoverse-n1"])
def test_a_model_runs_at_any_shape_on_two_threads(cpu, tmp_path):
    library = export(encoder(), tmp_path, cpu)[-1]
    assert (library.name, library.read_bytes()[18]) == ("libmodel.so", 183)  # ELF's number for AArch64
    for shape in itertools.product((1, 5), (0, 1, 67)):
        assert_close(*run_in_c(tmp_path, [tokens(*shape)], **TOOLS), encoded(tokens(*shape)))
    with pytest.raises(StatusError, match=r"size 50 \(it came to 51\)"):
        run_in_c(tmp_path, [[[51]]], **TOOLS)


def test_an_older_cpu_is_noticed(tmp_path):
    export(encoder(), tmp_path, "neoverse-n1")
    with pytest.raises(StatusError, match="status 98"):
        run_in_c(tmp_path, [tokens(1, 1)], **TOOLS | {"launcher": ("qemu-aarch64", "-cpu", "cortex-a53")})


def test_what_the_vm_does_between_kernels(tmp_path):
    export(Dynamic, tmp_path)
    for function, inputs, expected in DYNAMIC_CALLS:
        for actual, wanted in zip(run_in_c(tmp_path, inputs, function, **TOOLS), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("case", conformance_cases(), ids=str)
def test_the_conformance_suite(case, tmp_path):
    export(case.mod, tmp_path)
    for example in case.examples:
        if example.error:
            with pytest.raises(StatusError, match=r"status [12]: "):
                run_in_c(tmp_path, example.inputs, **TOOLS)
        else:
            for actual, wanted in zip(
                run_in_c(tmp_path, example.inputs, **TOOLS), example.outputs, strict=True
            ):
                assert_close(actual, wanted)
