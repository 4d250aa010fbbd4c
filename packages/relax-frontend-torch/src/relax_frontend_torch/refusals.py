"""What cannot be imported, found before any work and told in the user's terms."""

import os
import re
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from relax import dtypes
from relax.errors import UnsupportedError
from relax_frontend_torch.registry import arguments, name_of

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n +(?!File )(\S[^\n]*))?')
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<eval_with_key>")
_PLACES_SHOWN = 3


def calls(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """The calls in a graph, and in its branches and loops."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def place_of(node: torch.fx.Node) -> str:
    """The innermost line of the user's code that led to `node`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    if not own:
        return f"node '{node.name}'"
    file, line, code = own[-1]
    return f"{file}:{line}" + (f" `{code.strip()}`" if code else "")


def _trains(node: torch.fx.Node) -> bool:
    given = arguments(node)
    if "running_mean" in given:
        updates = given.get("training") or given.get("use_input_stats")
        return bool(updates) and given["running_mean"] is not None
    rate = given.get("p", given.get("dropout", 0)) if given.get("train") else given.get("dropout_p", 0)
    return bool(rate)


def refuse_training(module: torch.fx.GraphModule) -> None:
    for node in calls(module):
        if _trains(node):
            raise UnsupportedError(
                f"the model is in training mode: see {name_of(node.target)} at {place_of(node)}. "
                "Relax compiles inference, so call model.eval() first"
            )


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def _obstacle(node: torch.fx.Node, supported: Container[str]) -> str | None:
    name = name_of(node.target)
    if name not in supported:
        return f"{name} (random numbers; is the model in training mode?)" if is_random(node.target) else name
    for value in tree_leaves(node.meta.get("val")):
        if isinstance(value, torch.Tensor) and name != "python.getitem":
            dtype = str(value.dtype).removeprefix("torch.")
            if dtype not in dtypes.ALL or value.layout != torch.strided:
                return f"{name} with a {dtype if dtype not in dtypes.ALL else 'sparse'} result"
    return None


def refuse_unsupported(module: torch.fx.GraphModule, supported: Container[str]) -> None:
    """Raise one error that lists every operator which cannot be imported."""
    places: dict[str, dict[str, None]] = {}
    for node in calls(module):
        if obstacle := _obstacle(node, supported):
            places.setdefault(obstacle, {})[place_of(node)] = None
    if places:
        lines = [f"the model uses {len(places)} operator{'s' * (len(places) > 1)} that cannot be imported:"]
        for obstacle, found in places.items():
            lines += [f"  {obstacle}", *(f"    at {place}" for place in list(found)[:_PLACES_SHOWN])]
            if len(found) > _PLACES_SHOWN:
                lines.append(f"    and {len(found) - _PLACES_SHOWN} more")
        raise UnsupportedError("\n".join(lines))
