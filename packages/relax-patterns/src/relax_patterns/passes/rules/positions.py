"""Rules for tensors of positions, which exporters build where a broadcast or nothing at all would do."""

from relax import ir, sym, te, tir
from relax_patterns.dpl import Match, rule
from relax_patterns.passes.formulas import Formulas
from relax_patterns.passes.operators import is_tensor
from relax_patterns.passes.sweep import call_of, sweep_of
from relax_patterns.passes.views import Run, View, stretched


@rule(call_of("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"))
def decide_comparison(match: Match) -> ir.Expr | None:
    """Such as `arange(n) >= 0`."""
    if match.root.args[0].dtype != "int64":
        return None
    answer = Formulas(match.value_of).element(match.root, match.root.shape).body
    return (
        stretched(ir.const(answer.value, "bool"), match.root.shape) if isinstance(answer, tir.Const) else None
    )


@rule(call_of("gather_nd", "gather_elements", "index_tensor", "take"))
def gather_as_view(match: Match) -> ir.Expr | None:
    """A gather whose indices only count along axes of its result."""
    call, formulas = match.root, Formulas(match.value_of)
    data = call.args[0]
    if (
        not is_tensor(data)
        or isinstance(match.value_of(call.args[1]), ir.Var)
        or 0 in (*call.shape, *data.shape)
    ):
        return None
    source: te.Tensor = formulas.placeholder(data)
    element = formulas.element(call, call.shape)
    if not isinstance(element.body, tir.Load) or element.body.buffer is not source:
        return None
    offset, runs = element.body.offset, []
    for axis, size in zip(element.axes, call.shape):
        stride, offset = sym.split_linear(offset, axis) or (0, offset)
        runs.append(Run(size, stride))
    view = View.strided(data.shape, runs)
    if not sym.same(offset, 0) or view.stored_order() is None:
        return None
    sweep_of(match).waive_guards(call)
    return view.of(data)


RULES = (decide_comparison, gather_as_view)
