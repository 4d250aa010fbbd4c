"""`CanonicalizeBindings`: one name for each value."""

from collections import Counter

from relax import ir
from relax.ir.emitter import normal_function
from relax.transform import PassContext, function_pass


def _plainer(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
    value = binding.value
    if isinstance(binding, ir.MatchCast):
        return value if value.ty == binding.ty else None
    if isinstance(value, ir.TupleGetItem) and isinstance(
        whole := emitter.value_of(value.tuple_value), ir.Tuple
    ):
        field = whole.fields[value.index]
        return field if _in_reach(emitter, value.tuple_value, field) else None
    if isinstance(value, ir.Tuple) and value.fields:
        items = [emitter.value_of(field) for field in value.fields]
        tuples = {
            i.tuple_value if isinstance(i, ir.TupleGetItem) and i.index == n else None
            for n, i in enumerate(items)
        }
        source = tuples.pop()
        if not tuples and source is not None and source.ty == value.ty and _in_reach(emitter, value, source):
            return source
    return None if isinstance(value, ir.Call | ir.TupleGetItem | ir.If | ir.Function) else value


def _in_reach(emitter: ir.Emitter, through: ir.Expr, found: ir.Expr) -> bool:
    """Whether `found`, which the definition of `through` uses, may be used here too."""
    private = [
        any(isinstance(var, ir.DataflowVar) for var in ir.used_vars(expr)) for expr in (through, found)
    ]
    return private[0] or not private[1]


def _renamed(expr: ir.Expr, names: dict[ir.Expr, ir.Var]) -> ir.Expr:
    return names.get(expr) or expr.with_operands([_renamed(operand, names) for operand in expr.operands])


def _with_exact_outputs(block: ir.BindingBlock, uses: Counter[ir.Var]) -> ir.BindingBlock:
    """A dataflow block whose outputs are just the values that are used after it, under one name each."""
    if any(isinstance(binding.value, ir.Function | ir.If) for binding in block.bindings):
        return block
    inside = Counter(var for binding in block.bindings for var in ir.used_vars(binding.value))
    names: dict[ir.Expr, ir.Var] = {}
    for binding in block.bindings:
        var, value = binding.var, binding.value
        if isinstance(var, ir.DataflowVar):
            continue
        if uses[var] == inside[var]:
            names[var] = ir.DataflowVar(var.name_hint, var.ty, var.origin)
        elif isinstance(binding, ir.VarBinding) and isinstance(value, ir.DataflowVar):
            names.setdefault(value, var)
    if not names:
        return block
    bindings: list[ir.Binding] = []
    for binding in block.bindings:
        var, value = names.get(binding.var, binding.var), _renamed(binding.value, names)
        if isinstance(binding, ir.MatchCast):
            bindings.append(ir.MatchCast(var, value, binding.ty))
        elif isinstance(var, ir.DataflowVar) and isinstance(value, ir.Var):
            names[binding.var] = value
        elif var is not value:
            bindings.append(ir.VarBinding(var, value))
    return ir.DataflowBlock(bindings)


def _settled(expr: ir.Expr) -> ir.Expr:
    """`expr` with exact outputs in all its dataflow blocks."""
    if isinstance(expr, ir.If):
        return ir.If(expr.cond, _settled(expr.true_branch), _settled(expr.false_branch))
    if isinstance(expr, ir.Function):
        body = _settled(expr.body)
        assert isinstance(body, ir.SeqExpr)
        return normal_function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs)
    if not isinstance(expr, ir.SeqExpr):
        return expr
    uses = ir.use_counts(expr)
    blocks = [
        _with_exact_outputs(block, uses)
        if isinstance(block, ir.DataflowBlock)
        else ir.BindingBlock(
            [
                ir.VarBinding(b.var, _settled(b.value)) if isinstance(b, ir.VarBinding) else b
                for b in block.bindings
            ]
        )
        for block in expr.blocks
    ]
    seq = ir.SeqExpr([block for block in blocks if block.bindings], expr.body)
    seq._ty = expr.ty
    return seq


@function_pass(opt_level=1, name="CanonicalizeBindings")
def canonicalize_bindings(func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Expr:
    """Remove second names for values, tuples that are only taken apart, and casts that check nothing.

    A dataflow block's outputs become exactly the values that are used after it.
    """
    return _settled(ir.rewrite_bindings(func, _plainer, ir.Emitter(mod)))
