"""Kernel expressions as C expressions. What a statement uses twice gets a variable before it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relax import sym, tir
from relax.sym import Dim
from relax_target_cuda.emit import primitives
from relax_target_cuda.emit.index_bounds import IndexBounds

_MAX_OPERAND_LENGTH = 60
"""An operand of more characters gets a variable, which keeps the generated lines readable."""
_ON_INDICES = {"min": "minimum", "max": "maximum", "broadcast": "broadcast"}
_ON_INDICES |= {"floordiv": "floor_divide", "floormod": "floor_modulo"}


def identifier(name: str) -> str:
    """`name` as a lower-case C name."""
    return "_".join(re.findall("[a-z0-9]+", name.lower())).lstrip("0123456789_") or "x"


class ExpressionWriter:
    """Its methods return C expressions, and append to `lines` what must be computed before those.

    An *index* is a symbolic integer, and a *value* is any other expression. `checks` gets each check that the
    code makes, with whether it is of an index, and its message.
    """

    def __init__(self, bounds: IndexBounds, checks: list[tuple[bool, str]]) -> None:
        self.bounds, self.checks = bounds, checks
        self.lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._taken: Counter[str] = Counter()
        self._uses: Counter[tir.Expr] = Counter()
        self._known: dict[Any, str] = {}
        """The text or the variable of what the current statement has already computed."""

    def fresh_name(self, hint: str) -> str:
        """A new name. The number at its end keeps it apart from all of C's and the prelude's."""
        base = identifier(hint)
        self._taken[base] += 1
        return f"{base}_{self._taken[base] - 1}"

    def name(self, named: Any) -> str:
        if named not in self._names:
            self._names[named] = self.fresh_name(named.name)
        return self._names[named]

    def begin(self, *roots: tir.Expr) -> None:
        """Start a statement: memory and registers may have changed since the last."""
        self._known = {}
        self._uses = Counter(child for node in tir.nodes(*roots) for child in tir.children(node))

    @contextmanager
    def nested(self) -> Iterator[list[str]]:
        """Gather the lines of an inner scope, which are indented at its end."""
        outer, inner = (self.lines, self._known), list[str]()
        self.lines, self._known = inner, dict(self._known)
        yield inner
        inner[:] = [f"  {line}" for line in inner]
        self.lines, self._known = outer

    def _variable(self, c_type: str, text: str) -> str:
        name = self.fresh_name("t")
        self.lines.append(f"const {c_type} {name} = {text};")
        return name

    def check_number(self, is_index: bool, message: str) -> int:
        """The number by which a kernel reports this check. 0 stands for no failure."""
        if (is_index, message) not in self.checks:
            self.checks.append((is_index, message))
        return self.checks.index((is_index, message)) + 1

    # Indices

    def index_type(self, dim: Dim) -> str:
        return "int64" if self.bounds.of(dim) is None else "index_t"

    def index(self, dim: Dim) -> str:
        wide, text = self.bounds.of(dim) is None, ""
        for monomial, coefficient in sym.terms_of(dim).items():
            factors = list(map(self._atom, monomial))
            # In a 64-bit index, a product of 32-bit factors must be widened before it can overflow.
            if wide and monomial and self.bounds.of(monomial[0]) is not None:
                factors[0] = f"(int64){factors[0]}"
            if abs(coefficient) >= 2**63:  # C has no signed literal that large
                factors.append(f"(int64){abs(coefficient) % 2**64}ull")
            elif abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
            text += sign + " * ".join(factors)
        return text or "0"

    def _atom(self, atom: sym.Atom) -> str:
        if isinstance(atom, tir.Value):
            return self._checked(atom.expr) if isinstance(atom.expr, tir.Checked) else self.value(atom.expr)
        if not isinstance(atom, sym.Apply):
            return self.name(atom)
        if atom not in self._known:
            function, c_type = _ON_INDICES[atom.op], self.index_type(atom)
            if atom.op.startswith("floor") and all(map(sym.nonnegative, atom.args)):
                function = "quotient" if atom.op == "floordiv" else "rest"  # unsigned, which is cheaper
            text, *others = map(self.index, atom.args)
            for other in others:
                text = f"{function}<{c_type}>({text}, {other})"
            self._known[atom] = self._variable(c_type, text) if len(text) > _MAX_OPERAND_LENGTH else text
        return self._known[atom]

    def _checked(self, expr: tir.Checked) -> str:
        if (tir.Checked, expr) not in self._known:
            index, extent = map(self.index, expr.dims)
            call = f"checked(report, step, {self.check_number(True, expr.message)}, {index}, {extent})"
            self._known[tir.Checked, expr] = self._variable(self.index_type(expr.dims[1]), call)
        return self._known[tir.Checked, expr]

    def place(self, load: tir.Expr) -> str:
        assert isinstance(load, tir.Load)
        return f"{self.name(load.buffer)}[{self.index(load.offset)}]"

    # Values

    def value(self, expr: tir.Expr) -> str:
        if isinstance(expr, tir.Const):
            return primitives.constant(expr)
        if isinstance(expr, tir.Register):
            return self.name(expr)
        if expr not in self._known:
            text = self._value(expr)
            if (self._uses[expr] > 1 or len(text) > _MAX_OPERAND_LENGTH) and not text.isidentifier():
                text = self._variable(primitives.register_type(expr.dtype), text)
            self._known[expr] = text
        return self._known[expr]

    def stored(self, expr: tir.Expr) -> str:
        """`expr` in the type that it has in memory."""
        if isinstance(expr, tir.Load):
            return self.place(expr)
        if isinstance(expr, tir.Prim) and expr.op != "if_then_else":
            text = primitives.primitive(expr, self._arguments(expr), rounded=False)
        else:
            text = self.value(expr)
        return primitives.to_memory(text, expr.dtype)

    def _arguments(self, prim: tir.Prim) -> list[str]:
        args = list(map(self.value, prim.args))
        if tir.may_divide_by_zero(prim):
            args[1] = f"divisor(report, step, {self.check_number(False, tir.DIVISION_BY_ZERO)}, {args[1]})"
        return args

    def _value(self, expr: tir.Expr) -> str:
        if isinstance(expr, tir.Prim):
            if expr.op == "if_then_else":
                return self._conditional(expr)
            return primitives.primitive(expr, self._arguments(expr))
        if isinstance(expr, tir.Decoded):
            return self.value(expr.formula)
        if isinstance(expr, tir.Load):
            return primitives.from_memory(self.place(expr), expr.dtype)
        if isinstance(expr, tir.Compare):  # it compares a difference with 0, but `i < n` reads better
            terms = sym.terms_of(expr.dims[0])
            right = sym.total(sym.product(monomial) * -c for monomial, c in terms.items() if c < 0)
            return f"({self.index(expr.dims[0] + right)} {expr.op} {self.index(right)})"
        if isinstance(expr, tir.Checked):
            return f"(int64){self._checked(expr)}"
        assert isinstance(expr, tir.Index), f"the schedule left {expr} behind"
        return f"(int64)({self.index(expr.dims[0])})"

    def _conditional(self, expr: tir.Prim) -> str:
        """Only the chosen side may be evaluated, so one that needs statements makes this an `if`."""
        cond, sides = self.value(expr.args[0]), []
        for arg in expr.args[1:]:
            with self.nested() as lines:
                sides.append((lines, self.value(arg)))
        (then_lines, then), (other_lines, other) = sides
        if not then_lines and not other_lines:
            return f"({cond} ? {then} : {other})"
        name = self.fresh_name("t")
        self.lines += [f"{primitives.register_type(expr.dtype)} {name};", f"if ({cond}) {{", *then_lines]
        self.lines += [f"  {name} = {then};", "} else {", *other_lines, f"  {name} = {other};", "}"]
        return name
