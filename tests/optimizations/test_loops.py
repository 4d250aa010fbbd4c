"""`SimplifyLoops` and `HoistInvariants`: what leaves a loop, and that its results stay."""

import numpy as np
import pytest

import relax
from relax import ir, op, sym, transform

N = sym.Var("n")
X, W = relax.var("x", (N, 4)), relax.var("w", ("k", 4))
PLACE = relax.var("place", (), "int64")


def module(body, inits=(), pick=lambda results: results, **options):
    bb = relax.BlockBuilder()
    with bb.function("main", [X, W, PLACE]):
        bb.emit_func_output(pick(bb.loop(body, inits, **({"count": N} | options))))
    return bb.get()


def optimized(mod):
    return transform.Sequential(["SimplifyLoops", "HoistInvariants", "DeadCodeElimination"])(mod)


def nodes(root, kind):
    return [expr for expr in ir.post_order(root) if isinstance(expr, kind)]


def left_in_loop(mod):
    loop = nodes(optimized(mod)["main"], ir.Loop)[0]
    return [call.op_name for call in nodes(loop.body, ir.Call)]


def run(mod, count, place=1):
    x, w = np.arange(count * 4, dtype="float32").reshape(count, 4), np.float32([[1] * 4, [2] * 4])
    return x, w, relax.compile(mod, target="numpy").run({"x": x, "w": w, "place": np.int64(place)})


def test_what_may_fail_is_hoisted_only_for_a_loop_that_runs():
    mod = module(lambda i, total: (total + op.take(W, PLACE, 0), X[i]), [op.ones((4,), "float32")])
    assert left_in_loop(mod) == ["add", "take"]
    _, _, (total, stack) = run(mod, 0, place=99)
    assert total.tolist() == [1] * 4 and stack.shape == (0, 4)
    assert run(mod, 3)[2][0].tolist() == [7] * 4
    with pytest.raises(relax.errors.BoundsError):
        run(mod, 1, place=99)


def test_a_loop_of_no_turns_divides_nothing_by_zero():
    mod = module(lambda i, total: (total + op.divide(PLACE + 6, PLACE),), [relax.const(1, "int64")])
    assert left_in_loop(mod) == ["add"]
    assert [run(mod, count, place)[2] for count, place in ((0, 0), (2, 3))] == [[1], [7]]


def test_what_grows_is_left_to_fuse_with_its_reader():
    mod = module(lambda i: op.broadcast_to(op.sum(W, 0), (64, 4)) * X[i])
    assert "sum" not in left_in_loop(mod)
    small = relax.const(np.arange(4), "int8")
    assert "astype" in left_in_loop(module(lambda i: op.exp(small.astype("float32")) * X[i]))


def test_an_invariant_leaves_all_the_loops_around_it():
    def outer(i):
        return relax.BlockBuilder.current().loop(lambda j: X[i] * X[j] * op.sum(W), count=N)[0]

    inner, around = nodes(optimized(module(outer))["main"], ir.Loop)
    assert [call.op_name for call in nodes(inner.body, ir.Call)] == ["take", "multiply", "multiply"]
    assert "sum" not in [call.op_name for call in nodes(around.body, ir.Call)]


def test_nothing_is_hoisted_past_an_effect():
    bb = relax.BlockBuilder()

    def body(i):
        bb.emit(op.print(X, format="{}"))
        return op.take(W, PLACE, 0)

    with bb.function("main", [X, W, PLACE], pure=False):
        bb.emit_func_output(bb.loop(body, count=2))
    assert left_in_loop(bb.get()) == ["print", "take"]


def test_what_is_carried_or_stacked_in_vain_is_dropped():
    def body(i, fixed, helper, wanted, unused):
        return True, fixed, helper + fixed, wanted + helper, unused * wanted, op.exp(wanted)

    one = op.ones((), "float32")
    mod = module(body, [one] * 4, lambda results: (results[2], results[0]), cond=True)
    (loop,) = nodes(optimized(mod)["main"], ir.Loop)
    assert [param.name_hint for param in loop.params] == ["helper", "wanted"]
    assert loop.cond is None and not loop.turn.rows
    assert [float(value) for value in run(mod, 4)[2]] == [11, 1]


@pytest.mark.parametrize("count", [0, 1])
def test_a_loop_of_no_or_one_turn_is_written_out(count):
    mod = module(lambda i, total: (total + op.sum(W) + i, total), [op.ones((), "float32")], count=count)
    assert not nodes(optimized(mod)["main"], ir.Loop)
    total, stack = run(mod, 2)[2]
    assert total == 1 + 12 * count and stack.tolist() == [1] * count


@pytest.fixture(scope="module")
def busy_loop():
    """A body with work for most passes, in which values of every scope meet; its input, and its results."""
    rng, x = np.random.default_rng(0), relax.var("x", (N, 1, 16, 3, 3))
    kernel, left, right, scale = (
        relax.const(rng.normal(size=shape) / 8, "float32")
        for shape in ((16, 16, 3, 3), (144, 32), (144, 32), (16, 1, 1))
    )
    bb = relax.BlockBuilder()

    def body(i, image):
        image = op.nn.relu(op.nn.conv2d(image + x[i], kernel, padding=1) * scale) + first
        flat = op.reshape(image, (1, 144))
        return image, ir.If(op.sum(flat) > 0, flat @ left - flat @ right, op.exp(flat @ left))

    with bb.function("main", [x]):
        first = bb.emit(op.nn.conv2d(op.sum(x, 0), kernel, padding=1))
        image, rows = bb.loop(body, [first], count=N)
        bb.emit_func_output((op.nn.conv2d(image, kernel), rows))
    data = rng.normal(size=(3, 1, 16, 3, 3)).astype("float32")
    with transform.PassContext(opt_level=0):
        return bb.get(), data, relax.compile(bb.get(), "numpy")(data)


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda: transform.Sequential(["FoldScaleAxis", "CombineParallelMatmul", "AlterOpLayout"]), 1e-5),
        (lambda: transform.ConvertLayout({"nn.conv2d": ["NHWC", "HWIO"]}), 1e-5),
        (lambda: transform.BindSymbolicVars({"n": 3}), 1e-5),
        (lambda: transform.LegalizeOps(), 1e-5),
        (lambda: transform.FuseOpsByPattern([("product", relax.dpl.is_op("matmul")(None))]), 1e-5),
        (lambda: transform.ToMixedPrecision(), 2e-2),
        (lambda: transform.QuantizeWeights(), 1e-1),
    ],
    ids=["weights", "layout", "sizes", "legalize", "partition", "precision", "quantize"],
)
def test_passes_work_inside_a_loop(busy_loop, make, tolerance):
    mod, data, expected = busy_loop
    changed = make()(mod)
    before, after = (nodes(each["main"], ir.Loop)[0] for each in (mod, changed))
    assert before.script() != after.script()
    ir.check_well_formed(changed)
    for found, wanted in zip(relax.compile(changed, "numpy")(data), expected, strict=True):
        assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)
