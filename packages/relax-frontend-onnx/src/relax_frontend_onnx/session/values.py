"""`OrtValue`, and ONNX's names for element types."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from relax import dtypes
from relax.errors import InputError, ShapeError, UnsupportedError
from relax.te import Array

_ELEMENT_TYPES = (
    *(
        "",
        "float32",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "int32",
        "int64",
        "object",
        "bool",
        "float16",
        "float64",
    ),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
"""numpy's name for each number of ONNX's `TensorProto.DataType`."""
_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def tensor_type(dtype: str) -> str:
    """As ONNX Runtime words the type of a tensor of numpy's `dtype`."""
    return f"tensor({_ONNX_NAMES.get(dtype, dtype)})"


def numpy_type(element_type: Any) -> np.dtype[Any]:
    """`element_type` is numpy's type, or ONNX's number."""
    if not isinstance(element_type, int):
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    if not 0 < element_type < len(_ELEMENT_TYPES):
        raise UnsupportedError(f"the element type {element_type} cannot be bound; pass it in a feed")
    return dtypes.to_numpy(_ELEMENT_TYPES[element_type])


def element_type(dtype: str) -> int:
    """ONNX's number for numpy's `dtype`."""
    return _ELEMENT_TYPES.index(dtype)


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise UnsupportedError(f"a session's tensors are in the CPU's memory, and not on {device_type!r}")


def array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    """The caller's memory as an array. The caller keeps it alive."""
    dtype = numpy_type(element_type)
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (size and not address):
        raise InputError(f"a tensor of the shape {tuple(shape)} cannot be at the address {address}")
    if not size:
        return np.empty(shape, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


class OrtValue:
    """A tensor that shares the memory of a numpy array."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array

    def update_inplace(self, data: Any) -> None:
        if np.shape(new := as_array(data)) != self._array.shape:
            raise ShapeError(
                f"a tensor of the shape {self._array.shape} cannot be filled from {np.shape(new)}"
            )
        np.copyto(self._array, new, "no")

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return tensor_type(self._array.dtype.name)

    def element_type(self) -> int:
        return element_type(self._array.dtype.name)

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def as_array(value: Any) -> Any:
    """The memory of our `OrtValue` or of ONNX Runtime's. Anything else stays as it is."""
    if not hasattr(value, "device_name"):
        return value
    require_cpu(value.device_name())
    return value.numpy()


def as_ort_value(result: Any, is_callers: bool = False) -> Any:
    """It is ONNX Runtime's class if the program has imported that, since the value may go to its sessions.

    A value in the caller's own memory stays there, and so shows the results of later runs too.
    """
    if not isinstance(result, np.ndarray):
        raise UnsupportedError("only a tensor can be an OrtValue; use `run` for sequences and maps")
    theirs = getattr(sys.modules.get("onnxruntime"), "OrtValue", None)
    if theirs is None or result.dtype.kind not in "biuf":
        return OrtValue(result)
    if is_callers:
        return theirs.ortvalue_from_numpy(result)
    # Made from our array, its `numpy()` would point into memory that goes with the value. So it gets its own.
    value = theirs.ortvalue_from_shape_and_type(list(result.shape), result.dtype.type)
    np.copyto(array_at(value.data_ptr(), result.shape, result.dtype), result)
    return value
