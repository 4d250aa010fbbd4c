"""Layers against PyTorch's, and their weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import relax
from relax.errors import BuilderError, DTypeError, ModelError, ShapeError
from relax.frontend import nn
from tests.op.harness import CPU_TARGETS

T = torch.nn
IMAGE = (4, 7, 6)
LAYERS = {
    "Linear": (nn.Linear(5, 3), T.Linear(5, 3), (2, 5)),
    "Conv1D": (nn.Conv1D(4, 6, 3, 2, 1, bias=False), T.Conv1d(4, 6, 3, 2, 1, bias=False), (4, 9)),
    "Conv2D": (
        nn.Conv2D(4, 6, (3, 2), dilation=2, groups=2),
        T.Conv2d(4, 6, (3, 2), dilation=2, groups=2),
        IMAGE,
    ),
    "Conv3D": (nn.Conv3D(1, 2, 2), T.Conv3d(1, 2, 2), (1, 3, 3, 3)),
    "ConvTranspose1D": (nn.ConvTranspose1D(4, 2, 3, 2, 1, 1), T.ConvTranspose1d(4, 2, 3, 2, 1, 1), (4, 5)),
    "ConvTranspose2D": (
        nn.ConvTranspose2D(4, 6, 2, 2, groups=2),
        T.ConvTranspose2d(4, 6, 2, 2, groups=2),
        IMAGE,
    ),
    "LayerNorm": (nn.LayerNorm((7, 6)), T.LayerNorm((7, 6)), IMAGE),
    "RMSNorm": (nn.RMSNorm(6, bias=False), T.RMSNorm(6, 1e-5), IMAGE),
    "GroupNorm": (nn.GroupNorm(2, 4), T.GroupNorm(2, 4), IMAGE),
    "BatchNorm": (nn.BatchNorm(4), T.BatchNorm2d(4), IMAGE),
    "MaxPool2D": (nn.MaxPool2D(2), T.MaxPool2d(2), IMAGE),
    "AvgPool2D": (nn.AvgPool2D(3, 2, 1), T.AvgPool2d(3, 2, 1), IMAGE),
    "AdaptiveAvgPool2D": (nn.AdaptiveAvgPool2D(2), T.AdaptiveAvgPool2d(2), IMAGE),
    "GELU_tanh": (nn.GELU("tanh"), T.GELU("tanh"), IMAGE),
    **{name: (getattr(nn, name)(1), getattr(T, name)(1), IMAGE) for name in ("Softmax", "LogSoftmax")},
    **{
        name: (getattr(nn, name)(), getattr(T, name)(), IMAGE)
        for name in (
            "Identity",
            "Flatten",
            "ReLU",
            "ReLU6",
            "LeakyReLU",
            "ELU",
            "GELU",
            "SiLU",
            "Sigmoid",
            "Tanh",
            "Softplus",
        )
    },
}


def exported(model, shape, dtype="float32"):
    return relax.compile(model.export({"forward": {"x": nn.spec.Tensor(("n", *shape), dtype)}}), "numpy")


def perceptrons():
    ours = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3), nn.LogSoftmax())
    return ours, T.Sequential(T.Linear(4, 5), T.ReLU(), T.Linear(5, 3), T.LogSoftmax(-1))


def assert_same(result, expected):
    np.testing.assert_allclose(result, expected.detach().numpy(), rtol=1e-5, atol=1e-5)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_agrees_with_pytorch(name):
    ours, theirs, shape = LAYERS[name]
    for weight in theirs.state_dict().values():
        if weight.is_floating_point():
            weight.uniform_(0.1, 1)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, *shape)
    assert_same(exported(ours, shape)(x.numpy()), theirs.eval()(x))


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_layers_inside_a_block_builder(target):
    model, reference = perceptrons()
    bb = relax.BlockBuilder()
    with bb.function("main"):
        data = relax.testing.nn.Placeholder((relax.tir.Var("n", "int64"), 4), name="data")
        bb.emit_func_output(model(data), params=[data, *model.parameters()])
    main = relax.VirtualMachine(relax.build(bb.get(), target), relax.cpu())["main"]
    assert_same(
        main(np.ones((1, 4), "float32"), *nn.init_params(bb.get())).numpy(), torch.full((1, 3), -np.log(3))
    )
    model.load_state_dict(reference.state_dict())
    for x in (torch.randn(5, 4), torch.randn(0, 4)):
        assert_same(main(x.numpy(), *nn.init_params(bb.get())).numpy(), reference(x))


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.blocks = nn.Embedding(7, 3), {"first": nn.ModuleList([nn.LayerNorm(3)])}
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))

    def doubled(self, x):
        return nn.emit(nn.emit_te(lambda a: a * 2, x) + self.blocks["first"][0].weight)


def test_tied_weights_and_several_methods():
    model = Tied().initialize(1)
    methods = {"forward": {"ids": nn.spec.Tensor(["n"], "int64")}, "doubled": {"x": nn.spec.Tensor([3])}}
    mod, named = model.export_tvm(methods)
    assert [name for name, _ in named] == ["embed.weight", "blocks.first.0.weight", "blocks.first.0.bias"]
    vm, table = relax.VirtualMachine(relax.build(mod, "numpy"), relax.cpu()), model.embed.weight.data
    np.testing.assert_allclose(
        vm["forward"](np.array([6, 2]), *model.weights().values()).numpy(), table[[6, 2]] @ table.T, 1e-5
    )
    assert vm["doubled"](np.ones(3, "float32"), *model.weights().values()).numpy().tolist() == [3, 3, 3]
    assert model.load_state_dict({"head.weight": -table}, strict=False)[0] == [name for name, _ in named[1:]]
    np.testing.assert_array_equal(model.embed.weight.data, -table)
    with pytest.raises(ModelError, match="tied to another parameter"):
        model.load_state_dict({"head.weight": table, "embed.weight": -table}, strict=False)


def test_sharded_bfloat16_safetensors_and_a_round_trip(tmp_path):
    model, reference = perceptrons()
    weights = reference.bfloat16().state_dict()
    shards = {name: f"part {name[0]}.safetensors" for name in weights}
    for file in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    model.load_safetensors(tmp_path)
    model.save_safetensors(tmp_path / "whole.safetensors")
    copy, x = perceptrons()[0], torch.randn(2, 4)
    copy.load_safetensors(tmp_path / "whole.safetensors")
    assert_same(exported(copy, [4])(x.numpy()), reference.float()(x))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors", "version https://git-lfs", "not a readable safetensors file"),
        ("model.safetensors.index.json", "[]", "not an index"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../a.safetensors"}}', "outside its folder"),
        (
            "model.safetensors.index.json",
            '{"weight_map": {"a": "gone.safetensors"}}',
            "gone.safetensors is not",
        ),
        ("notes.txt", "", "holds no safetensors file"),
    ],
)
def test_bad_weight_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=message):
        nn.Linear(1, 1).load_safetensors(tmp_path)


def test_weights_that_do_not_fit_load_nothing():
    model, weight = nn.Linear(2, 3), np.ones((3, 2))
    with pytest.raises(ModelError, match="missing: bias; unexpected: offset"):
        model.load_state_dict({"weight": weight, "offset": np.ones(3)})
    with pytest.raises(ShapeError, match=r"'bias' has the shape \(3,\), but is given \(2,\)"):
        model.load_state_dict({"weight": weight, "bias": np.ones(2)})
    with pytest.raises(DTypeError, match="'bias' is float32, but is given int8"):
        model.load_state_dict({"weight": weight, "bias": np.ones(3, "int8")})
    with pytest.raises(ModelError, match="no value for weight, bias"):
        exported(model, [2])


def test_mistakes_fail_where_they_are_made():
    with pytest.raises(ShapeError, match="inner sizes differ: 5 and 2"):
        exported(nn.Linear(2, 3).initialize(), [5])
    with pytest.raises(BuilderError, match="needs a function to emit into"):
        nn.emit(relax.const(1))
