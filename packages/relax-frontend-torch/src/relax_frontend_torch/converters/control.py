"""Branches, loops, and the wrappers that PyTorch puts around parts of a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from relax import ir
from relax.ir.emitter import normal_function
from relax_frontend_torch.graph import Translator, as_tensor
from relax_frontend_torch.node import Node, cast, reshaped
from relax_frontend_torch.registry import converts


def _condition(value: Any) -> ir.Expr:
    return reshaped(cast(value, "bool"), ())


def _branch(translator: Translator, graph: torch.fx.GraphModule, operands: Sequence[Any]) -> ir.SeqExpr:
    with translator.scope():
        return translator.close(translator.run(graph, operands))


def _resume(node: Node, control: ir.Expr) -> list[Any]:
    """Emit a branch or a call, start the next dataflow block, and return the results."""
    result = node.translator.emitter.bind(control)
    node.translator.emitter.start_block(True)
    return [
        field if isinstance(recorded, torch.Tensor) else node.integer(field)
        for field, recorded in zip(result, node.recorded)
    ]


@converts("cond", "higher_order")
def cond(
    node: Node, truth: Any, then: torch.fx.GraphModule, otherwise: torch.fx.GraphModule, operands: Any
) -> Any:
    translator = node.translator
    if isinstance(truth, bool):
        return translator.run(then if truth else otherwise, operands)
    truth, *operands = translator.leave_dataflow([node.emit(_condition(truth)), *operands])
    branches = _branch(translator, then, operands), _branch(translator, otherwise, operands)
    return _resume(node, ir.If(truth, *branches))


@converts("while_loop", "higher_order")
def while_loop(
    node: Node, test: torch.fx.GraphModule, step: torch.fx.GraphModule, carried: Any, fixed: Any
) -> Any:
    """A function that calls itself last, which the VM runs in constant space."""
    translator, emitter, count = node.translator, node.translator.emitter, len(carried)
    operands = translator.leave_dataflow([*(node.emit(as_tensor(value)) for value in carried), *fixed])
    passed = [i for i, value in enumerate(operands) if i < count or isinstance(value, ir.Var)]
    symbols = ir.ShapeExpr(sorted(emitter.scope.symbols, key=lambda var: var.key))
    arguments: list[Any] = [*(operands[i] for i in passed), symbols]
    params = [ir.Var(f"argument{i}", argument.ty) for i, argument in enumerate(arguments)]
    result_ty = ir.TupleType([argument.ty for argument in arguments[:count]])
    loop = ir.GlobalVar(
        emitter.get_unique_name("while_loop"), ir.FuncType([a.ty for a in arguments], result_ty)
    )

    with translator.scope(params):
        for i, param in zip(passed, params):
            is_number = i < count and not isinstance(carried[i], ir.Expr)
            operands[i] = node.integer(param) if is_number else param
        (truth,) = tree_leaves(translator.run(test, operands))
        (truth,) = translator.leave_dataflow([node.emit(_condition(truth))])
        with translator.scope():
            state = translator.leave_dataflow(
                [node.emit(as_tensor(x)) for x in translator.run(step, operands)]
            )
            again = emitter.close(emitter.bind(loop(*state, *params[count:])))
        with emitter.new_scope():
            done = emitter.close(ir.Tuple(params[:count]))
        body = emitter.close(emitter.bind(ir.If(truth, again, done)))
    emitter.functions[loop.name_hint] = ir.remove_unused(normal_function(params, body, result_ty, True, {}))
    return _resume(node, loop(*arguments))


@converts("wrap_with_set_grad_enabled", "higher_order")
def without_gradients(node: Node, enabled: bool, graph: torch.fx.GraphModule, *operands: Any) -> Any:
    return node.translator.run(graph, operands)


@converts("wrap_with_autocast", "higher_order")
def without_autocast(node: Node, *arguments: Any) -> Any:
    """Only a region that turns autocast off gets here. Decomposing spells out the casts of the others."""
    return node.translator.run(arguments[4], arguments[5:])
