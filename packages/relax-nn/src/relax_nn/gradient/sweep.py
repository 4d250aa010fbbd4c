"""The backward sweep over a sequence of bindings, with the branches and loops among them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from relax import ir, op, sym
from relax.errors import RelaxError, UnsupportedError
from relax_nn.gradient.calls import Backward, is_float_tensor

Gradient: TypeAlias = "ir.Expr | list[Gradient] | None"
"""The gradient of a tensor, a list for the fields of a tuple, or None for zeros."""


def holds_floats(ty: ir.Type | None) -> bool:
    if isinstance(ty, ir.TupleType):
        return any(map(holds_floats, ty.fields))
    # A closure or an object may carry floats too. Going on lets the place that uses them refuse.
    return is_float_tensor(ty) or isinstance(ty, ir.FuncType | ir.ObjectType)


def _filled(value: ir.Expr, gradient: Gradient) -> ir.Expr:
    """`gradient` as an expression of the type of `value`, with zeros for what is missing."""
    if isinstance(value.ty, ir.TupleType):
        parts = gradient if isinstance(gradient, list) else [None] * len(value.ty.fields)
        return ir.Tuple(list(map(_filled, value, parts)))
    if isinstance(gradient, ir.Expr):
        return gradient
    return op.zeros_like(value) if isinstance(value.ty, ir.TensorType) else ir.Tuple([])


def _tensors_with_gradients(value: ir.Expr, gradient: Gradient) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Each tensor in `value`, which may be a tuple, with its part of `gradient` unless that is zeros."""
    if isinstance(gradient, list):
        for field, part in zip(value, gradient):
            yield from _tensors_with_gradients(field, part)
    elif gradient is not None:
        yield value, gradient


def _has_fixed_shape(value: ir.Expr) -> bool:
    return isinstance(value.ty, ir.TensorType) and value.ty.known is not None


def _with_history(loop: ir.Loop) -> ir.Loop:
    """`loop` with a further stack for each carried value, which holds the value that each turn began with."""
    body = ir.SeqExpr(loop.regions[0].body.blocks, ir.Tuple([*loop.turn.as_tuple(), *loop.params]))
    return ir.Loop(loop.index, loop.inits, loop.params, body, loop.cond)


class Sweep:
    """Emits one sequence of bindings again, and then its gradients in reverse.

    A variable is *active* if it holds floats and depends on a parameter that is differentiated by. The *tape*
    lists the active bindings in order, and `gradients` has the sum so far of what each variable has received.
    """

    def __init__(self, builder: ir.BlockBuilder, active: Iterable[ir.Var]) -> None:
        self.builder, self.active = builder, set(active)
        self.tape: list[tuple[ir.Var, ir.Expr]] = []
        self.gradients: dict[ir.Var, Gradient] = {}

    def is_active(self, expr: ir.Expr) -> bool:
        return not self.active.isdisjoint(ir.free_vars(expr)) and holds_floats(expr.ty)

    def gradient_of(self, var: ir.Var) -> ir.Expr:
        return _filled(var, self.gradients.get(var))

    def forward(self, seq: ir.SeqExpr) -> ir.Expr:
        """Emit `seq`, recording its active bindings, and return its result."""
        builder = self.builder
        for binding in seq.bindings:
            if isinstance(binding, ir.MatchCast):
                value = builder.operand(binding.value)
                var = self._record(builder.match_cast(value, binding.ty, binding.var.name_hint), value)
            else:
                value = builder.normalize(binding.value)
                if isinstance(value, ir.Loop) and self.is_active(value):
                    value = self._emit_with_history(value)
                var = self._bind(value, binding.var.name_hint)
            builder.scope.images[binding.var] = var
        return builder.operand(seq.body)

    def _record(self, var: ir.Var, value: ir.Expr) -> ir.Var:
        if self.is_active(value):
            self.active.add(var)
            self.tape.append((var, value))
        return var

    def _bind(self, value: ir.Expr, name_hint: str = "") -> ir.Var:
        return self._record(self.builder.bind(value, name_hint), value)

    def _emit_with_history(self, loop: ir.Loop) -> ir.Expr:
        """The results of `loop`, from a copy that also keeps what its gradient will need."""
        if not all(map(_has_fixed_shape, loop.params)):
            return loop  # it is refused only if a gradient reaches it
        results = self._bind(self.builder.normalize(_with_history(self._with_transposes_hoisted(loop))))
        return ir.Tuple([self._bind(results[position]) for position, _ in enumerate(loop)])

    def _with_transposes_hoisted(self, loop: ir.Loop) -> ir.Loop:
        """Transpose a captured weight before the loop, so that no turn transposes its gradient."""
        body, captured, blocks = loop.regions[0].body, set(ir.free_vars(loop)), []
        for block in body.blocks:
            bindings = list(block.bindings)
            for position, binding in enumerate(bindings):
                call = binding.value
                if isinstance(call, ir.Call) and call.op is op.permute_dims and call.args[0] in captured:
                    bindings[position] = ir.VarBinding(binding.var, self._bind(call))
            blocks.append(type(block)(bindings))
        return ir.Loop(loop.index, loop.inits, loop.params, ir.SeqExpr(blocks, body.body), loop.cond)

    def _sum(self, a: Gradient, b: Gradient) -> Gradient:
        if isinstance(b, ir.Expr) and isinstance(b.ty, ir.TupleType):
            b = list(b)
        if isinstance(b, list):
            return list(map(self._sum, a if isinstance(a, list) else [None] * len(b), b))
        if b is None:
            return a
        return self.builder.operand(b if a is None else op.add(a, b))

    def add(self, expr: ir.Expr, gradient: Gradient) -> None:
        """Add to the gradient of a variable, or of a tuple or field of variables."""
        if gradient is None:
            return
        if isinstance(expr, ir.Tuple):
            for field, part in zip(expr, gradient):
                self.add(field, part)
        elif isinstance(expr, ir.TupleGetItem) and isinstance(ty := expr.tuple_value.ty, ir.TupleType):
            index = expr.index % len(ty.fields)
            self.add(expr.tuple_value, [gradient if k == index else None for k in range(len(ty.fields))])
        elif isinstance(expr, ir.Var) and expr in self.active:
            self.gradients[expr] = self._sum(self.gradients.get(expr), gradient)

    def backward(self) -> None:
        """Pass each gradient on to the operands. In reverse order, a variable has all of its own by then."""
        for var, value in reversed(self.tape):
            gradient = self.gradients.pop(var, None)
            if gradient is None:
                continue
            if isinstance(value, ir.ControlFlow) and not ir.is_pure(value):  # its regions run a second time
                raise UnsupportedError(f"'{var}' has an impure call in it, so it cannot be differentiated")
            if isinstance(value, ir.If):
                self._through_branches(value, gradient)
            elif isinstance(value, ir.Loop):
                assert isinstance(gradient, list)
                self._through_loop(var, value, gradient)
            elif isinstance(value, ir.Call):
                self._through_call(var, value, gradient)
            else:
                self.add(value, gradient)

    def _through_call(self, var: ir.Var, call: ir.Call, gradient: Gradient) -> None:
        parts = gradient if isinstance(gradient, list) else [gradient]
        fields = [part if isinstance(part, ir.Expr) else None for part in parts]
        try:
            for operand, part in Backward(self.builder, call, var, fields, self.is_active).passed():
                self.add(operand, part)
        except RelaxError as error:
            raise type(error)(f"'{var}', a call of {call.op}, cannot be differentiated: {error}") from None

    def _through_branches(self, choice: ir.If, gradient: Gradient) -> None:
        """Emit an `If` that gives the gradients of the variables that the branches capture.

        What a branch binds is gone after it, so the one that was taken runs again before its gradients.
        """
        captured = [var for var in ir.free_vars(choice) if var in self.active]
        branches = []
        for region in choice.regions:
            with self.builder.new_scope():
                sweep = Sweep(self.builder, captured)
                sweep.add(sweep.forward(region.body), gradient)
                sweep.backward()
                branches.append(self.builder.close([sweep.gradient_of(var) for var in captured]))
        self.add(ir.Tuple(captured), self.builder.emit(ir.If(choice.cond, *branches)))

    def _through_loop(self, var: ir.Var, loop: ir.Loop, gradients: list[Gradient]) -> None:
        """Emit a loop that goes through the turns of `loop` backwards.

        for each turn, from the last to the first:
            run the body again, on the carried values that the history holds for the turn
            sweep it, from the gradients of its next carried values and of its rows
            carry on the gradients of the values that it began with
            add to the gradients of the tensors that it captures
        """
        if changing := [param for param in loop.params if not _has_fixed_shape(param)]:
            raise UnsupportedError(
                f"the Loop '{var}' cannot be differentiated: it carries '{changing[0]}', which is "
                f"{changing[0].ty} and not a tensor of one shape in all turns"
            )
        builder, results, carried = self.builder, list(var), len(loop.params)
        history = results[len(results) - carried :]
        floats = [k for k, param in enumerate(loop.params) if holds_floats(param.ty)]
        captured = [each for each in ir.free_vars(loop.body) if each in self.active]
        turns = self._turns_run(loop, results[-1])
        index = sym.LoopIndex("back", extent=turns)
        turn, outside = turns - 1 - index, builder.scope.symbols

        # The new loop carries a gradient for each carried float, and then a sum for each captured tensor.
        params = [ir.Var(f"{loop.params[k].name_hint}_gradient", loop.params[k].ty) for k in floats]
        inits = [_filled(results[k], gradients[k]) for k in floats]
        with builder.loop_scope(index):
            began = [builder.emit(op.take(stack, turn, 0)) for stack in history]
            sweep = _TurnSweep(builder, [began[k] for k in floats], captured, outside)
            gave = loop.split(list(sweep.forward(self._body_at(loop, turn, began))))
            for k, param in zip(floats, params):
                sweep.add(gave.carried[k], param)
            for row, gradient in zip(gave.rows, gradients[carried:]):
                sweep.add(row, None if gradient is None else op.take(gradient, turn, 0))
            sweep.backward()

            following = [sweep.gradient_of(began[k]) for k in floats]
            receivers = [loop.inits[k] for k in floats]
            for each in captured:
                for tensor, gradient in _tensors_with_gradients(each, sweep.gradients.get(each)):
                    params.append(ir.Var("total", tensor.ty))
                    inits.append(op.zeros_like(tensor))
                    following.append(params[-1] + gradient)
                    receivers.append(tensor)
            rows = [
                row for call, gradient in sweep.lookups for row in (call.args[1].astype("int64"), gradient)
            ]
            body = builder.close([*following, *rows])

        found = list(builder.emit(ir.Loop(index, inits, params, body)))
        self.add(ir.Tuple(receivers), found[: len(params)])
        stacks = found[len(params) :]
        for (call, _), indices, gradient in zip(sweep.lookups, stacks[::2], stacks[1::2]):
            self._through_lookups(call, indices, gradient)

    def _turns_run(self, loop: ir.Loop, stack: ir.Expr) -> sym.Dim:
        """How many turns a loop ran. If a condition ends it, only the length of a `stack` of it tells."""
        if loop.cond is None and loop.count is not None:
            return loop.count
        assert isinstance(stack.ty, ir.TensorType) and stack.ty.dims is not None
        turns = sym.Var(self.builder.get_unique_name("turns"))
        self.builder.match_cast(stack, ir.TensorType([turns, *stack.ty.dims[1:]], stack.dtype))
        return turns

    def _body_at(self, loop: ir.Loop, turn: sym.Dim, carried: Sequence[ir.Expr]) -> ir.SeqExpr:
        """The body of `loop`, with `turn` for its index and `carried` for its parameters."""
        builder = self.builder
        with builder.new_scope() as scope:
            scope.images.update(zip(loop.params, carried))
            builder.substitution = {loop.index: turn}
            result = builder.inline(loop.body)
            builder.substitution = {}
            return builder.close(result)

    def _through_lookups(self, call: ir.Call, indices: ir.Expr, gradients: ir.Expr) -> None:
        """Differentiate the `take` that each turn did as one `take` of all the turns' `indices`."""
        table = call.args[0]
        axis = (call.attrs.get("axis") or 0) % len(table.shape)
        whole = self.builder.normalize(call.replace(args=[table, indices]))
        assert isinstance(whole, ir.Call)
        # The turns are the first axis of the stack, but `take` puts them where the table had `axis`.
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(gradients.shape))]
        gradient = self.builder.operand(op.permute_dims(gradients, order))
        self._through_call(self.builder.bind(whole), whole, gradient)


class _TurnSweep(Sweep):
    """The sweep over one turn of a loop, which puts off the gradients of its *lookups*.

    A lookup is a `take` from a captured tensor, as of the input for this step of a sequence. Its gradient is
    as large as the whole tensor, so adding one up in each turn would take quadratic time.
    """

    def __init__(
        self,
        builder: ir.BlockBuilder,
        carried: Sequence[ir.Var],
        captured: Sequence[ir.Var],
        outside: set[sym.Var],
    ) -> None:
        super().__init__(builder, [*carried, *captured])
        self._captured = set(captured)
        self._outside = outside
        """The symbols that have a value outside the loop, and so the same one in every turn."""
        self.lookups: list[tuple[ir.Call, ir.Expr]] = []
        """Each `take`, with the gradient of its result."""

    def _through_call(self, var: ir.Var, call: ir.Call, gradient: Gradient) -> None:
        can_be_stacked = _has_fixed_shape(var) and sym.free_vars(*var.shape) <= self._outside
        if call.op is op.take and call.args[0] in self._captured and can_be_stacked:
            assert isinstance(gradient, ir.Expr)
            self.lookups.append((call, gradient))
        else:
            super()._through_call(var, call, gradient)
