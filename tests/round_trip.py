"""A pytest plugin: the modules that a test builds must print, and parse back to equal ones.

It sees each well-formed module that is made outside a pass, and the last result of each run of passes,
which is the lowered module when a test compiles. `--round-trip=all` adds those between the passes.
"""

import functools
from contextlib import contextmanager

import pytest

from relax import analysis, ir, script, transform
from relax.errors import UnsupportedError
from relax.script.printing.document import write
from relax.transform import sequential

_passed = set()


def pytest_addoption(parser):
    parser.addoption("--round-trip", choices=["ends", "all", "none"], default="ends", help=__doc__)


def assert_round_trip(mod):
    try:
        document = write(mod, strict=True)
    except UnsupportedError:  # an attribute is a Python object, which has no source
        return
    text = "\n".join(document.out.lines)
    if hash(text) not in _passed:
        ir.assert_structural_equal(script.from_source(text, constants=list(document.constants)), mod)
        _passed.add(hash(text))


@contextmanager
def recorded_modules(everything):
    found, running = {}, []
    construct = ir.IRModule.__init__

    def note(mod):
        if everything or not running:
            found[tuple(mod.functions.items())] = mod

    @functools.wraps(construct)
    def noting_init(mod, *args, **kwargs):
        construct(mod, *args, **kwargs)
        if not running:
            note(mod)

    def noting(run):
        def wrapper(*args, **kwargs):
            running.append(run)
            try:
                result = run(*args, **kwargs)
            finally:
                running.pop()
            note(result)
            return result

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ir.IRModule, "__init__", noting_init)
        patch.setattr(transform.Pass, "__call__", noting(transform.Pass.__call__))
        patch.setattr(transform.Sequential, "__call__", noting(transform.Sequential.__call__))
        patch.setattr(sequential, "run_pass", noting(sequential.run_pass))
        yield found


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    extent = item.config.getoption("--round-trip")
    if extent == "none" or item.get_closest_marker("no_round_trip"):
        return (yield)
    with recorded_modules(extent == "all") as found:
        result = yield
    for mod in found.values():
        if analysis.well_formed(mod):
            assert_round_trip(mod)
    return result
