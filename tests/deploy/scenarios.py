"""What a server does to a process. Each scenario runs in its own: `python -m tests.deploy.scenarios NAME`."""

import ctypes
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import relax
from relax.errors import BoundsError, DTypeError, InputError, ShapeError
from relax.testing import assert_close
from tests.deploy.programs import encoded, encoder, tokens

PATIENCE = 300
"""The seconds after which a process counts as hung."""
MEGABYTE = 1 << 20


def run(name, *args, **environment):
    """Run a scenario, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, name, *map(str, args)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"RELAX_NUM_THREADS": "3"} | environment,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check(model, batch=8, length=60):
    assert_close(model(tokens(batch, length)), encoded(tokens(batch, length)))


def resident():
    gc.collect()
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def threads():
    return len(os.listdir("/proc/self/task"))


def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def forever(work, count):
    """Repeat `work` on daemon threads. A failure ends the process."""
    started = threading.Barrier(count + 1)

    def repeat():
        work()
        started.wait()
        while True:
            work()

    threading.excepthook = lambda raised: (traceback.print_exception(raised.exc_value), os._exit(1))
    for _ in range(count):
        threading.Thread(target=repeat, daemon=True).start()
    started.wait()


def preloading_server():
    """Load, warm up and fork; a worker that is pinned to one core starts no threads."""
    model = relax.compile(encoder(), "llvm")
    in_child(lambda: check(model))
    check(model)

    def worker(pinned):
        before = threads()
        if pinned:
            del os.environ["RELAX_NUM_THREADS"]
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        check(model)
        assert threads() - before == (0 if pinned else 2)
        in_child(lambda: check(model))

    in_child(lambda: worker(False))
    in_child(lambda: worker(True))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert_close(pool.apply(model, [tokens(2, 3)]), encoded(tokens(2, 3)))


def forks_during_calls(count):
    model = relax.compile(encoder(), "llvm")
    forever(lambda: check(model, random.randrange(1, 20), random.randrange(1, 90)), 2)
    for number in range(count):
        in_child(lambda: check(model, 21, 1 + number))


def forks_during_compiles(count):
    def compile_one():
        x, step = relax.var("x", ("n",)), random.randrange(1000)
        assert relax.compile(relax.Function([x], x + step), "llvm")(np.ones(1, "f")) == 1 + step

    relax.compile  # noqa: B018  (a fork during an import hangs in any Python program)
    threading.Thread(target=forever, args=(compile_one, 2), daemon=True).start()
    for _ in range(count):
        time.sleep(random.random() / 20)
        in_child(compile_one)


def interrupted_and_left_running():
    """Ctrl-C reaches a thread that calls in a loop, and the process ends while others are still calling."""
    model, ids = relax.compile(encoder(), "llvm"), tokens(50, 200)
    forever(lambda: model(ids), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            model(ids)
    except KeyboardInterrupt:
        check(model)
        print("interrupted")


def mixed_calls(count):
    model = relax.compile(encoder(), "llvm")
    faults = [
        (BoundsError, lambda ids: np.concatenate([ids, np.full((len(ids), 1), 50)], axis=1)),
        (DTypeError, lambda ids: np.full(ids.shape, 0.5)),
        (ShapeError, np.ravel),
        (InputError, str),
    ]

    def call(number):
        rng = random.Random(number)
        shape = rng.randrange(1, 12), rng.choice([0, 1, rng.randrange(2, 40), rng.randrange(2, 200)])
        if number % 7 or not shape[1]:
            return check(model, *shape)
        error, spoil = rng.choice(faults)
        try:
            model(spoil(tokens(*shape)))
        except error:
            return None
        raise AssertionError(f"call {number} raised no {error.__name__}")

    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, count, count // 10):
            list(pool.map(call, range(start, start + count // 10)))
            sizes.append(resident())
    print(f"resident megabytes over {count} calls:", *(f"{size / MEGABYTE:.1f}" for size in sizes))
    # The idle arenas are as large as the last calls needed, so single readings differ by megabytes.
    assert np.median(sizes[-4:]) - np.median(sizes[1:5]) < 3 * MEGABYTE


def compile_after_the_main_thread():
    """Python starts no more pools of threads then, so the compiler must do their work itself."""

    def late():
        threading.main_thread().join()
        table = np.random.default_rng(0).normal(size=(50_000, 24)).astype("f")
        model = relax.compile(encoder(table), "llvm")
        assert_close(model(tokens(2, 9)), encoded(tokens(2, 9), table))
        print("compiled")

    relax.compile(encoder(), "llvm")
    threading.Thread(target=late).start()


def compile_and_drop(count):
    """Each model has other sizes, and so code of its own, and a megabyte of weights.

    The first 20 are not counted. They meet every shape of tile, whose routine is made once for the process.
    """
    rng, sizes = np.random.default_rng(0), []
    for number in range(-20, count):
        table, dense = (
            rng.normal(size=shape).astype("f") for shape in [(10_000 + number, 25), (25, 40 + number % 20)]
        )
        model = relax.compile(encoder(table, dense), "llvm")
        assert_close(model(tokens(2, 9)), encoded(tokens(2, 9), table, dense))
        del model
        if number in (-1, count - 1):
            sizes.append(
                np.array([resident(), len(Path("/proc/self/maps").read_text().splitlines()), threads()])
            )
    memory, mappings, started = sizes[1] - sizes[0]
    print(f"{count} cycles: {memory / count:,.0f} bytes each, {mappings} mappings, {started} threads")
    # llvmlite keeps a few kilobytes for each object file that it has made.
    assert memory / count < 20_000 and mappings < 20 and started == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
