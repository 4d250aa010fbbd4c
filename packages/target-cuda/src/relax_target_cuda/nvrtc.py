"""Compiling CUDA C with NVRTC, which needs neither a GPU nor its driver."""

from __future__ import annotations

import functools
import io
import os
import re
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from typing import Any

from relax.errors import CompileError, PluginError
from relax.runtime import cached
from relax_target_cuda.library import INSTALL, load_cupy

# Fusing multiplications with additions would make `x * s - max(x * s)` differ from zero at the maximum. So it
# is off, and schedules ask for an FMA where they want one. `-v` logs the registers and the spills.
_OPTIONS = ("--std=c++17", "--minimal", "--fmad=false", "--ptxas-options=-v")
_OLDEST = 75
"""The oldest generation that CUDA 13 compiles for."""
HOPPER = 90
WIDE = "#define RELAX_WIDE\n"
"""Before the prelude, this makes indices 64 bits wide."""


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    log: str

    def usage(self, function: str) -> dict[str, int]:
        """The registers of a thread, and the bytes that it spills or otherwise keeps on its stack."""
        pattern = rf"for {function}\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) reg"
        found = re.search(pattern, self.log, re.S)
        return dict(zip(("stack", "spilled", "registers"), map(int, found.groups()))) if found else {}


@functools.cache
def header(name: str) -> str:
    return resources.files("relax_target_cuda").joinpath(name).read_text(encoding="utf-8")


def prelude() -> str:
    return header("prelude.cuh")


def _library() -> Any:
    nvrtc = load_cupy().cuda.nvrtc
    try:
        nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise PluginError(f"the NVRTC library cannot be loaded ({error}); {INSTALL}") from None
    return nvrtc


def architectures() -> tuple[int, ...]:
    return tuple(arch for arch in _library().getSupportedArchs() if arch >= _OLDEST)


def version() -> tuple[int, int]:
    major, minor = _library().getVersion()
    return major, minor


def _compile(nvrtc: Any, header: str, kernel: str, options: Sequence[str]) -> bytes:
    """The machine code, the PTX and the log, in a zip archive that can be cached."""
    program = nvrtc.createProgram(f'{header}#line 1 "kernel.cu"\n{kernel}', "prelude.cuh", [], [])
    try:
        nvrtc.compileProgram(program, options)
        # cupy takes both for strings, and drops the zero at their end.
        parts = nvrtc.getCUBIN(program) + b"\0", nvrtc.getPTX(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        numbered = "\n".join(f"{number:4}  {line}" for number, line in enumerate(kernel.splitlines(), 1))
        log = nvrtc.getProgramLog(program).strip()
        raise CompileError(f"NVRTC failed with {error}:\n{log}\n\nkernel.cu:\n{numbered}") from None
    finally:
        nvrtc.destroyProgram(program)
    with zipfile.ZipFile(entry := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, part in zip(("cubin", "ptx", "log"), parts):
            archive.writestr(name, part)
    return entry.getvalue()


def compile_kernels(header: str, kernels: Sequence[str], arch: int) -> list[Compiled]:
    """Compile each kernel after `header`, on all cores, unless the cache has it."""
    # The suffix "a" makes code for exactly that GPU. Only such code may use wgmma.
    suffix = "a" if arch == HOPPER else ""
    nvrtc, options = _library(), (*_OPTIONS, f"--gpu-architecture=sm_{arch}{suffix}")

    def one(kernel: str) -> Compiled:
        key = ("nvrtc", str(nvrtc.getVersion()), *options, header, kernel)
        archive = cached(key, lambda: _compile(nvrtc, header, kernel, options))
        with zipfile.ZipFile(io.BytesIO(archive)) as entry:
            return Compiled(entry.read("cubin"), entry.read("ptx"), entry.read("log").decode())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(one, kernels))
