"""Searching schedules: the cost model, the default spaces, and the records that hold the result."""

import itertools
import json
import math

import numpy as np
import pytest

import relax
from relax import te, tir
from relax.driver.records import Choice
from relax.errors import ModelError
from relax_schedule import measuring
from relax_schedule.search import Search
from relax_target_cuda.schedule.spaces import search_spaces as gpu_search_spaces
from relax_target_llvm.machine import describe
from relax_target_llvm.schedule.spaces import search_spaces
from tests.schedule.kernels import matmul, normal

pytestmark = pytest.mark.no_round_trip
X, Y = normal(21, 5), normal(37, 5)
DISTANCES = ((X[:, None] - Y) ** 2).sum(-1)


def distances():
    n = te.var("n")
    a, b, k = te.placeholder((n, 5), name="a"), te.placeholder((37, 5), name="b"), te.reduce_axis(5)
    return te.create_prim_func(
        [a, b, te.compute((n, 37), lambda i, j: te.sum((a[i, k] - b[j, k]) ** 2, axis=k))]
    )


def test_the_model_finds_what_random_draws_miss():
    sch, sizes, ideal = (
        tir.Schedule(func := te.create_prim_func(matmul(8, 8, 8))),
        [2**n for n in range(8)],
        (5, 1, 3, 6),
    )
    for _ in ideal:
        sch.sample_categorical(sizes)
    search = Search(func, [sch.trace.as_python()])
    for _ in range(40):
        candidate = search.propose()
        search.learn(candidate, 1 + math.dist(candidate.numbers, ideal))
    # Of the 4,096 candidates, 9 are this near. So 40 blind draws have one of them in 8 of 100 searches.
    assert min(search.seconds.values()) <= 2 and len(search.seconds) == 40


def test_a_small_space_is_used_up():
    sch = tir.Schedule(func := te.create_prim_func(matmul(8, 8, 8)))
    sch.sample_categorical([1, 2, 3])
    search = Search(func, [sch.trace.as_python()])
    while candidate := search.propose():
        search.learn(candidate, math.inf)
    assert len(search.seconds) == 3 and not search.fastest(1)


def test_each_default_space_keeps_the_result():
    spaces = search_spaces(func := distances(), describe({}))
    assert len(spaces) == 4
    for seed, space in enumerate(spaces):
        lines = Search(func, [space], seed).propose().lines
        np.testing.assert_allclose(
            relax.compile(func.with_attr("schedule", lines))(X, Y), DISTANCES, rtol=1e-5
        )


def stencil():
    h, r, s = te.var("h"), te.reduce_axis(3), te.reduce_axis(2)
    a = te.placeholder((h + 2, 5), name="a")
    out = te.compute((h, 4), lambda i, j: te.max(a[i + r, j + s], axis=[r, s]) * a[i, j])
    windows = np.lib.stride_tricks.sliding_window_view(Y, (3, 2))
    return te.create_prim_func([a, out]), [Y], windows.max((2, 3)) * Y[:-2, :-1]


def row_sums():
    a, k = te.placeholder((37, 5), name="a"), te.reduce_axis(5)
    return te.create_prim_func([a, te.compute((37,), lambda i: te.sum(a[i, k], axis=k))]), [Y], Y.sum(1)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
@pytest.mark.parametrize(
    ("case", "count"),
    [
        (lambda: (distances(), [X, Y], DISTANCES), 2),
        pytest.param(stencil, 1, marks=pytest.mark.slow),
        pytest.param(row_sums, 2, marks=pytest.mark.slow),
    ],
)
def test_each_default_space_of_the_gpu_keeps_the_result(case, count, seed, emulator):
    func, inputs, expected = case()
    spaces = gpu_search_spaces(func)
    assert len(spaces) == count
    for space in spaces:
        scheduled = func.with_attr("schedule", Search(func, [space], seed).propose().lines)
        np.testing.assert_allclose(relax.compile(scheduled, emulator.target)(*inputs), expected, atol=1e-5)


@pytest.mark.slow
def test_tuning_on_the_gpu_searches_formulas_but_not_products(emulator):
    record = relax.tune(distances(), {"a": X, "b": Y}, target=emulator.target, budget=3)
    model = relax.compile(distances(), emulator.target, tuning=record)
    np.testing.assert_allclose(model(X, Y), DISTANCES, rtol=1e-5)
    assert not gpu_search_spaces(te.create_prim_func(matmul(8, 8, 8)))


def sampling(seed):
    sch = tir.Schedule(distances(), seed=seed)
    _, j, _ = sch.get_loops("compute")
    sch.vectorize(sch.split(j, [None, sch.sample_categorical([2, 4, 8])])[1])
    return sch.mod


def test_the_best_decision_goes_into_the_record(monkeypatch, tmp_path):
    def simulated(build):
        """Vectors of 4 take half the time."""
        seconds = 1 if "lanes(4)" in build.model.exe.source("loops") else 2
        return dict.fromkeys(build._keys.values(), seconds)

    monkeypatch.setattr(measuring._Build, "kernels", simulated)
    monkeypatch.setattr(measuring._Build, "whole", lambda build: {"": sum(simulated(build).values())})
    monkeypatch.setattr(measuring, "_MOST_TURNS", 12)
    first, second = itertools.islice(
        (mod for mod in map(sampling, range(20)) if "decision=1" not in mod.script()), 2
    )
    relax.tune(first, {"a": X, "b": Y}, budget=600).save(path := tmp_path / "record.json")
    assert json.loads(path.read_text())["version"] == 2
    model = relax.compile(second, tuning=path)
    assert "lanes(4)" in model.exe.source("loops")
    np.testing.assert_allclose(model(X, Y), DISTANCES, rtol=1e-5)

    record = relax.TuningRecord.load(path)
    wrong = dict.fromkeys(record.kernels, Choice({}, schedule=("b0 = get_block(0)", "compute_inline(b0)")))
    with pytest.raises(ModelError, match=r"does not apply: compute_inline: .* is an output"):
        relax.compile(second, tuning=relax.TuningRecord(record.machine, wrong))
