"""The order in which a graph's nodes are converted."""

from collections.abc import Container, Iterator, Sequence

import onnx

from relax.errors import ModelError, UnsupportedError
from relax_frontend_onnx.limits import MAX_NESTING


def node_name(node: onnx.NodeProto) -> str:
    """A node without a name goes by its first output."""
    return str(node.name or next(filter(None, node.output), ""))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def all_nodes(nodes: Sequence[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    if depth > MAX_NESTING:
        raise UnsupportedError(f"functions and subgraphs are nested deeper than the limit of {MAX_NESTING}")
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node, depth + 1)


def captured_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    own = {value.name for values in (graph.input, graph.initializer) for value in values}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    used = [*(name for node in graph.node for name in names_read(node)), *(out.name for out in graph.output)]
    return [name for name in dict.fromkeys(used) if name not in own]


def names_read(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in captured_names(graph))]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], given: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, each after its sources and else in the file's order."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"two nodes define {name!r}")

    def sources(names: Sequence[str], reader: onnx.NodeProto | None) -> list[int]:
        for name in names:
            if name not in producers and name not in given:
                who = "the graph returns" if reader is None else f"the node {node_name(reader)!r} reads"
                raise ModelError(f"{who} {name!r}, which nothing defines")
        return [producers[name] for name in names if name in producers]

    reads: dict[int, list[int]] = {}
    pending = sources(outputs, None)
    while pending:
        position = pending.pop()
        if position not in reads:
            reads[position] = sources(names_read(nodes[position]), nodes[position])
            pending += reads[position]

    finished: dict[int, None] = {}
    started: set[int] = set()
    stack = sorted(reads, reverse=True)
    while stack:
        position = stack[-1]
        waiting = [source for source in reads[position] if source not in finished]
        if not waiting:
            finished[stack.pop()] = None
        elif position in started:
            raise ModelError(f"the graph has a cycle through the node {node_name(nodes[position])!r}")
        else:
            started.add(position)
            stack += waiting
    return [nodes[position] for position in finished]
