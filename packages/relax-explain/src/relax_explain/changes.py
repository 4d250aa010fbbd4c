"""What each pass changed in the printed program."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from relax_explain.history import Stage

_POSITION = re.compile(r"(?<=R\.constant\()\d+")
"""The number of a large constant. Lines are compared without it, or dropping one would change the rest."""


def _marked(old: str, new: str) -> Iterator[str]:
    """The lines of both texts, with "-" before removed ones, "+" before new ones, and else a space."""
    before, after = old.splitlines(), new.splitlines()
    a, b = (_POSITION.sub("", text).splitlines() for text in (old, new))
    for kind, i, i_end, j, j_end in difflib.SequenceMatcher(None, a, b).get_opcodes():
        if kind == "equal":
            yield from (f" {line}" for line in after[j:j_end])
        else:
            yield from (f"-{line}" for line in before[i:i_end])
            yield from (f"+{line}" for line in after[j:j_end])


def changes(stages: Sequence[Stage]) -> list[dict[str, Any]]:
    """Each stage's time and marked lines. One that changed nothing has no lines, unless it is the first."""
    records = []
    for index, stage in enumerate(stages):
        old, is_first = stages[max(index - 1, 0)].script, index == 0
        lines = list(_marked(old, stage.script)) if is_first or old != stage.script else []
        added, removed = (sum(line.startswith(mark) for line in lines) for mark in "+-")
        record = {"name": stage.name, "seconds": stage.seconds, "added": added, "removed": removed}
        records.append(record | {"lines": lines if is_first or added or removed else []})
    return records
