"""The time of a call in Windows' Python under Wine, against Linux's on the same cores.

`python -m benchmarks.windows [NAME ...]`. The two take turns, and each round gives its median.
"""

import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import guests
from benchmarks.models import make_inputs, model_path

THREADS, ROUNDS, CALLS = 2, 15, 30

_WORKER = f"""
import statistics, sys, timeit, numpy, relax
model, inputs = relax.compile(sys.argv[1], threads={THREADS}), dict(numpy.load(sys.argv[2]))
while sys.stdin.readline():
    print(statistics.median(timeit.repeat(lambda: model(**inputs), number=1, repeat={CALLS})), flush=True)
"""


def _round(worker: subprocess.Popen) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def race(windows: guests.Guest, name: str) -> tuple[float, float]:
    """The seconds of a call on Linux and on Windows."""
    # Under Wine, Python does not start if it inherits a plain file as one of its streams.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        inputs = Path(stack.enter_context(tempfile.TemporaryDirectory()), "inputs.npz")
        np.savez(inputs, **make_inputs(name))
        files = model_path(name), inputs
        workers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", _WORKER, *files], **pipes)),
            stack.enter_context(windows.start("-c", _WORKER, *(f"Z:{file}" for file in files), **pipes)),
        ]
        rounds = [[_round(worker) for worker in workers] for _ in range(1 + ROUNDS)]
    linux, wine = map(statistics.median, zip(*rounds[1:]))
    return linux, wine


def main() -> None:
    windows = guests.windows()
    print("| model | Linux, ms | Windows under Wine, ms | ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or ["minilm", "resnet50"]:
        linux, wine = race(windows, name)
        print(f"| {name} | {linux * 1e3:.2f} | {wine * 1e3:.2f} | {wine / linux:.2f} |")


if __name__ == "__main__":
    main()
