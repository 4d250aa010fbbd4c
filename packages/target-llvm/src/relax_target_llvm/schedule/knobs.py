"""The choices of a schedule that tuning may override."""

from __future__ import annotations

from dataclasses import dataclass

from relax_target_llvm.machine import Machine


@dataclass(frozen=True)
class Knobs:
    """None leaves a choice to the schedule's own rule."""

    vectors: int | None = None
    """The width of the register tile."""
    chunk_kib: int | None = None
    block_rows: int = 264
    """Enough that a panel's trip from memory is well paid for, and few enough that the sums stay in L2."""
    winograd: int | None = None
    """The output tile of a 3x3 convolution: 2, 4, or 0 for the direct method."""

    def chunk_bytes(self, machine: Machine) -> int:
        return self.chunk_kib << 10 if self.chunk_kib else machine.l2 // 8
