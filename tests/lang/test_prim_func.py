"""Hand-written kernels, against the same source run by Python on numpy arrays."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

import relax
from relax import te
from relax.errors import BoundsError, ExecutionError, ShapeError
from relax.script import from_source
from relax.script import tir as T

HEAD = '@T.prim_func\ndef f(a: T.Buffer(("n", 5), "float32"), out: T.Buffer(("n", 5), "float32")):\n'
IN_PYTHON = SimpleNamespace(
    grid=lambda *sizes: itertools.product(*map(range, sizes)),
    alloc_buffer=lambda shape: np.zeros(shape, "float32"),
    float32=np.float32,
    int32=np.int32,
    exp=np.exp,
)

FORMULAS = {
    "map": "for j, i in T.grid(5, n):\n    out[i, j] = a[i, 4 - j] * 2 + i",
    "branches": """
for i, j in T.grid(n, 5):
    if j > 0 and a[i, j - 1] > 0:
        out[i, j] = a[i, j - 1]
    elif j == 2:
        out[i, j] = 1
    else:
        out[i, j] = -a[i, j]""",
    "softmax in one nest": """
top = T.alloc_buffer((n,))
for i in range(n):
    top[i] = -1e30
    for j in range(5):
        top[i] = max(top[i], a[i, j])
    total = 0.0
    for j in range(5):
        out[i, j] = T.exp(a[i, j] - top[i])
        total += out[i, j]
    for j in range(5):
        out[i, j] /= total""",
    "reduction outermost": """
for i, j in T.grid(n, 5):
    out[i, j] = a[i, j]
for k, i, j in T.grid(3, n, 5):
    if k != j:
        out[i, j] = a[i, k] + out[i, j] + 1""",
    "triangle": """
for i, j in T.grid(n, 5):
    out[i, j] = 0
    for k in range(1, j + 1):
        out[i, j] -= a[i, k]""",
}
LOOPS = {
    "scan": """
for i in range(n):
    out[i, 0] = a[i, 0]
    for j in range(1, 5):
        out[i, j] = out[i, j - 1] + a[i, j]""",
    "carried across rows": """
last = T.alloc_buffer((5,))
for j in range(5):
    last[j] = 0
for i, j in T.grid(n, 5):
    last[j] += a[i, j]
    out[i, j] = last[j]""",
    "the first step of a reduction": """
total = T.alloc_buffer((n,))
first = T.alloc_buffer((n,))
for i in range(n):
    total[i] = 0
    for k in range(5):
        total[i] += a[i, k]
        if k == 0:
            first[i] = total[i]
for i, j in T.grid(n, 5):
    out[i, j] = total[i] - first[i]""",
    "part of the output": "for i in range(n):\n    out[i, 2] = a[i, 1]",
    "running value": "s = 1.0\nfor i, j in T.grid(n, 5):\n    s = s * 0.5 + a[i, j]\n    out[i, j] = s",
    "backwards, in steps": """
for i, j in T.grid(n, 5):
    out[i, j] = a[i, j]
for i in range(n):
    for j in range(4, 0, -2):
        out[i, j], out[i, j - 1] = out[i, j - 1], out[i, j]""",
    "insertion sort": """
for i, j in T.grid(n, 5):
    at = j
    while at > 0 and out[i, at - 1] > a[i, j]:
        out[i, at] = out[i, at - 1]
        at -= 1
    out[i, at] = a[i, j]""",
    "scatter": """
for i, j in T.grid(n, 5):
    out[i, j] = 0
for i, j in T.grid(n, 5):
    out[i, T.int32(abs(a[i, j]) * 7) % 5] += 1""",
    "a value read before its place changes": """
for i in range(n):
    out[i, 0] = a[i, 0]
    old = out[i, 0]
    for j in range(5):
        out[i, j] = a[i, j] * 3 + old""",
}


def parsed(body):
    return from_source(HEAD + "".join(f"    {line}\n" for line in body.strip().splitlines()))


def module_of(kernel, before=lambda x: x, after=lambda x: x):
    bb, x = relax.BlockBuilder(), relax.var("x", ("n", 5))
    with bb.function("main", [x]):
        with bb.dataflow():
            out = bb.emit_output(after(relax.call_tir(bb.add_func(kernel, "f"), before(x), x.ty)))
        bb.emit_func_output(out)
    return bb.get()


def in_python(body, data):
    out = np.zeros_like(data)
    exec(body, {"T": IN_PYTHON, "a": data, "out": out, "n": len(data)})
    return out


def has_loops(kernel):
    return any(isinstance(stage, te.Written) for stage in te.stages(kernel.outputs))


@pytest.mark.parametrize("name", [*FORMULAS, *LOOPS])
def test_a_kernel_means_what_python_means(load, name):
    body = (FORMULAS | LOOPS)[name]
    kernel = parsed(body)
    assert has_loops(kernel) == (name in LOOPS)
    run = load(module_of(kernel))["main"]
    for rows in (0, 1, 7):
        data = np.random.default_rng(rows).standard_normal((rows, 5), "float32")
        np.testing.assert_allclose(run(data).numpy(), in_python(body, data), rtol=1e-5, atol=1e-6)


def test_random_loop_nests_mean_what_python_means():
    rng, kinds = random.Random(0), set()
    data = np.random.default_rng(0).integers(-3, 4, (5, 5)).astype("float32")

    def place(names, indices):
        name = rng.choice(names)
        usual = indices[:2] if len(indices) > 1 else indices * 2
        chosen = usual if rng.random() < 0.8 else [rng.choice([*indices, "0"]) for _ in range(2)]
        return f"{name}[{chosen[0]}]" if name == "row" else f"{name}[{', '.join(chosen)}]"

    def statements(indices):
        for _ in range(rng.randint(1, 2)):
            anything = ["a", "a", "out", "row"]
            if (len(indices) < 3 and rng.random() < (0.9, 0.7, 0.3)[len(indices)]) or not indices:
                index = "ijk"[len(indices)]
                yield f"for {index} in range(5):"
                yield from (f"    {line}" for line in statements([*indices, index]))
            elif rng.random() < 0.15:
                yield f"if {rng.choice([f'{indices[-1]} == 0', f'{place(anything, indices)} > 0'])}:"
                yield from (f"    {line}" for line in statements(indices))
            else:
                target = place(["out", "out", "row"] if len(indices) > 1 else ["row"], indices)
                yield f"{target} {rng.choice(['=', '+=', '+=', '-='])} {place(anything, indices)} + 1"

    start = "row = T.alloc_buffer((5,))\nfor i in range(5):\n    row[i] = i\n"
    start += "for i, j in T.grid(5, 5):\n    out[i, j] = j\n"
    for _ in range(200):
        body = start + "\n".join(statements([])) + "\nfor i, j in T.grid(5, 5):\n    out[i, j] += row[j]"
        kernel = from_source(
            HEAD.replace('"n"', "5") + "".join(f"    {line}\n" for line in body.splitlines())
        )
        kinds.add(has_loops(kernel))
        if not has_loops(kernel) or rng.random() < 0.2:
            (result,) = te.evaluate(kernel.outputs, {kernel.inputs[0]: data})
            np.testing.assert_allclose(result, in_python(body, data), rtol=1e-4, err_msg=body)
    assert kinds == {True, False}


def test_blocks_become_the_formula_that_te_would_give():
    @T.prim_func
    def matmul(x: T.handle, y: T.handle, z: T.handle):
        n, m = T.int64(), T.int64()
        a = T.match_buffer(x, (n, m), "float32")
        b = T.match_buffer(y, (m, T.int64(4)))
        c = T.match_buffer(z, (n, 4), dtype="float32")
        for i, j, k in T.grid(n, 4, m):
            with T.block("matmul"):
                vi, vj = T.axis.remap("SS", [i, j])
                vk = T.axis.reduce(m, k)
                T.reads(a[vi, 0:m], b[vk, vj])
                T.writes(c[vi, vj])
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] = c[vi, vj] + a[vi, vk] * b[vk, vj]

    n, m = te.var("n"), te.var("m")
    a, b, k = te.placeholder((n, m)), te.placeholder((m, 4)), te.reduce_axis((0, m))
    c = te.compute((n, 4), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
    relax.ir.assert_structural_equal(matmul, te.create_prim_func([a, b, c]))


def test_a_hand_written_kernel_is_fused_with_its_neighbours():
    mod = module_of(parsed(FORMULAS["map"]), relax.exp, relax.nn.relu)
    assert len(relax.build(mod, "llvm").steps()) == 1


def test_checks_in_a_kernel_fail_the_run(load):
    body = """
assert n < 4, "too many rows"
for i, j in T.grid(n, 5):
    assert a[i, j] >= 0, "a value is negative"
    out[i, T.int32(a[i, j])] = 1"""
    run = load(module_of(parsed(body)))["main"]
    assert run(np.float32([[0, 1, 2, 3, 4]])).numpy().tolist() == [[1] * 5]
    with pytest.raises(ShapeError, match="too many rows"):
        run(np.zeros((4, 5), "f"))
    with pytest.raises(ExecutionError, match="a value is negative"):
        run(np.full((1, 5), -0.5, "f"))
    with pytest.raises(BoundsError, match="writes 'out' in dimension 1"):
        run(np.full((1, 5), 5, "f"))
