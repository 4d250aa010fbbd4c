"""Inputs and outputs of the types that ml_dtypes has and Relax has not, such as float8_e4m3fn and int4.

A function takes and returns their bit patterns as uint8, and names the types in its attributes
"input_dtypes" and "output_dtypes", with None for the other values.
"""

from typing import Any

import numpy as np

from relax import dtypes
from relax.errors import DTypeError
from relax.runtime.values import host_array


def to_patterns(value: Any, dtype: str | None, name: str) -> Any:
    """The bit patterns of a caller's tensor. A conversion to `dtype` must not change any value."""
    if dtype is None:
        return value
    array = host_array(value, f"input '{name}'")
    if array.dtype != dtypes.to_numpy(dtype):
        with np.errstate(all="ignore"):
            exact = array.astype(np.float64)
            array = exact.astype(dtype)
        if not np.array_equal(array.astype(np.float64), exact, equal_nan=True):
            raise DTypeError(f"input '{name}' has values that {dtype} cannot hold; convert it with astype")
    return array.view(np.uint8)


def from_patterns(value: Any, dtype: str | None) -> Any:
    return value if dtype is None else value.view(dtypes.to_numpy(dtype))
