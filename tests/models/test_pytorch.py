"""Real models of transformers, each exported and compiled once, against PyTorch's eager mode."""

import pytest

from benchmarks.engines import ENGINES, Job
from benchmarks.models import make_inputs, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.no_round_trip]


@pytest.mark.parametrize("name", ["bert", "resnet50", "gpt2", "smollm2"])
def test_one_compilation_agrees_at_three_shapes(name):
    job = Job(name, path=None, inputs={}, threads=2)
    ours, eager = ENGINES["relax-torch"].load(job), ENGINES["torch"].load(job)
    errors = {}
    for batch, length in ((1, 1), (2, 7), (3, 131)):
        inputs = make_inputs(name, batch, length, padded=True, seed=length)
        errors[batch, length] = relative_error(ours(inputs), eager(inputs))
    assert max(errors.values()) < 1e-4, errors
