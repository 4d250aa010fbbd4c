import pytest

from tests.op.cases import CASES
from tests.op.harness import CPU_TARGETS, check


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_agrees_with_reference(case, target):
    check(case, target)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_sizes_that_are_known_to_be_least(case):
    """Indices simplify in other ways where a size is the number 0 or 1."""
    check(case, "numpy", min(case.sizes(), key=lambda sizes: sum(sizes.values())))


@pytest.mark.skipif("llvm" not in CPU_TARGETS, reason="the numpy target would take minutes")
@pytest.mark.parametrize("name", ["argsort", "topk", "unique"])
def test_loop_programs_on_long_rows(name):
    (case,) = [case for case in CASES if case.name == name]
    check(case, "llvm", {"n": 1, "m": 20011, "k": 9})
