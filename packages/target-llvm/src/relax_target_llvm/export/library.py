"""The files of an export: an object file, its weights, a header, and a shared library if it can be linked."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from relax.errors import InputError, UnsupportedError
from relax.runtime import Executable, Target
from relax.runtime.archive import weight_bytes, weight_offsets
from relax.runtime.files import replacing
from relax_target_llvm import codegen
from relax_target_llvm.emit.functions import function_attributes
from relax_target_llvm.export import entries, state, values
from relax_target_llvm.export.header import header
from relax_target_llvm.export.routines import Routines, refuse_python
from relax_target_llvm.export.words import Module
from relax_target_llvm.machine import Machine, describe, runs_here


def _stamp(exe: Executable) -> bytes:
    digest = hashlib.sha256()
    for piece in weight_bytes(exe.constants):
        digest.update(piece)
    return (b"relax weights 1\0" + digest.digest()).ljust(state.STAMP_BYTES, b"\0")


def _linker(machine: Machine) -> list[str]:
    """The command of a C compiler for `machine`, or nothing."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        return chosen
    names = ["cc", "gcc", "clang"] if runs_here(machine.triple) else [f"{machine.triple}-gcc"]
    names.append(f"{machine.triple.replace('-unknown', '')}-gcc")
    return [name for name in names if shutil.which(name)][:1]


def _shared_library(code: bytes, file_name: str, machine: Machine) -> bytes | None:
    if not (linker := _linker(machine)):
        return None
    naming = f"-install_name,@rpath/{file_name}" if "darwin" in machine.triple else f"-soname,{file_name}"
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "model.o"), Path(scratch, file_name)
        source.write_bytes(code)
        command = [*linker, "-shared", f"-Wl,{naming}", "-o", str(result), str(source), "-lpthread", "-lm"]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True)
            return result.read_bytes()
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", "").strip() or error
            warnings.warn(f"{file_name} is left out, since {linker[0]} failed: {reason}", stacklevel=2)
            return None


def export(exe: Executable, folder: Path, name: str) -> list[Path]:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() == "relax":
        raise InputError(f"{name!r} cannot start a C name; use letters, digits and _, and not 'relax'")
    if not exe.code.sources:
        raise UnsupportedError(
            "a loaded model has only object code, and cannot be exported; export its source"
        )
    refuse_python(exe)
    machine, module, routines = describe(Target(exe.target).options), Module(), Routines(exe)
    stamp, public = _stamp(exe), entries.entries_of(exe)
    values.define(module)
    routines.define(module)
    symbols = state.define(
        module, name, stamp, len(stamp) + weight_offsets(exe.constants)[-1], machine.triple
    )
    symbols += entries.define(module, name, routines, public)
    texts = [module.text(function_attributes(machine)), *exe.code.sources.values()]
    code = codegen.joined_object(texts, symbols, machine)

    contents: dict[str, list[bytes | memoryview]] = {
        f"{name}.h": [header(name, public, machine).encode()],
        f"{name}.o": [code],
        f"{name}.weights": [stamp, *weight_bytes(exe.constants)],
    }
    library_name = f"lib{name}.{'dylib' if 'darwin' in machine.triple else 'so'}"
    folder.mkdir(parents=True, exist_ok=True)
    if library := _shared_library(code, library_name, machine):
        contents[library_name] = [library]
    else:
        (folder / library_name).unlink(missing_ok=True)  # an earlier export's would not match the header
    for file_name, pieces in contents.items():
        with replacing(folder / file_name) as file:
            file.writelines(pieces)
    return [folder / file_name for file_name in contents]
