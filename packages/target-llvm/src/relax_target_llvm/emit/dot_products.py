"""The instructions that add several products of small integers to each int32 lane, with no saturation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from relax_target_llvm.emit.writer import Value, Writer, vector_type
from relax_target_llvm.machine import Machine


class Weights(NamedTuple):
    """A range of weights, and the type that holds one."""

    low: int
    high: int
    dtype: str


WEIGHTS = {
    "int8": Weights(-128, 127, "int8"),
    # x86 without VNNI adds two products of bytes with saturation, which 2 * 255 * 64 stays clear of.
    "int7": Weights(-64, 64, "int8"),
    "int16": Weights(-(1 << 15), (1 << 15) - 1, "int16"),
}
"""The kinds of weight that instructions take, the fastest first."""

_PAIRS = {
    ("int16", 128): ("sse2", "sse2.pmadd.wd"),
    ("int16", 256): ("avx2", "avx2.pmadd.wd"),
    ("int16", 512): ("avx512bw", "avx512.pmaddw.d.512"),
    ("int7", 128): ("ssse3", "ssse3.pmadd.ub.sw.128"),
    ("int7", 256): ("avx2", "avx2.pmadd.ub.sw"),
    ("int7", 512): ("avx512bw", "avx512.pmaddubs.w.512"),
}


@dataclass(frozen=True)
class DotInstruction:
    """Multiplies elements of type `first` by signed ones of the same size. It needs `temporaries` registers
    if it does not add to the sum itself."""

    intrinsic: str
    first: str
    temporaries: int = 0


def dot_instruction(machine: Machine, kind: str) -> DotInstruction | None:
    """The instruction for a kind of `WEIGHTS` at the machine's vector width, if it has one."""
    features, bits = machine.features, machine.vector_bytes * 8
    if machine.arch == "aarch64":
        usable = kind == "int8" and "dotprod" in features and bits == 128
        return DotInstruction("llvm.aarch64.neon.sdot.v4i32.v16i8", "int8") if usable else None
    if "avx512vnni" in features or ("avxvnni" in features and bits <= 256):
        name, first = ("vpdpwssd", "int16") if kind == "int16" else ("vpdpbusd", "uint8")
        return DotInstruction(f"llvm.x86.avx512.{name}.{bits}", first)
    feature, name = _PAIRS.get((kind, bits), ("", ""))
    if feature not in features:
        return None
    return DotInstruction(f"llvm.x86.{name}", *(("int16", 1) if kind == "int16" else ("uint8", 2)))


def dot_product(w: Writer, machine: Machine, kind: str, a: Value, b: Value, total: Value) -> Value:
    """`total` plus the dot products of the small integers that each lane of `a` and `b` holds."""
    instruction, (element, count) = (
        dot_instruction(machine, kind),
        ("i16", 2) if kind == "int16" else ("i8", 4),
    )
    assert instruction is not None
    lanes = total.lanes * count
    parts = [w.emit(f"bitcast {x} to {vector_type(element, lanes)}", element, lanes) for x in (a, b)]
    if not instruction.temporaries:
        return w.call(instruction.intrinsic, [total, *parts], "i32", total.lanes)
    if kind == "int16":
        return w.binary("add", total, w.call(instruction.intrinsic, parts, "i32", total.lanes))
    pairs = w.call(instruction.intrinsic, parts, "i16", 2 * total.lanes)
    return dot_product(w, machine, "int16", pairs, w.splat(Value("1", "i16"), pairs.lanes), total)
