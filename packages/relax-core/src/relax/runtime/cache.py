"""Compiled code on disk, shared between processes. Whatever goes wrong with it, the code is made anew.

An entry is a file named by the hash of its key, which starts with a hash of that name and the code. Each of
the folders gets an equal part of the limit, so making room never lists the whole cache.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from relax.runtime.files import PARTIAL, replacing

LIMIT = 256 << 20
_FOLDERS = 16
_BLOCK = 4096
_OURS = re.compile(rf"[0-9a-f]{{64}}(\.[0-9a-f]+{re.escape(PARTIAL)})?")


def cache_dir() -> Path | None:
    """Where entries are kept, or None if the cache is off."""
    if os.environ.get("RELAX_NO_CACHE", "") not in ("", "0"):
        return None
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(os.environ.get("RELAX_CACHE_DIR") or f"{home}/relax")
    return None if folder.startswith("~") else Path(folder, "objects")


def cached(key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """The result of `make`, or of an earlier call with this `key`, which holds all that it depends on."""
    root = cache_dir()
    if root is None:
        return make()
    name = hashlib.sha256(b"".join(hashlib.sha256(part.encode()).digest() for part in key)).hexdigest()
    path = root / f"{int(name, 16) % _FOLDERS:x}" / name
    code = _read(path)
    if code is None:
        code = make()
        with contextlib.suppress(OSError):
            _write(path, code)
    return code


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # The code will run in this process, so another user must not be able to supply it.
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            seal, code = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    if seal != _seal(path, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, durable=False) as file:
        file.write(_seal(path, code) + code)
    _evict(path.parent)


def _evict(folder: Path) -> None:
    """Remove the entries that were used longest ago until the rest fit."""
    entries = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process may be making room too
                status = entry.stat()
                entries.append((status.st_mtime_ns, -(-status.st_size // _BLOCK) * _BLOCK, entry.path))
    room = LIMIT // _FOLDERS
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
