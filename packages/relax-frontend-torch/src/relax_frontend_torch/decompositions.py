"""PyTorch's own rewrites of the operators that have no converter into those that have one."""

import functools
import math
import warnings
from collections.abc import Callable, Container
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

from relax.errors import UnsupportedError
from relax_frontend_torch.kept_whole import idle_dropout_as_its_input, whole_recurrent_layers
from relax_frontend_torch.refusals import calls, may_draw
from relax_frontend_torch.registry import key_of, name_of

aten = torch.ops.aten
_OUT_OF_RANGE = 2**62
"""Beyond every size, and far from overflowing when an offset is added."""


def _is_pure_aten(operator: Any) -> bool:
    return (
        isinstance(operator, OpOverload)
        and operator.namespace == "aten"
        and not operator._schema.is_mutable
        and not may_draw(operator)
    )


def _updates_statistics(operator: Any) -> bool:
    return name_of(operator) in (
        "aten._native_batch_norm_legit_functional",
        "aten._batch_norm_with_update_functional",
    )


def _within(indices: torch.Tensor, stop: Any) -> torch.Tensor:
    """`indices`, where those that are negative or not below `stop` are out of every range."""
    return torch.where((indices < 0) | (indices >= stop), _OUT_OF_RANGE, indices.long())


def _with_checked_indices(rules: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Rules for the operators that refuse indices which their decompositions would wrap or misplace."""

    def along_axis(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, axis, indices, *args, **keywords: rule(
            x, axis, _within(indices, _OUT_OF_RANGE), *args, **keywords
        )

    def within_plane(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, indices, sizes, *args: rule(x, _within(indices, math.prod(sizes)), sizes, *args)

    wrappers = {aten.index_add.default: along_axis, aten.index_copy.default: along_axis}
    wrappers |= {aten.max_unpool2d.default: within_plane, aten.max_unpool3d.default: within_plane}
    return {operator: wrap(rules[operator]) for operator, wrap in wrappers.items()}


def _linspace(rule: Callable[..., Any], start: Any, end: Any, steps: int, **options: Any) -> Any:
    """For integers, eager mode cuts the two ends to whole numbers first."""
    dtype = options.get("dtype")
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        start, end = math.trunc(start), math.trunc(end)
    return rule(start, end, steps, **options)


@functools.cache
def _all_rules() -> dict[Any, Callable[..., Any]]:
    """The rewrites into Core ATen, and the reference implementations of other operators."""
    references = {operator: rule for operator, rule in decomposition_table.items() if _is_pure_aten(operator)}
    rules = {**references, **torch.export.default_decompositions().materialize()}
    rules |= _with_checked_indices(rules)
    rules[aten.linspace.default] = functools.partial(_linspace, rules[aten.linspace.default])
    del rules[aten.lift_fresh.default]  # tracing needs this one to recognise a tensor literal
    # Left whole, a norm that updates its statistics is recognised as training.
    return {operator: rule for operator, rule in rules.items() if not _updates_statistics(operator)}


def rewrites(supported: Container[str]) -> dict[Any, Callable[..., Any]]:
    """The table of decompositions for all the operators that are not `supported`."""
    return {
        operator: rule
        for operator, rule in _all_rules().items()
        if name_of(operator) not in supported and f"complex.{name_of(operator)}" not in supported
    }


def _is_ready(node: torch.fx.Node, supported: Container[str]) -> bool:
    """Whether `node` can be converted as it is."""
    # Where autocast is on, the graph does not show its casts until it is decomposed.
    turns_autocast_on = name_of(node.target) == "higher_order.wrap_with_autocast" and node.args[2]
    return key_of(node) in supported and not turns_autocast_on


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
        with warnings.catch_warnings(), whole_recurrent_layers(), idle_dropout_as_its_input():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns about its own calls
            return program.run_decompositions(table)
    except Exception as error:
        lacking = {
            name_of(node.target) for node in calls(program.graph_module) if not _is_ready(node, supported)
        }
        raise UnsupportedError(
            f"PyTorch cannot rewrite one of {', '.join(sorted(lacking))} into simpler operators: {error}"
        ) from error
