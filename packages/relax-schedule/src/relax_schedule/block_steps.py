"""The steps that add, move or remove blocks. Each checks all that it needs before it changes anything."""

from __future__ import annotations

from dataclasses import replace

from relax import sym, tir
from relax.errors import ScheduleError
from relax.tir.loops import Range, box_of, range_of
from relax_schedule.tree import (
    Block,
    Loop,
    Node,
    Tree,
    blocks_in,
    bounds_of,
    loops_in,
    mirrored,
    nest_for,
    nested,
)

_SCOPES = ("global", "local", "shared", "shared.dyn")
"""TVM's "shared.dyn" is "shared" here: the target decides how shared memory is allocated."""


def _require_undivided(block: Block) -> None:
    if block.role == "init" or block.is_decomposed:
        raise ScheduleError(
            f"{block} is part of a decomposed reduction; make decompose_reduction the later step"
        )


def _require_alone(tree: Tree, block: Block, but: Block | None = None) -> None:
    """`block` can leave its place only if none of its producers and consumers shares a loop with it.

    A block that is computed on demand may leave its consumers, since it holds nothing that they still need.
    """
    _require_undivided(block)
    partners = [*tree.producers(block), *(tree.consumers(block) if block.role == "whole" else ())]
    for other in partners:
        if other is not but and tree.position(other) == tree.position(block):
            raise ScheduleError(
                f"{block} shares loops with {other}; place the one that reads the other first"
            )


def _require_scratch(tree: Tree, block: Block) -> None:
    if block.buffer in tree.func.outputs:
        raise ScheduleError(
            f"{block} is an output, so all of it must be stored; cache_write gives it a stage"
        )


def _require_room(tree: Tree, block: Block, loop: Loop) -> None:
    if loop.owner is block:
        raise ScheduleError(f"{loop} is one of the block's own")
    for each in (*tree.around(loop), loop):
        if each.is_vector:
            raise ScheduleError(f"{each} is vectorised, so no other block can stand in it")


def _copying_block(source: tir.Buffer, into: tir.Buffer, name: str, scope: str) -> Block:
    axes = tir.loop_vars(source.shape, "ax")
    return Block(name, into, axes, source[axes], scope=scope)


def _new_cache(buffer: tir.Buffer, scope: str) -> tuple[tir.Buffer, str]:
    """A buffer for a copy of `buffer`, and its scope."""
    if scope not in _SCOPES:
        raise ScheduleError(f"the scope is one of {', '.join(_SCOPES)}, not {scope!r}")
    return tir.Buffer(buffer.shape, buffer.dtype, f"{buffer.name}_{scope}"), scope.removesuffix(".dyn")


def _read_buffer(block: Block, index: int) -> tir.Buffer:
    reads = block.reads()
    if type(index) is not int or not 0 <= index < len(reads):
        listed = ", ".join(f"{position}: {buffer.name}" for position, buffer in enumerate(reads))
        raise ScheduleError(f"{block} reads no buffer {index!r}. It reads {listed or 'none'}")
    return reads[index]


def cache_read(tree: Tree, block: Block, index: int, scope: str) -> Block:
    """A new nest just before that of `block` copies the whole operand. `compute_at` can then shrink it."""
    source, position = _read_buffer(block, index), tree.position(block)
    for producer in tree.producers(block):
        if producer.buffer is source and tree.position(producer) == position:
            raise ScheduleError(f"{block} shares loops with {producer}; make cache_read the earlier step")
    cache, scope = _new_cache(source, scope)
    copy = _copying_block(source, cache, cache.name, scope)
    block.rewrite(tir.Rewriter(buffers={source: cache}))
    tree.roots[position:position] = nest_for(copy)
    tree.made.append(copy)
    return copy


def cache_write(tree: Tree, block: Block, scope: str) -> Block:
    """`block` writes a new buffer, and a new nest just after its own copies that to the old one."""
    _require_undivided(block)
    position = tree.position(block)
    for consumer in tree.consumers(block):
        if tree.position(consumer) == position:
            raise ScheduleError(f"{block} shares loops with {consumer}; make cache_write the earlier step")
    cache, scope = _new_cache(block.buffer, scope)
    copy = _copying_block(cache, block.buffer, cache.name, block.scope)
    copy.layout = block.layout
    block.buffer, block.scope, block.layout = cache, scope, None
    tree.roots[position + 1 : position + 1] = nest_for(copy)
    tree.made.append(copy)
    return copy


def compute_at(tree: Tree, block: Block, loop: Loop, keeps_unit_loops: bool) -> None:
    """Move `block` into `loop`, where it computes the box around all that one iteration reads of it."""
    _require_scratch(tree, block)
    _require_alone(tree, block)
    _require_room(tree, block, loop)
    consumers, path = tree.consumers(block), [*tree.around(loop), loop]
    for consumer in consumers:
        if consumer not in blocks_in(loop):
            raise ScheduleError(f"{consumer} reads {block} too, and does not stand inside {loop}")
        reads_in_epilogue = consumer.epilogue is not None and block.buffer in consumer.epilogue.reads
        if reads_in_epilogue and any(each.reduces and each.owner is consumer for each in path):
            raise ScheduleError(f"{consumer} reads {block} after its reduction, of which {loop} is a part")
    # The box covers the indices that are read while the loops in `moving` run, and the others stand still.
    moving = {each.var for each in loops_in(*loop.body)}
    if block.scope == "shared":  # it serves all the threads of a GPU's block at once
        moving |= {each.var for each in path if each.mark.startswith("threadIdx")}
    reads = [
        [tir.Rewriter(consumer.binding).dim(index) for index in load.dims]
        for consumer in consumers
        for load in consumer.loads()
        if load.buffer is block.buffer
    ]
    box = box_of(reads, block.buffer.shape, moving)
    tree.remove(block)
    first_reader = next(at for at, node in enumerate(loop.body) if set(blocks_in(node)) & set(consumers))
    loop.body[first_reader:first_reader] = nest_for(block, box, keeps_unit_loops)
    block.role = "on demand"


def _axes_read(block: Block, producer: Block) -> tuple[sym.Var, ...]:
    """The axes with which `block` reads `producer`. It must read it once, as in `A[j, i]`, and all of it."""
    loads = [load for load in block.loads() if load.buffer is producer.buffer]
    axes = tuple(axis for index in loads[0].dims for axis in (*block.axes, *block.reduced) if axis is index)
    are_distinct_axes = len(set(axes)) == len(loads[0].dims)
    if len(loads) > 1 or not are_distinct_axes or tuple(map(tir.extent_of, axes)) != producer.buffer.shape:
        raise ScheduleError(f"{block} must read {producer} element by element, but it reads {loads[-1]}")
    return axes


def _require_can_join(tree: Tree, block: Block, producer: Block) -> None:
    """`block` is about to move up into the nest of `producer`."""
    for each in (block, producer):
        if each.role == "on demand":
            raise ScheduleError(f"compute_at has placed {each} already")
    _require_alone(tree, block, but=producer)
    for other in tree.producers(block):
        if other is not producer and tree.position(other) >= tree.position(producer):
            raise ScheduleError(f"{block} also reads {other}, which is not finished by then")


def _finished_box(producer: Block, inner: list[Loop]) -> list[Range] | None:
    """The elements that the loops `inner` of `producer` finish, if they are exactly a box."""
    moving = {loop.var for loop in inner if not loop.reduces}
    box = [part for index in producer.indices if (part := range_of(index, moving)) is not None]
    # No iteration may be skipped, but at the buffer's ends, and the box must have no element left over.
    ends = {test for pair in zip(producer.indices, producer.buffer.shape) for test in bounds_of(*pair)}
    skips_none = all(test in ends or test.vars.isdisjoint(moving) for test in producer.conditions)
    is_dense = sym.same(sym.product(part.width + 1 for part in box), sym.product(map(tir.extent_of, moving)))
    return box if len(box) == len(producer.axes) and skips_none and is_dense else None


def reverse_compute_at(tree: Tree, block: Block, loop: Loop, keeps_unit_loops: bool) -> None:
    """Move `block` to the end of `loop`, where it computes the part whose operand is then finished."""
    _require_room(tree, block, loop)
    producers = [producer for producer in tree.producers(block) if producer in blocks_in(loop)]
    if not producers:
        raise ScheduleError(f"{block} reads nothing that is computed inside {loop}")
    producer, path = producers[0], [*tree.around(loop), loop]
    _require_can_join(tree, block, producer)
    axes = _axes_read(block, producer)
    for each in path:
        if each.reduces:
            raise ScheduleError(f"the elements of {producer} are not finished until {each} has ended")
    inner = tree.around(producer)[len(path) :]
    box = _finished_box(producer, inner)
    # As after rfactor, the block may reduce over the producer. Each iteration must then finish all the terms.
    for position, axis in enumerate(axes):
        is_whole = box is not None and all(map(sym.same, box[position], (0, tir.extent_of(axis) - 1)))
        if axis in block.reduced and not is_whole:
            raise ScheduleError(f"an iteration of {loop} finishes only some of the terms of {block}")
    tree.remove(block)
    if box is None:
        loop.body += _nest_like_producer(block, axes, producer, inner)
        return
    finished = dict(zip(axes, box))
    ranges = [finished.get(axis, Range(0, tir.extent_of(axis) - 1)) for axis in block.axes]
    loop.body += nest_for(block, ranges, keeps_unit_loops)
    # An iteration that the producer skips as a whole finishes nothing.
    inner_vars = {each.var for each in inner}
    skipping = [test for test in producer.conditions if test.vars.isdisjoint(inner_vars)]
    block.conditions = list(dict.fromkeys([*block.conditions, *skipping]))


def _nest_like_producer(
    block: Block, axes: tuple[sym.Var, ...], producer: Block, inner: list[Loop]
) -> list[Node]:
    """Loops around `block` for when the finished elements are no box, as when they lie at a stride.

    The `axes` that read the producer get copies of its loops `inner`, and the others get new loops.
    """
    stand_in = replace(block, axes=axes)
    copies = loops_in(*mirrored(producer, inner, stand_in))
    loops = [Loop(copy.var, block) for copy in copies]  # without the producer's marks
    block.binding, block.conditions = stand_in.binding, stand_in.conditions
    for position, axis in enumerate((*block.axes, *block.reduced)):
        if axis not in block.binding:
            loops.append(Loop(sym.Var(axis.name, extent=axis.extent), block, position >= len(block.axes)))
            block.binding[axis] = loops[-1].var
    return nested(loops, block)


def _require_no_reduction(block: Block) -> None:
    if block.op:
        raise ScheduleError(f"{block} is a reduction")


def compute_inline(tree: Tree, block: Block) -> None:
    _require_scratch(tree, block)
    _require_alone(tree, block)
    _require_no_reduction(block)
    tree.inline(block)


def reverse_compute_inline(tree: Tree, block: Block) -> None:
    """The producer takes over the formula and the buffer of `block`. After a reduction it is the epilogue."""
    _require_no_reduction(block)
    if not (producers := tree.producers(block)):
        raise ScheduleError(f"{block} reads no other block")
    producer = producers[-1]
    _require_scratch(tree, producer)
    _require_undivided(producer)
    _require_can_join(tree, block, producer)
    axes = _axes_read(block, producer)
    if tree.consumers(producer) != [block] or list(map(id, axes)) != list(map(id, block.axes)):
        raise ScheduleError(f"{block} must be the only reader of {producer}, and have the same axes")
    if producer.op and producer.partial is None:
        producer.partial, producer.epilogue = producer.buffer, producer.buffer[producer.axes]
    element = producer.value if producer.epilogue is None else producer.epilogue
    value = tir.substitute(block.value, {**dict(zip(axes, producer.axes)), producer.buffer[axes]: element})
    tree.remove(block)
    if producer.op:
        producer.epilogue = value
    else:
        producer.value = value
    producer.buffer, producer.scope, producer.layout = block.buffer, block.scope, block.layout


def start_reduction(tree: Tree, block: Block, node: Node) -> Block:
    """Put a block before `node` that gives each element which `node` reduces into its first value."""
    assert block.op
    init = Block(f"{block.name}_init", block.target, block.axes, tir.identity(block.op, block.target.dtype))
    init.role, block.is_decomposed = "init", True
    loops_from_node_on = tree.around(block)[len(tree.around(node)) :]
    tree.replace(node, *mirrored(block, loops_from_node_on, init), node)
    return init


def decompose_reduction(tree: Tree, block: Block, loop: Loop) -> Block:
    _require_undivided(block)
    if not block.op:
        raise ScheduleError(f"{block} is no reduction")
    if loop.owner is not block or any(each.reduces and each.owner is block for each in tree.around(loop)):
        raise ScheduleError(f"{loop} must be a loop of {block} that stands inside none of its reduction")
    if any(each.is_tensorized for each in tree.around(loop)):
        raise ScheduleError(f"{loop} is part of a matrix instruction")
    tree.made.append(init := start_reduction(tree, block, loop))
    return init


def rfactor(tree: Tree, loop: Loop, position: int) -> Block:
    """Cut a reduction in two, so that the iterations of `loop` no longer depend on each other.

    for i, ko, ki:                         for i, ko, ki:                 the new block, in the old loops
        C[i] += A[i, ko, ki]       ->          C_rf[ko, i] += A[i, ko, ki]
                                           for i, ko:                     the old block, in new loops
                                               C[i] += C_rf[ko, i]
    """
    block = loop.owner
    if not loop.reduces or not block.op:
        raise ScheduleError(f"{loop} runs over no reduction")
    _require_alone(tree, block)
    loops, rank = tree.own_loops(block), len(block.axes)
    if loops != tree.around(block) or block.role != "whole" or any(each.is_vector for each in loops):
        raise ScheduleError(f"{block} is placed or vectorised already; make rfactor the earlier step")
    if type(position) is not int or not -rank - 1 <= position <= rank:
        raise ScheduleError(f"factor_axis must lie between {-rank - 1} and {rank}, not {position!r}")
    partial = _partial_reduction(block, loops, loop, position % (rank + 1))
    after = tree.position(block) + 1
    tree.replace(block, partial)
    loop.reduces = False
    for each in loops:
        each.owner = partial
    block.value, block.reduced = partial.buffer[partial.axes], (partial.axes[position % (rank + 1)],)
    tree.roots[after:after] = nest_for(block)
    tree.made.append(partial)
    return partial


def _partial_reduction(block: Block, loops: list[Loop], factored: Loop, position: int) -> Block:
    """The new block of `rfactor`, which has an axis at `position` for the loop `factored`."""
    assert block.op
    # Each loop over the reduction, however it was split or fused, becomes an axis of its own.
    axis_of = {each.var: sym.Var(each.var.name, extent=each.extent) for each in loops if each.reduces}
    on_axes, new_axis = tir.Rewriter(axis_of), axis_of[factored.var]
    term = tir.substitute(block.value, {axis: on_axes.dim(block.binding[axis]) for axis in block.reduced})
    # The terms past the end of a split become the identity, so that every partial result is written.
    if exists := [on_axes(test) for test in block.conditions if not test.vars.isdisjoint(axis_of)]:
        term = tir.if_then_else(tir.all(*exists), term, tir.identity(block.op, term.dtype))
    axes = (*block.axes[:position], new_axis, *block.axes[position:])
    buffer = tir.Buffer(list(map(tir.extent_of, axes)), term.dtype, f"{block.name}_rf")
    reduced = tuple(axis for axis in axis_of.values() if axis is not new_axis)
    partial = Block(buffer.name, buffer, axes, term, block.op if reduced else None, reduced)
    partial.binding = dict(zip(block.axes, block.indices)) | {axis: var for var, axis in axis_of.items()}
    partial.conditions = [test for test in block.conditions if test.vars.isdisjoint(axis_of)]
    return partial


def transform_layout(tree: Tree, block: Block, kind: str, index: int, order: tuple[int, ...]) -> None:
    """Only the order is noted here. `writing` applies it when it gives the buffer its memory."""
    buffer = _read_buffer(block, index) if kind == "read" else block.buffer
    writers = [each for each in tree.blocks() if each.buffer is buffer and each.role != "init"]
    if not writers or buffer in tree.func.outputs:
        raise ScheduleError(f"the caller decides the layout of '{buffer.name}'; change that of a cached copy")
    if sorted(order) != list(range(buffer.ndim)):
        raise ScheduleError(f"the layout must be an order of the {buffer.ndim} indices of '{buffer.name}'")
    before = writers[0].layout or range(buffer.ndim)
    writers[0].layout = tuple(before[axis] for axis in order)
