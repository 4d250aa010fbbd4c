"""Random graphs that put views and epilogues around every schedule, against unfused evaluation by numpy."""

import random

import numpy as np
import pytest

import relax
from relax import op, sym
from relax.transform import PassContext

SIZES = (1, 2, 3, 4, 6, 8, 16, 17, 24, 32, 35, 48, 66)
TARGETS = ("llvm", "llvm", "llvm -vector-bits=256 -registers=16", "llvm -vector-bits=128 -registers=32")


class Graph:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.symbols = [sym.Var("n"), sym.Var("m")]
        self.params = [relax.var("sizes", self.symbols)]
        self.values = [self.given([self.size() for _ in range(self.rng.randint(2, 4))])]

    def size(self):
        return self.rng.choice([*SIZES, *self.symbols * 3])

    def given(self, shape):
        self.params.append(relax.var(f"x{len(self.params)}", shape))
        return self.params[-1]

    def operand(self, shape):
        if all(isinstance(size, int) for size in shape) and self.rng.random() < 0.7:
            return relax.const(self.numbers.standard_normal(shape), "float32")
        if self.rng.random() < 0.3:
            return op.permute_dims(self.given(shape[::-1]))
        return self.given(shape)

    def axis(self, x):
        return self.rng.choice([*range(x.ty.ndim), x.ty.ndim - 1])

    def unary(self, x):
        return self.rng.choice([op.tanh, op.nn.relu, op.nn.gelu, op.sigmoid, op.abs, lambda x: x * x])(x)

    def binary(self, x):
        twins = [value for value in self.values if value.shape == x.shape]
        shape = [self.rng.choice([size, size, 1]) for size in x.shape][self.rng.randrange(x.ty.ndim) :]
        other = self.rng.choice(twins) if self.rng.random() < 0.5 else self.operand(shape)
        return self.rng.choice([op.add, op.multiply, op.maximum])(x, other)

    def transpose(self, x):
        return op.permute_dims(x, self.rng.sample(range(x.ty.ndim), x.ty.ndim))

    def reshape(self, x):
        shape, at = list(x.shape), self.axis(x)
        factors = [f for f in (2, 3, 4, 8, 16, *self.symbols) if sym.exact_quotient(shape[at], f) is not None]
        if factors and len(shape) < 5 and self.rng.random() < 0.6:
            factor = self.rng.choice(factors)
            shape[at : at + 1] = self.rng.sample([shape[at] // factor, factor], 2)
        elif at:
            shape[at - 1 : at + 1] = [shape[at - 1] * shape[at]]
        return op.reshape(x, shape)

    def slice(self, x):
        start, stop, step = self.rng.choice(
            [(1, None, 1), (None, None, 2), (None, None, -1), (None, 3, 1), (-2, None, 1)]
        )
        return op.strided_slice(x, [self.axis(x)], [start], [stop], [step])

    def concat(self, x):
        at = self.axis(x)
        other = self.operand([self.size() if i == at else size for i, size in enumerate(x.shape)])
        return op.concat(self.rng.sample([x, other, x], self.rng.choice([2, 3])), at)

    def take(self, x):
        return op.take(x, relax.const(self.numbers.integers(-3, 40, 5)), self.axis(x), mode="clip")

    def reduce(self, x):
        axes = self.rng.sample(range(x.ty.ndim), self.rng.randint(1, min(x.ty.ndim, 2)))
        result = op.tanh(self.rng.choice([op.sum, op.max, op.mean])(x, axes, keepdims=True))
        return x - result if self.rng.random() < 0.6 else result

    def softmax(self, x):
        return op.nn.softmax(x, self.axis(x))

    def norm(self, x):
        return op.nn.layer_norm(x, self.operand(x.shape[-1:]), None, epsilon=0.1)

    def matmul(self, x):
        batch = [self.rng.choice([size, 1]) for size in x.shape[:-2]] if self.rng.random() < 0.3 else []
        if x.ty.ndim > 1 and self.rng.random() < 0.2:
            return self.operand([*batch, self.size(), x.shape[-2]]) @ x * 0.2
        return x @ self.operand([*batch, x.shape[-1], self.size()]) * 0.2

    def image(self, x):
        return op.reshape(x, [sym.product(x.shape[:-3]), *(1, 1, 1, *x.shape)[-3:]]), self.rng.choice(
            ["NCHW", "NHWC"]
        )

    def conv(self, x):
        x, layout = self.image(x)
        channels, size = x.shape[layout.index("C")], self.rng.choice([1, 2, 3, 3])
        groups = self.rng.choice([1, 1, channels, np.gcd(channels, 4)]) if isinstance(channels, int) else 1
        groups = max(int(groups), 1)
        filters = groups * self.rng.choice([1, 1, 2, 17] if groups > 1 else SIZES)
        weight, stride = self.operand([filters, channels // groups, size, size]), self.rng.choice([1, 1, 2])
        return op.nn.conv2d(x, weight, stride, size // 2, groups=groups, data_layout=layout) * 0.2

    def pool(self, x):
        x, layout = self.image(x)
        pool = self.rng.choice([op.nn.max_pool2d, op.nn.avg_pool2d])
        return pool(x, 3, self.rng.choice([1, 2]), 1, ceil_mode=self.rng.random() < 0.5, layout=layout)

    def attention(self, x):
        x, _ = self.image(x)
        batch, queries, heads, depth = x.shape
        keys, shared = self.size(), self.rng.choice([heads, 1])
        key, value = (self.operand([batch, keys, shared, size]) for size in (depth, self.size()))
        bias = self.rng.choice([None, self.operand([queries, keys])])
        return op.nn.attention(x, key, value, bias, 0.2, self.rng.choice([None, "TopLeft"]))

    def grow(self):
        steps = "unary binary binary transpose reshape reshape slice concat take reduce softmax norm"
        step = getattr(self, self.rng.choice(f"{steps} matmul matmul conv conv pool attention".split()))
        try:
            result = step(self.rng.choice([self.values[-1]] * 5 + self.values))
            if 0 < sym.evaluate(sym.product(result.shape), dict.fromkeys(self.symbols, 20)) < 100_000:
                self.values.append(result)
        except relax.errors.ShapeError:
            pass  # the step does not fit this value


def check(seed):
    graph = Graph(seed)
    for _ in range(graph.rng.randint(2, 7)):
        graph.grow()
    func = relax.Function(graph.params, [graph.values[-1], graph.rng.choice(graph.values)])
    model = relax.compile(func, graph.rng.choice(TARGETS))
    with PassContext(opt_level=0):
        reference = relax.compile(func, "numpy")
    for sizes in ((1, 1), (2, 19), (17, 5), (0, 3)):
        values = dict(zip(graph.symbols, sizes))
        shapes = [[sym.evaluate(size, values) for size in param.shape] for param in graph.params]
        inputs = [graph.numbers.standard_normal(shape, np.float32) for shape in shapes]
        try:
            expected = reference(*inputs)
        except relax.errors.ShapeError:
            continue  # a window does not fit these sizes
        for actual, wanted in zip(model(*inputs), expected):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-3 * scale, strict=True)


@pytest.mark.parametrize("seed", range(25))
def test_random_kernels(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25, 1000))
def test_many_random_kernels(seed):
    check(seed)
