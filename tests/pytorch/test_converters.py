"""Every converter against eager mode."""

import functools
from pathlib import Path

import pytest

import relax
from relax_frontend_torch import coverage
from relax_frontend_torch.refusals import calls
from relax_frontend_torch.registry import name_of, own_converters
from tests.pytorch.cases import CASES
from tests.pytorch.harness import assert_agrees, export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:tests.pytorch.cases")


@functools.cache
def program(name):
    function, inputs = CASES[name]
    return export(function, inputs[0], dynamic=len(inputs) > 1)


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_those_of_eager_mode(name):
    function, inputs = CASES[name]
    compiled = relax.compile(program(name))
    for args in inputs:
        assert_agrees(compiled, function, *args)


def test_every_converter_of_an_operator_has_a_case():
    called = {name_of(node.target) for name in CASES for node in calls(program(name).graph_module)}
    assert {name for name in own_converters() if name.startswith(("aten.", "prims."))} - called == set()


def test_the_docs_state_the_share_of_core_aten():
    core = coverage.core_inference_operators()
    assert sum(name in own_converters() for name in core) >= 0.9 * len(core)
    assert coverage.summary() in (Path(__file__).parents[2] / "docs/pytorch.md").read_text(encoding="utf-8")
