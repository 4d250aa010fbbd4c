"""Which variables may share memory, and the copies that keep a `call_tir_inplace` from changing a value.

To every pass, the call is pure. Its writes become real only here, when the order of the bindings is final.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from relax import ir
from relax.errors import IRError, UnsupportedError
from relax.ir.expr import as_seq
from relax.lowering.stage_kinds import is_reshape
from relax.lowering.tracing import is_concrete, kernel_of
from relax.op.core import CALL_TIR, SHAPE_OF
from relax.op.definition import Operator
from relax.op.inplace import CALL_TIR_INPLACE

_Memory: TypeAlias = frozenset[object]
"""The places where a tensor may lie."""
_Holding: TypeAlias = "_Memory | tuple[_Holding, ...]"
_CONSTANT, _FOREIGN = "a constant", "whatever a called function returns"


class _Given:
    """The memory of a tensor in the parameter at `position`, or for -1 of one that a closure gets."""

    def __init__(self, position: int) -> None:
        self.position = position


def _whole(holding: _Holding) -> _Memory:
    return frozenset().union(*map(_whole, holding)) if isinstance(holding, tuple) else holding


def _each(ty: ir.Type | None, memory: Callable[[], _Memory]) -> _Holding:
    if isinstance(ty, ir.TupleType):
        return tuple(_each(field, memory) for field in ty.fields)
    return frozenset() if isinstance(ty, ir.ShapeType | ir.PrimType) else memory()


def _fresh() -> _Memory:
    return frozenset([object()])


def _either(a: _Holding, b: _Holding) -> _Holding:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_either, a, b))
    return _whole((a, b))


def inplace_calls(func: object) -> Iterator[ir.Call]:
    pending: list[object] = [func]
    while pending:
        if isinstance(value := pending.pop(), ir.Function | ir.SeqExpr):
            pending += [b.value for b in (value.seq if isinstance(value, ir.Function) else value).bindings]
        elif isinstance(value, ir.If):
            pending += [value.true_branch, value.false_branch]
        elif isinstance(value, ir.Call) and value.op is CALL_TIR_INPLACE:
            yield value


class Protector:
    """Sweeps one function. `copy` gives the expression for a tensor's values in new memory.

    In the `function` that it makes, a variable is bound again, to its copy, after a write that would change
    it; `rebound` has those variables.
    """

    def __init__(
        self, func: ir.Function, functions: Mapping[str, Any], copy: Callable[[ir.Expr], ir.Expr]
    ) -> None:
        self._functions, self._copy = functions, copy
        self._holds: dict[ir.Expr, _Holding] = {}
        self.rebound: set[ir.Expr] = set()
        self.to_caller: dict[ir.Var, list[bool]] = {}
        """For each in-place call, which of its outputs overwrite a parameter."""
        for position, param in enumerate(func.params):
            self._holds[param] = _each(param.ty, lambda: frozenset([_Given(position)]))
        body, _, written = self._seq(func.seq)
        self.function = func.replace(body=body)
        self.written = sorted({place.position for place in written if isinstance(place, _Given)})
        """The positions of the parameters that it overwrites."""

    def _holding(self, expr: ir.Expr) -> _Holding:
        if isinstance(expr, ir.Tuple):
            return tuple(map(self._holding, expr.fields))
        if isinstance(expr, ir.TupleGetItem):
            whole = self._holding(expr.tuple_value)
            return whole[expr.index] if isinstance(whole, tuple) else whole
        if isinstance(expr, ir.Constant):
            return frozenset([_CONSTANT])
        if isinstance(expr, ir.Call) and expr.op is CALL_TIR and is_reshape(kernel_of(expr, self._functions)):
            return _each(expr.ty, lambda: _whole(self._holding(expr.args[1])) or _fresh())
        if isinstance(expr, ir.Call) and (expr.op is CALL_TIR or isinstance(expr.op, Operator)):
            return _each(expr.ty, _fresh)
        if isinstance(expr, ir.Call | ir.Function):
            seen = _whole(tuple(map(self._holding, ir.used_vars(expr))))
            return _each(expr.ty, lambda: seen | {_FOREIGN})
        return self._holds.get(expr, frozenset())

    def _seq(self, seq: ir.SeqExpr) -> tuple[ir.SeqExpr, _Holding, _Memory]:
        """The protected sequence, what its result holds, and the memory that it overwrites."""
        values = [*(binding.value for binding in seq.bindings), seq.body]
        last_read = {
            var: time
            for time, value in enumerate(values)
            if getattr(value, "op", None) is not SHAPE_OF
            for var in ir.used_vars(value)
        }
        outer, self._holds = self._holds, dict(self._holds)
        bindings: list[ir.Binding] = []
        overwritten: _Memory = frozenset()
        for time, binding in enumerate(seq.bindings):
            value, holding, written = self._value(binding, bindings)
            saved = {
                var: self._saved(var, written, bindings)
                for var, last in (last_read.items() if written else ())
                if last > time and var in self._holds and _whole(self._holds[var]) & written
            }
            bindings.append(binding if value is binding.value else ir.VarBinding(binding.var, value))
            self._holds[binding.var] = holding
            for var, kept in saved.items():
                bindings.append(ir.VarBinding(var, kept))
                self._holds[var] = self._holding(kept)
                self.rebound.add(var)
            overwritten |= written
        result, self._holds = self._holding(seq.body), outer
        return ir.SeqExpr([ir.BindingBlock(bindings)], seq.body), result, overwritten

    def _saved(self, expr: ir.Expr, written: _Memory | None, bindings: list[ir.Binding]) -> ir.Expr:
        """`expr`, with a copy for each tensor that may lie in `written`; for None, anywhere."""
        if written is not None and not _whole(self._holding(expr)) & written:
            return expr
        if isinstance(expr.ty, ir.TupleType):
            return ir.Tuple([self._saved(field, written, bindings) for field in expr])
        if not is_concrete(expr.ty):
            raise IRError(
                f"'{expr}' may hold a tensor that call_tir_inplace overwrites, and is used afterwards. "
                f"It is {expr.ty}, which cannot be copied; use it before that call, or use call_tir"
            )
        bindings.append(ir.VarBinding(kept := ir.Var("kept", expr.ty), self._copy(expr)))
        self._holds[kept] = _fresh()
        return kept

    def _value(self, binding: ir.Binding, bindings: list[ir.Binding]) -> tuple[ir.Expr, _Holding, _Memory]:
        value = binding.value
        if isinstance(value, ir.If):
            (then, a, first), (otherwise, b, second) = (
                self._seq(as_seq(branch)) for branch in (value.true_branch, value.false_branch)
            )
            return ir.If(value.cond, then, otherwise), _either(a, b), first | second
        if isinstance(value, ir.Function) and any(inplace_calls(value)):
            return self._closure(value), self._holding(value), frozenset()
        if isinstance(value, ir.Call) and value.op is CALL_TIR_INPLACE:
            return self._call(binding.var, value, bindings)
        return value, self._holding(value), frozenset()

    def _closure(self, func: ir.Function) -> ir.Function:
        outer, given = self._holds, frozenset([_Given(-1)])
        self._holds = dict.fromkeys([*func.params, *ir.free_vars(func)], given)
        body, _, written = self._seq(func.seq)
        self._holds = outer
        if written & given:
            raise UnsupportedError("call_tir_inplace cannot overwrite what a closure is given or captures")
        return func.replace(body=body)

    def _call(
        self, var: ir.Var, call: ir.Call, bindings: list[ir.Binding]
    ) -> tuple[ir.Expr, _Holding, _Memory]:
        args, indices = list(call.args[1]), call.attrs.inplace_indices
        # A pass may have found that a result equals a parameter, which the program never meant to change.
        allowed = call.attrs.get("to_caller") or [True] * len(indices)
        written: _Memory = frozenset()
        outputs: list[_Memory] = []
        for index, may_reach_caller in zip(indices, allowed):
            if index == -1:
                outputs.append(_fresh())
                continue
            memory = _whole(self._holding(args[index]))
            given = any(isinstance(place, _Given) for place in memory)
            if given and may_reach_caller and _CONSTANT in memory:
                raise IRError(f"call_tir_inplace overwrites '{args[index]}', a parameter or else a constant")
            if memory & (written | {_CONSTANT, _FOREIGN}) or (given and not may_reach_caller):
                args[index] = self._saved(args[index], None, bindings)
            outputs.append(_whole(self._holding(args[index])))
            written |= outputs[-1]
        for index in set(range(len(args))) - set(indices):
            args[index] = self._saved(args[index], written, bindings)
        self.to_caller[var] = [any(isinstance(place, _Given) for place in memory) for memory in outputs]
        protected = call.replace(args=[call.args[0], ir.Tuple(args), *call.args[2:]])
        return protected, tuple(outputs) if isinstance(call.ty, ir.TupleType) else outputs[0], written


def note_writes_to_caller(mod: ir.IRModule) -> ir.IRModule:
    """Mark the in-place calls that overwrite a parameter, before any pass can make others seem to."""
    mod = ir.normalize_module(mod)
    functions = dict(mod.functions)
    for name, func in mod.functions.items():
        if isinstance(func, ir.Function) and any(inplace_calls(func)):
            marks = Protector(func, mod.functions, lambda tensor: tensor).to_caller

            def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
                call = binding.value
                if binding.var not in marks or not isinstance(call, ir.Call):
                    return None
                return call.replace(to_caller=marks[binding.var])

            functions[name] = ir.rewrite_bindings(func, visit, ir.Emitter(mod))
    return mod.with_functions(functions)
