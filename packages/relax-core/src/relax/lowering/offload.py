"""RunCodegen: handing the functions marked with a `Codegen` name to the plugin of that name."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from relax import ir, plugins
from relax.errors import CompileError
from relax.ir.types import bound_symbols
from relax.lowering.legalize import called_function
from relax.op.core import Builtin
from relax.transform import PassContext, module_pass

CALL_CODEGEN = Builtin("call_codegen", lambda call: call.ty_args[0])
"""Runs what the plugin `codegen` makes of `function`. That is held as JSON, so that it can be saved."""


def closed_call(func: ir.Function, args: Sequence[ir.Expr]) -> tuple[ir.Function, list[ir.Expr]]:
    """A call in which a last, shape-valued argument passes the symbols that no parameter's shape gives."""
    casts = [b.ty for seq in ir.post_order(func) for b in getattr(seq, "bindings", ()) if hasattr(b, "ty")]
    known = bound_symbols(*(param.ty for param in func.params), *casts)
    loose = sorted(ir.used_symbols(func).difference(known), key=lambda var: var.key)
    if not loose:
        return func, list(args)
    sizes = ir.ShapeExpr(loose)
    return func.replace(params=[*func.params, ir.Var("sizes", sizes.ty)]), [*args, sizes]


@module_pass(name="RunCodegen")
def run_codegen(mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
    """Have plugins compile the functions whose `Codegen` attribute names them."""
    sources: dict[ir.Function, str] = {}

    def codegen_of(value: ir.Expr) -> str | None:
        func = called_function(value, mod.functions)
        return None if func is None else func.attrs.get("Codegen")

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        call, name = binding.value, codegen_of(binding.value)
        marked = called_function(call, mod.functions)
        if name not in installed or marked is None or call.ty is None:
            return None
        func, args = closed_call(marked, call.operands[1:])
        if marked not in sources:
            normal = ir.rewrite_bindings(func)
            # Each VM compiles the function for itself. This is so that a refusal comes from the build.
            if not callable(plugins.get_codegen(name)(normal)):
                raise CompileError(f"the codegen '{name}' must return a callable")
            sources[marked] = ir.save_json(normal)
        return ir.Call(CALL_CODEGEN, args, {"codegen": name, "function": sources[marked]}, [call.ty])

    graphs = [func for func in mod.functions.values() if isinstance(func, ir.Function)]
    wanted = {name for func in graphs for expr in ir.post_order(func) if (name := codegen_of(expr))}
    installed = wanted.intersection(plugins.codegen_names())
    for name in sorted(wanted - installed):
        hint = plugins.suggestion(name, plugins.codegen_names())
        message = f"no plugin provides the codegen '{name}', so the target compiles its functions{hint}"
        warnings.warn(message, plugins.PluginWarning, stacklevel=1)
    return ir.remove_unused_functions(ir.rewrite_module(mod, lambda func: visit)) if installed else mod
