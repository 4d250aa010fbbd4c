"""Several texts that are decoded together, so that each weight is read once for all of them."""

from __future__ import annotations

from collections.abc import Sequence

from relax.te import Array
from relax_llm.running.engine import Cache, Engine
from relax_llm.running.sampling import DeviceLogits


class Batch:
    """The texts that are still being decoded. Each has a row of one cache, and is padded on the left."""

    def __init__(self, engine: Engine, prompts: Sequence[Sequence[int]]) -> None:
        self._engine, self._end = engine, max(map(len, prompts))
        self._texts = [list(prompt) for prompt in prompts]
        self.numbers = list(range(len(prompts)))
        """For each row, the position among the prompts of the text that is in it."""
        # The shortest text has the most padding, and may still fill the context.
        self._cache = Cache(engine, len(prompts), self._end - min(map(len, prompts)) + engine.context)
        self._cache.reserve(self._end, 0)
        self.logits = [self._read(row) for row in self.numbers]
        """For each row, the scores of its next token."""

    def _read(self, row: int) -> Array | DeviceLogits:
        text = self._texts[row]
        return self._engine.read(self._cache.rows(row), text, self._end - len(text), 0)

    def advance(self, tokens: Sequence[int | None]) -> None:
        """Append a token to the text of each row. A text that gets None leaves, and rows may move."""
        for text, token in zip(self._texts, tokens):
            text += [] if token is None else [token]
        # From the end, so that a row which moves has been looked at already.
        for row in reversed(range(len(tokens))):
            if tokens[row] is None:
                self._remove(row)
        if not self._texts:
            return
        engine, past, self._end = self._engine, self._end, self._end + 1
        self._cache.reserve(self._end, past)
        layers, starts = (
            self._cache.first_rows(len(self._texts)),
            [self._end - len(text) for text in self._texts],
        )
        latest = [text[-1:] for text in self._texts]
        self.logits = engine.forward(engine.arguments(layers, latest, starts, past, self._end))
        for row, text in enumerate(self._texts):  # a text that has just outgrown LongRoPE's short context
            if engine.is_long(len(text)) != engine.is_long(len(text) - 1):
                self.logits[row] = self._read(row)

    def _remove(self, row: int) -> None:
        """Drop a row. The last one takes its place, so that the rows in use stay together."""
        text, number = self._texts.pop(), self.numbers.pop()
        if row < len(self._texts):
            self._cache.copy_row(len(self._texts), row, self._end)
            self._texts[row], self.numbers[row] = text, number
