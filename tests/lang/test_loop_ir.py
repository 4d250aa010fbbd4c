"""The `Loop` node: its type, its normal form, and what the tools of the IR make of it."""

import pytest

import relax
from relax import dpl, ir, op, script, sym, transform
from relax.errors import IRError, ScriptError, ShapeError


def running_sum(name="n", cond=False):
    """A function that adds up the rows of a matrix, and stacks twice each partial sum."""
    n = sym.Var(name)
    x, total = relax.var("x", (n, 3)), relax.var("total", (3,))
    i = sym.LoopIndex("i", extent=n)
    new = total + x[i]
    result = [op.sum(new) < 10, new, new * 2] if cond else [new, new * 2]
    return ir.Function([x], ir.Loop(i, [op.zeros((3,), "float32")], [total], result, cond or None))


def normal(func):
    mod = ir.normalize_module(relax.IRModule.from_expr(func))
    ir.check_well_formed(mod)
    return mod["main"]


def loops_in(func):
    return [expr for expr in ir.post_order(func) if isinstance(expr, ir.Loop)]


def test_a_stack_has_as_many_rows_as_the_count_unless_a_condition_may_end_the_loop():
    counted, conditional = normal(running_sum()), normal(running_sum(cond=True))
    (n, _) = counted.params[0].shape
    assert counted.ret_ty == ir.TupleType([ir.TensorType((3,)), ir.TensorType((n, 3))])
    assert conditional.ret_ty == ir.TupleType([ir.TensorType((3,)), ir.TensorType((None, 3))])


def test_a_size_of_a_row_that_depends_on_the_turn_is_unknown_in_the_stack():
    i = sym.LoopIndex("i", extent=4)
    assert ir.Loop(i, [], [], [op.zeros((i + 1, 2), "int32")]).ty.fields == (
        ir.TensorType((4, None, 2), "int32"),
    )


def test_regions_show_what_each_body_binds():
    func = normal(running_sum())
    (loop,) = loops_in(func)
    assert func.regions == ((func.params, (func.params[0].shape[0],), func.body),)
    assert loop.regions == ((loop.params, (loop.index,), loop.body),)
    assert loop.with_bodies([loop.body]) is loop
    assert ir.free_vars(loop) == [*loop.inits, func.params[0]]


def test_a_new_count_gives_a_new_index():
    func = normal(running_sum())
    fixed = normal(ir.rewrite_bindings(func, substitution={func.params[0].shape[0]: 5}))
    (loop,) = loops_in(fixed)
    assert loop.count == 5
    assert ir.used_symbols(loop) == {loop.index}


def test_equality_does_not_mind_the_names_that_a_loop_binds():
    assert ir.structural_equal(running_sum("n"), running_sum("m"))
    assert ir.structural_hash(running_sum("n")) == ir.structural_hash(running_sum("m"))
    assert not ir.structural_equal(running_sum(), running_sum(cond=True))


def test_a_carried_value_keeps_its_declared_type():
    x, i = relax.var("x", (2,)), sym.LoopIndex("i", extent=3)
    fixed, growing = relax.var("fixed", (2,)), relax.var("growing", (None,))
    with pytest.raises(ShapeError, match="next value of 'fixed'"):
        normal(ir.Function([x], ir.Loop(i, [x], [fixed], [op.concat([fixed, x])])))
    func = normal(ir.Function([x], ir.Loop(i, [x], [growing], [op.concat([growing, x])])))
    assert func.ret_ty.fields == (ir.TensorType((None,)),)


def test_the_index_has_no_value_after_its_loop():
    x, i = relax.var("x", (2,)), sym.LoopIndex("i", extent=3)
    with pytest.raises(IRError, match="symbol 'i'"):
        normal(ir.Function([x], [ir.Loop(i, [], [], [x]), op.zeros((i,), "int32")]))


@pytest.mark.parametrize("cond", [False, True])
def test_a_loop_is_saved_and_loaded(cond):
    func = running_sum(cond=cond)
    ir.assert_structural_equal(ir.load_json(ir.save_json(func)), func)
    assert isinstance(ir.load_json(ir.save_json(func.body)), ir.Loop)


def test_the_builder_traces_again_when_a_size_changes():
    bb, x, seen = relax.BlockBuilder(), relax.var("x", (2, 3)), []

    def body(i, grown, same):
        seen.append(grown.ty)
        return op.concat([grown, x]), same * 2

    with bb.function("main", [x]):
        bb.emit_func_output(bb.loop(body, [x, x], count=4))
    assert seen == [ir.TensorType((2, 3)), ir.TensorType((None, 3))]
    assert bb.get()["main"].ret_ty.fields == (ir.TensorType((None, 3)), x.ty)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (lambda i, a: a, {}, "needs a count"),
        (lambda i, a: a, {"count": -1}, "cannot run -1 times"),
        (lambda i, a: a, {"count": relax.const(1.5)}, "integer scalar"),
        (lambda i, a: a, {"cond": True}, "must give the next condition and 1 carried"),
        (lambda i, a: [a, a], {"cond": True}, "next condition of a Loop must be"),
        (lambda i, a: a.astype("int32"), {"count": 2}, "next value of 'a'"),
        (lambda i, a: [a, op.shape_of(a)], {"count": 2}, "stacks tensors"),
    ],
)
def test_the_builder_refuses_a_loop_that_cannot_run(body, options, message):
    bb, x = relax.BlockBuilder(), relax.var("x", (2,))
    with pytest.raises(relax.RelaxError, match=message), bb.function("main", [x]):
        bb.loop(body, [x], **options)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["k = 0", "for i in range(3):", "    k = k + 1"], "must then start as a tensor"),
        (["for i in range(3):", "    y = x + x", "x = y"], "only inside its loop"),
        (["for i in range(3):", "    return x"], "return after it"),
        (["for i in range(3):", "    break"], "Break"),
        (["@R.loop([x], count=2)", "def both(i, a, b):", "    return a, b"], "carries 2 values"),
    ],
)
def test_a_script_is_told_what_its_loop_lacks(lines, message):
    head = ["@R.function", 'def main(x: R.Tensor((2,), "float32")):']
    with pytest.raises(ScriptError, match=message):
        script.from_source("\n".join(head + [f"    {line}" for line in [*lines, "return x"]]))


def test_visitors_and_mutators_enter_a_loop():
    class Names(relax.PyExprVisitor):
        def visit_call_(self, call):
            names.append(call.op_name)

    class Subtract(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return op.subtract(*call.args) if call.op_name == "add" else call

    func, names = normal(running_sum()), []
    assert relax.PyExprMutator().visit_expr(func) is func
    Names().visit_expr(normal(Subtract().visit_expr(func)))
    assert names == ["zeros", "take", "subtract", "multiply"]


def test_patterns_match_a_loop_and_rewrite_inside_it():
    func, new = normal(running_sum()), dpl.wildcard() + dpl.is_op("take")(None)
    assert dpl.is_loop([dpl.is_op("zeros")(None)], dpl.is_tuple([new, new * dpl.is_const()])).match(func.body)
    assert not dpl.is_loop([dpl.wildcard()], dpl.is_tuple([new, new])).match(func.body)
    a, b = dpl.wildcard(), dpl.wildcard()
    rewritten = normal(dpl.rewrite_call(a + b, lambda _, found: found[a] - found[b], func))
    assert "R.subtract" in rewritten.script() and "R.add" not in rewritten.script()


def test_a_row_is_read_in_the_kernel_that_uses_it_with_no_check():
    n = sym.Var("n")
    bb, x = relax.BlockBuilder(), relax.var("x", (n, 3))
    with bb.function("main", [x]):
        bb.emit_func_output(bb.loop(lambda i: op.exp(x[i]) * x[n - 1 - i], count=n))
    lowered = transform.Sequential(["FuseOps", "FuseTIR", "LegalizeOps", "DeadCodeElimination"])(bb.get())
    (kernel,) = (func for func in lowered.functions.values() if isinstance(func, relax.te.PrimFunc))
    assert "checked" not in kernel.script() and not kernel.guards
    assert all(symbol.extent is None for symbol in kernel.symbols)
