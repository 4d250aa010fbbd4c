import subprocess
import sys
from types import SimpleNamespace

import pytest

from relax import plugins


def test_module_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "relax", "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("relax 0.")


@pytest.mark.parametrize("command", ["run", "bench", "inspect", "plugins"])
def test_every_command_has_help(relax_command, command):
    assert f"  {command} " in relax_command("--help").out
    assert "--json" in relax_command(f"{command} -h").out


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("walk", "walk"),
        ("run", "MODEL"),
        ("run model.onnx --fast", "--fast"),
        ("run model.onnx --threads 0", "--threads"),
        ("bench model.onnx --runs 0", "--runs"),
        ("bench model.onnx --seconds nan", "--seconds"),
    ],
)
def test_wrong_usage_exits_with_2(relax_command, line, named):
    outcome = relax_command(line)
    assert (outcome.status, outcome.out) == (2, "")
    assert named in outcome.err.splitlines()[-1]


def test_plugins_shows_what_each_provides(relax_command):
    names = [f"Step{index}" for index in range(8)]
    offer = plugins.hookimpl(lambda: dict.fromkeys(names, "nowhere:thing"))
    with plugins.registered(SimpleNamespace(relax_passes=offer), "acme"):
        assert "passes: Step0, Step1, Step2, Step3, Step4, Step5 and 2 more" in relax_command("plugins").out
        listed = {plugin["name"]: plugin for plugin in relax_command("plugins --json").json()}
    assert listed["acme"]["provides"] == {"passes": names}
    assert listed["core"]["distribution"] == "relax-core"


def test_plugins_says_why_one_is_broken(relax_command):
    with (
        pytest.warns(plugins.PluginWarning),
        plugins.registered(SimpleNamespace(RELAX_API_VERSION=99), "old"),
    ):
        outcome = relax_command("plugins")
    (row,) = [line for line in outcome.out.splitlines() if line.startswith("old ")]
    assert "broken:" in row
    assert "version 99" in row
