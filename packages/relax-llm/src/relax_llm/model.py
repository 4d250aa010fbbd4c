"""A compiled language model, with the methods that generate text."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from relax.errors import InputError, ModelError, ShapeError
from relax_llm.description import TOKENIZER_ATTACHMENT
from relax_llm.options import Options, resolved, stop_strings
from relax_llm.reply import Reply, Writer
from relax_llm.running.batch import Batch
from relax_llm.running.engine import Engine
from relax_llm.running.sampling import Sampler, Sampling
from relax_llm.running.session import Session
from relax_llm.text.streaming import TextStream
from relax_llm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from relax_llm.text.chat_template import ChatTemplate, Message

Prompt = str | Sequence[int]

_LARGEST_BATCH = 32
"""The most texts that are decoded together. More gain little, and each has a cache."""
_CHARACTERS_PER_TOKEN = 256
"""More characters than a token has on average in any text. A longer prompt is refused before tokenizing."""


class LanguageModel:
    """The result of `relax.llm.load`. Many threads may use it at once."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._text = engine, engine.description.text
        self.architecture, self.vocabulary = engine.description.architecture, engine.description.vocabulary
        self.context = engine.context
        self._idle: collections.deque[Session] = collections.deque(maxlen=1)
        """The session of the latest reply, whose cache the next one may reuse."""

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if (saved := self._engine.vm.exe.attachments.get(TOKENIZER_ATTACHMENT)) is None:
            raise ModelError(f"{self._text.why_no_tokenizer}. Without a tokenizer only `session` works")
        return Tokenizer(saved)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._text.chat_template is None:
            raise ModelError(
                "this model has no chat template, so it can only continue a text: use `generate`"
            )
        module = importlib.import_module("relax_llm.text.chat_template")  # only a chat waits for Jinja
        template: ChatTemplate = module.ChatTemplate(self._text.chat_template, self._text.named_tokens)
        return template

    @property
    def has_chat_template(self) -> bool:
        return self._text.chat_template is not None

    def encode(self, text: str) -> list[int]:
        """The tokens of a prompt, with any that the model wants before it. Special tokens count as such."""
        if not isinstance(text, str):
            raise InputError(f"encode takes a string, not {type(text).__name__}")
        return self._tokenizer.encode(text, begin=True)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of tokens, without the special ones."""
        return self._tokenizer.decode(self._engine.in_vocabulary(tokens))

    def session(self) -> Session:
        """An empty text, on the same code and weights."""
        return Session(self._engine)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Continue a text, or a list of tokens, piece by piece."""
        tokens = self._tokens_of(prompt)
        return Reply(tokens, self._writer(tokens, options), self._borrowed_session)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        variables: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The assistant's next turn, piece by piece. `variables`, such as `tools`, go to the template."""
        text = self._template.render(messages, variables or {}, self._tokenizer.as_plain_text)
        tokens = self._tokens_of(text, begin=False)
        return Reply(tokens, self._writer(tokens, options, is_chat=True), self._borrowed_session)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[str]:
        """What `generate` writes for each prompt. Decoding them together is several times faster."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise InputError(f"generate_batch takes a list of prompts, not {type(prompts).__name__}")
        texts = [self._tokens_of(prompt) for prompt in prompts]
        replies = [""] * len(texts)
        # Every text of a batch attends over the length of the longest, so those of like lengths go together.
        order = sorted(range(len(texts)), key=lambda number: len(texts[number]))
        for first in range(0, len(order), _LARGEST_BATCH):
            group = order[first : first + _LARGEST_BATCH]
            for number, reply in zip(group, self._together([texts[number] for number in group], options)):
                replies[number] = reply
        return replies

    def _together(self, prompts: list[list[int]], options: Options) -> list[str]:
        writers, replies = [self._writer(prompt, options) for prompt in prompts], [""] * len(prompts)
        if not writers[0].limit:
            return replies
        batch = Batch(self._engine, prompts)
        while batch.numbers:
            active = [writers[number] for number in batch.numbers]
            tokens = Sampler.choose_together([writer.sampler for writer in active], batch.logits)
            for number, token in zip(batch.numbers, tokens):
                replies[number] += writers[number].append(token)
            batch.advance([None if writer.finish_reason else writer.tokens[-1] for writer in active])
        return replies

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.rlx` file with the code, the weights and the tokenizer, for `relax.llm.load`."""
        self._engine.vm.exe.save(path)

    def _tokens_of(self, prompt: Prompt, begin: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            return self._engine.checked_tokens(prompt)
        if len(prompt) > _CHARACTERS_PER_TOKEN * self.context:
            raise ShapeError(
                f"the text has {len(prompt):,} characters, but the context holds {self.context:,} tokens"
            )
        return self._engine.checked_tokens(self._tokenizer.encode(prompt, begin))

    def _writer(self, prompt: list[int], asked: Options, is_chat: bool = False) -> Writer:
        options = resolved(asked, self._text)
        most, stops = options.pop("max_tokens", math.inf), stop_strings(options.pop("stop", ()))
        sampler = Sampler(Sampling(**options), prompt, self.vocabulary)
        # A chat's reply is a text of its own, so it does not start with a space as a continuation does.
        stream = TextStream(self._tokenizer, () if is_chat else prompt, stops)
        ends = set(self._text.end_tokens)
        # A model that was tuned to chat often ends its turn with a token that only its tokenizer names.
        if (
            is_chat
            and (end := self._tokenizer.id_of(self._text.named_tokens.get("eos_token", ""))) is not None
        ):
            ends.add(end)
        room = self.context - len(prompt) + 1  # the last token that is written is never read
        limit, reason = (room, "context") if most > room else (int(most), "max_tokens")
        return Writer(sampler, stream, ends, limit, reason)

    @contextlib.contextmanager
    def _borrowed_session(self) -> Iterator[Session]:
        """The session of the latest reply, or a new one while another reply is using that."""
        try:
            session = self._idle.pop()
        except IndexError:
            session = self.session()
        try:
            yield session
        finally:
            self._idle.append(session)

    def __repr__(self) -> str:
        return f"LanguageModel({self.architecture}, context={self.context}; {self._engine.vm.exe.target})"
