"""Tensors and element types between PyTorch and numpy, without copies."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from relax import dtypes
from relax.errors import UnsupportedError


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in dtypes.ALL:
        raise UnsupportedError(f"Relax has no element type {name}")
    return name


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """The values, in the tensor's own memory if that is dense and on the host."""
    if tensor.is_meta or tensor.layout != torch.strided:
        raise UnsupportedError(f"a {'meta' if tensor.is_meta else tensor.layout} tensor has no dense values")
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    if dtype_name(dense.dtype) == "bfloat16":  # numpy's DLPack does not know it
        return np.from_dlpack(dense.view(torch.int16)).view(dtypes.to_numpy("bfloat16"))
    return np.from_dlpack(dense)


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor in the memory of `array`."""
    if array.dtype == dtypes.to_numpy("bfloat16"):
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)
