"""Language models on the GPU, against the CPU target and transformers."""

import numpy as np
import pytest

import relax
from benchmarks.gpu_decoding import write_checkpoint
from relax.errors import ExecutionError
from relax_llm.layers import choosing
from relax_llm.running.sampling import DeviceLogits, Sampler, Sampling
from tests.cuda.harness import noise, sampled

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 300,
}
SAMPLINGS = [
    Sampling(temperature=0.8, seed=1),
    Sampling(temperature=1.5, top_k=20, top_p=0.7, seed=2),
    Sampling(temperature=1.0, min_p=0.3, repetition_penalty=1.5, seed=3),
    Sampling(repetition_penalty=2.0),
]


def generated(llm, sampling, count):
    prompt, session = list(range(3, 300, 29)), llm.session()
    sampler, logits, tokens = Sampler(sampling, prompt, llm.vocabulary), session.advance(prompt), []
    for _ in range(count):
        tokens.append(sampler.choose(logits))
        logits = session.advance(tokens[-1:])
    return tokens


@pytest.mark.parametrize(
    ("gpu", "precision"), sampled([None, "int4", "bfloat16", "int8", "float16"]), indirect=["gpu"]
)
def test_the_same_tokens_as_on_the_cpu_by_one_graph_each(gpu, precision, tmp_path):
    write_checkpoint(tmp_path, SIZES)
    cpu = "numpy" if gpu.target == "cuda" else "llvm"  # a GPU's machine may have too old an llvmlite
    llm, reference = (relax.llm.load(tmp_path, precision, target) for target in (gpu.target, cpu))
    expected = generated(reference, Sampling(), 12)
    assert generated(llm, Sampling(), 12) == expected
    assert len(set(expected)) > 6
    # Narrow precisions read a prompt on the tensor cores. float32 never does.
    kernels = llm._engine.vm.exe.code.meta["kernels"]
    instructions = [kernel["instruction"] for kernel in kernels if "instruction" in kernel]
    assert instructions.count("fma") == (1 if precision else len(instructions))  # the output layer
    if gpu.target != "cuda":
        session = llm.session()
        session.feed([1])
        gpu.device.counts.clear()
        for token in range(5):
            session.advance([token])
        counts = [gpu.device.counts[action] for action in ("replay", "launch", "capture", "write")]
        assert counts == [5, 0, 0, 5]
    if precision is None:
        for sampling in SAMPLINGS:
            assert generated(llm, sampling, 5) == generated(reference, sampling, 5)


@pytest.mark.parametrize(("gpu", "vocabulary"), sampled([1001]), indirect=["gpu"])
def test_sampling_on_the_device_draws_what_the_host_does(gpu, vocabulary):
    builder = relax.BlockBuilder()
    types = {
        "logits": (("rows", vocabulary), "float32"),
        "seen": (("rows", "n"), "bool"),
        "settings": (("rows", 6), "float64"),
    }
    params = [relax.Var(name, relax.TensorType(*ty)) for name, ty in types.items()]
    with builder.function("draw", params):
        builder.emit_func_output(choosing.drawn(*params))
    vm = relax.compile(builder.get(), gpu.target).vm
    ours, theirs = ([Sampler(s, range(0, vocabulary, 3), vocabulary) for s in SAMPLINGS] for _ in range(2))
    for seed in range(3):
        logits = np.round(noise((len(SAMPLINGS), vocabulary), seed=seed) * 40) / 8  # with ties
        rows = [DeviceLogits(vm, logits, None, row) for row in range(len(logits))]
        assert Sampler.choose_together(ours, rows) == Sampler.choose_together(theirs, list(logits))
    assert ours[1].choose(rows[1]) == theirs[1].choose(logits[1])
    logits[0, 5] = np.nan
    with pytest.raises(ExecutionError, match="not finite"):
        ours[0].choose(rows[0])


@pytest.mark.parametrize(("gpu", "architecture"), sampled(["gemma2", "mixtral"]), indirect=["gpu"])
def test_windows_soft_caps_and_experts(gpu, architecture, tmp_path):
    from tests.llm.checkpoints import ARCHITECTURES, assert_follows, random_model

    model = random_model(architecture, **ARCHITECTURES[architecture] | {"head_dim": 16})
    model.save_pretrained(tmp_path)
    assert_follows(relax.llm.load(tmp_path, target=gpu.target).session(), model)


@pytest.mark.parametrize(
    ("gpu", "options"),
    sampled([{"temperature": 0}, {"temperature": 0.9, "top_p": 0.8, "repetition_penalty": 1.3, "seed": 4}]),
    indirect=["gpu"],
)
def test_a_batch_chooses_its_tokens_on_the_device(gpu, options, tmp_path, monkeypatch):
    from tests.llm.checkpoints import random_model, save_tokenizer

    random_model("llama", vocab_size=283, head_dim=8).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    llm, reference = (relax.llm.load(tmp_path, target=target) for target in (gpu.target, "numpy"))
    fetched, to_host = [], llm._engine.vm.runner.to_host
    monkeypatch.setattr(llm._engine.vm.runner, "to_host", lambda x: fetched.append(x.shape) or to_host(x))
    prompts = ["the rain", "in the plain stays mainly", "12"]
    expected = ["".join(reference.generate(prompt, max_tokens=4, **options)) for prompt in prompts]
    assert llm.generate_batch(prompts, max_tokens=4, **options) == expected
    assert fetched == [(1,)] * 3 + [(3,)] * 3  # a token for each prompt, and then one for each row
