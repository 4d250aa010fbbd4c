"""Resampling and detection, against PyTorch and ONNX's reference evaluator."""

import numpy as np
import torch.nn.functional as F
from onnx import helper
from onnx.reference import ReferenceEvaluator

from relax.op import image, vision
from tests.op.cases.table import Input, case, floats, given, ints, size, torch_case

IMAGE = floats(2, 2, "n", "m")
REGIONS = given([[0, 0.3, 1.2, 7.9, 5.0], [1, -4, -3, 3.1, 2.2], [1, 2, 2, 2.4, 2.3], [0, 3, 1, 24, 11]])
ONNX_NAMES = {
    "rounding_method": "nearest_mode",
    "cubic_alpha": "cubic_coeff_a",
    "cubic_exclude": "exclude_outside",
}
METHODS = ("nearest", "bilinear", "bicubic")


def run_onnx(op_type, *inputs, **attributes):
    names = ["" if value is None else f"x{k}" for k, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs) if name}
    return ReferenceEvaluator(helper.make_node(op_type, names, ["y"], **attributes)).run(None, feeds)[0]


def resize(method, mode, scales=(0.75, 2.5), roi=None, **options):
    """Resize by `scales`, both with the sizes alone and with the scales themselves."""
    attributes = {ONNX_NAMES.get(key, key): value for key, value in options.items()}
    attributes |= {"mode": method.removesuffix("_neighbor"), "coordinate_transformation_mode": mode}

    def build(x):
        sizes = [size(x, axis) * int(scale * 8) // 8 for axis, scale in enumerate(scales)]
        return [image.resize(x, sizes, given, roi, None, method, mode, **options) for given in (None, scales)]

    def reference(x):
        region, sizes = roi and np.float32(roi), (np.array(x.shape) * scales).astype("int64")
        choices = [(None, sizes), (np.float32(scales),)]
        return [run_onnx("Resize", x, region, *choice, **attributes) for choice in choices]

    return case(f"resize {method} {mode} {options}", build, reference, floats("n", "k"), least=3, empty="")


def grid_sample(padding_mode, align_corners):
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    return torch_case(
        f"grid_sample {padding_mode} {align_corners}",
        lambda x, grid: [image.grid_sample(x, grid, method, **options) for method in METHODS],
        lambda x, grid: [F.grid_sample(x, grid.movedim(1, -1), method, **options) for method in METHODS],
        IMAGE,
        floats(2, 2, "k", 3),
        empty="",
    )


def roi_align(mode, sample_ratio, aligned):
    def reference(x, rois):
        return run_onnx(
            "RoiAlign",
            *(x, rois[:, 1:], rois[:, 0].astype("int64")),
            mode=mode[:3],
            output_height=2,
            output_width=3,
            spatial_scale=0.5,
            sampling_ratio=sample_ratio,
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )

    return case(
        f"roi_align {mode}",
        lambda x, rois: vision.roi_align(x, rois, (2, 3), 0.5, sample_ratio, aligned, mode=mode),
        reference,
        floats(2, 1, "n", 6),
        REGIONS,
        empty="",
    )


def pooled_regions(x, rois):
    """For regions inside the image, roi_pool is adaptive pooling of the crop."""
    crops = [x[n, :, y1 : y2 + 1, x1 : x2 + 1] for n, x1, y1, x2, y2 in (rois + 0.5).long()]
    return np.stack([F.adaptive_max_pool2d(crop, 2) for crop in crops])


def suppressed(boxes, scores):
    limits = np.array([4]), np.float32([0.1]), np.float32([-1])
    rows = run_onnx("NonMaxSuppression", boxes, scores, *limits).reshape(-1, 3).astype("int64")
    return [rows, np.array([len(rows)])]


def valid_counts(data):
    return compacted(data, [np.flatnonzero((boxes[:, 0] >= 0) & (boxes[:, 1] > 0.5)) for boxes in data])


def compacted(data, kept):
    moved, positions = np.full_like(data, -1), np.full(data.shape[:2], -1, "int32")
    for n, rows in enumerate(kept):
        moved[n, : len(rows)], positions[n, : len(rows)] = data[n, rows], rows
    return np.int32([len(rows) for rows in kept]), moved, positions


def classic_suppression(data):
    found = vision.get_valid_counts(data, 0.5)
    options = {"iou_threshold": 0.2, "top_k": 6, "max_output_size": 5}
    positions = vision.non_max_suppression(found[1], found[0], found[2], **options)
    boxes = vision.non_max_suppression(
        found[1], found[0], found[2], return_indices=False, invalid_to_bottom=True, **options
    )
    return [positions[0], positions[1], boxes]


def classically_suppressed(data):
    """ONNX's suppression, with the boxes of each class moved far away from the others."""
    kept = []
    for boxes in data:
        best = [k for k in np.argsort(-boxes[:, 1]) if boxes[k, 0] >= 0 and boxes[k, 1] > 0.5][:6]
        apart, limits = boxes[None, best, 2:] + 9 * boxes[best, :1], (np.array([5]), np.float32([0.2]))
        rows = run_onnx("NonMaxSuppression", apart, boxes[None, None, best, 1], *limits).reshape(-1, 3)
        kept.append([best[k] for k in rows[:, 2].astype(int)])
    counts, moved, positions = compacted(data, kept)
    return positions, counts[:, None], moved


def detections(rng, shape, sizes):
    """Rows of a class, a score and two corners."""
    fields = rng.uniform(0, [1, 2, 0.5, 0.5, 0.5, 0.5], shape) + np.array([0, 0, 0, 0, 0.5, 0.5])
    fields[..., 0] = rng.integers(-1, 2, shape[:2])
    return fields


CASES = [
    resize("nearest_neighbor", "half_pixel", rounding_method="round_prefer_floor"),
    resize("nearest_neighbor", "asymmetric", (2, 3), rounding_method="floor"),
    resize("nearest_neighbor", "half_pixel", (2, 3), rounding_method="round_prefer_ceil"),
    resize("nearest_neighbor", "align_corners", rounding_method="ceil"),
    resize("linear", "pytorch_half_pixel", (0.375, 1.5)),
    resize("linear", "half_pixel_symmetric"),
    resize("linear", "tf_crop_and_resize", roi=[0.25, -0.3, 0.8, 1.2], extrapolation_value=9.0),
    resize("linear", "half_pixel", (0.375, 0.75), antialias=1),
    resize("cubic", "asymmetric", cubic_alpha=-0.5, cubic_exclude=1),
    resize("cubic", "half_pixel", (0.375, 1.5), antialias=1),
    torch_case(
        "resize1d",
        lambda x: image.resize1d(x, 8),
        lambda x: F.interpolate(x, 8, mode="linear"),
        floats("k", 2, "m"),
        empty="k",
    ),
    torch_case(
        "resize2d",
        lambda x: image.resize2d(x, (5, size(x, 1)), None, "NHWC", "cubic", "align_corners"),
        lambda x: F.interpolate(x.movedim(3, 1), (5, x.shape[1]), mode="bicubic", align_corners=True).movedim(
            1, 3
        ),
        floats(1, "n", "m", 2),
        empty="",
    ),
    torch_case(
        "resize3d",
        lambda x: image.resize3d(x, 4),
        lambda x: F.interpolate(x, 4, mode="trilinear"),
        floats(1, 2, "n", 4, "k"),
        empty="",
    ),
    torch_case(
        "resize_integers",
        lambda x: image.resize(x, [16], method="cubic"),
        lambda x: F.interpolate(x.double(), (1, 16), mode="bicubic").round().clip(0, 255).byte(),
        ints(1, 1, 1, "n", low=0, high=255, dtype="uint8"),
        empty="",
    ),
    grid_sample("zeros", False),
    grid_sample("border", True),
    grid_sample("reflection", False),
    grid_sample("reflection", True),
    torch_case(
        "grid_sample_3d",
        image.grid_sample,
        lambda x, grid: F.grid_sample(x, grid.movedim(1, -1), align_corners=False),
        floats(1, 2, "n", 3, "k"),
        floats(1, 3, 2, "m", 2, low=-1.2, high=1.2),
        empty="",
    ),
    torch_case(
        "affine_grid",
        lambda theta: [image.affine_grid(theta, (3, 4), align) for align in (True, False)],
        lambda theta: [
            F.affine_grid(theta, (len(theta), 1, 3, 4), align).movedim(-1, 1) for align in (True, False)
        ],
        floats("n", 2, 3),
        empty="",
    ),
    roi_align("avg", 0, True),
    roi_align("max_term", 2, False),
    torch_case(
        "roi_pool",
        lambda x, rois: vision.roi_pool(x, rois, 2, 1.0),
        pooled_regions,
        floats(2, "k", 6, 7),
        given([[1, 0.2, 0.6, 4.4, 5.1], [0, 3, 3, 3, 4]]),
        empty="",
    ),
    case(
        "all_class_non_max_suppression",
        lambda boxes, scores: vision.all_class_non_max_suppression(boxes, scores, 4, 0.1, -1),
        suppressed,
        Input(
            (2, "n", 4),
            "float32",
            lambda rng, shape, _: rng.uniform(0, 1, shape) + np.array([0, 0, 0.3, 0.3]),
        ),
        floats(2, "k", "n"),
        empty="",
    ),
    case(
        "get_valid_counts",
        lambda x: vision.get_valid_counts(x, 0.5),
        valid_counts,
        floats("k", "m", 6, low=-1),
    ),
    case(
        "non_max_suppression",
        classic_suppression,
        classically_suppressed,
        Input(("k", "m", 6), "float32", detections),
        empty="k",
    ),
]
