"""A `@T.prim_func` as loops over buffers. `formulas` then makes tensor expressions of them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from relax import dtypes, sym, te, tir
from relax.errors import DTypeError, IRError
from relax.script.parsing.evaluator import (
    Evaluator,
    as_symbol,
    assigned_names,
    assignment_targets,
    called_word,
    is_directive,
    plain_parameters,
)
from relax.script.parsing.formulas import Verbatim, to_tensors, written_by
from relax.script.words import Directive
from relax.te.bounds import check_bounds as checked

_HINTS = ("reads", "writes", "block_attr", "evaluate")
"""Statements that tell a scheduler what ours works out for itself."""


def _stored_names(stmt: ast.stmt) -> set[str]:
    return {
        place.value.id
        for place in assignment_targets(stmt.body if isinstance(stmt, ast.FunctionDef) else [stmt])
        if isinstance(place, ast.Subscript) and isinstance(place.value, ast.Name)
    }


class KernelParser:
    def __init__(self, evaluate: Evaluator) -> None:
        self.evaluate, self.source = evaluate, evaluate.source
        self.builder = tir.Builder()
        self.params: dict[str, tir.Buffer | None] = {}
        self.scalars: list[sym.Var] = []
        self.guards: list[te.Guard] = []
        self.attrs: dict[str, Any] = {}
        self.inline: set[tir.Buffer] = set()
        self.depth = 0
        self.verbatim = False
        self.stored: set[str] = set()
        """The names of the buffers that may change while a value that is named here is in scope."""
        self.changing: set[tir.Register] = set()
        self.indices: set[sym.Var] = set()
        self.reduced: list[Any] = []
        """The indices that the innermost block reduces over."""

    def function(self, node: ast.FunctionDef, check_bounds: bool = True) -> te.PrimFunc:
        with self.evaluate.scope():
            self.evaluate.in_kernel = True
            body = self.evaluate.declare_symbols(node.body)
            args = plain_parameters(self.source, node)
            for arg in sorted(args, key=lambda arg: called_word(arg.annotation or arg) == "Buffer"):
                with self.source.at(arg):  # scalars first, since the buffers' shapes may use them
                    self.parameter(arg)
            self.stored = _stored_names(node)
            self.statements(body)
        with self.source.at(node):
            func = self.assemble([arg.arg for arg in args if arg.arg in self.params])
            return checked(func) if check_bounds else func

    def parameter(self, arg: ast.arg) -> None:
        kind: Any = None if arg.annotation is None else self.evaluate(arg.annotation)
        kind = kind() if callable(kind) else kind
        if isinstance(kind, tir.Buffer):
            self.params[arg.arg] = self.evaluate.env[arg.arg] = self.named(arg.arg, kind)
        elif is_directive(kind, "symbol"):
            self.scalars.append(as_symbol(arg.arg, kind))
            self.evaluate.env[arg.arg] = self.scalars[-1]
        elif is_directive(kind, "handle"):
            self.params[arg.arg], self.evaluate.env[arg.arg] = None, Directive("handle", (arg.arg,), {})
        else:
            raise IRError(
                f"the parameter '{arg.arg}' must be a T.Buffer(shape, dtype), a T.handle or a T.int64"
            )

    def named(self, name: str, like: tir.Buffer) -> tir.Buffer:
        for var in sym.free_vars(*like.shape):
            if not tir.is_size(var):
                raise IRError(f"the shape of '{name}' must be known before the kernel starts")
            if var.name not in self.evaluate.env:
                self.evaluate.env[var.name] = var
        return tir.Buffer(like.shape, like.dtype, name)

    def assemble(self, names: list[str]) -> te.PrimFunc:
        body = self.builder.finish()
        buffers = [buffer for name in names if (buffer := self.params[name]) is not None]
        if len(buffers) < len(names):
            raise IRError(
                f"the handle '{next(n for n in names if not self.params[n])}' needs a T.match_buffer"
            )
        written = written_by(body)
        inputs = [buffer for buffer in buffers if buffer not in written]
        outputs = buffers[len(inputs) :]
        if not outputs:
            raise IRError("the kernel writes none of its parameters; its last ones are its outputs")
        if stray := [buffer for buffer in buffers[: len(inputs)] if buffer in written]:
            raise IRError(f"the kernel writes '{stray[0].name}', but its outputs must come after its inputs")
        placeholders = {buffer: te.placeholder(buffer.shape, buffer.dtype, buffer.name) for buffer in inputs}
        tensors = to_tensors(body, placeholders, self.inline)
        func = te.PrimFunc.of(
            list(placeholders.values()), [tensors[b] for b in outputs], self.guards, self.attrs
        )
        return replace(func, scalars=tuple(dict.fromkeys([*self.scalars, *func.scalars])))

    # Statements

    @contextmanager
    def nested(self, owner: ast.stmt) -> Iterator[None]:
        stored = self.stored
        if not self.depth:
            self.stored = _stored_names(owner)
        self.depth += 1
        with self.evaluate.scope():
            yield
        self.depth, self.stored = self.depth - 1, stored

    def statements(self, body: Sequence[ast.stmt]) -> None:
        with ExitStack() as conditions:
            for position, stmt in enumerate(body):
                with self.source.at(stmt):
                    if called_word(stmt) == "where" and isinstance(stmt, ast.Expr):
                        conditions.enter_context(self.builder.when(*self.evaluate(stmt.value).args))
                    elif called_word(stmt) not in _HINTS:
                        self.statement(stmt, body[position + 1 :])

    def statement(self, stmt: ast.stmt, later: Sequence[ast.stmt]) -> None:
        evaluate, builder = self.evaluate, self.builder
        match stmt:
            case ast.Assign(targets=[target], value=value):
                pairs = evaluate.unpack(target, evaluate(value))
                if len(pairs) > 1:  # as in Python, all the values are read before any is written
                    pairs = [(part, self.snapshot(item, "t")) for part, item in pairs]
                for part, item in pairs:
                    self.assign(part, item, later)
            case ast.AugAssign(target=target, op=op, value=value):
                self.assign(target, evaluate.arithmetic(op, evaluate(target), evaluate(value)), later)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                self.register(name, evaluate(annotation)(evaluate(value)), later)
            case ast.For(orelse=[]):
                with self.nested(stmt):
                    self.loop(stmt)
            case ast.While(test=test, body=body, orelse=[]):
                with self.nested(stmt), builder.repeat_while(evaluate(test)):
                    self.statements(body)
            case ast.If(test=test, body=body, orelse=otherwise):
                cond = evaluate(test)
                if not isinstance(cond, tir.Expr | sym.SymInt):
                    self.statements(body if cond else otherwise)
                    return
                with self.nested(stmt), builder.when(cond):
                    self.statements(body)
                if otherwise:
                    with self.nested(stmt), builder.otherwise():
                        self.statements(otherwise)
            case ast.With(items=[ast.withitem(context_expr=head, optional_vars=None)]):
                self.region(evaluate(head), stmt)
            case ast.Assert():
                self.assertion(stmt)
            case ast.Expr(value=value):
                self.effect(evaluate(value))
            case ast.Pass():
                pass
            case _:
                raise IRError(f"a kernel cannot hold this kind of statement ({type(stmt).__name__})")

    def effect(self, value: Any) -> None:
        if is_directive(value, "func_attr"):
            for key, item in dict(*value.args).items():
                self.attrs[key] = item.value if isinstance(item, tir.Const) else item
        elif is_directive(value, "inline"):
            self.inline.update(value.args)
        elif not isinstance(value, str):
            raise IRError(f"{value!r} does nothing as a statement of a kernel")

    def assertion(self, stmt: ast.Assert) -> None:
        message = (
            f"{ast.unparse(stmt.test)} does not hold" if stmt.msg is None else str(self.evaluate(stmt.msg))
        )
        self.evaluate.in_kernel = bool(self.depth)
        cond = self.evaluate(stmt.test)
        self.evaluate.in_kernel = True
        if isinstance(cond, sym.Cond) and tir.FROM_DATA not in cond.vars:
            self.guards.append(te.Guard(cond, message))
        elif cond is not True:
            self.builder.check(cond, message)

    def region(self, head: Any, stmt: ast.With) -> None:
        if is_directive(head, "block"):
            outer, self.reduced = self.reduced, []
            with self.evaluate.scope():
                self.statements(stmt.body)
            self.reduced = outer
        elif is_directive(head, "init"):
            first = sym.all_of(sym.Cond("==", tir.as_index(index), 0) for index in self.reduced)
            with self.nested(stmt), self.builder.when(first):
                self.statements(stmt.body)
        elif is_directive(head, "extern") and not self.depth:
            self.verbatim = True
            with self.nested(stmt), self.builder.collect() as body:
                self.statements(stmt.body)
            self.verbatim = False
            self.builder.emit(Verbatim(head.args, tuple(body)))
        else:
            raise IRError("a kernel's `with` takes T.block(), T.init() or, outside all loops, T.extern()")

    def loop(self, stmt: ast.For) -> None:
        head = self.evaluate(stmt.iter)
        if not is_directive(head, "grid", "serial", "parallel"):
            raise IRError(
                "a kernel's loop runs over range, T.grid, T.serial, T.parallel, T.vectorized or T.unroll"
            )
        bounds = [
            tir.as_index(bound if self.verbatim else self.snapshot(bound, "bound")) for bound in head.args
        ]
        start, step = 0, 1
        if head.kind != "grid" and len(bounds) > 1:
            start, stop, step = (*bounds, 1)[:3]  # type: ignore[assignment]
            if not isinstance(step, int) or step == 0:
                raise IRError(f"the step of a loop must be a fixed number other than 0, not {step}")
            bounds = [sym.ceildiv((stop - start) * (1 if step > 0 else -1), abs(step))]
        targets = stmt.target.elts if isinstance(stmt.target, ast.Tuple) else [stmt.target]
        if len(targets) != len(bounds) or not all(isinstance(target, ast.Name) for target in targets):
            raise IRError(f"the loop has {len(bounds)} indices, so it needs as many names")
        indices = [sym.Var(ast.unparse(target), extent=extent) for target, extent in zip(targets, bounds)]
        self.indices.update(indices)
        self.evaluate.env.update({var.name: var * step + start for var in indices})
        with self.builder.collect() as collected:
            self.statements(stmt.body)
        body = tuple(collected)
        for var in reversed(indices):
            body = (tir.For(var, body, self.verbatim and head.kind == "parallel"),)
        for inner in body:
            self.builder.emit(inner)

    # Assignments

    def snapshot(self, value: Any, name: str) -> Any:
        """`value`, kept in a register if what it reads may change."""
        if not isinstance(value, tir.Expr | sym.SymInt):
            return value
        expr = tir.as_expr(value)
        stored = {self.evaluate.env.get(name) for name in self.stored}
        if self.changing.isdisjoint(expr.vars) and stored.isdisjoint(expr.reads):
            return value
        return self.builder.declare(expr, name)

    def register(self, name: str, value: Any, later: Sequence[ast.stmt]) -> None:
        self.evaluate.env[name] = register = self.builder.declare(value, name)
        if name in assigned_names(later):
            self.changing.add(register)

    def assign(self, target: ast.expr, value: Any, later: Sequence[ast.stmt]) -> None:
        env = self.evaluate.env
        if isinstance(target, ast.Subscript):
            buffer = self.evaluate(target.value)
            if not isinstance(buffer, tir.Buffer) or buffer.name != ast.unparse(target.value):
                raise IRError("only a buffer can be written to, under the name that it was declared with")
            self.builder.store(buffer, self.evaluate(target.slice), value)
        elif not isinstance(target, ast.Name):
            raise IRError("a kernel assigns to names and to the elements of buffers only")
        elif isinstance(value, Directive):
            env[target.id] = self.declaration(target.id, value)
        elif isinstance(known := env.get(target.id), tir.Register) and known in self.changing:
            if dtypes.is_float(tir.as_expr(value).dtype) and not dtypes.is_float(known.dtype):
                raise DTypeError(
                    f"'{target.id}' starts as {known.dtype}, so it cannot hold the float {value}"
                )
            self.builder.assign(known, value)
        elif isinstance(value, sym.Var) and value.extent is not None and value not in self.indices:
            env[target.id] = value  # T.reduce_axis
        elif isinstance(value, tir.Operand) and target.id in assigned_names(later):
            self.register(target.id, value, later)
        else:
            env[target.id] = self.snapshot(value, target.id)

    def declaration(self, name: str, word: Directive) -> Any:
        from relax.script.tir import Buffer

        args = word.args
        dtype = {"dtype": word.options["dtype"]} if "dtype" in word.options else {}
        if word.kind == "meta_var":
            return args[0]
        if word.kind == "axis":
            self.reduced += [args[1]] if args[0] == "R" else []
            return self.snapshot(args[1], name)
        if word.kind == "match_buffer":
            if not is_directive(args[0], "handle"):
                raise IRError("T.match_buffer takes a parameter that is a T.handle")
            self.params[args[0].args[0]] = buffer = self.named(name, Buffer(*args[1:], **dtype))
            return buffer
        if word.kind == "alloc_buffer":
            return self.named(name, Buffer(*args, **dtype))
        if word.kind == "alloc_local":
            like = Buffer(*args, **dtype)
            return self.builder.local(like.shape, like.dtype, name)  # type: ignore[arg-type]
        if word.kind == "symbol":
            return as_symbol(name, word)
        raise IRError(f"{word} has no value to give a name")
