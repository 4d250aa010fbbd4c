"""Writes into shared memory that PyTorch's removal of mutation would get wrong.

`reshape` and `contiguous` copy only if they must, and with a size of 1 they often need not. A later write
then shows in two tensors, where in the example it showed in one. The export records no guard for that.
"""

import re
from collections.abc import Collection, Iterator
from itertools import combinations, product
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from relax.errors import UnsupportedError
from relax_frontend_torch.assumptions import symbol_codes
from relax_frontend_torch.layouts import example_size, is_alias
from relax_frontend_torch.refusals import calls, place_of
from relax_frontend_torch.registry import arguments, name_of

_MAY_COPY = ("aten.contiguous", "aten.reshape", "aten.reshape_as", "aten.flatten.using_ints", "aten.ravel")


def _written(node: Node) -> list[Node]:
    """The tensors that `node` writes into."""
    if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
        return []
    given = arguments(node)
    targets = [given[parameter.name] for parameter in node.target._schema.arguments if parameter.is_write]
    return [target for target in tree_leaves(targets) if isinstance(target, Node)]


class _Memory:
    """Which tensors of a graph share memory in eager mode, if the symbols `ones` are 1."""

    def __init__(self, graph: torch.fx.Graph, ones: Collection[Any] = ()) -> None:
        self.ones = ones
        self.owner: dict[Node, Node] = {}
        """The node that allocated each tensor's memory."""
        self.window: dict[Node, Node] = {}
        """A tensor that covers this one's elements, and whose recorded strides are those in that memory."""
        copies = set()
        for node in graph.nodes:
            self.owner[node] = self.window[node] = node
            if (source := self._source(node)) is not None:
                self.owner[node] = self.owner[source]
                if name_of(node.target) in _MAY_COPY or source in copies:
                    copies.add(node)  # the strides that were recorded may be those of a copy
                    self.window[node] = self.window[source]

    def _sizes(self, sizes: Any) -> list[int]:
        return [example_size(size, self.ones) for size in sizes]

    def _source(self, node: Node) -> Node | None:
        """The operand whose memory holds the result of `node`, if any."""
        if written := _written(node):
            return written[0] if node.meta.get("val") is not None else None
        if not is_alias(node):
            return None
        source = node.all_input_nodes[0]
        old, new = source.meta["val"], node.meta["val"]
        if name_of(node.target) not in _MAY_COPY:
            is_cast = name_of(node.target).startswith("aten.to.") and old.dtype != new.dtype
            return None if is_cast else source
        try:
            probe = torch.empty_strided(self._sizes(old.shape), self._sizes(old.stride()), device="meta")
            probe.view(self._sizes(new.shape))
        except RuntimeError:
            return None
        layout = arguments(node).get("memory_format")
        is_copied = name_of(node.target) in ("aten.contiguous", "aten.ravel") and not probe.is_contiguous(
            memory_format=layout or torch.contiguous_format
        )
        return None if is_copied else source

    def _places(self, node: Node) -> torch.Tensor:
        """The position in memory of each element of a tensor's window."""
        recorded = self.window[node].meta["val"]
        places = torch.tensor(self._sizes([recorded.storage_offset()]))
        for size, stride in zip(self._sizes(recorded.shape), self._sizes(recorded.stride())):
            places = (places[:, None] + torch.arange(max(size, 0)) * stride).flatten()
        return places

    def overlap(self, a: Node, b: Node) -> bool:
        return self.owner[a] is self.owner[b] and bool(torch.isin(self._places(a), self._places(b)).any())


def _writes_and_later_reads(graph: torch.fx.Graph) -> Iterator[tuple[Node, Node]]:
    """Pairs of a tensor that is written, and one that is read afterwards. The caller reads the inputs."""
    read = dict.fromkeys(graph.find_nodes(op="placeholder"))
    for node in reversed(graph.nodes):
        yield from product(_written(node), read)
        if not is_alias(node) or name_of(node.target) in _MAY_COPY:  # a view alone reads nothing
            read |= dict.fromkeys(node.all_input_nodes)


def _candidates(graph: torch.fx.Graph, symbols: Collection[Any]) -> list[frozenset[Any]]:
    """The sets of `symbols` that may turn a copy into a view by being 1, with the smallest first."""
    found: dict[frozenset[Any], None] = {}
    for node in graph.nodes:
        if name_of(node.target) in _MAY_COPY:
            operand = node.all_input_nodes[0].meta["val"]
            sizes = [x.node.expr for x in (*operand.shape, *operand.stride()) if isinstance(x, torch.SymInt)]
            used = [symbol for symbol in symbols if any(size.has(symbol) for size in sizes)]
            found |= {frozenset(some): None for n in range(len(used)) for some in combinations(used, n + 1)}
    return sorted(found, key=len)


def copying_sizes(program: ExportedProgram) -> Iterator[str]:
    """The code of a guard against each set of sizes of 1 at which a write would reach another tensor."""
    graph = program.graph
    if not any(map(_written, graph.nodes)):
        return
    usual, codes, found = _Memory(graph), symbol_codes(program), list[frozenset[Any]]()
    for ones in _candidates(graph, codes):
        if any(fewer <= ones for fewer in found):
            continue
        small = _Memory(graph, ones)
        if small.owner != usual.owner and any(
            usual.owner[target] is not usual.owner[read] and small.overlap(target, read)
            for target, read in _writes_and_later_reads(graph)
        ):
            found.append(ones)
            yield " or ".join(f"{code} != 1" for symbol, code in codes.items() if symbol in ones)


def refuse_overlapping_lists(module: torch.fx.GraphModule) -> None:
    """Refuse a graph of TorchDynamo in which a `_foreach_` operator writes into operands that share memory.

    Eager mode takes the items in turn, but without mutation each would see the values from before the call.
    """
    for node in calls(module):
        if in_place := re.search(r"_foreach_[a-z0-9_]+_\b", name_of(node.target)):
            operands = [x for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, Node)]
            values = tree_leaves([operand.meta.get("example_value") for operand in operands])
            storages = [x.untyped_storage()._cdata for x in values if isinstance(x, torch.Tensor)]
            if len(set(storages)) < len(storages):
                raise UnsupportedError(f"the operands of {in_place[0]} at {place_of(node)} share memory")
