"""What `torch.export` assumed about the sizes of the inputs, as checks that run with the model.

It records a range for each symbol, and a *guard* for each decision that was taken on a size while it traced.
A guard is Python source, such as `L['x'].size()[0] % 3 == 0`, where `L` holds the model's arguments. That
source is parsed, and evaluated on symbolic integers.
"""

import ast
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.export import ExportedProgram
from torch.export.exported_program import _get_shape_env
from torch.export.graph_signature import InputKind
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_unflatten

from relax import ir, sym
from relax.errors import UnsupportedError
from relax_frontend_torch.branches import guard_code, is_model_code
from relax_frontend_torch.interface import Input, declared_name
from relax_frontend_torch.node import Context
from relax_frontend_torch.numbers import FUNCTIONS, truth
from relax_frontend_torch.sizes import Sizes, expression, is_symbol

Check = tuple[sym.Truth, str]
"""A condition, and the message for a call that breaks it."""

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Not: "not_",
    ast.Invert: "not_",  # sympy writes the negation of a condition as ~
}
"""The name in `numbers.FUNCTIONS` of each of Python's operators."""


def range_checks(program: ExportedProgram, inputs: Sequence[Input], sizes: Sizes) -> Iterator[Check]:
    """A check for each limit of the range that a size was exported with."""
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
    # The signature lists the items of `*args` as args_0, args_1 and so on, but guards index them as a list.
    for name, value in list(found.items()):
        if starred := re.fullmatch(r"(\w+)_\d+", name):
            group = found.setdefault(starred[1], [])
            if isinstance(group, list) and starred[1] not in keywords:
                found[starred[1]] = [*group, value]
    return {"kwargs": keywords, **found}


def symbol_codes(program: ExportedProgram) -> dict[Any, str]:
    """How a guard spells each symbol that is a size of an input. A saved program no longer knows that."""
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    given = [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    return {
        expression(size): f"L{keystr(path)}.size()[{axis}]"
        for path, value in tree_leaves_with_path(_arguments(program, given))
        for axis, size in enumerate(getattr(value, "shape", ()))
        if is_symbol(size)
    }


def _evaluate(context: Context, node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    """The value of a part of a guard. Syntax that is not handled here raises a `KeyError`."""

    def value(part: ast.expr) -> Any:
        return _evaluate(context, part, arguments)

    def apply(name: str, *operands: ast.expr) -> Any:
        return FUNCTIONS[name](context, *map(value, operands))

    match node:
        case ast.Constant(value=int() | float() | str() as constant):
            return constant
        case ast.Name(id="L"):
            return arguments
        case ast.Attribute(value=ast.Name(id="math"), attr="inf" | "nan" as constant):
            return getattr(math, constant)
        case ast.Subscript(value=whole, slice=key):
            return value(whole)[value(key)]
        case ast.Call(func=ast.Attribute(value=tensor, attr="size")):
            return value(tensor).shape
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=operands):
            return functools.reduce(functools.partial(FUNCTIONS[name], context), map(value, operands))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands):
            return apply(name, *operands)
        case ast.Attribute(value=whole, attr=field) if not isinstance(value(whole), ir.Expr):
            return getattr(value(whole), field)
        case ast.UnaryOp(op=sign, operand=operand):
            return apply(_OPERATORS[type(sign)], operand)
        case ast.BinOp(left=a, op=sign, right=b) | ast.Compare(left=a, ops=[sign], comparators=[b]):
            return apply(_OPERATORS[type(sign)], a, b)
        case ast.BoolOp(op=junction, values=operands):
            join = sym.all_of if isinstance(junction, ast.And) else sym.any_of
            return join(truth(context, value(operand)) for operand in operands)
        case ast.IfExp(test=cond, body=a, orelse=b):
            return apply("sym_ite", cond, a, b)
    raise KeyError(ast.unparse(node))


def _readable(code: str) -> str:
    """A guard as the user would have written it."""
    return re.sub(r"\.size\(\)", ".shape", re.sub(r"L\['(\w+)'\]", r"\1", code))


def _condition(context: Context, code: str, arguments: Mapping[str, Any]) -> sym.Truth:
    try:
        return truth(context, _evaluate(context, ast.parse(code, mode="eval").body, arguments))
    except (LookupError, AttributeError, TypeError, SyntaxError, UnsupportedError) as error:
        raise UnsupportedError(
            f"the program is valid only where {_readable(code)}, which Relax cannot check. Export it with "
            "those sizes fixed, or write the branch with torch.cond"
        ) from error


class _Unchecked(Context):
    """A context that emits nothing, and ignores what a formula requires.

    It is for guards that are only being looked at, where a division by zero is no fault of a call.
    """

    def __init__(self) -> None:
        pass

    def require(self, cond: sym.Truth, message: str) -> None:
        pass

    def integer(self, tensor: ir.Expr) -> sym.Dim:
        raise UnsupportedError("it needs a kernel")


def all_hold(program: ExportedProgram, guards: Iterable[str], leaves: Sequence[Any]) -> bool:
    """Whether `guards` hold for flattened inputs whose shapes are numbers."""
    arguments = _arguments(program, leaves)
    try:
        return all(_condition(_Unchecked(), code, arguments) for code in guards)
    except (ArithmeticError, ValueError):
        return False


def _shifted_to_traced_range(program: ExportedProgram, sizes: Sizes) -> dict[sym.Var, sym.Dim]:
    """A substitution that raises each symbol by the least value that PyTorch assumed for it.

    A condition that is provable after it holds for all the sizes that PyTorch had in mind.
    """
    least = {symbol: limits.lower for symbol, limits in program.range_constraints.items()}
    return {
        var: var + max(int(least[symbol]), 2)
        for symbol, var in sizes.known.items()
        if isinstance(var, sym.Var) and not var.signed and symbol in least and least[symbol].is_Integer
    }


def _internal_guards(program: ExportedProgram) -> set[str | None]:
    """The guards that no line of the model asked for. A saved program does not tell, so there it is none."""
    env = _get_shape_env(program.graph_module)
    return {
        guard_code(guard.expr, env)
        for guard in (env.guards if env else ())
        if not is_model_code(getattr(guard.sloc.framework_loc, "filename", ""))
    }


def size_guards(program: ExportedProgram) -> list[str]:
    """The source of a program's guards, without those on strides.

    Compiled code works on contiguous copies. Where a layout does change a result, `layouts` checks it.
    """
    return [code for code in program._guards_code if not re.search(r"\.(stride|storage_offset)\(", code)]


def check_guards(
    context: Context, program: ExportedProgram, decisions: Sequence[str], leaves: Sequence[Any]
) -> None:
    """Check the outcomes of the branches on sizes, with the `decisions` that the program does not record.

    `leaves` are the values of its flattened inputs.
    """
    guards = dict.fromkeys([*size_guards(program), *decisions])
    if not guards:
        return
    arguments, internal = _arguments(program, leaves), _internal_guards(program) - set(decisions)
    traced = _shifted_to_traced_range(program, context.translator.sizes)
    for code in guards:
        if code in internal:
            # PyTorch asks whether sizes are 1 to work out strides, which does not change any value.
            with suppress(UnsupportedError):
                if sym.substitute_cond(_condition(_Unchecked(), code, arguments), traced) is True:
                    continue
        message = f"the shapes are outside what was exported, which needs {_readable(code)}"
        context.require(_condition(context, code, arguments), message)
