"""What the steps of `tir.Schedule` make of a kernel, and what they refuse."""

import re

import ml_dtypes
import numpy as np
import pytest

import relax
from relax import te, tir
from relax.schedule import Trace
from relax.script import from_source
from tests.schedule.kernels import blur, dense, matmul, normal, softmax


def scheduled(formula, symbolic=False, **options):
    tensors, inputs, expected = formula(symbolic)
    return tir.Schedule(te.create_prim_func(tensors), **options), inputs, expected[-1]


def test_a_tiled_product_prints_as_script_that_runs():
    sch, inputs, expected = scheduled(dense, symbolic=True)
    i, j, k = sch.get_loops(sch.get_sblock("C"))
    (io, ii), (jo, ji) = sch.split(i, [None, 4]), sch.split(j, [None, 16])
    sch.reorder(jo, io, k, ii, ji)
    panel = sch.cache_read("C", "B", "global")
    sch.compute_at(panel, jo)
    sch.reverse_compute_at("D", io)
    sch.vectorize(sch.get_loops("D")[-1])
    sch.parallel(jo)
    sch.unroll(ii)
    sch.vectorize(ji)
    sch.decompose_reduction("C", k)
    text = sch.script()
    assert 'C = T.alloc_local((4, 16), "float32")' in text and re.search(r"B_global = .*\(n2, 16\)", text)
    saved = relax.ir.load_json(relax.ir.save_json(sch.mod))
    assert saved["main"].schedule == sch.trace.as_python()
    for source, target in ((saved, "llvm"), (saved, "numpy"), (from_source(text), "llvm")):
        np.testing.assert_allclose(relax.compile(source, target)(*inputs), expected, atol=1e-5)


def test_a_producer_computes_only_what_an_iteration_reads():
    sch, inputs, expected = scheduled(blur)
    rows, _ = sch.split(sch.get_loops("down")[0], [None, 4])
    sch.compute_inline("pad")
    sch.compute_at("across", rows)
    assert [sch.get(loop).extent for loop in sch.get_loops("across")] == [3, 6, 19]
    np.testing.assert_allclose(relax.compile(sch.mod)(*inputs), expected, atol=1e-5)


def test_threads_fill_shared_memory_together(emulator):
    sch = tir.Schedule(te.create_prim_func(matmul(te.var("n"), 20, 11)))
    local = sch.cache_write("C", 0, "local")
    i, j, k = sch.get_loops("C")
    (bi, ti, ii), (bj, tj), (ko, ki) = (
        sch.split(i, [None, 4, 2]),
        sch.split(j, [None, 8]),
        sch.split(k, [None, 4]),
    )
    sch.reorder(bi, bj, ti, tj, ko, ki, ii)
    for loop, axis in ((bi, "blockIdx.y"), (bj, "blockIdx.x"), (ti, "threadIdx.y"), (tj, "threadIdx.x")):
        sch.bind(loop, axis)
    sch.reverse_compute_at(local, tj)
    for operand in "AB":
        sch.compute_at(tile := sch.cache_read("C", operand, "shared"), ko)
        _, y, x = sch.split(sch.fuse(*sch.get_loops(tile)[-2:]), [None, 4, 8])
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
    x, w = normal(13, 11), normal(11, 20)
    for target in ("llvm", emulator.target):
        np.testing.assert_allclose((model := relax.compile(sch.mod, target))(x, w), x @ w, atol=1e-5)
    (phase,) = model.exe.code.meta["kernels"][0]["phases"]
    assert (phase["threads"], phase["shared"]) == (32, (8 * 4 + 4 * 8) * 4)


def narrow_product(first, second, sums, depth, instruction):
    a, b, k = te.placeholder((5, 14), first, "A"), te.placeholder((37, 14), second, "B"), te.reduce_axis(14)
    c = te.compute((5, 37), lambda i, j: te.sum(a[i, k].astype(sums) * b[j, k].astype(sums), axis=k), "C")
    sch = tir.Schedule(te.create_prim_func([a, b, c]))
    tile = (2, 2) if instruction.endswith("mmla") else (1, 16)
    (io, ii), (jo, ji), (ko, ki) = (
        sch.split(x, [None, n]) for x, n in zip(sch.get_loops("C"), (*tile, depth))
    )
    sch.reorder(io, jo, ko, ii, ji, ki)
    sch.tensorize(sch.fuse(ii, ji), instruction)
    return sch


@pytest.mark.parametrize(
    ("instruction", "types", "depth"),
    [
        ("vpdpbusd", ("int8", "uint8", "int32"), 4),
        ("sdot", ("int8", "int8", "int32"), 4),
        ("pmaddwd", ("int16", "int16", "int32"), 2),
        ("vdpbf16ps", ("bfloat16", "bfloat16", "float32"), 2),
        ("smmla", ("int8", "int8", "int32"), 8),
        ("bfmmla", ("bfloat16", "bfloat16", "float32"), 4),
        ("fma", ("float32", "float32", "float32"), 1),
    ],
)
def test_tensorize(instruction, types, depth):
    model = relax.compile(
        narrow_product(*types, depth, instruction).mod,
        "llvm" + " -vector-bits=128" * instruction.endswith("mmla"),
    )
    x, w = (
        np.random.default_rng(rows).integers(-128, 128, (rows, 14)).astype(getattr(ml_dtypes, dtype, dtype))
        for rows, dtype in zip((5, 37), types)
    )
    np.testing.assert_array_equal(model(x, w), x.astype("int64") @ w.astype("int64").T)
    assert f"{instruction}(" in model.exe.source("loops")


@pytest.mark.parametrize(
    ("depth", "name", "message"),
    [
        (4, "vpdpbusd", "products of uint8 and int8"),
        (2, "sdot", "sum over 4 terms"),
        (4, "dot", "It has: fma"),
    ],
)
def test_an_instruction_that_does_not_fit(depth, name, message):
    with pytest.raises(tir.ScheduleError, match=message):
        relax.compile(narrow_product("int8", "int8", "int32", depth, name).mod)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, i, k: s.parallel(k), "parallel: each iteration of the loop k reads .* 'total'; rfactor"),
        (lambda s, i, k: s.fuse(i, k), "only one runs over a reduction"),
        (lambda s, i, k: s.split(k, [4, 5]), "may not cover the 21 iterations"),
        (lambda s, i, k: s.split(k, [None, 0]), "positive integers"),
        (lambda s, i, k: s.unroll(i), "symbolic length n0"),
        (lambda s, i, k: s.reorder(i, s.get_loops("top")[0]), "do not stand inside each other"),
        (lambda s, i, k: s.compute_at("powers", i), "the block 'out' reads the block 'powers' too"),
        (lambda s, i, k: s.compute_inline("top"), "is a reduction"),
        (lambda s, i, k: s.compute_inline("out"), "is an output"),
        (lambda s, i, k: s.reverse_compute_at("out", k), "not finished until the loop k has ended"),
        (lambda s, i, k: s.cache_read("total", 1, "local"), "It reads 0: powers"),
        (lambda s, i, k: s.get_block("totl"), "total"),
        (lambda s, i, k: s.vectorize("total"), "needs a loop"),
    ],
)
def test_a_refused_step_changes_nothing(step, message):
    sch, _, _ = scheduled(softmax, symbolic=True)
    loops, before = sch.get_loops("total"), sch.script()
    with pytest.raises(tir.ScheduleError, match=message):
        step(sch, *loops)
    assert sch.script() == before


def test_steps_as_tvm_prints_them():
    sch, inputs, expected = scheduled(dense)
    root = sch.get_sblock(name="root", func_name="main")
    product, last = sch.get_child_blocks(root)
    assert [sch.get(block).name_hint for block in (product, *sch.get_output_blocks(root))] == ["C", "D"]
    i, j, k = sch.get_loops(block=product)
    jo, ji = sch.split(loop=j, factors=[None, 8], preserve_unit_iters=True, disable_predication=False)
    sch.reorder(k, ji)
    outer = sch.fuse(i, jo, preserve_unit_iters=True)
    copy = sch.cache_read(product, read_buffer_index=1, storage_scope="shared.dyn", consumer_blocks=[product])
    sch.compute_at(block=copy, loop=outer, preserve_unit_loops=True, index=-1)
    sch.reverse_compute_at(block=last, loop=outer, index=-1)
    sch.vectorize(ji)
    before, other = sch.script(), sch.copy()
    other.decompose_reduction("C", other.get_loops("C")[1])
    other.vectorize(other.get_loops("C_init")[-1])
    other.parallel(first := other.get_loops("C_update")[0])
    assert [block.name for block in other.get_child_blocks(first)] == ["B_shared.dyn", "C_init", "C", "D"]
    assert sch.script() == before != other.script()
    np.testing.assert_allclose(relax.compile(other.mod)(*inputs), expected, atol=1e-5)


def test_loops_are_found_as_a_script_wrote_them():
    func = from_source("""
@T.prim_func
def main(A: T.Buffer((6, 5), "float32"), B: T.Buffer((5, 9), "float32"), C: T.Buffer((1, 6, 9), "float32")):
    for j, u, k, i in T.grid(9, 1, 5, 6):
        with T.block("product"):
            vi, vj, vu, vk = T.axis.remap("SSRR", [i, j, u, k])
            with T.init():
                C[0, vi, vj] = T.float32(0)
            C[0, vi, vj] = C[0, vi, vj] + A[vi, vk + vu] * B[vk, vj]
""")
    sch, other = tir.Schedule(func), tir.Schedule(func)
    j, u, k, i = sch.get_loops("product")
    assert [loop.extent for loop in (j, u, k, i)] == [9, 1, 5, 6] and not sch.mod["main"].schedule
    sch.unroll(sch.fuse(u, k))
    sch.vectorize(i)
    sch.trace.apply_to_schedule(other)
    assert other.script() == sch.script() == tir.Schedule(from_source(sch.mod.script())).script()
    x, w = normal(6, 5), normal(5, 9)
    np.testing.assert_allclose(relax.compile(sch.mod)(x, w)[0], x @ w, atol=1e-5)


def test_a_reduction_over_one_term_still_has_its_loop():
    sch = tir.Schedule(te.create_prim_func(matmul(3, 20, 1)))
    _, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    sch.vectorize(sch.split(j, [None, tir.IntImm("int64", 8)])[1])
    x, w = normal(3, 1), normal(1, 20)
    np.testing.assert_allclose(relax.compile(sch.mod)(x, w), x @ w, atol=1e-6)


def test_partial_sums_are_combined_in_the_loop_that_finishes_them():
    sch = tir.Schedule(te.create_prim_func(matmul(te.var("n"), 7, 23)))
    _, j, k = sch.get_loops("C")
    _, lanes = sch.split(k, [None, 4])
    sch.rfactor(lanes, -1)
    sch.reverse_compute_at("C", j)
    sch.vectorize(lanes)
    assert 'C_rf = T.alloc_local((1, 1, 4), "float32")' in sch.script()
    x, w = normal(5, 23), normal(23, 7)
    np.testing.assert_allclose(relax.compile(sch.mod)(x, w), x @ w, atol=1e-5)


def test_a_loop_that_was_split_is_gone():
    sch, _, _ = scheduled(dense)
    sch.split(i := sch.get_loops("C")[0], [None, 2])
    with pytest.raises(tir.ScheduleError, match="was replaced by an earlier step"):
        sch.parallel(i)


def test_a_step_that_is_left_out_says_what_to_write():
    with pytest.raises(relax.errors.UnsupportedError, match="leaves out TVM's blockize; leave the step out"):
        scheduled(dense)[0].blockize(None)


def test_a_trace_replays_with_the_same_or_other_decisions():
    sch, _, _ = scheduled(dense, seed=1)
    j = sch.get_loops("C")[1]
    parts = sch.split(j, factors := sch.sample_perfect_tile(j, 3, max_innermost_factor=6))
    assert np.prod([sch.get(factor) for factor in factors]) == 36 and parts[-1].extent <= 6
    sch.split(sch.get_loops("D")[0], [None, sch.sample_categorical([2, 5], [0.5, 0.5])])
    texts = set()
    for seed, trace in enumerate([sch.trace, *[sch.trace.with_decisions({})] * 4]):
        other, _, _ = scheduled(dense, seed=seed)
        Trace.from_lines(trace.as_python()).apply_to_schedule(other)
        assert seed or other.script() == sch.script()
        texts.add(other.script())
    assert len(texts) > 2


@pytest.mark.parametrize(
    "line", ["show()", "split(l7, [None, 2])", "get_block(len('ab'))", "get_block(", "fuse(1)"]
)
def test_a_damaged_trace(line):
    with pytest.raises(tir.ScheduleError):
        Trace.from_lines([line]).apply_to_schedule(scheduled(dense)[0])


def test_a_scheduled_kernel_of_a_module_has_a_gradient_and_takes_weights():
    x, w, bb = relax.var("x", ("n", 6)), normal(6, 9), relax.BlockBuilder()
    kernel = bb.add_func(te.create_prim_func(matmul(te.var("rows"), 9, 6)), "product")
    bb.add_func(te.create_prim_func(matmul(2, 2, 2)), "other")
    with bb.function("main", [x]):
        with bb.dataflow():
            y = relax.call_tir(kernel, [x, relax.const(w)], relax.TensorType((x.shape[0], 9), "float32"))
            total = bb.emit_output(relax.sum(y))
        bb.emit_func_output(total)
    sch = tir.Schedule(bb.get())
    with pytest.raises(tir.ScheduleError, match="choose a kernel with work_on"):
        sch.get_block("C")
    sch.vectorize(sch.get_loops(sch.get_block("C", func_name="product"))[1])
    exe = relax.build(relax.transform.Gradient("main")(sch.mod))
    value, (gradient,) = relax.VirtualMachine(exe, relax.cpu())["main_adjoint"](data := normal(4, 6))
    np.testing.assert_allclose(value.numpy(), (data @ w).sum(), rtol=1e-4)
    np.testing.assert_allclose(gradient.numpy(), np.tile(w.sum(1), (4, 1)), atol=1e-5)
    assert "user" in [entry["schedule"] for entry in exe.code.meta["kernels"]]


def test_calling_a_built_kernel_as_in_tvm_says_what_to_write():
    with pytest.raises(relax.errors.UnsupportedError, match=r"out = relax.compile\(mod\['main'\]\)"):
        relax.build(scheduled(dense)[0].mod, "numpy")["main"]


def test_a_lone_kernel_solves_for_the_sizes_of_its_output():
    h, w = te.var("h"), te.var("w")
    a, b = te.placeholder((h + 2, 2 * w), name="a"), te.placeholder((h + 1,), name="b")
    out = te.compute((h, w), lambda i, j: a[i, 2 * j] + a[i + 2, 2 * j + 1] * b[i + 1])
    model, x, y = relax.compile(te.create_prim_func([a, b, out]), "numpy"), normal(7, 6), normal(6)
    np.testing.assert_allclose(model(x, y), x[:-2, ::2] + x[2:, 1::2] * y[1:, None], atol=1e-6)
    for wrong in (normal(7, 5), y), (normal(1, 6), normal(1)), (x, normal(5)):
        with pytest.raises(relax.errors.ShapeError):
            model(*wrong)
