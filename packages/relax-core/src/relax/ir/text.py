"""Expressions in a line, for messages."""

from __future__ import annotations

from relax.ir import expr as ir


def brief(expr: ir.Expr, depth: int = 3) -> str:
    def inner(parts: tuple[ir.Expr, ...]) -> str:
        return ", ".join(brief(part, depth - 1) for part in parts) if depth else "..."

    match expr:
        case ir.Var() | ir.GlobalVar():
            return expr.name_hint
        case ir.Op():
            return expr.name
        case ir.Constant():
            return f"const({expr.data.tolist() if expr.data.size <= 4 else expr.data.shape}, {expr.dtype})"
        case ir.ShapeExpr():
            return f"shape({list(expr.values)})"
        case ir.PrimValue() | ir.StringImm():
            return repr(expr.value)
        case ir.ExternFunc():
            return f"ExternFunc({expr.global_symbol!r})"
        case ir.Tuple():
            return f"({inner(expr.fields)})"
        case ir.TupleGetItem():
            return f"{inner(expr.operands)}[{expr.index}]"
        case ir.Call():
            return f"{brief(expr.op, 0)}({inner(expr.args)})"
        case ir.Function():
            return f"Function({inner(expr.params)})"
    return f"{type(expr).__name__}({inner(expr.operands) or '...'})"
