"""Plugins that are really installed, and found through their entry points by a fresh interpreter."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "plugins").glob("relax-*"))


def python(site, *arguments):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_examples_install_and_pass_their_own_tests(tmp_path):
    assert len(EXAMPLES) == 3
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    python(tmp_path, "-m", "pip", "install", *flags, "--target", tmp_path, *EXAMPLES)
    tests = [example / "tests" for example in EXAMPLES]
    python(tmp_path, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_import_only_public_names(example):
    nodes = [node for path in example.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.partition(".")[0] == "relax"]
    assert imports
    for node in imports:
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def install_by_hand(site, name, source):
    (site / f"{name}.py").write_text(source)
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[relax]\n{name} = {name}\n")


def test_faulty_plugins_leave_the_rest_working(tmp_path):
    claim = "import relax\n@relax.plugins.hookimpl\ndef relax_targets():\n    return {'twin': 'a:b'}"
    install_by_hand(tmp_path, "crashing", "import a_library_that_is_missing")
    install_by_hand(tmp_path, "futuristic", "RELAX_API_VERSION = 2")
    install_by_hand(tmp_path, "castor", claim)
    install_by_hand(tmp_path, "pollux", claim)
    program = """
import sys, relax
x = relax.var("x", (2,))
print(relax.compile(relax.Function([x], -x), "numpy")([1, 2]))
print(sorted({"onnx", "torch", "llvmlite", "cupy"} & set(sys.modules)))
try:
    relax.build(relax.Function([x], -x), "twin")
except relax.errors.PluginError as error:
    print(error)
"""
    result = python(tmp_path, "-c", program)
    assert result.stdout.splitlines() == [
        "[-1. -2.]",
        "[]",
        "target 'twin' is provided by both plugin 'castor' (castor) and plugin 'pollux' (pollux); "
        "uninstall one",
    ]
    assert "plugin 'crashing' (crashing) is left out: ModuleNotFoundError" in result.stderr
    assert "plugin 'futuristic' (futuristic) is left out" in result.stderr
    assert "API version 2, but this is 1" in result.stderr
