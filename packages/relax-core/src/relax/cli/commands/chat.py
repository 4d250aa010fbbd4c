"""`relax chat`."""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relax.cli import language_models, options
from relax.cli.output import duration_text, note, without_control_codes
from relax.errors import InputError, RelaxError

if TYPE_CHECKING:
    from relax.llm import LanguageModel, Reply

_HELP = "Ctrl-C stops a reply, /reset forgets the conversation, and /exit or Ctrl-D ends it."


def _sampling(text: str, metavar: str = "X", most: float | None = None) -> Any:
    """An option whose range is checked here, so that a wrong one is reported before the model is loaded."""
    return typer.Option(min=0, max=most, metavar=metavar, help=f"{text} Default: the model's.")


def chat(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, a folder, a .gguf or a .rlx."),
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[MESSAGE]", help="Answer this and exit. '-' reads standard input."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The longest reply.")] = None,
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _sampling("Draw from the N likeliest tokens.", "N")] = None,
    top_p: Annotated[float | None, _sampling("Draw from the likeliest that add up to this.", most=1)] = None,
    min_p: Annotated[
        float | None, _sampling("Leave out tokens under this part of the likeliest.", most=1)
    ] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, tokens recur less.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Makes replies repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End a reply before this. Repeat for more.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most tokens of a conversation.")
    ] = None,
    precision: options.Precision = None,
    target: options.Target = None,
    threads: options.Threads = None,
) -> None:
    """Talk to a language model. Piped text is one message, and only the reply goes to standard output."""
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = _piped_text()
    if prompt is not None and not prompt.strip():
        raise InputError("the message is empty")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character of a reply
    llm = language_models.package().load(model, precision, target, context, threads=threads)
    settings = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    settings |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "seed": seed}
    conversation = _Conversation(llm, system, {**settings, "stop": stop})
    if not llm.has_chat_template:
        note("note: this model has no chat template, so it continues each message as a text")
    if prompt is None:
        _converse(conversation)
    else:
        conversation.answer(prompt)


def _piped_text() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text at its byte {error.start}") from None
    return io.StringIO(text, newline=None).read().rstrip()  # any line ends become \n


@dataclass
class _Conversation:
    llm: LanguageModel
    system: str | None
    settings: dict[str, Any]
    turns: list[dict[str, str]] = field(default_factory=list)

    def _reply_to(self, message: dict[str, str]) -> Reply:
        if not self.llm.has_chat_template:
            return self.llm.generate(
                "\n\n".join(filter(None, (self.system, message["content"]))), **self.settings
            )
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return self.llm.chat([*opening, *self.turns, message], **self.settings)

    def answer(self, text: str) -> None:
        """Print the reply as it comes. If it is stopped, the conversation keeps as much as was shown."""
        message, pieces = {"role": "user", "content": text}, []
        reply = self._reply_to(message)
        try:
            for piece in reply:
                pieces.append(piece)
                print(without_control_codes(piece), end="", flush=True)
        finally:
            reply.close()
            print(flush=True)
            if pieces or reply.finish_reason:
                self.turns += [message, {"role": "assistant", "content": "".join(pieces)}]
                note(_summary(reply))


def _summary(reply: Reply) -> str:
    read, written = len(reply.prompt_tokens) - reply.reused_tokens, len(reply.tokens)
    rate = f" at {reply.tokens_per_second:,.1f} tokens a second" if reply.tokens_per_second else ""
    ending = {"context": "; the context is full", None: "; stopped"}.get(reply.finish_reason, "")
    return f"[read {read:,} tokens in {duration_text(reply.prompt_seconds)}, wrote {written:,}{rate}{ending}]"


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
        importlib.import_module("readline")  # the arrow keys then recall earlier messages
    note(_HELP)
    while True:
        try:
            text = input("> ").strip()
            if text == "/exit":
                return
            if text == "/reset":
                conversation.turns.clear()
            elif text:
                conversation.answer(text)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except RelaxError as error:
            note(f"error: {error}" + ("; /reset starts afresh" if conversation.turns else ""))
