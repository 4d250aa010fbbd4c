"""Callbacks, on nested expressions and on bindings."""

import pytest

import relax
from relax import dpl, ir, nn, op
from relax.dpl import DFPatternCallback, is_constant, is_op, rewrite, wildcard
from relax.errors import IRError, PassError
from relax.ir import assert_structural_equal

X, Y = relax.var("x", ("n", 4)), relax.var("y", ("n", 4))
a, b = wildcard(), wildcard()


def callback(pattern, function, **flags):
    class Rewrite(DFPatternCallback):
        def __init__(self):
            super().__init__(**flags)
            self.pattern = pattern

        def callback(self, pre, post, node_map):
            return function(pre, post, node_map)

    return Rewrite()


to_subtract = callback(a + b, lambda pre, post, found: found[a][0] - found[b][0])


def test_both_forms(form):
    assert_structural_equal(rewrite(to_subtract, form(op.exp(X + Y) + Y)), form(op.exp(X - Y) - Y))
    func = form(X * Y)
    assert rewrite(to_subtract, func) is func


def test_untyped_expressions_functions_and_modules():
    x, y = relax.var("x"), relax.var("y")
    assert_structural_equal(to_subtract.rewrite(x + y), x - y)
    assert_structural_equal(
        rewrite(to_subtract, ir.Function([x], x + x)(y) + y), ir.Function([x], x - x)(y) - y
    )
    assert_structural_equal(
        rewrite(to_subtract, ir.Let(x, y + y, ir.If(x, x + y, y))), ir.Let(x, y - y, ir.If(x, x - y, y))
    )
    assert_structural_equal(rewrite(to_subtract, ir.IRModule.from_expr(X + Y)), ir.IRModule.from_expr(X - Y))


def test_a_bare_body(flat):
    assert_structural_equal(rewrite(to_subtract, flat(op.exp(X + Y)).body), flat(op.exp(X - Y)).body)


def test_pre_and_post(form):
    seen = []

    def note(pre, post, found):
        seen.append([call.args[0].op_name for call in (pre, post)])
        return op.tanh(post.args[0].args[0])

    twice = callback(is_op("exp")(is_op("negative")(a)), note)
    assert_structural_equal(rewrite(twice, form(op.exp(-op.exp(-X)))), form(op.tanh(op.tanh(X))))
    assert seen == [["negative", "negative"]] * 2

    pairs = []
    spy = callback(
        is_op("exp")(a), lambda pre, post, found: pairs.append((pre, post)) or op.tanh(post.args[0])
    )
    rewrite(spy, op.exp(op.exp(X)))
    assert [call.args[0].op_name for call in pairs[1]] == ["exp", "tanh"]


def test_the_longest_match_wins(form):
    product = a * b
    pattern = product.optional(is_op("nn.relu"))
    mark = callback(
        pattern, lambda pre, post, found: (op.maximum if post.op_name == "nn.relu" else op.minimum)(X, Y)
    )
    assert_structural_equal(
        rewrite(mark, form(nn.relu(X * Y) - X * Y)), form(op.maximum(X, Y) - op.minimum(X, Y))
    )


def test_a_shared_inner_value_stays_and_is_not_repeated(form):
    exp = is_op("exp")(a)
    doubled = callback(is_op("tanh")(exp), lambda pre, post, found: found[exp][0] * found[exp][0])
    shared = op.exp(X)
    assert_structural_equal(rewrite(doubled, form(op.tanh(shared) - shared)), form(shared * shared - shared))


def test_callbacks_feed_each_other(form):
    back = callback(a - b, lambda pre, post, found: found[a][0] * found[b][0])
    assert_structural_equal(rewrite([back, to_subtract], form(X + Y)), form(X * Y))


def test_a_chain_of_dependent_rewrites_settles(form):
    first, second = is_constant(), is_constant()
    fold = callback(
        first + second, lambda pre, post, found: relax.const(found[first][0].data + found[second][0].data)
    )
    value = relax.const(0.0)
    for _ in range(1500):
        value = value + relax.const(1.0)
    constants = [
        node for node in ir.post_order(rewrite(fold, form(X * value))) if isinstance(node, ir.Constant)
    ]
    assert [constant.data.item() for constant in constants] == [1500]


def test_a_rewrite_may_change_types(form):
    narrow = callback(is_op("astype")(a), lambda pre, post, found: found[a][0])
    result = rewrite(narrow, form(op.exp(X.astype("float64"))))
    assert_structural_equal(result, form(op.exp(X)))


def test_rewrite_once(form):
    def wrap(pre, post, found):
        return nn.relu(post)

    assert_structural_equal(
        rewrite(callback(is_op("nn.relu")(a), wrap, rewrite_once=True), form(nn.relu(X))),
        form(nn.relu(nn.relu(X))),
    )
    with pytest.raises(PassError, match="never settles: the callbacks Rewrite have grown"):
        rewrite(callback(is_op("nn.relu")(a), wrap), nn.relu(X))
    with pytest.raises(PassError, match=r"never settles.*after 100 rounds"):
        rewrite(callback(a + b, lambda pre, post, found: found[b][0] + found[a][0]), form(X + Y))


def test_rebuilding_the_same_thing_is_no_change(form):
    same = callback(a + b, lambda pre, post, found: found[a][0] + found[b][0])
    assert_structural_equal(rewrite(same, form(X + Y)), form(X + Y))


def test_node_map_lists_every_step_of_a_path(form):
    step, seen = is_op("exp", "tanh")(wildcard()), []
    top = X * Y
    spy = callback(
        (a + b).dominates(wildcard() * wildcard(), step), lambda pre, post, found: seen.append(found) or post
    )
    rewrite(spy, form(op.exp(op.tanh(top)) + op.exp(top)))
    assert [call.op_name for call in seen[0][step]] == ["tanh", "exp", "exp"]


def test_require_type():
    shapes = []
    spy = callback(a + b, lambda pre, post, found: shapes.append(post.shape) or post, require_type=True)
    mod = ir.IRModule({"twice": ir.Function([Y], op.concat([Y, Y], axis=1))})
    call = ir.GlobalVar("twice")(X)
    rewrite(spy, call + call, mod)
    assert shapes == [(X.shape[0], 8)]
    with pytest.raises(IRError, match="require_type=True, but 'loose' has no type"):
        rewrite(spy, X + relax.var("loose"))


def test_partitioned_functions_are_closed(form):
    lifted = (a + b).partition(form(X + Y))
    assert rewrite(to_subtract, lifted) is lifted


def test_mistakes():
    with pytest.raises(PassError, match=r"must set self\.pattern"):
        rewrite(DFPatternCallback(), X)
    with pytest.raises(PassError, match="takes instances of DFPatternCallback"):
        rewrite(DFPatternCallback, X)
    with pytest.raises(PassError, match="must return an expression"):
        rewrite(callback(a + b, lambda *_: None), X + Y)
    with pytest.raises(IRError, match="an expression or an IRModule is needed"):
        dpl.partition(a + b, "x + y")
