"""The table of cases and the reference page keep up with the operators."""

import pytest

import relax
from tests.op.cases import CASES
from tests.op.reference_page import PAGE, current_page, operators


def test_every_operator_has_a_case():
    exprs = (expr for case in CASES for expr in relax.ir.post_order(case.function()))
    called = {expr.op for expr in exprs if isinstance(expr, relax.Call)}
    assert [operator.name for operator in operators() if operator not in called] == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_printing_and_parsing_round_trips(case):
    mod = relax.IRModule({"main": case.function()})
    relax.ir.assert_structural_equal(relax.script.from_source(mod.script()), mod)


def test_the_reference_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run `python -m tests.op.reference_page`"
