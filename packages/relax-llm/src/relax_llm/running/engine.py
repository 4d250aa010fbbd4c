"""The compiled code of a language model, and the caches of keys and values that it fills."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from relax import dtypes
from relax.errors import BoundsError, InputError, ShapeError
from relax.runtime import Device, Executable, Target, VirtualMachine
from relax.te import Array
from relax_llm.description import ATTACHMENT, Description
from relax_llm.memory import require_memory
from relax_llm.running.sampling import DeviceLogits

CHUNK = 512
"""The most tokens of a prompt in one call, which bounds the memory of the activations."""
_LEAST_CAPACITY = 256
"""The tokens that a new cache has room for, so that a short text never has to be copied to a larger one."""


def checked_context(context: int | None, description: Description) -> int:
    longest = description.longest_context
    if context is not None and context > longest:
        raise ShapeError(f"context is {context:,}, but this model is made for at most {longest:,} tokens")
    return context or longest


class Engine:
    """The compiled code and the weights. Any number of threads may use it, each with a `Cache` of its own."""

    def __init__(self, exe: Executable, context: int | None, threads: int | None) -> None:
        self.description = Description.from_bytes(exe.attachments[ATTACHMENT])
        self.context = checked_context(context, self.description)
        self.vm = VirtualMachine(exe, Device(Target(exe.target).backend.device_kind, threads=threads))

    def in_vocabulary(self, tokens: Iterable[int]) -> list[int]:
        """`tokens` as a list, if each is a token of this model."""
        if isinstance(tokens, bytes | bytearray):  # they would pass as small integers
            raise InputError("bytes are neither text nor tokens; decode them first")
        try:
            found = list(map(operator.index, tokens))
        except TypeError:
            raise InputError(f"tokens must be a flat sequence of integers, not {tokens!r:.60}") from None
        size = self.description.vocabulary
        for token in (min(found, default=0), max(found, default=0)):
            if not 0 <= token < size:
                raise BoundsError(f"the token {token} is outside the vocabulary, which is 0 to {size - 1}")
        return found

    def checked_tokens(self, tokens: Iterable[int], before: int = 0) -> list[int]:
        """`tokens` as a list, if they can follow `before` others."""
        if not (found := self.in_vocabulary(tokens)):
            raise ShapeError("at least one token is needed")
        if before + len(found) > self.context:
            raise ShapeError(
                f"the text has {before + len(found):,} tokens, but the context holds {self.context:,}"
            )
        return found

    def is_long(self, length: int) -> bool:
        """Whether a text of this length takes LongRoPE's long frequencies.

        A text for which this changes must be read again, since all its keys change.
        """
        return length > (self.description.short_context or self.context)

    def arguments(
        self, layers: Sequence[Any], tokens: Sequence[Sequence[int]], starts: list[int], past: int, end: int
    ) -> tuple[Any, ...]:
        """The arguments of the compiled function, to read a row of `tokens` for each text.

        The tokens go into the cache from the index `past` on. The texts begin at the indices `starts`, and
        will have reached `end` before their logits are used.
        """
        indices = np.array(starts, np.int64)
        return np.array(tokens, np.int64), indices, end - indices, min(starts), past, *layers

    def forward(self, arguments: tuple[Any, ...]) -> list[Array | DeviceLogits]:
        """Call the compiled function, and return the logits of each text. Those on a GPU stay there."""
        if not isinstance(result := self.vm.call("main", arguments), tuple):
            return list(result)
        logits, likeliest = result
        return [DeviceLogits(self.vm, logits, likeliest, row) for row in range(logits.shape[0])]

    def read(
        self, layers: Sequence[Any], tokens: Sequence[int], start: int, done: int
    ) -> Array | DeviceLogits:
        """Read one text that begins at the index `start`, from its token `done` on. Gives the last logits."""
        for first in range(done, len(tokens), CHUNK):
            chunk = [tokens[first : first + CHUNK]]
            arguments = self.arguments(layers, chunk, [start], start + first, start + len(tokens))
            (logits,) = self.forward(arguments)
        return logits


class Cache:
    """Keys and values on the device, with a row for each text. It grows as the texts do."""

    def __init__(self, engine: Engine, rows: int, longest: int) -> None:
        self._engine, self._rows, self._longest = engine, rows, longest
        self._capacity = 0
        self.layers: list[Any] = []
        self._first_rows: dict[int, list[Any]] = {}

    def _shape(self, rows: int, capacity: int) -> tuple[int, ...]:
        return rows, self._engine.description.cache_heads, capacity, self._engine.description.head_size

    def reserve(self, length: int, used: int) -> None:
        """Make room for `length` tokens in each row, and keep the first `used`."""
        if length <= self._capacity:
            return
        description, runner = self._engine.description, self._engine.vm.runner
        capacity = min(max(length + length // 2, _LEAST_CAPACITY), self._longest)
        shape, dtype = self._shape(self._rows, capacity), description.cache_dtype
        size = math.prod(shape) * dtypes.itemsize(dtype) * description.layers
        require_memory(size, f"a cache of {self._rows} x {capacity:,} tokens", "use a shorter context")
        old = (
            self.layers
            or [runner.to_device(np.zeros(self._shape(self._rows, 0), dtype))] * description.layers
        )
        self.layers, self._capacity = [runner.enlarged(layer, shape, 2, used) for layer in old], capacity
        self._first_rows = {}

    def rows(self, first: int, count: int = 1) -> list[Any]:
        """For each layer, a view of `count` rows from the row `first` on."""
        shape, runner = self._shape(count, self._capacity), self._engine.vm.runner
        return [runner.view(layer, shape, first * math.prod(shape[1:])) for layer in self.layers]

    def first_rows(self, count: int) -> list[Any]:
        """`rows` from 0 on. A batch asks for the same ones at each token, so they are remembered."""
        if count not in self._first_rows:
            self._first_rows = {count: self.rows(0, count)}
        return self._first_rows[count]

    def copy_row(self, source: int, target: int, used: int) -> None:
        for into, out_of in zip(self.rows(target), self.rows(source)):
            self._engine.vm.call("copy_text", (into, out_of, used))
