"""The expansions of mathematical functions, against numpy in higher precision."""

import math

import numpy as np
import pytest

import relax
from relax import te, tir
from relax.tir.ops import MATH, binary, unary
from relax_target_llvm.elementary import expand

UNARY = [name for name in MATH if name != "sqrt"]
EXACT = {"mod": np.fmod, "floormod": np.mod, "floordiv": np.floor_divide}
BINARY = ["pow", "atan2", *EXACT]
ULPS = 4
FASTER = {("erf", "float32"): 8, ("tanh", "float32"): 8}
pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def expanded(expr):
    def after(node):
        simpler = expand(node.op, node.args) if isinstance(node, tir.Prim) else None
        return node if simpler is None else expanded(simpler)

    return tir.Rewriter(after=after)(expr)


def unfused(formula, *arrays):
    """The expansion, run by numpy, which rounds every product."""
    inputs = [te.placeholder(array.shape, array.dtype.name) for array in arrays]
    result = te.elementwise(lambda *xs: expanded(formula(*xs)), *inputs)
    left = {
        node.op for node in tir.nodes(result.body) if isinstance(node, tir.Prim) and "float" in node.dtype
    }
    assert left.isdisjoint(UNARY + BINARY)
    return te.evaluate([result], dict(zip(inputs, arrays)))[0]


def native(formula, *arrays):
    params = [relax.Var("x", relax.TensorType(array.shape, array.dtype.name)) for array in arrays]
    bb = relax.BlockBuilder()
    with bb.function("main", params):
        bb.emit_func_output(bb.emit_te(lambda *xs: te.elementwise(formula, *xs), *params))
    return relax.VirtualMachine(relax.build(bb.get(), target="llvm"), relax.cpu())["main"](*arrays).numpy()


def edges(dtype):
    limits = np.finfo(dtype)
    ends = [limits.max, limits.tiny, limits.smallest_subnormal]
    marks = np.array([0, 0.5, 1, 2, 3, *ends, *np.abs(np.log(ends)), np.log(limits.max) + 0.69], dtype)
    near = np.concatenate([marks, np.nextafter(marks, 0), np.nextafter(marks, np.inf), [np.nan]]).astype(
        dtype
    )
    return np.concatenate([near, -near])


def any_bits(rng, dtype, count):
    values = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(values), 1, values)


def arguments(dtype):
    rng = np.random.default_rng(0)
    spans = [rng.uniform(-span, span, 4000) for span in (1, 4, 30, 110, 750, 2e6)]
    around_one = 1 + rng.uniform(-1, 1, 2000) * 2.0 ** rng.integers(-50, 0, 2000)
    # Multiples of a quarter turn, and the float32 and float64 that come nearest to one.
    turns = [*(rng.integers(1, 2**20, 4000) * (np.pi / 2)), 16367173 * 2.0**72, 6381956970095103 * 2.0**797]
    parts = [edges(dtype), any_bits(rng, dtype, 10000), *spans, around_one, turns]
    return np.concatenate([np.asarray(part).astype(dtype) for part in parts])


def argument_pairs(dtype):
    rng = np.random.default_rng(1)
    x = arguments(dtype)
    # Exponents that bring the power anywhere between underflow and overflow.
    telling = rng.uniform(-1.1, 1.1, x.size) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))
    pairs = [
        np.meshgrid(edges(dtype), edges(dtype)),
        (x, rng.permutation(x)),
        (x, telling),
        (x, telling.round()),
    ]
    return [np.concatenate([np.ravel(side) for side in sides]).astype(dtype) for sides in zip(*pairs)]


def assert_within(ulps, result, reference, arrays):
    rounded = reference.astype(result.dtype)
    same = (result == rounded) & (np.signbit(result) == np.signbit(rounded)) | np.isnan(result) & np.isnan(
        rounded
    )
    spacing = np.spacing(np.minimum(np.abs(rounded), np.nextafter(np.finfo(result.dtype).max, 0)))
    close = (np.abs(result - reference) <= ulps * spacing) & (result != rounded)
    wrong = np.flatnonzero(~(same | close))[:5]
    assert not wrong.size, f"{[x[wrong] for x in arrays]} give {result[wrong]}, not {rounded[wrong]}"


@pytest.mark.parametrize("run", [unfused, native])
@pytest.mark.parametrize("name", UNARY)
@np.errstate(all="ignore")
def test_function_of_one_float(name, dtype, run):
    x = arguments(dtype)
    reference = np.vectorize(math.erf)(x) if name == "erf" else getattr(np, name)(x.astype(np.longdouble))
    assert_within(FASTER.get((name, dtype), ULPS), run(lambda x: unary(name, x), x), reference, [x])


@pytest.mark.parametrize("run", [unfused, native])
@pytest.mark.parametrize("name", BINARY)
@np.errstate(all="ignore")
def test_function_of_two_floats(name, dtype, run):
    x, y = argument_pairs(dtype)
    reference = EXACT[name](x, y) if name in EXACT else getattr(np, name)(x.astype(np.longdouble), y)
    assert_within(0 if name in EXACT else ULPS, run(lambda x, y: binary(name, x, y), x, y), reference, [x, y])


@pytest.mark.parametrize("exponent", [-1, 0.5, -0.5])
@np.errstate(all="ignore")
def test_power_with_a_constant_exponent(exponent, dtype):
    x = arguments(dtype)
    reference = np.power(x.astype(np.longdouble), np.full(x.shape, exponent))
    assert_within(2, unfused(lambda x: x**exponent, x), reference, [x])
