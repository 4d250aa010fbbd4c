"""A text that two kernels share exactly when they differ in names alone.

Tuning records hold hashes of it, so any change to the text makes saved records miss their kernels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from relax import sym, tir
from relax.te.tensor import Computed, Tensor, Written

if TYPE_CHECKING:
    from relax.te.prim_func import PrimFunc


class _Writer:
    """Writes a line for each variable, buffer and expression. Later lines refer to it by its number."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}

    def line(self, text: str) -> str:
        self.lines.append(text)
        return f"#{len(self.lines)}"

    def bind(self, *variables: sym.Var) -> str:
        """Number variables where they are bound. Expressions that an earlier binding gave are forgotten."""
        for var in variables:
            if var in self.names:
                self.names = {k: v for k, v in self.names.items() if var not in getattr(k, "vars", ())}
            self.names[var] = self.line(f"var {var.signed} {var.extent is not None and self.dim(var.extent)}")
        return " ".join(self.names[var] for var in variables)

    def dim(self, dim: sym.Dim | sym.Cond) -> str:
        if isinstance(dim, int):
            return str(dim)
        if isinstance(dim, sym.Cond):
            return f"({self.dim(dim.a)} {dim.op} {self.dim(dim.b)})"
        if isinstance(dim, sym.Var):
            return self.names.get(dim) or self.bind(dim)
        if isinstance(dim, tir.Value):
            return self.expr(dim.expr)
        if isinstance(dim, sym.Apply):
            args = list(map(self.dim, dim.args))
            is_commutative = dim.op not in ("floordiv", "floormod")
            return f"{dim.op}({','.join(sorted(args) if is_commutative else args)})"
        # Sorted as text, because the canonical order depends on when the symbols were made.
        # A value from data is numbered when it is first met, so the terms are also visited in an order of
        # their own: that of their factors.
        terms = sorted(sym.terms_of(dim).items(), key=lambda term: term[1])
        return "+".join(sorted("*".join([*sorted(map(self.dim, monomial)), str(c)]) for monomial, c in terms))

    def expr(self, expr: tir.Expr) -> str:
        if expr not in self.names:
            if isinstance(expr, tir.Reduce):
                self.bind(*expr.axes)
            parts = [getattr(expr, field, "") for field in ("op", "bits", "message")]
            parts += [expr.format, expr.levels] if isinstance(expr, tir.Decoded) else []
            parts += [self.buffer(expr.buffer)] if isinstance(expr, tir.Load) else []
            parts += [*map(self.expr, expr.args), *map(self.dim, expr.dims)]
            self.names[expr] = self.line(f"{type(expr).__name__} {expr.dtype} {parts}")
        return self.names[expr]

    def declare(self, buffer: tir.Buffer) -> None:
        self.names[buffer] = self.line(f"buffer {buffer.dtype} {list(map(self.dim, buffer.shape))}")

    def buffer(self, buffer: tir.Buffer) -> str:
        if buffer not in self.names:
            self.declare(buffer)
        return self.names[buffer]

    def stage(self, tensor: Tensor) -> None:
        if isinstance(tensor, Computed):
            self.bind(*tensor.axes)
            self.line(f"compute {self.expr(tensor.body)} {tensor.inline}")
            self.declare(tensor)
        elif isinstance(tensor, Written) and tensor not in self.names:
            for output in tensor.loops.outputs:
                self.declare(output)
            self.body(tensor.loops.body)

    def body(self, body: tir.Body) -> None:
        for stmt in body:
            if isinstance(stmt, tir.For | tir.Lanes):
                self.bind(stmt.var)
            exprs = (stmt.register, stmt.value) if isinstance(stmt, tir.Declare) else stmt.exprs()
            note = getattr(stmt, "message", "") or getattr(stmt, "mark", "") or getattr(stmt, "shared", "")
            details = getattr(stmt, "parallel", ""), note or ""
            self.line(f"{type(stmt).__name__} {list(map(self.expr, exprs))} {details}")
            for inner in stmt.bodies():
                self.body(inner)
                self.line("end")


def in_reading_order(outputs: tuple[Tensor, ...]) -> list[Tensor]:
    """Like `stages`, but independent of the order in which the tensors were made."""
    order: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, ready = stack.pop()
        if ready or tensor in order:
            order[tensor] = None
            continue
        roots = [tensor.body] if isinstance(tensor, Computed) else []
        if isinstance(tensor, Written):
            roots = [expr for stmt in tir.walk(tensor.loops.body) for expr in stmt.exprs()]
        read = dict.fromkeys(node.buffer for node in tir.nodes(*roots) if isinstance(node, tir.Load))
        inputs = set(tensor.inputs)
        stack += [
            (tensor, True),
            *((t, False) for t in reversed(read) if isinstance(t, Tensor) and t in inputs),
        ]
    return list(order)


def fingerprint(func: PrimFunc) -> str:
    writer = _Writer()
    writer.bind(*func.symbols)
    for tensor in func.inputs:
        writer.declare(tensor)
    for tensor in in_reading_order(func.outputs):
        writer.stage(tensor)
    for guard in func.guards:
        writer.line(f"guard {writer.dim(guard.cond)} {guard.message!r}")
    writer.line(f"return {list(map(writer.buffer, func.outputs))} {list(map(writer.dim, func.scalars))}")
    writer.line(
        repr(sorted((key, repr(value)) for key, value in func.attrs.items() if key != "global_symbol"))
    )
    return "\n".join(writer.lines)
