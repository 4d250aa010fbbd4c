"""Kinds of fault that users have met in other compilers. One compilation serves all of a test's inputs."""

import numpy as np
import pytest

import relax
from tests.frontend_onnx.conformance import assert_same
from tests.frontend_onnx.harness import INT64_MAX, agree, f32, floats, ints, model, reference

SPECIAL = f32([np.nan, np.inf, -np.inf, 0.0, -0.0, -2.5, 7.0])


def test_backward_slices():
    proto = model(
        "float[r, c] x",
        "all, sparse, middle, before_start",
        """all = Slice(x, last, far, axis, last)
           sparse = Slice(x, m2, zero, last, m3)
           middle = Slice(x, last, three, axis, last)
           before_start = Slice(x, m3, far, axis, last)""",
        last=ints(-1), m2=ints(-2), m3=ints(-3), far=ints(-INT64_MAX - 1),
        zero=ints(0), axis=ints(1), three=ints(3),
    )  # fmt: skip
    agree(proto, *(floats(2, columns) for columns in (0, 1, 2, 4, 11)))


def test_slice_ends_beyond_the_size_are_clamped():
    proto = model(
        "float[n, 2] x",
        "gaps, odd, head",
        """later = Slice(x, one, far) earlier = Slice(x, zero, last) gaps = Sub(later, earlier)
           odd = Slice(x, one, far, zero, two) head = Slice(x, zero, six)""",
        zero=ints(0), one=ints(1), two=ints(2), six=ints(6), last=ints(-1), far=ints(INT64_MAX),
    )  # fmt: skip
    agree(proto, *(floats(n, 2) for n in (0, 1, 2, 7, 12)))


def test_zero_in_a_reshape_copies_unless_allowed():
    proto = model(
        "float[n, 3, 2] x, float[5, m] empty",
        "y, z",
        "a = Reshape(x, copy) b = Reshape(w, copy) y = Mul(a, b) z = Reshape<allowzero=1>(empty, literal)",
        copy=ints(0, -1), literal=ints(0, 5), w=floats(1, 2, 3),
    )  # fmt: skip
    agree(proto, (floats(1, 3, 2), floats(5, 0)), (floats(4, 3, 2), floats(5, 0)))


def test_scalars_are_not_vectors():
    proto = model(
        "float[n, 2] x, float k, int64 i",
        "row, rows, total, boxed, count",
        """row = Gather(x, i) listed = Unsqueeze(i, zero) rows = Gather(x, listed)
           sum = ReduceSum<keepdims=0>(x) total = Mul(sum, k) boxed = Unsqueeze(total, zero)
           size = Size(x) count = Cast<to=1>(size)""",
        zero=ints(0),
    )
    agree(proto, (floats(1, 2), f32(2), 0), (floats(5, 2), f32(-1), -2))


def test_the_first_step_has_an_empty_cache():
    proto = model(
        "float[b, 3, p, 8] past, float[b, 3, s, 8] new, float[b, 3, s, 8] q",
        "cache, y",
        """cache = Concat<axis=2>(past, new) keys = Transpose<perm=[0, 1, 3, 2]>(cache)
           scores = MatMul(q, keys) weights = Softmax(scores) y = MatMul(weights, cache)""",
    )
    sizes = ((1, 0, 5), (2, 5, 1), (1, 0, 1))
    agree(proto, *((floats(b, 3, p, 8), floats(b, 3, s, 8), floats(b, 3, s, 8, seed=1)) for b, p, s in sizes))


def test_nan_passes_through_relu_max_min_and_clip():
    proto = model(
        "float[n] a, float[n] b",
        "relu, most, least, clipped",
        "relu = Relu(a) most = Max(a, b) least = Min(a, b) clipped = Clip(a, low, high)",
        low=f32(-1), high=f32(4),
    )  # fmt: skip
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    expected = np.maximum(a, 0), np.maximum(a, b), np.minimum(a, b), np.clip(a, -1, 4)
    np.testing.assert_array_equal(relax.compile(proto)(a, b), expected)


@pytest.mark.parametrize("folded", [False, True])
def test_integer_division_keeps_its_signs_and_all_its_bits(folded):
    a, b = ints(17, -17, 17, -17, -15, 2**61 + 11), ints(5, 5, -5, -5, 5, 7)
    body = "q = Div(a, b) m = Mod(a, b) r = Mod<fmod=1>(a, b) e = Div(a, eight)"
    inputs, weights = ("", {"a": a, "b": b}) if folded else ("int64[6] a, int64[6] b", {})
    results = relax.compile(model(inputs, "q, m, r, e", body, eight=np.int64(8), **weights))(
        *([] if folded else [a, b])
    )
    expected = np.sign(a * np.sign(b)) * (abs(a) // abs(b)), a % b, np.fmod(a, b), np.sign(a) * (abs(a) // 8)
    np.testing.assert_array_equal(results, expected)


@pytest.mark.parametrize(
    "call",
    [
        "LayerNormalization(x, g)",
        "InstanceNormalization(x, c, z)",
        "GroupNormalization<num_groups=3>(x, c, z)",
    ],
)
def test_norms_with_a_large_mean_and_a_small_variance(call):
    proto = model("float[n, 3, 8] x", "y", f"y = {call}", 21, g=f32([1] * 8), c=f32([1] * 3), z=f32([0] * 3))
    x = f32(8192 + np.random.default_rng(0).integers(-4, 5, (2, 3, 8)) / 8)
    centred = x - x.mean(-1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(relax.compile(proto)(x), expected, 1e-4, 1e-5)


def test_fully_masked_rows():
    proto = model(
        "float[s, 8] q, float[t, 8] k, bool[s, t] seen",
        "zeroed, uniform",
        """keys = Transpose(k) scores = MatMul(q, keys)
           bias = Where(seen, zero, hidden) biased = Add(scores, bias) p = Softmax(biased)
           lost = IsNaN(p) kept = Where(lost, zero, p) zeroed = MatMul(kept, k)
           floored = Where(seen, scores, lowest) u = Softmax(floored) uniform = MatMul(u, k)""",
        zero=f32(0), hidden=f32(-np.inf), lowest=np.finfo(np.float32).min,
    )  # fmt: skip
    agree(
        proto,
        *((floats(s, 8), floats(t, 8, seed=1), np.tri(s, t, -1, bool)) for s, t in ((1, 1), (4, 6), (19, 3))),
    )


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
def test_the_odd_element_of_same_padding(side):
    window = f'<kernel_shape=[3, 2], strides=[2, 3], auto_pad="{side}">'
    body = f"c = Conv{window}(x, w) m = MaxPool{window}(x) a = AveragePool{window}(x)"
    agree(
        model("float[1, 2, h, v] x", "c, m, a", body, w=floats(3, 2, 3, 2)),
        floats(1, 2, 6, 7),
        floats(1, 2, 5, 8),
    )


def test_resize_uses_the_given_scale_and_modes():
    proto = model(
        "float[n, 2, h, 3] x",
        "a, b, c, d",
        """a = Resize<mode="linear">(x, "", scales)
           b = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", scales)
           front = Shape<end=2>(x) large = Concat<axis=0>(front, more)
           thin = Concat<axis=0>(front, less)
           c = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", large)
           d = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", thin)""",
        scales=f32([1, 1, 1.7, 1.375]), more=ints(9, 4), less=ints(1, 5),
    )  # fmt: skip
    agree(proto, floats(1, 2, 5, 3), floats(3, 2, 10, 3))


@pytest.mark.parametrize(("dtype", "opset"), [("uint8", 18), ("int8", 18), ("uint8", 10)])
def test_interpolated_bytes_are_cut_towards_zero(dtype, opset):
    body = f'y = Resize<mode="linear">(x, {"" if opset < 11 else ", "} scales)'
    proto = model(f"{dtype}[n, 2, h, 3] x", "y", body, opset, scales=f32([1, 1, 2, 4]))
    agree(proto, np.random.default_rng(0).integers(256, size=(2, 2, 5, 3)).astype(dtype))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resize_to_sizes_from_data_keeps_a_nan_in_its_own_image(mode):
    proto = model("float[n, c, 4, 4] x, int64[4] sizes", "y", f'y = Resize<mode="{mode}">(x, "", "", sizes)')
    x = floats(3, 3, 4, 4)
    x[1, 1] = np.nan
    agree(proto, (x, ints(3, 3, 7, 5)))


@pytest.mark.parametrize(
    "mode", ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
)
def test_the_nearest_pixel_at_whole_factors(mode):
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    call = 'Resize<coordinate_transformation_mode="%s", nearest_mode="%s">(x, "", scales)'
    body = " ".join(f"{rounding} = {call % (mode, rounding)}" for rounding in roundings)
    proto = model("float[1, 1, h, 3] x", ", ".join(roundings), body, 19, scales=f32([1, 1, 2, 4]))
    x = floats(1, 1, 5, 3)
    assert_same(relax.compile(proto, "numpy")(x), reference(proto).run(None, {"x": x}), 0, 0)


def test_integers_shrink_by_a_fraction():
    agree(model("int32[n] x", "y", "y = Shrink<bias=1.5, lambd=1.5>(x)"), np.arange(-4, 5, dtype=np.int32))


def test_softmax_flattens_before_opset_13():
    body = "a = Softmax(x) b = LogSoftmax<axis=2>(x) c = Hardmax(x)"
    agree(model("float[n, 2, 3, 2] x", "a, b, c", body, 11), floats(1, 2, 3, 2), floats(3, 2, 3, 2))


def test_empty_names_are_omitted_inputs_and_outputs():
    proto = model(
        "float[n, 5] x",
        "capped, padded, thinned, normal, spread",
        """capped = Clip(x, "", cap) padded = Pad(x, pads, "", last)
           thinned = Slice(x, zero, far, "", three)
           normal, "", spread = LayerNormalization(x, g, "")""",
        cap=f32(0.5), pads=ints(2, 1), last=ints(-1), zero=ints(0),
        far=ints(INT64_MAX), three=ints(3), g=floats(5),
    )  # fmt: skip
    agree(proto, floats(1, 5), floats(7, 5))


def test_initialisers_among_the_inputs_stay_constants():
    proto = model(
        "float[4, 3] w, float[n, 2, 2] x, int64[2] rows, float[3] b, float[1] spare",
        "y",
        "flat = Reshape(x, rows) y = Gemm<alpha=0.25, beta=3.0>(flat, w, b)",
        8, w=floats(4, 3), rows=ints(-1, 4), b=floats(3), spare=floats(1),
    )  # fmt: skip
    assert [spec.name for spec in agree(proto, floats(1, 2, 2), floats(5, 2, 2)).inputs] == ["x"]


@pytest.mark.parametrize("open_size", ["?", '""', "-1"])
def test_sizes_without_a_name_are_open_and_independent(open_size):
    inputs = f"float[{open_size}, {open_size}] a, float[{open_size}, 2] b"
    proto = model(inputs, "t, y", "t = Transpose(a) s = ReduceSum(a) y = Mul(b, s)")
    agree(proto, (floats(2, 3), floats(4, 2)), (floats(5, 1), floats(1, 2)))


def test_a_symbol_turns_out_to_be_one_in_a_broadcast():
    proto = model(
        "float[n, 2] a, float[m, 2] b", "y, z", "d = Sub(a, b) y = Relu(d) s = Shape(b) z = Expand(a, s)"
    )
    sizes = ((4, 4), (1, 4), (4, 1), (1, 1), (1, 0))
    compiled = agree(proto, *((floats(n, 2), floats(m, 2, seed=1)) for n, m in sizes))
    with pytest.raises(relax.errors.ShapeError, match="broadcast"):
        compiled(floats(2, 2), floats(3, 2))


def test_positions_masks_and_scales_from_symbolic_sizes():
    proto = model(
        "float[s, d] x",
        "y, places",
        """sizes = Shape(x) length = Gather(sizes, i0) depth = Gather(sizes, i1)
           places = Range(i0, length, i1)
           rows = Unsqueeze(places, one) seen = GreaterOrEqual(rows, places)
           real = Cast<to=1>(depth) root = Sqrt(real) keys = Transpose(x) raw = MatMul(x, keys)
           scores = Div(raw, root) masked = Where(seen, scores, hidden) p = Softmax(masked)
           y = MatMul(p, x)""",
        i0=np.int64(0), i1=np.int64(1), one=ints(1), hidden=f32(-np.inf),
    )  # fmt: skip
    agree(proto, floats(1, 1), floats(5, 3), floats(18, 17))


def test_a_length_that_depends_on_data():
    proto = model(
        "float[n] score, float[n, 3] rows",
        "kept, total",
        """good = Greater(score, bar) found = NonZero(good) places = Transpose(found)
           picked = GatherND(rows, places) kept = Mul(picked, bar)
           total = ReduceSum<keepdims=0>(kept, zero)""",
        bar=f32(0.25), zero=ints(0),
    )  # fmt: skip
    agree(proto, (floats(9), floats(9, 3)), (f32([0, -1]), floats(2, 3)), (f32([1]), floats(1, 3)))


def test_branches_capture_values_and_weights():
    proto = model(
        "float[n, 2] x, bool first, bool second",
        "y",
        """h = Sigmoid(x)
           z = If(first) <then_branch = a () => (p) { t = Mul(h, w) p = Sub(t, x) },
                          else_branch = b () => (q) { q = If(second) <
                              then_branch = c () => (r) { t = Add(h, v) r = Neg(t) },
                              else_branch = d () => (s) { s = Identity(x) }> }>
           y = Add(z, h)""",
        w=floats(2), v=floats(2, seed=1),
    )  # fmt: skip
    agree(proto, (floats(3, 2), True, False), (floats(1, 2), False, True), (floats(4, 2), False, False))


def test_loops_end_early_and_may_not_start():
    proto = model(
        "float[n] x, int64 trips, bool start",
        "a, b",
        """size = Abs(x)
           a, b = Loop(trips, start, x, size) <body = g (int64 i, bool c, p, q) => (more, p2, q2) {
               p2 = Mul(q, size) q2 = Identity(p) more = Less(i, stop) }>""",
        stop=np.int64(3),
    )
    agree(proto, (floats(3), 2, True), (floats(1), 9, True), (floats(2), 0, True), (floats(2), 5, False))


def test_outputs_that_are_inputs_weights_or_each_other():
    body = "y = Add(x, w) same = Identity(x) flat = Reshape(x, all) again = Identity(y)"
    proto, x = (
        model("float[n, 3] x", "y, x, same, flat, again, w", body, w=floats(3), all=ints(-1)),
        floats(2, 3),
    )
    compiled = agree(proto, x, floats(1, 3))
    outputs = compiled(x)
    for position, output in enumerate(outputs):
        output[...] = position
    assert [set(output.flat) for output in outputs] == [{position} for position in range(6)]
    np.testing.assert_array_equal(x, floats(2, 3))
    np.testing.assert_array_equal(compiled(x)[5], floats(3))


def test_batch_norm_leaves_shared_weights_and_results_alone():
    proto = model(
        "float[n, 3, 5, 5] x",
        "y, z, plain",
        """c = Conv(x, w, b) y = BatchNormalization<epsilon=0.05>(c, g, b, m, v)
           r = Relu(x) plain = Conv(r, w, b) z = BatchNormalization<epsilon=0.3>(plain, m, b, g, v)""",
        w=floats(4, 3, 3, 3), b=floats(4), g=floats(4, seed=1), m=floats(4, seed=2), v=f32([0.01, 1, 2, 4]),
    )  # fmt: skip
    agree(proto, floats(1, 3, 5, 5), floats(2, 3, 5, 5), atol=1e-4)


def test_transposes_before_a_product_keep_their_order():
    proto = model(
        "float[4, 4] a, float[4, 4, 4] t",
        "x, y, z",
        """same = Transpose<perm=[0, 1]>(a) x = MatMul(same, w) outer = Transpose<perm=[1, 0, 2]>(t)
           y = MatMul(outer, w) once = Transpose<perm=[2, 0, 1]>(t) twice = Transpose<perm=[0, 2, 1]>(once)
           z = MatMul(w, twice)""",
        w=floats(4, 4, seed=1),
    )
    agree(proto, (floats(4, 4), floats(4, 4, 4)))


@pytest.mark.parametrize(("code", "dtype"), [(6, np.int32), (10, np.float16), (9, np.bool_)])
def test_casts_there_and_back_lose_what_they_should(code, dtype):
    proto = model("float[n] x", "lost", f"m = Cast<to={code}>(x) back = Cast<to=1>(m) lost = Sub(x, back)")
    x = f32([0, 0.3, -1.7, 1001.001])
    np.testing.assert_array_equal(relax.compile(proto)(x), x - x.astype(dtype).astype(np.float32))


def test_identities_of_real_numbers_do_not_hold_for_floats():
    body = "a = Mul(x, zero) b = Sub(x, x) c = Div(x, x) d = Equal(x, x) e = Mul(x, ones)"
    agree(model("float[n] x", "a, b, c, d, e", body, zero=f32(0), ones=f32([[1]] * 3)), SPECIAL, SPECIAL[:1])


def test_ties_of_the_nearest_pixel_at_scales_that_float32_rounds():
    proto = model("float[h, w] x", "y", 'y = Resize(x, "", scales)', scales=np.float32([1.6, 1.3]))
    agree(proto, floats(40, 60))


@pytest.mark.parametrize("groups", [2, 3], ids=["whole channels", "across channels"])
def test_an_instance_norm_between_reshapes(groups):
    body = "s = Shape(x)  r = Reshape(x, split)  i = InstanceNormalization(r, g, b)  y = Reshape(i, s)"
    weights = {"split": ints(0, groups, -1), "g": floats(groups), "b": floats(groups, seed=1)}
    proto = model("float[n, 4, 3, w] x", "y", body, **weights)
    simplified = relax.transform.SimplifyExpr()(relax.frontend.onnx.from_onnx(proto))
    assert ("group_norm" in simplified.script()) == (groups == 2)
    agree(proto, floats(2, 4, 3, 5))


def test_sampling_many_channels():
    proto = model("float[n, 19, h, 5] x, float[n, 3, k, 2] grid", "y", "y = GridSample(x, grid)")
    agree(proto, (floats(2, 19, 4, 5), floats(2, 3, 7, 2)))


def test_a_group_norm_between_convolutions():
    body = "a = Conv(x, w)  b = GroupNormalization<num_groups=3>(a, g, g)  y = Conv(b, w)"
    proto = model("float[n, 18, h, 5] x", "y", body, 21, w=floats(18, 18, 1, 1), g=floats(18))
    agree(proto, floats(2, 18, 15, 5) + 3, floats(1, 18, 1, 5), atol=1e-4)
