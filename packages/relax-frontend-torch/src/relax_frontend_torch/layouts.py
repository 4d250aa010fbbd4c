"""How PyTorch lays tensors out in memory.

Relax's tensors are always contiguous. A PyTorch program can observe its strides, though, through `as_strided`
or a later `view`, so the importer must know which layout eager mode gives each tensor.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from relax.errors import UnsupportedError
from relax_frontend_torch.refusals import calls, place_of
from relax_frontend_torch.registry import arguments, name_of

_ALWAYS_CONTIGUOUS = ("aten.mm", "aten.bmm", "aten.addmm", "aten.linear", "aten.embedding")

_SIZE_FROM_DATA = 3
"""Stands in for a size that depends on data. Any number above 1 gives the same order of strides."""


def example_size(size: Any, ones: Collection[Any] = ()) -> int:
    """A size or a stride, as it was in the example, or would have been with the symbols `ones` at 1."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    expr, examples = size.node.expr, size.node.shape_env.backed_var_to_val | dict.fromkeys(ones, 1)
    return int(expr.xreplace({symbol: examples.get(symbol, _SIZE_FROM_DATA) for symbol in expr.free_symbols}))


def memory_order(recorded: torch.Tensor) -> list[int] | None:
    """The axes from the slowest to the fastest. None if the elements leave gaps, or overlap."""
    sizes, strides = list(map(example_size, recorded.shape)), list(map(example_size, recorded.stride()))
    order = list(range(len(sizes)))
    if 0 in sizes:
        return order
    # The stride of an axis of length 1 means nothing, so that axis keeps its place.
    long = [axis for axis in order if sizes[axis] != 1]
    for place, axis in zip(long, sorted(long, key=lambda axis: -strides[axis])):
        order[place] = axis
    expected = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != expected:
            return None
        expected *= sizes[axis]
    return order


def _tensors(node: torch.fx.Node) -> list[torch.Tensor]:
    """The fake tensors that tracing recorded as the results of `node`."""
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def is_contiguous(recorded: torch.Tensor) -> bool:
    return memory_order(recorded) == list(range(recorded.dim()))


def is_channels_last(recorded: torch.Tensor) -> bool:
    """Whether the channels are the fastest axis, which they also are if the other order is the same."""
    sizes, found = list(map(example_size, recorded.shape)), memory_order(recorded) or []
    wanted = [0, *range(2, len(sizes)), 1]
    return [axis for axis in found if sizes[axis] != 1] == [axis for axis in wanted if sizes[axis] != 1]


def _is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def is_alias(node: torch.fx.Node) -> bool:
    """Whether eager mode leaves the result of `node` in the memory of its first operand."""
    if name_of(node.target) == "python.getitem":
        return is_alias(node.all_input_nodes[0])
    # A decomposition may end in a view of its own, where the operator that it stands for makes a copy.
    return _is_view(node.target) and _is_view(node.meta.get("original_aten", node.target))


def _keeps_layouts_known(node: torch.fx.Node) -> bool:
    """Whether tracing finds the strides that eager mode gives, if it has found those of the operands.

    It often takes them from a decomposition. For operands that are not contiguous, that and the real kernel
    are free to differ, and for `roll` they do.
    """
    original = node.meta.get("original_aten", node.target)
    if _is_view(original) or name_of(node.target) == "python.getitem":
        return True
    if torch.Tag.pointwise in getattr(original, "tags", ()):
        return True
    return all(is_contiguous(x) for source in (node, *node.all_input_nodes) for x in _tensors(source))


def _states_its_layout(node: torch.fx.Node) -> bool:
    """Whether the result of `node` has one layout, whatever those of its operands are."""
    if node.meta.get("original_aten", node.target) is not node.target:
        return False
    stated = arguments(node).get("memory_format") not in (None, torch.preserve_format)
    return stated or name_of(node.target) in (*_ALWAYS_CONTIGUOUS, "aten.contiguous")


def with_unknown_layout(module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """The tensors whose traced strides may not be those of eager mode."""
    unknown: set[torch.fx.Node] = set()
    for node in calls(module):
        if not _tensors(node) or _states_its_layout(node):
            continue
        if not unknown.isdisjoint(node.all_input_nodes) or not _keeps_layouts_known(node):
            unknown.add(node)
    return unknown


def _reads_memory(node: torch.fx.Node) -> bool:
    """Whether the model calls `as_strided`. Where PyTorch does so itself, it uses the traced strides."""
    called = node.meta.get("torch_fn") or node.meta.get("source_fn_stack") or node.target
    operator = name_of(node.meta.get("original_aten", node.target))
    return "as_strided" in operator and "as_strided" in str(called)


def refuse_unknown_layouts(module: torch.fx.GraphModule) -> None:
    """Refuse an `as_strided` on a tensor whose traced strides may not be those of eager mode."""
    readers = list(filter(_reads_memory, calls(module)))
    unknown = with_unknown_layout(module) if readers else set()
    for node in readers:
        if node.all_input_nodes[0] in unknown:
            raise UnsupportedError(
                f"as_strided at {place_of(node)} reads memory whose layout only eager mode knows. Give it "
                "x.clone(memory_format=torch.contiguous_format), or another format, in place of x"
            )


def _owner_of_memory(reader: torch.fx.Node) -> torch.fx.Node:
    """The tensor whose memory an `as_strided` reads: its operand, or what that is a view of."""
    base = reader.all_input_nodes[0]
    while is_alias(base):
        base = base.all_input_nodes[0]
    return base


def refuse_reads_of_inputs(module: torch.fx.GraphModule) -> None:
    """Refuse an `as_strided` on the memory of an input of a graph of `torch.compile`.

    A later call may bring an input that starts elsewhere in its memory, and PyTorch does not check.
    """
    for node in filter(_reads_memory, calls(module)):
        if _owner_of_memory(node).op == "placeholder":
            raise UnsupportedError(f"as_strided at {place_of(node)} reads the memory behind an input")


def _layout_sources(reader: torch.fx.Node) -> set[torch.fx.Node]:
    """The tensors whose layouts may decide that of the operand of an `as_strided`."""
    found, pending = set(), reader.all_input_nodes[:1]
    while pending:
        node = pending.pop()
        if node not in found and _tensors(node):
            found.add(node)
            pending += [] if _states_its_layout(node) else node.all_input_nodes
    return found


def required_layouts(
    module: torch.fx.GraphModule, inputs: Mapping[torch.fx.Node, str]
) -> list[tuple[str, list[int], int | None]]:
    """The layouts that the `as_strided` calls of an exported program assume of its `inputs`.

    `inputs` gives the name of each placeholder. The result is the attribute "input_layouts" of a model.
    """
    ordered: set[torch.fx.Node] = set()
    placed: set[torch.fx.Node] = set()
    for reader in filter(_reads_memory, calls(module)):
        is_nested = reader.graph is not module.graph  # in a branch or a loop, any input may be behind it
        ordered.update(inputs if is_nested else _layout_sources(reader))
        # An offset that is given counts from the start of the storage, and not from the operand's.
        if arguments(reader).get("storage_offset") is not None:
            placed.update(inputs if is_nested else [_owner_of_memory(reader)])
    layouts = []
    for node, name in inputs.items():
        for example in _tensors(node) if node in ordered else ():
            if (order := memory_order(example)) is None:
                raise UnsupportedError(
                    f"as_strided depends on the layout of input '{name}', whose example has gaps or overlaps "
                    "in memory; export the model with a contiguous one"
                )
            layouts.append((name, order, example_size(example.storage_offset()) if node in placed else None))
    return layouts
