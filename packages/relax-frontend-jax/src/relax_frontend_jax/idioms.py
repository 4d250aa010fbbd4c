"""Finds the groups of operations that stand for one, and puts that one in their place.

StableHLO divides integers towards zero, so JAX spells `//` and `%` in ten operations each. Sizes are computed
by those, and only the plain forms simplify: `(2 * n) // 2` must be `n` for two shapes to agree.
"""

from __future__ import annotations

from typing import Any

from relax_frontend_jax.program import Block, Value

# A pattern is a number, a name that stands for any one value, or an operation followed by its operands.
_REST = ("remainder", "a", "b")
_QUOTIENT = ("divide", "a", "b")
_SIGNS_DIFFER = ("NE", ("sign", "a"), ("sign", "b"))
_ONE_IS_NEGATIVE = ("NE", ("LT", _REST, 0), ("LT", "b", 0))
_IDIOMS = {
    "floor_divide": (
        "select",
        ("and", _SIGNS_DIFFER, ("NE", _REST, 0)),
        ("subtract", _QUOTIENT, 1),
        _QUOTIENT,
    ),
    "floor_remainder": ("select", ("and", _ONE_IS_NEGATIVE, ("NE", _REST, 0)), ("add", _REST, "b"), _REST),
}


def _matches(pattern: Any, value: Value, bound: dict[str, Value]) -> bool:
    """Whether `value` is computed as `pattern` says. `bound` collects the value of each name in it."""
    if isinstance(pattern, str):
        return bound.setdefault(pattern, value) is value
    if (node := value.source) is None:
        return False
    if isinstance(pattern, int):
        return node.name == "constant" and bool(node.attrs["value"] == pattern)
    name, *operands = pattern
    return name == node.operation and all(
        _matches(part, operand, bound) for part, operand in zip(operands, node.operands)
    )


def recognize_idioms(block: Block) -> None:
    for node in block.walk():
        # Only integer scalars can be sizes.
        if node.name == "select" and not node.results[0].dims and node.dtype in ("int32", "int64"):
            for name, pattern in _IDIOMS.items():
                bound: dict[str, Value] = {}
                if _matches(pattern, node.results[0], bound):
                    node.name, node.operands = name, [bound["a"], bound["b"]]
    block.remove_unused()
