"""Decoders with caches, translation, speech recognition and speech synthesis, against ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import relax
from benchmarks.models import ORDINARY_TOKENS, cache_dir, relative_error

pytestmark = pytest.mark.slow
both_exporters = pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def exported(name, exporter):
    path = cache_dir() / f"{name}-{exporter}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "tests.models.sequence_exports", name, exporter, str(path.resolve())]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return path


def checked(path, tolerance=1e-4):
    """A function that runs one compilation of the model, and insists that ONNX Runtime agrees."""
    model, reference = relax.compile(path), onnxruntime.InferenceSession(path)

    def run(**inputs):
        outputs = model.run(inputs)
        assert relative_error(outputs, reference.run(None, inputs)) < tolerance
        return outputs

    return run


@both_exporters
def test_gpt2_decodes_from_an_empty_cache(exporter, rng):
    run = checked(exported("gpt2_cached", exporter))
    for batch, steps in ((1, (7, 1, 1)), (3, (1, 4))):
        past = [np.zeros((batch, 12, 0, 64), np.float32)] * 24
        for length in steps:
            _, *past = run(
                input_ids=rng.integers(*ORDINARY_TOKENS, (batch, length)),
                attention_mask=np.ones((batch, past[0].shape[2] + length), np.int64),
                **{f"past{i}": tensor for i, tensor in enumerate(past)},
            )


@both_exporters
def test_t5(exporter, rng):
    run = checked(exported("t5", exporter))
    for batch, length, target in ((1, 1, 1), (2, 17, 5), (3, 140, 33)):
        run(
            input_ids=rng.integers(*ORDINARY_TOKENS, (batch, length)),
            attention_mask=(np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64),
            decoder_input_ids=rng.integers(*ORDINARY_TOKENS, (batch, target)),
        )


@both_exporters
def test_whisper(exporter, rng):
    encode, decode = (checked(exported(part, exporter)) for part in ("whisper_encoder", "whisper_decoder"))
    for batch, length in ((1, 1), (2, 4), (3, 19)):
        (states,) = encode(input_features=rng.uniform(-1, 1, (batch, 80, 3000)).astype(np.float32))
        decode(input_ids=rng.integers(*ORDINARY_TOKENS, (batch, length)), states=states)


def test_piper_without_noise(rng):
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    run = checked(hf_hub_download("rhasspy/piper-voices", voice))
    for lengths, slowness in (([3], 1.0), ([41], 1.3), ([17, 9], 0.9)):
        run(
            input=rng.integers(3, 130, (len(lengths), max(lengths))),
            input_lengths=np.array(lengths),
            scales=np.array([0, slowness, 0], np.float32),
        )
