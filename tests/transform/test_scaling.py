"""The jobs of the scaling benchmark, measured in function calls, which do not depend on the machine."""

import cProfile
import pstats

import pytest

from benchmarks import scaling


def calls(job, bindings):
    mod = scaling.program(bindings)
    assert len(mod["main"].body.bindings) == bindings + 1
    with cProfile.Profile() as profile:
        assert job(mod)["main"] is not mod["main"]
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", ["default pipeline", "rewrite", "partition"])
def test_work_grows_with_the_bindings_and_no_faster(name):
    job = scaling.jobs(None)[name]
    job(scaling.program(20))
    assert calls(job, 40 * scaling.GROWTH) <= scaling.LIMIT * calls(job, 40)
