import re

import numpy as np
import pytest

import relax
from benchmarks import limits, machine


def test_the_loops_do_the_work_that_is_counted(monkeypatch):
    buffers, pages = [], machine.pages
    monkeypatch.setattr(machine, "pages", lambda size: buffers.append(pages(size)) or buffers[-1])
    found = machine.measure(1, megabytes=1, turns=100, rounds=1)
    host, (floats,) = machine.describe({}), [buffer.view("float32") for buffer in buffers]
    # A stream adds its ones to its first; then each chain adds the first chain's start, squared, 100 times.
    read = 1 + len(floats) / machine.STREAMS / host.lanes()
    chains = floats[: (host.registers - 3) * host.lanes() : host.lanes()]
    assert chains[machine.STREAMS : -1] == pytest.approx(1 + 100 * read**2, rel=1e-4)
    assert chains[-1] == 1 and min(found.flops_per_second, found.bytes_per_second) > 0


def test_work_counts_products_and_only_the_weights_that_are_read():
    rng, ids = np.random.default_rng(0), relax.var("ids", ("n",), "int64")
    table, weight = (relax.const(rng.standard_normal(shape, "float32")) for shape in ((5000, 32), (32, 64)))
    model = relax.compile(relax.Function([ids], relax.op.take(table, ids, axis=0) @ weight), "llvm")
    flops, weights = limits.work_of(model, {"ids": np.arange(3)})
    assert flops == pytest.approx(2 * 3 * 32 * 64, rel=0.02)
    assert 32 * 64 * 4 < weights < 32 * 64 * 4 + 1000


@pytest.mark.slow
def test_every_part_prints_its_table(capsys, monkeypatch):
    monkeypatch.setenv("RELAX_NUM_THREADS", "1")
    limits.main(["--workloads", "minilm:1x16", "--rounds", "1", "--seconds", "0.05", "--threads", "1"])
    text = capsys.readouterr().out
    for row in ("Relu of 8 floats", "smollm2", "minilm:8x64 to minilm:80x64", "minilm:1x16"):
        assert re.search(rf"^\| {row} .* [\d.]+%? \|$", text, re.M), text
