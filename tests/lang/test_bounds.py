import itertools
import random

import numpy as np
import pytest

import relax
from relax import te, tir
from relax.errors import BoundsError, ShapeError
from relax.te.bounds import check_bounds

n, m = tir.Var("n"), tir.Var("m")
a, b = te.placeholder((n,), name="a"), te.placeholder((m,), name="b")
ids, small = te.placeholder((m,), "int32", "ids"), te.placeholder((m,), "uint8", "small")
table = te.placeholder((256,), name="table")


def kernel(shape, formula):
    return te.create_prim_func([a, b, ids, small, table, te.compute(shape, formula, "out")])


def window(i):
    k = te.reduce_axis(3)
    return te.sum(a[i + k - 1], axis=k, where=(i + k >= 1) & (i + k <= n))


def prefix(i):
    k = te.reduce_axis(i + 1)
    return te.sum(a[k], axis=k)


SAFE = {
    "reversed": (n, lambda i: a[n - 1 - i]),
    "the first of a loop that runs": (n, lambda i: a[0]),
    "halved": (2 * n, lambda i: a[i // 2]),
    "wrapped": (n, lambda i: a[(i + 5) % n]),
    "joined": (n + m, lambda i: te.if_then_else(i < n, a[i], b[i - n])),
    "padded": (n + 2, lambda i: te.if_then_else((i >= 1) & (i < n + 1), a[i - 1], 0.0)),
    "negated": (n + 2, lambda i: te.if_then_else((i < 1) | (i > n), 0.0, a[i - 1])),
    "not zero": (n + 1, lambda i: te.if_then_else(i != 0, a[i - 1], 0.0)),
    "halved under a condition": (m, lambda i: te.if_then_else(i < 2 * n, a[i // 2], 0.0)),
    "window": (n, window),
    "prefix": (n, prefix),
    "tested data": (m, lambda i: te.if_then_else((ids[i] >= 0) & (ids[i] < 256), table[ids[i]], 0.0)),
    "clamped data": (m, lambda i: table[te.min(te.max(ids[i], 0), 255)]),
    "bytes": (m, lambda i: table[small[i]]),
    "empty": (0, lambda i: a[n]),
}
WRONG = {
    "one past": (n, lambda i: a[i + 1]),
    "one before": (n, lambda i: a[i - 1]),
    "longer": (n + 1, lambda i: a[i]),
    "fixed": (4, lambda i: table[i * 100]),
    "a condition that is off by one": (n + 2, lambda i: te.if_then_else(i >= 1, a[i - 1], 0.0)),
    "select reads both sides": (n, lambda i: tir.select(i > 0, a[i - 1], 0.0)),
}


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_read_is_left_alone(name):
    func = kernel(*SAFE[name])
    assert "T.checked" not in func.script() and not func.guards


@pytest.mark.parametrize("name", WRONG)
def test_a_read_that_is_sure_to_be_outside_is_named(name):
    with pytest.raises(BoundsError, match=r"'out' reads (a|table)\[.*outside the shape"):
        kernel(*WRONG[name])


def compiled(load, formula, *tensors):
    bb, params = relax.BlockBuilder(), [relax.var(t.name, t.shape, t.dtype) for t in tensors]
    with bb.function("main", params):
        bb.emit_func_output(bb.emit_te(formula, *params))
    return load(bb.get())["main"]


def test_an_index_from_data_is_checked_at_run_time(load):
    run = compiled(load, lambda a, ids: te.compute(ids.shape, lambda i: a[ids[i]], "gather"), a, ids)
    assert run(np.float32([5, 6]), np.int32([1, 0, 1])).numpy().tolist() == [6, 5, 6]
    assert run(np.float32([]), np.int32([])).shape == (0,)
    for index in (2, -1, 2**31 - 1):
        with pytest.raises(BoundsError, match="'gather' reads 'a' in dimension 0"):
            run(np.float32([5, 6]), np.int32([0, index]))
    with pytest.raises(ShapeError, match="which is empty"):
        run(np.float32([]), np.int32([0]))


def test_two_symbols_are_not_assumed_equal_unless_required(load):
    def add(a, b):
        return te.compute(a.shape, lambda i: a[i] + b[i])

    def insisting(a, b):
        te.require(a.shape[0] == b.shape[0], "the lengths differ")
        return add(a, b)

    with pytest.raises(BoundsError):
        compiled(load, add, a, b)(np.ones(40, "f"), np.ones(3, "f"))
    with pytest.raises(ShapeError, match="the lengths differ"):
        compiled(load, insisting, a, b)(np.ones(40, "f"), np.ones(3, "f"))
    with te.tracing() as guards:
        func = te.PrimFunc.of([a, b], [insisting(a, b)], guards)
    assert check_bounds(func) is func


def test_a_condition_on_a_register_does_not_vouch_for_its_next_value():
    def write(builder, out):
        with builder.loop(n) as i:
            at = builder.declare(i, "at")
            with builder.when((at >= 0) & (at < n)):
                builder.assign(at, at + 1)
                builder.store(out, at, 1.0)

    func = te.create_prim_func([a, *te.extern([((n,), "float32")], write)])
    with pytest.raises(BoundsError, match="writes"):
        te.evaluate(func.outputs, {}, {n: 3})


def test_verdicts_agree_with_trying_every_index():
    rng, verdicts = random.Random(0), set()

    def term():
        c, d, k = rng.randint(-2, 2), rng.randint(1, 3), rng.randint(-1, 2)
        forms = [
            lambda i, j, n: i + c,
            lambda i, j, n: i + k * j + c,
            lambda i, j, n: (i + c) // d,
            lambda i, j, n: (i + j + c) % d,
            lambda i, j, n: n - i + c,
            lambda i, j, n: d * i - n + c,
        ]
        return rng.choice(forms)

    for _ in range(400):
        index, left, right, extra = term(), term(), term(), rng.randint(0, 2)
        test = rng.choice([lambda x, y: x < y, lambda x, y: x != y, lambda x, y: x == y, lambda x, y: True])

        def formula(i, j):
            cond = test(tir.as_expr(left(i, j, n)), tir.as_expr(right(i, j, n)))
            return te.if_then_else(cond, a[index(i, j, n)], 0.0)

        try:
            func = te.create_prim_func([a, te.compute((n + extra, 2), formula)])
            verdict = "checked" if "T.checked" in func.script() else "safe"
        except BoundsError:
            verdict = "wrong"
        verdicts.add(verdict)
        for size in range(0 if extra else 1, 7):
            points = itertools.product(range(size + extra), range(2), [size])
            outside = any(test(left(*p), right(*p)) and not 0 <= index(*p) < size for p in points)
            assert verdict != ("safe" if outside else "wrong")
    assert verdicts == {"safe", "wrong", "checked"}
