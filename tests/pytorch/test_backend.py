"""`torch.compile(model, backend="relax")`."""

import gc
import warnings

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import relax
from relax_frontend_torch.tensors import to_array, to_tensor
from tests.pytorch.architectures import config_of, token_ids
from tests.pytorch.harness import assert_close, mostly_slow, rand

# Falling back gives the right answer too, so a test that does not expect it must not pass by it.
pytestmark = pytest.mark.filterwarnings("error:Relax leaves to eager mode")


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The models that the backend compiles. Tests run without gradients."""
    torch.compiler.reset()
    made = []

    class Recorded(relax.Model):
        def __init__(self, *args):
            super().__init__(*args)
            made.append(self)

    monkeypatch.setattr(relax, "Model", Recorded)
    with torch.no_grad():
        yield made


def agrees(compiled, model, *args):
    assert_close(tree_leaves(compiled(*args)), tree_leaves(model(*args)))


def agrees_on_fresh_inputs(function, make, **options):
    """The results agree, and so do the inputs afterwards."""
    ours, theirs = make(), make()
    actual = torch.compile(function, backend="relax", **options)(*ours)
    assert_close(tree_leaves([actual, ours]), tree_leaves([function(*theirs), theirs]))


def eager_mode(match):
    return pytest.warns(UserWarning, match=f"(?s)Relax leaves to eager mode.*{match}")


def test_one_build_serves_every_shape_with_frozen_weights_inside(builds):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.TransformerEncoderLayer(8, 2, 16)).eval()
    compiled = torch.compile(model, backend="relax", dynamic=True, options={"freeze": True})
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
    "through DLPack": lambda layer: np.from_dlpack(layer.bias.detach()).fill(layer.bias[0].item() + 1),
    "through numpy": lambda layer: np.add(layer.bias.numpy(), 1, out=layer.bias.numpy()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_never_stale(change, builds):
    layer, x = nn.Linear(4, 4), rand(2, 4)
    compiled = torch.compile(layer, backend="relax")
    for _ in range(4):
        agrees(compiled, layer, x)
        CHANGES[change](layer)
    assert len(builds) == 1


def test_a_mapped_weight_stays_in_its_mapping_and_is_read_on_every_call(tmp_path):
    np.save(tmp_path / "weight.npy", np.ones((4, 4), "float32"))
    array, layer, x = (
        np.load(tmp_path / "weight.npy", mmap_mode="c"),
        nn.Linear(4, 4, False),
        torch.ones(1, 4),
    )
    layer.weight.data = torch.from_numpy(array)
    compiled = torch.compile(layer, backend="relax")
    compiled(x)
    array[:] = 2
    assert compiled(x).tolist() == layer(x).tolist() == [[8] * 4]


def test_each_instance_of_a_module_has_its_own_frozen_weights(builds):
    layers, x = [nn.Linear(4, 4), nn.Linear(4, 4)], rand(2, 4)
    compiled = torch.compile(lambda layer, x: layer(x), backend="relax", options={"freeze": True})
    for layer in layers * 2:
        agrees(compiled, lambda layer, x: layer(x), layer, x)
    assert len(builds) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_cross_without_copies(dtype):
    tensor = rand(3, 4, dtype=dtype)
    back = to_tensor(to_array(tensor))
    gc.collect()
    assert (back.data_ptr(), back.dtype) == (tensor.data_ptr(), dtype)


def test_tensor_literals():
    def function(x):
        y = x * torch.tensor(2.0)
        y[0] = 0
        y[y < 0] = 1
        return y[:, [0, 2]], torch.tensor([1, 2])

    compiled = torch.compile(function, backend="relax")
    compiled(rand(3, 4))[1].add_(1)
    agrees(compiled, function, rand(3, 4))


VIEWS = {
    "chunks": lambda y: y.chunk(2, -1),
    "rows": lambda y: y.t().unbind(0),
    "overlapping": lambda y: (y[1:], y[:-1], y.diagonal()),
    "expanded": lambda y: (y[:, :1], y[:, :1].expand(4, 3), y.view(torch.int32), y.detach()),
    "copies": lambda y: (y.clone(), y.roll(0), y * 1, y.t().reshape(-1), torch.cat([y]), y.repeat(1, 1)),
}


def updated(x):
    return x.add_(1)


@pytest.mark.parametrize("base", [torch.exp, updated])
@pytest.mark.parametrize("views", mostly_slow(VIEWS, "chunks"))
def test_outputs_share_memory_just_where_those_of_eager_mode_do(views, base):
    def function(x):
        y = base(x)
        return [y, *VIEWS[views](y)]

    found = []
    for run in (torch.compile(function, backend="relax"), function):
        outputs = run(x := rand(4, 6))
        outputs[1].mul_(3)
        outputs[0][0] = 5
        found.append([x, *outputs])
    assert_close(*found)
    assert [x.stride() for x in found[0]] == [x.stride() for x in found[1]]


@pytest.mark.parametrize("starts", [(3, 9), (9, 3)], ids=["overlapping first", "apart first"])
def test_a_write_into_an_input_that_overlaps_another(starts):
    def function(a, b):
        a.sub_(3)
        return a * b

    compiled = torch.compile(function, backend="relax")
    with eager_mode("overlap") as caught:
        for start in starts * 2:
            ours, theirs = torch.arange(14.0), torch.arange(14.0)
            actual, expected = compiled(ours[:5], ours[start:][:5]), function(theirs[:5], theirs[start:][:5])
            assert_close([actual, ours], [expected, theirs])
    assert len(caught) == 1


LISTS = {
    "twice": lambda a, b: ([a, a], [b, b]),
    "crossed": lambda a, b: ([a, b], [b, a]),
    "slices": lambda a, b: ([a[:2], a[1:]], 1.0),
}


@pytest.mark.parametrize("add", [torch._foreach_add_, torch.ops.aten._foreach_add_], ids=["torch", "aten"])
@pytest.mark.parametrize("lists", LISTS)
def test_a_write_into_a_list_of_tensors_that_overlap(lists, add):
    def function(x):
        a, b = x + 1, x * 2
        add(*LISTS[lists](a, b))
        return a, b

    with eager_mode("share memory"):
        agrees_on_fresh_inputs(function, lambda: (rand(3, 2),))


def test_inputs_that_are_swapped_in_place():
    def swap(a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        return a - b

    agrees_on_fresh_inputs(swap, lambda: (rand(3), rand(3, seed=1)))


def test_as_strided_reads_the_memory_that_eager_mode_does():
    def image():
        return [rand(2, 4, 2, 3).contiguous(memory_format=torch.channels_last)]

    agrees_on_fresh_inputs(lambda x: (x + 1).as_strided((4, 5), (3, 1), 2) * 2, image)
    with eager_mode("layout"):
        agrees_on_fresh_inputs(lambda x: x.roll(1, 0).as_strided((4, 5), (3, 1)) + 1, image)
    with eager_mode("behind an input"):
        agrees_on_fresh_inputs(lambda x: x.as_strided((2, 2), (3, 1), 1) + 1, lambda: [rand(20)[7:]])


@pytest.mark.parametrize("dynamic", mostly_slow([False, True], False))
def test_resizes_are_those_of_eager_mode(dynamic):
    def function(x):
        modes = ("nearest", "nearest-exact", "bilinear")
        return [F.interpolate(x, scale_factor=1.1, mode=mode) for mode in modes]

    agrees_on_fresh_inputs(function, lambda: [rand(2, 4, 9, 12)], dynamic=dynamic)


@pytest.mark.slow
def test_only_what_cannot_be_compiled_runs_in_eager_mode(builds):
    def function(x):
        values = torch.linalg.eigvals(x @ x.T).real.sort().values
        return (values * x.shape[0]).tanh() + x[0, 0], torch.linalg.matrix_exp(x[:2, :2] / 9).relu()

    compiled = torch.compile(function, backend="relax", dynamic=True)
    with eager_mode(r"eig.*test_backend.py:\d+") as caught:
        for rows in (3, 5):
            agrees(compiled, function, rand(rows, 7) / 3)
    assert (len(caught), len(builds)) == (1, 2)


def test_a_converter_that_refuses_its_arguments_leaves_one_operator_to_eager_mode(builds):
    def function(x):
        return F.interpolate(x + 1, (1, 3), mode="bilinear", antialias=True, align_corners=True) * 2

    with eager_mode("two pixels"):
        agrees_on_fresh_inputs(function, lambda: [rand(1, 2, 4, 4)])
    assert len(builds) == 2


def test_a_failure_of_the_compiler_does_not_fail_the_program(monkeypatch):
    monkeypatch.setattr(relax, "build", lambda *_: 1 / 0)
    with eager_mode("failed to compile"):
        agrees_on_fresh_inputs(torch.tanh, lambda: [rand(3)])


def test_a_bad_index_raises_what_eager_mode_does():
    with pytest.raises(IndexError):
        torch.compile(F.embedding, backend="relax")(torch.tensor([-1]), rand(3, 2))


def test_random_numbers_and_training_mode_follow_the_seed(builds):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))

    def function(x):
        return layers(x) + torch.randn_like(x) * torch.rand(4)

    found = []
    for run in (torch.compile(function, backend="relax"), function):
        layers[2].reset_running_stats()
        torch.manual_seed(1)
        found.append([run(rand(3, 4)), run(rand(3, 4)), layers[2].running_mean.clone()])
    assert_close(*found)
    assert builds


@pytest.mark.slow
def test_complex_numbers_and_checked_factorisations_cross_between_the_parts():
    def function(z, x):
        return (
            torch.fft.ifft(z.conj() * 2).mT,
            torch.linalg.inv(x + 1) * 2,
            torch.stft(x.view(-1), 4, return_complex=True),
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A window was not provided")
        agrees_on_fresh_inputs(function, lambda: [torch.complex(rand(3, 5), rand(3, 5, seed=1)), rand(3, 3)])


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_a_padded_batch(cache, builds):
    model = transformers.AutoModelForCausalLM.from_config(config_of("llama")).eval()
    ids = token_ids(2, 5)
    ids[0, :2] = 0
    options = {
        "attention_mask": ids != 0,
        "max_new_tokens": 4,
        "do_sample": False,
        "cache_implementation": cache,
    }
    expected = model.generate(ids, **options)
    model.forward = torch.compile(model.forward, backend="relax")
    assert model.generate(ids, **options).tolist() == expected.tolist()
    assert builds


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text-generation", "text-classification"])
def test_a_pipeline_of_transformers(task, builds):
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 100))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(100))), "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="</s>", padding_side="left"
    )
    generates = task == "text-generation"
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForSequenceClassification
    model = kind.from_config(config_of("llama")).eval()
    pipeline = transformers.pipeline(task, model=model, tokenizer=tokenizer, device="cpu")
    texts = ["w5 w9 w41 w7", "w12 w88", "w3 w4 w5 w6 w7 w8"]
    options = {"max_new_tokens": 3, "do_sample": False} if generates else {}
    expected = pipeline(texts, batch_size=2, **options)
    model.forward = torch.compile(model.forward, backend="relax")
    actual = pipeline(texts, batch_size=2, **options)
    if not generates:
        expected = [{**answer, "score": pytest.approx(answer["score"], rel=1e-4)} for answer in expected]
    assert actual == expected
    assert builds


def test_a_call_that_needs_gradients_has_them():
    layer = nn.Linear(4, 1)
    with torch.enable_grad(), eager_mode("needs gradients"):
        torch.compile(layer, backend="relax")(torch.ones(3, 4)).sum().backward()
    assert layer.weight.grad.tolist() == [[3] * 4]
    with torch.inference_mode():
        agrees(torch.compile(layer, backend="relax"), layer, rand(2, 4))


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match="'target' and 'freeze', not 'speed'"):
        torch.compile(nn.ReLU(), backend="relax", options={"speed": 11})(rand(2))
