"""Executables in `.rlx` files and in pickles."""

from __future__ import annotations

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from relax import dtypes, plugins
from relax.errors import InputError, ModelError, PluginError
from relax.runtime import archive, manifest
from relax.runtime.executable import Executable
from relax.runtime.files import replacing
from relax.runtime.forking import delaying_forks
from relax.runtime.memory import WeightStore
from relax.runtime.target import Code, Target
from relax.te.evaluate import Array

FORMAT, VERSION = "relax.executable", 1
_MANIFEST, _CODE = "manifest.json", "code/"


def _path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a path is needed, not {type(path).__name__}")
    return str(os.fspath(path))


def _members(exe: Executable) -> dict[str, bytes]:
    """All of a saved executable but its weights."""
    code = Target(exe.target).backend.save_code(exe.code)
    *offsets, size = archive.weight_offsets(exe.constants)
    weights = [
        {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        for array, offset in zip(exe.constants, offsets)
    ]
    description = {
        "format": FORMAT,
        "version": VERSION,
        "producer": f"relax {plugins.describe()[0].version}",
        "target": exe.target,
        "code": {"meta": code.meta, "files": list(code.blobs)},
        "weights": {"bytes": size, "tensors": weights},
        **manifest.encode(exe.routines),
    }
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    return {_MANIFEST: text.encode()} | {_CODE + name: blob for name, blob in code.blobs.items()}


def _description(text: bytes) -> dict[str, Any]:
    description = json.loads(text)
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise ValueError(f"its {_MANIFEST} is not that of a compiled model")
    if description["version"] != VERSION:
        raise manifest.NewerFormatError(
            f"version {description['version']} of the format, from {description.get('producer')}"
        )
    return description


def _executable(
    description: dict[str, Any], read: Callable[[str], bytes], constants: Sequence[Array]
) -> Executable:
    blobs = {name: read(_CODE + name) for name in description["code"]["files"]}
    code = Target(description["target"]).backend.load_code(Code(description["code"]["meta"], blobs))
    return Executable(description["target"], manifest.decode(description), constants, code)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Report whatever is wrong with saved data as a fault of the thing called `name`."""
    try:
        with delaying_forks():
            yield
    except manifest.NewerFormatError as error:
        raise ModelError(f"{name} needs a newer release of Relax: it has {error}") from None
    except PluginError as error:
        raise PluginError(f"{name} cannot be loaded: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # zipfile, struct, json and numpy each have their own
        reason = error.args[0] if isinstance(error, KeyError) else error
        raise ModelError(f"{name} is damaged: {reason or type(error).__name__}") from error


def save(exe: Executable, path: str | os.PathLike[str]) -> None:
    members = _members(exe)
    with replacing(_path(path)) as file:
        archive.write(file, exe.constants, members)


def is_saved(path: str | os.PathLike[str]) -> bool:
    """Whether the file is meant to be a compiled model, by its ending or by how it starts."""
    if os.fspath(path).endswith(".rlx"):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        head = file.read(64)
    return head.startswith(b"PK") and head[30:].startswith(archive.WEIGHTS.encode())


def _tensor(weights: Array, entry: dict[str, Any]) -> Array:
    dtype = dtypes.to_numpy(dtypes.canonical(entry["dtype"]))
    end = entry["offset"] + math.prod(entry["shape"]) * dtype.itemsize
    return weights[entry["offset"] : end].view(dtype).reshape(entry["shape"])


def load_module(path: str | os.PathLike[str], *, verify: bool = False) -> Executable:
    """The executable in a `.rlx` file, which holds native code and so must be one that you trust.

    All but the weights is compared with its checksum. `verify` reads and checks the weights too.
    """
    name = _path(path)
    try:
        file = open(name, "rb")  # noqa: SIM115  (its errors are told apart from those of reading)
    except OSError as error:
        raise ModelError(f"{name} cannot be read: {error.strerror}") from None
    with file:
        if not is_saved(name):
            raise ModelError(f"{name} is not a compiled model; relax.compile reads other models")
        with _reading(name):
            if not zipfile.is_zipfile(file):
                raise ValueError("it is cut short, or is not a compiled model at all")
            with zipfile.ZipFile(file) as container:
                description = _description(container.read(_MANIFEST))
                weights = archive.read_weights(file, container, description["weights"]["bytes"], verify)
                constants = [_tensor(weights, entry) for entry in description["weights"]["tensors"]]
                return _executable(description, container.read, constants)


def reduce(exe: Executable) -> tuple[Any, ...]:
    """What `pickle` saves. The weights stay arrays, which protocol 5 can send without a copy."""
    return _unpickle, (_members(exe), list(exe.constants))


def _unpickle(members: dict[str, bytes], constants: list[Array]) -> Executable:
    with _reading("the pickled model"):
        store = WeightStore()
        aligned = [store.allocate(array.shape, array.dtype.name) for array in constants]
        for copy, array in zip(aligned, constants):
            copy[...] = array
            copy.flags.writeable = False
        return _executable(_description(members[_MANIFEST]), members.__getitem__, aligned)
