"""Losses. Each gives what PyTorch's of the same kind does."""

from typing import Any

from relax import ir, op
from relax.errors import InputError

__all__ = ["CategoricalCrossEntropyLoss", "CrossEntropyLoss", "L1Loss", "Loss", "MSELoss"]


class Loss:
    """A subclass defines `forward(*predictions, *targets)` with operators.

    It is given the model's first `num_backbone_outputs` outputs.
    """

    num_backbone_outputs = 1

    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"the reduction is 'mean', 'sum' or 'none', not {reduction!r}")
        self.reduction = reduction

    def forward(self, *values: Any) -> Any:
        raise NotImplementedError

    def target_types(self, *predictions: ir.TensorType) -> list[ir.Type]:
        """The types of the targets, unless the user states others."""
        return list(predictions)

    def reduced(self, losses: Any) -> Any:
        """The mean or the sum of the loss of each element, as `reduction` says."""
        if self.reduction == "none":
            return losses
        return op.mean(losses) if self.reduction == "mean" else op.sum(losses)

    def __call__(self, *arguments: ir.Var | ir.Type) -> ir.Function:
        """The loss as a function, whose parameters are the given variables or have the given types."""
        params = [x if isinstance(x, ir.Var) else ir.Var(f"argument{i}", x) for i, x in enumerate(arguments)]
        return ir.rewrite_bindings(ir.Function(params, self.forward(*params)))


class L1Loss(Loss):
    """The absolute difference between the predictions and the targets."""

    def forward(self, *values: Any) -> Any:
        predictions, targets = values
        return self.reduced(op.abs(predictions - targets))


class MSELoss(Loss):
    """The squared difference between the predictions and the targets."""

    def forward(self, *values: Any) -> Any:
        predictions, targets = values
        return self.reduced(op.square(predictions - targets))


class CrossEntropyLoss(Loss):
    """Takes scores of (batch, classes, ...), each target's class, and perhaps a weight for each class."""

    def __init__(self, reduction: str = "mean", ignore_index: int = -100) -> None:
        super().__init__(reduction)
        self.ignore_index = ignore_index

    def target_types(self, *predictions: ir.TensorType) -> list[ir.Type]:
        dims = predictions[0].dims or ()
        return [ir.TensorType([*dims[:1], *dims[2:]] if len(dims) > 1 else [], "int64")]

    def forward(self, *values: Any) -> Any:
        scores, targets, *weights = values
        logs = op.nn.log_softmax(scores, min(len(scores.shape) - 1, 1))
        return op.nn.nll_loss(
            logs, targets, *weights, reduction=self.reduction, ignore_index=self.ignore_index
        )


class CategoricalCrossEntropyLoss(Loss):
    """Takes scores of (batch, classes), and each class's probability, as in a one-hot row."""

    def forward(self, *values: Any) -> Any:
        scores, targets, *weights = values
        terms = op.nn.log_softmax(scores) * op.astype(targets, scores.dtype)
        return self.reduced(-op.sum(terms * weights[0] if weights else terms, -1))
