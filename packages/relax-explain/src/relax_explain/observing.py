"""One call of the model, step by step, for the sizes and the turns that only running can tell."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relax import host, sym, tir
from relax.runtime import Sizes, Watcher
from relax_explain.graph import Tensor

Shape = tuple[int, ...]


def _elements(sizes: Sizes) -> int:
    return sizes.arena + sum(map(math.prod, sizes.outputs))


class Observation(Watcher):
    """What one call showed. Of something that ran several times, it keeps the largest sizes.

    If `inputs` is None the model is not run, and only the sizes that need no symbols are known.
    """

    def __init__(self, inputs: Mapping[str, Any] | None) -> None:
        self.ran = inputs is not None
        self._inputs = inputs or {}
        self._sizes: dict[int, Sizes] = {}
        self._results: dict[int, Shape] = {}
        self._entries: Counter[int] = Counter()

    def step(
        self, sizes: Sizes, step: host.Step, run: Callable[[], None], tensors: Callable[[], list[Any]]
    ) -> None:
        self._sizes[id(step)] = max(sizes, self._sizes.get(id(step), sizes), key=_elements)
        run()

    def builtin(self, func: Any, builtin: host.Builtin, run: Callable[[], Any], args: Sequence[Any]) -> Any:
        result = run()
        if hasattr(result, "nbytes"):
            shape = tuple(result.shape)
            self._results[id(builtin)] = max(shape, self._results.get(id(builtin), shape), key=math.prod)
        return result

    def enter(self, block: host.Block) -> None:
        self._entries[id(block)] += 1

    def entries(self, block: host.Block) -> int:
        """The turns of a loop's body, or how often a side of a branch or a routine ran."""
        return self._entries[id(block)]

    def sizes(self, segment: host.Segment) -> Sizes | None:
        return self._sizes.get(id(segment.steps[0])) if segment.steps else None

    def numbers(self, dims: Sequence[sym.Dim | None] | None, segment: host.Segment | None) -> Shape | None:
        """The values of `dims` in `segment`. Without a run, those that need no symbols, for one thread."""
        sizes = segment and self.sizes(segment)
        symbols = sizes.symbols if sizes else {tir.THREADS: 1}
        known = [dim for dim in dims or () if dim is not None and sym.free_vars(dim) <= symbols.keys()]
        if dims is None or len(known) < len(dims):
            return None
        return tuple(sym.evaluate(dim, symbols) for dim in known)

    def shape(self, tensor: Tensor) -> Shape | None:
        """The shape of a tensor as numbers, if it is known."""
        maker = tensor.maker
        if isinstance(maker, str) and maker in self._inputs:
            return tuple(np.shape(self._inputs[maker]))
        if id(maker) in self._results:
            return self._results[id(maker)]
        return self.numbers(tensor.shape, maker if isinstance(maker, host.Segment) else None)
