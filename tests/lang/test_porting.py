"""Programs as users of TVM write them, with the mistakes that they make."""

import itertools

import numpy as np
import pytest

import relax
from relax import dpl, ir, nn, sym, te, tir, transform
from relax.errors import IRError, NestingError, RelaxError, ShapeError

X = relax.var("x", (4,))
DATA = np.float32([0, -1, 2, 3])
UNTYPED = relax.var("u")


def run(mod):
    mod = mod if isinstance(mod, relax.IRModule) else relax.IRModule.from_expr(mod)
    return relax.VirtualMachine(relax.compile(mod, "numpy"), relax.cpu())["main"](DATA).numpy().tolist()


def kernel(formula):
    bb = relax.BlockBuilder()
    with bb.function("main", [X]):
        bb.emit_func_output(bb.emit_te(lambda a: te.compute((4,), lambda i: formula(a, i), tag="map"), X))
    return bb.get()


@pytest.mark.parametrize("make", [lambda: X > 0.0, lambda: UNTYPED < UNTYPED, lambda: relax.var("c", "bool")])
def test_python_cannot_branch_on_a_graph_condition(make):
    with pytest.raises(IRError, match=r"relax\.If"):
        bool(make())


def test_other_expressions_are_there_or_not():
    assert (X or None) is X
    assert not relax.Tuple([])


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, i: a[i] if i == 2 else 0.0,
        lambda a, i: a[i] if i % 2 != 0 else 0.0,
        lambda a, i: a[i] if i in (1, 2) else 0.0,
        lambda a, i: 1.0 if a[i] == 0 else a[i],
    ],
)
def test_python_cannot_branch_on_equality_in_a_formula(formula):
    with pytest.raises((IRError, ShapeError), match="if_then_else"):
        kernel(formula)


def test_a_formula_may_branch_on_what_is_decided():
    assert run(kernel(lambda a, i: a[i] + tir.Cast("float32", i) if i != 7 else 0.0)) == [0, 0, 4, 6]


def test_deep_nesting_is_a_clear_error():
    def horner(a, i):
        value = a[i]
        for _ in range(1000):
            value = value * 0.5 + 1
        return value

    with pytest.raises(NestingError, match="reduction"):
        run(kernel(horner))
    cond, nested = relax.var("c", "bool"), X
    for _ in range(600):
        nested = relax.If(cond, nested, X)
    for use in (relax.Function.script, ir.rewrite_bindings, ir.structural_hash, ir.save_json):
        with pytest.raises(NestingError):
            use(relax.Function([cond, X], nested))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: relax.const([[1], [1, 2]]),
        lambda: relax.const(300, "int8"),
        lambda: relax.TensorType("float32"),
        lambda: relax.TupleType(X.ty),
        lambda: relax.TupleType([1]),
        lambda: relax.ShapeExpr(3),
        lambda: relax.Function(X, X),
        lambda: relax.Var(X.ty),
        lambda: relax.Let(1, X, X),
        lambda: relax.SeqExpr([relax.VarBinding(X, X)], X),
        lambda: X[0:1],
        lambda: relax.IRModule(relax.Function([X], X)),
        lambda: relax.BlockBuilder(relax.Function([X], X)),
        lambda: transform.BindParams("main", [DATA]),
        lambda: dpl.wildcard().optional(3),
        lambda: dpl.is_tuple(dpl.wildcard()),
    ],
)
def test_a_misused_constructor_raises_our_own_error(mistake):
    with pytest.raises(RelaxError):
        mistake()


def test_relay_spellings():
    ty = relax.TensorType((relax.Any(), 3))
    x = relax.var(name_hint="x", type_annotation=ty)
    assert x.checked_type == x.type_annotation == relax.Function([x], x, ret_type=ty).ret_type == ty
    assert dpl.is_op("concatenate")(None).match(relax.concatenate([X, X]))
    assert run(relax.cast(relax.transpose(X), "int32")) == [0, -1, 2, 3]
    assert relax.PrimValue(tir.FloatImm("float64", 0.5)).ty == relax.PrimType("float64")
    assert transform.FusionPattern is dpl.FusionPattern


def test_a_cloned_module_changes_alone():
    mod = transform.InferType()(relax.IRModule.from_expr(relax.exp(-X)))
    values = relax.analysis.get_var2val(mod["main"])
    assert [call.op_name for call in values.values()] == ["negative", "exp"]
    clone = mod.clone()
    clone.update_func("main", relax.Function([X], X))
    assert (run(clone)[0], run(mod)[0]) == (0, 1)


def test_options_of_the_standard_passes():
    mod = relax.IRModule.from_expr(-(X + X))
    rules = {"relax.add": lambda bb, call: bb.call_te(relax.op.multiply, *call.args)}
    assert run(transform.LegalizeOps(rules)(mod)) == [0, -1, -4, -9]
    calls = [len(transform.FuseOps(level)(mod)["main"].seq.bindings) for level in (0, 2)]
    assert calls == [2, 1]
    biased = relax.Function([X], nn.bias_add(X, X, axis=0))
    both = transform.DecomposeOpsForInference("f")(relax.IRModule({"f": biased, "g": biased}))
    assert ["bias_add" in both[name].script() for name in "fg"] == [False, True]


def test_an_untyped_match_is_lifted_as_relay_does():
    def block(data, weight):
        return nn.leaky_relu(nn.conv2d(data, weight))

    weight = relax.const(np.ones((4, 3, 1, 1), "float32"))
    conv = dpl.is_op("nn.conv2d")(dpl.wildcard(), dpl.wildcard())
    params = [relax.var("a"), relax.var("b")]
    lifted = relax.Function(
        params, block(*params), attrs={"PartitionedFromPattern": "nn.conv2d_nn.leaky_relu_"}
    )
    found = dpl.is_op("nn.leaky_relu")(conv).partition(block(UNTYPED, weight))
    ir.assert_structural_equal(found, lifted(UNTYPED, weight))
    typed = nn.conv2d(relax.var("image", (1, 3, 2, 2)), weight)
    assert [conv.has_attr({"channels": count}).match(typed) for count in (3, 4)] == [False, True]


@pytest.mark.parametrize("order", list(itertools.permutations(["n", "start", "room"])))
def test_a_safe_read_needs_no_check_whichever_symbol_came_first(order):
    symbols = {name: tir.Var(name) for name in order}
    n, start, room = symbols["n"], symbols["start"], symbols["room"]
    size = sym.minimum(room, n + start) - sym.minimum(room, start)
    a = te.placeholder((n,))
    stretched = te.compute((size,), lambda i: a[i * sym.minimum(sym.maximum(n - 1, 0), 1)])
    text = te.create_prim_func([a, stretched]).script()
    assert "check" not in text
