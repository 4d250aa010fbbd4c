"""The passes that turn operators and fused functions into calls of kernels, and split those for schedules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from relax import ir, sym, te
from relax.ir.infer import bind_arguments
from relax.ir.rewrite import callees
from relax.lowering.storage import inlined, plan_storage
from relax.lowering.tracing import (
    Tracer,
    is_arithmetic,
    kernel_call,
    kernel_of,
    kernel_operands,
    kernel_scalars,
    shape_of_type,
)
from relax.op.core import CALL_TIR, fields_of, tensor_to_shape
from relax.te.prim_func import rebuild
from relax.transform import PassContext, module_pass


def legalized(emitter: ir.Emitter, call: ir.Call) -> ir.Expr:
    """A call of an operator as calls of kernels."""
    tracer = Tracer(emitter.functions)
    with te.tracing() as guards:
        result = tracer.expand(call)
    func, args = tracer.function(result, guards)
    name = str(call.op).rpartition(".")[2]
    if any(isinstance(var, te.DataSize) for var in func.symbols):
        return emit_pieces(emitter, func, split(emitter, func, name), args, {}, isinstance(result, tuple))
    return kernel_call(emitter.add_func(func, name), func, args, {}, isinstance(result, tuple))


def _customized(mod: ir.IRModule, rules: Mapping[ir.Expr, Any]) -> ir.IRModule:
    builder = ir.BlockBuilder(mod)

    def visit(_: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call = binding.value
        return rules[call.op](builder, call) if isinstance(call, ir.Call) and call.op in rules else None

    for name, func in mod.functions.items():
        if isinstance(func, ir.Function):
            builder.functions[name] = ir.rewrite_bindings(func, visit, builder)
    return builder.get()


@module_pass(name="LegalizeOps", required=["ResolveShapes"])
def legalize_ops(
    mod: ir.IRModule, ctx: PassContext, *, customize_legalize_map: Mapping[str, Any] | None = None
) -> ir.IRModule:
    """Replace each call of a tensor operator by a `call_tir` of its kernel.

    `customize_legalize_map` maps operators' names to functions `(bb, call)` that replace their calls.
    """
    if customize_legalize_map:
        mod = _customized(mod, {ir.Op.get(name): rule for name, rule in customize_legalize_map.items()})

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        value = binding.value
        wanted = isinstance(value, ir.Call) and value.op is not CALL_TIR and is_arithmetic(value)
        return legalized(emitter, value) if wanted and isinstance(value, ir.Call) else None

    return ir.rewrite_module(mod, lambda func: visit)


def is_traceable(func: ir.Function) -> bool:
    """Whether all of `func` can become one kernel."""
    flat = isinstance(func.ret_ty, ir.TensorType | ir.TupleType) and not ir.free_vars(func)
    return (
        flat
        and all(isinstance(ty, ir.TensorType) for ty in fields_of(func.ret_ty or ir.ObjectType()))
        and all(
            isinstance(binding, ir.VarBinding)
            and (
                is_arithmetic(binding.value) or isinstance(binding.value, ir.Var | ir.Tuple | ir.TupleGetItem)
            )
            for binding in func.seq.bindings
        )
    )


def called_function(value: ir.Expr, functions: Mapping[str, Any]) -> ir.Function | None:
    """The function that `value` calls, if it stands in the call itself or in the module."""
    callee = value.op if isinstance(value, ir.Call) else None
    callee = functions.get(callee.name_hint) if isinstance(callee, ir.GlobalVar) else callee
    return callee if isinstance(callee, ir.Function) else None


@module_pass(name="FuseTIR", required=["ResolveShapes"])
def fuse_tir(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Replace each call of a `Primitive` function by a `call_tir` of one kernel."""
    traced: dict[ir.Function, tuple[ir.GlobalVar, te.PrimFunc, list[ir.Expr], bool]] = {}

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call, func = binding.value, called_function(binding.value, mod.functions)
        if func is None or not isinstance(call, ir.Call) or "Primitive" not in func.attrs:
            return None
        if func not in traced:
            if not is_traceable(func):
                return None  # InlineFunctions opens it
            tracer = Tracer(mod.functions)
            with te.tracing() as guards:
                for inner in func.seq.bindings:
                    tracer.values[inner.var] = tracer.expand(inner.value)
                result = tracer.operand(func.seq.body)
            kernel, sources = tracer.function(result, guards)
            name = "fused"
            if isinstance(call.op, ir.GlobalVar):
                name = call.op.name_hint
                del emitter.functions[name]
            traced[func] = emitter.add_func(kernel, name), kernel, sources, isinstance(result, tuple)
        callee, kernel, sources, as_tuple = traced[func]
        given: dict[ir.Expr, ir.Expr] = dict(zip(func.params, call.args))

        def argument(source: ir.Expr) -> ir.Expr:
            return given.get(source) or source.with_operands([argument(part) for part in source.operands])

        types = [[expr.ty or ir.ObjectType() for expr in side] for side in (func.params, call.args)]
        values = bind_arguments(types[0], types[1], str(call.op))
        return kernel_call(callee, kernel, list(map(argument, sources)), values, as_tuple)

    return ir.rewrite_module(mod, lambda func: visit)


Piece = tuple[ir.GlobalVar, te.PrimFunc, tuple[te.Tensor, ...], tuple[te.Tensor, ...]]
"""A kernel of one stage, and the tensors of the whole that it reads and writes."""


def split(emitter: ir.Emitter, func: te.PrimFunc, name: str) -> list[Piece]:
    """Add to the module a kernel for each tensor of `func` that is stored."""
    stored = plan_storage(func.outputs)
    roots = [stage for stage in te.stages(func.outputs) if stage in stored and type(stage) is not te.Tensor]
    pieces: list[Piece] = []
    done: set[te.Tensor] = set()
    for stage in roots:
        if stage in done:
            continue
        written = stage.loops.outputs if isinstance(stage, te.Written) else (stage,)
        done.update(written)
        formulas = (inlined(stage, stored),) if isinstance(stage, te.Computed) else written
        read = formulas[0].inputs
        sizes: dict[sym.Var, sym.Dim] = {
            var: var.symbol
            for tensor in (*formulas, *read)
            for var in te.symbols_of(tensor)
            if isinstance(var, te.DataSize)
        }
        inputs = [te.placeholder([sym.substitute(d, sizes) for d in t.shape], t.dtype, t.name) for t in read]
        with te.tracing() as guards:
            for guard in func.guards:
                if all(var in sizes or not isinstance(var, te.DataSize) for var in guard.cond.vars):
                    te.require(sym.substitute_cond(guard.cond, sizes) if sizes else guard.cond, guard.message)
        kernel = te.PrimFunc.of(inputs, rebuild(formulas, dict(zip(read, inputs)), sizes), guards, func.attrs)
        callee = emitter.add_func(kernel, name if stage is roots[-1] else f"{name}_{stage.name}")
        pieces.append((callee, kernel, read, written))
    return pieces


def emit_pieces(
    emitter: ir.Emitter,
    func: te.PrimFunc,
    pieces: list[Piece],
    args: Sequence[ir.Expr],
    values: Mapping[sym.Var, sym.Dim],
    as_tuple: bool,
) -> ir.Expr:
    exprs: dict[te.Tensor, ir.Expr] = dict(zip(func.inputs, args))
    sizes = {
        var.source: var.symbol
        for stage in te.stages(func.outputs)
        for var in te.symbols_of(stage)
        if isinstance(var, te.DataSize)
    }
    values = dict(values)
    for callee, kernel, read, written in pieces:
        call = kernel_call(callee, kernel, [exprs[tensor] for tensor in read], values, len(written) > 1)
        if len(pieces) == 1 and written == func.outputs and as_tuple == (len(written) > 1):
            return call
        result = emitter.emit(call)
        exprs.update(zip(written, result if len(written) > 1 else [result]))
        for tensor in written:
            if tensor in sizes:
                values[sizes[tensor]] = size = sym.Var(sizes[tensor].name)
                emitter.match_cast(tensor_to_shape(exprs[tensor]), ir.ShapeType([size]))
    return ir.Tuple([exprs[tensor] for tensor in func.outputs]) if as_tuple else exprs[func.outputs[0]]


@module_pass(name="SplitKernels", required=["FuseTIR", "LegalizeOps"])
def split_kernels(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Leave each kernel one formula or one loop program, which is what a schedule takes."""
    known: dict[te.PrimFunc, list[Piece]] = {}

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call = binding.value
        if not isinstance(call, ir.Call) or call.op is not CALL_TIR:
            return None
        func, args = kernel_of(call, mod.functions), kernel_operands(call)
        if func not in known:
            known[func] = split(emitter, func, str(call.args[0]).removeprefix("fused_"))
        shapes = [shape_of_type(ty) for ty in (*(arg.ty for arg in args), *fields_of(call.ty_args[0]))]
        with te.tracing():  # the pieces have the same inputs and guards, so their calls repeat these checks
            values = func.bind(shapes, kernel_scalars(call))
        return emit_pieces(emitter, func, known[func], args, values, isinstance(call.ty, ir.TupleType))

    result = ir.rewrite_module(mod, lambda func: visit)
    called = {name for func in result.functions.values() for name in callees(func)}
    return result.with_functions({n: f for n, f in result.functions.items() if f not in known or n in called})
