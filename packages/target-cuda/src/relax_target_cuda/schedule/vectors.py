"""How one thread evaluates a formula for a vector of neighbouring elements.

For `y[i] = x[i] + sum(w[k, i], k)` and a vector of four elements, the thread runs:

    xs = x[i : i + 4]                        # one load
    for k:
        ws = w[k, i : i + 4]                 # one load
        for element in range(4):             # unrolled, like all loops over elements
            sums[element] += ws[element]
    y[i : i + 4] = xs + sums                 # one store

A load that cannot be proved adjacent and aligned stays in the formula, and is made for each element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from relax import dtypes, sym, tir
from relax.lowering import reductions, spread, unconditional_nodes
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.statements import VECTOR_BYTES, Copy

_MAX_WIDTH = 8
"""The most elements of a vector. An estimate: sixteen bytes would take a register each, for each operand."""
_MAX_UNROLLED_TERMS = 7
"""The longest inner loop of a reduction that is unrolled. It is the side of the largest common window."""


def full_width(dtype: str) -> int:
    """How many elements of this type a vector has at most."""
    return min(VECTOR_BYTES // dtypes.itemsize(dtype), _MAX_WIDTH)


def width_for(extent: Dim, most: int) -> int:
    """The widest vector, of at most `most` elements, that surely divides `extent`."""
    while most > 1 and sym.exact_quotient(extent, most) is None:
        most //= 2
    return most


def is_vector(load: tir.Expr, element: Dim) -> bool:
    """Whether what `load` reads for all values of the index `element` is adjacent and aligned."""
    if not isinstance(load, tir.Load) or not isinstance(element, sym.Var):
        return False
    unit = min(int(tir.extent_of(element)), VECTOR_BYTES // dtypes.itemsize(load.dtype))
    return is_contiguous(load, element) and sym.exact_quotient(load.offset - element, unit) is not None


def is_contiguous(load: tir.Load, axis: sym.Var) -> bool:
    """Whether a step along `axis` takes `load` to the next element in memory."""
    return sym.same(sym.stride_of(load.offset, axis), 1)


def contiguity(expr: tir.Expr, axis: sym.Var) -> int:
    """How many loads in `expr` are contiguous along `axis`, less the number that are strided along it."""
    loads = [node for node in tir.nodes(expr) if isinstance(node, tir.Load) and axis in node.vars]
    return sum(1 if is_contiguous(load, axis) else -1 for load in loads)


def accumulated(op: str, total: tir.Expr, term: tir.Expr) -> tir.Expr:
    """One step of a reduction. NVRTC is told to fuse nothing, so a sum of products asks for its FMA here."""
    if op == "sum" and isinstance(term, tir.Prim) and term.op == "mul":
        return tir.fma(term.args[0], term.args[1], total)
    return tir.combine(op, total, term)


def is_conditional(expr: tir.Expr) -> bool:
    """Whether `expr` evaluates only one of its two sides. A `select` evaluates both."""
    return isinstance(expr, tir.Prim) and expr.op == "if_then_else"


class Vectorizer(tir.Rewriter):
    """Writes the statements that evaluate formulas for `width` elements, whose index is `element`.

    Called on a formula, it writes the vector loads, and the loops of any reductions. It returns the rest of
    the formula, which is to be evaluated inside `each_element`. With a width of 1 it writes only the loops.
    """

    def __init__(self, block: Block, width: int = 1) -> None:
        super().__init__()
        self.block, self.width = block, width
        self.element: Dim = sym.Var("element", extent=width) if width > 1 else 0

    def indices(self, axes: Sequence[sym.Var], number: Dim) -> dict[sym.Var, Dim]:
        """The values of `axes` in the vector with this `number`. The width must divide the last axis."""
        if not axes:
            return {}
        vectors = sym.Var("vector", extent=tir.extent_of(axes[-1]) // self.width)
        indices = spread([*axes[:-1], vectors], number)
        last = indices.pop(vectors) * self.width + self.element
        return indices | {axes[-1]: last}

    @contextmanager
    def each_element(self) -> Iterator[None]:
        """Statements that run for each element."""
        with self.block.unrolled_over(self.element) if isinstance(self.element, sym.Var) else nullcontext():
            yield

    def first(self, place: tir.Expr) -> tir.Expr:
        """The place of the first element, which is the address of the vector."""
        return tir.substitute(place, {self.element: 0}) if self.width > 1 else place

    def store(self, place: tir.Expr, value: tir.Expr) -> None:
        """Evaluate `value` and store it, as one vector if `place` is one."""
        assert isinstance(place, tir.Load)
        value = self(value)
        if not is_vector(place, self.element):
            with self.each_element():
                self.block.emit(tir.Store(place, value))
            return
        if not is_vector(value, self.element):
            gathered = self.block.local((self.width,), place.dtype, "out")
            with self.each_element():
                self.block.store(gathered, self.element, value)
            value = gathered[self.element]
        self.block.emit(Copy(self.first(place), self.first(value), self.width))

    def rebuild(self, expr: tir.Expr) -> tir.Expr:
        if isinstance(expr, tir.Reduce) or is_conditional(expr):
            return self._control_flow(expr)
        expr = super().rebuild(expr)
        if not is_vector(expr, self.element):
            return expr
        loaded = self.block.local((self.width,), expr.dtype, "in")
        self.block.emit(Copy(loaded[0], self.first(expr), self.width))
        return loaded[self.element]

    def inner(self, together: bool = True) -> Vectorizer:
        """One for an inner scope, which reuses our values but does not hand its own back to us.

        It evaluates all our elements `together`, or else the one of the `each_element` that it stands in.
        """
        inner = Vectorizer(self.block)
        inner.done = dict(self.done)
        if together:
            inner.width, inner.element = self.width, self.element
        return inner

    def _variable(self, start: tir.Expr, name: str) -> tuple[tir.Expr, Callable[[tir.Expr], None]]:
        """A variable for each element, and a function that assigns to it."""
        block = self.block
        if self.width == 1:
            register = block.declare(start, name)
            return register, lambda value: block.assign(register, value)
        buffer = block.local((self.width,), start.dtype, name)

        def assign(value: tir.Expr) -> None:
            with self.each_element():
                block.store(buffer, self.element, value)

        assign(start)
        return buffer[self.element], assign

    def _control_flow(self, expr: tir.Expr) -> tir.Expr:
        """A reduction or a conditional. The elements share its loop or branch, if they all take it alike."""
        is_reduction, varies = isinstance(expr, tir.Reduce), self.element in expr.vars
        deciding = sym.free_vars(*expr.dims) if is_reduction else expr.args[0].vars
        is_softmax_dot = is_reduction and len(expr.args) == 2  # whose loops below are for one element
        together = varies and self.element not in deciding and not is_softmax_dot
        if not reductions(expr) and not (together and expr.reads):
            return expr  # it holds no loop and no vector load, so C's `?:` will do
        if together or self.width == 1:
            return self._reduction(expr) if isinstance(expr, tir.Reduce) else self._branch(expr)
        if not varies:
            return self.inner(together=False)(expr)
        results = self.block.local((self.width,), expr.dtype, "each")
        with self.each_element():
            self.block.store(results, self.element, self.inner(together=False)(expr))
        return results[self.element]

    def _branch(self, expr: tir.Expr) -> tir.Expr:
        result, assign = self._variable(tir.const(0, expr.dtype), "chosen")
        with self.block.when(self(expr.args[0])):
            assign(self.inner()(expr.args[1]))
        with self.block.otherwise():
            assign(self.inner()(expr.args[2]))
        return result

    @contextmanager
    def _terms(self, node: tir.Reduce) -> Iterator[list[tir.Expr]]:
        """The loops of a reduction, and its arguments inside them."""
        with ExitStack() as loops:
            indices: dict[sym.Var, Dim] = {}
            for axis in node.axes:
                extent = self.inner().dim(sym.substitute(tir.extent_of(axis), indices))
                if axis is node.axes[-1] and isinstance(extent, int) and 0 < extent <= _MAX_UNROLLED_TERMS:
                    indices[axis] = loops.enter_context(self.block.unrolled(extent, axis.name))
                else:
                    indices[axis] = loops.enter_context(self.block.loop(extent, axis.name))
            inner = self.inner()
            yield [inner(tir.substitute(arg, indices)) for arg in node.args]

    def _reduction(self, node: tir.Reduce) -> tir.Expr:
        bound = {axis for other in reductions(node) for axis in other.axes}
        for other in unconditional_nodes(node)[:-1]:
            if isinstance(other, tir.Reduce) and not other.vars & bound:
                self(other)  # it is the same for all terms, so it is computed before the loop
        if node.op.startswith("softmax_dot"):
            return self._softmax_dot(node)
        total, assign = self._variable(tir.identity(node.op, node.dtype), node.op)
        with self._terms(node) as (term,):
            assign(accumulated(node.op, total, term))
        return total

    def _softmax_dot(self, node: tir.Reduce) -> tir.Expr:
        """An attention that its own schedules do not take: one pass for the peak, and one for the sums."""
        block, zero, hidden = self.block, tir.const(0, node.dtype), tir.identity("max", node.dtype)
        peak = block.declare(hidden, "peak")
        with self._terms(node) as (logit, _):
            block.assign(peak, tir.max(peak, logit))
        total, weighted = block.declare(zero, "total"), block.declare(zero, "weighted")
        with self._terms(node) as (logit, value):
            weight = block.let(tir.exp(logit - peak), "weight")
            block.assign(total, total + weight)
            block.assign(weighted, tir.fma(weight, value, weighted))
        # The three forms differ in which rows give 0 where the softmax would be NaN.
        if node.op == "softmax_dot_or_hidden":
            defined = peak != hidden
        else:
            defined = total > 0 if node.op == "softmax_dot_or_zero" else total != 0
        return tir.select(defined, weighted / total, zero)
