"""What a model keeps in plain attributes while it runs.

A trace sees one call. If a layer only caches a table there, that call is like any other. But if it carries a
value from call to call, compiled code would repeat the first call for ever.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from relax.errors import UnsupportedError

_OF_PYTORCH = frozenset(vars(torch.nn.Module()))
"""The attributes that every layer has."""


def _own(layer: torch.nn.Module) -> dict[str, Any]:
    """The attributes of a layer, with copies of its plain lists and dicts, which it may change in place."""
    return {
        name: value.copy() if type(value) in (list, dict) and name not in _OF_PYTORCH else value
        for name, value in vars(layer).items()
    }


@contextmanager
def attributes_restored(model: torch.nn.Module) -> Iterator[None]:
    """Undo what the block does to the attributes of the model's layers.

    A layer that caches a tensor as it runs would otherwise be left holding a fake one, which has no values.
    """
    saved = [(vars(layer), dict(vars(layer))) for layer in model.modules()]
    for layer in model.modules():
        vars(layer).update(_own(layer))
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def _values(model: torch.nn.Module) -> dict[str, list[Any]]:
    """The tensors and numbers in each plain attribute, by its path."""
    return {
        f"{path}.{name}".lstrip("."): [
            x for x in tree_leaves(value) if isinstance(x, torch.Tensor | int | float)
        ]
        for path, layer in model.named_modules()
        for name, value in vars(layer).items()
        if name not in _OF_PYTORCH and not name.startswith("_flat_weight")  # recurrent layers set those
    }


@contextmanager
def noting_assignments(model: torch.nn.Module) -> Iterator[set[str]]:
    """The set receives the paths of the attributes that a call of `model` changes within the block."""
    before, changed = _values(model), set[str]()

    def note(*_: Any) -> None:
        after = _values(model)
        changed.update(
            path for path in after if list(map(id, after[path])) != list(map(id, before.get(path, [])))
        )

    # PyTorch's export puts the attributes back before it returns, so they are looked at from inside.
    with model.register_forward_hook(note):
        yield changed


def _example(like: torch.Tensor) -> torch.Tensor:
    """Values that most models take: 1 is a valid token, mask and length."""
    return torch.rand_like(like) if like.is_floating_point() else torch.ones_like(like)


def refuse_carried_values(
    model: torch.nn.Module, args: tuple[Any, ...], keywords: Mapping[str, Any], changed: set[str]
) -> None:
    """Refuse a model whose second call in eager mode differs from its first, through those attributes."""

    def results() -> list[torch.Tensor]:
        torch.default_generator.manual_seed(0)
        given = tree_map_only(torch.Tensor, _example, (args, dict(keywords)))
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # those do become state
        leaves = tree_leaves(torch.func.functional_call(model, buffers, *given))
        return [torch.as_tensor(x).clone() for x in leaves if isinstance(x, torch.Tensor | int | float)]

    with attributes_restored(model), torch.no_grad(), torch.random.fork_rng([]):
        try:
            first = results()
        except Exception:  # it takes no such values, so nothing can be told
            return
        try:
            torch.testing.assert_close(results(), first, equal_nan=True)
        except Exception:
            names = ", ".join(sorted(changed))
            raise UnsupportedError(
                f"the model carries values from call to call in its attributes ({names}). "
                "Keep them in buffers, with register_buffer, or pass them in and out"
            ) from None
