"""Writes docs/operators.md from the operators' definitions: `python -m tests.op.reference_page`."""

import importlib
import inspect
from collections import defaultdict
from pathlib import Path

from relax import op

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- What follows is written by `python -m tests.op.reference_page`. -->\n"


def operators():
    """The public tensor operators, each once."""
    members = (
        getattr(home, name) for home in (op, op.nn, op.image, op.vision, op.grad) for name in home.__all__
    )
    return list(dict.fromkeys(member for member in members if isinstance(member, op.Operator)))


def signature(operator):
    """The parameters with their defaults, and operands in bold."""
    words = []
    for p in operator.signature.parameters.values():
        if p.kind is p.KEYWORD_ONLY and "\\*" not in words:
            words.append("\\*")
        name = f"**{p.name}**" if p.name in operator.operand_kinds else p.name
        words.append(name if p.default is p.empty else f"{name}={p.default!r}".replace("'", '"'))
    return ", ".join(words)


def reference():
    families = defaultdict(lambda: defaultdict(list))
    for operator in operators():
        text = " ".join(inspect.getdoc(operator).split()).replace("|", "\\|")
        families[operator.__module__][text].append(operator)
    lines = []
    for module, entries in sorted(families.items(), key=lambda item: (item[0].count("."), item[0])):
        title = module.removeprefix("relax.op.").replace(".", ": ").replace("_", " ").capitalize()
        about = importlib.import_module(module).__doc__.splitlines()[0]
        lines += ["", f"## {title}", "", about, "", "| operator | parameters | result |", "|---|---|---|"]
        for text, alike in entries.items():  # forms for 1 to 3 dimensions share a row
            names = ", ".join(f"`{operator.name}`" for operator in alike)
            lines.append(f"| {names} | {signature(alike[len(alike) // 2])} | {text} |")
    return "\n".join(lines) + "\n"


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + reference()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
