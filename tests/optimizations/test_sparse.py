"""`CompressSparseWeights` and the product that it writes, against dense numpy."""

import numpy as np
import pytest

import relax
from relax import op, sym, transform
from relax.errors import BoundsError, PassError, ShapeError
from tests.llvm.conftest import machine  # noqa: F401 (a fixture)
from tests.llvm.reference import assert_close, conv2d, normal

N = sym.Var("n")
ALWAYS = transform.CompressSparseWeights(min_sparsity=0)


def pruned(inputs, outputs, zeros=0.9, block=1):
    is_kept = np.random.default_rng(block).random((inputs, outputs // block)) >= zeros
    return normal(inputs, outputs) * np.repeat(is_kept, block, axis=1)


def module(shape, body):
    x = relax.Var("x", relax.TensorType(shape, "float32"))
    return relax.IRModule({"main": relax.Function([x], body(x))})


def heights(mod):
    """The height of each sparse product's blocks."""
    calls = [x for x in relax.ir.post_order(mod["main"]) if getattr(x, "op_name", "") == "nn.sparse_dense"]
    return [call.args[1].shape[1] for call in calls]


def schedules(mod, target="llvm"):
    return [kernel["schedule"] for kernel in relax.build(mod, target).code.meta["kernels"]]


@pytest.mark.parametrize(("outputs", "block"), [(53, 1), (38, 2), (52, 4)])
def test_a_product_and_its_epilogue_are_one_kernel_at_any_number_of_rows(machine, outputs, block):  # noqa: F811
    w, bias = pruned(71, outputs, block=block), normal(outputs)
    w[:, :4] = 0
    mod = ALWAYS(module((N, 71), lambda x: op.nn.relu(op.matmul(x, relax.const(w)) + relax.const(bias))))
    assert heights(mod) == [block]
    exe = relax.build(mod, machine)
    assert [kernel["schedule"] for kernel in exe.code.meta["kernels"]] == ["sparse"]
    for rows in (0, 1, 5, 16, 33, 64, 150):
        x = normal(rows, 71)
        assert_close(relax.VirtualMachine(exe)["main"](x).numpy(), np.maximum(x @ w + bias, 0))


@pytest.mark.parametrize("target", ["numpy", "llvm"])
@pytest.mark.parametrize(
    ("shape", "ours", "theirs"),
    [
        ((24,), lambda x, w: op.matmul(x, w), lambda x, w: x @ w),
        ((24, 19), lambda x, w: op.matmul(op.permute_dims(x), w), lambda x, w: x.T @ w),
        ((19, 24), lambda x, w: op.permute_dims(op.matmul(x, w)), lambda x, w: (x @ w).T),
        ((3, 7, 24), lambda x, w: op.linear(x, op.permute_dims(w)) + x, lambda x, w: x @ w + x),
        (
            (9, 24),
            lambda x, w: op.permute_dims(op.reshape(op.matmul(x, w), (9, 4, 6)), (1, 0, 2)),
            lambda x, w: (x @ w).reshape(9, 4, 6).transpose(1, 0, 2),
        ),
        ((2, 24, 19), lambda x, w: op.matmul(w, x), lambda x, w: w @ x),
        ((5, 24, 3), lambda x, w: op.einsum([w, x], "ok,bkc->boc"), lambda x, w: w @ x),
    ],
    ids=["vector", "transposed data", "transposed result", "residual", "heads", "weights first", "einsum"],
)
def test_views_around_the_product(target, shape, ours, theirs):
    w, x = pruned(24, 24, 0.7, block=4), normal(*shape)
    mod = ALWAYS(module(shape, lambda x: ours(x, relax.const(w))))
    assert len(heights(mod)) == 1
    assert_close(relax.compile(mod, target)(x), theirs(x, w))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_convolution_between_two_others(stride):
    first, last, x = normal(20, 3, 3, 3), normal(12, 28, 3, 3), normal(2, 3, 9, 11)
    middle = pruned(20, 28).T.reshape(28, 20, 1, 1)

    def body(x):
        x = op.nn.relu(op.nn.conv2d(x, relax.const(first), padding=1))
        x = op.nn.relu(op.nn.conv2d(x, relax.const(middle), strides=stride))
        return op.nn.conv2d(x, relax.const(last))

    mod = module(x.shape, body)
    expected = conv2d(np.maximum(conv2d(np.maximum(conv2d(x, first, pad=1), 0), middle, stride), 0), last)
    sparse = transform.CompressSparseWeights(0.5)(mod)
    assert_close(relax.compile(sparse)(x), expected)
    assert schedules(sparse).count("sparse") == 1
    assert len(schedules(sparse)) <= len(schedules(mod))


@pytest.mark.parametrize(
    ("rows", "zeros", "block", "expected"),
    [
        (150, 0.9, 1, [1]),
        (N, 0.92, 1, [1]),
        (150, 0.6, 4, [4]),
        (150, 0.6, 1, []),
        (N, 0.8, 1, []),
        (1, 0.85, 1, []),
    ],
)
def test_the_cost_model_chooses(rows, zeros, block, expected):
    w = relax.const(pruned(600, 800, zeros, block))
    mod = module((rows, 600), lambda x: op.matmul(x, w))
    assert heights(transform.CompressSparseWeights()(mod)) == expected


def test_a_saved_file_shrinks(tmp_path):
    w, x = pruned(512, 512), normal(64, 512)
    mod = module((64, 512), lambda x: op.matmul(x, relax.const(w)))
    relax.compile(transform.CompressSparseWeights()(mod)).save(tmp_path / "sparse.rlx")
    assert (tmp_path / "sparse.rlx").stat().st_size < w.nbytes / 4
    assert_close(relax.load(tmp_path / "sparse.rlx")(x), x @ w)


@pytest.mark.parametrize("target", ["numpy", "llvm"])
def test_a_nan_reaches_only_the_outputs_that_weigh_it(target):
    w, x = pruned(30, 21, 0.7), normal(3, 30)
    x[1, 0] = np.nan
    found = relax.compile(ALWAYS(module((3, 30), lambda x: op.matmul(x, relax.const(w)))), target)(x)
    np.testing.assert_array_equal(np.isnan(found), np.outer([0, 1, 0], w[0]) != 0)


@pytest.mark.parametrize("target", ["numpy", "llvm"])
def test_a_matrix_of_zeros_alone(target):
    mod = ALWAYS(module((N, 8), lambda x: op.matmul(x, relax.const(np.zeros((8, 5), "float32")))))
    np.testing.assert_array_equal(relax.compile(mod, target)(normal(3, 8)), np.zeros((3, 5)))


@pytest.mark.parametrize("target", ["numpy", "llvm"])
@pytest.mark.parametrize(
    ("indices", "indptr"), [([0, 8], [0, 1, 2]), ([0, -1], [0, 1, 2]), ([0, 1], [0, 1, 3])]
)
def test_indices_out_of_range_are_refused(target, indices, indptr):
    constants = relax.const(normal(2, 1)), relax.const(indices), relax.const(indptr)
    with pytest.raises(BoundsError, match=r"sparse matrix|indptr"):
        relax.compile(module((3, 8), lambda x: op.nn.sparse_dense(x, *constants)), target)(normal(3, 8))


def test_a_share_above_one_is_refused():
    with pytest.raises(PassError, match="from 0 to 1"):
        transform.CompressSparseWeights(90)


def test_an_open_number_of_inputs_is_still_checked():
    w, x = pruned(24, 8), normal(3, 24)
    model = relax.compile(ALWAYS(module((3, N), lambda x: op.matmul(x, relax.const(w)))), "numpy")
    assert_close(model(x), x @ w)
    with pytest.raises(ShapeError, match="needs 24 input channels"):
        model(normal(3, 25))


def test_a_product_whose_transposed_data_overflows_the_cache_stays_dense():
    w = relax.const(pruned(60_000, 16, 0.93))
    assert not heights(transform.CompressSparseWeights()(module((64, 60_000), lambda x: op.matmul(x, w))))


def test_a_few_rows_in_each_turn_of_a_loop_stay_dense():
    w, x = relax.const(pruned(1024, 1024, 0.94)), relax.var("x", (N, 2, 1024))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.loop(lambda i: [op.matmul(x[i], w)], [], count=N)[0])
    assert not heights(transform.CompressSparseWeights()(builder.get()))
    assert heights(transform.CompressSparseWeights()(module((2, 1024), lambda x: op.matmul(x, w))))
