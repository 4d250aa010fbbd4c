import itertools
import json

import numpy as np
import onnx.parser
import pytest

from benchmarks import models, race, worker
from benchmarks.__main__ import main
from benchmarks.engines import Job
from benchmarks.models import make_inputs, relative_error
from benchmarks.race import Result
from benchmarks.report import Report
from benchmarks.workloads import WORKLOADS, Workload, select

TINY = """
<ir_version: 9, opset_import: ["": 18]>
tiny (int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, s] logits) {
    kept = Mul(input_ids, attention_mask)
    logits = Cast<to = 1>(kept)
}
"""


@pytest.fixture
def cached_model(tmp_path, monkeypatch):
    """A tiny file in the place where the cache keeps GPT-2."""
    monkeypatch.setenv("RELAX_BENCHMARK_CACHE", str(tmp_path))
    onnx.save(onnx.parser.parse_model(TINY), tmp_path / "gpt2.onnx")
    return models.model_path("gpt2")


def test_filters_pick_from_the_table_or_make_a_new_shape():
    assert select([]) == list(WORKLOADS)
    assert [w.name for w in select(["minilm"])] == ["minilm:1x16", "minilm:1x128", "minilm:8x64"]
    assert [w.model for w in select(["*:1x128", "bert"])] == ["minilm", "bert", "minilm-int8"]
    assert select(["bert:3x7", "resnet50:4"]) == [Workload("bert", 3, 7), Workload("resnet50", 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["alexnet"], "no workload matches 'alexnet'"),
        (["bert:4"], "bert:BATCHxLENGTH"),
        (["bert:0x4"], "positive sizes"),
        (["--peers", "tvm"], "'tvm' is not one of onnxruntime"),
        (["--peers", "none"], "at least one"),
        (["--rounds", "0"], "must be positive"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("length", [1, 2, 7, 301])
def test_padded_rows_keep_a_prefix_of_at_least_one_token(length):
    mask = make_inputs("bert", 5, length, padded=True)["attention_mask"]
    assert mask.shape == (5, length)
    assert mask[:, 0].all()
    assert (np.diff(mask) <= 0).all()
    assert length == 1 or not mask[:, -1].any()
    assert make_inputs("bert", 5, length)["attention_mask"].all()


def test_relative_error_is_the_worst_and_never_hides_a_fault():
    good = np.array([3, 4], np.float32)
    assert relative_error([good, good + np.float32([0, 1])], [good, good]) == pytest.approx(0.2)
    for bad in ([good * np.nan], [good[None]], [good.astype(np.float64)], [good, good]):
        assert relative_error(bad, [good]) == np.inf


def timed(*milliseconds, **fields):
    return Result(round_medians=[value / 1e3 for value in milliseconds], **fields)


def test_speedup_is_against_the_faster_peer_and_a_wrong_answer_earns_none():
    report = Report(["relax", "onnxruntime", "openvino", "torch"], threads=2, rounds=3)
    report.workloads["a"] = dict(zip(report.engines, [timed(1, 2, 50), timed(4), timed(9), timed(1)]))
    report.workloads["b"] = dict(zip(report.engines, [timed(1), timed(9), timed(8), timed(1)]))
    assert report.as_json()["geometric_mean"] == {"relax": pytest.approx(4)}
    (mean,) = [line for line in report.as_markdown().splitlines() if line.startswith("| geometric mean")]
    assert mean.endswith(" 4.00 |")

    report.workloads["b"]["relax"] = timed(1, error=np.inf, failure="outputs are off")
    figures = json.loads(json.dumps(report.as_json(), allow_nan=False))
    assert [entry["speedup"]["relax"] for entry in figures["workloads"].values()] == [2, None]
    assert figures["geometric_mean"] == {"relax": None}
    assert "- b, relax: outputs are off" in report.as_markdown()


def test_engines_take_turns_and_every_round_is_checked(cached_model, monkeypatch):
    turns = []

    class Scripted:
        def __init__(self, name):
            self.name = name

        def load(self, job):
            return worker.Loaded("1.0", 1.0, 1, 1.0, [np.ones(3)])

        def time(self, seconds):
            turns.append(self.name)
            drifted = self.name == "relax" and len(turns) > 2
            return worker.Round([1.0, 2.0, 9.0], [np.full(3, 1.01 if drifted else 1.0)], 1, 1)

        def close(self):
            pass

    monkeypatch.setattr(race, "Worker", Scripted)
    job = Job("gpt2", cached_model, {}, threads=1)
    results = race.race(job, ["relax", "openvino"], rounds=2, seconds=1, tolerance=1e-4)
    assert turns == ["relax", "openvino", "openvino", "relax"]
    assert results["relax"].failure == "outputs are off by 1.0e-02, where 0.0001 is allowed"
    assert (results["openvino"].failure, results["openvino"].seconds) == (None, 2.0)


def test_waiting_lasts_as_long_as_threads_spin(monkeypatch):
    cpu_seconds = iter([0, 1, 1, 2, 2, 2])
    monkeypatch.setattr(worker.time, "process_time", lambda: next(cpu_seconds))
    worker.wait_until_idle()
    assert list(cpu_seconds) == []

    cpu_seconds = itertools.count()
    with pytest.raises(RuntimeError, match="still busy"):
        worker.wait_until_idle(0.01)


def test_command_times_a_real_engine_in_its_own_process(cached_model, tmp_path, capsys):
    options = "--ours none --peers onnxruntime --threads 1 --rounds 2 --seconds 0.01"
    assert main(["gpt2:2x5", *options.split(), "--json", str(tmp_path / "race.json")]) == 0
    result = json.loads((tmp_path / "race.json").read_text())["workloads"]["gpt2:2x5"]["engines"][
        "onnxruntime"
    ]
    assert (result["failure"], len(result["round_medians"])) == (None, 2)
    assert result["peak_bytes"] >= result["compile_peak_bytes"] > 10e6
    assert "| gpt2:2x5 |" in capsys.readouterr().out


def test_an_engine_that_cannot_load_is_reported(cached_model):
    cached_model.write_bytes(b"not a model")
    job = Job("gpt2", cached_model, {}, threads=1)
    result = race.race(job, ["onnxruntime"], rounds=1, seconds=0.01, tolerance=0)["onnxruntime"]
    assert result.seconds is None
    assert "gpt2.onnx" in result.failure
