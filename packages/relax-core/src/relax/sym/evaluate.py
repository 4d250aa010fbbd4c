"""The values of symbolic integers, given those of their symbols."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relax.errors import ShapeError
from relax.sym.arith import broadcast, substitute
from relax.sym.cond import Cond, Truth
from relax.sym.expr import Apply, Dim, Var, terms_of


def evaluate(dim: Dim, values: Mapping[Var, int]) -> int:
    result = substitute(dim, values)
    if not isinstance(result, int):
        missing = ", ".join(sorted(var.name for var in result.vars))
        raise ShapeError(f"{dim} cannot be evaluated without a value for {missing}")
    return result


def compile_function(params: Sequence[Var], results: Sequence[Dim | Truth]) -> Callable[..., tuple[Any, ...]]:
    """A fast Python function from the values of `params` to those of `results`."""
    names: dict[Any, str] = {var: f"v{i}" for i, var in enumerate(params)}
    lines = [f"def function({', '.join(names.values())}):"]

    def source(value: Dim | Truth) -> str:
        if isinstance(value, int):
            return repr(value)
        if isinstance(value, Var) and value not in names:
            raise ShapeError(f"the symbol {value} has no value here")
        if value not in names:
            if isinstance(value, Cond):
                text = f"{source(value.a)} {value.op} {source(value.b)}"
            elif isinstance(value, Apply):
                args = [source(arg) for arg in value.args]
                sign = {"floordiv": "//", "floormod": "%"}.get(value.op)
                text = f"{f' {sign} '.join(args)} if {args[1]} else 0" if sign else ""
                text = text or f"{value.op}({', '.join(args)})"
            else:
                terms = terms_of(value).items()
                text = " + ".join(" * ".join([*map(source, monomial), str(c)]) for monomial, c in terms)
            names[value] = f"t{len(lines)}"
            lines.append(f"    {names[value]} = {text}")
        return names[value]

    returned = "".join(f"{source(result)}, " for result in results)
    scope: dict[str, Any] = {"broadcast": broadcast}
    exec("\n".join([*lines, f"    return ({returned})"]), scope)  # only generated names and numbers
    return scope.pop("function")  # type: ignore[no-any-return]
