"""Compile a sentence encoder once, then find each sentence's nearest neighbour with it.

Run it with `make demo`, or with sentences of your own: `python examples/demo.py "Is it raining?"`.
"""

import statistics
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import Tokenizer

import relax

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256  # tokens; the model was made for no more

SENTENCES = [
    "The cat is asleep.",
    "A kitten naps on the windowsill in the afternoon sun.",
    "Shares fell sharply.",
    "The stock market had its worst day in years after the central bank raised interest rates again.",
    "How do I bake bread?",
    "Mix flour, water, salt and yeast, knead the dough, let it rise overnight and put it in a very hot oven.",
    "Our flight was cancelled.",
    "A storm closed the airport, so hundreds of passengers spent the night waiting for another plane.",
    "Compilers make code fast.",
    "An optimiser fuses loops, keeps values in registers and emits vector instructions for the processor.",
]


def tokenise(tokenizer: Tokenizer, sentences: list[str]) -> dict[str, np.ndarray]:
    """The model's inputs for a batch of sentences, padded to the longest."""
    rows = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def embed(model: relax.Model, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """A unit vector for each sentence: the direction of the sum of its tokens' states."""
    (states,) = model.run(inputs)
    sums = (states * inputs["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def median_milliseconds(model: relax.Model, inputs: dict[str, np.ndarray], calls: int = 15) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main(own_sentences: list[str]) -> None:
    print(f"Fetching {REPOSITORY} (90 MB, once)", flush=True)
    try:
        path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    except LocalEntryNotFoundError:
        sys.exit(f"error: cannot download {REPOSITORY}; the first run needs to reach the Hugging Face hub")
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)

    start = time.perf_counter()
    model = relax.compile(path, target="llvm")
    print(f"Compiled in {time.perf_counter() - start:.1f} s, for any batch and length:")
    for spec in (*model.inputs, *model.outputs):
        print(f"    {spec.name}: {spec.dtype}[{', '.join(map(str, spec.shape))}]")

    sentences = SENTENCES + own_sentences
    vectors = embed(model, tokenise(tokenizer, sentences))
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    print("\nEach sentence, and its nearest neighbour by cosine similarity:\n")
    for sentence, scores in zip(sentences, similarity):
        print(f"{sentence}\n    {scores.max():.2f}  {sentences[scores.argmax()]}")

    print("\nThe same machine code at other shapes:\n\nsentences  tokens  milliseconds")
    for batch in (SENTENCES[:1], SENTENCES[5:6], [" ".join(SENTENCES)], sentences):
        inputs = tokenise(tokenizer, batch)
        rows, length = inputs["input_ids"].shape
        print(f"{rows:9}  {length:6}  {median_milliseconds(model, inputs):12.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
