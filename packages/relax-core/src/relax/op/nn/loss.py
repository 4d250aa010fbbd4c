"""Loss functions."""

from relax import te, tir
from relax.errors import ShapeError
from relax.op.definition import float_dtype, operator, require_equal, require_rank
from relax.op.indexing import require_indices
from relax.op.manipulation import replace_at, require_choice
from relax.op.nn.normalization import widened
from relax.op.statistics import sum
from relax.sym import Dim
from relax.te import Tensor


@operator("nn.cross_entropy_with_logits")
def cross_entropy_with_logits(predictions: Tensor, labels: Tensor) -> Tensor:
    """`-sum(labels * predictions)`, averaged over the batch if there is one. Apply `log_softmax` first."""
    dtype = float_dtype(predictions, labels)
    require_rank(labels, predictions.ndim, "the labels")
    for a, b in zip(predictions.shape, labels.shape):
        require_equal(a, b, "the sizes of predictions and labels")
    total = -sum(widened(predictions) * widened(labels))
    return (total / predictions.shape[0] if predictions.ndim > 1 else total).astype(dtype)


@operator("nn.nll_loss")
def nll_loss(
    predictions: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """The negated log-probability of each target class, times that class's weight.

    `predictions` are (batch, classes, ...) or (classes,). Targets equal to `ignore_index` count for
    nothing. `reduction` is "none", "sum", or "mean", which divides by the sum of the weights used.
    """
    require_choice(reduction, ("mean", "sum", "none"), "the reduction")
    dtype, axis = float_dtype(predictions, weights), min(predictions.ndim - 1, 1)
    if targets.ndim != predictions.ndim - 1:
        raise ShapeError("the targets must have one dimension less than the predictions")
    classes = predictions.shape[axis]
    require_indices(targets, classes, "nll_loss")
    for a, b in zip(replace_at(predictions.shape, axis), targets.shape):
        require_equal(a, b, "the sizes of predictions and targets")
    if weights is not None:
        require_rank(weights, 1, "the weights")
        require_equal(weights.shape[0], classes, "the numbers of weights and classes")

    def weighted(i: tuple[Dim, ...], loss: bool) -> tir.Expr:
        target = targets[i].astype("int64")
        label = tir.checked(tir.select(target == ignore_index, 0, target), classes, "a target of nll_loss")
        weight = tir.widen(tir.const(1, dtype) if weights is None else weights[label])
        value = -predictions[(*i[:axis], label, *i[axis:])] * weight if loss else weight
        return tir.select(target == ignore_index, 0, value)

    losses = te.compute(targets.shape, lambda *i: weighted(i, True), "nll_loss")
    if reduction == "mean":
        return (
            sum(losses) / sum(te.compute(targets.shape, lambda *i: weighted(i, False), "weights"))
        ).astype(dtype)
    return (losses if reduction == "none" else sum(losses)).astype(dtype)
