"""The visitors under TVM's module name, with its decorators, which have nothing to do here."""

from typing import TypeVar

from relax.ir import PyExprMutator, PyExprVisitor

__all__ = ["PyExprMutator", "PyExprVisitor", "mutator", "visitor"]

_Class = TypeVar("_Class", bound=type)


def visitor(cls: _Class) -> _Class:
    """Return `cls`: a subclass of `PyExprVisitor` or `PyExprMutator` works as it is."""
    return cls


mutator = visitor
