"""`HoistInvariants`: computing once, before a loop, what is the same in all its turns.

for i:                                      s = sum(exp(w))
    y = x[i] * sum(exp(w))          ->      for i:  y = x[i] * s

for i:                                      p = x @ w
    h = f(h, x[i] @ w)              ->      for i:  h = f(h, p[i])
"""

from dataclasses import dataclass

from relax import dtypes, ir, op, sym, te, tir
from relax.op import Operator
from relax.transform import PassContext, function_pass
from relax_patterns.passes.loops import has_loops, is_always, with_new_symbols, without_turns
from relax_patterns.passes.operators import is_concrete

_MOVABLE_BUILTINS = ("call_tir", "check_sizes", "shape_of", "tensor_to_shape")
"""Other built-in operators allocate or write in place, and each turn needs its own result of that."""
_MAX_GROWTH = 8
"""How many times its input the products of all rows may take, since some loops are written to save memory. An
LSTM's four gates, on a state twice as wide as its input, just fit."""


@dataclass(frozen=True)
class _Invariant:
    """A binding of a loop's body that has the same value in each turn."""

    binding: ir.Binding
    sources: frozenset[ir.Expr]
    """The values from outside the loop that it is computed from."""
    is_costly: bool
    """Whether it takes more than a few operations for each of its elements, its operands' included."""
    may_fail: bool

    @property
    def is_check(self) -> bool:
        value = self.binding.value
        return isinstance(self.binding, ir.MatchCast) or getattr(value, "op_name", None) == "check_sizes"

    @property
    def is_worth_storing(self) -> bool:
        """A broadcast, or weights widened from 4 bits, are read faster from their small sources."""
        value = self.binding.value
        if not isinstance(value, ir.Call | ir.ControlFlow) or self.is_check:
            return False
        saved = sym.total(_bytes(source.ty) for source in self.sources) - _bytes(value.ty)
        not_empty = {size: size + 1 for size in sym.free_vars(saved)}  # empty tensors cost nothing either way
        return self.is_costly or sym.nonnegative(sym.substitute(saved, not_empty))


def _bytes(ty: ir.Type | None) -> sym.Dim:
    if isinstance(ty, ir.TupleType):
        return sym.total(map(_bytes, ty.fields))
    if isinstance(ty, ir.TensorType) and ty.known is not None and ty.dtype is not None:
        return sym.product(ty.known) * dtypes.itemsize(ty.dtype)
    return 0


def _cost_and_risk(binding: ir.Binding) -> tuple[bool, bool]:
    """Whether a binding is costly by itself, and whether it may fail."""
    value = binding.value
    if isinstance(binding, ir.MatchCast):
        return False, True
    if isinstance(value, ir.Call) and isinstance(value.op, Operator) and is_concrete(value):
        trace = value.op.trace(value)
        stages = te.stages(trace.outputs)
        if any(isinstance(stage, te.Written) for stage in stages):
            return True, True
        nodes = list(tir.nodes(*(stage.body for stage in stages if isinstance(stage, te.Computed))))
        has_valid_shape = all(sym.nonnegative(dim) for output in trace.outputs for dim in output.shape)
        may_fail = bool(trace.guards) or any(map(tir.can_fail, nodes)) or not has_valid_shape
        return any(isinstance(node, tir.Reduce) for node in nodes), may_fail
    if isinstance(value, ir.TupleGetItem):
        return False, not isinstance(value.tuple_value.ty, ir.TupleType)
    unknown = isinstance(value, ir.Call | ir.ControlFlow)
    return unknown, unknown


def _is_movable(value: ir.Expr) -> bool:
    if isinstance(value, ir.Call) and isinstance(value.op, ir.Op):
        return isinstance(value.op, Operator) or value.op_name in _MOVABLE_BUILTINS
    return not isinstance(value, ir.Function)


def _leaves(value: ir.Expr) -> list[ir.Expr]:
    return [expr for expr in ir.post_order(value) if isinstance(expr, ir.Var | ir.Constant)]


def _invariants(loop: ir.Loop, known: set[sym.Var]) -> dict[ir.Expr, _Invariant]:
    """The invariants of a loop around which the symbols `known` are bound, up to its first effect.

    What follows an effect stays, since it could otherwise fail before the effect has happened.
    """
    found: dict[ir.Expr, _Invariant] = {}
    varying: set[ir.Expr] = set(loop.params)
    varying_symbols: set[sym.Var] = {loop.index}
    known = set(known)
    for binding in loop.regions[0].body.bindings:
        value = binding.value
        if not ir.is_pure(value):
            break
        stated = binding.ty.symbols if isinstance(binding, ir.MatchCast) else frozenset()
        used = ir.used_vars(value)
        if (
            _is_movable(value)
            and varying.isdisjoint(used)
            and varying_symbols.isdisjoint(stated | ir.used_symbols(value))
        ):
            costly, may_fail = _cost_and_risk(binding)
            sources = [found[leaf].sources if leaf in found else {leaf} for leaf in _leaves(value)]
            costly |= any(found[var].is_costly for var in used if var in found)
            found[binding.var] = _Invariant(binding, frozenset().union(*sources), costly, may_fail)
        else:
            varying.add(binding.var)
            varying_symbols |= stated - known
        known |= stated
    return found


def _chosen(invariants: dict[ir.Expr, _Invariant]) -> list[_Invariant]:
    """Those worth storing, with all that they use. The checks come too, since operators may rely on them."""
    if not any(invariant.is_worth_storing for invariant in invariants.values()):
        return []
    needed: set[ir.Expr] = set()
    for var, invariant in reversed(invariants.items()):
        if var in needed or invariant.is_check or invariant.is_worth_storing:
            needed.update([var, *ir.used_vars(invariant.binding.value)])
    return [invariant for var, invariant in invariants.items() if var in needed]


def _runs(loop: ir.Loop) -> ir.Expr | None:
    """Whether the loop runs a first turn, or None if it surely does."""
    cond = None if is_always(loop.cond, True) else loop.cond
    if loop.count is None or sym.nonnegative(loop.count - 1):
        return cond
    counted = op.less(ir.PrimValue(0), ir.PrimValue(loop.count))
    result: ir.Expr = counted if cond is None else op.logical_and(cond, counted)
    return result


def _hoisted(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
    loop = binding.value
    if not isinstance(loop, ir.Loop):
        return None
    chosen = _chosen(_invariants(loop, emitter.scope.symbols))
    if not chosen:
        return None
    moved, body = [invariant.binding for invariant in chosen], loop.regions[0].body
    gone = set(moved)
    blocks = [type(block)([b for b in block.bindings if b not in gone]) for block in body.blocks]
    shorter = ir.SeqExpr([ir.BindingBlock(moved)], loop.with_bodies([ir.SeqExpr(blocks, body.body)]))
    runs = _runs(loop)
    if runs is None or not any(invariant.may_fail for invariant in chosen):
        return with_new_symbols(emitter, shorter, {})
    # A loop of no turns must not fail for what its body would have done.
    skipped = without_turns(loop)
    return None if skipped is None else ir.If(runs, shorter, skipped)


def _stack_behind(loop: ir.Loop, values: dict[ir.Expr, ir.Expr], product: ir.Expr) -> ir.Expr | None:
    """The tensor from outside the loop whose row for this turn `product` multiplies by constant weights."""
    if not isinstance(product, ir.Call) or product.op is not op.matmul or not is_concrete(product):
        return None
    row, weights = values.get(product.args[0]), product.args[1]
    if not isinstance(row, ir.Call) or row.op is not op.take or row.attrs.axis != 0:
        return None
    stack, position = row.args
    is_matrix = isinstance(weights, ir.Constant) and weights.data.ndim == 2
    is_from_outside = stack not in values and stack not in set(loop.params)
    if not is_matrix or not is_from_outside or not isinstance(position, ir.PrimValue):
        return None
    turns, (inputs, outputs) = stack.shape[0], weights.shape
    forwards_or_backwards = (loop.index, turns - 1 - loop.index)
    reads_all = sym.same(turns, loop.count) and any(
        sym.same(position.value, i) for i in forwards_or_backwards
    )
    return stack if reads_all and outputs <= _MAX_GROWTH * inputs else None


def _with_products_of_all_rows(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
    """A recurrence's products with its input as one matmul before the loop, which reads the weights once."""
    loop = binding.value
    if not isinstance(loop, ir.Loop) or loop.count is None or loop.cond is not None:
        return None
    body = loop.regions[0].body
    values: dict[ir.Expr, ir.Expr] = {inner.var: inner.value for inner in body.bindings}
    rows: dict[ir.Binding, ir.Binding] = {}
    for inner in body.bindings:
        if (stack := _stack_behind(loop, values, product := inner.value)) is not None:
            assert isinstance(product, ir.Call)
            row = values[product.args[0]]
            assert isinstance(row, ir.Call)
            everything = emitter.emit(product.replace(args=[stack, product.args[1]]))
            rows[inner] = ir.VarBinding(inner.var, op.take(everything, row.args[1], 0))
    blocks = [type(block)([rows.get(inner, inner) for inner in block.bindings]) for block in body.blocks]
    return loop.with_bodies([ir.SeqExpr(blocks, body.body)]) if rows else None


@function_pass(opt_level=1, name="HoistInvariants")
def hoist_invariants(func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
    """Compute before a loop what does not depend on the turn. What may fail is skipped if no turn runs."""
    if not has_loops(func):
        return func
    hoisted = ir.rewrite_bindings(func, _hoisted, ir.Emitter(mod))
    batched = ir.rewrite_bindings(hoisted, _with_products_of_all_rows, ir.Emitter(mod))
    return batched if batched is hoisted else ir.remove_unused(batched)
