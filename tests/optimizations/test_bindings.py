import numpy as np
import pytest

import relax
from relax import ir, op, transform
from relax.errors import DTypeError, IRError, PassError, ShapeError
from tests.optimizations.harness import (
    apply,
    assert_same,
    b,
    calls,
    counts,
    module,
    n,
    optimized,
    run,
    tensor,
    weights,
)


def test_canonicalizing_leaves_one_name_for_each_value():
    builder, x = ir.BlockBuilder(), ir.Var("x", tensor(n))
    with builder.function("main", [x]):
        with builder.dataflow():
            same = builder.match_cast(builder.emit(x), tensor(n))
            inner = builder.emit_output(op.exp(same))
            pair = builder.emit(ir.Tuple([inner, x]))
            result = builder.emit_output(builder.emit(ir.TupleGetItem(pair, 0) + ir.TupleGetItem(pair, 1)))
        builder.emit_func_output(builder.emit(result))
    found = optimized(builder.get(), "CanonicalizeBindings")
    ir.assert_structural_equal(found, module(lambda x: op.exp(x) + x, tensor(n)))


def test_canonicalizing_keeps_a_cast_that_checks():
    x, y = ir.Var("x", tensor(n)), ir.Var("y", tensor(4))
    body = ir.SeqExpr([ir.BindingBlock([ir.MatchCast(y, x, tensor(4))])], y)
    found = apply(ir.IRModule.from_expr(ir.Function([x], body)), "CanonicalizeBindings")
    with pytest.raises(ShapeError):
        run(found, [np.zeros(3, "float32")])


@pytest.mark.parametrize(
    "name", ["CanonicalizeBindings", "EliminateCommonSubexpr", "SimplifyExpr", "AlterOpLayout"]
)
def test_no_private_variable_escapes_its_block(name):
    builder, x, w = ir.BlockBuilder(), ir.Var("x", tensor(1, 2, 3, 3)), weights(2, 2, 1, 1)
    with builder.function("main", [x]):
        with builder.dataflow():
            hidden = builder.emit(op.nn.conv2d(x, w))
            pair = builder.emit_output(ir.Tuple([hidden, hidden]))
            turned = builder.emit_output(op.permute_dims(hidden))
        with builder.dataflow():
            result = builder.emit_output(
                ir.TupleGetItem(pair, 0) + op.permute_dims(turned) + op.nn.conv2d(x, w)
            )
        builder.emit_func_output(result)
    assert counts(optimized(builder.get(), name))["nn.conv2d"] == 2


def test_equal_calls_and_constants_are_shared():
    def twice(x):
        return op.exp(x * weights(3)) + op.exp(weights(3) * x)

    def once(x):
        shared = op.exp(x * weights(3))
        return shared + shared

    assert_same(optimized(module(twice, tensor(3)), "EliminateCommonSubexpr"), module(once, tensor(3)))


def test_calls_that_only_look_equal_stay_apart():
    def body(x):
        return x * 0.0, x * -0.0, op.sum(x, 0), op.sum(x, 1), x - 1.0, 1.0 - x

    assert len(calls(optimized(module(body, tensor(3, 3)), "EliminateCommonSubexpr"))) == 6


def test_large_constants_are_compared_by_identity():
    big = weights(100, 100)
    mod = module(lambda x: (x @ big, x @ ir.Constant(big.data), x @ ir.const(big.data)), tensor(n, 100))
    assert counts(optimized(mod, "EliminateCommonSubexpr"))["matmul"] == 2


def test_a_branch_sees_earlier_values_but_keeps_its_own():
    x, flag = ir.Var("x", tensor(3)), ir.Var("flag", tensor(dtype="bool"))
    chosen = ir.If(flag, op.exp(x) + op.sin(x), op.sin(x))
    mod = ir.IRModule.from_expr(ir.Function([x, flag], op.exp(x) + chosen + op.sin(x)))
    found = counts(optimized(mod, "EliminateCommonSubexpr"))
    assert (found["exp"], found["sin"]) == (1, 3)


def test_effects_are_repeated():
    x = ir.Var("x", tensor(3))
    both = ir.Tuple([op.call_packed("f", x, ty_args=tensor(3)) for _ in range(2)])
    mod = ir.IRModule.from_expr(ir.Function([x], both, is_pure=False))
    assert len(calls(apply(mod, "EliminateCommonSubexpr"))) == 2


def test_bound_parameters_become_constants_and_fix_their_symbols():
    w = weights(4, 3)
    mod = module(lambda x, w: x @ w, tensor(b, n), tensor(n, 3))
    assert_same(
        apply(mod, transform.BindParams("main", {"p1": w.data})), module(lambda x: x @ w, tensor(b, 4))
    )


def test_a_bound_size_that_fixes_no_symbol_is_still_checked():
    mod = apply(
        module(lambda x, y: (x, y), tensor(n), tensor(n + 1)), transform.BindParams("main", {"p1": [1, 2, 3]})
    )
    assert run(mod, [np.zeros(2, "float32")])[1].tolist() == [1, 2, 3]
    with pytest.raises(ShapeError):
        run(mod, [np.zeros(5, "float32")])


@pytest.mark.parametrize(
    ("name", "params", "error", "message"),
    [
        ("main", {"p11": 1}, PassError, "no parameter 'p11'; did you mean 'p1'"),
        ("mian", {}, IRError, "no function 'mian'"),
        ("main", {"p0": np.zeros(3)}, DTypeError, "float64"),
        ("main", {"p0": np.zeros((3, 1), "float32")}, ShapeError, "'p0' is"),
        ("main", {"p0": [1, 2], "p1": [1, 2, 3]}, ShapeError, "n = 3"),
    ],
)
def test_bad_parameters(name, params, error, message):
    with pytest.raises(error, match=message):
        transform.BindParams(name, params)(module(lambda x, y: x + y, tensor(n), tensor(n)))


@pytest.mark.parametrize(("given", "size"), [({"n": 6}, 6), ({n: 0}, 0), ({"n": "b * 2"}, b * 2)])
def test_binding_symbols(given, size):
    def build(size):
        return module(
            lambda x: op.reshape(x, [b * size]) + op.arange(b * size, dtype="float32"), tensor(b, size)
        )

    assert_same(apply(build(n), transform.BindSymbolicVars(given)), build(size))


def test_bad_symbols():
    mod = module(lambda x: op.reshape(x, [4]), tensor("length"))
    with pytest.raises(PassError, match="did you mean 'length'"):
        transform.BindSymbolicVars({"lenght": 4})(mod)
    with pytest.raises(ShapeError, match="cannot be -1"):
        transform.BindSymbolicVars({"length": -1})(mod)
    with pytest.raises(ShapeError, match="cannot be reshaped"):
        transform.BindSymbolicVars({"length": 5})(mod)


def test_detached_weights_are_passed_or_bound():
    w, x = weights(3), np.ones(3, "float32")
    func = module(lambda x, w: x * w, tensor(3), tensor(3))["main"].with_attr(
        {"num_input": 1, "params": (w,)}
    )
    mod, params = relax.frontend.detach_params(ir.IRModule({"main": func}))
    assert "params" not in mod["main"].attrs
    np.testing.assert_array_equal(run(mod, [x, *params["main"]])[0], w.data)
    np.testing.assert_array_equal(
        run(transform.BindParams("main", {"p1": params["main"][0]})(mod), [x])[0], w.data
    )
