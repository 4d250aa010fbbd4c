"""The instructions that add several products of small integers to each int32 lane, with no saturation."""

from __future__ import annotations

from dataclasses import dataclass

from relax_target_llvm.emit.writer import Value, Writer, vector_type
from relax_target_llvm.machine import Machine


@dataclass(frozen=True)
class DotInstruction:
    """Multiplies elements of type `first` by signed ones of the same size."""

    intrinsic: str
    first: str
    accumulates: bool = True


def dot_instruction(machine: Machine, dtype: str) -> DotInstruction | None:
    """The instruction for "int8" or "int16" weights at the machine's vector width, if it has one."""
    features, bits = machine.features, machine.vector_bytes * 8
    if machine.arch == "aarch64":
        usable = dtype == "int8" and "dotprod" in features and bits == 128
        return DotInstruction("llvm.aarch64.neon.sdot.v4i32.v16i8", "int8") if usable else None
    if "avx512vnni" in features or ("avxvnni" in features and bits <= 256):
        name, first = ("vpdpbusd", "uint8") if dtype == "int8" else ("vpdpwssd", "int16")
        return DotInstruction(f"llvm.x86.avx512.{name}.{bits}", first)
    feature, name = {
        128: ("sse2", "sse2.pmadd.wd"),
        256: ("avx2", "avx2.pmadd.wd"),
        512: ("avx512bw", "avx512.pmaddw.d.512"),
    }[bits]
    return (
        DotInstruction(f"llvm.x86.{name}", "int16", accumulates=False)
        if dtype == "int16" and feature in features
        else None
    )


def dot_product(w: Writer, machine: Machine, dtype: str, a: Value, b: Value, total: Value) -> Value:
    """`total` plus the dot products of the small integers that each lane of `a` and `b` holds."""
    instruction, (element, count) = (
        dot_instruction(machine, dtype),
        ("i8", 4) if dtype == "int8" else ("i16", 2),
    )
    assert instruction is not None
    lanes = total.lanes * count
    parts = [w.emit(f"bitcast {x} to {vector_type(element, lanes)}", element, lanes) for x in (a, b)]
    if instruction.accumulates:
        return w.call(instruction.intrinsic, [total, *parts], "i32", total.lanes)
    return w.binary("add", total, w.call(instruction.intrinsic, parts, "i32", total.lanes))
