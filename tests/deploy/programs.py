"""Programs that between them use every kind of instruction, with what numpy makes of them."""

import numpy as np

import relax
from relax.script import ir as I
from relax.script import relax as R
from relax.script import tir as T

Vector = R.Tensor(("n",), "float32")
Count = R.Tensor((), "int32")

_rng = np.random.default_rng(0)
TABLE, DENSE = _rng.normal(size=(50, 24)).astype("f"), _rng.normal(size=(24, 40)).astype("f")


def encoder(table=TABLE, dense=DENSE):
    """A lookup, a matmul and a softmax: weights, a bounds check, an arena and parallel loops."""
    ids = relax.var("ids", ("batch", "length"), "int64")
    rows = relax.take(relax.const(table), ids, axis=0)
    return relax.Function([ids], relax.nn.softmax(rows @ relax.const(dense)))


def encoded(ids, table=TABLE, dense=DENSE):
    scores = np.exp(table[ids].astype("d") @ dense)
    return (scores / scores.sum(-1, keepdims=True)).astype("f")


def tokens(batch, length):
    return np.random.default_rng([batch, length]).integers(0, len(TABLE), (batch, length))


@I.ir_module
class Dynamic:
    @R.function
    def count(i: Count, total: Vector) -> Vector:
        if i == 0:
            return total
        return Dynamic.count(i - 1, total + 1)

    @R.function
    def depth(i: Count) -> Count:
        if i == 0:
            return i
        else:
            return Dynamic.depth(i - 1) + 1

    @R.function
    def power(x: Vector, exponent: Count):
        @R.function
        def loop(i: Count, product: Vector) -> Vector:
            if i < exponent:
                return loop(i + 1, product * x)
            return product

        return loop(R.const(0), R.ones_like(x))

    @R.function(private=True)
    def subtract(a: Vector, b: Vector):
        return a - b

    @R.function
    def bound(a: Vector, b: Vector):
        return R.invoke_pure_closure(R.make_closure(Dynamic.subtract, (b * 2,)), (a,), ty_args=Vector)

    @R.function
    def distinct(x: Vector):
        m = T.int64()
        found = R.match_cast(R.unique(x), R.Tensor((m,), "float32"))
        return found * m

    @R.function
    def branch(x: Vector, flag: R.Tensor((), "bool")):
        pair = (x + 1, x) if flag else (R.concat([x, x]), R.const([7.0, 8.0], "float32"))
        return pair[0], pair[1], pair[0]

    @R.function
    def sizes(x: R.Tensor(ndim=2, dtype="float32"), size: R.Shape(("k",)), step: R.Prim("int64", "s")):
        k, s = T.int64(), T.int64()
        return (
            R.shape_of(x),
            R.zeros(size, "int64") + step,
            R.shape([(k - 7) % 3, T.max((k - 7) // 2 + 4, s)]),
        )

    @R.function
    def scaled(x: Vector, by: R.Prim("float32")):
        return x * by, by

    @R.function(pure=False)
    def checked(x: Vector):
        n = T.int64()
        R.assert_op(R.sum(x) > 0, format="100% of sums must be positive")
        return R.reshape(x, (n // 2, 2))


def _f(*values):
    return np.float32(values)


DYNAMIC_CALLS = [
    ("count", [np.int32(3000), _f(0, 1)], [_f(3000, 3001)]),
    ("depth", [np.int32(200)], [np.int32(200)]),
    ("power", [_f(2, 3), np.int32(4)], [_f(16, 81)]),
    ("bound", [_f(10, 20), _f(1, 2)], [_f(8, 16)]),
    ("distinct", [_f(3, 1, 3, 2, 1)], [_f(3, 6, 9)]),
    ("distinct", [_f()], [_f()]),
    ("branch", [_f(1), np.True_], [_f(2), _f(1), _f(2)]),
    ("branch", [_f(1), np.False_], [_f(1, 1), _f(7, 8), _f(1, 1)]),
    ("sizes", [np.zeros((2, 3), "f"), np.int64([2]), np.int64(0)], map(np.int64, ([2, 3], [0, 0], [1, 1]))),
    ("sizes", [np.zeros((0, 1), "f"), np.int64([1]), np.int64(5)], map(np.int64, ([0, 1], [5], [0, 5]))),
    ("scaled", [_f(1, 2), np.float32(0.5)], [_f(0.5, 1), np.float32(0.5)]),
    ("checked", [_f(1, 2, 3, 4)], [_f([1, 2], [3, 4])]),
]
DYNAMIC_CALLS = [(name, inputs, list(outputs)) for name, inputs, outputs in DYNAMIC_CALLS]


def check_dynamic(exe):
    vm = relax.VirtualMachine(exe)
    for name, inputs, expected in DYNAMIC_CALLS:
        result = vm[name](*inputs)
        for actual, wanted in zip(result if type(result) is tuple else [result], expected, strict=True):
            np.testing.assert_array_equal(np.asarray(actual), wanted, err_msg=name)
