"""Writing a file so that readers see the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"
"""The ending of a file that is still being written. Only a killed process leaves one behind."""


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well. If `durable`, it is synced first."""
    final = Path(os.path.realpath(path))
    partial = final.with_name(f"{final.name[:100]}.{os.urandom(6).hex()}{PARTIAL}")
    try:
        if final.exists() and not final.is_file():
            raise OSError(None, "it exists, and is not a regular file")
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(final.stat().st_mode & 0o777)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
