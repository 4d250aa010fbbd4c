"""Branches and loops in the IR. A loop is a closure that calls itself last."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from relax import ir, op, sym
from relax.errors import ModelError, ShapeError
from relax.ir.emitter import normal_function
from relax.ir.expr import VarBinding
from relax.sym import Dim
from relax_frontend_onnx.builder import Builder
from relax_frontend_onnx.kinds import joined, kind_of, packed, seen_from, type_of, unpacked
from relax_frontend_onnx.values import Kind, Value, has_open_rank, integers

Branch: TypeAlias = Callable[..., Sequence[Value]]
Step: TypeAlias = Callable[[ir.Expr, Sequence[Value]], Sequence[Value]]
"""From the number of an iteration and the state before it, to the state after it."""


class RanksDiffer(Exception):
    """The branches give tensors of different ranks, so whatever uses them must be built once for each."""

    def __init__(self, cond: ir.Expr, branches: Sequence[Branch]) -> None:
        self.cond, self.branches = cond, branches


def _block(builder: Builder, build: Branch) -> tuple[ir.SeqExpr, list[Kind]]:
    symbols = builder.emitter.scope.symbols
    with builder.scope():
        values = build()
        body = builder.close(ir.Tuple(list(map(packed, values))))
    return body, [seen_from(kind_of(value), symbols) for value in values]


def _fields(builder: Builder, value: ir.Expr, kinds: Sequence[Kind]) -> list[Value]:
    return [unpacked(builder, builder.emitter.bind(value[i]), kind) for i, kind in enumerate(kinds)]


def _inlined(builder: Builder, build: Branch, same_ranks: bool) -> Sequence[Value]:
    values = build()
    if same_ranks and any(map(has_open_rank, values)):
        builder.count_retry()
        raise RanksDiffer(ir.const(True), [build])
    return values


def branch(builder: Builder, cond: ir.Expr, branches: Sequence[Branch], same_ranks: bool) -> Sequence[Value]:
    """The values of the first branch if `cond` holds, and else those of the second."""
    cond = builder.emit(op.reshape(cond, ()))
    if isinstance(cond, ir.Constant):
        return _inlined(builder, branches[0 if cond.data else 1], same_ranks)
    blocks, errors = [], {}
    with builder.outside_dataflow():
        for position, build in enumerate(branches):
            try:
                blocks.append(_block(builder, build))
            except ShapeError as error:
                errors[position] = error
    if len(errors) == 2:
        raise errors[0]
    if errors:
        # Exporters guard what suits only some shapes by a branch. It is an error only if it is taken.
        ((failed, reason),) = errors.items()
        (taken,) = builder.read_integers(cond)
        builder.require(sym.equal(taken, failed), str(reason))
        builder.count_retry()
        return _inlined(builder, branches[1 - failed], same_ranks)
    (then, first), (otherwise, second) = blocks
    if len(first) != len(second):
        raise ModelError(f"one branch gives {len(first)} values, and the other {len(second)}")
    kinds = list(map(joined, first, second))
    if same_ranks and any(kind.dims is None and isinstance(type_of(kind), ir.TensorType) for kind in kinds):
        builder.count_retry()
        raise RanksDiffer(cond, branches)
    with builder.outside_dataflow():
        result = builder.emitter.bind(ir.If(builder.operand(cond), then, otherwise))
    return _fields(builder, result, kinds)


def _recursion(
    builder: Builder,
    kinds: Sequence[Kind],
    going_on: Callable[[ir.Expr, Sequence[Value]], ir.Expr],
    step: Step,
) -> tuple[VarBinding, list[Kind]]:
    """The loop as a function for a state of `kinds`, and the kinds that one step leaves."""
    emitter, is_pure = builder.emitter, builder.is_pure
    types = list(map(type_of, kinds))
    index = ir.Var("iteration", ir.TensorType((), "int64"))
    params = [index, *(ir.Var(emitter.get_unique_name("state"), ty) for ty in types)]
    result = ir.TupleType(types)
    itself = ir.Var(
        emitter.get_unique_name("loop"), ir.FuncType([ir.TensorType((), "int64"), *types], result, is_pure)
    )
    symbols = emitter.scope.symbols
    with builder.scope(params), builder.iterating(index):
        state = [unpacked(builder, param, kind) for param, kind in zip(params[1:], kinds)]
        cond = builder.emit(going_on(index, state))
        with builder.outside_dataflow():
            with builder.scope():
                after = step(index, state)
                if len(after) != len(state):
                    raise ModelError(f"the body carries {len(after)} values on, but needs {len(state)}")
                left = [joined(kind, seen_from(kind_of(value), symbols)) for kind, value in zip(kinds, after)]
                args = builder.emit(ir.Tuple([index + 1, *map(packed, after)])).operands
                # Until the kinds have settled, the call would not fit, and the function is thrown away.
                fits = left == list(kinds)
                with builder.outside_dataflow():
                    call = emitter.bind(ir.Call(itself, list(map(builder.operand, args)) if fits else params))
                again = builder.close(call)
            with builder.scope():
                done = builder.close(ir.Tuple(params[1:]))
            choice = emitter.bind(ir.If(builder.operand(cond), again, done))
        body = builder.close(choice)
    return VarBinding(itself, normal_function(params, body, result, is_pure, None)), left


def loop(
    builder: Builder,
    going_on: Callable[[ir.Expr, Sequence[Value]], ir.Expr],
    step: Step,
    state: Sequence[Value],
) -> list[Value]:
    """The state after `step` was applied for as long as `going_on(iteration, state)` held."""
    kinds = list(map(kind_of, state))
    args = builder.emit(ir.Tuple([integers(0), *map(packed, state)])).operands
    with builder.outside_dataflow():
        while True:
            was_pure = builder.is_pure
            binding, left = _recursion(builder, kinds, going_on, step)
            if left == kinds and was_pure == builder.is_pure:
                break
            builder.count_retry()
            kinds = left
        builder.emitter.append(binding)
        result = builder.emitter.bind(ir.Call(binding.var, list(map(builder.operand, args))))
    return _fields(builder, result, kinds)


def repeat(builder: Builder, count: Dim, step: Step, state: Sequence[Value]) -> list[Value]:
    """The state after `count` steps."""
    return loop(builder, lambda index, _: index < integers(count), step, state)
