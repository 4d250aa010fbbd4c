import ctypes
import gc
import math
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import relax
from relax.errors import DeviceError
from relax.runtime import forking
from relax_target_llvm import cores, scratch
from relax_target_llvm.host import layout
from tests.deploy import scenarios
from tests.deploy.programs import encoder, tokens

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at the process through /proc")


@pytest.fixture(scope="module")
def exe():
    return relax.build(encoder(), "llvm")


@pytest.mark.parametrize("threads", ["1", "2", "24"])
def test_many_callers_and_more_threads_than_cores(exe, threads, monkeypatch):
    monkeypatch.setenv("RELAX_NUM_THREADS", threads)
    model = relax.Model(exe)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: scenarios.check(model, number % 11, number), range(64)))


def test_a_call_releases_the_interpreter_lock(exe):
    """With no forced switches, this thread can only run while the other is in a call that lets it."""
    model, ids, state = relax.Model(exe), tokens(100, 100), []
    run, stop = model.vm.runner.compiled("main"), relax.runtime.StopFlag()

    def call():
        while not seen and time.monotonic() < deadline:
            state.append("inside")
            run(stop.word, (ids,), ())
            state.clear()

    seen, deadline, interval = False, time.monotonic() + 20, sys.getswitchinterval()
    sys.setswitchinterval(100)
    (caller := threading.Thread(target=call)).start()
    while not seen and caller.is_alive():
        time.sleep(0.001)
        seen = bool(state)
    sys.setswitchinterval(interval)
    caller.join()
    assert seen


def test_idle_workers_sleep(exe, monkeypatch):
    def tasks():
        return set(Path("/proc/self/task").iterdir())

    def asleep():
        return all((task / "stat").read_text().rpartition(") ")[2].startswith("S") for task in workers)

    monkeypatch.setenv("RELAX_NUM_THREADS", "7")
    model, before = relax.Model(exe), tasks()
    model(tokens(9, 90))
    workers, deadline = tasks() - before, time.monotonic() + 60
    while not asleep() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(workers) == 6 and asleep()
    scenarios.check(model)


def test_a_dropped_model_frees_its_code_and_its_file_at_once(exe, tmp_path):
    def mapped(address):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in line[0].split("-")] for line in lines if "x" in line[1]]
        return any(low <= address < high for low, high in spans)

    exe.save(path := tmp_path / "dropped.rlx")
    gc.disable()
    try:
        model = relax.load(path, share=True)
        kept = model(tokens(2, 3))
        kernel = ctypes.c_int64.from_address(*model.vm.runner._tables.values()).value
        runner = weakref.ref(model.vm.runner)
        assert mapped(kernel) and str(path) in Path("/proc/self/maps").read_text()
        del model
        assert runner() is None and not mapped(kernel)
        assert str(path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
    assert kept.sum() == pytest.approx(6)


@pytest.mark.no_round_trip
def test_a_compile_keeps_nothing_of_its_source():
    def compiled():
        weight, x = np.ones((24, 40), "f"), relax.var("x", (size := relax.sym.Var("n"), 24))
        source = relax.Function([x], relax.nn.softmax(x @ relax.Constant(weight)))
        return relax.compile(source, "llvm"), weakref.ref(weight), weakref.ref(size)

    model, weight, size = compiled()
    assert weight() is None
    del model
    while gc.collect():
        pass
    assert size() is None


def test_forked_and_spawned_workers():
    scenarios.run("preloading_server")


def test_forks_during_calls():
    scenarios.run("forks_during_calls", 10)


def test_forks_while_other_threads_compile():
    scenarios.run("forks_during_compiles", 3)


def test_a_thread_compiles_after_the_main_thread_has_ended():
    assert scenarios.run("compile_after_the_main_thread") == "compiled\n"


def test_neither_ctrl_c_nor_exit_hangs():
    assert scenarios.run("interrupted_and_left_running") == "interrupted\n"


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_fork_waits_for_other_threads_work_but_not_for_its_own():
    entered, finished = threading.Event(), []

    def work():
        with forking.delaying_forks():
            entered.set()
            time.sleep(0.2)
            finished.append(True)

    threading.Thread(target=work).start()
    entered.wait()
    with forking.delaying_forks():
        scenarios.in_child(finished.pop)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_containers_quota(tmp_path, groups, files, expected):
    for name, text in [("proc/self/cgroup", groups), *((f"sys/fs/cgroup/{n}", t) for n, t in files.items())]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path) == expected


def test_the_thread_count_follows_the_setting_then_affinity_and_quota(monkeypatch):
    monkeypatch.delenv("RELAX_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(100_000, 100_006)))
    for quota, expected in [(math.inf, 6), (2.5, 3), (0.1, 1)]:
        monkeypatch.setattr(cores, "quota", lambda: quota)
        assert cores.thread_count() == expected
    monkeypatch.setenv("RELAX_NUM_THREADS", "9")
    assert cores.thread_count() == 9
    monkeypatch.setenv("RELAX_NUM_THREADS", "0")
    with pytest.raises(DeviceError, match="from 1 to 1024, not '0'"):
        cores.thread_count()


def test_scratch_memory_goes_back_when_it_is_idle_or_asked_for(exe, monkeypatch):
    def idle_arenas():
        return np.count_nonzero(model.vm.runner._model.scratch.words[layout.IDLE_ARENAS :])

    model = relax.Model(exe)
    monkeypatch.setattr(scratch, "IDLE_SECONDS", 0.02)
    model(tokens(2, 3))
    assert idle_arenas() == 1
    model.release_memory()
    assert idle_arenas() == 0
    model(tokens(200, 200))
    deadline = time.monotonic() + 20
    while idle_arenas() and time.monotonic() < deadline:
        model(tokens(2, 3))  # small calls use the large arena, but do not need it
        time.sleep(0.05)
    assert idle_arenas() == 0
    scenarios.check(model, 5, 0)
