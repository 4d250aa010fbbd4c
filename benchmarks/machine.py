"""What this machine can do at best, measured with loops that do nothing else."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from relax.runtime.memory import pages
from relax_target_llvm import codegen, native
from relax_target_llvm.emit.functions import function_attributes
from relax_target_llvm.machine import Machine, describe

STREAMS = 4
"""A core keeps more loads in flight for several streams than for one."""


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float


def _loop(name: str, vector: str, chains: int, step: Callable[[int], str]) -> str:
    """`name(memory, turns)`: each turn takes every chain from `%old` to `%new`. Their ends are stored."""
    numbers = range(chains)
    places = [f"%at{c} = getelementptr {vector}, ptr %memory, i64 {c}" for c in numbers]
    lines = [
        f"define void @{name}(ptr %memory, i64 %turns) #0 {{",
        "start:",
        *places,
        *(f"%first{c} = load {vector}, ptr %at{c}" for c in numbers),
        "br label %loop",
        "loop:",
        "%turn = phi i64 [0, %start], [%next, %loop]",
        *(f"%old{c} = phi {vector} [%first{c}, %start], [%new{c}, %loop]" for c in numbers),
        *map(step, numbers),
        "%next = add i64 %turn, 1",
        "%more = icmp ult i64 %next, %turns",
        "br i1 %more, label %loop, label %end",
        "end:",
        *(f"store {vector} %new{c}, ptr %at{c}" for c in numbers),
        "ret void",
        "}",
    ]
    return "\n".join(lines)


def _source(machine: Machine, chains: int) -> str:
    vector, fma = f"<{machine.lanes()} x float>", f"@llvm.fmuladd.v{machine.lanes()}f32"

    def multiply(c: int) -> str:
        return f"%new{c} = call {vector} {fma}({vector} %first0, {vector} %first0, {vector} %old{c})"

    def read(c: int) -> str:
        return (
            f"%base{c} = mul i64 %turns, {c}\n%index{c} = add i64 %base{c}, %turn\n"
            f"%from{c} = getelementptr {vector}, ptr %memory, i64 %index{c}\n"
            f"%value{c} = load {vector}, ptr %from{c}\n%new{c} = fadd {vector} %old{c}, %value{c}"
        )

    parts = [_loop("multiply", vector, chains, multiply), _loop("read", vector, STREAMS, read)]
    return "\n".join(
        [f"declare {vector} {fma}({vector}, {vector}, {vector})", *parts, function_attributes(machine)]
    )


def measure(threads: int, *, megabytes: int = 1024, turns: int = 20_000_000, rounds: int = 7) -> Limits:
    """The best of some rounds on all `threads` at once. `megabytes` must be far more than the caches hold."""
    machine = describe({})
    chains, width = machine.registers - 4, machine.lanes() * 4
    library = native.Library([codegen.object_code(_source(machine, chains), machine)], ["multiply", "read"])
    lines = (megabytes << 20) // (threads * STREAMS * width)
    buffers = [pages(lines * STREAMS * width) for _ in range(threads)]
    for buffer in buffers:
        buffer.view(np.float32)[:] = 1  # pages that were never written are all the same page

    def best(name: str, count: int) -> float:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library[name])
        times = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(rounds):
                start = time.perf_counter()
                list(pool.map(lambda buffer: function(buffer.ctypes.data, count), buffers))
                times.append(time.perf_counter() - start)
        return min(times)

    bandwidth = sum(map(len, buffers)) / best("read", lines)
    return Limits(threads * turns * chains * machine.lanes() * 2 / best("multiply", turns), bandwidth)
