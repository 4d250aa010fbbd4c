"""AbsorbPadding: a convolution reads its border as zeros, so no launch has to write a padded copy.

Fusion stores the operands of a contraction, since a CPU reads each element many times. A GPU reads a tile
once, into shared memory, and the copy instruction itself fills in zeros.
"""

from __future__ import annotations

from relax import ir, te, tir
from relax.lowering.stage_kinds import Kind, kind_of
from relax.lowering.storage import inlined
from relax.lowering.tracing import kernel_call, kernel_of, kernel_operands, kernel_scalars, shape_of_type
from relax.op.core import CALL_TIR, fields_of
from relax.transform import PassContext, module_pass


def _stage(emitter: ir.Emitter, value: ir.Expr | None, kind: Kind) -> te.Computed | None:
    """The formula of `value`, if that is a call of a kernel of this kind on tensors."""
    if not isinstance(value, ir.Call) or value.op is not CALL_TIR:
        return None
    stage = kernel_of(value, emitter.functions).outputs[0]
    plain = all(isinstance(expr.ty, ir.TensorType) for expr in (value, *kernel_operands(value)))
    return stage if plain and isinstance(stage, te.Computed) and kind_of(stage) is kind else None


def _is_padding(emitter: ir.Emitter, value: ir.Expr | None) -> bool:
    stage = _stage(emitter, value, Kind.SELECTION)
    return (
        stage is not None
        and isinstance(stage.body.args[1], tir.Load)
        and stage.body.args[2] is tir.const(0, stage.dtype)
    )


@module_pass(name="AbsorbPadding", required=["SplitKernels"])
def absorb_padding(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Move each padding with zeros into the contractions that read it. DeadCodeElimination clears up."""

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call = binding.value
        if not isinstance(call, ir.Call) or _stage(emitter, call, Kind.CONTRACTION) is None:
            return None
        paddings = {}
        for arg in kernel_operands(call):
            value = emitter.lookup_binding(arg)
            if isinstance(value, ir.Call) and _is_padding(emitter, value):
                # A variable of a dataflow block is out of reach in any other.
                local = any(isinstance(source, ir.DataflowVar) for source in kernel_operands(value))
                if isinstance(arg, ir.DataflowVar) or not local:
                    paddings[arg] = value
        if not paddings:
            return None
        inputs: dict[ir.Expr, te.Tensor] = {}

        def traced(call: ir.Call) -> te.Tensor:
            func = kernel_of(call, emitter.functions)
            operands = [
                traced(paddings[arg])
                if arg in paddings and call is binding.value
                else inputs.setdefault(
                    arg, te.placeholder(shape_of_type(arg.ty), declared.dtype, declared.name)
                )
                for arg, declared in zip(kernel_operands(call), func.inputs)
            ]
            return func.apply(
                operands, list(map(shape_of_type, fields_of(call.ty_args[0]))), kernel_scalars(call)
            )[0]

        with te.tracing() as guards:
            stage = traced(call)
        assert isinstance(stage, te.Computed)
        kernel = te.PrimFunc.of(list(inputs.values()), [inlined(stage, {})], guards)
        return kernel_call(emitter.add_func(kernel, f"pad_{call.args[0]}"), kernel, list(inputs), {}, False)

    return ir.rewrite_module(mod, lambda func: visit)
