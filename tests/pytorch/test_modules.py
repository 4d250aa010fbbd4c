"""`from_pytorch` and `from_fx`."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relax
from relax import ir
from relax.errors import DTypeError, InputError, ModelError, ShapeError, UnsupportedError
from relax.frontend.torch import from_fx, from_pytorch
from tests.pytorch.harness import Lambda, assert_agrees, kernels, mostly_slow, rand

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


class Clamped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(24, 10)

    def forward(self, x, t):
        return torch.clamp(self.layer(x), min=-t, max=t)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 6))

    def forward(self, image):
        x = self.features(image)
        x = x.view(x.size(0), 4, x.size(2) * x.size(3)).transpose(1, 2)
        first, second = self.head(x / x.size(1) ** 0.5).chunk(2, -1)
        return F.softmax(first, -1) * 0.5, (
            second + torch.arange(x.size(1), dtype=torch.float32)[:, None]
        ).mean(1)


def reloaded(script, folder):
    script.save(folder / "model.pt")
    return torch.jit.load(folder / "model.pt")


FORMS = {
    "module": lambda model, args, folder: model,
    "fx": lambda model, args, folder: torch.fx.symbolic_trace(model),
    "traced": lambda model, args, folder: torch.jit.trace(model, args),
    "loaded": lambda model, args, folder: reloaded(torch.jit.trace(model, args), folder),
    "scripted": lambda model, args, folder: reloaded(torch.jit.script(model), folder),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_scalar_input_stays_an_input_and_fuses_with_the_layer(form, tmp_path):
    model = Clamped()
    source = FORMS[form](model, (rand(2, 24), torch.tensor(1.0)), tmp_path)
    mod = (from_fx if form == "fx" else from_pytorch)(source, [(("batch", 24), "float32"), ((), "float32")])
    compiled = relax.compile(mod)
    assert [(spec.name, spec.shape) for spec in compiled.inputs] == [("x", ("batch", 24)), ("t", ())]
    assert len(kernels(compiled)) == 1
    for batch, t in ((1, 0.1), (7, 0.6), (0, 1.0)):
        assert_agrees(compiled, model, rand(batch, 24), torch.tensor(t))


@pytest.mark.parametrize("form", mostly_slow(["module", "loaded", "scripted"], "loaded"))
def test_sizes_that_the_model_reads_stay_symbolic(form, tmp_path):
    model = Network().eval()
    source = FORMS[form](model, (rand(2, 3, 8, 8),), tmp_path)
    compiled = relax.compile(source, input_info=[(("batch", 3, "height", 8), torch.float32)])
    for shape in ((1, 3, 8, 8), (3, 3, 13, 8)):
        assert_agrees(compiled, model, rand(*shape))


def test_loops_and_defaults_of_a_script_in_a_file(tmp_path):
    class Looping(nn.Module):
        def forward(self, x, times: int = 3):
            parts = []
            for i in range(times):
                if i != 1:
                    parts.append(x * i)
            return torch.cat(parts)

    torch.jit.script(Looping()).save(tmp_path / "loop.pt")
    assert_agrees(
        relax.compile(tmp_path / "loop.pt", input_info=[((None,), "int32")]), Looping(), rand(4).int()
    )


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, batch_first=True),
    "deep lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, dropout=0.5),
    "gru": lambda: nn.GRU(3, 4, 2, bias=False, bidirectional=True, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "tanh": lambda: nn.RNN(3, 4),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", mostly_slow(RECURRENT, "lstm"))
def test_recurrent_layers_take_any_length(name):
    # The write makes PyTorch trace the model a second time, which must leave the layer whole.
    model = Lambda(lambda layer, x: layer((x * 2).relu_()), RECURRENT[name]()).eval()
    compiled = relax.compile(model, input_info=[(("n", "m", 3), "float32")])
    for shape in ((1, 1, 3), (2, 19, 3), (7, 3, 3)):
        assert_agrees(compiled, model, rand(*shape))


@pytest.mark.slow
def test_a_recurrent_layer_is_given_its_state_and_no_batch():
    layer, state = nn.LSTM(3, 4).eval(), (rand(1, 4), rand(1, 4, seed=1))
    assert_agrees(relax.compile(layer, example_inputs=(rand(5, 3), state)), layer, rand(9, 3), state)


def test_entries_may_be_named_or_examples():
    mod = from_pytorch(Clamped(), [("data", ("n", 24)), torch.tensor(1.0)])
    assert [param.name_hint for param in mod["main"].params] == ["data", "t"]


def test_a_branch_on_a_size_limits_the_symbol():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.shape[0] <= 20 else -x

    with pytest.raises(ShapeError, match=r"\(n\).*at most 20"):
        relax.compile(Branching(), input_info=[(("n",), "float32")])(rand(21))


@pytest.mark.parametrize(
    ("info", "error", "message"),
    [
        ([((2, 24), "float32")], InputError, r"1 entries, but the model takes \(x, t\)"),
        ([(2, 24), ()], InputError, "an entry of input_info"),
        ([((2.5, 24), "float32"), ((), "float32")], InputError, "not 2.5"),
        ([((2, 24), "real"), ((), "float32")], DTypeError, "real"),
        ([((2, 25), "float32"), ((), "float32")], ModelError, "cannot trace"),
    ],
)
def test_bad_input_info(info, error, message):
    with pytest.raises(error, match=message):
        from_pytorch(Clamped(), info)


def test_a_module_in_training_mode_is_refused_and_left_as_it_was():
    model = Network()
    with pytest.raises(UnsupportedError, match="training mode"):
        from_pytorch(model, [((2, 3, 8, 8), "float32")])
    assert model.training
    assert model.features[1].num_batches_tracked == 0


SMALL_SIZES = {
    "equal": lambda x: x + 1 if x.shape[0] == 1 else x * 2,
    "greater": lambda x: x + 1 if x.shape[0] > 1 and x.shape[1] >= 2 else x * 2,
    "least": lambda x: x * min(x.shape[0], 2),
    "rank": lambda x: x.squeeze() if x.numel() != x.shape[0] else x.sum(),
}


@pytest.mark.parametrize("name", mostly_slow(SMALL_SIZES, "equal", "rank"))
def test_a_size_of_one_takes_its_own_branch(name):
    model = Lambda(SMALL_SIZES[name])
    compiled = relax.compile(from_pytorch(model, [(("n", "m"), "float32")]))
    for shape in ((3, 2), (1, 4), (4, 1), (1, 1)):
        assert_agrees(compiled, model, rand(*shape))


def test_a_branch_that_only_saves_work_is_compiled_once():
    def function(x):
        row = x.sum(0, True)
        return x * (row if x.shape[0] == 1 else row.expand(x.shape[0], -1))

    mod = from_pytorch(Lambda(function), [(("n", 3), "float32")])
    assert not any(isinstance(expr, ir.If) for expr in ir.post_order(mod["main"]))
    for rows in (1, 4):
        assert_agrees(relax.compile(mod, "numpy"), function, rand(rows, 3))


def test_outputs_keep_their_symbols_across_those_branches():
    model = relax.compile(Lambda(SMALL_SIZES["equal"]), input_info=[(("n", 3), "float32")])
    assert model.outputs[0].shape == ("n", 3)


@pytest.mark.parametrize(
    "empty", [lambda x: x.shape[0] == 0, lambda x: not x.numel(), lambda x: x.size(0) < 1]
)
def test_a_size_of_zero_that_would_take_another_branch_is_refused(empty):
    model = relax.compile(
        Lambda(lambda x: x.sum() if empty(x) else x.mean()), input_info=[(("n",), "float32")]
    )
    assert model(torch.ones(1)) == 1
    with pytest.raises(ShapeError, match="outside what was exported"):
        model(torch.ones(0))


@pytest.mark.slow
def test_example_inputs_leave_open_every_size_that_the_model_allows():
    model = Network().eval()
    compiled = relax.compile(model, example_inputs=(rand(1, 3, 8, 10),))
    assert [isinstance(size, str) for size in compiled.inputs[0].shape] == [True, False, True, True]
    for shape in ((1, 3, 8, 10), (2, 3, 13, 8)):
        assert_agrees(compiled, model, rand(*shape))


def test_example_inputs_by_name_with_fixed_or_declared_sizes():
    model, x, t = Clamped(), rand(2, 24), torch.tensor(0.5)
    for dynamic, batch in ((False, 2), ({"x": {0: torch.export.Dim("batch")}, "t": None}, "batch")):
        compiled = relax.compile(model, example_inputs={"x": x.numpy(), "t": t}, dynamic_shapes=dynamic)
        assert [(spec.name, spec.shape) for spec in compiled.inputs] == [("x", (batch, 24)), ("t", ())]
        assert_agrees(compiled, model, x, t)


@pytest.mark.parametrize(
    "function",
    [lambda a, b: a[:2] - b[:2], lambda a, b: a.view(3) - b, lambda a, b: torch.stack([*a, *b])],
    ids=["slice", "fixed", "unrolled"],
)
def test_the_example_itself_is_always_taken_and_one_tensor_may_stand_for_two(function):
    model, x = Lambda(function), rand(1, 3)
    assert_agrees(relax.compile(model, example_inputs=(x, x)), model, x, x * 2)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_tracing_leaves_nothing_in_a_model_that_caches_a_tensor():
    class Caching(nn.Module):
        def forward(self, x):
            self.steps = getattr(self, "steps", torch.arange(3.0) * 2)
            return x + self.steps

    model = Caching()
    compiled = relax.compile(model, "numpy", example_inputs=(rand(2, 3),))
    assert not hasattr(model, "steps")
    assert_agrees(compiled, model, rand(4, 3))


def test_a_size_that_is_padded_to_whole_chunks_is_fixed():
    model = Lambda(lambda x: F.pad(x, (0, (4 - x.shape[1] % 4) % 4)).view(x.shape[0], -1, 4).sum(1))
    compiled = relax.compile(model, "numpy", example_inputs=(rand(2, 7),))
    assert compiled.inputs[0].shape == ("args_0_dim0", 7)
    assert_agrees(compiled, model, rand(3, 7))


def test_bad_example_inputs():
    with pytest.raises(InputError, match="example_inputs is a tuple"):
        relax.compile(Clamped(), example_inputs=3)
    with pytest.raises(ModelError, match="cannot trace"):
        relax.compile(Clamped(), example_inputs=(rand(2, 25), torch.tensor(1.0)))


def test_branches_that_hold_at_size_one_are_not_reported():
    def body(x):
        x = x.t().reshape(-1) if x.shape[0] < 50 and x.shape[0] >= 1 else x
        return torch.cond(x.shape[0] == 3, torch.sin, torch.cos, (x,))

    model = Lambda(body)
    compiled = relax.compile(from_pytorch(model, [(("n", 3), "float32")]))
    for rows in (1, 4):
        assert_agrees(compiled, model, rand(rows, 3))


def test_attention_spreads_what_is_not_finite_as_eager_mode_does():
    def function(query, key, value, mask):
        attend = F.scaled_dot_product_attention
        return [
            attend(query, key, value, mask),
            attend(query, key, value, torch.where(mask, 0.0, -torch.inf)),
            attend(query, key, value, is_causal=True),  # the flash kernel
            attend(query[0], key[0], value[0], is_causal=True),  # the plain formula
            attend(query, key, value[..., :3], is_causal=True),
        ]

    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    mask[0] = False
    operands = [rand(1, 2, 5, 4, seed=seed) for seed in range(3)]
    compiled = relax.compile(from_pytorch(Lambda(function), (*operands, mask)))
    assert_agrees(compiled, function, *operands, mask)
    for position, odd in itertools.product((1, 2), (torch.nan, torch.inf, -torch.inf)):
        spoiled = [x.clone() for x in operands]
        spoiled[position][0, 1, 3, 0] = odd
        assert_agrees(compiled, function, *spoiled, mask)
    operands[0][0, 0, 1, 0] = torch.nan
    assert compiled(*operands, mask)[0][0, 0, 1].tolist() == pytest.approx([torch.nan] * 4, nan_ok=True)


class Carrying(nn.Module):
    """Keeps a value from call to call in the way that `step` says."""

    def __init__(self, step, first):
        super().__init__()
        self.step, self.kept = step, first

    def forward(self, x):
        return self.step(self, x)


def _hidden(layer, x):
    layer.kept = x if layer.kept is None else layer.kept * 0.5 + x
    return layer.kept + 1


def _counted(layer, x):
    layer.kept += 1
    return x * layer.kept


def _listed(layer, x):
    layer.kept.append(x)
    return torch.cat(layer.kept)


@pytest.mark.parametrize(("step", "first"), [(_hidden, None), (_counted, 0), (_listed, [])])
def test_a_value_that_is_carried_in_a_plain_attribute_is_refused(step, first):
    model = nn.Sequential(Carrying(step, copy.copy(first)))
    with pytest.raises(UnsupportedError, match=r"from call to call in its attributes \(0.kept\)"):
        relax.compile(model, "numpy", example_inputs=(rand(2, 3),))
    assert model[0].kept == first
