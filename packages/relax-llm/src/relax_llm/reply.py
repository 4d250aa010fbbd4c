"""The text that follows a prompt, while it is being written."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from relax.te import Array
from relax_llm.running.sampling import DeviceLogits, Sampler
from relax_llm.running.session import Session
from relax_llm.text.streaming import TextStream


@dataclass
class Writer:
    """Turns logits into tokens and text, and knows when the text is complete."""

    sampler: Sampler
    stream: TextStream
    end_tokens: Collection[int]
    limit: int
    """The most tokens to write."""
    reason_at_limit: str
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None

    def write(self, logits: Array | DeviceLogits) -> str:
        """Choose one more token, and return the text that has become certain."""
        return self.append(self.sampler.choose(logits))

    def append(self, token: int) -> str:
        """`write`, for a token that the sampler has already chosen."""
        self.tokens.append(token)
        has_ended = token in self.end_tokens
        piece = "" if has_ended else self.stream.push(token)
        if has_ended or len(self.tokens) == self.limit:
            piece += self.stream.finish()
            self.finish_reason = "end" if has_ended else self.reason_at_limit
        if self.stream.has_stopped:
            self.finish_reason = "stop"
        return piece


@dataclass
class _Progress:
    reused_tokens: int = 0
    prompt_seconds: float = 0.0
    decoding_seconds: float = 0.0


Borrow = Callable[[], AbstractContextManager[Session]]


def _pieces(prompt: list[int], writer: Writer, borrow: Borrow, progress: _Progress) -> Generator[str]:
    """Generate on a borrowed session, keeping as much of its text as the prompt starts with."""
    if not writer.limit:
        writer.finish_reason = writer.reason_at_limit
        return
    with borrow() as session:
        # The last token is read again in any case, since its logits were not kept.
        known = session.tokens[: len(prompt) - 1]
        reused = next((at for at, token in enumerate(known) if token != prompt[at]), len(known))
        session.rewind(reused)
        began = time.perf_counter()
        piece = writer.write(session.advance(prompt[reused:]))
        progress.reused_tokens, progress.prompt_seconds = reused, time.perf_counter() - began
        while writer.finish_reason is None:
            if piece:
                yield piece
            began = time.perf_counter()
            piece = writer.write(session.advance(writer.tokens[-1:]))
            progress.decoding_seconds += time.perf_counter() - began
    if piece:  # the session is given back first, since the caller may never ask for more
        yield piece


class Reply:
    """An iterator over pieces of text. Each is computed when it is asked for."""

    def __init__(self, prompt: list[int], writer: Writer, borrow: Borrow) -> None:
        self.prompt_tokens, self._writer, self._progress = prompt, writer, _Progress()
        # The generator does not refer to this object, so dropping a reply gives its session back at once.
        self._pieces = _pieces(prompt, writer, borrow, self._progress)

    def __iter__(self) -> Reply:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Write no more."""
        self._pieces.close()

    @property
    def tokens(self) -> list[int]:
        """The tokens written so far, with the one that ended the text."""
        return list(self._writer.tokens)

    @property
    def finish_reason(self) -> str | None:
        """Why the text is complete: "end", "stop", "max_tokens" or "context". None until it is."""
        return self._writer.finish_reason

    @property
    def reused_tokens(self) -> int:
        """How many tokens of the prompt were in the cache already."""
        return self._progress.reused_tokens

    @property
    def prompt_seconds(self) -> float:
        """The time to the first token."""
        return self._progress.prompt_seconds

    @property
    def tokens_per_second(self) -> float:
        """The rate after the first token, or 0 if there was no other."""
        seconds = self._progress.decoding_seconds
        return (len(self._writer.tokens) - 1) / seconds if seconds else 0.0
