"""Tables of rules over the bindings of a function."""

import pytest

import relax
from relax import ir, op
from relax.dpl import RuleSet, is_constant, is_op, rewrite_call, rule, wildcard
from relax.errors import PassError
from relax.ir import assert_structural_equal

X, Y = relax.var("x", ("n", 3, 4)), relax.var("y", ("n", 3, 4))
x, y = wildcard(), wildcard()
inner = is_op("permute_dims")(x)
outer = is_op("permute_dims")(inner)
negated = is_op("negative")(x)


@rule(outer)
def merge_transposes(match):
    first, second = match[inner].attrs.axes, match[outer].attrs.axes
    return op.permute_dims(match[x], [first[axis] for axis in second])


@rule(inner)
def drop_identity(match):
    axes = match[inner].attrs.axes
    return match[x] if list(axes) == sorted(axes) else None


@rule(y + negated)
def add_of_negative(match):
    return match[y] - match[x] if match.single_use(negated) else None


def operators(func):
    return [node.op_name for node in ir.post_order(func) if isinstance(node, ir.Call)]


def test_results_are_rewritten_again(flat):
    turned = op.permute_dims(op.permute_dims(op.permute_dims(X, [1, 2, 0]), [1, 2, 0]), [1, 2, 0])
    result = RuleSet([merge_transposes, drop_identity]).apply(flat(op.exp(turned)))
    assert_structural_equal(result, flat(op.exp(X)))


def test_no_match_returns_the_same_function(flat):
    func = flat(op.permute_dims(X, [2, 1, 0]))
    assert RuleSet([merge_transposes, drop_identity, add_of_negative]).apply(func) is func


def test_a_declined_match_is_tried_the_other_way_round(flat):
    @rule(x + y)
    def constant_first(match):
        return match[x] * match[y] if isinstance(match[x], ir.Constant) else None

    two = relax.const(2.0)
    assert_structural_equal(RuleSet([constant_first]).apply(flat(X + two)), flat(two * X))


def test_single_use(flat):
    shared = -X
    assert operators(RuleSet([add_of_negative]).apply(flat(-X + Y))) == ["subtract"]
    func = flat((shared + Y) * shared)
    assert RuleSet([add_of_negative]).apply(func) is func


def test_a_use_that_a_later_rewrite_removes_no_longer_counts(flat):
    @rule(is_op("maximum")(x, y))
    def first_operand(match):
        return match[x]

    shared = -X
    result = RuleSet([add_of_negative, first_operand]).apply(flat(op.maximum(shared + Y, shared)))
    assert operators(result) == ["subtract"]


def test_a_matched_call_in_the_result_is_not_computed_twice(flat):
    exp = is_op("exp")(x)
    square = rule(is_op("power")(exp, is_constant(2)))(lambda match: match[exp] * match[exp])
    shared = op.exp(X)
    func = flat(shared**2 + shared)
    assert operators(RuleSet([square]).apply(func)) == ["exp", "multiply", "add"]
    first, power, _ = func.body.bindings
    assert square.apply(power.value, {first.var: first.value}.get).args == (first.var, first.var)


def test_rules_do_not_reach_into_another_dataflow_block():
    builder = relax.BlockBuilder()
    with builder.function("main", [X]):
        with builder.dataflow():
            hidden = builder.emit_output(op.permute_dims(op.exp(X), [1, 0, 2]))
            open_ = builder.emit_output(op.permute_dims(X, [1, 0, 2]))
        builder.emit_func_output([op.permute_dims(value, [0, 2, 1]) for value in (hidden, open_)])
    mod = builder.get()
    result = RuleSet([merge_transposes]).apply(mod["main"])
    ir.check_well_formed(mod.with_functions({"main": result}))
    assert operators(result) == ["exp", "permute_dims", "permute_dims", "permute_dims"]


def test_rules_apply_inside_branches():
    flag = relax.var("flag", (), "bool")
    func = ir.Function([flag, X, Y], ir.If(flag, -X + Y, -Y + X))
    assert operators(RuleSet([add_of_negative]).apply(func)) == ["subtract", "subtract"]


def test_a_long_chain_takes_one_sweep(flat):
    calls = []

    @rule(is_op("negative")(negated))
    def double_negation(match):
        calls.append(1)
        return match[x]

    value = X
    for _ in range(3001):
        value = -value
    assert operators(RuleSet([double_negation]).apply(flat(value))) == ["negative"]
    assert len(calls) == 1500


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda match: match[y] + match[x], "never settles"),
        (lambda match: op.sum(match[x]), r"replaces a Tensor\(\(n, 3, 4\), float32\) by a Tensor\(\(\)"),
        (lambda match: 3, "must return an expression or None"),
    ],
)
def test_faulty_rules(flat, replace, message):
    with pytest.raises(PassError, match=message):
        RuleSet([rule(x + y)(replace)]).apply(flat(X + Y))


def test_rewrite_call_makes_one_sweep(flat):
    swapped = rewrite_call(x + y, lambda call, matches: matches[y] + matches[x], flat(X * Y + Y))
    assert_structural_equal(swapped, flat(Y + X * Y).replace(params=[X, Y]))
    func = flat(X + Y)
    assert rewrite_call(x + y, lambda call, matches: call, func) is func
