"""The table of cases and the reference page keep up with the operators."""

import relax
from tests.op.cases import CASES
from tests.op.reference_page import PAGE, current_page, operators


def test_every_operator_has_a_case():
    exprs = (expr for case in CASES for expr in relax.ir.post_order(case.function()))
    called = {expr.op for expr in exprs if isinstance(expr, relax.Call)}
    assert [operator.name for operator in operators() if operator not in called] == []


def test_the_reference_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run `python -m tests.op.reference_page`"
