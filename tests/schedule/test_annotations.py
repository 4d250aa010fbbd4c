"""Loops that are written by hand run as their annotations say, or the kernel is refused."""

import random
import re

import numpy as np
import pytest

import relax
from relax import sym, te, tir
from relax.errors import RelaxError, ScheduleWarning
from relax.script import from_source
from relax.script import tir as T
from relax.tir.loops import tells_apart
from tests.schedule.kernels import normal


def kernel(body, shape="(8, 20)"):
    head = f'@T.prim_func\ndef f(a: T.Buffer({shape}, "float32"), b: T.Buffer({shape}, "float32")):\n'
    return from_source(head + "".join(f"    {line}\n" for line in body.split("\n")))


@T.prim_func
def tiled(
    a: T.Buffer(("n", 9), "float32"), b: T.Buffer((9, 70), "float32"), c: T.Buffer(("n", 70), "float32")
):
    n = T.int64()
    for io in T.parallel(T.ceildiv(n, 3)):
        for jo, k, ii in T.grid(3, 9, 3):
            for ji in T.vectorized(32):
                if io * 3 + ii < n and jo * 32 + ji < 70:
                    if k == 0:
                        c[io * 3 + ii, jo * 32 + ji] = 0.0
                    c[io * 3 + ii, jo * 32 + ji] += a[io * 3 + ii, k] * b[k, jo * 32 + ji]


@pytest.mark.parametrize("target", ["llvm", "llvm -vector-bits=128"])
def test_a_tiled_product_has_threads_vectors_and_registers(target):
    model = relax.compile(tiled, target)
    for rows in (0, 1, 7):
        x, w = normal(rows, 9), normal(9, 70)
        np.testing.assert_allclose(model(x, w), x @ w, atol=1e-5)
    loops = model.exe.source("loops")
    assert "parallel" in loops and "lanes(" in loops and re.search(r"sums\[2, .*\] = fma", loops)


def test_a_parallel_loop_sees_the_loops_and_variables_around_it():
    func = kernel(
        "for j in range(20):\n b[0, j] = a[0, j]\nfor t in range(1, 8):\n s = b[t - 1, 0] * 2\n"
        " for j in T.parallel(20):\n  b[t, j] = s + a[t, j]"
    )
    x = normal(8, 20)
    expected = x.copy()
    for t in range(1, 8):
        expected[t] += 2 * expected[t - 1, 0]
    model = relax.compile(func)
    np.testing.assert_allclose(model(x), expected, rtol=1e-5)
    assert re.search(
        r"for t in range.*\n(        .*\n)*        for task\w* in parallel", model.exe.source("loops")
    )


def test_unrolled_copies_have_their_own_variables():
    func = kernel(
        "for i in T.unroll(8):\n for j in T.vectorized(20):\n"
        "  s = a[i, j]\n  if s < 0:\n   s = -s\n  b[i, j] = s"
    )
    model, x = relax.compile(func), normal(8, 20)
    np.testing.assert_array_equal(model(x), abs(x))
    assert "range(8)" not in model.exe.source("loops")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "for i in T.parallel(1, 8):\n b[i, 0] = b[i - 1, 0] + a[i, 0]",
            r"i = 0 writes b\[1, 0\], which i = 1 reads",
        ),
        ("for j in T.vectorized(20):\n b[0, j // 2] = a[0, j]", r"writes b\[0, 0\], which j = 1 writes too"),
        ("s = 0.0\nfor j in T.vectorized(20):\n s += a[0, j]\nb[0, 0] = s", "all assign the variable 's'"),
        ('for i in T.thread_binding(8, "threadIdx.x"):\n b[0, 0] = a[i, 0]', "cannot be T.thread_binding"),
        ('for i in T.thread_binding(8, "thread.x"):\n b[i, 0] = a[i, 0]', "one of blockIdx.x"),
    ],
)
def test_an_annotation_that_would_change_the_result(body, message):
    with pytest.raises(RelaxError, match=message):
        kernel(body)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "body",
    [
        "for v in T.parallel(4):\n for j in range(5):\n  b[0, j * 4 + v] = a[0, j]",
        "for f in T.parallel(160):\n b[f % 8, f // 8] = a[0, 0]",
        "for o in T.parallel(10):\n for v in T.vectorized(16):\n"
        "  b[(o * 16 + v) // 20, (o * 16 + v) % 20] = 1.0",
        "for i in T.parallel(8):\n b[i, 0] = 0.0\n for j in range(i):\n  b[i, j + 1] = b[i, j] + a[i, j]",
    ],
)
def test_independence_is_proved(body):
    assert "T.parallel" in kernel(body).script()


def test_a_loop_without_a_proof_runs_in_order_and_says_so():
    with pytest.warns(
        ScheduleWarning, match="runs in order: two of its iterations may use one element of 'b'"
    ):
        func = kernel("for i in T.vectorized(8):\n b[T.int64(a[i]) % 2] = a[i]", "(8,)")
    assert relax.compile(func)(np.arange(8, dtype="float32")).tolist() == [6, 7, 0, 0, 0, 0, 0, 0]


def test_bound_loops(emulator):
    func = kernel(
        'for i in T.thread_binding(8, "blockIdx.x"):\n row = T.alloc_buffer((20,), "float32")\n'
        ' for j in T.thread_binding(20, "threadIdx.x"):\n  row[j] = a[i, j]\n'
        ' for j in T.thread_binding(20, "threadIdx.x"):\n  b[i, j] = row[19 - j]'
    )
    x = normal(8, 20)
    for target in ("llvm", "numpy", emulator.target):
        np.testing.assert_array_equal((model := relax.compile(func, target))(x), x[:, ::-1])
    assert all(
        word in model.exe.source("source") for word in ("KERNEL(20)", "__syncthreads", "shared_memory")
    )


@pytest.mark.parametrize("target", ["llvm", "numpy"])
def test_lanes_run_in_lockstep(target):
    a = te.placeholder((16,), name="a")

    def write(b, out):
        with b.loop(4) as i, b.lanes(4) as lane:
            value = b.declare(a[i * 4 + lane])
            with b.when(value < 0):
                b.assign(value, 0.0)
            b.store(out, i * 4 + lane, value - tir.across_lanes("max", value))

    func = te.create_prim_func([a, *te.extern([((16,), "float32")], write)])
    rows = np.maximum(x := normal(16), 0).reshape(4, 4)
    for version in (func, from_source(func.script())):
        np.testing.assert_array_equal(
            relax.compile(version, target)(x), (rows - rows.max(1)[:, None]).ravel()
        )


def test_a_parallel_loop_that_shares_scratch_space_runs_in_order():
    a = te.placeholder((64,), name="a")

    def write(b, out):
        scratch = b.local((1,), "float32")
        with b.parallel([64]) as (i,):
            b.store(scratch, 0, a[i])
            b.store(out, i, scratch[0] * 2)

    model = relax.compile(te.create_prim_func([a, *te.extern([((64,), "float32")], write)]))
    np.testing.assert_array_equal(model(x := normal(64)), 2 * x)
    assert "parallel" not in model.exe.source("loops")


def test_plain_blocks_get_the_built_in_schedules_and_fusion():
    @T.prim_func
    def product(
        a: T.Buffer((24, 32), "float32"), b: T.Buffer((32, 48), "float32"), c: T.Buffer((24, 48), "float32")
    ):
        for k, j, i in T.grid(32, 48, 24):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    c[vi, vj] = 0.0
                c[vi, vj] += a[vi, vk] * b[vk, vj]

    def schedules(func):
        x, w, bb = relax.var("x", (24, 32)), relax.var("w", (32, 48)), relax.BlockBuilder()
        with bb.function("main", [x, w]):
            y = relax.call_tir(bb.add_func(func, "product"), [x, w], relax.TensorType((24, 48), "float32"))
            bb.emit_func_output(relax.nn.relu(y))
        model, arrays = relax.compile(bb.get()), (normal(24, 32), normal(32, 48))
        np.testing.assert_allclose(model(*arrays), np.maximum(np.matmul(*arrays), 0), atol=1e-4)
        return [entry["schedule"] for entry in model.exe.code.meta["kernels"]]

    sch = tir.Schedule(product)
    sch.parallel(sch.get_loops("product")[1])
    assert schedules(product) == ["contraction"]
    assert schedules(sch.mod["main"]) == ["user", "rows"]


def test_a_proof_of_independence_agrees_with_trying_all_iterations():
    rng, proofs = random.Random(0), 0
    for _ in range(300):
        v, w = (sym.Var(name, extent=rng.randint(2, 6)) for name in "vw")

        def index():
            linear = v * rng.choice([0, 1, 1, 2, 6, -4]) + w * rng.choice([0, 0, 1, 2, 6]) + rng.randrange(3)
            return rng.choice(
                [linear, linear, linear // 2, linear % 4, sym.minimum(linear, 4), v // 2, v % 2]
            )

        buffer, first = tir.Buffer((200, 200), "float32"), (index() + 50, index() + 50)
        places = [buffer[first], buffer[first[0] + rng.randrange(2), rng.choice([first[1], index() + 50])]]
        if tells_apart(places, v, {w}):
            proofs += 1
            met = [
                {tir.substitute(place, {v: i, w: j}) for place in places for j in range(w.extent)}
                for i in range(v.extent)
            ]
            assert sum(map(len, met)) == len(set().union(*met)), places
    assert proofs > 40
