"""Encoders, decoders and key-value caches, exported by either of PyTorch's exporters.

`python -m tests.models.sequence_exports NAME EXPORTER PATH` writes one.
"""

import sys
from pathlib import Path

import torch
import transformers

from benchmarks.export import OPSET

BATCH = {0: "batch"}
TOKENS, TARGET = {0: "batch", 1: "sequence"}, {0: "batch", 1: "target"}


class Call(torch.nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *tensors):
        return self.function(self.network, *tensors)


def tokens(*shape):
    return torch.randint(1000, 30000, shape)


def padding_mask(batch, length):
    return (torch.arange(length) < length - torch.arange(batch)[:, None]).long()


def gpt2_cached():
    network = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2", dtype=torch.float32)
    config = network.config

    def call(network, ids, mask, *past):
        cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
        logits = network(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    inputs = {
        "input_ids": (tokens(2, 3), TOKENS),
        "attention_mask": (padding_mask(2, 8), {0: "batch", 1: "total"}),
    }
    for i in range(2 * config.n_layer):
        inputs[f"past{i}"] = (
            torch.randn(2, config.n_head, 5, config.n_embd // config.n_head),
            {0: "batch", 2: "past"},
        )
    return Call(network, call), inputs


def t5():
    network = transformers.T5ForConditionalGeneration.from_pretrained(
        "google-t5/t5-small", dtype=torch.float32
    )

    def call(network, ids, mask, target):
        return network(input_ids=ids, attention_mask=mask, decoder_input_ids=target, use_cache=False).logits

    inputs = {
        "input_ids": (tokens(2, 9), TOKENS),
        "attention_mask": (padding_mask(2, 9), TOKENS),
        "decoder_input_ids": (tokens(2, 5), TARGET),
    }
    return Call(network, call), inputs


def _whisper():
    return transformers.WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", dtype=torch.float32
    )


def whisper_encoder():
    module = Call(_whisper().model.encoder, lambda encoder, features: encoder(features).last_hidden_state)
    return module, {"input_features": (torch.randn(2, 80, 3000), BATCH)}


def whisper_decoder():
    def call(network, ids, states):
        hidden = network.model.decoder(
            input_ids=ids, attention_mask=torch.ones_like(ids), encoder_hidden_states=states, use_cache=False
        )
        return network.proj_out(hidden.last_hidden_state)

    return Call(_whisper(), call), {
        "input_ids": (tokens(2, 5), TARGET),
        "states": (torch.randn(2, 11, 384), TOKENS),
    }


def export(name, exporter, path):
    module, inputs = {f.__name__: f for f in (gpt2_cached, t5, whisper_encoder, whisper_decoder)}[name]()
    example, axes = zip(*inputs.values())
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (axes,), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": dict(zip(inputs, axes))}
    partial = path.with_suffix(".partial")
    module.eval().requires_grad_(False)
    torch.onnx.export(
        module,
        example,
        str(partial),
        input_names=list(inputs),
        opset_version=OPSET,
        external_data=False,
        **options,
    )
    partial.replace(path)


if __name__ == "__main__":
    export(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
