"""`torch.compile(model, backend="relax")`."""

import gc
import sys

import numpy as np
import pytest
import torch
from torch import nn

import relax
from relax_frontend_torch import watching
from relax_frontend_torch.tensors import to_array, to_tensor
from tests.pytorch.harness import assert_close, rand


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The models that the backend compiles. Tests run without gradients."""
    torch.compiler.reset()
    made, original = [], relax.compile
    monkeypatch.setattr(relax, "compile", lambda *args: made.append(original(*args)) or made[-1])
    with torch.no_grad():
        yield made


def agrees(compiled, model, *args):
    assert_close([compiled(*args)], [model(*args)])


def test_one_build_serves_every_shape_with_the_weights_inside(builds):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.TransformerEncoderLayer(8, 2, 16)).eval()
    compiled = torch.compile(model, backend="relax", dynamic=True)
    for shape in ((3, 5, 8), (4, 9, 8), (2, 17, 8)):
        agrees(compiled, model, rand(*shape))
    assert len(builds) == 1
    assert [spec.dtype for spec in builds[0].inputs if spec.shape] == ["float32"]


def test_numbers_graph_breaks_mutation_and_strides():
    def function(x, k, factor):
        x.add_(1)
        y = (x * (1 / factor) + k).t()
        torch._dynamo.graph_break()
        return y.t().view(-1), y + 1, x.shape[0] + k

    compiled = torch.compile(function, backend="relax", dynamic=True)
    for shape, k, factor in (((3, 4), 5, 0.5), ((5, 2), -7, 1.25)):
        ours, theirs = rand(*shape), rand(*shape)
        actual, expected = compiled(ours, k, factor), function(theirs, k, factor)
        assert_close([*actual[:2], ours], [*expected[:2], theirs])
        assert (actual[1].stride(), actual[2]) == (expected[1].stride(), expected[2])


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[1, 1].add_(1),
    "other data": lambda layer: setattr(layer.weight, "data", layer.weight + 1),
    "other parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
    "through numpy": lambda layer: np.add(layer.bias.numpy(), 1, out=layer.bias.numpy()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_never_stale(change, builds):
    layer, x = nn.Linear(4, 4), rand(2, 4)
    compiled = torch.compile(layer, backend="relax")
    for _ in range(4):
        agrees(compiled, layer, x)
        CHANGES[change](layer)
    assert len(builds) <= 3 or change == "other parameter"


def test_memory_that_numpy_shares_is_read_on_every_call(builds):
    layer, x = nn.Linear(4, 4), rand(2, 4)
    view, compiled = layer.weight.numpy(), torch.compile(layer, backend="relax")
    for _ in range(2):
        agrees(compiled, layer, x)
        view += 1
    assert len(builds) == 1


def test_unchanged_weights_are_neither_hashed_nor_packed_again(builds, monkeypatch):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), rand(2, 4)
    compiled = torch.compile(lambda layer, x: layer(x), backend="relax")
    expected = [first(x), second(x)]
    assert_close([compiled(first, x), compiled(second, x)], expected)
    monkeypatch.setattr(watching, "hashlib", None)
    assert_close([compiled(first, x), compiled(second, x)], expected)
    assert len(builds) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="mapped files are recognised through /proc")
def test_weights_in_a_mapped_checkpoint_are_packed_and_watched(builds, tmp_path):
    layer, x = nn.Linear(4, 4), rand(2, 4)
    torch.save(layer.state_dict(), tmp_path / "weights.pt")
    layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    compiled = torch.compile(layer, backend="relax")
    agrees(compiled, layer, x)
    assert len(builds[0].inputs) == 1
    layer.weight.data.mul_(2)
    agrees(compiled, layer, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_cross_without_copies(dtype):
    tensor = rand(3, 4, dtype=dtype)
    back = to_tensor(to_array(tensor))
    gc.collect()
    assert (back.data_ptr(), back.dtype) == (tensor.data_ptr(), dtype)


def test_gradients_training_and_unknown_options_are_refused():
    x = rand(2, 4)
    compiled = torch.compile(nn.Linear(4, 4), backend="relax")
    with torch.inference_mode():
        assert compiled(x).shape == (2, 4)
    with torch.enable_grad(), pytest.raises(Exception, match=r"needs gradients.*torch\.no_grad"):
        compiled(x)
    for layer in (nn.Dropout(), nn.BatchNorm1d(4)):
        with pytest.raises(Exception, match="training mode"):
            torch.compile(layer, backend="relax")(x)
    with pytest.raises(Exception, match=r"cholesky.*\n.*test_backend.py:\d+"):
        torch.compile(lambda x: torch.linalg.cholesky(x @ x.T), backend="relax")(x)
    with pytest.raises(Exception, match="the one option 'target', not 'speed'"):
        torch.compile(nn.ReLU(), backend="relax", options={"speed": 11})(x)
