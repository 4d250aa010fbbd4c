"""What a target tells fusion."""

from __future__ import annotations

from relax import te
from relax.lowering.fusion.kernels import PlannedKernel


class FusionPolicy:
    """What a target's schedules can take in one kernel. `Backend.fusion_policy` returns one.

    These defaults give kernels of one formula or one loop program, which every target must take.
    """

    inlines = True
    """Whether a kernel's stages are merged into one formula. If not, the target takes any stages."""
    repeated_work = 48
    """How many instructions an element may spend on computing things again, to spare a pass over memory."""
    longest_row = 1 << 16
    """The most elements in a row that is reduced and used in one kernel. Longer ones leave the cache."""
    longest_chain = 1
    """The most formulas that one kernel may compute after each other."""
    follows_schedules = False
    """Whether the target takes a kernel with a user's schedule whole. If not, it is cut up like any other."""
    widens_float16 = False
    """Whether results of float16 arithmetic pass between kernels in float32, where they cannot overflow."""
    fuses_loops = False
    """Whether `takes_loop` is asked about each counted `Loop` whose turns only run kernels."""

    def feeds_contraction(self, stage: te.Computed) -> bool:
        """Whether a contraction computes this operand while loading it, at no cost. Views always are."""
        return False

    def feeds_attention(self, stage: te.Computed) -> bool:
        """The same for a query, a key or a value."""
        return False

    def may_chain(self, producer: PlannedKernel, reader: PlannedKernel) -> bool:
        """Whether it could pay to run two kernels as one. `reader` is the first to read `producer`."""
        return False

    def takes_chain(self, func: te.PrimFunc, constant: frozenset[int]) -> bool:
        """Whether a schedule takes these several formulas. The inputs at `constant` have known values.

        The last formula is the last output. An earlier one is an output too if other kernels read it.
        """
        return False

    def takes_loop(self, func: te.PrimFunc, constant: frozenset[int]) -> bool:
        """Whether a schedule takes this loop program of all the turns of a `Loop`: see `Recurrence`."""
        return False

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
