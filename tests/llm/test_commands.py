import builtins
import io
import sys

import pytest

from relax_llm.reply import Writer
from relax_llm.text.streaming import TextStream
from tests.llm.checkpoints import edit_json

pytestmark = pytest.mark.no_round_trip


def user(text):
    return {"role": "user", "content": text}


def pipe(monkeypatch, data, is_terminal=False):
    stream = io.TextIOWrapper(io.BytesIO(data))
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdin", stream)


@pytest.fixture
def spelt_by_number(monkeypatch):
    """The random model writes no readable text, so each token is shown as its number."""
    write = Writer.write
    monkeypatch.setattr(Writer, "write", lambda self, logits: (write(self, logits), f"{self.tokens[-1]} ")[1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_piped_text_is_one_message(relax_command, llm, folder, monkeypatch, spelt_by_number, encoding):
    pipe(monkeypatch, "the\rrain\r\nin Ürümqi\r\n \r\n".encode(encoding))
    done = relax_command(f"chat {folder} --max-tokens 6")
    assert done.out == "".join(llm.chat([user("the\nrain\nin Ürümqi")], max_tokens=6)) + "\n"
    assert done.status == 0 and "tokens a second" in done.err


def test_piped_text_in_another_encoding_is_refused(relax_command, folder, monkeypatch):
    pipe(monkeypatch, "rain".encode("utf-16"))
    assert "not UTF-8" in relax_command(f"chat {folder}").error()


def test_a_reply_cannot_send_escape_codes(relax_command, folder, monkeypatch):
    monkeypatch.setattr(TextStream, "push", lambda self, token: "\x1b[2J\x9b\r\té\n")
    assert relax_command(f"chat {folder} hello --max-tokens 1").out == "\\x1b[2J\\x9b\\r\té\n\n"


def test_an_error_cannot_send_escape_codes(relax_command, copy):
    edit_json(copy / "tokenizer.json", model={"type": "BPE", "vocab": {}, "merges": [["\x1b[2J", "a"]]})
    assert "`\\x1b[2J`" in relax_command(f"chat {copy} hello").error()


def test_a_conversation_goes_on_after_ctrl_c_and_errors(
    relax_command, llm, folder, monkeypatch, spelt_by_number
):
    first = list(llm.chat([user("one")], max_tokens=4))
    stopped = {"role": "assistant", "content": "".join(first[:2])}
    second = "".join(llm.chat([user("one"), stopped, user("two")], max_tokens=4))
    lines, write, calls = iter(["one", "x " * 900, "two", "/reset", "one", "/exit"]), Writer.write, []

    def interrupted(self, logits):
        calls.append(self)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return write(self, logits)

    pipe(monkeypatch, b"", is_terminal=True)
    monkeypatch.setattr(Writer, "write", interrupted)
    monkeypatch.setattr(builtins, "input", lambda prompt: next(lines))
    done = relax_command(f"chat {folder} --max-tokens 4")
    assert done.out.splitlines() == [stopped["content"], "", second, "".join(first)]
    assert done.status == 0 and "; stopped]" in done.err and "the context holds 700" in done.err


def test_bench_and_profile_take_a_language_model(relax_command, llm, folder):
    llm.save("model.rlx")
    rates = relax_command(f"bench {folder} -d prompt=20 -d past=9 --runs 2 --json").json()
    assert (rates["prompt"], rates["past"], rates["runs"]) == (20, 9, 2)
    assert rates["prompt_tokens_per_second"] > 0 and rates["decoded_tokens_per_second"] > 0
    assert "decoding" in relax_command("bench model.rlx --runs 1").out
    assert "attention" in relax_command("profile model.rlx -d past=9 --runs 1").out
    assert "context of 700" in relax_command("profile model.rlx -d past=700").error()
    assert "--tuning does not apply" in relax_command("bench model.rlx --tuning t.json").error()
