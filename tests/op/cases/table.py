"""The form of a case: operators applied to tensors of symbolic shape, and an independent reference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import relax
from relax import dtypes

SIZES = [{"n": 7, "m": 19, "k": 3}, {"n": 1, "m": 1, "k": 1}, {"n": 2, "m": 4, "k": 5}]
EMPTY_SIZES = [{"n": 0, "m": 5, "k": 2}, {"n": 3, "m": 0, "k": 2}, {"n": 3, "m": 2, "k": 0}]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 1.0, -1.0]


@dataclass(frozen=True)
class Input:
    """A tensor whose sizes are numbers or the names n, m and k. `draw(rng, shape, sizes)` gives values."""

    shape: tuple
    dtype: str
    draw: Callable

    def sample(self, rng, sizes):
        shape = tuple(sizes.get(size, size) for size in self.shape)
        return np.array(self.draw(rng, shape, sizes)).astype(dtypes.to_numpy(self.dtype))


def floats(*shape, low=-2.0, high=2.0, dtype="float32"):
    return Input(shape, dtype, lambda rng, shape, sizes: rng.uniform(low, high, shape))


def _draw_special(rng, shape, sizes):
    return rng.choice(SPECIAL, shape)


def is_special(x):
    return x.draw is _draw_special


def specials(*shape):
    """Floats with many ties, NaNs, infinities and zeros of both signs."""
    return Input(shape, "float32", _draw_special)


def ints(*shape, low=-9, high=9, dtype="int32"):
    return Input(shape, dtype, lambda rng, shape, sizes: rng.integers(low, high, shape, endpoint=True))


def bools(*shape):
    return ints(*shape, low=0, high=1, dtype="bool")


def indices(*shape, into, negative=True):
    """Valid indices into a dimension of the size `into`, or into a list of them along the last dimension."""

    def draw(rng, shape, sizes):
        limit = np.array([sizes.get(size, size) for size in (into if isinstance(into, list) else [into])])
        limit = limit if isinstance(into, list) else limit[0]
        return rng.integers(-limit * negative, limit, shape)

    return Input(shape, "int64", draw)


def given(values, dtype="float32"):
    return Input(np.shape(values), dtype, lambda *_: values)


@dataclass(frozen=True)
class Case:
    """`build` on graph expressions must give what `reference` gives on arrays.

    The symbols named in `empty` are tried at 0 too. `least` is added to all other values of the symbols.
    """

    name: str
    build: Callable
    reference: Callable
    inputs: tuple[Input, ...]
    empty: str = "nmk"
    least: int = 0
    tolerance: float = 2e-5

    def sizes(self):
        used = sorted({size for given in self.inputs for size in given.shape if isinstance(size, str)})
        choices = SIZES + [s for s in EMPTY_SIZES if any(s[name] == 0 for name in self.empty)]
        distinct = dict.fromkeys(tuple(s[name] and s[name] + self.least for name in used) for s in choices)
        return [dict(zip(used, values)) for values in distinct]

    def function(self, fixed=None):
        symbols = fixed or {name: relax.tir.Var(name) for name in "nmk"}
        params = [
            relax.Var(f"x{k}", relax.TensorType([symbols.get(size, size) for size in x.shape], x.dtype))
            for k, x in enumerate(self.inputs)
        ]
        result = self.build(*params)
        return relax.Function(params, relax.Tuple(result) if isinstance(result, list | tuple) else result)


def case(name, build, reference, *inputs, **options):
    """A case whose reference takes numpy arrays."""
    return Case(name, build, reference, inputs, **options)


def torch_case(name, build, reference, *inputs, **options):
    """A case whose reference takes PyTorch's tensors."""
    return Case(name, build, lambda *arrays: reference(*map(torch.from_numpy, arrays)), inputs, **options)


def size(x, axis):
    """A dimension of a parameter, as a number or a symbol."""
    return x.ty.dims[axis]
