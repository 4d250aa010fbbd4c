"""A `@T.prim_func` as loops over buffers. `formulas` then makes tensor expressions of them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from relax import dtypes, sym, te, tir
from relax.errors import DTypeError, IRError
from relax.script.parsing.annotations import annotated
from relax.script.parsing.blocks import HINTS, Axes, parse_block
from relax.script.parsing.evaluator import (
    Evaluator,
    Unusable,
    as_symbol,
    is_directive,
)
from relax.script.parsing.formulas import Verbatim, loop_orders, to_tensors, written_by
from relax.script.parsing.syntax import assigned_names, assignment_targets, called_word, plain_parameters
from relax.script.words import Directive
from relax.te.bounds import check_bounds as with_checked_bounds
from relax.tir.loops.copying import in_lanes

_LOOPS = ("serial", "parallel", "vectorized", "unroll", "thread_binding", "tensorized", "lanes")


def _stored_names(stmt: ast.stmt) -> set[str]:
    """The names of the buffers that `stmt` stores to."""
    return {
        place.value.id
        for place in assignment_targets(stmt.body if isinstance(stmt, ast.FunctionDef) else [stmt])
        if isinstance(place, ast.Subscript) and isinstance(place.value, ast.Name)
    }


class KernelParser:
    """Parses one kernel.

    A name that is assigned once simply stands for its expression. One that is assigned again is a register.
    """

    def __init__(self, evaluate: Evaluator) -> None:
        self.evaluate, self.source = evaluate, evaluate.source
        self.builder = tir.Builder()
        self.params: dict[str, tir.Buffer | None] = {}
        """The buffer of each parameter. That of a `T.handle` is None until its `T.match_buffer`."""
        self.scalars: list[sym.Var] = []
        self.guards: list[te.Guard] = []
        self.attrs: dict[str, Any] = {}
        self.inline: set[tir.Buffer] = set()
        """The buffers that `T.inline` asks to compute where they are read."""
        self.depth = 0
        """How many loops and branches are open."""
        self.verbatim = False
        """Whether this is inside a `with T.extern()`, whose loops are kept as they are written."""
        self.stored: set[str] = set()
        """The names of the buffers that may change while a value that is named here is in scope."""
        self.changing: set[tir.Register] = set()
        """The registers that a later statement assigns."""
        self.indices: set[sym.Var] = set()
        """The indices of all loops so far."""
        self.loops: list[sym.Var] = []
        """The indices of the loops around the present statement."""
        self.in_parallel_loop = False
        """Whether threads share one of those loops, and so need scratch space of their own."""
        self.blocks: dict[str, str] = {}
        self.axes: Axes | None = None
        """Those of the innermost block."""
        self.conditions: list[tir.Expr] = []
        """What holds at the present statement."""

    def function(self, node: ast.FunctionDef, check_bounds: bool = True) -> te.PrimFunc:
        with self.evaluate.scope():
            self.evaluate.in_kernel = True
            body = self.evaluate.declare_symbols(node)
            args = plain_parameters(self.source, node)
            for arg in sorted(args, key=lambda arg: called_word(arg.annotation or arg) == "Buffer"):
                with self.source.at(arg):  # scalars first, since the buffers' shapes may use them
                    self.parameter(arg)
            self.stored = _stored_names(node)
            self.statements(body)
        with self.source.at(node):
            func = self.assemble([arg.arg for arg in args if arg.arg in self.params])
            return with_checked_bounds(func) if check_bounds else func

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
        """A buffer like `like` under `name`. The symbols of its shape become usable by their names."""
        for var in sym.free_vars(*like.shape):
            if not tir.is_size(var):
                raise IRError(f"the shape of '{name}' must be known before the kernel starts")
            self.evaluate.offer_symbol(var)
        return tir.Buffer(like.shape, like.dtype, name)

    def assemble(self, names: list[str]) -> te.PrimFunc:
        """The kernel of all that has been parsed, whose buffer parameters are `names`."""
        body = self.builder.finish()
        buffers = [buffer for name in names if (buffer := self.params[name]) is not None]
        if len(buffers) < len(names):
            raise IRError(
                f"the handle '{next(n for n in names if not self.params[n])}' needs a T.match_buffer"
            )
        written = written_by(body)
        outputs = [buffer for buffer in buffers if buffer in written]
        if not outputs:
            raise IRError("the kernel writes none of its parameters; its last ones are its outputs")
        # A parameter that is written and stands before an input is updated: it is an input and an output.
        inputs = list(dropwhile(written.__contains__, reversed(buffers)))[::-1]
        if outputs[0] in inputs:
            self.attrs["inplace_indices"] = tuple(inputs.index(b) if b in inputs else -1 for b in outputs)
        placeholders = {buffer: te.placeholder(buffer.shape, buffer.dtype, buffer.name) for buffer in inputs}
        tensors = to_tensors(body, placeholders, outputs, self.inline)
        func = te.PrimFunc.of(
            list(placeholders.values()), [tensors[b] for b in outputs], self.guards, self.attrs
        )
        scalars = tuple(dict.fromkeys([*self.scalars, *func.scalars]))
        return replace(func, scalars=scalars, blocks=self.blocks, loop_orders=loop_orders(body))

    # Statements

    @contextmanager
    def nested(self, owner: ast.stmt) -> Iterator[None]:
        """The scope of a loop's or a branch's body."""
        stored = self.stored
        if not self.depth:
            self.stored = _stored_names(owner)
        self.depth += 1
        with self.evaluate.scope():
            yield
        self.depth, self.stored = self.depth - 1, stored

    @contextmanager
    def when(self, cond: Any, otherwise: bool = False) -> Iterator[None]:
        """Statements that run if `cond` holds, or else those that run `otherwise`."""
        test = tir.cast(cond, "bool")
        self.conditions.append(~test if otherwise else test)
        with self.builder.otherwise() if otherwise else self.builder.when(test):
            yield
        self.conditions.pop()

    def forget_assigned(self, owner: ast.stmt) -> None:
        """Make the names that `owner` assigns unusable. Only a register carries a value out of it."""
        env = self.evaluate.env
        for name in self.evaluate.names_changed_in(owner):
            if not (isinstance(known := env.get(name), tir.Register) and known in self.changing):
                env[name] = Unusable(
                    f"'{name}' is assigned inside a loop, a branch or a block, which gives it no value here; "
                    "start a variable of another name before it"
                )

    def statements(self, body: Sequence[ast.stmt], later: Sequence[ast.stmt] = ()) -> None:
        """Parse `body`. `later` are the statements that follow it in the same scope."""
        for position, stmt in enumerate(body):
            with self.source.at(stmt):
                if self.evaluate.word(stmt) not in HINTS:
                    self.statement(stmt, [*body[position + 1 :], *later])

    def statement(self, stmt: ast.stmt, later: Sequence[ast.stmt]) -> None:
        evaluate, builder = self.evaluate, self.builder
        match stmt:
            case ast.Assign(targets=[target], value=value):
                pairs = evaluate.unpack(target, evaluate(value))
                if len(pairs) > 1:  # as in Python, all the values are read before any is written
                    pairs = [(part, self.frozen(item, "t")) for part, item in pairs]
                for part, item in pairs:
                    self.assign(part, item, later)
            case ast.AugAssign(target=target, op=op, value=value):
                self.assign(target, evaluate.arithmetic(op, evaluate(target), evaluate(value)), later)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                typed = evaluate(annotation)(evaluate(value))
                if isinstance(known := evaluate.env.get(name), tir.Register) and known in self.changing:
                    self.assign(stmt.target, typed, later)
                elif isinstance(annotation, ast.Subscript):  # T.let[...], which only names a value
                    evaluate.env[name] = self.frozen(typed, name)
                else:
                    self.register(name, typed, later)
            case ast.For(orelse=[]):
                head = evaluate(stmt.iter)
                self.forget_assigned(stmt)
                with self.nested(stmt):
                    self.loop(stmt, head)
            case ast.While(test=test, body=body, orelse=[]):
                self.forget_assigned(stmt)
                with self.nested(stmt), builder.repeat_while(evaluate(test)):
                    self.statements(body)
            case ast.If(test=test, body=body, orelse=otherwise):
                cond = evaluate(test)
                if not isinstance(cond, tir.Expr | sym.SymInt):
                    self.statements(body if cond else otherwise, later)
                    return
                with self.nested(stmt), self.when(cond):
                    self.statements(body)
                if otherwise:
                    with self.nested(stmt), self.when(cond, otherwise=True):
                        self.statements(otherwise)
                self.forget_assigned(stmt)
            case ast.With(items=[ast.withitem(context_expr=head, optional_vars=None)]):
                self.region(head, stmt, later)
            case ast.Assert():
                self.assertion(stmt)
            case ast.Expr(value=value):
                self.effect(evaluate(value))
            case ast.Pass():
                pass
            case _:
                raise IRError(f"a kernel cannot hold this kind of statement ({type(stmt).__name__})")

    def effect(self, value: Any) -> None:
        """Act on the value of a statement that is only an expression."""
        if is_directive(value, "func_attr"):
            for key, item in dict(*value.args).items():
                self.attrs[key] = item.value if isinstance(item, tir.Const) else item
        elif is_directive(value, "inline"):
            self.inline.update(value.args)
        elif is_directive(value, "evaluate"):
            if any(map(tir.can_fail, tir.nodes(expr := tir.as_expr(*value.args)))) or expr.reads:
                raise IRError("T.evaluate would drop this value; store it, or check it with `assert`")
        elif is_directive(value, "where"):
            raise IRError("T.where stands directly in a `with T.block()`; elsewhere write `if`")
        elif not isinstance(value, str):
            raise IRError(f"{value!r} does nothing as a statement of a kernel")

    def assertion(self, stmt: ast.Assert) -> None:
        message = (
            f"{ast.unparse(stmt.test)} does not hold" if stmt.msg is None else str(self.evaluate(stmt.msg))
        )
        # Outside all loops and branches, a condition on sizes stays symbolic, and so can become a guard.
        self.evaluate.in_kernel = bool(self.depth)
        cond = self.evaluate(stmt.test)
        self.evaluate.in_kernel = True
        if isinstance(cond, sym.Cond) and tir.FROM_DATA not in cond.vars:
            self.guards.append(te.Guard(cond, message))
        elif cond is not True:
            self.builder.check(cond, message)

    def region(self, opening: ast.expr, stmt: ast.With, later: Sequence[ast.stmt]) -> None:
        """Parse a `with` statement."""
        if self.evaluate.word(opening) in HINTS:
            self.statements(stmt.body, later)
        elif is_directive(head := self.evaluate(opening), "block"):
            outer, self.axes = self.axes, Axes()
            with self.evaluate.scope():
                parse_block(self, stmt)
            self.axes = outer
            if len(written := _stored_names(stmt)) == 1:
                self.blocks[head.args[0]] = written.pop()
            self.forget_assigned(stmt)
        elif is_directive(head, "init"):
            raise IRError("T.init() stands directly in a `with T.block()`")
        elif is_directive(head, "extern") and not self.depth:
            self.forget_assigned(stmt)
            self.verbatim = True
            with self.nested(stmt), self.builder.collect() as body:
                self.statements(stmt.body)
            self.verbatim = False
            self.builder.emit(Verbatim(head.args, tuple(body)))
        else:
            raise IRError("a kernel's `with` takes T.block(), T.init() or, outside all loops, T.extern()")

    def loop(self, stmt: ast.For, head: Any) -> None:
        if not is_directive(head, "grid", *_LOOPS):
            raise IRError(
                "a kernel's loop runs over range, T.grid, T.serial, T.parallel, T.vectorized or T.unroll"
            )
        indices = self.bind_indices(stmt.target, head)
        self.indices.update(indices)
        outer, self.loops = self.loops, [*self.loops, *indices]
        was_parallel = self.in_parallel_loop
        self.in_parallel_loop |= head.kind in ("parallel", "thread_binding")
        with self.builder.collect() as collected:
            self.statements(stmt.body)
        self.loops, self.in_parallel_loop = outer, was_parallel
        loop = tir.For(indices[-1], tuple(collected))
        for var in reversed(indices[:-1]):
            loop = tir.For(var, (loop,))
        if head.kind == "lanes":
            self.builder.emit(in_lanes(loop))
        elif head.kind == "parallel" and self.verbatim:  # an operator's loops need no proof
            self.builder.emit(replace(loop, parallel=True))
        elif head.kind in ("grid", "serial"):
            self.builder.emit(loop)
        else:
            self.builder.emit(annotated(loop, head, outer, self.params.values()))

    def bind_indices(self, names: ast.expr, head: Directive) -> list[sym.Var]:
        """The indices of the loops that `head` opens. Each of `names` is given its value in terms of one."""
        ranges = [head.args]
        if head.kind == "grid":
            ranges = [(*size, 1) if isinstance(size, tuple | list) else (0, size, 1) for size in head.args]
        targets = names.elts if isinstance(names, ast.Tuple) else [names]
        if len(targets) != len(ranges) or not all(isinstance(target, ast.Name) for target in targets):
            raise IRError(f"the loop has {len(ranges)} indices, so it needs as many names")
        indices = []
        for target, bounds in zip(targets, ranges):
            start, stop, step = (
                tir.as_index(bound if self.verbatim else self.frozen(bound, "bound")) for bound in bounds
            )
            if not isinstance(step, int) or step == 0:
                raise IRError(f"the step of a loop must be a fixed number other than 0, not {step}")
            # Every loop counts from 0 by 1, and its name stands for `start + index * step`.
            extent = sym.ceildiv((stop - start) * (1 if step > 0 else -1), abs(step))
            indices.append(sym.Var(ast.unparse(target), extent=extent))
            self.evaluate.env[indices[-1].name] = indices[-1] * step + start
        return indices

    # Assignments

    def frozen(self, value: Any, name: str) -> Any:
        """`value` as it is at this statement.

        A name stands for its expression, which is evaluated where the name is used. So if a register or a
        buffer that it reads may change meanwhile, the value is put in a register now.
        """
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
            env[target.id] = self.frozen(value, target.id)

    def declaration(self, name: str, word: Directive) -> Any:
        """What `name` stands for after `name = word`, where the word is one such as `T.alloc_buffer(...)`."""
        args = word.args
        if word.kind == "meta_var":
            return args[0]
        if word.kind == "axis":
            kind, value, start = args
            if self.axes is not None and kind == "R":
                self.axes.reduced.append((tir.as_index(value), tir.as_index(start)))
            elif self.axes is not None:
                self.axes.spatial.append(tir.as_index(value))
            return self.frozen(value, name)
        if word.kind == "match_buffer":
            if not is_directive(args[0], "handle"):
                raise IRError("T.match_buffer takes a T.handle parameter; index a part of a buffer directly")
            if self.params[args[0].args[0]] is not None:
                raise IRError(f"the handle '{args[0].args[0]}' has a buffer already")
            self.params[args[0].args[0]] = buffer = self.named(name, args[1])
            return buffer
        if word.kind == "alloc_buffer" and not self.in_parallel_loop:  # it becomes a stage of the kernel
            return self.named(name, args[0])
        if word.kind in ("alloc_buffer", "alloc_local"):
            self.builder.emit(tir.Allocate(buffer := self.named(name, args[0]), args[1]))
            return buffer
        if word.kind == "symbol":
            return as_symbol(name, word)
        raise IRError(f"{word} has no value to give a name")
