"""From the tree of a schedule to a loop program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from relax import sym, te, tir
from relax.sym import Dim
from relax.tir.loops import Relocator, box_of
from relax_schedule.block_steps import start_reduction
from relax_schedule.tree import Block, Loop, Node, Tree, loops_in, mirrored


def _complete_reductions(tree: Tree) -> None:
    """Start each reduction just before its outermost loop, and compute its epilogue just after."""
    for block in tree.blocks():
        if not block.op:
            continue
        loops = tree.own_loops(block)
        outermost = next(loop for loop in loops if loop.reduces or loop.is_tensorized)
        if not block.is_decomposed:
            start_reduction(tree, block, outermost)
        if block.epilogue is not None:
            # A block of its own now writes the buffer, and the reduction goes into a local one.
            last = Block(block.name, block.buffer, block.axes, block.epilogue)
            last.scope, last.layout = block.scope, block.layout
            tree.replace(outermost, outermost, *mirrored(block, loops[loops.index(outermost) :], last))
            block.buffer, block.scope, block.layout = block.target, "local", None
            block.partial = block.epilogue = None


def _drop_unit_loops(tree: Tree) -> None:
    for loop in loops_in(*tree.roots):
        if sym.same(loop.extent, 1) and not loop.is_tensorized:
            tree.substitute(loop, {loop.var: 0})
            tree.replace(loop, *loop.body)


class _Writer:
    """Gives each buffer its memory, and writes the tree as statements."""

    def __init__(self, tree: Tree, outputs: Sequence[tir.Buffer]) -> None:
        self.places: dict[tir.Buffer, Callable[[tuple[Dim, ...]], tir.Expr]] = {
            old: new.__getitem__ for old, new in zip(tree.func.outputs, outputs)
        }
        """For each buffer of the formulas, the memory that holds its element at some indices."""
        self.allocations: dict[Loop | None, list[tir.Stmt]] = defaultdict(list)
        """What is allocated at the start of each loop's body, or with None, at the start of the kernel."""
        for block in tree.blocks():
            if block.role != "init" and block.buffer not in self.places:
                self._allocate(tree, block)

    def _allocate(self, tree: Tree, block: Block) -> None:
        """A buffer lives in the innermost loop around all its uses, and holds what one iteration writes."""
        users = [each for each in tree.blocks() if block.buffer in (each.buffer, *each.reads())]
        paths = list(map(tree.around, users))
        # The lanes of a vector cannot each have a buffer, so the search stops before a vectorised loop.
        common = takewhile(lambda loops: len(set(loops)) == 1 and not loops[0].is_vector, zip(*paths))
        outer = [loops[0] for loops in common]
        moving = {loop.var for loop in tree.around(block)[len(outer) :]}
        box = box_of([block.indices], block.buffer.shape, moving)
        order = block.layout or range(len(block.axes))
        shape = [sym.maximum(box[axis].width + 1, 0) for axis in order]
        memory = tir.Buffer(shape, block.buffer.dtype, block.buffer.name)
        self.places[block.buffer] = lambda at: memory[tuple(at[axis] - box[axis].start for axis in order)]
        self.allocations[outer[-1] if outer else None].append(tir.Allocate(memory, block.scope == "shared"))

    def body(self, nodes: Sequence[Node], inside: Loop | None = None) -> tir.Body:
        written = (self._loop(node) if isinstance(node, Loop) else self._block(node) for node in nodes)
        return (*self.allocations[inside], *written)

    def _loop(self, loop: Loop) -> tir.Stmt:
        body = self.body(loop.body, loop)
        if loop.mark == "parallel":
            return tir.For(loop.var, body, parallel=True)
        return tir.For(loop.var, body, mark=loop.mark)

    def _block(self, block: Block) -> tir.Stmt:
        target, value = tir.Load.make(block.buffer, block.axes), block.value
        if block.op == "sum" and isinstance(value, tir.Prim) and value.op == "mul":
            value = tir.fma(value.args[0], value.args[1], target)
        elif block.op:
            value = tir.combine(block.op, target, value)
        store = Relocator(self.places).stmt(tir.Rewriter(block.binding).stmt(tir.Store(target, value)))
        return tir.If(tir.all(*block.conditions), (store,)) if block.conditions else store


def as_loops(tree: Tree) -> te.PrimFunc:
    """The kernel as one loop program. This changes `tree`, which can take no further steps."""
    _complete_reductions(tree)
    _drop_unit_loops(tree)
    func, loops = tree.func, te.Loops()
    loops.outputs = tuple(te.Written(old.shape, old.dtype, old.name, loops) for old in func.outputs)
    loops.body = _Writer(tree, loops.outputs).body(tree.roots)
    attrs = {key: value for key, value in func.attrs.items() if key != "schedule"}
    return replace(func, outputs=loops.outputs, attrs=attrs)
