"""Tools for the tests of plugins: the conformance suite for targets, and random programs for passes."""

from relax.testing.cases import Case, Example, assert_close
from relax.testing.conformance import check_target, conformance_cases
from relax.testing.programs import random_case

__all__ = ["Case", "Example", "assert_close", "check_target", "conformance_cases", "random_case"]
