import numpy as np
import pytest

import relax
import relax.testing
from relax.errors import ExecutionError

X = relax.var("x", ("n",))
LOG = relax.Function([X], relax.op.log(X))


@pytest.mark.parametrize("case", relax.testing.conformance_cases(), ids=str)
def test_conformance(case):
    case.check("nancheck")


def test_it_names_the_kernel_and_the_element():
    with pytest.raises(ExecutionError, match=r"log.*finite inputs give nan at \(2,\)"):
        relax.compile(LOG, "nancheck")(np.array([1, 0, -1], np.float32))


def test_infinities_count_on_request():
    data = np.array([1, 0], np.float32)
    assert relax.compile(LOG, "nancheck")(data).tolist() == [0, -np.inf]
    with pytest.raises(ExecutionError, match="-inf"):
        relax.compile(LOG, "nancheck -inf=1")(data)
