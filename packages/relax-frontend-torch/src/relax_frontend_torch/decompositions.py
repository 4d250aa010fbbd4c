"""PyTorch's own rewrites of the operators that have no converter into those that have one."""

import functools
import warnings
from collections.abc import Callable, Container
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

from relax.errors import UnsupportedError
from relax_frontend_torch.refusals import calls, is_random
from relax_frontend_torch.registry import name_of


def _is_plain(operator: Any) -> bool:
    return (
        isinstance(operator, OpOverload)
        and operator.namespace == "aten"
        and not operator._schema.is_mutable
        and not is_random(operator)
    )


def _updates_statistics(operator: Any) -> bool:
    return name_of(operator) in (
        "aten._native_batch_norm_legit_functional",
        "aten._batch_norm_with_update_functional",
    )


@functools.cache
def _everything() -> dict[Any, Callable[..., Any]]:
    """The rewrites into Core ATen, and the reference implementations of other operators."""
    references = {operator: rule for operator, rule in decomposition_table.items() if _is_plain(operator)}
    rules = {**references, **torch.export.default_decompositions().materialize()}
    # Left whole, a norm that updates its statistics is recognised as training.
    return {operator: rule for operator, rule in rules.items() if not _updates_statistics(operator)}


def rewrites(supported: Container[str]) -> dict[Any, Callable[..., Any]]:
    return {operator: rule for operator, rule in _everything().items() if name_of(operator) not in supported}


def _is_ready(node: torch.fx.Node, supported: Container[str]) -> bool:
    name = name_of(node.target)
    casts_unseen = name == "higher_order.wrap_with_autocast" and node.args[2]
    return name in supported and not casts_unseen


def decomposed(program: ExportedProgram, supported: Container[str]) -> ExportedProgram:
    """`program` without mutation, and as far as possible with `supported` operators alone."""
    # Decomposing traces the whole model again, which takes longer than compiling it.
    if all(_is_ready(node, supported) for node in calls(program.graph_module)):
        return program
    used = (node.target for node in calls(program.graph_module))
    custom = {target for target in used if isinstance(target, OpOverload) and target.namespace != "aten"}
    defaults = torch.export.default_decompositions()
    table = rewrites(supported) | {
        target: defaults[target]
        for target in custom
        if target in defaults and name_of(target) not in supported
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns about its own calls
            return program.run_decompositions(table)
    except Exception as error:
        lacking = {
            name_of(node.target) for node in calls(program.graph_module) if not _is_ready(node, supported)
        }
        raise UnsupportedError(
            f"PyTorch cannot rewrite one of {', '.join(sorted(lacking))} into simpler operators: {error}"
        ) from error
