"""Two formulas in one launch: a reduction over each block of a row, and the elements that depend on it.

This is how activations are rounded to 8 bits, with a scale for each block. Both the scales and the levels are
stored. In decoding, a launch takes longer to start than this work does, so one is better than two.

    a group of threads for each block:
        scale = a formula of the reduction over the block
        the group's first thread stores the scale
        for each vector of this thread: store the levels, which are a formula of the scale
"""

from __future__ import annotations

from dataclasses import dataclass

from relax import sym, te, tir
from relax.lowering import reductions, spread
from relax.sym import Dim
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.schedule.row_group import RowGroup
from relax_target_cuda.schedule.rows import launch_groups, row_reductions


@dataclass(frozen=True)
class ScaledBlocks:
    """`level` is the element of `levels` at `place`, for the axes of `scales` and `within`, the block's own.

    It reads the block's scale from the register `scale`.
    """

    scales: te.Computed
    within: sym.Var
    scale: tir.Register
    place: tir.Expr
    level: tir.Expr

    @staticmethod
    def find(func: te.PrimFunc) -> ScaledBlocks | None:
        """None unless `func` is these two formulas, and whole blocks make up each row."""
        if len(func.outputs) != 2 or set(te.stages(func.outputs)) - set(func.inputs) != set(func.outputs):
            return None
        scales, levels = func.outputs
        if not isinstance(scales, te.Computed) or not isinstance(levels, te.Computed):
            return None
        have_same_rows = all(map(sym.same, scales.shape[:-1], levels.shape[:-1]))
        if not 0 < scales.ndim == levels.ndim or not have_same_rows or reductions(levels.body):
            return None
        found = reductions(scales.body)
        size = sym.exact_quotient(levels.shape[-1], scales.shape[-1])
        if size is None or len(found) != 1 or not row_reductions(scales.body):
            return None
        # A quantised constant would have to be read in its new layout, as only the other schedules do.
        is_decoded = any(isinstance(node, tir.Decoded) for node in tir.nodes(scales.body, levels.body))
        if is_decoded or not sym.same(found[0].dims[-1], size) or len(found[0].axes) != 1:
            return None
        within, scale = sym.Var("within", extent=size), tir.Register("scale", scales.dtype)
        *row, block = (0 if sym.same(axis.extent, 1) else axis for axis in scales.axes)
        indices = (*row, block * size + within)
        level = tir.substitute(levels.at(indices), {scales[(*row, block)]: scale})
        if scales in level.reads:  # it reads the scale of another block
            return None
        return ScaledBlocks(scales, within, scale, tir.Load.make(levels, indices), level)

    def schedule(self, plan: Plan) -> None:
        scales = self.scales

        def write(group: RowGroup, number: Dim, exists: sym.Truth) -> None:
            block, indices = group.block, spread(scales.axes, number)
            at = tir.Rewriter(indices)
            formula = at(plan.flattened(scales.body))
            (node,) = reductions(formula)
            scale = block.declare(tir.substitute(formula, {node: group.reduce(node)}), "scale")
            with block.only_if(exists):
                with block.only_if(sym.equal(group.member, 0)):
                    block.store(plan.flat[scales], number, scale)
                at = tir.Rewriter({**indices, self.scale: scale})
                group.store((self.within,), at(plan.flattened(self.place)), at(plan.flattened(self.level)))

        launch_groups(plan, scales.size, [tir.extent_of(self.within)], write)
