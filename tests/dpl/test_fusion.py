"""FuseOpsByPattern, and the answers of programs that patterns have changed."""

import numpy as np
import pytest

import relax
from relax import dpl, ir, nn, op, testing, transform
from relax.dpl import is_op, wildcard
from relax.errors import PassError

X = relax.var("x", ("n", 4))
WEIGHT = np.arange(16, dtype=np.float32).reshape(4, 4) / 8 - 1
DATA = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
weight = wildcard()
product = is_op("matmul")(wildcard(), weight)
PATTERNS = [("lib.layer", is_op("nn.relu")(product)), ("lib.matmul", product)]


def network():
    w = relax.const(WEIGHT)
    return relax.IRModule.from_expr(op.concat([nn.relu(nn.relu(X @ w) @ w)] * 2) @ w)


def composites(mod):
    return {name: func.attrs["Composite"] for name, func in mod.functions.items() if name != "main"}


@pytest.mark.parametrize("bind_constants", [True, False])
def test_earlier_patterns_come_first_and_each_match_is_one_kernel(bind_constants):
    mod = transform.FuseOpsByPattern(PATTERNS, bind_constants)(network())
    ir.check_well_formed(mod)
    assert composites(mod) == {
        "fused_relax_matmul_relax_nn_relu": "lib.layer",
        "fused_relax_matmul": "lib.matmul",
    }
    assert len(mod["fused_relax_matmul_relax_nn_relu"].params) == 2 - bind_constants
    with transform.PassContext(opt_level=0):
        model = relax.compile(mod, "numpy")
    assert len(model.exe.steps()) == 4
    hidden = np.maximum(np.maximum(DATA @ WEIGHT, 0) @ WEIGHT, 0)
    testing.assert_close(model(DATA), np.tile(hidden, (2, 1)) @ WEIGHT)


def test_a_check_sees_the_annotated_parts():
    def is_wide(context):
        assert context.matched_expr.op_name == "matmul"
        return context.annotated_expr["weight"].shape[1] > 4

    mod = relax.IRModule.from_expr(X @ relax.var("square", (4, 4)) @ relax.var("wide", (4, 9)))
    fused = transform.FuseOpsByPattern([dpl.FusionPattern("wide", product, {"weight": weight}, is_wide)])(mod)
    assert [binding.value.op_name for binding in fused["main"].body.bindings] == ["matmul", None]


def test_a_fused_function_that_calls_another_is_left_to_be_inlined():
    mod = transform.FuseOpsByPattern([("inner", product), ("outer", wildcard()(None))])(network())
    hidden = np.maximum(np.maximum(DATA @ WEIGHT, 0) @ WEIGHT, 0)
    testing.assert_close(
        relax.compile(transform.FuseTIR()(mod), "numpy")(DATA), np.tile(hidden, (2, 1)) @ WEIGHT
    )


def test_a_bare_pattern_is_refused():
    with pytest.raises(PassError, match=r"takes \(name, pattern"):
        transform.FuseOpsByPattern([product])


class ExpandDifference(dpl.DFPatternCallback):
    left, right = wildcard(), wildcard()
    pattern = left - right

    def callback(self, pre, post, node_map):
        return node_map[self.left][0] + op.negative(node_map[self.right][0])


def random_edits():
    def anything():
        return wildcard()(None)

    simple = wildcard().has_attr({"TOpPattern": dpl.K_ELEMWISE}) | is_op("add", "multiply")
    pair = wildcard()(anything()) | wildcard()(anything(), wildcard()) | anything()[0]
    return {
        "rewrite": ExpandDifference().rewrite,
        "partition": pair.partition,
        "diamonds": dpl.dominates(
            anything(), simple(None), is_op("subtract", "divide", "add")(None)
        ).partition,
        "fuse": transform.FuseOpsByPattern([("pair", pair), ("single", anything())]),
    }


@pytest.mark.parametrize("edit", random_edits())
def test_random_programs_keep_their_answers(edit):
    changed = 0
    for seed in range(100, 108):
        case = testing.random_case(seed)
        mod = random_edits()[edit](case.mod)
        changed += not ir.structural_equal(mod, case.mod)
        case.check("numpy", mod)
    assert changed >= 4
