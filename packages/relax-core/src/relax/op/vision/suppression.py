"""Choosing among boxes that overlap."""

from collections.abc import Sequence

from relax import sym, te, tir
from relax.errors import ShapeError
from relax.op.definition import float_dtype, operator, require_equal, require_rank
from relax.op.indexing import pick
from relax.op.manipulation import require_choice, reshape
from relax.op.sets import true_positions
from relax.op.sorting import argsort
from relax.op.statistics import sum
from relax.sym import Dim
from relax.te import Tensor


def _overlap(a: Sequence[tir.Expr], b: Sequence[tir.Expr]) -> tir.Expr:
    """Intersection over union, for boxes given as two low coordinates and two high ones."""
    sides = [tir.max(tir.min(a[k + 2], b[k + 2]) - tir.max(a[k], b[k]), 0) for k in range(2)]
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return tir.select(shared > 0, shared / (areas[0] + areas[1] - shared), 0)


@operator("vision.all_class_non_max_suppression")
def all_class_non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    output_format: str = "onnx",
) -> tuple[Tensor, Tensor]:
    """For each image and class, take boxes by falling score unless they overlap one already taken.

    `boxes` is (batch, count, 4), two opposite corners each, and `scores` (batch, classes, count). A box
    needs a score above `score_threshold`, and is dropped for an overlap above `iou_threshold`. The results
    are a row (image, class, box) for each one taken, and their number as a vector of one.
    """
    require_choice(output_format, ("onnx",), "output_format")
    require_rank(boxes, 3, "the boxes")
    require_rank(scores, 3, "the scores")
    float_dtype(boxes)
    batch, classes, count = scores.shape
    for size, expected in zip(boxes.shape, (batch, count, 4)):
        require_equal(size, expected, "the sizes of the boxes and of (batch, count, 4)")
    limit = reshape(max_output_boxes_per_class, ())[()].astype("int64")
    threshold = reshape(iou_threshold, ())[()]
    order = argsort(scores, descending=True, dtype="int64")

    def box(image: Dim, number: tir.Expr) -> list[tir.Expr]:
        ends = [tir.widen(boxes[image, number, k]) for k in range(4)]
        return [extreme(ends[k], ends[k + 2]) for extreme in (tir.min, tir.max) for k in range(2)]

    def write(builder: tir.Builder, taken: Tensor, winners: Tensor) -> None:
        with builder.parallel((batch, classes)) as (image, label):
            found = builder.declare(0, "found")
            with builder.loop(count) as rank:
                number = builder.let(order[image, label, rank])
                keep = builder.declare(found < limit, "keep")
                if score_threshold is not None:
                    builder.assign(
                        keep, keep & (scores[image, label, number] > reshape(score_threshold, ())[()])
                    )
                mine, other = [builder.let(end) for end in box(image, number)], builder.declare(0, "other")
                with builder.repeat_while(keep & (other < found)):
                    builder.assign(
                        keep, ~(_overlap(mine, box(image, winners[image, label, other])) > threshold)
                    )
                    builder.assign(other, other + 1)
                builder.store(taken, (image, label, rank), keep)
                with builder.when(keep):
                    builder.store(winners, (image, label, found), number)
                    builder.assign(found, found + 1)

    taken, _ = te.extern([(scores.shape, "bool"), (scores.shape, "int64")], write, "suppression")
    positions = true_positions(taken)

    def element(row: Dim, column: Dim) -> tir.Expr:
        place = sym.unravel(tir.as_index(positions[row]), scores.shape)
        return pick([*place[:2], order[place]], column)

    return te.compute((positions.size, 3), element, "selected"), te.from_dims([positions.size])


@operator("vision.get_valid_counts")
def get_valid_counts(
    data: Tensor, score_threshold: float = 0.0, id_index: int = 0, score_index: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Move to the front the boxes of (batch, count, fields) whose score is above `score_threshold`.

    Their class must not be negative either, unless `id_index` is. The results are how many each image
    has, the boxes, and their old positions; the last two are filled up with -1.
    """
    require_rank(data, 3, "the boxes")
    if score_index < 0:
        raise ShapeError(f"score_index must not be negative, but is {score_index}")
    te.require(max(id_index, score_index) < data.shape[2], "a box has no field at id_index or score_index")

    def is_valid(image: Dim, number: Dim) -> tir.Expr:
        valid = data[image, number, score_index] > score_threshold
        return tir.as_expr(valid if id_index < 0 else valid & (data[image, number, id_index] >= 0))

    valid = te.compute(data.shape[:2], is_valid, "valid")
    counts, order = sum(valid.astype("int32"), 1), argsort(valid, descending=True)
    moved = te.compute(
        data.shape, lambda b, k, f: tir.select(k < counts[b], data[b, order[b, k], f], -1), "boxes"
    )
    return (
        counts,
        moved,
        te.compute(order.shape, lambda b, k: tir.select(k < counts[b], order[b, k], -1), "positions"),
    )
