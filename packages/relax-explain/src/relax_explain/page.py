"""The page as one file, with its style, its script and its data inside."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import os
import string
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from relax import driver
from relax.runtime import Target, replacing
from relax_explain.contents import contents
from relax_explain.history import History

_SCRIPTS = (
    "elements",
    "details",
    "search",
    "drawing",
    "graph",
    "kernels",
    "diff",
    "passes",
    "memory",
    "main",
)
"""They are joined into one script, so each may use what those before it define."""


def _asset(name: str) -> str:
    return resources.files("relax_explain").joinpath("assets", name).read_text(encoding="utf-8")


def write_page(data: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write the page. No name from a model can become markup or code in it.

    The data is packed as base64, the script shows it only as text, and the page's policy lets no script run
    but that one, which it knows by its digest.
    """
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    packed = gzip.compress(json.dumps(data, allow_nan=False).encode(), compresslevel=6, mtime=0)
    page = string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(packed).decode(),
    )
    with replacing(path) as file:
        file.write(page.encode())


def explain(
    source: Any,
    inputs: Mapping[str, Any] | None,
    path: str | os.PathLike[str],
    target: str | Target | None = None,
    *,
    runs: int = 10,
    warmup: int = 3,
    specialize: Sequence[Mapping[str, int]] = (),
    tuning: Any = None,
    **options: Any,
) -> None:
    """Compile what `relax.compile` takes, profile it on `inputs`, and write the page to `path`.

    With None for `inputs` the model is not run, so the target may be another machine.
    """
    history = History()
    with history.recording():
        model = driver.compile(source, target, specialize=specialize, tuning=tuning, **options)
    title = Path(source).name if isinstance(source, str | os.PathLike) else type(source).__name__
    write_page(contents(title, model, history, inputs, runs=runs, warmup=warmup), path)
