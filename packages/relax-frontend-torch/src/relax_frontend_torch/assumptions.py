"""What `torch.export` assumed about the sizes of the inputs, as checks that run with the model."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.utils._pytree import tree_unflatten

from relax import ir, sym
from relax_frontend_torch.interface import Input, declared_name
from relax_frontend_torch.sizes import Sizes, expression

Check = tuple[sym.Truth, str]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: sym.negate,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: sym.all_of,
    ast.Or: sym.any_of,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": sym.minimum, "max": sym.maximum, "abs": abs}


def range_checks(program: ExportedProgram, inputs: Sequence[Input], sizes: Sizes) -> Iterator[Check]:
    seen = set()
    for entry in inputs:
        for axis, size in enumerate(entry.sizes):
            expr, dim = expression(size), sizes.get(size)
            if expr in seen or dim is None or expr not in program.range_constraints:
                continue
            seen.add(expr)
            limits = program.range_constraints[expr]
            message = f"{entry.label(axis)} ({dim}) is outside the range that was exported: it must be"
            # PyTorch writes 2 for a size whose least value nobody stated, and runs such programs on 0 and 1.
            if limits.lower.is_Integer and (limits.lower != 2 or declared_name(size)):
                yield dim >= int(limits.lower), f"{message} at least {limits.lower}"
            if limits.upper.is_Integer:
                yield dim <= int(limits.upper), f"{message} at most {limits.upper}"


def _arguments(program: ExportedProgram, leaves: Sequence[Any]) -> dict[str, Any]:
    """The arguments of the model's `forward` by name, which a guard calls `L`."""
    args, keywords = tree_unflatten(leaves, program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    found = dict(zip((signature and signature.forward_arg_names) or (), args)) | keywords
    for name, value in list(found.items()):
        if starred := re.fullmatch(r"(\w+)_\d+", name):
            group = found.setdefault(starred[1], [])
            if isinstance(group, list) and starred[1] not in keywords:
                found[starred[1]] = [*group, value]
    return {"kwargs": keywords, **found}


def _evaluate(node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def value(part: ast.expr) -> Any:
        return _evaluate(part, arguments)

    match node:
        case ast.Constant(value=int() | str() as constant):
            return constant
        case ast.Name(id="L"):
            return arguments
        case ast.Subscript(value=whole, slice=key):
            return value(whole)[value(key)]
        case ast.Call(func=ast.Attribute(value=tensor, attr="size")):
            return value(tensor).shape
        case ast.Call(func=ast.Name(id=name), args=operands):
            return _FUNCTIONS[name](*map(value, operands))
        case ast.Attribute(value=whole, attr=field) if not isinstance(value(whole), ir.Expr):
            return getattr(value(whole), field)
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)](value(operand))
        case ast.BinOp(left=a, op=op, right=b):
            return _OPERATORS[type(op)](value(a), value(b))
        case ast.Compare(left=a, ops=[comparison], comparators=[b]):
            return _OPERATORS[type(comparison)](value(a), value(b))
        case ast.BoolOp(op=junction, values=operands):
            return _OPERATORS[type(junction)](map(value, operands))
    raise KeyError(ast.unparse(node))


def _as_traced(program: ExportedProgram, sizes: Sizes) -> dict[sym.Var, sym.Dim]:
    """A substitution that raises each symbol to the least value that PyTorch reckoned with."""
    least = {symbol: limits.lower for symbol, limits in program.range_constraints.items()}
    return {
        var: var + max(int(least[symbol]), 2)
        for symbol, var in sizes.known.items()
        if isinstance(var, sym.Var) and not var.signed and symbol in least and least[symbol].is_Integer
    }


def guard_checks(program: ExportedProgram, leaves: Sequence[Any], sizes: Sizes) -> Iterator[Check]:
    """The outcomes of the model's own branches on sizes. `leaves` are the values of its flattened inputs."""
    guards = [code for code in program._guards_code if not re.search(r"\.(stride|storage_offset)\(", code)]
    arguments = _arguments(program, leaves) if guards else {}
    for code in guards:
        text = re.sub(r"\.size\(\)", ".shape", re.sub(r"L\['(\w+)'\]", r"\1", code))
        try:
            cond = _evaluate(ast.parse(code, mode="eval").body, arguments)
        except (LookupError, AttributeError, TypeError, SyntaxError):
            warnings.warn(f"the program is valid only where {text}, which Relax cannot check", stacklevel=2)
        else:
            # What only a size of 1 can break comes from PyTorch's reasoning about strides.
            if sym.substitute_cond(cond, _as_traced(program, sizes)) is not True:
                yield cond, f"the shapes are outside what was exported, which needs {text}"
