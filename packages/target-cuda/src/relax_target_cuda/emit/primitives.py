"""The types, constants and primitives of the kernel IR in CUDA C. `prelude.cuh` has the functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from relax import dtypes, tir
from relax.errors import CompileError
from relax.tir import MATH

HALVES = ("float16", "bfloat16")
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ON_FLOATS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_ON_BOOLEANS = {"and": "&&", "or": "||", "xor": "!="}
_ON_BITS = {"and": "&", "or": "|", "xor": "^"}
_LIBRARY = {op: op for op in (*MATH, "floor", "ceil", "trunc", "pow", "atan2", "fma")}
_LIBRARY |= {"round": "rint", "abs": "fabs", "mod": "fmod"}
_FUNCTIONS = {"min": "minimum", "max": "maximum", "floordiv": "floor_divide", "floormod": "floor_modulo"}
_FUNCTIONS |= {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "mod": "modulo"}
_FUNCTIONS |= {"neg": "negate", "abs": "absolute", "pow": "power", "shl": "shift_left", "shr": "shift_right"}
_IN_PRELUDE = ("to_tf32", "dot4", "look_up", "of_first_lane")
"""The primitives that only this target's schedules use."""


def memory_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, dtype)


def register_type(dtype: str) -> str:
    """The C type of a variable. A 16-bit float is held as a `float`."""
    return memory_type(dtypes.arithmetic(dtype))


def from_memory(text: str, dtype: str) -> str:
    return f"to_float({text})" if dtype in HALVES else text


def to_memory(text: str, dtype: str) -> str:
    return f"to_{dtype}({text})" if dtype in HALVES else text


def constant(const: tir.Const) -> str:
    value, dtype = const.value, const.dtype
    if dtype == "bool":
        return "true" if value else "false"
    if not dtypes.is_float(dtype):
        return f"({dtype}){value}" if abs(value) < 2**31 else f"({dtype}){value % 2**64:#x}ull"
    if not math.isfinite(value):  # NVRTC has no header that names these
        return f"({register_type(dtype)})bit_cast<float>({int(np.float32(value).view(np.uint32)):#x}u)"
    text = repr(float(value)) if dtype == "float64" else f"{np.float32(value)!s}f"
    return f"({text})" if text.startswith("-") else text


def _cast(text: str, source: str, target: str) -> str:
    if target == "bool":
        return f"({text} != 0)"
    if (source, target) == ("float64", "float16"):
        return f"round_to_odd({text})"
    if dtypes.is_float(source) and dtypes.is_integer(target) and target not in ("int32", "int64", "uint64"):
        # Through a wider integer, so that what does not fit wraps as on the CPU instead of saturating.
        text = f"({'int64' if target == 'uint32' else 'int32'}){text}"
    return text if register_type(source) == register_type(target) else f"({register_type(target)}){text}"


def _unrounded(prim: tir.Prim, args: Sequence[str]) -> str:
    op, source, listed = prim.op, prim.args[-1].dtype, ", ".join(args)
    floating = dtypes.is_float(source)
    signs = _COMPARISONS | (_ON_FLOATS if floating else _ON_BOOLEANS if source == "bool" else {})
    if op in signs:
        return f"({args[0]} {signs[op]} {args[1]})"
    if op in _ON_BITS:
        return f"({source})({args[0]} {_ON_BITS[op]} {args[1]})"
    if op == "not":
        return f"!{args[0]}" if source == "bool" else f"({source})~{args[0]}"
    if op == "select":
        return f"({args[0]} ? {args[1]} : {args[2]})"
    if op == "cast":
        return _cast(args[0], source, prim.dtype)
    if op in ("narrow", "decisive"):  # marks for the passes, which compute nothing
        return args[0]
    if op == "reinterpret":
        return from_memory(f"bit_cast<{memory_type(prim.dtype)}>({to_memory(args[0], source)})", prim.dtype)
    if op in _IN_PRELUDE:
        return f"{op}({listed})"
    if floating and op == "neg":
        return f"(-{args[0]})"
    if floating and op in _LIBRARY:
        return f"{_LIBRARY[op]}{'' if source == 'float64' else 'f'}({listed})"
    if op not in _FUNCTIONS:
        raise CompileError(f"the cuda target has no code for {op} on {source}")
    suffix = "_float" if floating and op.startswith("floor") else ""
    return f"{_FUNCTIONS[op]}{suffix}<{register_type(source)}>({listed})"


def primitive(prim: tir.Prim, args: Sequence[str], rounded: bool = True) -> str:
    """`prim` on these arguments. A store rounds a 16-bit float anyway, so its cast need not be `rounded`."""
    text = _unrounded(prim, args)
    return from_memory(to_memory(text, prim.dtype), prim.dtype) if rounded and prim.op == "cast" else text
