"""Training, against PyTorch."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import relax
from relax import op, training
from relax.errors import InputError, ModelError
from relax.training.loss import MSELoss
from relax.training.optimizer import SGD

rng = np.random.default_rng(0)
WEIGHTS = {"w1": (7, 33), "b1": (33,), "w2": (33, 5)}
FIRST = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in WEIGHTS.items()}
BATCHES = [(rng.standard_normal((n, 7), np.float32), rng.integers(0, 5, n)) for n in rng.integers(1, 20, 20)]


def network():
    x, (w1, b1, w2) = relax.var("x", ("n", 7)), (relax.var(*entry) for entry in WEIGHTS.items())
    return relax.IRModule(
        {"main": relax.Function([x, w1, b1, w2], op.tanh(x @ w1 + b1) @ w2).with_attr("num_input", 1)}
    )


def trainer_for(optimizer, target="numpy", mod=None, **options):
    mod = training.SetupTrainer(training.CrossEntropyLoss(), optimizer, **options)(mod or network())
    trainer = training.Trainer(mod, target=target)
    trainer.load_params(FIRST)
    return trainer


def weights_of(trainer):
    return {name: value.numpy() for name, value in trainer.export_params().items()}


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "target"),
    [
        (training.SGD, torch.optim.SGD, {"weight_decay": 0.1}, "numpy"),
        (
            training.MomentumSGD,
            torch.optim.SGD,
            {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
            "numpy",
        ),
        (training.MomentumSGD, torch.optim.SGD, {"momentum": 0.8, "nesterov": True}, "llvm"),
        (training.Adam, torch.optim.Adam, {"betas": (0.8, 0.9), "weight_decay": 0.1}, "numpy"),
        (training.AdamW, torch.optim.AdamW, {}, "llvm"),
    ],
)
def test_twenty_steps_follow_pytorch(ours, theirs, options, target):
    trainer = trainer_for(ours(0.05, **options), target)
    w1, b1, w2 = params = [torch.tensor(value, requires_grad=True) for value in FIRST.values()]
    optimizer = theirs(params, lr=0.05, **options)
    for step, (x, y) in enumerate(BATCHES):
        if step == 10:
            trainer.learning_rate = optimizer.param_groups[0]["lr"] = 0.02
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(torch.tanh(torch.tensor(x) @ w1 + b1) @ w2, torch.tensor(y))
        loss.backward()
        optimizer.step()
        assert trainer.update(x, y).numpy() == pytest.approx(loss.item(), abs=1e-4)
    for found, wanted in zip(weights_of(trainer).values(), params):
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-4)
    assert trainer.steps == 20
    np.testing.assert_allclose(
        relax.compile(trainer.export_module(), "numpy")(x), trainer.predict(x), atol=1e-5
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_losses_are_pytorchs(reduction):
    scores, others, weights = rng.standard_normal((3, 4, 5), np.float32)
    classes, chances, functions = np.int64([1, -100, 4, 0]), np.abs(others), torch.nn.functional
    cases = [
        (training.L1Loss, functions.l1_loss, [scores, others]),
        (training.MSELoss, functions.mse_loss, [scores, others]),
        (training.CrossEntropyLoss, functions.cross_entropy, [scores, classes, np.abs(weights[0])]),
        (training.CategoricalCrossEntropyLoss, functions.cross_entropy, [scores, chances]),
    ]
    for ours, theirs, args in cases:
        func = ours(reduction)(*(relax.TensorType(x.shape, x.dtype) for x in args))
        wanted = theirs(*map(torch.tensor, args), reduction=reduction)
        np.testing.assert_allclose(relax.compile(func, "numpy")(*args), wanted, rtol=1e-5)


def test_resuming_gives_the_same_run(tmp_path):
    first, second = (trainer_for(training.Adam(0.05)) for _ in range(2))
    first.learning_rate = 0.01
    for step, batch in enumerate(BATCHES[:6]):
        if step == 3:
            first.save_checkpoint(tmp_path / "run.safetensors")
        first.update(*batch)
    second.load_checkpoint(tmp_path / "run.safetensors")
    for batch in BATCHES[3:6]:
        second.update(*batch)
    np.testing.assert_equal(weights_of(second), weights_of(first))
    with pytest.raises(ModelError, match="no checkpoint of this model and optimiser"):
        trainer_for(SGD(0.1)).load_checkpoint(tmp_path / "run.safetensors")


def test_an_imported_model_is_fine_tuned_with_its_first_layer_frozen():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]> g (float[n, 7] x) => (y) {
        h = Gemm(x, w1, b1) g = BatchNormalization(h, scale, shift, mean, var)
        s = Mul(g, half) y = MatMul(s, w2) }""")
    ones = {name: np.ones(33, np.float32) for name in ("scale", "shift", "mean", "var")}
    before = FIRST | ones | {"half": np.array(0.5, np.float32)}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in before.items()
    )
    mod = relax.frontend.onnx.from_onnx(proto, keep_params_in_input=True)
    trainer = training.Trainer(
        training.SetupTrainer(training.CrossEntropyLoss(), SGD(0.1), freeze=["?1"])(mod), target="numpy"
    )
    losses = [trainer.update(*BATCHES[0]).numpy() for _ in range(5)]
    assert losses == sorted(losses, reverse=True)
    changed = {name for name, value in weights_of(trainer).items() if (value != before[name]).any()}
    assert changed == {"scale", "shift", "w2"}


class PartlyFixed(torch.nn.Module):
    """It has each way in which a PyTorch model keeps a tensor from being trained."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 4, padding_idx=0)
        self.teacher, self.frozen, self.head, self.unused = (torch.nn.Linear(4, 4) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.register_buffer("spread", torch.rand(4) + 0.5)
        self.temperature = torch.nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        x = self.table(ids) / self.spread
        with torch.no_grad():
            taught = self.teacher(x)
        y = self.frozen(x + taught).relu_()  # a write, so the program is decomposed
        return self.head(y + y.detach() * x + x) * self.temperature


@pytest.mark.parametrize("is_exported", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_pytorch_model_trains_what_pytorch_would(is_exported):
    torch.manual_seed(0)
    model, ids, classes = PartlyFixed().eval(), torch.tensor([0, 1, 4, 1]), torch.tensor([3, 0, 2, 1])
    frontend = relax.frontend.torch
    if is_exported:
        mod = frontend.from_exported_program(torch.export.export(model, (ids,)), keep_params_as_input=True)
    else:
        mod = frontend.from_pytorch(model, [ids], keep_params_as_input=True)
    setup = training.SetupTrainer(training.CrossEntropyLoss(), SGD(0.1, weight_decay=0.1))
    trainer = training.Trainer(setup(mod), target="numpy")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    for _ in range(3):
        trainer.update(ids.numpy(), classes.numpy())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids), classes).backward()
        optimizer.step()
    ours = {name[len("p_") :]: value for name, value in weights_of(trainer).items()}
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(ours[name.replace(".", "_")], value, atol=1e-5, err_msg=name)


def test_a_module_starts_from_its_state_dict_and_keeps_its_statistics():
    norm = relax.frontend.nn.BatchNorm(7).initialize()
    mod, _ = norm.export_tvm({"forward": {"x": relax.frontend.nn.spec.Tensor(["n", 7], "float32")}})
    setup = training.SetupTrainer(training.CrossEntropyLoss(), training.AdamW(0.1))
    trainer = training.Trainer(setup(mod), target="numpy")
    trainer.load_params(norm.state_dict())
    trainer.update(*BATCHES[0])
    changed = {k for k, value in weights_of(trainer).items() if (value != norm.state_dict()[k].data).any()}
    assert changed == {"weight", "bias"}


def test_as_tvm_spells_it():
    x, w, seen = relax.var("x", (2, 3)), relax.var("w", (3, 1)), relax.var("seen", ())
    mod = relax.IRModule(
        {"backbone": relax.Function([x, w, seen], relax.Tuple([x @ w, seen + 1]))},
        {"param_num": 1, "state_num": 1},
    )
    mod = training.SetupTrainer(MSELoss("sum"), SGD(0.1), [relax.TensorType((2, 1), "float32")] * 2)(mod)
    trainer = training.Trainer(mod, relax.VirtualMachine(relax.build(mod, "numpy"), relax.cpu()), relax.cpu())
    trainer.xaiver_uniform_init_params()
    for _ in range(40):
        trainer.update([np.eye(2, 3, dtype="f")], [np.float32([[2], [3]])])
    np.testing.assert_allclose(trainer.predict(np.eye(2, 3, dtype="f")), [[2], [3]], atol=1e-3)
    assert trainer.export_states()["seen"].numpy() == 40

    adam = training.Adam(0.5).init([w, seen])
    values = np.ones((3, 1), "f"), np.float32(1)
    (new, _), state = relax.compile(adam.get_function(), "numpy")(values, values, adam.state)
    assert (new[0, 0], state[0]) == (pytest.approx(0.5), 1)


def test_fake_quantisation_learns_and_becomes_integer_products():
    trainer = trainer_for(training.Adam(0.02), "llvm", relax.transform.InsertFakeQuantization(0.9)(network()))
    x, y = BATCHES[0]
    losses = [trainer.update(x, y).numpy() for _ in range(40)]
    assert losses[-1] < losses[0] / 4
    simulated, weights = trainer.predict(x).numpy(), weights_of(trainer)
    assert 1e-4 < np.abs(simulated - np.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"]).max() < 0.5
    model = relax.compile(trainer.export_module(), "llvm")
    np.testing.assert_allclose(model(x), simulated, atol=0.02)
    assert sum("quantized_matmul" in step.name for step in model.exe.steps()) == 2


@pytest.mark.slow
def test_the_example_loses_less_than_a_point_in_8_bits():
    wide, narrow = runpy.run_path(Path(__file__).parents[2] / "examples" / "quantized_digits.py")[
        "accuracies"
    ]()
    assert wide > 95 and narrow > wide - 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: trainer_for(SGD(0.1), freeze=["w3"]), "matches no weight"),
        (lambda: trainer_for(SGD(0.1), freeze=["*"]), "no weight left"),
        (
            lambda: trainer_for(
                SGD(0.1), mod=relax.IRModule({"main": network()["main"].without_attr("num_input")})
            ),
            "keep_params_in_input",
        ),
        (lambda: trainer_for(SGD(0.1)).load_params({"w1": np.zeros(3, "f")}), "cannot be set to"),
        (lambda: trainer_for(SGD(0.1)).load_params([]), "each of 3"),
        (lambda: training.Trainer(network()), "SetupTrainer"),
        (lambda: training.Adam(betas=(1, 0.9)), "less than 1"),
        (lambda: SGD(float("nan")), "lr must be"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_loss_is_appended_as_in_tvm():
    x, w = relax.var("x", ("n", 3)), relax.var("w", (3, 2))
    rows = relax.TensorType(("rows", 2), "float32")
    mod = relax.IRModule({"predict": relax.Function([x, w], relax.Tuple([x @ w, w * 2]))})
    mod = training.AppendLoss("predict", training.MSELoss("sum")(rows, rows))(mod)
    vm = relax.VirtualMachine(
        relax.build(relax.transform.Gradient("predict_loss", "w")(mod), "numpy"), relax.cpu()
    )
    data, weights, targets = (np.random.default_rng(0).random(s, "float32") for s in [(4, 3), (3, 2), (4, 2)])
    (loss, doubled), (gradient,) = vm["predict_loss_adjoint"](data, weights, targets)
    np.testing.assert_allclose(loss.numpy(), ((data @ weights - targets) ** 2).sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient.numpy(), 2 * data.T @ (data @ weights - targets), atol=1e-5)
    np.testing.assert_array_equal(doubled.numpy(), 2 * weights)
