import numpy as np

import relax
from relax import ir, op
from relax.script import ir as I
from relax.script import relax as R
from relax.script import tir as T


@I.ir_module
class Sample:
    @R.function
    def main(x: R.Tensor(("n",), "float32"), flag: R.Tensor((), "bool")):
        m = T.int64()
        with R.dataflow():
            a = R.add(x, x)
            b = R.match_cast(R.exp(a), R.Tensor((m,), "float32"))
            R.output(b)
        if flag:
            b = R.add(b, b)
        return (b, x)


def test_a_visitor_meets_every_node_in_order():
    @relax.expr_functor.visitor
    class Log(relax.PyExprVisitor):
        def __init__(self):
            self.seen = []

        def visit_call_(self, call):
            self.seen.append(call.op.name)
            super().visit_call_(call)

        def visit_dataflow_var_def_(self, var):
            self.seen.append(f"def {var}")

        def visit_match_cast_(self, binding):
            self.seen.append("cast")

    log = Log()
    log.visit_expr(Sample["main"])
    assert log.seen == ["add", "def a", "exp", "def lv", "cast", "add"]


def test_a_mutator_that_changes_nothing_returns_its_input():
    assert relax.PyExprMutator().visit_expr(Sample["main"]) is Sample["main"]


def test_a_mutator_emits_kernels_in_blocks_and_branches(load):
    @relax.expr_functor.mutator
    class Replace(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            if call.op is op.add:
                return self.builder_.call_te(lambda a, b: a * b, *call.args) + 1
            if call.op is op.exp:
                assert self.lookup_binding(call.args[0]).op is op.add
                return self.builder_.emit(-call.args[0]) * 2
            return call

    mutator = Replace(Sample)
    mutator.builder_.update_func("main", mutator.visit_expr(Sample["main"]))
    run = load(mutator.builder_.get())["main"]
    assert [run(np.float32([2]), flag)[0].numpy().item() for flag in (True, False)] == [101, -10]


def test_a_changed_type_reaches_all_later_variables():
    class Widen(relax.PyExprMutator):
        def visit_var_def_(self, var):
            return relax.var("x", (3,), "float64") if var.name_hint == "x" else var

    x, wide = relax.var("x", (3,)), relax.var("x", (3,), "float64")
    result = Widen().visit_expr(relax.Function([x], op.exp(x + x)))
    ir.assert_structural_equal(result, relax.Function([wide], op.exp(wide + wide)))


def test_a_block_that_a_mutator_returns_is_used():
    class Undo(relax.PyExprMutator):
        def visit_dataflow_block_(self, block):
            *first, last = super().visit_dataflow_block_(block).bindings
            return relax.DataflowBlock([*first, relax.MatchCast(last.var, first[0].var, last.ty)])

    assert Undo().visit_expr(Sample["main"]).body.bindings[2].value.name_hint == "a"
