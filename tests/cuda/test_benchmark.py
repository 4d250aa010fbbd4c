"""The benchmarks of a GPU, as far as they can run without one."""

import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from benchmarks import gpu as race
from benchmarks import gpu_decoding


def test_a_race_checks_the_answer_and_gives_a_wrong_one_no_ratio(emulator, monkeypatch):
    monkeypatch.setattr(race, "MATMUL_SIZE", 32)
    times = iter([2.0, 3.0])
    entry = race.make_entry("matmul", "float16")
    race.race_eager(entry, emulator.target, "cpu", lambda call: call() and next(times))
    emulator.assert_ran("small", "small")
    cells = [cell.strip() for cell in race.table([entry]).splitlines()[-1].split("|")]
    assert cells[1:7] == ["matmul float16", "2.000", "3.000", "not run", "1.50x", "-"]
    entry.error = 0.5
    assert "WRONG" in race.table([entry])
    assert "1.50x" not in race.table([entry])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", race.TOLERANCES)
@pytest.mark.parametrize("name", race.NAMES)
def test_every_entry_compiles_without_spills(name, dtype):
    exe = race.compile_entry(race.make_entry(name, dtype), "cuda -arch=sm_90").exe
    phases = [phase for kernel in exe.code.meta["kernels"] for phase in kernel["phases"]]
    assert [phase for phase in phases if phase["spilled"] or phase["stack"]] == []
    assert ("mma.sync" in exe.source("assembly")) == (dtype == "float16")


@pytest.mark.slow
def test_a_whole_model_in_half_precision(emulator):
    emulator.settings.update(fast=True, orders=(True,))
    entry = race.make_entry("minilm", "float16")
    entry.inputs = tuple(x[:, :16] for x in entry.inputs)
    race.race_eager(entry, emulator.target, "cpu", lambda call: 1.0)
    assert entry.agrees


@pytest.mark.slow
def test_decoding_runs_a_tiny_model_and_counts_its_bytes(emulator, monkeypatch, capsys):
    import cupy
    import cupyx.profiler

    sizes = dict(zip(gpu_decoding.SEVEN_BILLION, (64, 96, 4, 2, 2, 256)))
    for name, value in {"SEVEN_BILLION": sizes, "PROMPT": 40, "WARM_UP": 2, "TOKENS": 2}.items():
        monkeypatch.setattr(gpu_decoding, name, value)
    monkeypatch.setenv("RELAX_NO_CACHE", "")  # so that it is restored afterwards
    # The copy that measures the bandwidth needs a GPU. Here it takes one second.
    array = SimpleNamespace(data=mock.Mock(cupy.cuda.MemoryPointer), nbytes=10**9)
    monkeypatch.setattr(cupy, "zeros", lambda *_: array)
    timer = mock.create_autospec(cupyx.profiler.benchmark)
    timer.side_effect = lambda call, **_: call() and SimpleNamespace(gpu_times=np.ones((1, 20)))
    monkeypatch.setattr(cupyx.profiler, "benchmark", timer)
    emulator.settings["orders"] = (True,)

    gpu_decoding.main([])
    printed = capsys.readouterr().out
    assert printed.startswith("a copy moves 2 GB/s")
    layers, output = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 96), 256 * 64
    counted = [int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes a token", printed)]
    # The norms and the other small constants add a little.
    assert counted == pytest.approx([2 * (layers + output), (18 * layers + 34 * output) / 32], abs=4000)
    assert emulator.device.counts["replay"] >= 3
