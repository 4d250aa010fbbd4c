"""`call_tir_inplace` as kernels that write into a tensor which already exists.

A kernel that keeps most of its input, as a scatter or an append does, becomes loops over what changes.
Any other is computed aside and copied, so that it reads the old values to the end.
"""

from __future__ import annotations

from functools import reduce
from operator import and_

from relax import ir, sym, te, tir
from relax.errors import UnsupportedError
from relax.ir.rewrite import callees
from relax.lowering.aliasing import Protector, inplace_calls
from relax.lowering.legalize import split
from relax.lowering.stage_kinds import own_indices, reductions
from relax.lowering.tracing import kernel_call, kernel_of, kernel_scalars, shape_of_type
from relax.op.core import fields_of
from relax.op.inplace import CALL_TIR_INPLACE
from relax.sym import Dim
from relax.tir.rewrite import conjuncts


def _span(axis: sym.Var, conditions: list[tir.Expr]) -> tuple[Dim, Dim]:
    """The start and the length of the stretch that the bounds among `conditions` leave. They are removed."""
    start: Dim = 0
    stop = tir.extent_of(axis)
    for part in list(conditions):
        if not isinstance(part, tir.Compare) or part.op == "!=" or tir.FROM_DATA in part.vars:
            continue
        step, rest = sym.split_linear(part.dims[0], axis) or (0, 0)
        if step not in (1, -1) or not tir.is_size(rest):
            continue
        conditions[:] = [other for other in conditions if other is not part]
        zero, equal = -rest * step, int(part.op == "==")
        if step == 1 or equal:
            stop = sym.minimum(stop, zero + equal)
        if step == -1 or equal:
            start = sym.maximum(start, zero + 1 - equal)
    return start, sym.maximum(stop - start, 0)


def _changed_elements(stage: te.Computed, old: te.Tensor) -> te.Tensor | None:
    """Loops for a formula that is `old` wherever some condition fails."""
    own = own_indices(stage)
    body, kept = stage.at(own), old[own]
    if not isinstance(body, tir.Prim) or body.op not in ("if_then_else", "select") or reductions(body):
        return None
    others = [node for node in tir.nodes(body) if isinstance(node, tir.Load) and node.buffer is old]
    if body.args[2] is not kept or any(load is not kept for load in others):
        return None
    conditions = conjuncts(body.args[0])
    spans = [_span(axis, conditions) for axis in stage.axes]
    lengths = [length for _, length in spans]

    def write(builder: tir.Builder, out: te.Tensor) -> None:
        with builder.parallel(lengths[:-1]) as row:
            # Named, the divisions that find the row are done once for all its elements.
            named = [tir.as_index(builder.let(tir.cast(index, "int64"))) for index in row]
            with builder.grid(lengths[-1:]) as last:
                at = tuple(start + index for (start, _), index in zip(spans, (*named, *last)))
                moved = tir.Rewriter(dict(zip(stage.axes, at)), {old: out})
                with builder.when(reduce(and_, map(moved, conditions), tir.const(True))):
                    builder.store(out, at, moved(body.args[1]))

    return te.extern([(stage.shape, stage.dtype)], write, stage.name)[0]


def _after_the_copy(stage: te.Written, old: te.Tensor) -> te.Tensor | None:
    """The rest of loops that begin by copying `old`, and do not read it again."""
    first, rest = stage.loops.body[:1], stage.loops.body[1:]
    statements = list(tir.walk(first))
    if not statements or len(stage.loops.outputs) > 1 or old in tir.buffers_of(rest):
        return None
    *nest, store = statements
    axes = [stmt.var for stmt in nest if isinstance(stmt, tir.For)]
    if len(axes) < len(nest) or not isinstance(store, tir.Store) or store.value is not old[store.target.dims]:
        return None
    extents = list(map(tir.extent_of, axes))
    if not sym.same(sym.product(extents), old.size) or not sym.same(
        store.target.offset, sym.ravel(axes, extents)
    ):
        return None
    loops = te.Loops()
    loops.outputs = (te.Written(stage.shape, stage.dtype, stage.name, loops),)
    loops.body = tir.Rewriter(buffers={stage: loops.outputs[0]}).body(rest)
    return loops.outputs[0]


def _updating(kernel: te.PrimFunc, position: int) -> te.PrimFunc | None:
    """`kernel` without its input at `position`, for an output that starts with that input's values."""
    stage, old = kernel.outputs[0], kernel.inputs[position]
    if stage.shape != old.shape:
        return None
    if isinstance(stage, te.Written):
        output = _after_the_copy(stage, old)
    else:
        output = _changed_elements(stage, old) if isinstance(stage, te.Computed) else None
    others = [tensor for tensor in kernel.inputs if tensor is not old]
    return None if output is None else te.PrimFunc.of(others, [output], kernel.guards)


def _into(call: ir.Call, target: ir.Expr) -> ir.Call:
    return call.replace(args=[*call.args[:2], ir.ShapeExpr(kernel_scalars(call)), target])


def _copy(emitter: ir.Emitter, tensor: ir.Expr) -> ir.Call:
    source = te.placeholder(shape_of_type(tensor.ty), tensor.dtype, "source")
    kernel = te.PrimFunc.of([source], [source])
    return kernel_call(emitter.add_func(kernel, "copy"), kernel, [tensor], {}, False).replace(copies=True)


def _lowered(emitter: ir.Emitter, call: ir.Call) -> ir.Expr:
    func, args = kernel_of(call, emitter.functions), list(call.args[1])
    shapes = [shape_of_type(ty) for ty in (*(arg.ty for arg in args), *fields_of(call.ty_args[0]))]
    with te.tracing():  # the calls of the pieces repeat these checks
        values = func.bind(shapes, kernel_scalars(call))
    name, exprs = str(call.args[0]), dict(zip(func.inputs, args))
    pending = {out: func.inputs[i] for out, i in zip(func.outputs, call.attrs.inplace_indices) if i != -1}
    pieces = split(emitter, func, name)
    for callee, kernel, read, written in pieces:
        old = pending.get(written[0])
        alone = old in read and sum(old in piece[2] for piece in pieces) == 1
        if old and alone and (update := _updating(kernel, read.index(old))):
            operands = [exprs[tensor] for tensor in read if tensor is not old]
            plain = kernel_call(emitter.add_func(update, f"{name}_in_place"), update, operands, values, False)
            exprs[written[0]] = emitter.emit(_into(plain, exprs[pending.pop(written[0])]))
        else:
            plain = kernel_call(callee, kernel, [exprs[tensor] for tensor in read], values, True)
            result = emitter.emit(plain.replace(copies=True))
            exprs.update(zip(written, result if isinstance(result.ty, ir.TupleType) else [result]))
    for output, old in pending.items():
        exprs[output] = emitter.emit(_into(_copy(emitter, exprs[output]), exprs[old]))
    results = [exprs[output] for output in func.outputs]
    return ir.Tuple(results) if isinstance(call.ty, ir.TupleType) else results[0]


def lower_inplace_calls(mod: ir.IRModule, supported: bool, target: str) -> ir.IRModule:
    """For the assembler alone: a `call_tir` of the result may have a fourth operand, which it writes into.

    A function that overwrites parameters lists them in its attribute `written_params`.
    """
    emitter = ir.Emitter(mod)
    for name, func in mod.functions.items():
        if not isinstance(func, ir.Function) or not any(inplace_calls(func)):
            continue
        if not supported:
            raise UnsupportedError(f"'{name}' uses call_tir_inplace, which the target '{target}' lacks")
        protector = Protector(func, mod.functions, lambda tensor: _copy(emitter, tensor))
        if protector.written and any(name in callees(other) for other in mod.functions.values()):
            raise UnsupportedError(
                f"'{name}' overwrites its parameter '{func.params[protector.written[0]].name_hint}' with "
                "call_tir_inplace, so it can be called from outside the module only"
            )

        def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
            value = binding.value
            if isinstance(value, ir.Call) and value.op is CALL_TIR_INPLACE:
                return _lowered(emitter, value)
            again = binding.var in protector.rebound and isinstance(value, ir.Var | ir.Tuple)
            return value if again and isinstance(binding, ir.VarBinding) else None

        noted = protector.function.with_attr("written_params", protector.written)
        emitter.functions[name] = ir.rewrite_bindings(noted, visit, emitter)
    return emitter.get()
