"""The operator, and its converter from ONNX."""

from relax import op
from relax.errors import IRError
from relax.te import Tensor


@op.operator("acme.snake")
def snake(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """The periodic activation `x + sin(alpha * x) ** 2 / alpha`."""
    if alpha == 0:
        raise IRError("alpha must not be 0")
    wave = op.sin(x * alpha)
    return x + wave * wave / alpha


def from_onnx(node, x, *, alpha: float = 1.0):
    """A converter is given the node, its inputs by position and its attributes by keyword."""
    return snake(x, alpha=alpha)
