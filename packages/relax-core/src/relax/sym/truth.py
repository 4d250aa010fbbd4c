"""Telling a user's `if` on a value of the program, which is a mistake, from the compiler's own tests."""

import sys
from contextvars import ContextVar

in_formula: ContextVar[bool] = ContextVar("in_formula", default=False)
"""Whether the function of a `te.compute` is running."""


def asked_by_user() -> bool:
    """Whether the `__bool__` that calls this was set off by code outside Relax and Python's library.

    The compiler keeps expressions in lists and tuples that Python compares, and means identity by it.
    """
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    return package.partition("_")[0] != "relax" and package not in sys.stdlib_module_names
