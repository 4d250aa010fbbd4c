"""The plugin's entry module. Every start of Relax imports it, so it does not import JAX."""

import os

from relax.plugins import Frontend, hookimpl

RELAX_API_VERSION = 1

BYTECODE = b"ML\xefR"
"""The first bytes of MLIR's binary form."""
_HEAD = 1 << 16
"""How many bytes of a file are searched for a function. Source locations may come before the first."""
_CLASSES = {("jax", "Exported"), ("jax", "Lowered"), ("jaxlib", "Module")}
"""The objects that are taken, by the names of their package and their class."""


def is_serialized_export(head: bytes) -> bool:
    """Whether these are the first bytes of an export, which is a FlatBuffer and starts with a small offset.

    ONNX Runtime's files are FlatBuffers too, but they have a name of four letters after that offset.
    """
    return head[:1] != b"\0" and head[1:4] == b"\0\0\0" and not head[4:8].isalnum()


def is_text(source: str) -> bool:
    """Whether a string is a program, and not a file's name."""
    return "func.func" in source and "{" in source


def _looks_right(head: bytes) -> bool:
    return head.startswith(BYTECODE) or is_serialized_export(head) or b"func.func" in head


def _accepts(source: object) -> bool:
    if isinstance(source, bytes | bytearray | memoryview):
        return _looks_right(bytes(source[:_HEAD]))
    if not isinstance(source, str | os.PathLike):
        return (type(source).__module__.partition(".")[0], type(source).__name__) in _CLASSES
    name = os.fsdecode(source)
    if is_text(name) or name.lower().endswith((".mlir", ".mlirbc", ".stablehlo")):
        return True
    if name.lower().endswith(".onnx") or not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return False
    with open(name, "rb") as file:
        return _looks_right(file.read(_HEAD))


@hookimpl
def relax_frontends() -> dict[str, Frontend]:
    return {"jax": Frontend(_accepts, "relax_frontend_jax.sources:from_stablehlo")}


@hookimpl
def relax_modules() -> dict[str, str]:
    return {"relax.frontend.stablehlo": "relax_frontend_jax.api"}
