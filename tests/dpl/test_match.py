"""What each pattern matches, on nested expressions and through bindings."""

import itertools
import random

import numpy as np
import pytest

import relax
from relax import dpl, ir, nn, op
from relax.dpl import dominates, is_constant, is_expr, is_op, is_tuple, is_tuple_get_item, is_var, wildcard
from relax.errors import IRError

X, Y, Z = (relax.var(name, ("n", 4)) for name in "xyz")
IMAGE, WEIGHT = relax.var("image", (1, 2, 8, 8)), relax.var("weight", (2, 2, 3, 1))
ONE = relax.const(1.0)
a, b, c = wildcard(), wildcard(), wildcard()
relu = is_op("nn.relu")
conv = is_op("relax.nn.conv2d")(wildcard(), wildcard())
activated = conv.optional(relu).optional(lambda inner: inner + is_constant())
halves = op.split(X, 2, axis=1)
shared = op.exp(X)


def convolved(**attrs):
    return nn.conv2d(IMAGE, WEIGHT, **attrs)


CASES = [
    (a, X + Y, True),
    (is_var() + is_var("x"), X + Y, True),
    (is_var("z") + a, X + Y, False),
    (is_var() + is_var(), op.exp(X) + Y, False),
    (a + is_constant(), ONE + X, True),
    (a + is_constant(), X + Y, False),
    (a * 0.1, X * 0.1, True),
    (2 * a, X * 3, False),
    (a + 0, X + -0.0, False),
    (a + 1, X + relax.const([1.0]), False),
    (a - is_expr(relax.const(1.0)), X - ONE, True),
    (a - is_expr(relax.const(1)), X - ONE, False),
    (is_expr(op.exp(X) - Y) * a, (op.exp(X) - Y) * Z, True),
    (is_expr(op.exp(Y) - Y) * a, (op.exp(X) - Y) * Z, False),
    (is_var("y") - is_var("x"), X - Y, False),
    (is_var("y") / is_var("x"), X / Y, False),
    (is_var("y") * is_var("x"), X * Y, True),
    (is_op("add")(a), X + Y, False),
    (is_op("add")(None), X + Y, True),
    (wildcard()(None), op.exp(X), True),
    (is_op("add", "subtract")(a, b), X - Y, True),
    ((is_op("add") | is_op("subtract"))(a, b), X * Y, False),
    (a + a, X + X, True),
    (a + a, X + Y, False),
    (a + a, shared + shared, True),
    (a + a, op.exp(X) + op.exp(X), False),
    ((a + b) - a, (X + Y) - Y, True),
    (((a * b) + (c * a)) - b, (X * Y + Y * Z) - Z, True),
    ((is_op("maximum")(a, is_constant()) | is_op("maximum")(b, a)) - a, op.maximum(X, Y) - Y, True),
    (a * b / c, X * (Y / Z), True),
    (a * (b / c), X * Y / Z, True),
    (a * b / c, X.astype("int32") * (Y.astype("int32") / Z.astype("int32")), False),
    (activated, convolved(), True),
    (activated, nn.relu(convolved()) + ONE, True),
    (activated, convolved() + ONE, True),
    (activated, nn.relu(convolved() + ONE), False),
    (is_op("concat")(is_tuple([is_var("x"), a])), op.concat([X, Y]), True),
    (is_op("concat")(is_tuple([a])), op.concat([X, Y]), False),
    (is_op("concat")(is_tuple(None)), op.concat([X, Y, Z]), True),
    (is_tuple_get_item(is_op("split")(a), 1), halves[1], True),
    (is_op("split")(a)[0], halves[1], False),
    (is_tuple_get_item(a), halves[1], True),
    (dpl.has_dtype("float32"), X + Y, True),
    (a.has_dtype("float16"), X + Y, False),
    (dpl.has_shape(["n", 4]), X + Y, True),
    (a.has_shape([2 * X.shape[0], None]), op.concat([X, Y]), True),
    (a.has_shape(["m", 4]), X + Y, False),
    (a.has_shape([None]), X + Y, False),
    (dpl.has_type(X.ty), X + Y, True),
    (a.has_type(relax.TensorType(ndim=2)), X + Y, True),
    (a.has_type(relax.TensorType((3, 4))), X + Y, False),
    (dpl.has_attr({"data_layout": "NCHW"}), convolved(), True),
    (conv.has_attr({"data_layout": "NHWC"}), convolved(), False),
    (conv.has_attr({"kernel_size": [3, 1]}), convolved(), True),
    (conv.has_attr({"kernel_size": [3, 3]}), convolved(), False),
    (conv.has_attr({"strides": [2, 2], "padding": [1, 0, 1, 0]}), convolved(strides=2, padding=(1, 0)), True),
    (conv.has_attr({"padding": [1, 1, 0, 0]}), convolved(padding=(1, 0)), False),
    (dpl.has_attr({"pad_width": [[0, 0], [1, 2]]}), nn.pad(X, [0, 0, 1, 2]), True),
    (dpl.has_attr({"pad_width": [[0, 0], [2, 1]]}), nn.pad(X, [[0, 0], [1, 2]]), False),
    (is_op("nn.leaky_relu")(a), nn.leakyrelu(X), True),
    (dpl.has_attr({"TOpPattern": dpl.K_INJECTIVE}), op.squeeze(IMAGE), True),
    (conv.has_attr({"colour": "red"}), convolved(), False),
    (a.where(lambda call: call.attrs.axis == 1), op.concat([X, Y], axis=1), True),
    (a * is_constant().where(lambda const: const.data > 1), X * ONE, False),
]


@pytest.mark.parametrize(("pattern", "expr", "expected"), CASES, ids=lambda value: repr(value)[:40])
def test_match(form, pattern, expr, expected):
    body = form(expr).body
    assert pattern.match(body) is dpl.match(pattern, body) is expected
    assert (pattern.explain(body) == "the pattern matches") is expected


def test_untyped_expressions():
    x, w = relax.var("x"), relax.var("w")
    assert activated.match(nn.relu(nn.conv2d(x, w)))
    assert conv.has_attr({"groups": 1}).match(nn.conv2d(x, w))
    assert not conv.has_attr({"kernel_size": [3, 3]}).match(nn.conv2d(x, w))
    assert not dpl.has_dtype("float32").match(x + w)
    assert is_op("add").match(ir.Op.get("add"))
    assert not is_op("add").match(ir.Op.get("subtract"))


def test_control_flow_and_functions(form):
    flag = relax.var("flag", (), "bool")
    branches = form(ir.If(flag, X + Y, X - Y)).body
    assert dpl.is_if(is_var("flag"), a + b, a - b).match(branches)
    assert not dpl.is_if(is_var("flag"), a + b, a - a).match(branches)
    func = form(op.exp(X) - Y).with_attr({"Composite": "sub", "tiles": [[1, 2], [3]]})
    assert dpl.FunctionPattern([a, b], is_op("exp")(a) - b).match(func)
    assert dpl.FunctionPattern(None, a - b)(None).match(func(Y, Z))
    assert not dpl.FunctionPattern([a, b], is_op("exp")(b) - a).match(func)
    assert a.has_attr({"Composite": "sub", "tiles": [[1, 2], [3]]}).match(func)
    assert not a.has_attr({"tiles": [[1], [2, 3]]}).match(func)
    let = ir.Let(Z, X + Y, op.exp(Z))
    assert dpl.is_let(c, a + b, is_op("exp")(c)).match(let)
    assert not dpl.is_let(c, a + b, is_op("exp")(a)).match(let)


def test_values_of_outer_variables_can_be_given(flat):
    first, last = flat(op.exp(X) + Y).body.bindings
    pattern = is_op("exp")(a) + b
    assert not pattern.match(last.value)
    found = pattern.extract_matched_expr(last.value, {first.var: first.value})
    assert (found[a], found[b], found[pattern]) == (X, Y, last.value)


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda x, w: nn.relu(x), dpl.K_ELEMWISE),
        (lambda x, w: x.astype("int32"), dpl.K_ELEMWISE),
        (lambda x, w: x + x, dpl.K_BROADCAST),
        (lambda x, w: op.where(x < x, x, x), dpl.K_BROADCAST),
        (lambda x, w: nn.batch_norm(x, *[op.sum(w, [1, 2, 3])] * 4, axis=1, training=False), dpl.K_BROADCAST),
        (lambda x, w: op.reshape(x, [2, 64]), dpl.K_INJECTIVE),
        (lambda x, w: op.permute_dims(x, [0, 1, 3, 2]), dpl.K_INJECTIVE),
        (lambda x, w: op.concat([x, x]), dpl.K_INJECTIVE),
        (lambda x, w: op.strided_slice(x, [2], [0], [4]), dpl.K_INJECTIVE),
        (lambda x, w: op.sum(x, axis=0), dpl.K_COMM_REDUCE),
        (lambda x, w: nn.softmax(x), dpl.K_OUT_ELEMWISE_FUSABLE),
        (lambda x, w: x @ x, dpl.K_OUT_ELEMWISE_FUSABLE),
        (lambda x, w: nn.conv2d(x, w), dpl.K_OUT_ELEMWISE_FUSABLE),
        (lambda x, w: op.shape_of(x), dpl.K_OPAQUE),
    ],
)
def test_fusion_classes(build, kind):
    for operands in [(IMAGE, WEIGHT), (relax.var("x"), relax.var("w"))]:
        fitting = [
            k for k in range(9) if wildcard().has_attr({"TOpPattern": k})(None).match(build(*operands))
        ]
        assert fitting == [kind]


def test_the_fusion_class_of_a_bare_operator():
    assert is_op("add").has_attr({"TOpPattern": dpl.K_BROADCAST}).match(ir.Op.get("add"))
    assert not is_op("matmul").has_attr({"TOpPattern": dpl.K_ELEMWISE}).match(ir.Op.get("matmul"))


def diamonds():
    top, other = convolved(), convolved()
    left = nn.relu(top)
    yield nn.relu(left) + op.tanh(top), True
    yield left + op.tanh(left), True
    yield top + op.tanh(top), True
    yield left + ONE, True
    yield left + op.tanh(other), False
    yield left * left + op.tanh(top), False
    yield left + op.tanh(relax.var("side", top.shape)), False
    yield nn.relu(IMAGE) + op.tanh(IMAGE), False
    yield nn.conv2d(left, relax.var("w", (2, 2, 1, 1))) + op.tanh(top), False


@pytest.mark.parametrize(("expr", "expected"), list(diamonds()))
def test_dominators(form, expr, expected):
    elementwise = wildcard().has_attr({"TOpPattern": dpl.K_ELEMWISE})(wildcard())
    assert dominates(conv, elementwise, a + b).match(form(expr).body) is expected
    assert (a + b).dominates(conv, elementwise).match(form(expr).body) is expected


def test_a_parent_that_is_used_around_the_child_is_not_dominated(form):
    top = convolved()
    diamond = (a + b).dominates(conv)
    assert (diamond - c).match(form(nn.relu(top) * top + top - ONE).body)
    assert "is also used elsewhere" in (diamond - c).explain(form(nn.relu(top) + top - top).body)


def test_depth_and_sharing_cost_little():
    value = convolved()
    for _ in range(3000):
        value = nn.relu(value)
    assert is_op("exp")(a).dominates(conv, relu(b)).match(op.exp(value))
    pattern, expr = is_constant(), X
    for _ in range(40):
        pattern, expr = (pattern | is_constant()) + relu(pattern), expr + nn.relu(expr)
    assert not pattern.match(expr)


def test_explain(form):
    pattern = relu(conv.has_attr({"groups": 2}) + is_constant())
    assert (
        relu(a).explain(form(op.exp(X)).body) == "at the root: exp(x) does not match nn.relu(*): it calls exp"
    )
    text = pattern.explain(form(nn.relu(convolved() + ONE)).body)
    assert text.startswith("at argument 0 of add(..., ...), in argument 0 of nn.relu(...): nn.conv2d(image")
    assert text.endswith("its attribute 'groups' is 1")
    assert "the same pattern has already matched x" in (a - a).explain(form(X - Y).body)


def test_mistakes():
    with pytest.raises(IRError, match=r"no operator 'nn\.rellu'; did you mean 'nn\.relu'"):
        is_op("nn.rellu")
    with pytest.raises(IRError, match="is not a pattern; call it to make one"):
        relu(wildcard)
    with pytest.raises(IRError, match="matches an expression, not a ndarray"):
        a.match(np.zeros(3))


@pytest.mark.parametrize("seed", range(8))
def test_random_patterns_against_brute_force(seed):
    rng = random.Random(seed)
    holes, leaves = {"a": a, "b": b, "c": c}, {"x": X, "y": Y, "z": Z}

    def tree(depth, names, kinds):
        if depth == 0 or rng.random() < 0.1:
            return rng.choice(names)
        return rng.choice(kinds), tree(depth - 1, names, kinds), tree(depth - 1, names, kinds)

    def build(node, known):
        if node not in known:
            kind, left, right = node[0], build(node[1], known), build(node[2], known)
            known[node] = left + right if kind == "+" else left - right if kind == "-" else left | right
        return known[node]

    def pattern_of(node):
        return (
            holes[node]
            if node in holes
            else build((node[0], 1, 2), {1: pattern_of(node[1]), 2: pattern_of(node[2])})
        )

    def spellings(node, values):
        if node in values:
            return {values[node]}
        left, right = spellings(node[1], values), spellings(node[2], values)
        if node[0] == "|":
            return left | right
        pairs = [*itertools.product(left, right), *(itertools.product(right, left) if node[0] == "+" else ())]
        return {(node[0], *pair) for pair in pairs}

    def subtrees(node):
        return {node} if node in leaves else {node} | subtrees(node[1]) | subtrees(node[2])

    outcomes = set()
    for _ in range(60):
        shape, target = tree(2, "abc", "++-|"), tree(rng.choice([2, 3]), "xyz", "++-")
        choices = itertools.product(subtrees(target), repeat=3)
        expected = any(target in spellings(shape, dict(zip("abc", values))) for values in choices)
        assert pattern_of(shape).match(build(target, dict(leaves))) is expected, (shape, target)
        outcomes.add(expected)
    assert outcomes == {True, False}
