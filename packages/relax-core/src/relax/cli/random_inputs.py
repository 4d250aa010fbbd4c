"""Inputs made up from a model's signature, for when the user gives none."""

from collections.abc import Mapping, Sequence

import numpy as np

from relax import dtypes
from relax.cli.tensor_files import Array
from relax.driver import TensorSpec
from relax.errors import InputError, OutOfMemoryError


def parse_dims(options: Sequence[str], flag: str = "--dim") -> list[tuple[str, int]]:
    """The names and sizes in `--dim NAME=SIZE` options."""
    pairs = []
    for option in options:
        name, _, size = option.rpartition("=")
        if not name or not size.isdecimal():
            raise InputError(f"{flag} takes NAME=SIZE with a whole number, as in batch=1, not '{option}'")
        pairs.append((name, int(size)))
    return pairs


def symbols_of(specs: Sequence[TensorSpec]) -> list[str]:
    return list(dict.fromkeys(dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)))


def resolve_dims(
    given: Sequence[tuple[str, int]], symbols: Sequence[str], flag: str = "--dim"
) -> dict[str, int]:
    """Sizes by symbol, where each was given under its name or a prefix that no other has."""
    sizes: dict[str, int] = {}
    for name, size in given:
        matches = [name] if name in symbols else [symbol for symbol in symbols if symbol.startswith(name)]
        if not matches:
            known = f"the symbolic ones are {', '.join(symbols)}" if symbols else "all their sizes are fixed"
            raise InputError(f"the model's inputs have no dimension '{name}'; {known}")
        if len(matches) > 1:
            raise InputError(f"{flag} {name} could mean {' or '.join(matches)}; give more of the name")
        if sizes.setdefault(matches[0], size) != size:
            raise InputError(f"{flag} gives {matches[0]} two sizes, {sizes[matches[0]]} and {size}")
    return sizes


def random_inputs(specs: Sequence[TensorSpec], sizes: Mapping[str, int], seed: int) -> dict[str, Array]:
    """An array for each input, with `sizes` for its symbolic dimensions."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for spec in specs:
        if spec.shape is None or spec.dtype is None:
            raise InputError(
                f"input '{spec.name}' is not a tensor of known rank and type; give the inputs with --input"
            )
        shape = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape)
        try:
            values = _values(spec.name.lower(), shape, spec.dtype, rng)
            arrays[spec.name] = np.array(values, dtypes.to_numpy(spec.dtype), order="C", copy=None)
        except (MemoryError, ValueError) as error:  # numpy raises the second for sizes past 64 bits
            raise OutOfMemoryError(f"input '{spec.name}' of shape {shape} does not fit in memory") from error
    return arrays


def _values(name: str, shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> Array:
    if "mask" in name:
        return np.ones(shape, np.int8)
    if dtypes.is_float(dtype):
        return rng.standard_normal(shape, np.float32)
    if dtype in ("int8", "uint8"):
        # Bytes are pixels or quantised values, never indices.
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, np.int16, endpoint=True)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    if "type" in name or "segment" in name:
        # The table of token types may have a single row.
        return np.zeros(shape, np.int8)
    # A signature does not tell how long a table is, but 0 and 1 index any that is worth looking into.
    return rng.integers(0, 2, shape, np.int8)
