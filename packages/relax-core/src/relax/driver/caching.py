"""The cache of whole compiled models. A hit needs neither the frontend nor the passes.

A model's file may name further files, which only its frontend can tell. So there are two keys. The first
covers the model's own bytes, the options, the machine and all of the compiler's code, and leads to the list
of those files. The second covers their contents too, and names a `.rlx` file.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from relax import plugins
from relax.errors import ModelError, RelaxError
from relax.runtime import Executable, Target, cache, manifest
from relax.runtime.files import version_of, watching_reads
from relax.runtime.saving import read_executable

_log = logging.getLogger("relax")
_CHUNK = 256 << 10
"""The bytes that are read at once. They are still in the CPU's cache when they are hashed."""
_MIN_REMEMBERED_BYTES = 64 << 20
"""The smallest file whose hash is remembered. A smaller one is hashed in a few milliseconds."""
_SETTLED_SECONDS = 3
"""How long a file must have been unchanged for its hash to be remembered.

File systems round times, so a file that changed more recently could change again and keep its time.
"""


def _times_show_every_write(path: Path, status: os.stat_result) -> bool:
    """Whether any later change of the file is sure to change its `st_ctime`, which no program can set.

    Linux promises that on a disk of its own. In memory (tmpfs) a write through a mapping sets no time, and
    an overlay or a network may hide such a file system. Those have no device, which shows as a major number
    of 0. A read-only one may be an image, and two images may give different files the same times.
    """
    if sys.platform != "linux" or time.time() - status.st_ctime <= _SETTLED_SECONDS:
        return False
    return os.major(status.st_dev) != 0 and not os.statvfs(path).f_flag & os.ST_RDONLY


def _hash_of_file(path: Path) -> str:
    """The hash of a file's content. A large file whose times can be trusted is read once per change."""
    if not path.is_file():  # reading a pipe or a device might never end
        raise FileNotFoundError(path)
    status = path.stat()
    if status.st_size < _MIN_REMEMBERED_BYTES or not _times_show_every_write(path, status):
        return _hash_of_content(path)
    key = ["hash of", str(path.resolve()), repr((version_of(status), status.st_ctime_ns))]
    return cache.cached(key, lambda: _hash_once_written(path).encode()).decode()


def _hash_once_written(path: Path) -> str:
    """The hash, after the file is flushed to disk.

    Through a mapping, only the first write to a page sets the file's times, until the page is on disk.
    """
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return _hash_of_content(path)


def _hash_of_content(path: Path) -> str:
    digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(chunk):
            digest.update(chunk[:count])
    return digest.hexdigest()


def _source_files(folder: str) -> Iterator[tuple[str, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
            elif entry.name.isidentifier() and entry.name != "__pycache__":
                yield from _source_files(entry.path)


@functools.cache
def _code_of(package: str) -> str:
    """A text that changes when a package's files do. Its version would not, while it is being worked on."""
    module = sys.modules[package]
    if hasattr(module, "__path__"):
        return repr(sorted(file for folder in module.__path__ for file in _source_files(folder)))
    return _hash_of_file(Path(module.__file__ or ""))


def _compiler() -> list[str] | None:
    """All the code that can have a say in a compile, or None if some of it cannot be told."""
    context = sys.modules.get("relax.transform.context")  # no context can be open unless that is imported
    if context is not None and context.any_is_entered():
        return None
    found = plugins.describe()
    if not all(plugin.package for plugin in found if not plugin.error):
        return None
    return [f"{plugin.name} {plugin.version} {plugin.error or _code_of(plugin.package)}" for plugin in found]


def _is_plain(value: object) -> bool:
    """Whether `repr` says all about `value`."""
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


@dataclass(frozen=True)
class CachedModel:
    """The place of one compile in the cache. Whatever goes wrong with it, the model is compiled anew."""

    source: bytes | Path
    content: str
    """The hash of the source."""
    key: Sequence[str]
    share: bool = False
    """Whether a hit maps the weights, which is quicker than a copy. Entries are replaced, never rewritten."""

    @staticmethod
    def of(source: Any, target: Target, options: Sequence[Mapping[str, Any]]) -> CachedModel | None:
        """The place of a model that a frontend reads, or None if this compile cannot be cached."""
        if not isinstance(source, str | os.PathLike | bytes):
            return None
        frontend = next((each for each in plugins.frontends().values() if each.accepts(source)), None)
        if frontend is None or frontend.libraries is None:
            return None
        given = source if isinstance(source, bytes) else Path(source)
        return CachedModel.read_by(frontend.libraries, given, target, options)

    @staticmethod
    def read_by(
        distributions: Sequence[str],
        given: bytes | Path,
        target: Target,
        options: Sequence[Mapping[str, Any]],
    ) -> CachedModel | None:
        """Like `of`, for a model that is read with the help of these distributions."""
        if (
            cache.cache_root() is None
            or not _is_plain(options)
            or (machine := target.backend.cache_key(target)) is None
        ):
            return None
        try:
            if (compiler := _compiler()) is None:
                return None
            content = _hash_of(given)
        except (OSError, ValueError):
            return None
        libraries = [plugins.version_of(name) for name in ("numpy", "ml_dtypes", *distributions)]
        ending = "" if isinstance(given, bytes) else given.suffix  # it tells the format
        return CachedModel(
            given, content, [content, ending, repr(options), str(target), machine, *libraries, *compiler]
        )

    @property
    def _folder(self) -> Path:
        return Path() if isinstance(self.source, bytes) else self.source.parent

    def _entry(self, others: Mapping[str, str]) -> Path | None:
        """`others` has the hashes of the further files, by their paths from the model's folder."""
        return cache.model_path([*self.key, *(f"{name} {content}" for name, content in others.items())])

    def _present_entry(self, others: Sequence[str]) -> Path | None:
        return self._entry({name: _hash_of_file(self._folder / name) for name in others})

    def load(self, compile_anew: Callable[[], Executable]) -> Executable | None:
        """The cached model, if there is one. `compile_anew` is kept for listing its kernels."""
        try:
            others = cache.read(["files of", *self.key])
            if others is None or (entry := self._present_entry(json.loads(others))) is None:
                return None
            with cache.open_own(entry) as file:
                exe = read_executable(file, str(entry), share=self.share, label=entry.stem)
        except (OSError, RelaxError) as error:
            _log.debug("the cache has no usable entry: %s", error)
            return None

        def again() -> Executable:
            with contextlib.suppress(OSError):
                if _hash_of(self.source) == self.content and self._present_entry(json.loads(others)) == entry:
                    return compile_anew()
            raise ModelError("listing the kernels of a cached model needs its file, which has changed since")

        exe.compile_again = functools.cache(again)
        return exe

    def store(self, compile_anew: Callable[[], Executable]) -> Executable:
        """Compile the model, and store it if nothing that it was read from has changed meanwhile."""
        before: dict[str, tuple[object, str]] = {}

        def note(name: str, status: os.stat_result) -> None:
            if name not in before:
                before[name] = version_of(status), ""
                with contextlib.suppress(OSError):  # the frontend says what is wrong with the file
                    before[name] = version_of(status), _hash_of_file(self._folder / name)

        with watching_reads(note):
            exe = compile_anew()
        try:
            # A file that changed meanwhile may have been compiled from other bytes than were hashed.
            paths = {name: self._folder / name for name in before}
            after = {name: (version_of(path.stat()), _hash_of_file(path)) for name, path in paths.items()}
            entry = self._entry({name: content for name, (_, content) in after.items()})
            if entry is not None and after == before and _hash_of(self.source) == self.content:
                with cache.writing_model(entry, sum(array.nbytes for array in exe.constants)) as file:
                    manifest.write(file, [exe], label=entry.stem)
                cache.write(["files of", *self.key], json.dumps(list(before)).encode())
        except (OSError, RelaxError) as error:
            _log.info("the compiled model is not cached: %s", error)
        return exe


def _hash_of(source: bytes | Path) -> str:
    return xxhash.xxh3_128_hexdigest(source) if isinstance(source, bytes) else _hash_of_file(source)
