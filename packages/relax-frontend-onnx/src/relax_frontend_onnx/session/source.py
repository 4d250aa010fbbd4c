"""The model that a session was given, and compiling it with the session's options."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

import relax
from relax.driver import Model
from relax.errors import ModelError, UnsupportedError
from relax.runtime import open_replaceable, version_of
from relax_frontend_onnx.session.values import as_array
from relax_frontend_onnx.session.versions import Shapes

_OF_ONNX_RUNTIME = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
"""Keywords that steer its own optimiser and providers, and so cannot matter here."""


def _changed(path: str) -> ModelError:
    return ModelError(f"this call needs another version of the model, but {path!r} has changed")


class Source:
    """`options` are the session's, and `keywords` those of `relax.compile`."""

    def __init__(self, given: str | bytes, options: Any, keywords: Mapping[str, Any]) -> None:
        # Another version may be compiled much later, when the process has moved to another folder.
        self._given = given if isinstance(given, bytes) else os.path.abspath(given)
        self._data_versions: dict[str, tuple[int, ...]] = {}
        """The files of external data, as the first compile found them."""
        if isinstance(self._given, str):
            self._hold(self._given)
        self._keywords = {key: value for key, value in keywords.items() if key not in _OF_ONNX_RUNTIME}
        if options.intra_op_num_threads > 0:
            self._keywords.setdefault("threads", options.intra_op_num_threads)
        if initializers := getattr(options, "relax_initializers", None):
            self.replace(initializers)
        if unsupported := getattr(options, "relax_unsupported", None):
            raise UnsupportedError(f"the session option {unsupported} is not supported")

    def replace(self, initializers: Mapping[str, Any]) -> None:
        """Compile with these values from now on. They are copied, since a later version must see the same."""
        copies = {name: np.array(as_array(value)) for name, value in initializers.items()}
        self._keywords["initializers"] = {**self._keywords.get("initializers", {}), **copies}

    def _hold(self, path: str) -> None:
        """Keep the file open, since programs remove or replace it once they have a session."""
        try:
            self._file = open_replaceable(path)
        except FileNotFoundError:
            raise ModelError(f"{path} does not exist") from None
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from None
        weakref.finalize(self, self._file.close)
        self._version = version_of(os.fstat(self._file.fileno()))

    def _original(self) -> str | bytes:
        """The model as it was given: its path while that leads to the same file, and then its bytes."""
        if isinstance(self._given, bytes):
            return self._given
        with contextlib.suppress(OSError):
            if version_of(os.stat(self._given)) == self._version:
                return self._given
        if version_of(os.fstat(self._file.fileno())) != self._version:
            raise _changed(self._given)
        self._file.seek(0)
        return self._file.read()

    def compile(self, shapes: Shapes, overridden: list[str]) -> Model:
        keywords = dict(self._keywords)
        if shapes:
            keywords["shape_dict"] = {**keywords.get("shape_dict", {}), **shapes}
        if overridden:
            keywords["overridable"] = overridden
        model = relax.compile(self._original(), **keywords)
        for location in model.exe.routines[model.function].attrs.get("onnx_external_data", ()):
            path = os.path.join(os.path.dirname(os.fsdecode(self._given)), location)
            version = version_of(os.stat(path))
            if self._data_versions.setdefault(location, version) != version:
                raise _changed(path)
        return model

    # These import `onnx`, which a start from the cache is spared.

    def declarations(self) -> str:
        from relax_frontend_onnx.declarations import declarations
        from relax_frontend_onnx.files import open_model

        return declarations(open_model(self._given).proto)

    def save_copy(self, path: str) -> None:
        import onnx

        if path.lower().endswith(".ort"):
            raise UnsupportedError("a model cannot be saved in ONNX Runtime's own format")
        given = self._given
        model = onnx.load_from_string(given) if isinstance(given, bytes) else onnx.load(given)
        onnx.save(model, path, "protobuf")
