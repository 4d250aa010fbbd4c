"""`Gradient` on whole programs: tuples, calls, branches, kernels and mistakes."""

import numpy as np
import pytest

import relax
from relax import op, te
from relax.errors import PassError, ShapeError, UnsupportedError
from relax.frontend import nn
from relax.transform import Gradient
from tests.nn.differences import assert_gradients
from tests.op.harness import CPU_TARGETS

RNG = np.random.default_rng(0)


def program(body, *shapes, bb=None):
    """A module whose `main` returns `body(bb, *parameters)`."""
    params = [relax.var(name, shape, "float64") for name, shape in zip("xyz", shapes)]
    bb = bb or relax.BlockBuilder()
    with bb.function("main", params):
        bb.emit_func_output(body(bb, *params))
    return bb.get()


def adjoint(mod, *arrays, **options):
    return relax.VirtualMachine(relax.build(Gradient(**options)(mod), "numpy"), relax.cpu())["main_adjoint"](
        *arrays
    )


def test_tuples_and_match_cast():
    def body(bb, x, y):
        pair = bb.emit([x * y, [op.sin(x), y]])
        halves = bb.emit(op.split(bb.match_cast(pair[0], relax.TensorType(["m"], "float64")), 2))
        return op.sum(op.concat(halves) * pair[1][0]) + op.sum(op.exp(halves[1])) * op.sum(pair[1][1])

    assert_gradients(program(body, ["n"], ["n"]), [RNG.normal(size=5), RNG.normal(size=5)])


@pytest.mark.parametrize("sizes", [(1, 4), (4, 1), (4, 4), (0, 1)])
def test_a_size_that_is_stretched_only_at_run_time(sizes):
    mod = program(lambda bb, x, y: op.sum(op.sin(x * y)), ["n"], ["m"])
    assert_gradients(mod, [RNG.normal(size=size) for size in sizes])


def test_calls_of_other_functions():
    bb, a = relax.BlockBuilder(), relax.var("a", ["k"], "float64")
    with bb.function("cube", [a], private=True):
        cube = bb.emit_func_output(a * a * a)
    mod = program(lambda bb, x, y: op.sum(cube(cube(x))) * op.sum(cube(y)), ["n"], [2], bb=bb)
    assert_gradients(mod, [RNG.normal(size=3), RNG.normal(size=2)])


@pytest.mark.parametrize("sign", [-1, 1])
def test_only_the_branch_that_ran_counts(sign):
    def body(bb, x, y):
        inner = relax.If(op.sum(y) > 0, op.sqrt(x) * y, x)
        return op.sum(relax.If(op.sum(x) > 0, inner, op.log(-x)) * x)

    assert_gradients(program(body, ["n"], ["n"]), [sign * RNG.uniform(1, 2, 3), RNG.uniform(1, 2, 3)])


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_a_kernel_is_differentiated_by_its_formula(target):
    def running_norm(x):
        def element(i):
            k = te.reduce_axis((0, i + 1))
            return te.sqrt(te.sum(x[k] * x[k], k)) + te.if_then_else(i > 0, x[i - 1] * x[i], 0)

        return te.compute(x.shape, element)

    assert_gradients(
        program(lambda bb, x: op.sum(bb.emit_te(running_norm, x)), ["n"]), [RNG.normal(size=6)], target
    )


def rounded_product(name, **keywords):
    def body(bb, x, y):
        call = bb.call_te_with_grad(
            lambda a, b: op.round(a * b), x, y, te_grad_name=name, te_grad_kwargs=keywords
        )
        return op.sum(call)

    return program(body, ["n"], ["n"])


def test_a_registered_rule_replaces_the_formula():
    nn.register_te_gradient("straight_through")(lambda g, a, b, scale: [g * b * scale, g * a * scale])
    x, y = RNG.normal(size=(2, 4))
    _, (dx, dy) = adjoint(rounded_product("straight_through", scale=3.0), x, y)
    np.testing.assert_allclose([dx.numpy(), dy.numpy()], [3 * y, 3 * x])


def test_bad_rules_are_reported():
    nn.register_te_gradient("too_few", lambda g, a, b: g * b)
    nn.register_te_gradient("misshapen", lambda g, a, b: [op.sum(g), g * a])
    with pytest.raises(PassError, match="1 gradients for 2 inputs"):
        Gradient()(rounded_product("too_few"))
    with pytest.raises(ShapeError, match=r"gives Tensor\(\(\), float64\) as the gradient of"):
        Gradient()(rounded_product("misshapen"))
    with pytest.raises(PassError, match="was given no 'too_fwe'"):
        Gradient()(rounded_product("too_fwe"))
    with pytest.raises(PassError, match="already has a gradient"):
        nn.register_gradient("nn.softmax")(lambda call, result, g: {})


def test_require_grads_target_index_and_no_grad():
    mod = program(lambda bb, x, y, z: [x, op.sum(x * op.grad.no_grad(x) * y)], [3], [3], [2])
    x, y = RNG.normal(size=(2, 3))
    (first, loss), (dz, dx) = adjoint(
        mod, x, y, np.ones(2), require_grads=["z", mod["main"].params[0]], target_index=1
    )
    np.testing.assert_allclose([first.numpy(), dx.numpy()], [x, x * y])
    assert loss.numpy() == pytest.approx(np.sum(x * x * y))
    assert dz.numpy().tolist() == [0, 0]


def test_ties_share_the_gradient_and_relu_is_flat_at_zero():
    mod = program(lambda bb, x, y: op.max(x) + op.sum(op.nn.relu(y)), [3], [3])
    _, (dx, dy) = adjoint(mod, np.array([2.0, 1, 2]), np.array([-1.0, 0, 1]))
    assert (dx.numpy().tolist(), dy.numpy().tolist()) == ([0.5, 0, 0.5], [0, 0, 1])


def test_an_adjoint_can_be_differentiated_again():
    inner = relax.var("a", ["k"], "float64")
    first = Gradient("f")(relax.IRModule({"f": relax.Function([inner], op.sum(op.tanh(inner) * inner))}))
    slope = first.get_global_var("f_adjoint")
    mod = program(lambda bb, x: op.sum(op.square(slope(x)[1][0])), ["n"], bb=relax.BlockBuilder(first))
    assert_gradients(mod, [RNG.normal(size=4)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"needs a float scalar, but 'main' gives Tensor\(\(3,\)"),
        ({"target_index": 1}, "target_index is 1"),
        ({"require_grads": "w"}, "has no parameters 'w'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(PassError, match=message):
        Gradient("main", **options)(program(lambda bb, x: x * x, [3]))


def test_a_python_function_has_no_gradient():
    mod = program(lambda bb, x: op.call_pure_packed("f", x, sinfo_args=x.ty), [])
    with pytest.raises(UnsupportedError, match="call_pure_packed, cannot be differentiated"):
        Gradient()(mod)


def test_a_long_chain_needs_no_deep_recursion():
    def body(bb, x):
        for _ in range(1100):
            x = bb.emit(-x)
        return x

    assert len(Gradient()(program(body, []))["main_adjoint"].seq.bindings) > 2200


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_attention_passes_nothing_back_from_a_hidden_row_but_keeps_a_nan(target):
    mask = np.array([[False, False], [True, True]])
    mod = program(
        lambda bb, q, k, v: op.sum(op.nn.attention(q, k, v, mask=mask, hidden_to_zero=True)),
        *[(1, 2, 1, 3)] * 3,
    )
    arrays = [RNG.normal(size=(1, 2, 1, 3)) for _ in "qkv"]
    assert_gradients(mod, arrays, target)
    arrays[0][0, 1, 0, 0] = np.nan
    run = relax.VirtualMachine(relax.build(Gradient()(mod), target), relax.cpu())["main_adjoint"]
    _, (_, of_keys, of_values) = run(*arrays)
    assert np.isnan(of_keys.numpy()).all() and np.isnan(of_values.numpy()).all()
