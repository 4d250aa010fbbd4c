"""The error of the opt-in passes that trade accuracy for size. With `-s` it prints the manual's table."""

import pytest

import relax
from benchmarks.models import make_inputs, model_path, relative_error
from relax import transform

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["minilm", "smollm2"])
def test_error_of_lossy_passes(name):
    mod, inputs = relax.frontend.onnx.from_onnx(model_path(name)), make_inputs(name, 1, 32)
    exact = relax.compile(mod).run(inputs)
    for pass_name, options, limit in [
        ("ToMixedPrecision", {}, 0.01),
        ("ToMixedPrecision", {"dtype": "bfloat16"}, 0.1),
        ("QuantizeWeights", {"bits": 8, "group_size": 32}, 0.05),
        ("QuantizeWeights", {"bits": 8, "group_size": 128}, 0.05),
        ("QuantizeWeights", {"bits": 4, "group_size": 32}, 0.5),
        ("QuantizeWeights", {"bits": 4, "group_size": 128}, 0.6),
    ]:
        lossy = transform.get_pass(pass_name, **options)(mod)
        error = relative_error(relax.compile(lossy).run(inputs), exact)
        print(f"{name}: {pass_name} {options}: {error:.1e}")
        assert 0 < error < limit
