"""Loop nests as tensor expressions, so that a hand-written kernel is scheduled and fused like any other.

    for i in range(n):                      total = compute((n,), lambda i: 0)
        total[i] = 0                  =>    total = compute((n,), lambda i: sum(a[i, k], axis=k))
        for k in range(m):
            total[i] += a[i, k]

A nest is split into one nest for each store (loop fission), which is valid when no iteration of a shared loop
touches what another wrote. Each store must then fill its whole buffer, as a map or as a reduction. A nest
that does not fit stays the loops that it is, and so does one whose author vectorised, unrolled or bound a
loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace

from relax import sym, te, tir
from relax.errors import IRError
from relax.tir.rewrite import conjuncts

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


@dataclass(frozen=True, eq=False)
class Verbatim(tir.Stmt):
    """Loops that fill `outputs`, and are kept as they are written."""

    outputs: tuple[tir.Buffer, ...]
    body: tir.Body

    def bodies(self) -> tuple[tir.Body, ...]:
        return (self.body,)


class _NotAFormula(Exception):
    """The loops are no plain map or reduction."""


@dataclass(frozen=True)
class _Store:
    """A store, with the loops and the conditions around it."""

    target: tir.Load
    value: tir.Expr
    loops: tuple[sym.Var, ...]
    conditions: tuple[tir.Expr, ...]

    def accesses(self) -> list[tir.Load]:
        extents = [tir.Index.make(tir.extent_of(var)) for var in self.loops]
        parts = tir.nodes(self.target, self.value, *self.conditions, *extents)
        return [part for part in parts if isinstance(part, tir.Load)]


def written_by(body: tir.Body) -> list[tir.Buffer]:
    """The buffers that `body` writes and does not allocate itself."""
    statements = list(tir.walk(body))
    listed = [buffer for stmt in statements if isinstance(stmt, Verbatim) for buffer in stmt.outputs]
    stored = [stmt.target.buffer for stmt in statements if isinstance(stmt, tir.Store)]
    local = {stmt.buffer for stmt in statements if isinstance(stmt, tir.Allocate)}
    return [buffer for buffer in dict.fromkeys(listed + stored) if buffer not in local]


def loop_orders(body: tir.Body, around: tuple[sym.Var, ...] = ()) -> dict[str, tuple[int | None, ...]]:
    """`PrimFunc.loop_orders`. A formula has no loops, but a schedule must find them as they were written."""
    orders: dict[str, tuple[int | None, ...]] = {}
    for stmt in body:
        if isinstance(stmt, tir.Store):
            loops = [var for var in around if not sym.same(var.extent, 1)]
            axes = [*stmt.target.dims, *(var for var in loops if var not in stmt.target.vars)]
            positions: dict[object, int] = {axis: position for position, axis in enumerate(axes)}
            orders[stmt.target.buffer.name] = tuple(map(positions.get, around))
        for inner in stmt.bodies():
            orders |= loop_orders(inner, (*around, stmt.var) if isinstance(stmt, tir.For) else around)
    return orders


class _Flattener:
    """Lists the stores of a nest. A register becomes a buffer with an element for each iteration."""

    def __init__(self) -> None:
        self.registers: dict[tir.Expr, tir.Load] = {}

    def stores(
        self, body: tir.Body, loops: tuple[sym.Var, ...] = (), conditions: tuple[tir.Expr, ...] = ()
    ) -> Iterator[_Store]:
        for stmt in map(_as_one_store, body):
            if isinstance(stmt, tir.Declare):
                shape = list(map(tir.extent_of, loops))
                if not all(map(tir.is_size, shape)):
                    raise _NotAFormula
                buffer = tir.Buffer(shape, stmt.register.dtype, stmt.register.name)
                self.registers[stmt.register] = tir.Load.make(buffer, loops)
            exprs = [tir.substitute(expr, self.registers) for expr in stmt.exprs()]
            match stmt:
                case tir.Declare(register) | tir.Assign(register):
                    yield _Store(self.registers[register], exprs[-1], loops, conditions)
                case tir.Store() if isinstance(exprs[0], tir.Load):
                    yield _Store(exprs[0], exprs[1], loops, conditions)
                case tir.For(var, inner, mark="") if exprs[0] is stmt.exprs()[0]:  # no register in its extent
                    yield from self.stores(inner, (*loops, var), conditions)
                case tir.If(_, then, otherwise):
                    inside = [
                        *self.stores(then, loops, (*conditions, exprs[0])),
                        *self.stores(otherwise, loops, (*conditions, ~exprs[0])),
                    ]
                    # Each store reads the condition anew, so none but the last may change it.
                    if any(store.target.buffer in exprs[0].reads for store in inside[:-1]):
                        raise _NotAFormula
                    yield from inside
                case _:
                    raise _NotAFormula


def _as_one_store(stmt: tir.Stmt) -> tir.Stmt:
    """An `If` whose branches both store to one place, as one store."""
    if isinstance(stmt, tir.If) and len(stmt.then) == len(stmt.otherwise) == 1:
        a, b = _as_one_store(stmt.then[0]), _as_one_store(stmt.otherwise[0])
        if isinstance(a, tir.Store) and isinstance(b, tir.Store) and a.target is b.target:
            return tir.Store(a.target, tir.if_then_else(stmt.cond, a.value, b.value))
    return stmt


def _hoisted(store: _Store) -> _Store:
    """A store that happens where each index of a reduction is 0, moved in front of those loops."""
    conditions = [part for cond in store.conditions for part in conjuncts(cond)]
    reduced = [var for var in store.loops if var not in store.target.vars]
    firsts = {tir.Compare.make("==", var) for var in reduced} - {tir.const(True)}
    if not reduced or firsts != set(conditions):
        return replace(store, conditions=tuple(conditions))
    loops = tuple(var for var in store.loops if var in store.target.vars)
    return _Store(store.target, tir.substitute(store.value, dict.fromkeys(reduced, 0)), loops, ())


def _require_separable(stores: Sequence[_Store]) -> None:
    """Refuse stores unless each iteration of a loop that they share touches only elements of its own."""
    for writer, other in itertools.permutations(stores, 2):
        shared = {var for var in set(writer.loops) & set(other.loops) if not sym.same(var.extent, 1)}
        for access in other.accesses():
            if access.buffer is writer.target.buffer:
                own = {a for a, b in zip(writer.target.dims, access.dims) if a is b}
                if not own.issuperset(shared):
                    raise _NotAFormula


def _term(op: str, value: tir.Expr, total: tir.Load) -> tir.Expr | None:
    """What `value` combines with `total` by `op`: for `total + a * b`, it is `a * b`. None if it does not."""
    if not isinstance(value, tir.Prim):
        return None
    if value.op == "sub" and op == "add" and value.args[0] is total:
        return -value.args[1]
    for first, second in (value.args, value.args[::-1]) if value.op == op else ():
        if first is total:
            return second
        if (inner := _term(op, first, total)) is not None:
            return tir.ops.binary(op, inner, second)
    return None


def _axes_for_loops(target: tir.Load, axes: Sequence[sym.Var]) -> dict[object, object]:
    """Which of `axes` each loop of a store becomes. Each dimension must be swept by a loop of its own."""
    mapping: dict[object, object] = {}
    for index, axis in zip(target.dims, axes):
        if isinstance(index, sym.Var) and index not in mapping and sym.same(index.extent, axis.extent):
            mapping[index] = axis
        elif not (sym.same(index, 0) and sym.same(axis.extent, 1)):
            raise _NotAFormula
    return mapping


def _old_element(previous: te.Tensor | None, axes: tuple[sym.Var, ...], dtype: str) -> tir.Expr:
    """What a buffer holds at `axes` before a store. A cheap formula, such as a sum's 0, is written in."""
    if previous is None:
        return tir.const(0, dtype)
    if isinstance(previous, te.Computed) and not any(
        isinstance(e, tir.Reduce) for e in tir.nodes(previous.body)
    ):
        return previous.at(axes)
    return previous[axes]


def _formula(store: _Store, tensors: Mapping[tir.Buffer, te.Tensor], inline: bool) -> te.Computed:
    """What the store's buffer holds after its loops have run. `tensors` is what each buffer held before."""
    target, buffer = store.target, store.target.buffer
    axes = tir.loop_vars(buffer.shape)
    mapping = _axes_for_loops(target, axes)
    if any(access.buffer is buffer and access is not target for access in store.accesses()):
        raise _NotAFormula  # it reads another element of its own buffer, as a scan does
    before = _old_element(tensors.get(buffer), axes, buffer.dtype)
    mapping |= {var: 0 for var in store.loops if var not in mapping and sym.same(var.extent, 1)}
    reduced = [var for var in store.loops if var not in mapping]
    rewrite = tir.Rewriter({**mapping, target: before}, tensors)

    def under_conditions(value: tir.Expr, otherwise: tir.Expr) -> tir.Expr:
        for cond in reversed(store.conditions):
            value = tir.if_then_else(rewrite(cond), value, otherwise)
        return value

    if not reduced:
        return te.Computed(axes, under_conditions(rewrite(store.value), before), buffer.name, inline)
    # Some loops store to one element again and again. That is a reduction if each only adds a term to it.
    op = next((op for op in _REDUCTIONS if _term(op, store.value, target) is not None), "")
    term = _term(op, store.value, target)
    extents = [tir.Index.make(tir.extent_of(var)) for var in reduced]
    if term is None or any(buffer in expr.reads for expr in (term, *store.conditions, *extents)):
        raise _NotAFormula
    if any(not extent.vars.isdisjoint(reduced) for extent in extents):
        raise _NotAFormula  # the axes of one reduction cannot depend on each other
    reduce_axes = [sym.Var(var.name, extent=rewrite.dim(tir.extent_of(var))) for var in reduced]
    rewrite.done.update(zip(reduced, reduce_axes))
    start = tir.identity(_REDUCTIONS[op], buffer.dtype)
    total = getattr(te, _REDUCTIONS[op])(under_conditions(rewrite(term), start), axis=reduce_axes)
    return te.Computed(axes, total if before is start else tir.ops.binary(op, before, total), buffer.name)


def _as_formulas(
    stmt: tir.Stmt, tensors: Mapping[tir.Buffer, te.Tensor], inline: Set[tir.Buffer]
) -> dict[tir.Buffer, te.Tensor]:
    """`tensors` after the nest `stmt`, with a formula for each of its stores. It may raise `_NotAFormula`."""
    flattener = _Flattener()
    stores: list[_Store] = []
    touched, written = set(tensors), written_by((stmt,))

    def registers() -> set[tir.Buffer]:
        return {place.buffer for place in flattener.registers.values()}

    for store in flattener.stores((stmt,)):
        reads = store.value.reads.union(*(cond.reads for cond in store.conditions))
        if not touched.issuperset(reads - {store.target.buffer}):
            raise _NotAFormula  # it reads what a later store of an earlier iteration wrote
        # A first store that depends on nothing which the nest writes may move, as `T.init()` does.
        movable = store.target.buffer not in touched and reads.isdisjoint([*written, *registers()])
        stores.append(_hoisted(store) if movable else store)
        touched.add(store.target.buffer)
    _require_separable(stores)
    result = dict(tensors)
    for store in stores:
        buffer = store.target.buffer
        if buffer not in result and buffer in store.value.reads:
            raise IRError(
                f"the kernel reads '{buffer.name}' before it writes it; an output starts with no values"
            )
        result[buffer] = _formula(store, result, buffer in inline or buffer in registers())
    return result


def _is_annotated(body: tir.Body) -> bool:
    return any(isinstance(stmt, tir.For) and (stmt.parallel or stmt.mark) for stmt in tir.walk(body))


@contextmanager
def _by_rows(builder: tir.Builder, shape: Sequence[sym.Dim]) -> Iterator[tuple[sym.Dim, ...]]:
    """Loops over `shape`, which share its rows among the threads and sweep each with vectors."""
    last = tir.loop_vars(tuple(shape[-1:]))
    with builder.parallel(shape[:-1]) as row:
        with builder.collect() as body:
            yield (*row, *last)
        builder.emit(tir.For(last[0], tuple(body), mark="vectorized") if last else body[0])


def _as_loops(body: tir.Body, tensors: dict[tir.Buffer, te.Tensor], also: Sequence[tir.Buffer] = ()) -> None:
    """Make `body` the source of the buffers that it writes, and of those in `also`, which it copies."""
    written = list(dict.fromkeys([*written_by(body), *also]))
    if unwritten := [b for b in tir.buffers_of(body) if b not in tensors and b not in written]:
        raise IRError(f"the kernel reads '{unwritten[0].name}' before it writes it")
    loops, builder = te.Loops(), tir.Builder()
    loops.outputs = tuple(te.Written(buffer.shape, buffer.dtype, buffer.name, loops) for buffer in written)
    for buffer, output in zip(written, loops.outputs):
        if buffer in tensors or not any(isinstance(stmt, Verbatim) for stmt in body):
            # What the loops leave out must not be garbage.
            with (_by_rows if _is_annotated(body) else tir.Builder.grid)(builder, buffer.shape) as indices:
                builder.store(output, indices, tensors[buffer][indices] if buffer in tensors else 0)
        tensors[buffer] = output
    plain = [inner for stmt in body for inner in (stmt.body if isinstance(stmt, Verbatim) else (stmt,))]
    loops.body = builder.finish() + tir.Rewriter(buffers=tensors).body(tuple(plain))


def _has_check(stmt: tir.Stmt) -> bool:
    return any(isinstance(inner, tir.Check) for inner in tir.walk((stmt,)))


def to_tensors(
    body: tir.Body,
    inputs: Mapping[tir.Buffer, te.Tensor],
    outputs: Sequence[tir.Buffer],
    inline: Set[tir.Buffer],
) -> dict[tir.Buffer, te.Tensor]:
    """The tensor that each buffer holds after `body` has run."""
    tensors = dict(inputs)
    pending: list[tir.Stmt] = []  # statements that stay loops; neighbouring ones become one loop program
    for position, stmt in enumerate(body):
        if isinstance(stmt, Verbatim):
            _as_loops(tuple(pending), tensors)
            _as_loops((stmt,), tensors)
            pending = []
        elif isinstance(stmt, tir.Declare | tir.Allocate) or _has_check(stmt):
            pending += body[position:]  # what follows is in its scope
            break
        else:
            after = dict(tensors)
            _as_loops(tuple(pending), after)
            try:
                tensors, pending = _as_formulas(stmt, after, inline), []
            except _NotAFormula:
                pending.append(stmt)
    # A check runs only if an output of its loops is needed, so all the kernel's outputs pass through them.
    checks = any(_has_check(stmt) for stmt in pending if not isinstance(stmt, Verbatim))
    _as_loops(tuple(pending), tensors, outputs if checks else ())
    return tensors
