"""Which schedule a kernel gets.

    if it is written as loops:               `loops`, or `bound` if a user has scheduled them
    if it rounds blocks by their scales:     `scaled_blocks`
    if it is a sum of products:              `product`
    if it is an attention:                   `attention`
    otherwise:                               `rows`, which leaves formulas with no long reduction to `maps`

The first that applies is taken.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from relax import dtypes, sym, te, tir
from relax.errors import CompileError
from relax.lowering import Attention, Contraction, Nest, reductions, size_of
from relax.schedule import lowered
from relax.sym import Dim
from relax.te import Array
from relax.tir.loops import without_races
from relax_target_cuda.machine import Machine
from relax_target_cuda.schedule.attention.decoding import schedule_decoding
from relax_target_cuda.schedule.attention.heads import Heads
from relax_target_cuda.schedule.attention.tiled import schedule_tiles
from relax_target_cuda.schedule.loops import schedule_loops
from relax_target_cuda.schedule.plan import Packed, Plan, at_least
from relax_target_cuda.schedule.product.contraction import schedule_contraction
from relax_target_cuda.schedule.product.planes import PackedTables
from relax_target_cuda.schedule.product.sums import SUM_TYPES
from relax_target_cuda.schedule.rows import schedule_formula
from relax_target_cuda.schedule.scaled_blocks import ScaledBlocks
from relax_target_cuda.schedule.vectors import full_width
from relax_target_cuda.statements import Scheduled


def transposed_weights(func: te.PrimFunc, constants: Mapping[int, Array]) -> frozenset[int]:
    """The positions of a product's weights that are transposed views, as those of `linear` are.

    The kernel is passed the matrix behind such a view. That layout suits a product of one row, and an
    embedding table that is also the output layer is then stored once.
    """
    output = func.outputs[0]
    if (
        func.schedule
        or func.outputs[1:]
        or not isinstance(output, te.Computed)
        or not reductions(output.body)
    ):
        return frozenset()
    return frozenset(
        position
        for position, array in constants.items()
        if array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous
    )


def schedule(
    func: te.PrimFunc, constant: frozenset[int], transposed: frozenset[int], machine: Machine
) -> tuple[Scheduled, list[int | Packed]]:
    """The kernel for calls whose inputs at the positions `constant` are known, and what to pass it."""
    is_scheduled, func = bool(func.schedule), lowered(func) if func.schedule else func
    plan, output = Plan(func, constant, machine), func.outputs[0]
    if blocks := ScaledBlocks.find(func):
        blocks.schedule(plan)
        return plan.finish("rows")
    written = set(output.loops.outputs) if isinstance(output, te.Written) else {output}
    if set(te.stages(func.outputs)) - set(func.inputs) != written:
        raise CompileError("the kernel has several stages; the pipeline needs SplitKernels")
    if isinstance(output, te.Written):
        schedule_loops(plan, output.loops.body if is_scheduled else without_races(output.loops.body))
        return plan.finish("loops")
    if isinstance(output, te.Computed) and not sym.same(output.size, 0):
        nest = Nest.of(output)
        value = functools.reduce(plan.with_transposed_input, sorted(transposed), nest.value)
        return plan.finish(_schedule_by_alignment(plan, replace(nest, value=value)))
    return plan.finish("empty")


def _schedule_by_alignment(plan: Plan, nest: Nest) -> str:
    """Write two versions of a kernel whose rows have a symbolic length. The host picks one in each call.

    The first knows that the rows are whole vectors, so all its accesses are aligned. The second takes any
    length, and must do extra work to use vectors.
    """
    tensors = [t for t in (*plan.func.inputs, *plan.func.outputs) if t.ndim and dtypes.is_float(t.dtype)]
    rows = {t.shape[-1]: t for t in tensors if isinstance(t.shape[-1], sym.Var)}
    # A purely elementwise kernel has no rows, and attention moves its vectors along features of fixed size.
    is_flat = not reductions(nest.value) and len(nest.flattened(plan.flat).merged().axes) < 2
    if not rows or is_flat or Attention.find(nest):
        return _schedule_nest(plan, nest)
    width = max(full_width(tensor.dtype) for tensor in rows.values())
    is_unaligned = at_least(sym.total(length % width for length in rows), 1)
    with plan.version(1 - is_unaligned):
        # Written as `vectors * width`, a length is a multiple of the width for all to see.
        lengths = {n: plan.size(n // width, "vectors") * width for n in rows if isinstance(n, sym.Var)}
        _schedule_nest(plan, _with_sizes(plan, nest, lengths))
    with plan.version(is_unaligned):
        return _schedule_nest(plan, nest)


def _with_sizes(plan: Plan, nest: Nest, sizes: dict[sym.Var, Dim]) -> Nest:
    """The nest with `sizes` in the place of those symbols."""
    # The shapes of tensors keep the old symbols, so their strides are written out first.
    flat = {tensor: buffer for tensor, buffer in plan.flat.items() if not plan.is_constant(tensor)}
    axes = {axis: sym.Var(axis.name, extent=sym.substitute(tir.extent_of(axis), sizes)) for axis in nest.axes}
    return nest.flattened(flat).reindexed({**sizes, **axes}, {old: (new,) for old, new in axes.items()})


def _schedule_nest(plan: Plan, nest: Nest) -> str:
    """Fill `plan`, and give the name of the schedule that did."""
    product, tables = Contraction.find(nest), PackedTables(plan)
    if product and product.node.dtype in SUM_TYPES and not sym.same(size_of(product.node.axes), 0):
        schedule_contraction(plan, product, tables)
        return "contraction"
    nest = replace(nest, value=tables.rewritten(nest.value))
    attention = Attention.find(nest)
    if attention and attention.node.dtype in SUM_TYPES and attention.product.dtype == attention.node.dtype:
        heads = Heads(plan, attention)
        has_few_queries = schedule_decoding(plan, heads)
        schedule_tiles(plan, heads, 1 - has_few_queries)
        return "attention"
    schedule_formula(plan, nest.flattened(plan.flat).merged())
    return "rows"
