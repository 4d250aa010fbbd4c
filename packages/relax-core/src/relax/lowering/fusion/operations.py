"""The operators of one block, traced into one graph of tensor expressions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

from relax import ir, te, tir
from relax.ir.traversal import flatten
from relax.lowering.tracing import Tracer, is_arithmetic, is_immediate, leaves
from relax.op.core import CALL_TIR


@dataclass(eq=False)
class Operation:
    """A call of an operator or a kernel, as tensor expressions."""

    var: ir.Var
    call: ir.Call
    position: int
    """Among the operations of its block."""
    operands: list[te.Tensor]
    stages: list[te.Tensor]
    """The tensors that its body defines, and the formulas of its scalar operands."""
    results: list[te.Tensor]
    guards: Sequence[te.Guard]
    immediates: dict[te.Tensor, ir.Constant]
    """The operands that are scalar constants."""

    @cached_property
    def name(self) -> str:
        return str(self.call.args[0]) if self.call.op is CALL_TIR else str(self.call.op).rpartition(".")[2]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for calls whose stages are the same formulas, but for the values of `immediates`."""
        call = self.call
        numbers = [repr(x.value) for arg in call.args for x in flatten(arg) if isinstance(x, ir.PrimValue)]
        if call.op is CALL_TIR:
            return call.args[0], call.ty, *(arg.ty for arg in call.args[1:]), *numbers
        return call.op, call.attrs, *(arg.ty for arg in call.args), *numbers


def _stored_wide(result: te.Computed) -> te.Tensor:
    """A result of float16 arithmetic as two stages: one in float32, and its narrowing.

    Readers compute the second themselves, so if the result must be stored for them, the first is. Whether a
    square or a sum overflows then does not depend on where a kernel ends.
    """
    wide = te.Computed(result.axes, tir.widen(_formula(result)), result.name)
    return te.compute(wide.shape, lambda *i: tir.narrow(wide[i], "float16"), "narrow", inline=True)


def _formula(stage: te.Computed) -> tir.Expr:
    """The body of `stage`, or if it is a view of a narrowing, that narrowing of a view."""
    body = stage.body
    if isinstance(body, tir.Load) and isinstance(body.buffer, te.Computed) and body.buffer.inline:
        return body.buffer.at(body.dims)
    return body


def _may_be_unrounded(stage: te.Tensor) -> TypeGuard[te.Computed]:
    """Whether `stage` is float16 arithmetic or a view of such, and no cast or choice among stored values."""
    if stage.dtype != "float16" or not isinstance(stage, te.Computed):
        return False
    body = _formula(stage)
    return isinstance(body, tir.Prim | tir.Reduce) and body.op not in ("cast", "if_then_else", "reinterpret")


class TracedBlock(Tracer):
    """The calls among `bindings` that are `wanted`, and the items that are taken of their tuples.

    `stays_wide` tells whether a float16 result may be stored in float32.
    """

    def __init__(
        self,
        bindings: Sequence[ir.Binding],
        wanted: Callable[[ir.Call], bool],
        functions: Mapping[str, Any],
        stays_wide: Callable[[ir.Var], bool],
    ) -> None:
        super().__init__(functions)
        self._stays_wide = stays_wide
        self.traced: dict[ir.Var, Any] = {}
        """The tensor, or tuple of tensors, of each binding that was traced."""
        self.operations: dict[ir.Var, Operation] = {}
        self.owners: dict[te.Tensor, Operation] = {}
        self._immediates: dict[te.Tensor, ir.Constant] = {}
        for binding in bindings:
            var, value = binding.var, binding.value
            if isinstance(binding, ir.MatchCast):
                continue
            if isinstance(value, ir.TupleGetItem) and value.tuple_value in self.traced:
                self.traced[var] = self.values[var] = self.expand(value)
            elif isinstance(value, ir.Call) and is_arithmetic(value) and wanted(value):
                self._trace(var, value)

    def operand(self, expr: ir.Expr) -> Any:
        # Each use of a scalar gets a formula of its own, so that no stage belongs to two operations.
        if isinstance(expr, ir.Constant) and is_immediate(expr):
            self._immediates[formula := self.leaf(expr)] = expr
            return formula
        is_number = isinstance(expr.ty, ir.PrimType) and (
            type(expr) is ir.PrimValue or expr.ty.value is not None
        )
        return self.leaf(expr) if is_number or isinstance(expr, ir.Tuple) else super().operand(expr)

    def _trace(self, var: ir.Var, call: ir.Call) -> None:
        args = self.arguments(call)
        with te.tracing() as guards:
            result = self.apply(call, args)
        operands = [leaf for leaf in leaves(tuple(args)) if isinstance(leaf, te.Tensor)]
        # An operator may return an operand as it is, or one tensor twice. Each result must be its own.
        results: list[te.Tensor] = []
        for tensor in leaves(result):
            shared = tensor in operands or tensor in results
            if shared:
                tensor = te.compute(tensor.shape, tensor, "copy")
            elif call.op is not CALL_TIR and _may_be_unrounded(tensor) and self._stays_wide(var):
                tensor = _stored_wide(tensor)
            results.append(tensor)
        stages = [
            stage
            for stage in te.stages(results, beyond=self.owners)
            if stage not in self.owners and type(stage) is not te.Tensor
        ]
        if any(isinstance(size, te.DataSize) for stage in stages for size in te.symbols_of(stage)):
            return  # The host must read that size between two kernels, which LegalizeOps sees to.
        # A view of a narrowing reads the stage behind that operand.
        behind = (source for stage in stages for source in stage.inputs if source in self.owners)
        operands += [source for source in dict.fromkeys(behind) if source not in operands]
        stages.sort(key=lambda stage: stage.serial)
        immediates = {tensor: self._immediates[tensor] for tensor in operands if tensor in self._immediates}
        operation = Operation(var, call, len(self.operations), operands, stages, results, guards, immediates)
        self.operations[var] = operation
        self.owners |= dict.fromkeys(stages, operation)
        self.traced[var] = self.values[var] = tuple(results) if isinstance(result, tuple) else results[0]
