"""Compiling a checkpoint.

The executable has two functions. `main` is `Decoder.forward`, which serves prompts, single tokens and batches
alike. `copy_text` moves one text within a layer's cache. On a GPU, `main` gives the likeliest tokens beside
the logits, and a third function, `draw`, samples.
"""

from __future__ import annotations

import relax
from relax import ir, op, plugins, sym
from relax.errors import UnsupportedError
from relax.frontend import nn
from relax.runtime import Executable, Target
from relax_llm.description import ATTACHMENT, TOKENIZER_ATTACHMENT, Description
from relax_llm.layers import choosing
from relax_llm.layers.decoder import Decoder
from relax_llm.layers.products import Arithmetic
from relax_llm.layers.weights import Weights
from relax_llm.memory import require_memory
from relax_llm.running.engine import checked_context
from relax_llm.sources.checkpoint import Checkpoint
from relax_llm.sources.folder import read_folder
from relax_llm.sources.gguf_model import read_gguf
from relax_llm.sources.locating import Files
from relax_llm.text.tokenizer import with_breakable_special_tokens


def build(files: Files, precision: str | None, target: Target, context: int | None) -> Executable:
    """Compile a checkpoint for any context. `context` is only checked, so that a wrong one shows early."""
    checkpoint = read_gguf(files) if files.is_gguf else read_folder(files)
    arithmetic = Arithmetic.of(checkpoint, precision, target)
    size = sum(map(arithmetic.bytes_of, checkpoint.tensors.values()))
    require_memory(size, files.name, "choose a narrower precision or file")
    decoder = _decoder(checkpoint, arithmetic)
    attention = decoder.blocks[0].attention
    description = Description(
        architecture=checkpoint.architecture,
        vocabulary=decoder.vocabulary,
        longest_context=decoder.context,
        layers=len(decoder.blocks),
        cache_heads=2 * attention.key_heads,
        head_size=attention.head_size,
        cache_dtype=arithmetic.cache_dtype,
        short_context=attention.rotary.short_context if attention.rotary else None,
        text=checkpoint.text,
    )
    checked_context(context, description)
    attachments = {ATTACHMENT: description.to_bytes()}
    if checkpoint.tokenizer is not None:
        attachments[TOKENIZER_ATTACHMENT] = with_breakable_special_tokens(checkpoint.tokenizer).encode()
    functions = _Functions(decoder, arithmetic, chooses=target.backend.device_kind != "cpu")
    exe = relax.build(_module(functions, description), target)
    exe.attachments = attachments
    return exe


def _decoder(checkpoint: Checkpoint, arithmetic: Arithmetic) -> Decoder:
    known, name = plugins.architectures(), checkpoint.architecture
    if name not in known:
        raise UnsupportedError(
            f"{checkpoint.name} has the architecture {name!r}, which no plugin provides. "
            f"Installed: {', '.join(known)}"
        )
    weights = Weights(checkpoint, arithmetic)
    decoder: Decoder = known[name](checkpoint.config, weights)
    weights.require_all_used()
    return decoder


class _Functions(nn.Module):
    """The functions of the executable. `chooses` is whether the device chooses tokens, as a GPU does."""

    def __init__(self, decoder: Decoder, arithmetic: Arithmetic, chooses: bool) -> None:
        self.decoder, self.chooses, self._attention_dtype = decoder, chooses, arithmetic.attention_dtype

    def forward(
        self, tokens: ir.Var, starts: ir.Var, lengths: ir.Var, first: ir.Var, past: ir.Var, *caches: ir.Var
    ) -> ir.Expr:
        sizes = _size(first), _size(past)
        logits = nn.emit(self.decoder.forward(tokens, starts, lengths, *sizes, caches, self._attention_dtype))
        return ir.Tuple([logits, choosing.likeliest(logits)]) if self.chooses else logits

    def draw(self, logits: ir.Var, seen: ir.Var, settings: ir.Var) -> ir.Expr:
        return choosing.drawn(logits, seen, settings)

    def copy_text(self, target: ir.Var, source: ir.Var, length: ir.Var) -> None:
        filled = op.strided_slice(source, [2], [0], [_size(length)], assume_inbound=True)
        nn.emit_te_inplace(op.slice_scatter, target, filled, 0, _size(length), axis=2)


def _size(parameter: ir.Var) -> sym.Dim:
    assert isinstance(parameter.ty, ir.PrimType) and parameter.ty.value is not None
    return parameter.ty.value


def _module(functions: _Functions, description: Description) -> ir.IRModule:
    batch, count, capacity = map(sym.Var, ("batch", "count", "capacity"))

    def cache(rows: sym.Dim) -> ir.TensorType:
        shape = rows, description.cache_heads, capacity, description.head_size
        return ir.TensorType(shape, description.cache_dtype)

    def size(name: str) -> ir.PrimType:
        return ir.PrimType("int64", sym.Var(name))

    forward: dict[str, ir.Type] = {
        "tokens": ir.TensorType((batch, count), "int64"),
        "starts": ir.TensorType((batch,), "int64"),
        "lengths": ir.TensorType((batch,), "int64"),
        "first": size("first"),
        "past": size("past"),
    }
    forward |= {f"cache{layer}": cache(batch) for layer in range(description.layers)}
    copy_text = {"target": cache(1), "source": cache(1), "length": size("length")}
    draw: dict[str, ir.Type] = {
        "logits": ir.TensorType((batch, description.vocabulary), "float32"),
        "seen": ir.TensorType((batch, sym.Var("one_or_all")), "bool"),
        "settings": ir.TensorType((batch, 6), "float64"),
    }
    drawing = {"draw": draw} if functions.chooses else {}
    return functions.export({"forward": forward, "copy_text": copy_text} | drawing)
