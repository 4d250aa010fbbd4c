"""Each family of operations against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import relax
from tests.stablehlo.checking import assert_agrees, check, exported, normal

SPECIAL = np.float32(
    [0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 3e9, -3e9, 7e4, 1e-6, np.inf, -np.inf, np.nan]
)
INTEGERS = np.int32([0, 1, -1, 7, -7, 31, 32, 33, -(2**31), 2**31 - 1])
X = normal(3, 5, 4)
WAVES = np.exp(1j * normal(40, 5))


def parts(z):
    return z.real, z.imag


def stacked(*functions):
    """One kernel's worth of results, which compiles far sooner than an output for each."""
    return lambda *args: jnp.stack([function(*args) for function in functions])


CASES = {
    "smooth": (
        stacked(
            jnp.sin,
            jnp.cos,
            jnp.tanh,
            jnp.exp,
            jnp.expm1,
            jnp.cbrt,
            jax.nn.sigmoid,
            lax.erf,
            lax.erfc,
            jnp.arctan,
        ),
        X,
    ),
    "of positive numbers": (stacked(jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, lambda x: x**x), abs(X)),
    "rounding": (
        lambda x: jnp.clip(
            stacked(jnp.round, lax.round, jnp.floor, jnp.ceil, jnp.sign, jax.nn.relu)(x), -9, 9
        ),
        SPECIAL,
    ),
    "floats as integers": (lambda x: (x.astype("int32"), x.astype("uint8"), x.astype(bool)), SPECIAL),
    "fewer bits": (lambda x: lax.bitcast_convert_type(lax.reduce_precision(x, 5, 10), "int32"), SPECIAL),
    "division": (
        stacked(lax.div, lax.rem, jnp.floor_divide, jnp.mod),
        *np.meshgrid(INTEGERS, INTEGERS),
    ),
    "division of scalars": (stacked(jnp.floor_divide, jnp.mod), np.int32(-7), np.int32(0)),
    "bits": (
        stacked(
            lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lambda a, b: ~a ^ b | a & 5
        ),
        *np.meshgrid(INTEGERS, INTEGERS),
    ),
    "counting bits": (stacked(lax.population_count, lax.clz), INTEGERS),
    "bit casts": (
        lambda x: (y := lax.bitcast_convert_type(x, "uint8"), lax.bitcast_convert_type(y[:, 2:], "int16")),
        INTEGERS,
    ),
    "booleans": (stacked(lax.lt, lax.max, lax.min, jnp.add, lax.ne, lambda a, b: ~a ^ b), X > 0, X < 1),
    "moving": (
        lambda x: (
            jnp.concatenate([x[::-1, 1:4:2], x[:, :1]], 1).T,
            lax.pad(x, 9.0, [(1, -1, 0), (-1, 2, 1), (0, 0, 2)]),
        ),
        X,
    ),
    "broadcasts": (
        lambda x: (x.sum(1)[:, None] + jnp.arange(4), lax.broadcast_in_dim(x[0], (4, 2, 5), (2, 0))),
        X,
    ),
    "reductions": (
        lambda x: (x.max((0, 2)), x.prod(), x.var(1), (x > 0).any(0), (x > -1).all(2), x.min(0, initial=0)),
        X,
    ),
    "positions of extremes": (
        lambda x: (x.argmax(0), x.argmin(), jnp.nanargmax(x)),
        np.stack([SPECIAL, -SPECIAL]),
    ),
    "a region of one's own": (lambda x: lax.reduce(x, 0, lambda a, b: a ^ b, (0,)), INTEGERS),
    "running": (lambda x: (x.cumsum(1), lax.cumsum(x, 0, True), lax.cummax(x, 2), x.cumprod(2)), X),
    "windows": (
        lambda x: (
            lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3), (1, 2, 1), "SAME"),
            lax.reduce_window(
                x, 0.0, lax.add, (2, 2, 1), (1, 1, 2), [(0, 1), (2, 0), (0, 0)], (1, 2, 1), (2, 1, 1)
            ),
            lax.reduce_window(
                x, 0.0, lambda a, b: jnp.maximum(abs(a), abs(b)), (2, 2, 2), (1, 1, 1), "VALID"
            ),
        ),
        X,
    ),
    "sorting": (lambda x: (jnp.argsort(x), jnp.argsort(x, descending=True)), SPECIAL),
    "sorting by two keys": (lambda x: (lax.sort([x.round(), -x], 1, num_keys=2), lax.top_k(x, 2)), X),
    "clamped starts": (
        lambda x, i: (
            lax.dynamic_slice(x, (i[0], i[1], 1), (2, 3, 2)),
            lax.dynamic_update_slice(x, -x[:2, :2], (i[1], i[0], 0)),
            x,
        ),
        X,
        np.int32([7, -9]),
    ),
    "indices out of range": (
        lambda x, i: (x[i], jnp.take(x, i, 1), x.at[i].add(1), x.at[:, i].set(2), x.at[i, i].max(0)),
        X,
        np.int32([2, -1, 9, 0]),
    ),
    "products": (
        lambda x: (jnp.einsum("abc,dbc->da", x, x), normal(2, 5) @ x[0], jnp.outer(x[0, 0], x[1, 1])),
        X,
    ),
    "integer products": (lambda x: jnp.dot(x, x.T, preferred_element_type="int32"), np.int8(X[0] * 50)),
    "a transposed convolution": (lambda x: lax.conv_transpose(x, normal(3, 4, 2), (2,), "SAME"), X),
    "convolutions over 0 and 4 dimensions": (
        lambda x: (
            lax.conv_general_dilated(x[0], normal(6, 2), (), "VALID", feature_group_count=2),
            lax.conv_general_dilated(
                x.reshape(3, 1, 5, 2, 1, 2),
                normal(2, 1, 2, 2, 1, 1),
                (2, 1, 1, 1),
                [(1, 1), (2, -1), (0, 0), (0, 1)],
                lhs_dilation=(1, 2, 1, 1),
                rhs_dilation=(2, 1, 1, 1),
            ),
        ),
        X,
    ),
    "branches": (
        lambda x, i: [
            lax.switch(k, [jnp.sin, jnp.cos, lambda x: lax.cond(x.sum() > 0, abs, jnp.exp, x)], x) for k in i
        ],
        X,
        [np.int32(k) for k in (1, 9)],
    ),
    "a condition": (
        lambda x: lax.while_loop(lambda c: c[0].sum() < 900, lambda c: (c[0] * 2 + 1, c[1] + 1), (x, 0)),
        abs(X),
    ),
    "a count from data": (
        lambda x, n: lax.fori_loop(1, n, lambda i, c: c.at[i % 3].mul(i), x),
        X,
        np.int32(5),
    ),
    "an index that wraps": (
        lambda x: lax.fori_loop(0, 9, lambda i, c: c + i * 1_000_000_007 % 5, x),
        INTEGERS,
    ),
    "a counter that is squared, or divides": (
        lambda x: lax.while_loop(
            lambda c: c[0] < 50_000,
            lambda c: (c[0] + 10_000, c[1] + c[0] * c[0] * c[0] % 7 + lax.div(7, c[0])),
            (0, x),
        ),
        INTEGERS,
    ),
    "the largest of special values": (lambda x: lax.top_k(x, 30), np.concatenate([SPECIAL, -SPECIAL])),
    "empty tensors": (lambda x: (jnp.sort(x), x.sum(1), x @ x.T, lax.top_k(x, 0)), normal(3, 0)),
    "scans": (
        lambda x: [
            lax.scan(lambda c, r: (c * 0.5 + r, (c, r.sum())), x[0], x, reverse=back)
            for back in (False, True)
        ],
        X,
    ),
    "a weighted factor that is no norm": (
        lambda x, w: jnp.sin(x) * (lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 0.1) * w),
        X,
        normal(4),
    ),
    "random bits": (
        lambda key: [
            lax.rng_bit_generator(key, shape, dtype) for shape, dtype in [((3, 7), "uint32"), ((), "uint8")]
        ],
        np.uint32([1, 2, 2**32 - 2, 2**32 - 1]),
    ),
    "the gradient of pooling": (
        jax.grad(
            lambda x: jnp.sin(lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2), (1, 2, 1), "SAME")).sum()
        ),
        X.round(),
    ),
    "Fourier transforms": (
        lambda x: (
            abs(jnp.fft.rfft(x, axis=1)),
            jnp.fft.fft2(x).real,
            jnp.fft.ifftn(x + 2j).imag,
            jnp.fft.irfft2(jnp.fft.rfft2(x) * WAVES[:5, :3], (5, 4)),
        ),
        X,
    ),
    "complex arithmetic": (
        lambda x: parts(
            stacked(
                lambda z: z * z.conj() - 1 / z,
                jnp.exp,
                jnp.log,
                jnp.square,
                lambda z: jnp.where(z == z[0], -z, z.cumsum(1)) + z.prod(0),
                lambda z: z.at[z.real[0, 0].argmax()].add(z.sum(0)) @ WAVES[:4, :4],
            )(lax.complex(x, x[::-1]))
        ),
        X,
    ),
    "complex numbers whose squares overflow": (
        lambda x: (abs(z := x * (3e30 + 4e30j)), parts((z + 1e30) / z[0])),
        X,
    ),
    "a complex recurrence": (
        lambda x: parts(
            lax.scan(lambda c, r: (c * WAVES[0, :4] + r,) * 2, jnp.zeros(4, "complex64"), x[0])[1]
        ),
        X,
    ),
    "bfloat16": (lambda x: (x.astype("bfloat16") @ normal(4, 3, dtype="bfloat16")).astype("float32") > 0, X),
}


@pytest.mark.parametrize("target", ["numpy", pytest.param("llvm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_operations(case, target):
    check(*CASES[case], target=target)


@pytest.mark.slow
def test_random_numbers_are_those_of_jax():
    def draw(key):
        return jax.random.bits(key, (5,)), jax.random.normal(jax.random.fold_in(key, 1), (3, 3))

    model = relax.compile(jax.export.export(jax.jit(draw))(jax.random.key(0)))
    for ours, theirs in zip(model(jax.random.key_data(jax.random.key(7))), draw(jax.random.key(7))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5 * (theirs.dtype == "float32"))


def test_a_size_that_would_wrap_round_is_refused():
    def function(x):
        return jnp.int32(x.shape[0]) * 1_000_000 // 3

    model = relax.compile(exported(function, (normal(3),), ["n"]), "numpy")
    assert_agrees(model, function, normal(2000))
    with pytest.raises(relax.errors.ShapeError, match="does not fit in int32"):
        model(normal(3000))


def test_what_is_lacking_of_complex_numbers_is_named():
    with pytest.raises(
        relax.errors.UnsupportedError, match=r"'tanh' on complex numbers \(at .*test_operations"
    ):
        check(lambda x: jnp.tanh(x * 1j).imag, X)
    with pytest.raises(relax.errors.UnsupportedError, match=r"imaginary parts instead \(at an output"):
        check(jnp.fft.fft, X)


def test_64_bits():
    with jax.enable_x64():
        check(
            lambda x, i: (x.sum(0), x[i], i * 3 >> 1, lax.rng_bit_generator(i, (5,), "uint64")),
            normal(4, 3, dtype="float64"),
            np.uint64([2, 2**63 + 5]),
        )


OPEN_SIZES = {
    "slices": lambda x: (x[:, 0], x[:, 1:-1:2], x[-1, ::-1], jnp.pad(x, 1), x.reshape(-1, 2), x.mean(1)),
    "sizes as data": lambda x: (
        x * x.shape[0] // 3,
        jnp.arange(x.shape[1] // 2) % x.shape[0],
        jnp.tril(x[0] @ x[0].T),
    ),
    "windows": lambda x: (
        lax.conv_general_dilated(x, normal(3, 4, 2), (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
        lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME"),
    ),
    "orders": lambda x: (x.argmax(1), jnp.sort(x, 1), lax.top_k(x[..., 0], x.shape[1] - 1), x.cumsum(1)),
    "starts from data": lambda x: lax.dynamic_slice_in_dim(x, x[0, :, 0].argmax(), 2, 1) + 1,
    "updates": lambda x: x.at[:, 1].set(0).at[x[:, 0, 0].argmax()].add(1),
    "complex numbers": lambda x: parts((jnp.fft.rfft(x) * WAVES[0, :3] + 1).sum(1) / 3j),
    "a backward scan": lambda x: lax.scan(lambda c, r: (c + r, c), x[0], x, reverse=True),
}


@pytest.mark.parametrize("target", ["numpy", pytest.param("llvm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", OPEN_SIZES)
def test_open_sizes(case, target):
    model = relax.compile(exported(OPEN_SIZES[case], (X,), ["b, s, 4"], constraints=["s >= 4"]), target)
    for shape in [(1, 4, 4), (3, 7, 4)]:
        assert_agrees(model, OPEN_SIZES[case], normal(*shape))
