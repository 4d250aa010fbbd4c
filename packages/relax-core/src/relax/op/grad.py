"""Operators that steer differentiation."""

from relax.op.definition import operator
from relax.te import Tensor

__all__ = ["no_grad"]


@operator("grad.no_grad")
def no_grad(x: Tensor) -> Tensor:
    """`x`, which `Gradient` treats as a constant."""
    return x
