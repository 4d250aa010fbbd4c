"""Branches, loops, and the checks of sizes that an export begins with.

`lax.scan` and `lax.fori_loop` arrive as a `while` that carries a counter, the tensors that it reads, and
buffers that it fills row by row. Taking those out again gives a counted `Loop` with stacked results.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from relax import ir, op, sym
from relax.errors import UnsupportedError
from relax.sym import Dim
from relax_frontend_jax.converters.indexing import clamped
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Block, Node, Value
from relax_frontend_jax.sizes import Sizes
from relax_frontend_jax.tensors import reshaped


@converts("@shape_assertion")
def _assertion(importer: Importer, node: Node, holds: Imported, *shown: Imported) -> list[Any]:
    if not isinstance(holds, Sizes):
        raise UnsupportedError("an assertion on the data cannot be imported, only one on sizes")
    # What follows the first sentences is advice on JAX's own interface.
    message = re.split(r"\.? Using the following| Please see", node.attrs["error_message"])[0]
    message = re.sub(r"\{(\d+)\}", lambda found: str(importer.dims(shown[int(found[1])])[0]), message)
    importer.require(holds.items.item(), message)
    return []


def _branches(importer: Importer, conds: Sequence[ir.Expr], regions: Sequence[Block]) -> ir.Expr:
    """The results of the first region whose condition holds, or else of the last, as a tuple."""
    builder = importer.builder
    if not conds:
        return ir.Tuple(list(map(importer.whole, importer.run(regions[0], []))))
    with builder.new_scope():
        first = builder.close(_branches(importer, [], regions[:1]))
    with builder.new_scope():
        others = builder.close(_branches(importer, conds[1:], regions[1:]))
    return builder.emit(ir.If(conds[0], first, others))


@converts("if", "case")
def _branch(importer: Importer, node: Node, choice: Imported) -> list[Any]:
    """An `if` has a condition. A `case` has the position of a region, and takes the last if there is none."""
    last = len(node.regions) - 1
    if isinstance(choice, Sizes) and isinstance(known := choice.items.item(), int):
        position = int(not known) if node.name == "if" else known
        return list(importer.run(node.regions[position if 0 <= position < last else last], []))
    chosen = importer.whole(choice)
    if node.name == "if":
        return list(_branches(importer, [chosen], node.regions))
    conds = [importer.builder.emit(op.equal(chosen, position)) for position in range(last)]
    return list(_branches(importer, conds, node.regions))


@dataclass(frozen=True)
class _Counter:
    """The carried value at `position` starts at `first` and grows by `step` in each of `turns`."""

    position: int
    first: Dim
    step: int
    turns: Dim

    def at(self, turn: Dim, dtype: str) -> Sizes:
        return Sizes.of(self.first + turn * self.step, dtype)


class _Stack(NamedTuple):
    """A carried buffer of which each turn writes one row, and which nothing in the loop reads."""

    write: Node
    is_backwards: bool

    @property
    def row(self) -> Value:
        return self.write.operands[1]


class _While:
    """Sorts the values of a `while`, each known by its position, by what the loop does with them.

    Those that are `fixed` never change, the `counter` becomes the index, and the `stacks` become stacked
    results. Only the rest are `carried` by our loop.
    """

    def __init__(self, importer: Importer, node: Node, inits: Sequence[Imported]) -> None:
        self.importer, self.inits, (self.test, self.body) = importer, inits, node.regions
        pairs = zip(self.body.arguments, self.body.results)
        self.fixed = {k: inits[k] for k, (old, new) in enumerate(pairs) if old is new}
        self.counter = self._find_counter()
        self.stacks = self._find_stacks(self.counter) if self.counter else {}
        taken = {*self.fixed, *self.stacks, *([self.counter.position] if self.counter else [])}
        self.carried = [k for k in range(len(inits)) if k not in taken]

    def _peek(self, block: Block, value: Value, others: Mapping[int, Imported]) -> Any:
        """The scalar that `value` is, if it follows from the fixed values and `others`."""
        assumed = {block.arguments[k]: given for k, given in {**self.fixed, **others}.items()}
        found = self.importer.peek(value, assumed)
        return found.items.item() if isinstance(found, Sizes) else None

    def _find_counter(self) -> _Counter | None:
        """The value of which the test says `value < limit`, if each turn adds the same number to it."""
        test = self.test.results[0].source
        if not test or test.operation != "LT" or test.operands[0] not in self.test.arguments:
            return None
        position = self.test.arguments.index(test.operands[0])
        init, limit = self.inits[position], self._peek(self.test, test.operands[1], {})
        if limit is None or not isinstance(init, Sizes):
            return None
        count = sym.Var("count")
        following = self._peek(
            self.body, self.body.results[position], {position: Sizes.of(count, init.dtype)}
        )
        if following is None or not isinstance(step := following - count, int) or step < 1:
            return None
        first = init.items.item()
        return _Counter(position, first, step, sym.maximum(sym.ceildiv(limit - first, step), 0))

    def _find_stacks(self, counter: _Counter) -> dict[int, _Stack]:
        turn, uses, stacks = sym.LoopIndex("turn", extent=counter.turns), Counter(self.body.reads()), {}
        during_turn = {counter.position: counter.at(turn, self.inits[counter.position].dtype)}
        for k, (old, new) in enumerate(zip(self.body.arguments, self.body.results)):
            write = new.source
            if write not in self.body.nodes or write.name != "dynamic_update_slice":
                continue
            buffer, update, *starts = write.operands
            if buffer is not old or uses[old] != 1 or uses[new] != 1:
                continue
            # Where the other sizes are open, each call checks that the update fills its row.
            if update.dims != (1, *old.dims[1:]) or not sym.same(self.inits[k].shape[0], counter.turns):
                continue
            if (start := self._peek(self.body, starts[0], during_turn)) is None:
                continue
            row = clamped(start, counter.turns, 1)
            if sym.same(row, turn) or sym.same(row, counter.turns - 1 - turn):
                stacks[k] = _Stack(write, is_backwards=not sym.same(row, turn))
        return stacks

    def _goes_on(self, values: Sequence[Imported]) -> ir.Expr:
        """Emit the loop's test on these values."""
        return self.importer.whole(self.importer.run(self.test, values)[0])

    def _body_giving_rows(self) -> Block:
        """The body, with the row of each stack as a result in the place of the whole buffer."""
        writes = {stack.write for stack in self.stacks.values()}
        nodes = [node for node in self.body.nodes if node not in writes]
        results = [self.stacks[k].row if k in self.stacks else x for k, x in enumerate(self.body.results)]
        return Block(self.body.arguments, nodes, results)

    def _turn(self, index: sym.Var, *carried: ir.Expr) -> list[ir.Expr]:
        """Emit the body of our loop. It gives any next condition, the next values, and the rows."""
        importer, counter, before = self.importer, self.counter, list(self.inits)
        for k, value in zip(self.carried, carried):
            before[k] = importer.wrapped(value)
        if counter:
            before[counter.position] = counter.at(index, before[counter.position].dtype)
        after = importer.run(self._body_giving_rows(), before)
        results = [importer.whole(importer.with_shape(after[k], self.inits[k].shape)) for k in self.carried]
        for k in self.stacks:
            shape = self.inits[k].shape[1:]
            results.append(reshaped(importer.whole(importer.with_shape(after[k], (1, *shape))), shape))
        return results if counter else [self._goes_on(after), *results]

    def emit(self) -> list[Any]:
        """Emit our loop, and give the last value at each position."""
        importer, counter, results = self.importer, self.counter, list[Any](self.inits)
        inits = [importer.whole(self.inits[k]) for k in self.carried]
        if counter:
            loop = importer.builder.loop(self._turn, inits, count=counter.turns)
            results[counter.position] = counter.at(counter.turns, results[counter.position].dtype)
        else:
            loop = importer.builder.loop(self._turn, inits, cond=self._goes_on(self.inits))
        for k, result in zip([*self.carried, *self.stacks], loop):
            results[k] = op.flip(result, 0) if k in self.stacks and self.stacks[k].is_backwards else result
        return results


@converts("while")
def _while(importer: Importer, node: Node, *inits: Imported) -> list[Any]:
    return _While(importer, node, inits).emit()
