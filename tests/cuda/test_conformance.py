"""The suites that every target shares."""

import pytest

import relax
from relax.testing import conformance_cases, random_case
from tests.cuda.harness import sampled
from tests.op import harness
from tests.op.cases import CASES


@pytest.mark.parametrize("case", conformance_cases(), ids=str)
def test_conformance(gpu, case):
    case.check(gpu.target)


@pytest.mark.parametrize(
    ("gpu", "case"), sampled(CASES, 40), indirect=["gpu"], ids=lambda x: getattr(x, "name", x)
)
def test_operators(gpu, case):
    if gpu.target == "cuda":
        # A GPU's machine has its own releases of the references, and onnx before 1.24 resizes differently.
        try:
            harness.check(case, "numpy")
        except AssertionError:
            pytest.skip("this machine's reference disagrees with the numpy target too")
    harness.check(case, gpu.target)


@pytest.mark.parametrize(("gpu", "seed"), sampled(range(100, 130), 30), indirect=["gpu"])
def test_random_programs(gpu, seed):
    random_case(seed).check(gpu.target)


def test_code_for_the_oldest_gpus_needs_no_later_instruction(emulator):
    emulator.settings["arch"] = 75
    for case in conformance_cases():
        if case.name in ("attention", "matmul_with_weights"):
            case.check("cuda -arch=sm_75")
            assert "cp.async" not in relax.build(case.mod, "cuda -arch=sm_75").source("assembly")
