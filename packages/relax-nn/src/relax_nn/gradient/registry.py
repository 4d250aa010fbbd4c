"""The gradients that are written out rather than derived."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from relax import ir
from relax.errors import PassError

Rule = Callable[[ir.Call, ir.Expr, ir.Expr], Mapping[str, ir.Expr | None]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

OPERATOR_RULES: dict[ir.Op, Rule] = {}
KERNEL_RULES: dict[str, Callable[..., Any]] = {}


def register_gradient(*operators: ir.Op | str) -> Callable[[Rule], Rule]:
    """Make the decorated `rule(call, result, gradient)` the gradient of `operators`.

    It maps the names of operands to their gradients, or to None if they have none. Those that it
    leaves out are derived from the operator's definition.
    """

    def register(rule: Rule) -> Rule:
        for operator in operators:
            found = ir.Op.get(operator) if isinstance(operator, str) else operator
            if found in OPERATOR_RULES:
                raise PassError(
                    f"{found.name} already has a gradient, from {OPERATOR_RULES[found].__module__}"
                )
            OPERATOR_RULES[found] = rule
        return rule

    return register


@overload
def register_te_gradient(te_grad_name: str) -> Callable[[_Function], _Function]: ...
@overload
def register_te_gradient(te_grad_name: str, te_grad_func: _Function) -> _Function: ...
def register_te_gradient(te_grad_name: str, te_grad_func: Any = None) -> Any:
    """Name the gradient `func(output_grad, *inputs, **te_grad_kwargs)` for `call_te_with_grad`.

    It takes `te` tensors, and returns one for each input. A later function replaces one of the same name.
    """

    def register(func: _Function) -> _Function:
        KERNEL_RULES[te_grad_name] = func
        return func

    return register if te_grad_func is None else register(te_grad_func)
