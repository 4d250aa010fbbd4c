"""Tools for the tests of plugins: the conformance suite for targets, and random programs for passes."""

import importlib
from types import ModuleType

from relax.testing.cases import Case, Example, assert_close
from relax.testing.conformance import check_target, conformance_cases
from relax.testing.programs import random_case

__all__ = ["Case", "Example", "assert_close", "check_target", "conformance_cases", "random_case"]


def __getattr__(name: str) -> ModuleType:
    if name != "nn":  # it needs a plugin, so it is loaded only on use
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.nn")
