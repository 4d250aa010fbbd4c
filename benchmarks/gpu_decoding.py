"""Decoding on a GPU, as a share of its memory's bandwidth, for a model of 7B with random weights.

`python -m benchmarks.gpu_decoding [PRECISION ...]` needs no network, and 14 GB of disk for the checkpoint.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import relax
from relax import formats
from relax_llm.running.sampling import Sampler, Sampling

SEVEN_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}
PROMPT, WARM_UP, TOKENS = 128, 8, 128
WRITERS = 8
"""The threads that draw the weights. One would take a fifth of the ten minutes that a command may last."""


def write_checkpoint(folder: Path, sizes: dict[str, int]) -> Path:
    """A Llama with float16 weights, a file for each layer."""
    hidden, inner, vocabulary = (sizes[name] for name in ("hidden_size", "intermediate_size", "vocab_size"))
    keys = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]

    def weight(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        if len(shape) == 1:
            return random.uniform(0.5, 1.5, shape).astype(np.float16)
        # Drawing bytes is many times faster than drawing floats.
        levels = np.linspace(-2, 2, 256) / shape[1] ** 0.5
        return levels.astype(np.float16)[random.integers(0, 256, shape, np.uint8)]

    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    parts = [
        {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    ]
    parts += [
        {f"model.layers.{i}.{name}": s for name, s in layer.items()}
        for i in range(sizes["num_hidden_layers"])
    ]

    def write(number: int) -> dict[str, str]:
        random, file = np.random.default_rng(number), f"model-{number}.safetensors"
        tensors = {f"{name}.weight": weight(shape, random) for name, shape in parts[number].items()}
        save_file(tensors, folder / file)
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(WRITERS) as pool:
        files = {
            name: file for written in pool.map(write, range(len(parts))) for name, file in written.items()
        }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = {"model_type": "llama", "max_position_embeddings": 8192, "tie_word_embeddings": False} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def seconds_a_token(
    llm: "relax.llm.LanguageModel", tokens: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Of greedy decoding, as `generate` does it, but for turning tokens into text."""
    session, sampler = llm.session(), Sampler(Sampling(), [], llm.vocabulary)
    logits = session.advance(range(PROMPT))
    for count in (WARM_UP, tokens):
        began = clock()
        for _ in range(count):
            logits = session.advance([sampler.choose(logits)])
    return (clock() - began) / tokens


def bandwidth() -> float:
    """The bytes a second that a copy within the GPU reads and writes."""
    import cupy
    from cupyx.profiler import benchmark

    source, target = (cupy.zeros(1 << 31, cupy.uint8) for _ in range(2))
    times = benchmark(lambda: target.data.copy_from_device_async(source.data, source.nbytes), n_repeat=20)
    return 2 * source.nbytes / float(np.median(times.gpu_times))


def bytes_a_token(llm: "relax.llm.LanguageModel", precision: str) -> float:
    """The weights that a token reads: all that are on the GPU, but for the embedding, which gives one row."""
    entries = math.prod(SEVEN_BILLION[name] for name in ("vocab_size", "hidden_size"))
    q8_0 = formats.get_format("q8_0")  # an embedding keeps 8 bits at int4 too
    each = 2 if "float" in precision else q8_0.block_bytes / q8_0.block_size
    return sum(array.nbytes for array in llm._engine.vm.exe.constants) - entries * each


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_decoding", description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["float16", "int4"], metavar="PRECISION")
    precisions = parser.parse_args(arguments).precisions
    os.environ["RELAX_NO_CACHE"] = "1"  # saving each compiled model would take as much disk again
    print(f"a copy moves {(limit := bandwidth()) / 1e9:.0f} GB/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), SEVEN_BILLION)
        for precision in precisions:
            llm = relax.llm.load(folder, precision, "cuda")
            size, seconds = bytes_a_token(llm, precision), seconds_a_token(llm, TOKENS)
            speed = f"{1 / seconds:.0f} tokens/s, {size / seconds / limit:.0%} of that bandwidth"
            print(f"{precision}: {size:,.0f} bytes a token, {speed}", flush=True)
            del llm


if __name__ == "__main__":
    main()
