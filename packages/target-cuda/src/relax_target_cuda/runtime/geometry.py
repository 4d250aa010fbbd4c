"""A segment's sizes, kept up to date from call to call, and the part of them that a CUDA graph fixes.

A graph fixes the number of blocks of each launch, and where each slot (an intermediate tensor) lies. Both are
rounded up, so that one graph serves a whole range of sizes. A block that is not needed returns at once. All
other sizes reach the kernels through a table in device memory.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

import numpy as np

from relax import sym, tir
from relax.host import Segment
from relax.sym import Dim
from relax.te import Array
from relax_target_cuda.runtime.program import Program, is_wide

_MIN_BLOCKS = 32
"""The fewest blocks of a launch in a graph. So many start at once on any GPU, so spare ones cost no time."""
_MIN_SLOT = 64 << 10
"""The fewest bytes of a slot. A mask that grows with each token needs no new graph for 65,536 tokens."""
_SLOT_ALIGNMENT = 128
"""A line of the GPU's caches."""
_MAX_SLOT = 1 << 56
"""A larger size is refused, so that sums of sizes stay within 64 bits."""

Rounding = Callable[[int], int]


def _rounded(size: int, least: int) -> int:
    """`size` rounded up to three significant bits, which adds at most a quarter, and to at least `least`."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return max(-(-size // unit) * unit, least)


@functools.lru_cache(4096)
def _grid(blocks: int) -> int:
    return _rounded(blocks, _MIN_BLOCKS) if blocks > 0 else 0


@functools.lru_cache(4096)
def _slot_bytes(size: int) -> int:
    return _rounded(size, _MIN_SLOT)


@dataclass(frozen=True)
class _Update:
    """What must be worked out again when a certain set of symbols changes.

    `evaluate` gives one flat tuple: first `guards` conditions, then the scalars at the positions `scalars`,
    and last the fixed sizes at the positions `fixed`, before their `roundings`.
    """

    evaluate: Callable[..., tuple[Any, ...]]
    guards: int
    scalars: Array
    fixed: list[int]
    roundings: list[Rounding]


class Geometry:
    """The sizes of one segment in its latest call.

    A call works out only what depends on the symbols that differ from those of the call before. From one
    token to the next, that is a small part of a language model's sizes.
    """

    def __init__(self, segment: Segment, program: Program, scalars: Array) -> None:
        """`scalars` is kept filled with the values of `segment.scalars`."""
        self._segment, self._scalars, self._scalar_dims = segment, scalars, segment.scalars
        # What a graph fixes: the slots, the grids, and whether each kernel needs 64-bit indices.
        fixed: list[tuple[Dim, Rounding]] = [(slot, _slot_bytes) for slot in segment.slots]
        for step in segment.steps:
            _, counts, index_bound = program.parts(step, step.scalars)
            fixed += [*((count, _grid) for count in counts), (index_bound, is_wide)]
        self._fixed = [pair for pair in dict.fromkeys(fixed) if not isinstance(pair[0], int)]
        self._positions = {pair: position for position, pair in enumerate(self._fixed)}
        shapes = [dim for ty in segment.outputs for dim in ty.known or ()]
        guards: list[sym.Truth] = [guard.cond for guard in segment.guards]
        guards += [sym.all_of([size >= 0, size <= _MAX_SLOT]) for size in (*segment.slots, *shapes)]
        self._guards = [guard for guard in dict.fromkeys(guards) if guard is not True]
        self._updates: dict[tuple[bool, ...] | None, _Update] = {}
        self._symbols: tuple[int, ...] | None = None
        self._values = [0] * len(self._fixed)
        self.key: tuple[int, ...] = tuple(self._values)
        """Sizes with the same key can share a graph."""

    def _update(self, changed: tuple[bool, ...] | None) -> _Update:
        """The update for when the symbols marked in `changed` have changed, or with None for a first call."""
        moved = set(compress(self._segment.symbols, changed or ()))

        def follows(value: Any) -> bool:
            return changed is None or not (isinstance(value, int) or moved.isdisjoint(value.vars))

        guards = list(filter(follows, self._guards))
        scalars = [i for i, dim in enumerate(self._scalar_dims) if follows(dim)]
        fixed = [i for i, (dim, _) in enumerate(self._fixed) if follows(dim)]
        results = [*guards, *(self._scalar_dims[i] for i in scalars), *(self._fixed[i][0] for i in fixed)]
        evaluate = sym.compile_function([*self._segment.symbols, tir.THREADS], results)
        roundings = [self._fixed[i][1] for i in fixed]
        return _Update(evaluate, len(guards), np.array(scalars, np.intp), fixed, roundings)

    def resize(self, symbols: tuple[int, ...]) -> bool:
        """Take these values of the segment's symbols, unless they fail a guard or make a size too large."""
        if symbols == self._symbols:
            return True
        changed = None if self._symbols is None else tuple(map(operator.ne, symbols, self._symbols))
        if (update := self._updates.get(changed)) is None:
            update = self._updates[changed] = self._update(changed)
        # The last argument is the number of a CPU's threads, for loops that size their scratch memory by it.
        values, end = update.evaluate(*symbols, 1), update.guards + len(update.scalars)
        if not all(values[: update.guards]):
            return False
        try:
            self._scalars[update.scalars] = np.array(values[update.guards : end], np.int64)
        except OverflowError:
            return False
        for position, rounding, value in zip(update.fixed, update.roundings, values[end:]):
            self._values[position] = rounding(value)
        self._symbols, self.key = symbols, tuple(self._values)
        return True

    def _fixed_size(self, dim: Dim, rounding: Rounding) -> int:
        return dim if isinstance(dim, int) else self._values[self._positions[dim, rounding]]

    def grids(self, counts: Sequence[Dim]) -> list[int]:
        """How many blocks to launch, where these many are needed."""
        return [self._fixed_size(count, _grid) for count in counts]

    def is_wide(self, index_bound: Dim) -> bool:
        return (
            is_wide(index_bound)
            if isinstance(index_bound, int)
            else bool(self._fixed_size(index_bound, is_wide))
        )

    def offsets(self) -> list[int]:
        """Where each slot starts in the arena, and where the last one ends."""
        sizes = (self._fixed_size(slot, _slot_bytes) for slot in self._segment.slots)
        return list(accumulate((-(-size // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT for size in sizes), initial=0))
