"""16-bit floats are held in float32 inside a kernel, and rounded by casts and stores."""

import numpy as np
import onnx
import pytest

import relax
from relax import op
from relax.dtypes import to_numpy
from tests.frontend_onnx import harness
from tests.llvm.reference import compiled


def test_squares_and_their_sums_may_leave_the_range_of_float16(target):
    data = np.random.default_rng(0).standard_normal((3, 70)).astype("float16")
    data[:, 3] = 700
    x, y = relax.var("x", ("n", 70), "float16"), relax.var("y", ("n", 70), "float16")
    results = [x / op.sqrt(op.sum(x * x, 1, keepdims=True)), op.nn.rms_norm(y * 100.0 + y, None)]
    unit, normed = compiled([x, y], results, target)(data, data)
    wide = data.astype("float64")
    np.testing.assert_allclose(unit, wide / np.linalg.norm(wide, axis=1, keepdims=True), 1e-3, 1e-7)
    np.testing.assert_allclose(normed, wide / np.sqrt((wide**2).mean(1, keepdims=True)), 1e-3, 1e-7)


def test_a_product_is_scaled_before_it_is_rounded(target):
    x, w = relax.var("x", (5, 64), "float16"), relax.var("w", (64, 16), "float16")
    model = compiled([x, w], x @ w / 1024.0, target)
    assert (model(np.full((5, 64), 64, "float16"), np.full((64, 16), 64, "float16")) == 256).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_casts_and_stores_round(target, dtype):
    data = np.random.default_rng(0).standard_normal(100).astype("float32")
    halves = data.astype(to_numpy(dtype))
    x, h = relax.var("x", (100,)), relax.var("h", (100,), dtype)
    model = compiled([x, h], [x.astype(dtype).astype("float32"), h * h - h], target)
    rounded, once = model(data, halves)
    wide = halves.astype("float32")
    np.testing.assert_array_equal(rounded, wide)
    np.testing.assert_array_equal(once, (wide * wide - wide).astype(halves.dtype))


def test_a_computed_value_equals_its_own_maximum(target):
    data = np.random.default_rng(0).standard_normal((9, 21)).astype("float16")
    x, y = relax.var("x", (9, 21), "float16"), relax.var("y", (9, 21), "float16")
    scaled = x * 0.3
    results = [op.equal(scaled, op.max(scaled, 1, keepdims=True)), op.argmax(y * 0.3, 0)]
    peaks, places = compiled([x, y], results, target)(data, data)
    np.testing.assert_array_equal(peaks, data == data.max(1, keepdims=True))
    np.testing.assert_array_equal(places, data.argmax(0))


@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_norm_is_finite_where_its_sum_is_not(name):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>
        g (float16[1,1,2] x, float16[2] w) => (y, total)
        {{ y, "", "", total = com.microsoft.{name}(x, x, w) }}""")
    normed, total = relax.compile(model)(np.float16([[[5e4, -5e4]]]), np.ones(2, "float16"))
    assert (normed.ravel().tolist(), total.ravel().tolist()) == ([1, -1], [np.inf, -np.inf])


def test_products_that_are_joined_do_not_overflow_before_their_scales():
    x, weights = relax.var("x", ("n", 8), "float16"), np.full((8, 8), 301, "float16")
    results = [x @ weights * 0.001, op.tanh(x @ -weights)]
    scaled, _ = relax.compile(relax.Function([x], results))(np.full((3, 8), 100, "float16"))
    np.testing.assert_allclose(scaled, 240.8, rtol=2e-3)


@pytest.mark.parametrize(("size", "alpha"), [(3000, 1e-8), (0.01, 1e5)])
def test_the_factors_of_gemm_are_not_rounded_to_16_bits(size, alpha):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float16[2, 2] x) => (y) {{ y = Gemm<alpha={alpha:e}, beta={alpha:e}>(x, x, x) }}""")
    found = relax.compile(model)(np.full((2, 2), size, "float16"))
    np.testing.assert_allclose(found, alpha * (2 * size**2 + size), rtol=2e-3)


OVERFLOWING = {
    "a norm over channels": """m = ReduceMean<axes=[1]>(x) d = Sub(x, m) p = Mul(d, d)
        v = ReduceMean<axes=[1]>(p) s = Sqrt(v) y = Div(d, s)""",
    "a square with two readers": "p = Mul(x, x) s = ReduceMean<axes=[0]>(p) y = Div(p, s)",
    "a product before a softmax": "t = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, t) y = Softmax(p)",
    "pooling in another layout": "p = Mul(x, x) s = AveragePool<kernel_shape=[3,3]>(p) y = Sqrt(s)",
    "a running sum": "p = Mul(x, x) a = Constant<value_int=1>() s = CumSum(p, a) y = Sqrt(s)",
    "a batch norm": "p = BatchNormalization(x, large, small, small, small) y = Mul(p, small)",
    "an exponent in float32": "p = Pow(x, two) s = GlobalAveragePool(p) y = Sqrt(s)",
}


@pytest.mark.parametrize("body", OVERFLOWING.values(), ids=OVERFLOWING)
def test_float16_does_not_overflow_between_nodes_as_in_onnx_runtime(body):
    weights = {
        "large": np.full(8, 30, "float16"),
        "small": np.full(8, 0.001, "float16"),
        "two": np.float32(2),
    }
    proto = harness.model("float16[n, 8, h, 8] x", "y", body, 17, **weights)
    data = (harness.floats(3, 8, 5, 8) * 300).astype("float16")
    assert np.isfinite(harness.agree(proto, data, rtol=2e-3, atol=1e-3)(data)).all()


def test_a_value_that_passes_between_kernels_equals_its_own_copies():
    data = np.random.default_rng(0).permutation(189).reshape(9, 21).astype("float16")
    x = relax.var("x", (9, 21), "float16")
    scaled = x * 0.3
    peaks, (best, _) = op.max(scaled, 0, keepdims=True), op.topk(op.flatten(scaled), 7)
    results = [op.equal(scaled, peaks), scaled >= op.min(best), peaks]
    is_peak, is_among_best, _ = relax.compile(relax.Function([x], results))(data)
    np.testing.assert_array_equal(is_peak, data == data.max(0))
    np.testing.assert_array_equal(is_among_best, data >= 182)
