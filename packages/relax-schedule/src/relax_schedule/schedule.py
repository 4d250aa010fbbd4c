"""`tir.Schedule`: the steps under TVM's names, each checked and recorded."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from relax import ir, sym, te, tir
from relax.errors import ScheduleError
from relax.plugins import refuse_left_out, suggestion
from relax_schedule import block_steps, loop_steps, sampling
from relax_schedule.trace import Recorder, Sample, Trace
from relax_schedule.tree import Block, Loop, Root, Tree, blocks_in, walk
from relax_schedule.writing import as_loops

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _step(records_itself: bool = False) -> Callable[[_Method], _Method]:
    """Makes a method of `Schedule` a step.

    Its arguments `block`, `loop` and `loops` are checked, and a block's name is looked up. Errors name it.
    The trace gets it with its positional arguments, unless it `records_itself` because it must change those
    first. Keyword-only arguments are TVM's hints, which change nothing and so are not recorded.
    """

    def decorate(method: _Method) -> _Method:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def step(self: Schedule, *args: Any, **options: Any) -> Any:
            bound = signature.bind(self, *args, **options)
            bound.apply_defaults()
            name, arguments = method.__name__, bound.arguments
            try:
                for key, kind in ("block", Block), ("loop", Loop):
                    if key in arguments:
                        (arguments[key],) = self._checked(kind, [arguments[key]])
                if "loops" in arguments:
                    arguments["loops"] = self._checked(Loop, arguments["loops"])
                result = method(*bound.args, **bound.kwargs)
            except ScheduleError as error:
                raise ScheduleError(f"{name}: {error}") from None
            if not records_itself:
                self._record(name, bound.args[1:], result)
            return result

        step.is_step = True  # type: ignore[attr-defined]
        return cast(_Method, step)

    return decorate


def _as_number(factor: Any) -> Any:
    """An integer of numpy's or of a kernel as a plain one, which a trace can hold."""
    if isinstance(factor, tir.Const):
        return factor.value
    return int(factor) if isinstance(factor, np.integer) else factor


class Schedule:
    """Says how the kernels of `mod` run. A step that could change a result raises a `ScheduleError`.

    `seed` is for the steps that sample. `hints` takes TVM's options, such as `debug_mask`, and ignores them.
    """

    def __init__(self, mod: te.PrimFunc | ir.IRModule, *, seed: int | None = None, **hints: Any) -> None:
        if not isinstance(mod, te.PrimFunc | ir.IRModule):
            raise ScheduleError(f"a schedule is made for a PrimFunc or an IRModule, not {type(mod).__name__}")
        if unknown := hints.keys() - {"debug_mask", "error_render_level", "enable_check"}:
            raise TypeError(f"Schedule has no argument '{unknown.pop()}'")
        self._mod = ir.IRModule({"main": mod}) if isinstance(mod, te.PrimFunc) else mod
        self._funcs = {name: f for name, f in self._mod.functions.items() if isinstance(f, te.PrimFunc)}
        self._random = random.Random(seed)
        self._kernels: dict[str, tuple[Tree, Recorder]] = {}
        """For each kernel that has been worked on, its loops and the steps that made them."""
        self._name: str | None = None
        """The kernel that is being worked on."""
        if len(self._funcs) == 1 or "main" in self._funcs:
            self.work_on("main" if "main" in self._funcs else next(iter(self._funcs)))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            refuse_left_out(name)
            raise AttributeError(f"a schedule has no '{name}'{suggestion(name, dir(self))}")

    def work_on(self, func_name: str) -> None:
        """Choose the kernel in which `get_block` looks."""
        if func_name not in self._funcs:
            raise ScheduleError(f"the module has no kernel '{func_name}'. It has: {', '.join(self._funcs)}")
        self._name, func = func_name, self._funcs[func_name]
        if func_name in self._kernels:
            return
        self._kernels[func_name] = Tree(func), Recorder()
        if func.schedule:
            Trace.from_lines(func.schedule).apply_to_schedule(self)
            return
        # The trace gets the order of the source's loops too, since a printed or compiled kernel has lost it.
        last_writers = {block.name: position for position, block in enumerate(self._tree.made)}
        for name in filter(last_writers.__contains__, func.loop_orders):
            with contextlib.suppress(ScheduleError):  # the formula was simplified, and has other axes
                self.start_loops(last_writers[name], func.loop_orders[name])

    def _kernel(self) -> tuple[Tree, Recorder]:
        if self._name is None:
            raise ScheduleError(f"choose a kernel with work_on. The module has: {', '.join(self._funcs)}")
        return self._kernels[self._name]

    @property
    def _tree(self) -> Tree:
        return self._kernel()[0]

    def _record(self, method: str, args: Sequence[Any], result: Any, decision: Any = None) -> None:
        self._kernel()[1].record(method, args, result, decision)

    def _checked(self, kind: type, given: Sequence[Any]) -> tuple[Any, ...]:
        """`given`, which must be of this `kind` and still exist. Work goes on in their kernel."""
        nodes = tuple(self.get_block(x) if kind is not Loop and isinstance(x, str) else x for x in given)
        for node in nodes:
            if not isinstance(node, kind):
                raise ScheduleError(f"it needs a {kind.__name__.lower()}, not {node!r}")
        for name, (_, recorder) in self._kernels.items():
            if nodes and nodes[0] in recorder.names:
                self._name = name
        present = {self._tree.root, *walk(self._tree.roots)}
        for node in nodes:
            if node not in present:
                raise ScheduleError(f"{node} was replaced by an earlier step, or is another kernel's")
        return nodes

    @property
    def trace(self) -> Trace:
        """The steps so far, which print as Python and can be applied to another schedule."""
        return Trace(tuple(self._kernel()[1].steps))

    @property
    def mod(self) -> ir.IRModule:
        """The module, in which each scheduled kernel carries its trace. A lone kernel is called "main"."""
        functions = dict(self._mod.functions)
        for name, (tree, recorder) in self._kernels.items():
            # A kernel that was only looked at keeps its built-in schedule.
            if any(not step.method.startswith(("get_", "start_loops")) for step in recorder.steps):
                functions[name] = tree.func.with_attr("schedule", Trace(tuple(recorder.steps)).as_python())
        return self._mod.with_functions(functions)

    def seed(self, seed: int) -> None:
        """Seed the steps that sample from here on."""
        self._random.seed(seed)

    def copy(self) -> Schedule:
        """A schedule that has taken the same steps, and goes on by itself with its own blocks and loops."""
        other = Schedule(self.mod, seed=self._random.getrandbits(32))
        if self._name is not None:
            other.work_on(self._name)
        return other

    def script(self) -> str:
        """The loops of the kernel that is being worked on."""
        return lowered(self._tree.func.with_attr("schedule", self.trace.as_python())).script()

    def show(self) -> None:
        """Print those loops."""
        print(self.script())

    def get(self, handle: Block | Loop | Sample) -> Any:
        """The value of a sample. A block or a loop is returned as it is, and a loop has an `extent`."""
        return handle.value if isinstance(handle, Sample) else handle

    @_step(records_itself=True)
    def get_block(self, name: str | int, func_name: str | None = None) -> Block:
        """The block of a stage, by the name of its `T.block` or of its buffer, or by its position."""
        if func_name is not None:
            self.work_on(func_name)
        tree = self._tree
        if name == "root" and all(block.name != name for block in tree.made):
            self._record("get_block", [name], tree.root)
            return cast(Block, tree.root)  # only the two steps that list blocks take it
        block = tree.find(name)
        # A trace holds positions and no names, since kernels that differ only in names are compiled once.
        self._record("get_block", [tree.made.index(block)], block)
        return block

    get_sblock = get_block

    @_step(records_itself=True)
    def start_loops(self, position: int, order: Sequence[int | None]) -> None:
        """Nest a block's loops as its source did. A new schedule takes this step by itself."""
        if loop_steps.start_loops(self._tree, self._tree.find(position), tuple(order)):
            self._record("start_loops", [position, order], None)

    @_step()
    def get_loops(self, block: Block | str) -> list[Loop]:
        """The loops around a block, from the outermost on."""
        return self._tree.around(cast(Block, block))

    @_step(records_itself=True)
    def get_child_blocks(self, block_or_loop: Block | Loop | str) -> list[Block]:
        """The blocks inside a loop, or all blocks for `get_block("root")`."""
        kind = Loop if isinstance(block_or_loop, Loop) else Root
        (parent,) = self._checked(kind, [block_or_loop])
        children = blocks_in(parent) if kind is Loop else self._tree.blocks()
        self._record("get_child_blocks", [parent], children)
        return children

    @_step(records_itself=True)
    def get_output_blocks(self, scope_block: Block | str = "root") -> list[Block]:
        """The blocks that write the kernel's outputs."""
        (root,) = self._checked(Root, [scope_block])
        tree = self._tree
        outputs = [each for each in tree.blocks() if each.buffer in tree.func.outputs and each.role != "init"]
        self._record("get_output_blocks", [root], outputs)
        return outputs

    @_step()
    def get_producers(self, block: Block | str) -> list[Block]:
        """The blocks whose results this block reads."""
        return self._tree.producers(cast(Block, block))

    @_step()
    def get_consumers(self, block: Block | str) -> list[Block]:
        """The blocks that read this block's result."""
        return self._tree.consumers(cast(Block, block))

    @_step(records_itself=True)
    def split(
        self,
        loop: Loop,
        factors: Sequence[int | Sample | None],
        *,
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[Loop]:
        """Nested loops of these lengths. One may be None, and they need not divide the loop's."""
        given = list(map(_as_number, factors))
        parts = loop_steps.split(self._tree, loop, [f.value if isinstance(f, Sample) else f for f in given])
        self._record("split", [loop, given], parts)
        return parts

    @_step()
    def fuse(self, *loops: Loop, preserve_unit_iters: bool = True) -> Loop:
        """One loop in the place of several nested ones."""
        return loop_steps.fuse(self._tree, loops)

    @_step()
    def reorder(self, *loops: Loop) -> None:
        """Nest these loops in the order given."""
        loop_steps.reorder(self._tree, loops)

    @_step()
    def parallel(self, loop: Loop) -> None:
        """Share the loop's iterations among the threads."""
        loop_steps.mark(self._tree, loop, "parallel")

    @_step()
    def vectorize(self, loop: Loop) -> None:
        """Run the loop's iterations as the lanes of vectors. It may be of any length."""
        loop_steps.mark(self._tree, loop, "vectorized")

    @_step()
    def unroll(self, loop: Loop) -> None:
        """Repeat the body of a loop of fixed length, instead of looping."""
        loop_steps.mark(self._tree, loop, "unroll")

    @_step()
    def bind(self, loop: Loop, thread_axis: str) -> None:
        """Run the loop as the blocks or the threads of a GPU. On a CPU, blocks are a parallel loop."""
        if thread_axis not in tir.GPU_AXES:
            raise ScheduleError(f"the axis is one of {', '.join(tir.GPU_AXES)}, not {thread_axis!r}")
        loop_steps.mark(self._tree, loop, thread_axis)

    @_step(records_itself=True)
    def tensorize(self, block_or_loop: Loop, tensor_intrin: str) -> None:
        """Run a loop over columns, with the loop over terms inside it, as the target's matrix instruction.

        `tensor_intrin` is a name such as "vpdpbusd". For "smmla" and "bfmmla", first fuse 2 rows with 2
        columns.
        """
        (loop,) = self._checked(Loop, [block_or_loop])
        loop_steps.tensorize(self._tree, loop, str(tensor_intrin))
        self._record("tensorize", [loop, str(tensor_intrin)], None)

    @_step(records_itself=True)
    def cache_read(
        self,
        block: Block | str,
        read_buffer_index: int | str,
        storage_scope: str,
        *,
        consumer_blocks: Sequence[Block | str] | None = None,
    ) -> Block:
        """Let the block read a copy of an operand, given by its name or its position in the formula.

        The scope of the copy is "global", "local" or "shared". The block that makes it is returned.
        """
        reader = cast(Block, block)
        if set(self._checked(Block, consumer_blocks or ())) - {reader}:
            raise ScheduleError(f"only {reader} can read the copy; give each other block a copy of its own")
        positions: dict[Any, int] = {buffer.name: at for at, buffer in enumerate(reader.reads())}
        index = positions.get(read_buffer_index, cast(int, read_buffer_index))
        copy = block_steps.cache_read(self._tree, reader, index, storage_scope)
        self._record("cache_read", [reader, index, storage_scope], copy)
        return copy

    @_step()
    def cache_write(self, block: Block | str, write_buffer_index: int, storage_scope: str) -> Block:
        """Let the block write to a new buffer. The block that is returned copies that to the old one."""
        if write_buffer_index != 0:
            raise ScheduleError(f"a block writes only the buffer 0, not {write_buffer_index!r}")
        return block_steps.cache_write(self._tree, cast(Block, block), storage_scope)

    @_step()
    def compute_at(
        self, block: Block | str, loop: Loop, preserve_unit_loops: bool = False, *, index: int = -1
    ) -> None:
        """Compute, in each iteration of `loop`, the part of the block that the iteration reads."""
        block_steps.compute_at(self._tree, cast(Block, block), loop, preserve_unit_loops)

    @_step()
    def reverse_compute_at(
        self, block: Block | str, loop: Loop, preserve_unit_loops: bool = False, *, index: int = -1
    ) -> None:
        """Compute, in each iteration of `loop`, the part of the block whose operand it finishes."""
        block_steps.reverse_compute_at(self._tree, cast(Block, block), loop, preserve_unit_loops)

    @_step()
    def compute_inline(self, block: Block | str) -> None:
        """Compute the block inside the blocks that read it, so that its result is never stored."""
        block_steps.compute_inline(self._tree, cast(Block, block))

    @_step()
    def reverse_compute_inline(self, block: Block | str) -> None:
        """Compute the block inside the block that produces its operand."""
        block_steps.reverse_compute_inline(self._tree, cast(Block, block))

    @_step()
    def decompose_reduction(self, block: Block | str, loop: Loop) -> Block:
        """Start the sums before `loop`. Otherwise they start before the reduction's outermost loop."""
        return block_steps.decompose_reduction(self._tree, cast(Block, block), loop)

    @_step()
    def rfactor(self, loop: Loop, factor_axis: int) -> Block:
        """A block with a partial result for each iteration of `loop`, along its axis `factor_axis`."""
        return block_steps.rfactor(self._tree, loop, factor_axis)

    @_step(records_itself=True)
    def transform_layout(self, block: Block | str, buffer: Sequence[Any], index_map: Any) -> None:
        """Store scratch space with its indices reordered, as `("write", 0), lambda i, j: (j, i)` does."""
        if isinstance(buffer, str) or len(buffer) != 2 or buffer[0] not in ("read", "write"):
            raise ScheduleError(f'the buffer is given as ("read", position) or ("write", 0), not {buffer!r}')
        order = index_map
        if callable(index_map):  # a trace holds the order instead, so the map is applied to symbols
            axes = [sym.Var(name) for name in inspect.signature(index_map).parameters]
            positions: dict[Any, int] = {axis: at for at, axis in enumerate(axes)}
            order = [positions.get(index, -1) for index in index_map(*axes)]
        block_steps.transform_layout(self._tree, cast(Block, block), buffer[0], buffer[1], tuple(order))
        self._record("transform_layout", [block, buffer, order], None)

    @_step(records_itself=True)
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float] | None = None, decision: int | None = None
    ) -> Sample:
        """One of `candidates`, or the one at the position `decision`."""
        numbers, weights = list(map(int, candidates)), None if probs is None else list(map(float, probs))
        decision = sampling.categorical(self._random, numbers, weights, decision)
        sample = Sample(numbers[decision])
        self._record("sample_categorical", [numbers, weights], sample, decision)
        return sample

    @_step(records_itself=True)
    def sample_perfect_tile(
        self, loop: Loop, n: int, max_innermost_factor: int = 16, decision: Sequence[int | None] | None = None
    ) -> list[Sample]:
        """`n` factors for `split` whose product is the loop's length. For a symbol, the first is None."""
        factors = sampling.perfect_tile(self._random, loop.extent, n, max_innermost_factor, decision)
        samples = list(map(Sample, factors))
        self._record("sample_perfect_tile", [loop, n, max_innermost_factor], samples, factors)
        return samples


def lowered(func: te.PrimFunc) -> te.PrimFunc:
    """The loop program that the schedule of `func` makes. It has the same parameters."""
    return as_loops(Schedule(func, seed=0)._tree)
