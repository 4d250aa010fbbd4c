"""Lifting matches into functions."""

import pytest

import relax
from relax import dpl, ir, nn, op
from relax.dpl import is_constant, is_op, is_tuple, is_var, partition, wildcard
from relax.ir import assert_structural_equal

X, Y, Z = (relax.var(name, ("n", 4)) for name in "xyz")
a, b = wildcard(), wildcard()


def lifted(expr):
    """The calls of partitioned functions, in order."""
    return [node for node in ir.post_order(expr) if isinstance(node, ir.Call) and node.op_name is None]


def signatures(expr):
    return [call.op.attrs["PartitionedFromPattern"] for call in lifted(expr)]


@pytest.mark.parametrize("shape", [None, (4,)])
def test_batch_norm(shape):
    def formula(gamma, x, mean, var, beta, eps, sqrt):
        return gamma * (x - mean) / sqrt(var + eps) + beta

    pattern = formula(*(wildcard() for _ in range(5)), is_constant(), is_op("sqrt"))
    args, params = ([relax.var(name, shape) for name in "gxmvb"] for _ in range(2))
    eps = relax.const(1e-5)
    attrs = {"Composite": "bn", "PartitionedFromPattern": "subtract_multiply_add_sqrt_divide_add_"}
    expected = ir.Function(params, formula(*params, eps, op.sqrt), attrs=attrs)(*args)
    assert_structural_equal(partition(pattern, formula(*args, eps, op.sqrt), {"Composite": "bn"}), expected)


def test_parameters_follow_the_pattern_once_each(form):
    (call,) = lifted((is_op("exp")(a) * a + b).partition(form(Y + X * op.exp(X))))
    assert call.args == (X, Y)
    (call,) = lifted((a + b).partition(form(X + X)))
    assert call.args == (X,)


def test_only_matched_constants_stay_inside(form):
    two = relax.const(2.0)
    for right, args in [(b, (X, two)), (is_constant(), (X,)), (is_var() | is_constant(), (X,))]:
        (call,) = lifted((a - right).partition(form(X - two)))
        assert call.args == args


def test_longest_first_and_never_overlapping(form):
    pattern = (a * b).optional(lambda product: product + wildcard()).optional(is_op("nn.relu"))
    result = pattern.partition(form(nn.relu(nn.relu(X * Y + Z) * Y) * Z))
    assert signatures(result) == ["multiply_add_nn.relu_", "multiply_nn.relu_", "multiply_"]
    twice = is_op("exp")(is_op("exp")(a))
    assert signatures(twice.partition(form(op.exp(op.exp(op.exp(X)))))) == ["exp_exp_"]


def test_an_inner_value_that_is_used_outside(form):
    product = X * Y
    func = form(nn.relu(product) + product)
    assert is_op("nn.relu")(a * b).partition(func) is func
    assert signatures((a * b).optional(is_op("nn.relu")).partition(func)) == ["multiply_"]
    as_result = form(ir.Tuple([nn.relu(product), product]))
    assert is_op("nn.relu")(a * b).partition(as_result) is as_result


def test_check(form):
    func = form(op.exp(op.sum(op.exp(op.sum(X, axis=1, keepdims=True)), axis=0)))
    result = is_op("exp")(is_op("sum")(a)).partition(func, check=lambda root: root.args[0].attrs.axis == 1)
    assert [call.args for call in lifted(result)] == [(X,)]


def test_partitioning_twice(form):
    first = is_op("exp")(a * b).partition(form(op.exp(X * Y) * Z), {"Composite": "one"})
    second = (a * b).partition(first, {"Composite": "two"})
    assert [call.op.attrs["Composite"] for call in lifted(second)] == ["one", "two"]


def test_tuples_and_open_arguments(form):
    (call,) = lifted(is_op("concat")(is_tuple(None)).partition(form(op.concat([X, Y, X]))))
    assert (call.args, call.op.attrs["PartitionedFromPattern"]) == ((X, Y), "Tuple_concat_")
    assert signatures(is_op("split")(None)[1].partition(form(op.split(X, 2, 1)[1]))) == [
        "split_TupleGetItem1_"
    ]
    (call,) = lifted(is_op("reshape")(a, b).partition(form(op.reshape(X, [-1, 2]))))
    assert call.args == (X,)
    assert call.shape == (X.shape[0] * 2, 2)


def test_a_diamond(form):
    top = X * Y
    diamond = dpl.dominates(a * b, is_op("exp", "tanh")(wildcard()), wildcard() + wildcard())
    (call,) = lifted(diamond.partition(form(op.exp(op.exp(top)) + op.tanh(top))))
    assert (call.args, call.op.attrs["PartitionedFromPattern"]) == ((X, Y), "multiply_exp_exp_tanh_add_")


def test_a_lifted_branch_captures_nothing(form):
    flag = relax.var("flag", (), "bool")
    pattern = dpl.is_if(wildcard(), a + b, wildcard())
    (call,) = lifted(pattern.partition(form(ir.If(flag, X + Y, op.exp(Z)))))
    assert call.args == (flag, X, Y, Z)
    assert ir.free_vars(call.op) == []


def test_modules_stay_well_formed(flat):
    mod = ir.IRModule({"main": flat(nn.relu(op.exp(X * Y) * Z))})
    result = is_op("exp", "nn.relu")(a * b).partition(mod)
    ir.check_well_formed(result)
    assert signatures(result["main"]) == ["multiply_exp_", "multiply_nn.relu_"]
    assert len(result["main"].body.bindings) == 2


def test_a_matched_function_stays_inside():
    p, q = relax.var("p", ("n", 4)), relax.var("q", ("n", 4))
    inner = ir.Function([p, q], p * q)
    u, v = wildcard(), wildcard()
    (call,) = lifted((dpl.FunctionPattern([u, v], u * v)(a, b) + wildcard()).partition(inner(X, Y) + Z))[1:]
    assert (call.args, call.op.attrs["PartitionedFromPattern"]) == ((X, Y, Z), "multiply_FunctionCall_add_")


def test_effects_checks_and_block_borders_end_a_match():
    builder = relax.BlockBuilder()
    with builder.function("main", [X], pure=False):
        with builder.dataflow():
            earlier = builder.emit_output(op.exp(op.tanh(X)))
        checked = builder.match_cast(op.exp(X), relax.TensorType((3, 4)))
        effect = builder.emit(relax.call_packed("noise", X, sinfo_args=X.ty))
        builder.emit_func_output([-earlier, -checked, -effect, -op.exp(X)])
    result = is_op("negative")(wildcard()(None)).partition(builder.get())
    ir.check_well_formed(result)
    names = [
        call.op.attrs["PartitionedFromPattern"]
        for call in lifted(result["main"])
        if hasattr(call.op, "attrs")
    ]
    assert names == ["exp_negative_"]
