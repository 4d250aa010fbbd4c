"""MiniLM from a `.rlx` file and from C, against ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relax
from benchmarks.engines import Job, load_onnxruntime
from benchmarks.models import make_inputs, model_path, relative_error

pytestmark = pytest.mark.slow


def command(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def reference():
    return load_onnxruntime(Job("minilm", model_path("minilm"), inputs={}, threads=1))


def test_from_a_saved_file(reference, tmp_path):
    command(sys.executable, "-m", "relax", "compile", model_path("minilm"), "-o", tmp_path / "minilm.rlx")
    inputs = make_inputs("minilm", 3, 37, padded=True)
    outputs = relax.load(tmp_path / "minilm.rlx", verify=True).run(inputs)
    assert relative_error(outputs, reference(inputs)) < 1e-4


def test_from_the_c_example(reference, tmp_path):
    command(sys.executable, "-m", "relax", "export", model_path("minilm"), "-o", tmp_path, "--name", "minilm")
    source, program = Path(__file__).parents[2] / "examples/c/embed.c", tmp_path / "embed"
    for linked in ([tmp_path / "minilm.o"], [f"-L{tmp_path}", "-lminilm", f"-Wl,-rpath,{tmp_path}"]):
        command("cc", "-Wall", "-Werror", f"-I{tmp_path}", source, *linked, "-lpthread", "-lm", "-o", program)
        for length in (1, 4, 130):
            inputs = make_inputs("minilm", 1, length) | {"token_type_ids": np.zeros((1, length), np.int64)}
            printed = command(program, tmp_path / "minilm.weights", *map(str, inputs["input_ids"][0]))
            assert relative_error([np.float32(printed.split())], [reference(inputs)[0][0].mean(0)]) < 1e-4
