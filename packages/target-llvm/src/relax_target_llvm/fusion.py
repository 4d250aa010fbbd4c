"""What the CPU adds to fusion: windows with their convolutions, rounding with its producer, recurrences."""

from __future__ import annotations

from relax import dtypes, sym, te
from relax.lowering import FusionPolicy, Kind, PlannedKernel
from relax_target_llvm.machine import Machine
from relax_target_llvm.schedule.chain import Chain
from relax_target_llvm.schedule.floats import unwidened
from relax_target_llvm.schedule.knobs import Knobs
from relax_target_llvm.schedule.narrowing import Narrowing, has_narrow_copy
from relax_target_llvm.schedule.padded import Padded
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.recurrence.products import recurrence_of

_MIN_BYTES_OF_CHAINED_IMAGE = 1 << 20
"""The smallest image that a chain keeps out of memory. One that is smaller than a large L2 stays in the cache
between two kernels anyway."""


class CPUFusion(FusionPolicy):
    """`may_chain` is a quick guess from two neighbours, and `takes_chain` asks the schedules themselves."""

    longest_chain = 3
    follows_schedules = True
    fuses_loops = True
    widens_float16 = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def feeds_contraction(self, stage: te.Computed) -> bool:
        # Widening a 16-bit float is part of loading it, as from a cache of keys and values.
        return unwidened(stage.body) is not stage.body

    feeds_attention = feeds_contraction

    def may_chain(self, producer: PlannedKernel, reader: PlannedKernel) -> bool:
        between, kinds = producer.root, (producer.kind, reader.kind)
        if max(kinds) is Kind.REDUCTION:  # a norm and its rounding
            return True
        if kinds == (Kind.CONTRACTION, Kind.MAP):  # a product and its narrow copy
            return dtypes.itemsize(reader.root.dtype) < dtypes.itemsize(between.dtype)
        if kinds == (Kind.CONTRACTION, Kind.SELECTION):  # a product and its padding
            return True
        if between.ndim == 4 and set(kinds) == {
            Kind.REDUCTION,
            Kind.CONTRACTION,
        }:  # a window and a convolution
            image_bytes = sym.product(between.shape[1:]) * dtypes.itemsize(between.dtype)
            return sym.bounds(image_bytes)[1] >= _MIN_BYTES_OF_CHAINED_IMAGE
        return False

    def takes_chain(self, func: te.PrimFunc, constant: frozenset[int]) -> bool:
        if has_narrow_copy(func) or Narrowing.find(func) or Padded.find(func):
            return True
        return bool(Chain.find(Plan(func, constant, self.machine, Knobs())))

    def takes_loop(self, func: te.PrimFunc, constant: frozenset[int]) -> bool:
        return recurrence_of(func) is not None
