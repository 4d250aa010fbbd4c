"""Telling which version of a file was read, and writing files so that no reader sees a part of one."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from relax.runtime import windows_files

PARTIAL = ".partial"
"""The ending of a file that is still being written. Only a killed process leaves one behind."""


_watcher: ContextVar[Callable[[str, os.stat_result], None] | None] = ContextVar("watcher", default=None)


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is written or replaced."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def open_replaceable(path: str | os.PathLike[str]) -> BinaryIO:
    """Open a file for reading or mapping, in such a way that `replacing` can give its name to another."""
    if sys.platform == "win32":
        return open(path, "rb", opener=windows_files.open_movable)
    return open(path, "rb")


def _rename(source: Path, final: Path) -> None:
    if sys.platform == "win32":
        windows_files.replace_in_use(source, final, _free_name(final))
    else:
        source.replace(final)


def _free_name(final: Path) -> Path:
    return final.with_name(f"{final.name[:100]}.{os.urandom(6).hex()}{PARTIAL}")


def note_read(name: str, status: os.stat_result) -> None:
    """A frontend tells the cache that it will read this file too, by its path from the model's folder."""
    if (watcher := _watcher.get()) is not None:
        watcher(name, status)


@contextlib.contextmanager
def watching_reads(watcher: Callable[[str, os.stat_result], None]) -> Iterator[None]:
    """Tell `watcher` of each file that this thread notes in the block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make errors name the file that the user knows, and not a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextlib.contextmanager
def _temporary_name(final: Path) -> Iterator[Path]:
    partial = _free_name(final)
    try:
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _successor(final: Path, partial: Path, durable: bool) -> Iterator[BinaryIO]:
    """The new file `partial`, with the permissions of `final`."""
    if final.exists() and not final.is_file():
        raise OSError(None, "it exists, and is not a regular file")
    with partial.open("xb") as file:
        with contextlib.suppress(FileNotFoundError):
            partial.chmod(final.stat().st_mode & 0o777)
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well. If `durable`, it is synced first."""
    final = Path(os.path.realpath(path))
    with _naming(path), _temporary_name(final) as partial:
        with _successor(final, partial, durable) as file:
            yield file
        _rename(partial, final)


def replace_together(contents: Mapping[Path, Iterable[bytes | memoryview] | None]) -> None:
    """Write files that belong together, and remove those whose contents are None. An error changes none.

    All are written before the first is renamed, and the old ones keep a second name until the last is.
    """
    with contextlib.ExitStack() as names, contextlib.ExitStack() as undo:
        changes = []
        for path, pieces in contents.items():
            final = path if pieces is None else Path(os.path.realpath(path))
            partial, backup = (names.enter_context(_temporary_name(final)) for _ in range(2))
            if pieces is not None:
                with _naming(path), _successor(final, partial, durable=True) as file:
                    file.writelines(pieces)
            changes.append((path, final, partial, backup))
        for path, final, partial, backup in changes:
            with _naming(path):
                if final.is_file():
                    _keep_as(final, backup)
                    undo.callback(_rename, backup, final)
                elif contents[path] is not None:
                    undo.callback(final.unlink, missing_ok=True)
                if contents[path] is None:
                    final.unlink(missing_ok=True)
                else:
                    _rename(partial, final)
        undo.pop_all()


def _keep_as(final: Path, backup: Path) -> None:
    try:
        os.link(final, backup)
    except OSError:  # without hard links, the file is missing until its successor is renamed
        final.replace(backup)
