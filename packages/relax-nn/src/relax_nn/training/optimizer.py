"""Optimisers. Each takes the steps that PyTorch's of the same name does."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from relax import dtypes, ir, op
from relax.errors import InputError

__all__ = ["SGD", "Adam", "AdamW", "MomentumSGD", "Optimizer"]


class Step(NamedTuple):
    """What the updates of all parameters share. Both are float64 scalars."""

    number: Any
    """It is 1 in the first step."""
    learning_rate: Any


def _checked(name: str, value: float, below: float = math.inf) -> float:
    if not isinstance(value, int | float | np.floating) or not 0 <= value < below:
        raise InputError(f"{name} must be at least 0 and less than {below}, not {value!r}")
    return float(value)


class Optimizer:
    """A subclass names the tensors that it keeps for each parameter, and defines `update`."""

    moments: ClassVar[Sequence[str]] = ()

    def __init__(self, lr: float, weight_decay: float = 0) -> None:
        self.lr, self.weight_decay = _checked("lr", lr), _checked("weight_decay", weight_decay)
        self.param_list: list[ir.Var] = []

    def update(self, step: Step, param: Any, gradient: Any, *moments: Any) -> Sequence[Any]:
        """The new parameter, and then its new moments. Those start as zeros."""
        raise NotImplementedError

    def _decayed(self, param: Any, gradient: Any) -> Any:
        """The gradient with that of the weight decay added."""
        return gradient + param * self.weight_decay if self.weight_decay else gradient

    def stepped(self, step: Step, param: Any, gradient: Any, *moments: Any) -> list[Any]:
        """`update`, worked out in at least float32, in which the moments are kept too."""
        wide = dtypes.arithmetic(param.dtype)
        new, *rest = self.update(step, op.astype(param, wide), op.astype(gradient, wide), *moments)
        return [op.astype(new, param.dtype), *rest]

    @staticmethod
    def moment_type(param: Any) -> ir.TensorType:
        return ir.TensorType(param.shape, dtypes.arithmetic(param.dtype))

    # For a step of one's own making, as in TVM. `SetupTrainer` needs none of these.

    def init(self, params: ir.Var | Sequence[ir.Var]) -> Self:
        """Choose the parameters that `get_function` updates, and set `state` to that of the first step.

        It is the number of steps so far, and then the first moment of each parameter, the second, and so on.
        """
        self.param_list = [params] if isinstance(params, ir.Var) else list(params)
        types = [self.moment_type(param) for _ in self.moments for param in self.param_list]
        zeros = [np.zeros([int(size) for size in ty.known or ()], ty.dtype) for ty in types]
        self.state = (np.zeros((), np.int64), *zeros)
        return self

    def get_function(self) -> ir.Function:
        """The function `(params, gradients, state) -> (new params, new state)`, in which each is a tuple."""
        if not (count := len(self.param_list)):
            raise InputError("call init(params) before get_function()")
        types = ir.TupleType([param.ty or ir.ObjectType() for param in self.param_list])
        params, gradients = ir.Var("params", types), ir.Var("gradients", types)
        state = ir.Var("optim_states", ir.TupleType([ir.TensorType(x.shape, x.dtype) for x in self.state]))
        steps_before, *moments = state
        number = steps_before + 1
        step = Step(op.astype(number, "float64"), ir.const(self.lr, "float64"))
        updated = [self.stepped(step, params[i], gradients[i], *moments[i::count]) for i in range(count)]
        new_params, *new_moments = zip(*updated)
        result = ir.Tuple([ir.Tuple(new_params), ir.Tuple([number, *chain(*new_moments)])])
        return ir.rewrite_bindings(ir.Function([params, gradients, state], result))


class SGD(Optimizer):
    """Plain gradient descent."""

    def update(self, step: Step, param: Any, gradient: Any, *moments: Any) -> Sequence[Any]:
        return [param - op.astype(step.learning_rate, param.dtype) * self._decayed(param, gradient)]


class MomentumSGD(Optimizer):
    """Gradient descent with momentum, as in PyTorch's `SGD`."""

    moments = ("velocity",)

    def __init__(
        self,
        lr: float,
        momentum: float,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.momentum, self.dampening = _checked("momentum", momentum), _checked("dampening", dampening)
        self.nesterov = nesterov

    def update(self, step: Step, param: Any, gradient: Any, *moments: Any) -> Sequence[Any]:
        gradient = share = self._decayed(param, gradient)
        if self.dampening and self.momentum:  # the first velocity is the gradient itself
            is_later_step = op.minimum(step.number - 1, 1)
            share = gradient * op.astype(1 - is_later_step * self.dampening, param.dtype)
        velocity = moments[0] * self.momentum + share
        direction = gradient + velocity * self.momentum if self.nesterov else velocity
        return [param - op.astype(step.learning_rate, param.dtype) * direction, velocity]


class Adam(Optimizer):
    """Adam as in PyTorch, which adds the weight decay to the gradient."""

    moments = ("mean", "mean_square")

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.beta1, self.beta2 = (_checked("each of betas", beta, below=1) for beta in betas)
        self.eps = _checked("eps", eps)

    def update(self, step: Step, param: Any, gradient: Any, *moments: Any) -> Sequence[Any]:
        return self._moved(step, param, self._decayed(param, gradient), *moments)

    def _moved(self, step: Step, param: Any, gradient: Any, mean: Any, mean_square: Any) -> Sequence[Any]:
        mean = mean * self.beta1 + gradient * (1 - self.beta1)
        mean_square = mean_square * self.beta2 + gradient * gradient * (1 - self.beta2)
        # Both averages start at 0, and so are too small by these factors.
        mean_bias = 1 - op.power(ir.const(self.beta1, "float64"), step.number)
        square_bias = 1 - op.power(ir.const(self.beta2, "float64"), step.number)
        step_size = op.astype(step.learning_rate / mean_bias, param.dtype)
        root_mean_square = op.sqrt(mean_square) * op.astype(op.rsqrt(square_bias), param.dtype)
        return [param - step_size * mean / (root_mean_square + self.eps), mean, mean_square]


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter itself, and is no part of the gradient."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)

    def update(self, step: Step, param: Any, gradient: Any, *moments: Any) -> Sequence[Any]:
        kept = op.astype(1 - step.learning_rate * self.weight_decay, param.dtype)
        return self._moved(step, param * kept, gradient, *moments)
