"""`rng_bit_generator`, which TensorFlow's stateless random numbers and JAX's "rbg" keys use.

JAX's default keys need no converter, since it spells their hash in ordinary operations on bits. StableHLO
leaves the bits of this operation open, and these are the ones that XLA gives on a CPU.
"""

from __future__ import annotations

from typing import Any

from relax import op, sym, te, tir
from relax.errors import UnsupportedError
from relax.sym import Dim
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node

# These are the constants of Philox-4x32-10, from "Parallel random numbers: as easy as 1, 2, 3" (2011).
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _low_and_high(x: Any) -> list[Any]:
    return [x.astype("uint32"), (x >> 32).astype("uint32")]


def _philox(counter: list[Any], key: list[Any]) -> list[Any]:
    """Four random words, from the four words of a counter and the two of a key."""
    for _ in range(_ROUNDS):
        low, high = _low_and_high(counter[0].astype("uint64") * _MULTIPLIERS[0])
        other_low, other_high = _low_and_high(counter[2].astype("uint64") * _MULTIPLIERS[1])
        counter = [other_high ^ counter[1] ^ key[0], other_low, high ^ counter[3] ^ key[1], low]
        key = [word + step for word, step in zip(key, _KEY_STEPS)]
    return counter


def _generated(state: te.Tensor, count: Dim, dtype: str) -> list[te.Tensor]:
    """The next state, and `count` numbers. A state holds the key, and then the halves of the counter."""
    words_per_number = 2 if dtype.endswith("64") else 1
    counters = sym.ceildiv(count * words_per_number, 4)

    def counter(offset: Dim) -> list[Any]:
        """Its two halves. A state of two entries has no upper half, and XLA then takes the key for it."""
        low = state[1] + tir.cast(tir.as_expr(offset), "uint64")
        return [low, state[2 if sym.same(state.shape[0], 3) else 0] + (low < state[1]).astype("uint64")]

    def words_of(i: Dim) -> list[Any]:
        return _philox([word for half in counter(i) for word in _low_and_high(half)], _low_and_high(state[0]))

    columns = [te.compute([counters], lambda i, k=k: words_of(i)[k], "philox") for k in range(4)]
    words = op.reshape(op.stack(columns, 1), [4 * counters])

    def number(i: Dim) -> Any:
        if words_per_number == 1:
            return words[i].astype(dtype)
        return (words[2 * i].astype("uint64") | words[2 * i + 1].astype("uint64") << 32).astype(dtype)

    entries = [state[0], *counter(counters)][: int(state.shape[0])]
    return [op.stack(list(map(te.scalar, entries))), te.compute([count], number, "random")]


@converts("rng_bit_generator", "@stablehlo.dynamic_rng_bit_generator")
def _random_bits(importer: Importer, node: Node, state: Imported, *given: Imported) -> list[Any]:
    algorithm, bits = node.attrs["rng_algorithm"], node.results[1]
    if algorithm == "THREE_FRY" or state.dtype != "uint64" or tuple(state.shape) not in ((2,), (3,)):
        raise UnsupportedError("only Philox on two or three uint64s can be imported")
    if "int" not in bits.dtype:
        raise UnsupportedError(f"random bits are integers, not {bits.dtype}")
    shape: Any = importer.dims(given[0]) if given else bits.dims
    following, numbers = importer.builder.emit_te(
        _generated, importer.whole(state), sym.product(shape), bits.dtype
    )
    return [following, op.reshape(numbers, shape)]
