"""The model's own branches on whether a size is 1, which `torch.export` takes without recording them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_patching = threading.RLock()


def _differs_at_one(condition: Any, outcome: bool) -> bool:
    expr, hints = condition.node.expr, condition.node.shape_env.backed_var_to_val
    if not expr.free_symbols <= hints.keys():
        return False
    others = {symbol: hints[symbol] for symbol in expr.free_symbols}
    try:
        return any(bool(expr.xreplace(others | {symbol: 1})) != outcome for symbol in others)
    except (ZeroDivisionError, TypeError):
        return False


@contextmanager
def unrecorded_branches() -> Iterator[dict[str, None]]:
    """Collect the places of those that this thread takes within the block."""
    places: dict[str, None] = {}
    thread = threading.get_ident()

    def watched(condition: Any) -> bool:
        caller, node = sys._getframe(1), condition.node
        module = caller.f_globals.get("__name__", "torch").partition(".")[0]  # its generated code has none
        guards = getattr(getattr(node, "shape_env", None), "guards", None)
        if threading.get_ident() != thread or module == "torch" or guards is None:
            return bool(original(condition))
        recorded = len(guards)
        outcome = bool(original(condition))
        if len(guards) == recorded and _differs_at_one(condition, outcome):
            places[f"{caller.f_code.co_filename}:{caller.f_lineno}"] = None
        return outcome

    with _patching:
        original, torch.SymBool.__bool__ = torch.SymBool.__bool__, watched
        try:
            yield places
        finally:
            torch.SymBool.__bool__ = original
