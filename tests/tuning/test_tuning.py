import json
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import relax
from relax import op
from relax.assembly import assemble
from relax.driver.building import lower
from relax.driver.records import Choice, Tuned
from relax.errors import InputError, ModelError, TuningWarning, UnsupportedError
from relax.runtime.numpy_target import NumpyBackend, NumpyRunner
from relax_schedule import measuring
from relax_schedule.survey import Survey

pytestmark = pytest.mark.no_round_trip
RNG = np.random.default_rng(0)
SAVED = Path(__file__).with_name("record_version_1.json")
HASWELL = "llvm -mtriple=x86_64-unknown-linux-gnu -mcpu=haswell"


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def layer():
    x = relax.var("x", ("n", 8))
    return relax.Function(
        [x], op.nn.relu(x @ relax.const(np.arange(8 * 48, dtype="float32").reshape(8, 48) / 7))
    )


def all_schedules():
    x, image, q = (
        relax.var("x", ("n", 700)),
        relax.var("image", (1, 16, 9, 7)),
        relax.var("q", (1, "m", 2, 20)),
    )
    results = (
        x @ relax.const(normal(700, 53)),
        op.nn.conv2d(image, relax.const(normal(24, 16, 3, 3)), padding=1),
        op.nn.attention(q, q, q, causal_mask="TopLeft"),
    )
    inputs = {"x": normal(541, 700), "image": normal(1, 16, 9, 7), "q": normal(1, 37, 2, 20)}
    return relax.IRModule.from_expr(relax.Function([x, image, q], relax.Tuple(results))), inputs


@pytest.mark.parametrize("turn", [0, *(pytest.param(turn, marks=pytest.mark.slow) for turn in range(1, 6))])
def test_every_valid_value_gives_the_same_answer(turn):
    (mod, inputs), target = all_schedules(), relax.Target("llvm")
    lowered = lower(mod, target, None, ())
    assemble(lowered, target.new_backend(), survey := Survey())
    assert sorted(map(len, survey.parameters.values()))[-3:] == [1, 4, 5]
    choices = {
        key: Choice({name: values[turn % len(values)] for name, values in parameters.items()})
        for key, parameters in survey.parameters.items()
    }
    model = relax.Model(
        assemble(lowered, target.new_backend(), Tuned(relax.TuningRecord(survey.machine, choices)))
    )
    for actual, expected in zip(model.run(inputs), relax.compile(mod, "numpy").run(inputs)):
        assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


class Simulated(NumpyBackend):
    """Its kernels advance a clock by their `cost`, with noise. Those that `cheat` are fast and wrong."""

    costs = (10,)

    def __init__(self, *args):
        super().__init__(*args)
        self.settings = {}

    def parameters(self, func, constants):
        return {"cheat": (1,), "cost": self.costs}

    def add_tuned_kernel(self, name, func, constants, settings):
        launch = self.add_kernel(name, func, constants)
        self.settings[launch.kernel] = settings
        return launch

    def finish(self):
        code = super().finish()
        code.meta = self.settings
        return code


@pytest.fixture
def simulate(monkeypatch):
    clock, noise = [0.0], np.random.default_rng(1)

    class Runner(NumpyRunner):
        def __init__(self, exe, device):
            super().__init__(exe, device)
            self.settings = exe.code.meta

        def run_kernel(self, kernel, buffers, scalars):
            settings = self.settings.get(kernel, {})
            buffers[-1][...] = 1 + settings.get("cheat", 0)
            clock[0] += (
                (1 if "cheat" in settings else settings.get("cost", 10)) * noise.uniform(0.9, 1.1) / 1e3
            )

    def run(costs, budget):
        monkeypatch.setattr(Simulated, "costs", costs)
        monkeypatch.setattr(Simulated, "load", classmethod(lambda cls, *args: Runner(*args)))
        monkeypatch.setattr(relax.plugins, "get_target", lambda name: Simulated)
        monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
        record = relax.tune(layer(), {"x": normal(2, 8)}, budget=budget, target="numpy")
        return [(choice.settings, choice.speedup) for choice in record.kernels.values()], clock[0]

    return run


def test_the_fastest_right_choice_is_kept(simulate):
    kept, seconds = simulate((12, 7, 5, 6, 10), budget=5)
    assert kept == [({"cost": 5}, pytest.approx(2, rel=0.1))]
    assert seconds < 5.1


def test_noise_is_no_gain(simulate):
    assert simulate((10, 11, 10, 10, 10, 10), budget=5)[0] == []


def test_a_short_budget_ends_the_search(simulate):
    kept, seconds = simulate((*[12] * 50, 5), budget=1)
    assert (kept, seconds < 1) == ([], True)


def test_the_confidence_bound():
    assert measuring.surely_below([0.5] * 5) == np.inf
    assert measuring.surely_below([0.5] * 9 + [2]) == 2
    assert measuring.surely_below([0.5] * 70 + [2] * 30) == 0.5


def test_what_cannot_be_tuned():
    with pytest.raises(UnsupportedError, match="parameters to tune on 'numpy'"):
        relax.tune(layer(), {"x": normal(2, 8)}, target="numpy")
    with pytest.raises(InputError, match="positive number of seconds"):
        relax.tune(layer(), {"x": normal(2, 8)}, budget=0)


def edited(tmp_path, old, new, encoding="utf-8"):
    text = SAVED.read_text()
    assert old in text
    (tmp_path / "record.json").write_text(text.replace(old, new), encoding)
    return tmp_path / "record.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_of_the_first_release_applies(tmp_path, encoding):
    with warnings.catch_warnings(action="error"):
        exe = relax.build(layer(), HASWELL, tuning=edited(tmp_path, "\n", "\r\n", encoding))
    assert "_4x3x8" in exe.source()
    relax.TuningRecord.load(SAVED).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAVED.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("haswell", "znver4", "is for '.*znver4.*', but this is"),
        ('"kernels": {\n    "', '"kernels": {"0', "no kernel"),
    ],
)
def test_a_record_for_something_else_is_ignored(tmp_path, old, new, message):
    with pytest.warns(TuningWarning, match=message):
        exe = relax.build(layer(), HASWELL, tuning=edited(tmp_path, old, new))
    assert "_6x2x8" in exe.source()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"vectors": 3', '"vectors": 64', "cannot have vectors = 64. The valid values are: 1, 2, 3, 4"),
        ('"vectors": 3', '"vectors": "3"', 'must be a whole number, not "3"'),
        ('"vectors": 3', '"vectors": true', "must be a whole number"),
        ('"vectors": 3', '"vectors": NaN', "must be a whole number"),
        ('"vectors": 3', '"vectors": 3, "vectors": 2', "given twice"),
        ('"vectors"', '"vector"', "no parameter 'vector'.*'vectors'"),
        ('"vectors": 3', '"winograd": 2', "no parameter 'winograd'"),
        ('"settings"', '"setings"', 'unknown field "setings"'),
        ('"version": 1', '"version": 3', "this release of Relax reads 1 and 2"),
        ('"relax-tuning"', '"other"', 'lacks "format"'),
        ('"version"', '// mine\n"version"', "line 3, '// mine'.*no comments"),
        pytest.param(SAVED.read_text(), "", "it is empty", id="empty"),
        ("{", "[", "not a valid tuning record.*line"),
    ],
)
def test_an_invalid_record_is_refused(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=f"record.json.*{message}"):
        relax.build(layer(), HASWELL, tuning=edited(tmp_path, old, new))
