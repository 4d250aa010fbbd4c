"""The GPU race, as far as it can run without one."""

import pytest

from benchmarks import gpu as race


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
