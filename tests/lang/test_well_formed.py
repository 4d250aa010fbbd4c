import pytest

import relax
from relax import BindingBlock, DataflowBlock, Function, SeqExpr, VarBinding, analysis, op
from relax.errors import RelaxError

TY = relax.TensorType(("n",))
x, y, flag = relax.Var("x", TY), relax.Var("y", TY), relax.var("flag", (), "bool")
private = relax.DataflowVar("private", TY)
m = relax.TensorType(("m",))


def seq(*bindings, body, block=BindingBlock):
    return SeqExpr([block([VarBinding(*b) if isinstance(b, tuple) else b for b in bindings])], body)


BROKEN = {
    "unbound variable 'y'": Function([x], x + y),
    "uses the unbound variable 'y'": Function([x], seq((relax.Var("z", TY), y), (y, x), body=y)),
    "the unbound variable 'y'": Function([x, flag], relax.If(flag, seq((y, x), body=y), x) + y),
    "binds the variable 'y' twice": Function([x], seq((y, x), (y, x), body=y)),
    "binds the variable 'x' twice": Function([x, x], x),
    "'private' outside its block": Function([x], seq((private, x), body=private, block=DataflowBlock)),
    "symbol 'm'": Function([x], op.zeros(("m",), "float32")),
    "the symbol 'm'": Function([relax.var("z", ("m + 1",))], ()),
    "uses the symbol 'm'": Function(
        [x, flag],
        [relax.If(flag, seq(relax.MatchCast(relax.Var("z", m), x, m), body=x), x), relax.ShapeExpr(["m"])],
    ),
    "is pure, but": Function([x], op.call_packed("f", x)),
    "inside a dataflow block": Function(
        [x], seq((relax.Var("_"), op.print(x)), body=x, block=DataflowBlock), is_pure=False
    ),
    "calls 'missing'": Function([x], relax.GlobalVar("missing")(x)),
    "binds 'y', which is": Function([x], seq((y, relax.const([1, 2])), body=y)),
    "declared to return": Function([x], x, relax.TensorType((), "int32")),
    "add": Function([x, flag], x + flag),
}


@pytest.mark.parametrize("message", BROKEN)
def test_each_broken_rule_is_named_before_any_code_runs(message):
    mod = relax.IRModule.from_expr(BROKEN[message])
    assert not analysis.well_formed(mod)
    for check in (analysis.check_well_formed, lambda mod: relax.build(mod, "numpy")):
        with pytest.raises(RelaxError, match=message):
            check(mod)


def test_purity_follows_calls_between_functions():
    noisy = Function([x], relax.Let(relax.Var("_"), op.print(x), x), is_pure=False)
    caller = Function([y], relax.GlobalVar("noisy")(y))
    assert not analysis.well_formed(relax.IRModule({"noisy": noisy, "main": caller}))
    for fixed in (caller.replace(is_pure=False), caller.with_attr("relax.force_pure", True)):
        assert analysis.well_formed(relax.IRModule({"noisy": noisy, "main": fixed}))


def test_a_remembered_function_is_still_checked_against_its_module():
    caller = Function([y], relax.GlobalVar("callee")(y))
    assert analysis.well_formed(relax.IRModule({"callee": Function([x], x), "main": caller}))
    assert not analysis.well_formed(relax.IRModule({"main": caller}))


def test_variables_are_listed():
    func = Function([x], seq((y, x + private), body=relax.GlobalVar("g")(y)))
    assert analysis.free_vars(func) == [private]
    assert analysis.all_vars(func) == [x, y, private]
    assert analysis.all_global_vars(func) == [relax.GlobalVar("g")]
