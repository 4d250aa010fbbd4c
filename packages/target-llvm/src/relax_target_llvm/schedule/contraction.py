"""Matmul, and convolution as a matmul whose rows are read where they lie."""

from __future__ import annotations

from dataclasses import replace

from relax import sym, tir
from relax.lowering.nest import Contraction, Nest, size_of, spread
from relax.sym import Dim
from relax_target_llvm.schedule.microkernel import Tile
from relax_target_llvm.schedule.packing import packed_operand
from relax_target_llvm.schedule.plan import Plan
from relax_target_llvm.schedule.product import Epilogue, Product, Rows, chunk_depth
from relax_target_llvm.schedule.rows import schedule_rows

DTYPES = ("float32", "float64", "int32")


def rows_in_place(a: tir.Expr, axes: tuple[sym.Var, ...], chunk: int, packing: int = 1) -> Rows | None:
    """The flattened operand `a` as the tile can read it, `packing` elements a step, if it can."""
    if not isinstance(a, tir.Load) or tir.FROM_DATA in a.vars:
        return None
    levels: list[tuple[Dim, Dim]] = [(1, 1)]
    for axis in reversed(axes):
        stride, (extent, inner) = sym.stride_of(a.offset, axis), levels[-1]
        if stride is None or not tir.is_size(stride):
            return None
        if sym.same(stride, extent * inner):
            levels[-1] = (extent * tir.extent_of(axis), inner)
        else:
            levels.append((tir.extent_of(axis), stride))
    place = tir.substitute(a, dict.fromkeys(axes, 0))
    assert isinstance(place, tir.Load)
    (depth, _), *others = levels
    if sym.same(depth, 1) or not all(
        sym.same(size % packing, 0) for size in (depth, place.offset, *(s for _, s in others))
    ):
        return None
    depth, others = depth // packing, [(extent, stride // packing) for extent, stride in others]
    if others and sym.bounds(depth * others[0][0])[1] <= chunk and sym.nonnegative(others[0][1]):
        return Rows(place, depth, *others[0], tuple(reversed(others[1:])))
    return Rows(place, depth, outer=tuple(reversed(others)))


def rows_copied(plan: Plan, contraction: Contraction, a: tir.Expr, packing: int = 1) -> Rows:
    """Copy the flattened operand `a` so that its rows are adjacent, each in whole steps of `packing`."""
    outer, inner = (*contraction.batch, *contraction.rows), contraction.node.axes
    steps = sym.ceildiv(size_of(inner), packing)
    copy = plan.scratch([size_of(outer) * steps * packing], a.dtype, "rows")
    start = sym.ravel(outer, [tir.extent_of(axis) for axis in outer]) * steps * packing
    place = tir.Load.make(copy, (start + sym.ravel(inner, contraction.node.dims),))
    schedule_rows(plan, Nest((*outer, *inner), place, a))
    return Rows(tir.Load.make(copy, (start,)), steps)


def product_of(
    plan: Plan, contraction: Contraction, tile: Tile, rows: Rows, packed: tir.Buffer, value: tir.Expr
) -> Product:
    """The product that stores `value`, a flattened expression of `contraction.total`."""
    # One index for each group of axes. Offsets that walk a group in order become linear in it.
    groups = (contraction.batch, contraction.rows, contraction.columns)
    group, m, n = flat = [sym.Var(name, extent=size_of(axes)) for name, axes in zip("gmn", groups)]
    joined = tir.Rewriter(
        {axis: i for axes, var in zip(groups, flat) for axis, i in spread(axes, var).items()}
    )
    source, place = joined(rows.place), joined(plan.flatten(contraction.nest.place))
    assert isinstance(source, tir.Load)
    epilogue = Epilogue(group, m, n, contraction.total, place, joined(value))
    return Product(tile, replace(rows, place=source), packed, epilogue)


def schedule_contraction(plan: Plan, contraction: Contraction, stored: str | None = None) -> None:
    """`stored` is a narrower type that the second operand is known to fit."""
    tile = Tile.choose(plan, size_of(contraction.columns), contraction.node.dtype, stored)
    packed, a = packed_operand(plan, contraction, tile), plan.flatten(contraction.a)
    rows = rows_in_place(a, contraction.node.axes, chunk_depth(plan, tile)) or rows_copied(
        plan, contraction, a
    )
    product_of(plan, contraction, tile, rows, packed, plan.flatten(contraction.epilogue)).write(plan)
