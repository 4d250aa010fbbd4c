"""Language models against llama.cpp on the same GGUF files. Each part runs alone, for any of the files."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import relax
from benchmarks.accuracy import paragraphs
from benchmarks.llm.files import CHECKPOINT, KINDS, gguf_path
from benchmarks.llm.peer import Peer
from benchmarks.report import markdown_table, processor_name
from relax_target_llvm.limits import measure
from relax_target_llvm.machine import describe

PROMPT, LONG = 512, 2048
COLUMNS = {f"prompt of {PROMPT}": (0, PROMPT), "decoding": (32, 1), f"decoding at {LONG:,}": (LONG, 1)}
"""The tokens that are in the cache, and those of each call."""
_DECODED = 16
_TEXTS, _WRITTEN = 8, 64
_SETTLING_SECONDS = 0.05
"""Between two engines' turns, for the spinning workers of the first to fall asleep."""
_TOKENS = np.random.default_rng(0).integers(1000, 30000, LONG + _DECODED).tolist()


def _load(options: argparse.Namespace, kind: str) -> Any:
    return relax.llm.load(gguf_path(options.model, kind), target="llvm", threads=options.threads)


def _peers(path: Path, threads: int) -> list[Peer]:
    return [Peer(path, threads, LONG + PROMPT, flash_attention) for flash_attention in (False, True)]


def _turn(engine: Any, past: int, count: int) -> float:
    """The tokens a second of one prompt, or of the median of some single tokens."""
    engine.rewind(past)
    time.sleep(_SETTLING_SECONDS)
    seconds = []
    for first in range(past, past + max(count, _DECODED), count):
        began = time.perf_counter()
        engine.feed(_TOKENS[first : first + count])
        seconds.append(time.perf_counter() - began)
    return count / statistics.median(seconds)


def _rates(engines: Sequence[Any], columns: Sequence[tuple[int, int]], rounds: int) -> list[list[float]]:
    """For each column, each engine's median rate. The engines take turns."""
    filled, rates = 0, {}
    for past, count in sorted(columns):
        for engine in engines:
            engine.rewind(filled)
            engine.feed(_TOKENS[filled : past + 1])
        filled = past
        turns = [[_turn(engine, past, count) for engine in engines] for _ in range(rounds)]
        rates[past, count] = np.median(turns, axis=0).tolist()
    return [rates[column] for column in columns]


def speed(options: argparse.Namespace) -> str:
    names = [name for number, name in enumerate(COLUMNS, 1) if number in options.columns]
    rows, ratios = [["file", *names, "share of the bandwidth"]], []
    for kind in options.kinds:
        path = gguf_path(options.model, kind)
        size, peers = path.stat().st_size, _peers(path, options.threads)
        found = _rates(
            [_load(options, kind).session(), *peers], [COLUMNS[name] for name in names], options.rounds
        )
        for peer in peers:
            peer.close()
        pairs = {name: (ours, max(theirs)) for name, (ours, *theirs) in zip(names, found)}
        ratios += [ours / theirs for ours, theirs in pairs.values()]
        cells = [f"{ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}" for ours, theirs in pairs.values()]
        bandwidth = measure(describe({}), options.threads, sizes=[size], rounds=25).bandwidths[size]
        shares = " / ".join(f"{rate * size / bandwidth:.0%}" for rate in pairs.get("decoding", ()))
        rows.append([kind, *cells, f"{shares} of {bandwidth / 1e9:.0f} GB/s"])
    summary = f"Geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}."
    title = "Tokens a second: Relax / the better of llama.cpp with and without flash attention."
    return f"{title}\n\n{markdown_table(rows)}\n\n{summary}"


def _log_probabilities(engine: Any, texts: list[list[int]]) -> np.ndarray:
    logits = []
    for text in texts:
        engine.rewind(0)
        logits += [engine.feed([token]).astype(np.float64) for token in text]
    return np.array([row - row.max() - np.log(np.exp(row - row.max()).sum()) for row in logits])


def divergence(options: argparse.Namespace) -> str:
    exact = relax.llm.load(CHECKPOINT, target="llvm", threads=options.threads)
    texts = [exact.encode(text)[:64] for text in paragraphs()[: options.paragraphs]]
    expected, rows = (
        _log_probabilities(exact.session(), texts),
        [["file", "Relax", "llama.cpp", "with flash attention"]],
    )
    for kind in options.kinds:
        peers = _peers(gguf_path("smollm2", kind), options.threads)
        ours = relax.llm.load(gguf_path("smollm2", kind), target="llvm", threads=options.threads).session()
        gaps = (expected - _log_probabilities(engine, texts) for engine in (ours, *peers))
        rows.append([kind, *(f"{(np.exp(expected) * gap).sum(-1).mean():.4g}" for gap in gaps)])
        for peer in peers:
            peer.close()
    return (
        f"SmolLM2's KL divergence from float32, over {len(expected)} tokens of English.\n\n"
        + markdown_table(rows)
    )


def batch(options: argparse.Namespace) -> str:
    def rate(llm: Any, prompts: list[str]) -> float:
        """The time to read the prompts is taken off."""
        seconds = []
        for count in (1, _WRITTEN):
            began = time.perf_counter()
            llm.generate_batch(prompts, max_tokens=count, temperature=0)
            seconds.append(time.perf_counter() - began)
        return len(prompts) * (_WRITTEN - 1) / (seconds[1] - seconds[0])

    rows = [["file", "one text", f"{_TEXTS} texts", "ratio"]]
    prompts = [" ".join(["again and"] * (8 + 3 * number)) for number in range(_TEXTS)]
    for kind in options.kinds:
        llm = _load(options, kind)
        for reply in (llm.generate(prompt, max_tokens=_WRITTEN, temperature=0) for prompt in prompts):
            if not list(reply) or reply.finish_reason != "max_tokens":
                raise RuntimeError("a text ended early, so its tokens cannot be counted")
        rounds = [(rate(llm, prompts[-1:]), rate(llm, prompts)) for _ in range(options.rounds)]
        one, many = np.median(rounds, axis=0)
        rows.append([kind, f"{one:.0f}", f"{many:.0f}", f"{many / one:.2f}"])
    return "Tokens a second of `generate_batch`, in all.\n\n" + markdown_table(rows)


def start(options: argparse.Namespace) -> str:
    def once(engine: str, path: Path) -> list[float]:
        command = [sys.executable, "-m", "benchmarks.llm.starting", engine, path, str(options.threads)]
        return list(map(float, subprocess.check_output(command).split()))

    rows = [["file", "MB", "import, ms", "then to a token, ms", "ratio of the sums", "peak MB"]]
    for kind in options.kinds:
        path = gguf_path(options.model, kind)
        rounds = [
            [once(engine, path) for engine in ("relax", "llama.cpp")] for _ in range(options.rounds + 1)
        ]
        ours, theirs = np.median(rounds[1:], axis=0) * (1e3, 1e3, 1e-6)
        imports, loads, peaks = (f"{a:.0f} / {b:.0f}" for a, b in zip(ours, theirs))
        ratio = f"{ours[:2].sum() / theirs[:2].sum():.2f}"
        rows.append([kind, f"{path.stat().st_size / 1e6:.0f}", imports, loads, ratio, peaks])
    return "A second start in a new process: Relax / llama-cpp-python.\n\n" + markdown_table(rows)


def prepare(options: argparse.Namespace) -> str:
    """Make the files and compile them, so that the other parts are quick."""
    rows = [["file", "seconds to load"]]
    for kind in options.kinds:
        gguf_path(options.model, kind)
        began = time.perf_counter()
        _load(options, kind)
        rows.append([kind, f"{time.perf_counter() - began:.1f}"])
    return markdown_table(rows)


PARTS: dict[str, Callable[[argparse.Namespace], str]] = {
    part.__name__: part for part in (prepare, speed, divergence, batch, start)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--model", choices=("smollm2", "1b"), default="smollm2", help="1b has random weights")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument(
        "--columns", nargs="+", type=int, choices=(1, 2, 3), default=(1, 2, 3), help="of speed"
    )
    parser.add_argument("--paragraphs", type=int, default=16, help="of divergence; default: %(default)s")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"{options.model} on {processor_name()}, {options.threads} threads")
    for name in options.parts or PARTS:
        print(f"\n{PARTS[name](options)}", flush=True)


if __name__ == "__main__":
    main()
