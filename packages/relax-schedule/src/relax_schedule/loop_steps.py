"""The steps that rearrange loops or mark them. Each checks all that it needs before it changes anything."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from relax import sym, tir
from relax.errors import ScheduleError
from relax_schedule.tree import (
    Block,
    Loop,
    Tree,
    blocks_in,
    bounds_of,
    is_vector_mark,
    loops_in,
    nested,
    walk,
)


def _require_unmarked(loop: Loop) -> None:
    if loop.mark:
        raise ScheduleError(f"{loop} is marked '{loop.mark}' already; split and fuse first, and mark it once")


def start_loops(tree: Tree, block: Block, order: tuple[int | None, ...]) -> bool:
    """Give `block` a loop for each entry of `order`, as in `PrimFunc.loop_orders`. True if that is new."""
    axes = (*block.axes, *block.reduced)
    if order == (block.loop_order or tuple(range(len(axes)))):
        return False
    own = tree.own_loops(block)
    are_first_loops = len(own) == len(axes) and all(
        block.binding[x] is loop.var for x, loop in zip(axes, own)
    )
    if not are_first_loops or list(walk(tree.roots[tree.position(block) :][:1])) != [*own, block]:
        raise ScheduleError(f"{block} has been scheduled already")
    # Only a dimension of one element can do without a loop.
    needed = [
        at for at, loop in enumerate(own) if at in order or loop.reduces or not sym.same(loop.extent, 1)
    ]
    if Counter(at for at in order if at is not None) != Counter(needed):
        raise ScheduleError(f"{list(order)} is no order of the {len(axes)} axes of {block}")
    loops = [Loop(sym.Var("unit", extent=1), block) if at is None else own[at] for at in order]
    tree.substitute(block, {loop.var: 0 for loop in own if loop not in loops})
    position = tree.position(block)
    tree.roots[position : position + 1] = nested(loops, block)
    block.loop_order = order
    return True


def split(tree: Tree, loop: Loop, factors: Sequence[int | None]) -> list[Loop]:
    """`for i` becomes `for i_0, i_1`, with `i_0 * n + i_1` for `i`. A condition guards the end."""
    _require_unmarked(loop)
    known = [factor for factor in factors if factor is not None]
    if not factors or len(factors) - len(known) > 1 or any(type(f) is not int or f < 1 for f in known):
        raise ScheduleError(f"the factors are positive integers, of which one may be None: {factors}")
    covered = sym.product(known)
    if len(known) == len(factors) and not sym.nonnegative(covered - loop.extent):
        raise ScheduleError(f"the factors {factors} may not cover the {loop.extent} iterations of {loop}")
    extents = [sym.ceildiv(loop.extent, covered) if factor is None else factor for factor in factors]
    parts = [
        Loop(sym.Var(f"{loop.var.name}_{position}", extent=extent), loop.owner, loop.reduces)
        for position, extent in enumerate(extents)
    ]
    index = sym.ravel([part.var for part in parts], extents)
    tree.substitute(loop, {loop.var: index}, *bounds_of(index, loop.extent))
    tree.replace(loop, *nested(parts, *loop.body))
    return parts


def fuse(tree: Tree, loops: Sequence[Loop]) -> Loop:
    """`for i, j` becomes `for i_j`, with `i_j // n` for `i` and `i_j % n` for `j`."""
    if not loops:
        raise ScheduleError("it needs at least one loop")
    for outer, inner in pairwise(loops):
        if outer.body != [inner]:
            raise ScheduleError(f"{inner} must be all that stands directly inside {outer}")
    # A loop over one element can join a reduction, since its index is always 0.
    units = [loop for loop in loops if not loop.reduces and sym.same(loop.extent, 1)]
    for outer, inner in pairwise(loop for loop in loops if loop not in units):
        if outer.reduces != inner.reduces:
            raise ScheduleError(f"of {outer} and {inner}, only one runs over a reduction")
    for loop in loops:
        _require_unmarked(loop)
    first, extents = loops[0], [loop.extent for loop in loops]
    var = sym.Var("_".join(loop.var.name for loop in loops), extent=sym.product(extents))
    indices = {
        loop.var: 0 if loop in units else index for loop, index in zip(loops, sym.unravel(var, extents))
    }
    tree.substitute(first, indices)
    fused = Loop(var, first.owner, any(loop.reduces for loop in loops), body=loops[-1].body)
    tree.replace(first, fused)
    return fused


def reorder(tree: Tree, loops: Sequence[Loop]) -> None:
    """The `loops` take each other's places, and any loops between them stay where they are."""
    if len(set(loops)) < len(loops):
        raise ScheduleError("a loop is given twice")
    if not loops:
        return
    path = max(([*tree.around(loop), loop] for loop in loops), key=len)
    if not set(loops) <= set(path):
        raise ScheduleError("the loops do not stand inside each other")
    chain = path[min(map(path.index, loops)) :]  # from the outermost of the loops to the innermost
    for outer in chain[:-1]:
        if len(outer.body) > 1:
            raise ScheduleError(
                f"another block stands between the loops, in {outer}; reorder before that step"
            )
    order, body = iter(loops), chain[-1].body
    siblings = tree.siblings(chain[0])
    position = siblings.index(chain[0])
    siblings[position : position + 1] = nested([next(order) if x in loops else x for x in chain], *body)


def mark(tree: Tree, loop: Loop, kind: str) -> None:
    """Annotate a loop. By the tree's invariants, only the iterations of a reduction depend on each other."""
    if loop.mark == kind:  # as when the loops that start a reduction have inherited the mark
        return
    _require_unmarked(loop)
    if kind == "unroll":
        if not isinstance(loop.extent, int):
            raise ScheduleError(f"{loop} has the symbolic length {loop.extent}; split it first")
    elif loop.reduces:
        raise ScheduleError(
            f"each iteration of {loop} reads what the one before wrote to '{loop.owner.name}'; "
            "rfactor gives them results of their own"
        )
    others = [*tree.around(loop), *loops_in(*loop.body)]
    if is_vector_mark(kind):
        if any(other.is_vector for other in others):
            raise ScheduleError(f"another loop around or inside {loop} is vectorised already")
        for block in blocks_in(loop):
            starts_own_reduction = block.role == "init" and block.buffer is loop.owner.target
            if block is not loop.owner and not starts_own_reduction:
                raise ScheduleError(f"{block} is computed inside {loop}")
    if kind.startswith("blockIdx") and any(other.mark == kind for other in others):
        raise ScheduleError(f"another loop around or inside {loop} is bound to {kind} already")
    loop.mark = kind


def tensorize(tree: Tree, loop: Loop, instruction: str) -> None:
    """Only the form of the loops is checked here. The target knows the instruction's types and depth."""
    block, inner = loop.owner, list(walk(loop.body))
    if block.op != "sum" or not isinstance(block.value, tir.Prim) or block.value.op != "mul":
        raise ScheduleError(f"{block} is no sum of products")
    if len(inner) > 2 or not all(isinstance(each, Loop) and each.reduces for each in inner[:-1]):
        raise ScheduleError(f"{loop} must be the innermost but for one loop over the instruction's depth")
    mark(tree, loop, tir.TENSORIZED + instruction)
