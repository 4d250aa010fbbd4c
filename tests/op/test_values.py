import pytest

from tests.op.cases import CASES
from tests.op.harness import CPU_TARGETS, check


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_agrees_with_reference(case, target):
    check(case, target)
