"""Tracing a module with `torch.export`, once more for each size of 1 that makes it take another branch."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from relax.errors import ModelError, RelaxError
from relax_frontend_torch.aliases import copying_sizes
from relax_frontend_torch.assumptions import all_hold, size_guards
from relax_frontend_torch.attributes import attributes_restored, noting_assignments, refuse_carried_values
from relax_frontend_torch.branches import recorded_decisions, size_code, squeezed_sizes
from relax_frontend_torch.equivalence import do_the_same
from relax_frontend_torch.kept_whole import whole_recurrent_layers
from relax_frontend_torch.versions import Version, user_inputs

MAX_TRACES = 8
"""The most traces of one model, enough for three sizes. Further sizes of 1 that branch are refused."""

Place: TypeAlias = tuple[int, int]
"""An axis of an input: its position among the tensors, and the axis."""


@dataclass(frozen=True)
class Call:
    """Arguments to trace a model on. `marks` has a `torch.export.Dim` for each size that is left open."""

    args: tuple[Any, ...]
    keywords: Mapping[str, Any]
    marks: Mapping[Place, Any]
    with_gradients: bool = False
    """Only a trace with gradients shows where the model turns them off."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.keywords)) if isinstance(leaf, torch.Tensor)]

    def resized(self, sizes: Mapping[Place, int]) -> "Call":
        """The same call on new tensors, with other `sizes`. Tracing reads no values, so they have none."""
        leaves, structure = tree_flatten((self.args, self.keywords))
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for position, (i, old) in enumerate(zip(positions, self.tensors)):
            shape = [sizes.get((position, axis), size) for axis, size in enumerate(old.shape)]
            leaves[i] = torch.empty_permuted(shape, old.dim_order(), dtype=old.dtype, device=old.device)
        args, keywords = tree_unflatten(leaves, structure)
        return replace(self, args=args, keywords=keywords)

    def fixed_at_one(self, places: frozenset[Place]) -> "Call":
        """The same call with the sizes at `places` fixed at 1, and the other open ones still open."""
        marks = {place: torch.export.Dim.AUTO for place in self.marks if place not in places}
        return replace(self.resized(dict.fromkeys(places, 1)), marks=marks)


def traced(model: torch.nn.Module, call: Call, dynamic_shapes: Any = None) -> Version:
    """Export `model` on `call`, and record the decisions that it takes on sizes.

    `dynamic_shapes`, in any form that `torch.export` takes, is used if `call` has no marks.
    """
    if call.marks:
        dynamic_shapes = torch.export.ShapesCollection()
        for position, tensor in enumerate(call.tensors):
            dynamic_shapes[tensor] = {axis: mark for (i, axis), mark in call.marks.items() if i == position}
    try:
        with (
            attributes_restored(model),
            noting_assignments(model) as changed,
            torch.set_grad_enabled(call.with_gradients),
            warnings.catch_warnings(),
            whole_recurrent_layers(),
            recorded_decisions() as decisions,
        ):
            # Such attributes do no harm, or are refused below.
            warnings.filterwarnings("ignore", r"The tensor attributes? .* assigned during export")
            program = torch.export.export(model, call.args, call.keywords, dynamic_shapes=dynamic_shapes)
    except RelaxError:
        raise
    except Exception as error:
        raise ModelError(f"PyTorch cannot trace the model on these inputs: {error}") from error
    if changed:
        refuse_carried_values(model, call.args, call.keywords, changed)
    is_evaluating = not any(module.training for module in model.modules())
    guards = [*decisions, *squeezed_sizes(program), *copying_sizes(program)]
    return Version(program, guards, is_evaluating=is_evaluating)


def _holds_for(version: Version, call: Call) -> bool:
    """Whether the decisions that `version` took are also right for the shapes of `call`."""
    leaves = [
        SimpleNamespace(shape=tuple(leaf.shape)) if isinstance(leaf, torch.Tensor) else leaf
        for leaf in tree_leaves((call.args, call.keywords))
    ]
    return all_hold(version.program, version.decisions, leaves)


def _also_for(general: Version, small: Version) -> Version:
    """`general`, which is now also taken wherever `small` would be."""
    values = [node.meta["val"] for node in user_inputs(general.program)]
    sizes = [size_code(values[position].shape[axis]) for position, axis in sorted(small.ones)]
    own = " and ".join(f"({code})" for code in general.decisions)
    codes = [*(f"{size} == 1" for size in sizes), *small.decisions, *size_guards(small.program)]
    return replace(general, decisions=[f"({own}) or ({' and '.join(f'({code})' for code in codes)})"])


def with_small_sizes(
    model: torch.nn.Module, call: Call, first: Version, symbols: Mapping[Place, Hashable]
) -> Sequence[Version]:
    """`first`, followed by a version for each set of sizes that takes another branch when they are 1.

    Places that have equal `symbols` have equal sizes. Sets of up to three symbols are tried, the smallest
    first.
    """
    groups = [frozenset(p for p in symbols if symbols[p] == s) for s in dict.fromkeys(symbols.values())]
    choices = (choice for count in (1, 2, 3) for choice in combinations(groups, count))
    versions, traces = [first], 1
    for ones in (frozenset[Place]().union(*choice) for choice in choices):
        # The version that such a call would take so far.
        taken = max(i for i, version in enumerate(versions) if version.ones <= ones)
        small = replace(call, marks=symbols).fixed_at_one(ones)
        if traces == MAX_TRACES or _holds_for(versions[taken], small):
            continue
        traces += 1
        with suppress(ModelError):  # the model itself rejects that size, and so will the guards
            found = replace(traced(model, small), ones=ones)
            if found.program.call_spec.out_spec != first.program.call_spec.out_spec:
                continue
            if do_the_same(versions[taken].program, found.program, ones):
                versions[taken] = _also_for(versions[taken], found)
            else:
                versions.append(found)
    return versions
