"""Reading a model, and the files that it keeps its weights in."""

import mmap
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from relax.errors import InputError, ModelError
from relax_frontend_onnx.wire import detach_weights

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_MAPPED_FROM = 1 << 20
"""Smaller files are read, so that nothing depends on them afterwards."""

_LFS_POINTER = b"version https://git-lfs"


@dataclass
class ModelFile:
    """A parsed model, and where its weights are."""

    proto: onnx.ModelProto
    label: str = "the model"
    folder: Path | None = None
    detached: Sequence[memoryview | None] = ()
    """The raw data of each of the main graph's initialisers, where `proto` is without it."""
    _external: dict[str, memoryview] = field(default_factory=dict)

    def external(self, location: str) -> memoryview:
        """The contents of a file of external data."""
        if location not in self._external:
            # The path is judged as written and not resolved: model caches keep their files as symlinks.
            path = PureWindowsPath(location)  # it knows both separators, and drives
            if not location or path.anchor or ".." in path.parts or "\0" in location:
                raise ModelError(f"the external data {location!r} must be a path inside the model's folder")
            if self.folder is None:
                raise ModelError(f"the external data {location!r} cannot be found without the model's path")
            self._external[location] = _contents(self.folder / location, "the external data")
        return self._external[location]


def _contents(path: Path, what: str) -> memoryview:
    try:
        if not path.is_file():
            raise ModelError(f"{what} '{path}' {'is not a file' if path.exists() else 'does not exist'}")
        with path.open("rb") as file:
            large = os.fstat(file.fileno()).st_size >= _MAPPED_FROM
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read())
    except OSError as error:
        raise ModelError(f"{what} '{path}' cannot be read: {error.strerror}") from None
    _refuse_pointer(data, f"{what} '{path}'")
    return data


def _refuse_pointer(data: memoryview, label: str) -> None:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{label} is only a Git LFS pointer; fetch the file itself with `git lfs pull`")


def _parse(data: memoryview, label: str, folder: Path | None, form: str) -> ModelFile:
    if not data:
        raise ModelError(f"{label} is empty")
    if form != "protobuf":
        try:
            with warnings.catch_warnings(action="ignore"):  # that the text formats are experimental
                return ModelFile(onnx.load_model_from_string(bytes(data), form), label, folder)
        except Exception as error:  # each format's parser has exceptions of its own
            raise ModelError(f"{label} is not an ONNX model in the format '{form}': {error}") from None
    try:
        rest, weights = detach_weights(data)
        return ModelFile(onnx.ModelProto.FromString(rest), label, folder, weights)
    except (ModelError, DecodeError) as error:
        raise ModelError(f"{label} is truncated or not an ONNX model: {error}") from None


def open_model(source: Source) -> ModelFile:
    """The model at a path, in bytes, or in a ModelProto."""
    if isinstance(source, onnx.ModelProto):
        file = ModelFile(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = memoryview(bytes(source))
        _refuse_pointer(data, "the model")
        file = _parse(data, "the model", None, "protobuf")
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        file = _parse(_contents(path, "the model"), path.name, path.parent, form or "protobuf")
    else:
        raise InputError(f"an ONNX model is a path, bytes or a ModelProto, not a {type(source).__name__}")
    if not file.proto.HasField("graph"):
        raise ModelError(f"{file.label} is truncated or not an ONNX model: it has no graph")
    return file
