"""Reading a model, and the files that it keeps its weights in."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from relax.errors import InputError, ModelError
from relax.runtime import note_read
from relax_frontend_onnx.snapshot import Snapshot
from relax_frontend_onnx.wire import detach_weights

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"


@dataclass
class ModelFile:
    """A parsed model, and where its weights are."""

    proto: onnx.ModelProto
    label: str = "the model"
    path: Path | None = None
    detached: Sequence[memoryview | None] = ()
    """The raw data of each of the main graph's initialisers, where `proto` is without it."""
    _external: dict[str, Snapshot] = field(default_factory=dict)

    @property
    def locations(self) -> list[str]:
        """The files of external data that have been read, by their paths from the model's folder."""
        return list(self._external)

    def external(self, location: str) -> Snapshot:
        """The file of external data at `location`, which must lie in the model's folder."""
        if location not in self._external:
            written = PureWindowsPath(location)  # it knows both separators, and drives
            if not location or written.anchor or ".." in written.parts or "\0" in location:
                raise ModelError(f"the external data {location!r} must be a path inside the model's folder")
            if self.path is None:
                raise ModelError(f"the external data {location!r} cannot be found without the model's path")
            named = self.path.parent / location
            real = Path(os.path.realpath(named))
            if not _belongs_to(self.path, real):
                raise ModelError(
                    f"the external data {location!r} is a link to '{real}', outside the model's folder. "
                    "If that file is meant, move or copy it there"
                )
            self._external[location] = _opened(real, f"the external data '{named}'")
            note_read(location, self._external[location].status)
        return self._external[location]


def _belongs_to(model: Path, data: Path) -> bool:
    """Whether the model at `model` may read the file `data`, whose path holds no link.

    A model can hand its weights to whoever calls it, so a link must not lead it to the user's other files.
    """
    if data.is_relative_to(os.path.realpath(model.parent)):
        return True
    # In Hugging Face's cache, the model and its data are both links into the folder CACHE/REPOSITORY/blobs.
    blob = Path(os.path.realpath(model))
    if data.parent == blob.parent:
        return True
    # The large blobs there link on to a store that all repositories share, as CACHE/blobs/XX/HASH.
    store = data.parent.parent
    if store.name != "blobs" or not re.fullmatch("[0-9a-f]{2}", data.parent.name):
        return False
    is_in_that_cache = blob.parent.name == "blobs" and blob.parent.parent.parent == store.parent
    return is_in_that_cache or blob.parent.parent == store


def _opened(path: Path, label: str) -> Snapshot:
    snapshot = Snapshot(path, label)
    _refuse_pointer(snapshot.part(0, min(snapshot.size, len(_LFS_POINTER))), label)
    return snapshot


def _refuse_pointer(data: memoryview, label: str) -> None:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{label} is only a Git LFS pointer; fetch the file itself with `git lfs pull`")


def _parse(data: memoryview, label: str, path: Path | None, form: str, detach: bool) -> ModelFile:
    """The model in `data`. `form` is one of the formats of `onnx.serialization`."""
    if not data:
        raise ModelError(f"{label} is empty")
    if form != "protobuf":
        try:
            with warnings.catch_warnings(action="ignore"):  # that the text formats are experimental
                return ModelFile(onnx.load_model_from_string(str(data, "utf-8-sig"), form), label, path)
        except Exception as error:  # each format's parser has exceptions of its own
            raise ModelError(f"{label} is not an ONNX model in the format '{form}': {error}") from None
    if bytes(data[4:8]) == b"ORTM":  # the identifier of a FlatBuffers file
        raise ModelError(f"{label} is in ONNX Runtime's own format; give the ONNX file that it was made from")
    try:
        rest, weights = detach_weights(data) if detach else (bytes(data), [])
        return ModelFile(onnx.ModelProto.FromString(rest), label, path, weights)
    except (ModelError, DecodeError) as error:
        raise ModelError(f"{label} is truncated or not an ONNX model: {error}") from None


def open_model(source: Source, *, detach: bool = True) -> ModelFile:
    """The model at a path, in bytes, or in a ModelProto. Without `detach`, its proto keeps the weights."""
    if isinstance(source, onnx.ModelProto):
        file = ModelFile(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = memoryview(bytes(source))
        _refuse_pointer(data, "the model")
        file = _parse(data, "the model", None, "protobuf", detach)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        snapshot = _opened(path, f"the model '{path}'")
        file = _parse(snapshot.part(0, snapshot.size), path.name, path, form or "protobuf", detach)
    else:
        raise InputError(f"an ONNX model is a path, bytes or a ModelProto, not a {type(source).__name__}")
    if not file.proto.HasField("graph"):
        raise ModelError(f"{file.label} is truncated or not an ONNX model: it has no graph")
    return file
