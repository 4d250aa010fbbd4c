import numpy as np
import pytest

import relax
from relax import analysis, ir, op, te, tir
from relax.errors import BuilderError, DTypeError, IRError, ShapeError

n = tir.Var("n", "int64")


def tensor(name, *shape, dtype="float32"):
    return relax.Var(name, relax.TensorType(shape, dtype))


def block_kinds(func):
    return [type(block).__name__ for block in func.body.blocks]


def test_blocks_variables_and_types():
    bb, x, y = relax.BlockBuilder(), tensor("x", n, 4), tensor("y", 4)
    assert relax.BlockBuilder.current() is None
    with bb.function("f", [x, y], attrs={"answer": 42}):
        assert relax.BlockBuilder.current() is bb
        with bb.dataflow():
            assert bb.current_block_is_dataflow()
            inner = bb.emit(op.exp(x + y))
            outer = bb.emit_output(inner, "result")
        assert not bb.current_block_is_dataflow()
        plain = bb.emit_output(outer * 2)
        gv = bb.emit_func_output([outer, plain])
    func = bb.get()[gv]
    assert [type(v) for v in (inner, outer, plain)] == [relax.DataflowVar, relax.Var, relax.Var]
    assert (outer.name_hint, inner.ty) == ("result", x.ty)
    assert bb.lookup_binding(inner).op is op.exp and bb.lookup_binding(x) is None
    assert block_kinds(func) == ["DataflowBlock", "BindingBlock"]
    assert func.attrs == {"global_symbol": "f", "answer": 42}
    assert func.ret_ty == relax.TupleType([x.ty, x.ty])


def test_parameters_come_first_last_or_at_the_end():
    def build(open_function, **late):
        bb = relax.BlockBuilder()
        with open_function(bb):
            bb.emit_func_output(bb.match_cast(x, relax.TensorType((n,))) + 1, **late)
        return bb.get()

    x = tensor("x", n)
    usual = build(lambda bb: bb.function("main", [x]))
    ir.assert_structural_equal(usual, build(lambda bb: bb.function([x], "main")))
    ir.assert_structural_equal(usual, build(lambda bb: bb.function(x)))
    ir.assert_structural_equal(usual, build(lambda bb: bb.function("main"), params=[x]))
    assert usual["main"].ret_ty == x.ty


def test_scopes_normalize_and_emit_normalized():
    bb, x = relax.BlockBuilder(), tensor("x", n)
    assert bb.normalize(x + x).ty == x.ty
    with bb.testing_scope([n]):
        flat = bb.normalize((x + x) * x)
        assert isinstance(flat.args[0], relax.Var)
        y = relax.Var("y")
        bb.emit_normalized(relax.VarBinding(y, flat))
        assert bb.lookup_binding(y) is flat and y.ty == x.ty
    bb.begin_scope([x])
    assert bb.emit(x + x).ty == x.ty
    bb.end_scope()
    with pytest.raises(BuilderError, match="no begin_scope"):
        bb.end_scope()
    assert [bb.get_unique_name("t") for _ in range(3)] == ["t", "t1", "t2"]


def test_add_and_update_functions(load):
    x, y = tensor("x", n), tensor("y", n)
    bb = relax.BlockBuilder(relax.IRModule({"helper": relax.Function([y], y + 1)}))
    helper = bb.add_func(relax.Function([y], y * 2), "helper")
    assert helper.name_hint == "helper1"
    with bb.function("main", [x]):
        with bb.function("nested", [y], private=True):
            nested = bb.emit_func_output(y - 1)
        bb.emit_func_output(nested(helper(x)))
    bb.update_func(helper, relax.Function([y], y * 10))
    vm = load(bb.finalize())
    assert vm["main"](np.float32([1, 2])).numpy().tolist() == [9, 19]
    assert vm.exe.get_global_symbols() == ["main"]


def test_finalize_gives_a_public_function_its_name(load):
    bb, x = relax.BlockBuilder(), tensor("x", n)
    with bb.function("main", [x]):
        bb.emit_func_output(bb.emit_te(lambda a: a * 2, x, primfunc_name_hint="twice"))
    with bb.function("twice", [x]):
        bb.emit_func_output(bb.get().get_global_var("main")(x) + 1)
    assert not analysis.well_formed(bb.get())
    mod = bb.finalize()
    assert isinstance(mod["twice"], relax.Function) and len(mod.functions) == 3
    assert load(mod)["twice"](np.float32([3])).numpy().tolist() == [7]


def test_an_if_splits_its_dataflow_block(load):
    bb, x, flag = relax.BlockBuilder(), tensor("x", n), tensor("flag", dtype="bool")
    with bb.function("main", [x, flag]):
        with bb.dataflow():
            before = bb.emit(x + 1)
            private = bb.emit(before * 2)
            chosen = bb.emit(relax.If(flag, before * private, -x))
            out = bb.emit_output(bb.emit(chosen + before) + 1)
        bb.emit_func_output(out)
    mod = bb.get()
    assert block_kinds(mod["main"]) == ["DataflowBlock", "BindingBlock", "DataflowBlock"]
    run = load(mod)["main"]
    assert [run(np.float32([1]), flag).numpy().item() for flag in (True, False)] == [11, 2]


def test_a_mismatch_names_the_operator_and_the_shapes():
    bb, x, w = relax.BlockBuilder(), tensor("x", n, 3), tensor("w", 4, 5)
    with bb.function("main", [x, w]):
        with pytest.raises(ShapeError, match=r"matmul.*\(n, 3\).*\(4, 5\)"):
            bb.emit(op.matmul(x, w))
        with pytest.raises(DTypeError, match=r"add.*float32.*int32"):
            bb.emit(x + x.astype("int32"))
        with pytest.raises(ShapeError, match="can never succeed"):
            bb.match_cast(w, relax.TensorType((4, 6)))
        with pytest.raises(ShapeError, match="single value"):
            bb.emit(relax.If(x > 0, x, x))
        bb.emit_func_output(x)


def unbound(bb, x):
    bb.emit_func_output(x + tensor("stranger", n))


def escaping(bb, x):
    with bb.dataflow():
        inner = bb.emit(x + x, "inner")
    bb.emit_func_output(inner)


def impure(bb, x):
    bb.emit(op.print(x))
    bb.emit_func_output(x)


def impure_in_dataflow(bb, x):
    with bb.dataflow():
        bb.emit(op.call_packed("f", x))


def nested_dataflow(bb, x):
    with bb.dataflow(), bb.dataflow():
        bb.emit(x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (unbound, "'f' uses the unbound variable 'stranger'"),
        (escaping, "dataflow variable 'inner' outside its block"),
        (impure, "'f' is pure, but makes the impure call print"),
        (impure_in_dataflow, "inside a dataflow block"),
        (nested_dataflow, "inside another"),
        (lambda bb, x: bb.emit(x + x), "'f' has no output"),
        (lambda bb, x: bb.emit_func_output(x, params=[x]), "parameters of 'f' once"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_builder_usable(body, message):
    bb, x = relax.BlockBuilder(), tensor("x", n)
    with pytest.raises(IRError, match=message), bb.function("f", [x]):
        body(bb, x)
    assert relax.BlockBuilder.current() is None and not bb.current_block_is_dataflow()
    with bb.function("f", [x]):
        bb.emit_func_output(x + x)
    ir.assert_structural_equal(bb.get()["f"], relax.Function([x], x + x).with_attr("global_symbol", "f"))


def test_calls_out_of_order():
    bb, x = relax.BlockBuilder(), tensor("x", n)
    for call in (bb.emit, bb.emit_func_output):
        with pytest.raises(BuilderError, match=r"inside `with bb\.function"):
            call(x)
    with bb.function("f", [x]):
        bb.emit_func_output(x)
        with pytest.raises(BuilderError, match="twice"):
            bb.emit_func_output(x)
        with pytest.raises(BuilderError, match="already ended"):
            bb.emit(x + x)
    with pytest.raises(BuilderError, match="already has a function 'f'"), bb.function("f", [x]):
        bb.emit_func_output(x)


def test_te_calls_take_nested_and_plain_arguments(load):
    def combine(pair, table, scale, *, message, shape):
        assert (message, shape) == ("hello", [n, 2])
        (a, b), c = pair, table["c"]
        return te.compute(a.shape, lambda i: a[i] * scale + b[i] - c[i]), a + b

    bb, x, y = relax.BlockBuilder(), tensor("x", n), tensor("y", n)
    with bb.function("main", [x, y]):
        both = bb.emit_te(
            combine,
            [x, y],
            {"c": x + y},
            10,
            message="hello",
            shape=relax.ShapeExpr([n, 2]),
            primfunc_attrs={"k": 1},
        )
        bb.emit_func_output([both[0], both[1]])
    mod = bb.get()
    assert (len(mod["combine"].inputs), mod["combine"].attrs) == (3, {"k": 1})
    first, second = load(mod)["main"](np.float32([1, 2]), np.float32([5, 7]))
    assert (first.numpy().tolist(), second.numpy().tolist()) == ([9, 18], [6, 9])


def test_one_compute_gives_several_outputs(load):
    def padded(a):
        def both(i):
            value = te.if_then_else(te.all(i >= 1, i <= n), a[i - 1], tir.FloatImm("float32", 0))
            return value, tir.Select(te.any(i < 1, i > n), 1, 0)

        return te.compute((n + tir.IntImm("int64", 2),), both)

    bb, x = relax.BlockBuilder(), tensor("x", n)
    with bb.function("main", [x]):
        bb.emit_func_output(bb.emit_te(padded, x))
    assert [out.numpy().tolist() for out in load(bb.get())["main"](np.float32([5]))] == [[0, 5, 0], [1, 0, 1]]


@pytest.mark.parametrize("stated", [True, False])
def test_a_function_calls_itself(load, stated):
    bb, i, total = relax.BlockBuilder(), tensor("i", dtype="int32"), tensor("total", n)
    itself = relax.GlobalVar("loop", relax.FuncType([i.ty, total.ty], total.ty) if stated else None)
    with bb.function("loop", [i, total]):
        bb.emit_func_output(relax.If(i > 0, itself(i - 1, total * 2), total))
    with bb.function("main", [total]):
        bb.emit_func_output(itself(relax.const(3), total) + 1)
    assert load(bb.get())["main"](np.float32([1])).numpy().tolist() == [9]


def test_the_result_of_a_recursion_is_widened_until_it_fits(load):
    i, x, itself = tensor("i", dtype="int32"), tensor("x", n, 2), relax.GlobalVar("main")
    mod = relax.IRModule.from_expr(
        relax.Function([i, x], relax.If(i > 0, op.concat([itself(i - 1, x), x]), x))
    )
    assert ir.normalize_module(mod)["main"].ret_ty == relax.TensorType((None, 2))
    assert load(mod)["main"](2, np.ones((3, 2), "f")).shape == (9, 2)


def test_a_symbol_that_no_shape_gives_is_passed_on(load):
    bb, x, y = relax.BlockBuilder(), tensor("x", n), tensor("y", n + 1)
    with bb.function("main", [x, y]):
        call = bb.call_te(lambda a: te.compute(a.shape, lambda i: a[i] + n), y)
        assert call.args[2].values == (n,)
        bb.emit_func_output(call)
    assert load(bb.get())["main"](np.zeros(2, "f"), np.ones(3, "f")).numpy().tolist() == [3, 3, 3]


def test_a_kernel_on_unknown_sizes_gets_symbols(load):
    bb, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(ndim=2))
    with bb.function("main", [x]):
        bb.emit_func_output(bb.emit_te(lambda a: te.compute(a.shape[::-1], lambda i, j: a[j, i]), x))
    data = np.arange(6, dtype="f").reshape(2, 3)
    np.testing.assert_array_equal(load(bb.get())["main"](data).numpy(), data.T)


def test_equal_kernels_are_added_once_and_a_gradient_rule_is_noted():
    bb, x = relax.BlockBuilder(), tensor("x", n)
    with bb.function("main", [x]):
        call = bb.call_te_with_grad(lambda a: a * a, x, te_grad_name="square", te_grad_kwargs={"k": 2})
        bb.emit_func_output(bb.emit_te(lambda b: b * b, bb.emit(call)))
    assert list(bb.get()) == ["kernel", "main"]
    assert call.attrs == {"te_grad_name": "square", "te_grad_kwargs": {"k": 2}}


def test_mistakes_in_kernel_calls():
    bb, x = relax.BlockBuilder(), tensor("x", 4)
    a = te.placeholder((3,), name="a")
    kernel = bb.add_func(te.create_prim_func([a, a + 1]), "kernel")
    with bb.testing_scope():
        with pytest.raises(IRError, match=r"must return a te\.Tensor"):
            bb.emit_te(lambda t: 3, x)
        with pytest.raises(IRError, match="rank and dtype of u"):
            bb.emit_te(lambda t: t, relax.Var("u", relax.TensorType()))
        with pytest.raises(
            ShapeError, match=r"call_tir\(kernel.*a has the shape \(3,\), but is given \(4,\)"
        ):
            bb.emit(relax.call_tir(kernel, x, out_sinfo=relax.TensorType((3,))))
        with pytest.raises(IRError, match="1 inputs and 1 outputs"):
            bb.emit(relax.call_tir(kernel, [x, x], x.ty))
        with pytest.raises(IRError, match="shape and dtype of each output"):
            relax.call_tir(kernel, x, relax.TensorType(ndim=1))
