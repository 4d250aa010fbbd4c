"""Chat with SmolLM2, written with `relax.frontend.nn`.

    python examples/generate.py "Why is the sky blue?"

One compiled function serves the prompt and every token after it. It appends to the key-value cache in place,
and attention reads the part of the cache that is filled.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

import relax
from relax import op
from relax.frontend import nn

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


@dataclass(frozen=True)
class Config:
    """The entries of a checkpoint's config.json that matter here."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool
    eos_token_id: int

    @staticmethod
    def read(folder: Path) -> "Config":
        entries = json.loads((folder / "config.json").read_bytes())
        rope = entries.get("rope_parameters") or entries.get("rope_scaling") or {}
        kind = entries.get("model_type"), entries.get("hidden_act"), rope.get("rope_type", rope.get("type"))
        if kind not in (("llama", "silu", None), ("llama", "silu", "default")):
            raise ValueError(f"{folder} does not hold a Llama model with SiLU and unscaled rotary positions")
        entries |= rope
        if missing := [field.name for field in fields(Config) if field.name not in entries]:
            raise ValueError(f"{folder / 'config.json'} lacks {', '.join(missing)}")
        return Config(**{field.name: entries[field.name] for field in fields(Config)})

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def rotated(x, cos, sin):
    """Each pair of features half a head apart, turned by the angle of its position."""
    first, second = op.split(x, 2, axis=-1)
    return x * cos + op.concat([-second, first], axis=-1) * sin


class Attention(nn.Module):
    def __init__(self, config: Config):
        self.head_size, self.shared = config.head_size, config.num_key_value_heads
        width, narrow = config.hidden_size, self.shared * self.head_size
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, size, bias=False) for size in (width, narrow, narrow, width)
        )

    def forward(self, x, cos, sin, cache, past):
        """`cache` is (1, key heads and then value heads, capacity, features), and filled up to `past`."""
        count = x.shape[1]
        q, k, v = (
            op.reshape(layer(x), (1, count, layer.out_features // self.head_size, self.head_size))
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        new = op.permute_dims(op.concat([rotated(k, cos, sin), v], axis=2), (0, 2, 1, 3))
        cache = nn.emit_te_inplace(op.slice_scatter, cache, new, past, past + count, axis=2)
        filled = op.strided_slice(cache, [2], [0], [past + count], assume_inbound=True)
        keys, values = op.split(op.permute_dims(filled, (0, 2, 1, 3)), 2, axis=2)
        mixed = op.nn.attention(rotated(q, cos, sin), keys, values, causal_mask="BottomRight")
        return self.o_proj(op.reshape(mixed, x.shape))


class FeedForward(nn.Module):
    def __init__(self, config: Config):
        width, wide = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = nn.Linear(width, wide, bias=False), nn.Linear(width, wide, bias=False)
        self.down_proj = nn.Linear(wide, width, bias=False)

    def forward(self, x):
        return self.down_proj(op.nn.silu(self.gate_proj(x)) * self.up_proj(x))


def norm(config: Config) -> nn.Module:
    return nn.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, bias=False)


class Layer(nn.Module):
    def __init__(self, config: Config):
        self.input_layernorm, self.self_attn = norm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = norm(config), FeedForward(config)

    def forward(self, x, *context):
        x = nn.emit(x + self.self_attn(self.input_layernorm(x), *context))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: Config):
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = norm(config)
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / np.float32(config.head_size)
        self.frequencies = np.tile(1 / np.float32(config.rope_theta) ** exponents, 2)

    def forward(self, tokens, past, caches):
        count = tokens.shape[1]
        positions = op.reshape(op.arange(count, dtype="int64") + past, (1, count, 1, 1))
        angles = op.astype(positions, "float32") * relax.const(self.frequencies)
        x, cos, sin = self.embed_tokens(tokens), nn.emit(op.cos(angles)), nn.emit(op.sin(angles))
        for layer, cache in zip(self.layers, caches):
            x = layer(x, cos, sin, cache, past)
        return self.norm(op.strided_slice(x, [1], [count - 1], [count], assume_inbound=True))


class Llama(nn.Module):
    def __init__(self, config: Config):
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens, past, *caches):
        """The logits of what follows `tokens`, which themselves follow `past` others."""
        return self.lm_head(self.model(tokens, past.ty.value, caches))


class Generator:
    """A compiled checkpoint, and the cache of one text."""

    def __init__(self, folder: Path, capacity: int | None = None, target: str | None = None):
        self.config = config = Config.read(folder)
        self.capacity = capacity or config.max_position_embeddings
        llama = Llama(config)
        llama.load_safetensors(folder)
        count, past, room = map(relax.sym.Var, ("count", "past", "capacity"))
        heads, layers = 2 * config.num_key_value_heads, range(config.num_hidden_layers)
        spec = {"tokens": nn.spec.Tensor((1, count), "int64"), "past": relax.PrimType("int64", past)}
        spec |= {f"cache{i}": nn.spec.Tensor((1, heads, room, config.head_size), "float32") for i in layers}
        self.model = relax.compile(llama.export({"forward": spec}), target)
        self.caches = [np.zeros((1, heads, self.capacity, config.head_size), np.float32) for _ in layers]

    def logits(self, tokens: Sequence[int], past: int) -> np.ndarray:
        """Put `tokens` after the first `past` of the cache, and score the next one."""
        return self.model(np.array([tokens], np.int64), past, *self.caches)[0, 0]

    def greedy(self, prompt: Sequence[int], limit: int) -> Iterator[int]:
        """The likeliest continuation, up to its end, `limit` tokens, or a full cache."""
        if not 0 < len(prompt) <= self.capacity:
            raise ValueError(f"the prompt has {len(prompt)} tokens, but must have 1 to {self.capacity}")
        tokens, past = prompt, 0
        for _ in range(min(limit, self.capacity - len(prompt) + 1)):
            token = int(self.logits(tokens, past).argmax())
            yield token
            if token == self.config.eos_token_id:
                return
            tokens, past = [token], past + len(tokens)


def fetch(checkpoint: str) -> Path:
    """A folder with the checkpoint's configuration, weights and tokenizer."""
    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    from huggingface_hub import hf_hub_download

    files = [
        hf_hub_download(checkpoint, name) for name in ("config.json", "tokenizer.json", "model.safetensors")
    ]
    return Path(files[0]).parent


def chat_prompt(question: str) -> str:
    turns = (
        f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in (("system", SYSTEM), ("user", question))
    )
    return "".join(turns) + "<|im_start|>assistant\n"


def main(argv: list[str] | None = None) -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--max-tokens", type=int, default=200, help="default: %(default)s")
    parser.add_argument(
        "--checkpoint", default=CHECKPOINT, help="a folder, or a name on the Hugging Face hub"
    )
    parser.add_argument("--target", help="default: the best for this CPU")
    args = parser.parse_args(argv)
    if args.max_tokens < 1:
        parser.error("--max-tokens must be positive")

    folder = fetch(args.checkpoint)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    prompt = tokenizer.encode(chat_prompt(args.question)).ids
    start = time.perf_counter()
    generator = Generator(folder, target=args.target)
    times, stream = [time.perf_counter()], DecodeStream(skip_special_tokens=True)
    for token in generator.greedy(prompt, args.max_tokens):
        times.append(time.perf_counter())
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    first, *later = np.diff(times)
    summary = f"Compiled in {times[0] - start:.1f} s. Read {len(prompt)} tokens in {first * 1e3:.0f} ms"
    print(
        summary + (f", then wrote {len(later) / sum(later):.0f} a second." if later else "."), file=sys.stderr
    )


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, relax.errors.RelaxError) as error:
        sys.exit(f"error: {error}")
