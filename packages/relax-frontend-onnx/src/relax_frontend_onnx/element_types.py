"""ONNX's element types, by the names that numpy and ml_dtypes give them."""

from functools import cache

import onnx

from relax import dtypes
from relax.errors import ModelError, UnsupportedError

NARROW_BITS = {
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
    "int4": 4,
    "uint4": 4,
    "int2": 2,
    "uint2": 2,
}
"""The types that Relax has no arithmetic for. Each element is carried as its bit pattern in a uint8."""


@cache
def dtype_of(code: int) -> str:
    """The name of a `TensorProto.DataType`."""
    if code == onnx.TensorProto.UNDEFINED or code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not an element type")
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    if name not in dtypes.ALL and name not in NARROW_BITS:
        raise UnsupportedError(f"tensors of {onnx.TensorProto.DataType.Name(code).lower()} are not supported")
    return name


def storage(dtype: str) -> str:
    """The Relax type that holds elements of `dtype`."""
    return "uint8" if dtype in NARROW_BITS else dtype
