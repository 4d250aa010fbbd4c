"""The types of arguments, for `Module.export`."""

from relax.ir import TensorType as Tensor

__all__ = ["Tensor"]
