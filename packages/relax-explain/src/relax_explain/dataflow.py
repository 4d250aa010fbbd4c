"""Following the host program without running it, to find what feeds what and how long each tensor lives.

Time counts the kernel calls that have been passed. A loop's body is followed three times. The second turn
then sees what the first left for it, and keeps what the third will read, so it stands for any turn. Carried
values, spare buffers and stacks need no rules of their own.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from relax import host, ir, sym
from relax.lowering import Reason
from relax_explain.graph import Edge, Graph, Node, Tensor

Value: TypeAlias = "list[Tensor] | tuple[Value, ...]"
"""What a register holds: a tuple, or else a list of the tensors that it may be, since branches differ."""


def _tensors(value: Value) -> list[Tensor]:
    return value if isinstance(value, list) else [each for part in value for each in _tensors(part)]


def _either(a: Value, b: Value) -> Value:
    """A value that is `a` or `b`, as after a branch."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_either, a, b))
    if not a or not b:
        return a or b
    return list(dict.fromkeys(_tensors(a) + _tensors(b)))


def _item(whole: Value, index: int) -> Value:
    return whole[index] if isinstance(whole, tuple) and index < len(whole) else _tensors(whole)


def _reason(source: Node, user: Node, operand: int | None) -> Reason | None:
    """Why fusion kept a kernel apart from the writer of an operand. One with no notes was never fused."""
    if source.step is None or user.step is None or operand is None:
        return None
    apart = user.note("apart", ())
    return Reason.of(apart[operand]) if operand < len(apart) and apart[operand] else Reason.UNFUSED


@dataclass
class _Call:
    """One routine that is being followed."""

    registers: ChainMap[int, Value] = field(default_factory=ChainMap)
    result: Value = field(default_factory=list)


class _Side(NamedTuple):
    """One side of a branch: the time and the count of tensors when it began, and its own tables."""

    start: int
    first_tensor: int
    registers: ChainMap[int, Value]
    writers: ChainMap[Tensor, list[Node]]


class _Tracer:
    """Interprets instructions on `Value`s, and builds the `graph` as it goes.

    Several methods take `again`, which is true in the later turns of a loop. An edge that is first found
    then must come from the turn before.
    """

    def __init__(self, routines: dict[str, host.Routine]) -> None:
        self.graph = Graph()
        self._routines = routines
        self._nodes: dict[Hashable, Node] = {}
        self._writers: ChainMap[Tensor, list[Node]] = ChainMap()
        """The nodes that may have written each tensor last."""
        self._binders: dict[sym.Var, list[Tensor]] = {}
        """The value that each symbol was read from, where that is one value."""
        self._call = _Call()
        self._frame: Node | None = None
        """The head of the frame into which new nodes go."""
        self._time = 0
        self._shown = True
        """Whether each loop around is in its second turn."""
        self.drawn_at: dict[str, object] = {}
        """For each routine, the one instruction that shows its nodes."""
        self._open: set[str] = set()
        """The routines that are being followed. A recursive call of one is not."""

    # Nodes and tensors

    def _node(self, key: Hashable, kind: str, name: str, **facts: Any) -> tuple[Node, bool]:
        """The node for `key`, and whether an earlier turn has made it."""
        if (key, kind) in self._nodes:
            return self._nodes[key, kind], True
        self._nodes[key, kind] = node = Node(kind, name, self._frame, **facts)
        self.graph.nodes.append(node)
        return node, False

    def _tensor(self, kind: str, ty: ir.Type | host.Place, maker: Any, slot: int | None = None) -> Tensor:
        shape = ty.shape if isinstance(ty, host.Place) else getattr(ty, "dims", None)
        dtype = ty.dtype if isinstance(ty, host.Place | ir.TensorType) else None
        self.graph.tensors.append(Tensor(kind, shape, dtype, maker, slot=slot))
        return self.graph.tensors[-1]

    def _write(self, node: Node, tensor: Tensor) -> list[Tensor]:
        self._writers[tensor], tensor.last = [node], self._time
        if tensor.first is None:
            tensor.first, tensor.node = self._time, node
        return [tensor]

    def _link(self, node: Node, again: bool, tensors: Iterable[Tensor], operand: int | None = None) -> None:
        """Add an edge to `node` from each writer of `tensors`."""
        for source in (writer for tensor in tensors for writer in self._writers.get(tensor, ())):
            node.sources.setdefault(source, Edge(_reason(source, node, operand), again))

    def _read(self, node: Node, again: bool, tensors: Sequence[Tensor], operand: int | None = None) -> None:
        """Add those edges, and keep the tensors alive until now."""
        self._link(node, again, tensors, operand)
        for tensor in tensors:
            tensor.last = self._time

    def _value(self, operand: host.Operand) -> Value:
        if isinstance(operand, host.Pack):
            return tuple(map(self._value, operand.fields))
        if isinstance(operand, host.View):
            return self._value(operand.source)
        return self._call.registers.get(operand.index, []) if isinstance(operand, host.Reg) else []

    def _sources_of_sizes(self, *dims: sym.Dim) -> list[Tensor]:
        """The values that these sizes come from."""
        symbols = sorted(sym.free_vars(*dims), key=lambda var: var.key)
        return list(dict.fromkeys(tensor for var in symbols for tensor in self._binders.get(var, ())))

    # Routines

    def entry(self, name: str, framed: bool) -> None:
        """Follow a routine that is called from outside."""
        routine, start = self._routines[name], len(self.graph.tensors)
        self._frame = None
        if framed:
            self._frame, _ = self._node(name, "function", name, block=routine.code)
        self.drawn_at[name] = None
        # The length of a growing state is a state too, but not one that the user knows.
        lengths = {f"{state}.length" for state, _ in routine.attrs.get("growing_state", ())}
        args: list[Value] = []
        for label, ty in zip(routine.names, routine.params):
            node, _ = self._node((name, label), "input", label)
            args.append(self._write(node, self._tensor("input", ty, label)))
        for label in routine.state:
            if label in lengths:
                args.append([])
            else:
                node, _ = self._node((name, label), "state", label)
                args.append(self._write(node, self._tensor("state", ir.ObjectType(), "")))
        result = self._routine(name, args)
        # A routine with state returns its own result first, and then the next value of each state.
        own = _item(result, 0) if routine.state else result
        fields = own if isinstance(own, tuple) else (own,)
        labels = routine.attrs.get("output_names") or ()
        for index, value in enumerate(fields):
            label = labels[index] if len(labels) == len(fields) else f"output{index}"
            self._result(self._node((name, index), "output", label)[0], value, "output")
        for index, label in enumerate(routine.state, 1):
            if label not in lengths:
                node, _ = self._node((name, index), "state", f"next {label}")
                self._result(node, _item(result, index), "state")
        for tensor in self.graph.tensors[start : start + len(_tensors(tuple(args)))]:
            tensor.last = self._time  # the caller holds them, and a failed call leaves the state as it was

    def _result(self, node: Node, value: Value, kind: str) -> None:
        self._link(node, False, _tensors(value))
        for tensor in _tensors(value):
            tensor.kind = kind if tensor.kind == "intermediate" else tensor.kind

    def _routine(self, name: str, args: Sequence[Value]) -> Value:
        outer, self._call = self._call, _Call(ChainMap(dict(enumerate(args))))
        self._open.add(name)
        self._block(self._routines[name].code)
        self._open.remove(name)
        result, self._call = self._call.result, outer
        return result

    def _function(self, site: host.Instruction, name: str, args: Sequence[Value]) -> Value | None:
        """Follow a routine in a frame at `site`, unless it has one elsewhere."""
        if name in self._open or self.drawn_at.setdefault(name, site) is not site:
            return None
        outer = self._frame
        self._frame, _ = self._node(id(site), "function", name, block=self._routines[name].code)
        result, self._frame = self._routine(name, args), outer
        return result

    def _return(self, value: Value) -> None:
        self._call.result = _either(self._call.result, value)
        for tensor in _tensors(value):
            tensor.last = self._time

    # Instructions

    def _block(self, block: host.Block) -> None:
        for instruction in block:
            self._instruction(instruction, [self._value(each) for each in host.operands_of(instruction)])

    def _instruction(self, instruction: host.Instruction, values: list[Value]) -> None:
        registers = self._call.registers
        match instruction:
            case host.Run(targets, segment):
                registers.update(zip(targets, self._run(segment, values)))
            case host.Move(targets):
                registers.update(zip(targets, values))
            case host.Item(target, _, index):
                registers[target] = _item(values[0], index)
            case host.Builtin(target, name) if name.startswith("memory."):
                registers[target] = self._same_memory(instruction, _tensors(values[0]))
            case host.Builtin(target, "call_packed", (host.FunctionRef(name), *_)):
                registers[target] = self._host(instruction, name, values)
            case host.Builtin(target, name):
                registers[target] = self._host(instruction, name, values)
            case host.Invoke(target, callee, _, tail):
                name = callee.name if isinstance(callee, host.FunctionRef) else "a closure"
                result = self._function(instruction, name, values[1:]) if name in self._routines else None
                if result is None:
                    result = self._host(instruction, f"call {name}", values)
                registers[target] = result
                if tail:
                    self._return(registers[target])
            case host.Close(target, name):
                unknown: list[Value] = [[]] * self._routines[name].arity
                result = self._function(instruction, name, [*unknown, *values])
                registers[target] = self._host(instruction, f"closure of {name}", [*values, result or []])
            case host.Match((host.Dims(dims),), binds=binds):
                self._binders |= dict.fromkeys(binds, self._sources_of_sizes(*dims))
            case host.Match((_,), binds=binds):
                self._binders |= dict.fromkeys(binds, _tensors(values[0]))
            case host.If():
                self._if(instruction, _tensors(values[0]))
            case host.Loop():
                self._loop(instruction)
            case host.Return():
                self._return(values[0])

    def _same_memory(self, builtin: host.Builtin, tensors: list[Tensor]) -> list[Tensor]:
        """A builtin of the buffer pass. One that gives a state its value, or more room, sets the size."""
        if builtin.name in ("memory.or_initial", "memory.reserve") and isinstance(builtin.ty, ir.TensorType):
            for tensor in tensors:
                tensor.shape, tensor.dtype, tensor.maker = builtin.ty.dims, builtin.ty.dtype, builtin
        return tensors

    def _host(self, instruction: host.Instruction, name: str, operands: Sequence[Value]) -> Value:
        """A node for work between kernels, which reads all its operands."""
        node, again = self._node(id(instruction), "host", name)
        self._read(node, again, _tensors(tuple(operands)))
        ty = instruction.ty if isinstance(instruction, host.Builtin) else ir.ObjectType()
        self._time += 1
        return self._write(node, self._tensor("intermediate", ty, instruction))

    def _kernel(self, step: host.Step, segment: host.Segment) -> tuple[Node, bool]:
        """The node of a kernel call. One that runs all the turns of a loop stands in that loop's frame."""
        outer = self._frame
        if (loop := step.notes.get("loop")) is not None:
            self._frame, _ = self._node(id(step), "loop", loop, origin=(loop,) if loop else ())
        found = self._node(id(step), "kernel", step.name, origin=step.origin, step=step, segment=segment)
        self._frame = outer
        return found

    def _run(self, segment: host.Segment, args: Sequence[Value]) -> list[Value]:
        outputs = [[self._tensor("intermediate", ty, segment)] for ty in segment.outputs]
        # What each place of the segment holds now. A slot holds a new tensor each time that it is written.
        held = {("input", index): _tensors(value) for index, value in enumerate(args)}
        held |= {("output", index): tensors for index, tensors in enumerate(outputs)}
        for step in segment.steps:
            node, again = self._kernel(step, segment)
            self._time += 1
            if self._shown:
                self.graph.moments[node] = self._time
            for position, place in enumerate(step.buffers):
                key, is_scratch = (place.kind, place.index), position >= step.inputs + step.outputs
                updates = node.note("in_place") and not is_scratch
                if position < step.inputs or updates:
                    self._read(node, again, held.get(key, []), position)
                if position < step.inputs:
                    continue
                if place.kind == "slot" and not (updates and key in held):
                    kind = "workspace" if is_scratch else "intermediate"
                    held[key] = [self._tensor(kind, place, segment, place.index)]
                for tensor in held.get(key, ()):
                    self._write(node, tensor)
        self._time += 1
        return list(outputs)

    def _if(self, branch: host.If, cond: list[Tensor]) -> None:
        """Follow one side and then the other. Afterwards, a register holds what either left in it."""
        outer, call, writers = self._frame, self._call, self._writers
        registers, name, sides = call.registers, ", ".join(branch.origin), list[_Side]()
        for kind, block in (("if", branch.then), ("else", branch.otherwise)):
            # Each side writes into new layers of the two tables, so that the other does not see it.
            call.registers, self._writers, self._frame = registers.new_child(), writers.new_child(), outer
            sides.append(_Side(self._time + 1, len(self.graph.tensors), call.registers, self._writers))
            self._frame, again = self._node(id(branch), kind, name, origin=branch.origin, block=block)
            if kind == "if":
                self._read(self._frame, again, cond)
            self._block(block)
        then, otherwise = sides
        for tensor in self.graph.tensors[then.first_tensor : otherwise.first_tensor]:
            tensor.gaps.append(range(otherwise.start, self._time + 1))
        for index in {*then.registers.maps[0], *otherwise.registers.maps[0]}:
            registers[index] = _either(then.registers.get(index, []), otherwise.registers.get(index, []))
        for tensor in {*then.writers.maps[0], *otherwise.writers.maps[0]}:
            both = [*then.writers.get(tensor, ()), *otherwise.writers.get(tensor, ())]
            writers[tensor] = list(dict.fromkeys(both))
        call.registers, self._writers, self._frame = registers, writers, outer

    def _loop(self, loop: host.Loop) -> None:
        outer, shown = self._frame, self._shown
        head, again = self._node(
            id(loop), "loop", ", ".join(loop.origin), origin=loop.origin, block=loop.body
        )
        if loop.count is not None:
            self._link(head, again, self._sources_of_sizes(loop.count))
        self._frame = head
        # Inside the turns that are not shown, one turn will do, or nested loops would take exponential time.
        for turn in range(3 if shown else 1):
            self._shown = shown and turn == 1
            if loop.cond is not None:
                self._read(head, again or turn > 0, _tensors(self._value(loop.cond)))
            self._block(loop.body)
        self._frame, self._shown = outer, shown


def trace(routines: dict[str, host.Routine], main: str) -> Graph:
    """The graph of `main`, and below it, each in a frame, those of the routines that it does not call."""
    tracer = _Tracer(routines)
    for name in sorted(routines, key=lambda name: (name != main, not routines[name].public)):
        if name not in tracer.drawn_at:
            tracer.entry(name, framed=name != main)
    graph = tracer.graph
    heads_in_use = {node.frame for node in graph.nodes}
    graph.nodes = [node for node in graph.nodes if node.kind != "else" or node in heads_in_use]
    return graph
