import re

import numpy as np
import pytest

import relax
from relax import op
from relax.errors import CompileError, DeviceError
from tests.llvm.reference import compiled, normal

ARM = "llvm -mtriple=aarch64-linux-gnu"
INTEL = "llvm -mtriple=x86_64-linux-gnu"


def busiest_loop(assembly, instruction):
    """The instructions of the single-block loop that has most of those which match."""
    loops = re.findall(r"^(\.LBB\w+):[^\n]*\n((?:\t[^\n]*\n)*?)\t(?:j|b\.|cb)\w+\t[^\n]*\1\n", assembly, re.M)
    return max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))


@pytest.mark.parametrize(
    ("target", "fma", "count"),
    [
        (f"{INTEL} -mcpu=skylake-avx512", r"vfmadd\d+ps\t.*zmm", 48),
        (f"{INTEL} -mcpu=core-avx2", r"vfmadd\d+ps\t.*ymm", 48),
        (f"{ARM} -mcpu=neoverse-n1", r"fmla\tv\d+\.4s", 48),
    ],
)
def test_the_inner_loop_is_vector_fmas_without_spills(target, fma, count):
    x = relax.var("x", ("m", 256))
    loop = busiest_loop(compiled([x], x @ normal(256, 128), target).exe.source("assembly"), fma)
    assert len(re.findall(fma, loop)) == count
    assert not re.search(r"\bsp\b|%rsp|Spill|Reload", loop), loop


@pytest.mark.parametrize(
    ("target", "weight", "instruction", "count"),
    [
        (f"{INTEL} -mcpu=cascadelake", 100, "vpdpbusd", 24),
        (f"{INTEL} -mcpu=alderlake", 100, "vpdpbusd", 12),
        (f"{INTEL} -mcpu=skylake-avx512", 100, "vpmaddwd", 24),
        (f"{INTEL} -mcpu=skylake-avx512", 64, "vpmaddubsw", 24),
        (f"{INTEL} -mcpu=core-avx2", 100, "vpmaddwd", 12),
        (f"{INTEL} -mcpu=core-avx2", 64, "vpmaddubsw", 10),
        (f"{ARM} -mcpu=neoverse-n1", 100, "sdot", 24),
    ],
)
def test_integer_products_use_the_instruction_that_the_machine_has(target, weight, instruction, count):
    x, w = relax.var("x", ("m", 256), "uint8"), np.full((256, 128), weight, np.int8)
    assembly = compiled([x], op.nn.quantized_matmul(x, w), target).exe.source("assembly")
    loop = busiest_loop(assembly, instruction)
    assert loop.count(instruction) >= count
    assert not re.search(r"\bsp\b|%rsp", loop), loop


def test_generated_code_calls_no_library():
    x = relax.var("x", ("n",))
    results = [
        op.exp(x),
        op.log(x),
        op.sin(x),
        op.power(x, x),
        op.erf(x.astype("float64")),
        x.astype("bfloat16"),
    ]
    for target in (f"{INTEL} -mcpu=core-avx2", ARM):
        assembly = compiled([x], results, target).exe.source("assembly")
        assert not re.findall(r"\t(?:callq?|bl)\t[a-z_]\w+", assembly)


def test_code_for_another_machine_is_refused_when_it_is_run():
    x = relax.var("x", ("n",))
    models = [
        compiled([x], x + 1, target)
        for target in (ARM, "llvm -mtriple=x86_64-apple-darwin", "llvm -mtriple=arm64-apple-darwin")
    ]
    refusals = 0
    for model in models:
        try:
            model(normal(3))
        except DeviceError as error:
            refusals += "this code is for" in str(error)
    assert refusals >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{INTEL} -mcpu=haswel", "did you mean 'haswell'"),
        ("llvm -mattr=+warp", "unknown feature"),
        ("llvm -mtriple=riscv64-linux-gnu", "x86-64 and AArch64"),
        ("llvm -vector-bits=100", "one of 128, 256, 512"),
        ("llvm -fast", "no option -fast"),
    ],
)
def test_wrong_options_are_named(options, message):
    x = relax.var("x", ("n",))
    with pytest.raises(CompileError, match=message):
        compiled([x], x + 1, options)
