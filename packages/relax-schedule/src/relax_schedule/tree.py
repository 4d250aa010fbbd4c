"""A kernel while it is scheduled: a tree of loops, whose leaves are its formulas, the *blocks*.

Every step keeps three things true, and together they keep the result:

- A block's loops visit each element of its buffer once, and each term of that element's reduction once.
- A block that `compute_at` put into a loop is the exception. It computes, in each iteration, all that the
  iteration reads of it, and into memory that is the iteration's own.
- What a block reads is finished before it starts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from relax import sym, te, tir
from relax.errors import ScheduleError
from relax.plugins import suggestion
from relax.sym import Dim
from relax.te import in_reading_order
from relax.tir import unconditional_nodes
from relax.tir.loops import Range


@dataclass(eq=False, repr=False)
class Block:
    """The formula `buffer[axes] = value`. With an `op`, the values are combined over the axes `reduced`."""

    name: str
    buffer: tir.Buffer
    axes: tuple[sym.Var, ...]
    value: tir.Expr
    op: str | None = None
    reduced: tuple[sym.Var, ...] = ()
    partial: tir.Buffer | None = None
    """Where the reduction is kept, unless it is the element itself. `epilogue` makes the element of it."""
    epilogue: tir.Expr | None = None
    binding: dict[sym.Var, Dim] = field(default_factory=dict)
    """The value of each axis, in terms of the loops around the block."""
    conditions: list[tir.Expr] = field(default_factory=list)
    """These leave out the iterations that lie beyond the axes' ends."""
    role: Literal["whole", "on demand", "init"] = "whole"
    """Whether it computes its whole buffer, or only what the loop around reads, or starts a reduction."""
    is_decomposed: bool = False
    """Whether a block of its own starts the reduction."""
    scope: str = "global"
    """Where its buffer lies. Only "shared" changes anything: it serves all threads of a GPU's block."""
    layout: tuple[int, ...] | None = None
    """The order in which the buffer's dimensions lie in memory."""
    loop_order: tuple[int | None, ...] | None = None
    """The axes of its first loops, if `start_loops` has chosen them."""

    @property
    def name_hint(self) -> str:
        """TVM's spelling of `name`."""
        return self.name

    @property
    def target(self) -> tir.Buffer:
        """The buffer that `value` is stored in, or combined into."""
        return self.partial or self.buffer

    @property
    def indices(self) -> tuple[Dim, ...]:
        """The element that the block writes, in terms of the loops around it."""
        return tuple(self.binding[axis] for axis in self.axes)

    def loads(self) -> list[tir.Load]:
        """What the formula reads, in the order of its text."""
        nodes = tir.nodes(self.value, *([] if self.epilogue is None else [self.epilogue]))
        return [node for node in nodes if isinstance(node, tir.Load) and node.buffer is not self.partial]

    def reads(self) -> list[tir.Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads()))

    def rewrite(self, rewriter: tir.Rewriter) -> None:
        self.value = rewriter(self.value)
        self.epilogue = None if self.epilogue is None else rewriter(self.epilogue)

    def __repr__(self) -> str:
        return f"the block '{self.name}'"


@dataclass(eq=False, repr=False)
class Loop:
    """A loop over the elements of `owner`, or one that `reduces` over the terms of each."""

    var: sym.Var
    owner: Block
    reduces: bool = False
    mark: str = ""
    """Its annotation: "parallel", or a mark of `tir.For` such as "unroll" or "threadIdx.x"."""
    body: list[Node] = field(default_factory=list)

    @property
    def extent(self) -> Dim:
        return tir.extent_of(self.var)

    @property
    def is_tensorized(self) -> bool:
        return self.mark.startswith(tir.TENSORIZED)

    @property
    def is_vector(self) -> bool:
        return is_vector_mark(self.mark)

    def __repr__(self) -> str:
        return f"the loop {self.var.name}"


class Root:
    """What TVM calls the root block: the whole kernel, whose children are its blocks."""


Node: TypeAlias = Block | Loop


def is_vector_mark(mark: str) -> bool:
    """Whether the iterations of a loop with this mark become the lanes of a vector."""
    return mark == "vectorized" or mark.startswith(tir.TENSORIZED)


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def blocks_in(*nodes: Node) -> list[Block]:
    return [node for node in walk(nodes) if isinstance(node, Block)]


def loops_in(*nodes: Node) -> list[Loop]:
    return [node for node in walk(nodes) if isinstance(node, Loop)]


def nested(loops: Sequence[Loop], *body: Node) -> list[Node]:
    """Put each of `loops` into the one before, and `body` into the last."""
    inner = list(body)
    for loop in reversed(loops):
        loop.body, inner = inner, [loop]
    return inner


def nest_for(block: Block, box: Sequence[Range] | None = None, keeps_unit_loops: bool = True) -> list[Node]:
    """New loops around `block`: over all its elements or those in `box`, and then over its reduction.

    Without `keeps_unit_loops`, an axis of which the box holds one element gets no loop.
    """
    block.binding, block.conditions, loops = {}, [], []
    for position, axis in enumerate((*block.axes, *block.reduced)):
        size, reduces = tir.extent_of(axis), position >= len(block.axes)
        start, width = (0, size - 1) if box is None or reduces else box[position]
        block.binding[axis] = start
        if reduces or keeps_unit_loops or not sym.same(width, 0):
            loops.append(Loop(sym.Var(axis.name, extent=width + 1), block, reduces))
            block.binding[axis] += loops[-1].var
        block.conditions += bounds_of(block.binding[axis], size)  # a box may reach past the buffer's ends
    return nested(loops, block)


def bounds_of(index: Dim, size: Dim) -> list[tir.Expr]:
    """The conditions for `0 <= index < size`, without those that always hold."""
    tests = tir.Compare.make("<", -index - 1), tir.Compare.make("<", index - size)  # each compares with 0
    return [test for test in tests if test is not tir.const(True)]


def mirrored(block: Block, loops: Sequence[Loop], twin: Block) -> list[Node]:
    """New loops around `twin`, which visit the elements that these `loops` of `block` do.

    The two blocks have the same axes. The loops over the reduction of `block` are left out.
    """
    copies: dict[sym.Var, Loop] = {}
    for loop in loops:
        if not loop.reduces:
            mark = "vectorized" if loop.is_vector else loop.mark  # the twin has no product to tensorize
            copies[loop.var] = Loop(sym.Var(loop.var.name, extent=loop.extent), twin, mark=mark)
    terms = {loop.var for loop in loops if loop.reduces}
    rewriter = tir.Rewriter({var: copy.var for var, copy in copies.items()})
    twin.binding = {axis: rewriter.dim(index) for axis, index in zip(twin.axes, block.indices)}
    twin.conditions = [rewriter(cond) for cond in block.conditions if cond.vars.isdisjoint(terms)]
    return nested(list(copies.values()), twin)


def _block_of(stage: te.Tensor) -> Block:
    if not isinstance(stage, te.Computed):
        raise ScheduleError(
            f"'{stage.name}' is written as loops, and only formulas can be scheduled; "
            "annotate those loops with T.parallel, T.vectorized or T.unroll"
        )
    block = Block(stage.name, stage, stage.axes, stage.body)
    found = [node for node in tir.nodes(stage.body) if isinstance(node, tir.Reduce)]
    if not found:
        return block
    node = found[0]
    is_plain = len(found) == len(node.args) == 1 and all(map(tir.is_size, node.dims))
    if not is_plain or node not in set(unconditional_nodes(stage.body)):
        raise ScheduleError(
            f"'{stage.name}' can be scheduled only if it has one plain reduction, of the same length "
            "for all elements and under no condition; give each reduction a stage of its own"
        )
    block.value, block.op, block.reduced = node.args[0], node.op, node.axes
    if stage.body is not node:  # the formula does more with the reduction's result, as a mean divides it
        block.partial = tir.Buffer(stage.shape, node.dtype, f"{stage.name}_{node.op}")
        block.epilogue = tir.substitute(stage.body, {node: block.partial[stage.axes]})
    return block


class Tree:
    """The loops and blocks of `func`. At first, each of its stages has a nest of loops to itself."""

    def __init__(self, func: te.PrimFunc) -> None:
        self.func, self.root = func, Root()
        stages = [stage for stage in in_reading_order(func.outputs) if stage not in func.inputs]
        self.made = list(map(_block_of, stages))
        """All the blocks that there have been. A trace finds them by their position here."""
        self.roots = [node for block in self.made for node in nest_for(block)]
        """The outermost loops, in the order in which they run."""
        # Arithmetic on whole tensors makes stages that the user has not named, and so would not schedule.
        for block, stage in zip(self.made, stages):
            if isinstance(stage, te.Computed) and stage.inline and not block.op and stage not in func.outputs:
                self.inline(block)

    def blocks(self) -> list[Block]:
        return blocks_in(*self.roots)

    def _by_name(self) -> dict[str, Block]:
        """The blocks that still exist, under the names of their buffers and of a script's `T.block`s."""
        named = {block.name: block for block in self.made}
        for buffer in dict.fromkeys(self.func.blocks.values()):
            # Where several `T.block`s write one buffer, the first ones may have become part of a later
            # formula. So they are paired from the end, and those that are left name the first stage.
            labels = [label for label, written in self.func.blocks.items() if written == buffer]
            stages = [block for block in self.made if block.name == buffer]
            named |= zip(labels[::-1], [*stages[::-1], *stages[:1] * len(labels)])
        # TVM calls the two halves of a decomposed reduction "C_init" and "C_update".
        for name, block in list(named.items()):
            if block.is_decomposed:
                named.setdefault(f"{name}_update", block)
                starts = (each for each in self.made if each.role == "init" and each.buffer is block.target)
                named.setdefault(f"{name}_init", next(starts))
        present = self.blocks()
        return {name: block for name, block in named.items() if block in present}

    def find(self, name: str | int) -> Block:
        """The block of this name, or the one at this position among all that there have been."""
        named, present = self._by_name(), self.blocks()
        block = dict(enumerate(self.made)).get(name) if isinstance(name, int) else named.get(name)
        if block is None or block not in present:
            hint = suggestion(str(name), named) or "."
            raise ScheduleError(f"there is no {name!r}{hint} Known: {', '.join(named)}")
        twins = [at for at, other in enumerate(self.made) if other.name == name and other in present]
        if len(twins) > 1 and name not in self.func.blocks:
            raise ScheduleError(f"several blocks are called {name!r}; ask for one by its position: {twins}")
        return block

    def around(self, node: Node) -> list[Loop]:
        """The loops that `node` stands in, from the outermost on."""
        return [loop for loop in loops_in(*self.roots) if node in walk(loop.body)]

    def own_loops(self, block: Block) -> list[Loop]:
        return [loop for loop in self.around(block) if loop.owner is block]

    def siblings(self, node: Node) -> list[Node]:
        """The list that holds `node`."""
        return around[-1].body if (around := self.around(node)) else self.roots

    def position(self, node: Node) -> int:
        """The position among the `roots` of the nest that holds `node`."""
        return self.roots.index([*self.around(node), node][0])

    def replace(self, node: Node, *others: Node) -> None:
        siblings = self.siblings(node)
        position = siblings.index(node)
        siblings[position : position + 1] = others

    def remove(self, block: Block) -> None:
        """Take out `block` and its loops."""
        self.replace(loops[0] if (loops := self.own_loops(block)) else block)

    def producers(self, block: Block) -> list[Block]:
        read = block.reads()
        return [other for other in self.blocks() if other.buffer in read and other.role != "init"]

    def consumers(self, block: Block) -> list[Block]:
        return [other for other in self.blocks() if block.buffer in other.reads()]

    def substitute(self, within: Node, mapping: Mapping[sym.Var, Dim], *conditions: tir.Expr) -> None:
        """Give the blocks in `within` other values for some loops, and further conditions."""
        rewriter = tir.Rewriter(mapping)
        for block in blocks_in(within):
            block.binding = {axis: rewriter.dim(index) for axis, index in block.binding.items()}
            tests = [*map(rewriter, block.conditions), *conditions]
            block.conditions = [test for test in dict.fromkeys(tests) if test is not tir.const(True)]

    def inline(self, block: Block) -> None:
        """Put the formula of `block` in the place of each read of it, and remove it."""

        def expand(node: tir.Expr) -> tir.Expr:
            if isinstance(node, tir.Load) and node.buffer is block.buffer:
                return tir.substitute(block.value, dict(zip(block.axes, node.dims)))
            return node

        for consumer in self.consumers(block):
            consumer.rewrite(tir.Rewriter(after=expand))
        self.remove(block)
