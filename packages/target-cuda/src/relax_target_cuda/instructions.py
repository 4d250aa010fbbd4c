"""The forms of `mma.sync`, with which a warp adds a product to 16 by 8 sums on the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass

DEPTH_BYTES = 32
"""How much of each row of its operands one instruction multiplies, whatever their type."""


@dataclass(frozen=True)
class MatrixInstruction:
    function: str
    """Its name in `prelude.cuh`."""
    operands: tuple[str, str]
    sums: str
    arch: int = 80
    """The first generation that has it."""
    rounds_operands: bool = False
    """Whether it drops bits of its operands. Such a one is used only with `-tf32`."""


INSTRUCTIONS = (
    MatrixInstruction("mma_float16", ("float16", "float16"), "float32"),
    MatrixInstruction("mma_bfloat16", ("bfloat16", "bfloat16"), "float32"),
    MatrixInstruction("mma_float32", ("float32", "float32"), "float32", rounds_operands=True),
    MatrixInstruction("mma_int8_int8", ("int8", "int8"), "int32"),
    MatrixInstruction("mma_int8_uint8", ("int8", "uint8"), "int32"),
    MatrixInstruction("mma_uint8_int8", ("uint8", "int8"), "int32"),
    MatrixInstruction("mma_uint8_uint8", ("uint8", "uint8"), "int32"),
)
BY_OPERANDS = {instruction.operands: instruction for instruction in INSTRUCTIONS}
