"""Between ONNX's types and values, and the parameters and results of a Relax function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from relax import dtypes, ir, sym
from relax.errors import ModelError, UnsupportedError
from relax.sym import Dim
from relax.sym.named import named
from relax_frontend_onnx.element_types import NARROW_BITS, dtype_of, storage
from relax_frontend_onnx.limits import check_shape
from relax_frontend_onnx.values import Value, as_type

_NAMELESS = ("", "?", "-1", "None", "unk")
"""What exporters write for the name of a size that has none."""


def _declared_shape(name: str, ty: onnx.TypeProto.Tensor) -> list[Any]:
    if not ty.HasField("shape"):
        raise UnsupportedError(f"the model does not give the rank of {name!r}; give its shape in shape_dict")
    return [
        dim.dim_value
        if dim.HasField("dim_value")
        else None
        if dim.dim_param in _NAMELESS
        else str(dim.dim_param)
        for dim in ty.shape.dim
    ]


def _sizes(name: str, shape: Sequence[Any]) -> list[Dim]:
    def size(axis: int, given: Any) -> Dim:
        if isinstance(given, str):
            return named(given)
        is_open = given is None or (isinstance(given, int | np.integer) and given < 0)
        return sym.Var(f"{name}_dim{axis}") if is_open else sym.as_dim(given)

    sizes = [size(axis, given) for axis, given in enumerate(shape)]
    check_shape(sizes)
    return sizes


def parameter(info: onnx.ValueInfoProto, shape: Sequence[Any] | None, dtype: Any) -> tuple[ir.Var, Value]:
    """The parameter for a graph's input, and the value that it holds. `shape` and `dtype` override."""
    name = str(info.name)
    if info.type.WhichOneof("value") not in ("tensor_type", None):
        raise UnsupportedError(f"the input {name!r} is a {info.type.WhichOneof('value')}")
    if dtype is None:
        if not info.type.tensor_type.elem_type:
            raise ModelError(f"the model does not give the element type of {name!r}; give it in dtype_dict")
        dtype = dtype_of(info.type.tensor_type.elem_type)
    elif dtype not in NARROW_BITS:
        dtype = dtypes.canonical(dtype)
    sizes = _sizes(name, _declared_shape(name, info.type.tensor_type) if shape is None else shape)
    var = ir.Var(name, ir.TensorType(sizes, storage(dtype)))
    return var, as_type(var, dtype)


def type_proto(value: Value | None) -> onnx.TypeProto:
    """The ONNX type of a value."""
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(code, [d if isinstance(d, int) else None for d in value.shape])
