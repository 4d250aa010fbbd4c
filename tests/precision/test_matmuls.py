"""`precision=` on matmuls, attention and tables, against numpy."""

import ml_dtypes
import numpy as np
import pytest

import relax
from relax import formats, op, transform
from tests.precision.networks import calls, error, forms, matrix, module, normal, perceptron, weight_bytes

PERCEPTRON = module(perceptron, x=("n", 96))
BATCHES = [{"x": normal(64, 96, seed=seed)} for seed in range(3)]


@pytest.mark.parametrize("target", ["llvm", pytest.param("numpy", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("precision", "calibration", "limit"),
    [
        ("float16", None, 8e-4),
        ("bfloat16", None, 7e-3),
        ("int8", None, 0.025),
        ("int8", BATCHES, 0.03),
        ("int4", None, 0.14),
        pytest.param("int4", BATCHES, 0.14, marks=pytest.mark.slow),
    ],
)
def test_each_precision_loses_what_its_bits_explain(target, precision, calibration, limit):
    model = relax.compile(PERCEPTRON, target, precision=precision, calibration=calibration)
    x = normal(33, 96, seed=9)
    assert limit / 6 < error(model(x), perceptron(x)) < limit
    assert error(model(x[:1]), perceptron(x[:1])) < 2 * limit
    assert model(x[:0]).shape == (0, 37)


def test_bfloat16_rounds_the_operands_and_not_the_sum():
    x, weight = normal(5, 300), matrix(300, 19)
    a, b = (array.astype(ml_dtypes.bfloat16).astype(float) for array in (x, weight))
    model = relax.compile(module(lambda x: x @ weight + 1000, x=x.shape), "numpy", precision="bfloat16")
    np.testing.assert_allclose(model(x), a @ b + 1000, rtol=1e-6)


def test_without_the_instruction_only_weights_are_rounded():
    found = calls(PERCEPTRON, "bfloat16", target="llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2")
    operands = {tuple(arg.dtype for arg in call.args) for call in found if call.op_name == "matmul"}
    assert operands == {("float32", "bfloat16")}


def test_attention_is_given_16_bits_straight_from_its_projection():
    def attention(x):
        heads = (op.reshape(x @ matrix(32, 32, seed), [1, -1, 2, 16]) for seed in range(3))
        return op.reshape(op.nn.attention(*heads), [-1, 32]) @ matrix(32, 32) + x

    found = calls(module(attention, x=("n", 32)), "bfloat16", target="numpy")
    assert [call.shape[-1] for call in found if call.op_name == "astype"] == [32, 96]
    assert found[-1].dtype == "float32"


@pytest.mark.slow
def test_weights_shrink_and_a_saved_model_keeps_them(tmp_path):
    mod = module(lambda x: x @ matrix(256, 512) @ matrix(512, 256) @ matrix(256, 64), x=("n", 256))
    models = [relax.compile(mod, precision=precision) for precision in (None, "float16", "int8", "int4")]
    wide, *narrow = map(weight_bytes, models)
    assert [size / wide for size in narrow] == pytest.approx([16 / 32, 8 / 32, 4.8 / 32], rel=0.1)
    models[-1].save(tmp_path / "small.rlx")
    x = normal(3, 256)
    np.testing.assert_array_equal(relax.load(tmp_path / "small.rlx")(x), models[-1](x))


def test_a_row_does_not_depend_on_the_others_and_nan_stays_visible():
    model, x = relax.compile(PERCEPTRON, precision="int8"), normal(3, 96)
    spoiled = x * np.float32([[1], [1e6], [1]])
    spoiled[2, 5] = np.nan
    assert (model(spoiled)[0] == model(x)[0]).all()
    assert np.isnan(model(spoiled)[2]).all()


def test_outliers_coarsen_only_their_own_block_or_channel():
    """Two channels are a thousand times as large as the rest, and their weights as much smaller."""
    sizes = np.ones(1024, "float32")
    sizes[[3, 17]] = 1000
    weight, x = matrix(1024, 40) / sizes[:, None], normal(50, 1024) * sizes
    mod, one_step = module(lambda x: x @ weight, x=("n", 1024)), np.abs(x).max() / 127
    assert error((np.rint(x / one_step) * one_step) @ weight, x @ weight) > 0.9
    assert error(relax.compile(mod, precision="int8")(x), x @ weight) < 0.4
    batches = ({"x": normal(200, 1024, seed=seed) * sizes} for seed in (1, 2))
    assert error(relax.compile(mod, precision="int8", calibration=batches)(x), x @ weight) < 0.07


def test_rows_of_very_different_sizes_keep_scales_of_their_own_in_spite_of_calibration():
    uneven = {"x": normal(64, 96) * np.float32(10) ** np.linspace(-2, 2, 64, dtype="f")[::-1, None]}
    even = {"x": np.random.default_rng(0).random((200, 96), "float32")}
    assert forms(PERCEPTRON, "int8", calibration=[even])["matmul#0"] == "int8, calibrated"
    assert "a scale for each" in forms(PERCEPTRON, "int8", calibration=[uneven])["matmul#0"]


@pytest.mark.parametrize(
    ("precision", "factor"),
    [("float16", 1e7), ("float16", 1e-8), ("bfloat16", np.inf), ("int8", np.nan), ("int4", np.inf)],
)
def test_weights_beyond_the_range_stay_wide(precision, factor):
    weight, x = matrix(64, 64) * np.float32(factor), normal(2, 64)
    model = relax.compile(module(lambda x: x @ weight, x=x.shape), "numpy", precision=precision)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(model(x), x @ weight, rtol=1e-3)


@pytest.mark.parametrize("factor", [1e7, 1e-8])
def test_weights_whose_block_scales_would_not_fit_take_8_bits(factor):
    weight, x = matrix(64, 64) * np.float32(factor), normal(2, 64)
    model = relax.compile(module(lambda x: x @ weight, x=x.shape), "numpy", precision="int4")
    assert error(model(x), x @ weight) < 0.02


@pytest.mark.parametrize("precision", relax.driver.PRECISIONS)
def test_positions_times_frequencies_stay_exact(precision):
    frequencies, positions = normal(1, 16), np.arange(4000, 4009, dtype="float32")[:, None]
    model = relax.compile(module(lambda x: x @ frequencies, x=("n", 1)), "numpy", precision=precision)
    np.testing.assert_array_equal(model(positions), positions * frequencies)


def test_a_tied_table_is_kept_once_in_8_bits_and_a_table_of_cosines_wide():
    table, cosines, ids = normal(101, 70), np.cos(normal(101, 70)), relax.var("ids", ("n",), "int64")
    hidden = op.take(relax.const(table), ids, 0) @ matrix(70, 70) * op.take(relax.const(cosines), ids, 0)
    mod = relax.IRModule.from_expr(hidden @ table.T.copy())
    assert forms(mod, "int4") == {"take#0": "q8_0", "matmul#0": "q4_0", "matmul#1": "q8_0"}
    found = calls(mod, "int8")
    assert found[-1].args[1] is next(call for call in found if call.op_name == "nn.packed_take").args[0]
    model, given = relax.compile(mod, precision="int4"), np.array([100, -1, 0, 7])
    assert error(model(given), table[given] @ matrix(70, 70) * cosines[given] @ table.T) < 0.12
    with pytest.raises(IndexError):
        model(np.array([101]))


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_table_of_ids_stays_exact(precision):
    table, ids = np.arange(6400, dtype="float32").reshape(100, 64), relax.var("ids", ("n",), "int64")
    mod = relax.IRModule.from_expr(op.take(relax.const(table), ids, 0).astype("int64"))
    np.testing.assert_array_equal(relax.compile(mod, precision=precision)([99, 7]), table[[99, 7]])


def test_the_search_beats_plain_rounding_and_most_where_it_matters():
    rows, q4_0 = normal(64, 256), formats.get_format("q4_0")
    large = np.where(np.arange(256) % 32 == 0, 30.0, 1.0)

    def loss(packed, magnitudes):
        return np.square((q4_0.decode_array(packed) - rows) * magnitudes).sum()

    assert loss(relax.formats.searched_q4_0(rows, np.ones(256)), 1) < 0.92 * loss(q4_0.encode(rows), 1)
    assert loss(relax.formats.searched_q4_0(rows, large), large) < 0.5 * loss(q4_0.encode(rows), large)


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "int8"), ("float64", "bfloat16")])
def test_inputs_and_outputs_keep_their_types(dtype, precision):
    x, weight = normal(3, 64).astype(dtype), matrix(64, 9).astype(dtype)
    mod = relax.IRModule.from_expr(op.linear(relax.var("x", ("n", 64), dtype), relax.const(weight.T)))
    found = relax.compile(mod, precision=precision)(x)
    assert found.dtype == dtype
    assert 1e-3 < error(found.astype("float32"), x.astype(float) @ weight) < 0.02


@pytest.mark.slow
def test_layers_in_a_branch_are_narrow_too():
    x, flag = relax.var("x", ("n", 96)), relax.var("flag", (), "bool")
    mod = relax.IRModule.from_expr(
        relax.Function([x, flag], relax.If(flag, perceptron(x), x @ matrix(96, 37)))
    )
    model = relax.compile(mod, precision="int8", calibration=[BATCHES[0] | {"flag": np.True_}])
    given = normal(9, 96)
    assert 1e-3 < error(model(given, np.True_), perceptron(given)) < 0.03
    assert 1e-3 < error(model(given, np.False_), given @ matrix(96, 37)) < 0.03


def test_weights_that_are_narrow_already_get_narrow_activations():
    found = calls(transform.QuantizeWeights(4)(PERCEPTRON), "int8")
    assert [call.attrs.data_block for call in found if call.op_name == "nn.matmul_nbits"] == [32, 32]


@pytest.mark.slow
def test_precision_goes_with_specialize_and_with_state():
    x, h = relax.var("x", ("n", 96)), relax.var("h", (96,))
    mod = relax.IRModule.from_expr(relax.Function([x, h], relax.Tuple([perceptron(x + h), h + 0.25])))
    options = {"state": {"h": "output1"}, "specialize": [{"n": 2}], "calibration": BATCHES}
    model, given = relax.compile(mod, precision="int8", **options), normal(2, 96)
    for step in range(2):
        assert 1e-3 < error(model(given), perceptron(given + step / 4)) < 0.05


@pytest.mark.parametrize(
    ("subscripts", "shape", "weight", "is_narrow"),
    [
        ("bsd,dhk->bhsk", (2, 5, 40), (40, 3, 7), True),
        ("bshk,khd->dbs", (2, 5, 6, 7), (7, 6, 9), True),
        ("bhd,hdk->bhk", (2, 3, 40), (3, 40, 7), False),
        ("bd,dk->b", (2, 40), (40, 7), False),
    ],
)
def test_einsums_that_are_matmuls(subscripts, shape, weight, is_narrow):
    x, weight = normal(*shape), normal(*weight)
    mod = module(lambda x: op.einsum([x, relax.const(weight)], subscripts), x=("n", *shape[1:]))
    loss = error(relax.compile(mod, "numpy", precision="int8")(x), np.einsum(subscripts, x, weight))
    assert 1e-3 < loss < 0.02 if is_narrow else loss < 1e-6


@pytest.mark.parametrize(
    ("product", "shape"), [(lambda x, w: w.T @ x, (2, 40, 5)), (lambda x, w: x @ w[None, None], (5, 40))]
)
def test_a_matrix_that_comes_first_or_has_leading_ones(product, shape):
    x, weight = normal(*shape), matrix(40, 9)
    model = relax.compile(module(lambda x: product(x, weight), x=shape), "numpy", precision="int8")
    assert 1e-3 < error(model(x), product(x, weight)) < 0.02


def test_a_depth_that_is_a_symbol():
    mod, x = module(perceptron, x=("n", "features")), normal(5, 96)
    assert error(relax.compile(mod, "numpy", precision="int4", calibration=BATCHES)(x), perceptron(x)) < 0.2
