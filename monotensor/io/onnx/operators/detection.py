"""The operators of object detectors."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import monotensor as mt
from monotensor.io.onnx.registry import Array, Int, Number, Setting, operator
from monotensor.io.onnx.values import Known, UnknownValueError, as_tensor, numbers
from monotensor.nn.resizing import as_index, taps_around
from monotensor.tensors.tensor import AnyTensor


@operator("NonMaxSuppression")
def suppress_overlaps(
    boxes: Array,
    scores: Array,
    most: Int = 0,
    iou_threshold: Number = 0.0,
    score_threshold: Number = -np.inf,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Known:
    first, second = boxes[..., :2], boxes[..., 2:]
    corners = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    lows, highs = np.minimum(*corners), np.maximum(*corners)
    rows = []
    for image, kind in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[image, kind], kind="stable")
        left = order[scores[image, kind, order] > score_threshold]
        for _ in range(min(most, len(left))):
            if len(left):
                rows.append((image, kind, left[0]))
                left = left[1:][~(_overlaps(lows[image, left], highs[image, left]) > iou_threshold)]
    return Known.of(np.array(rows, np.int64).reshape(-1, 3))


def _overlaps(lows: NDArray[Any], highs: NDArray[Any]) -> Any:
    """The intersection over the union, of the first box with each other one."""
    areas = (highs - lows).prod(-1)
    shared = (np.minimum(highs[0], highs[1:]) - np.maximum(lows[0], lows[1:])).clip(0).prod(-1)
    return np.divide(shared, areas[0] + areas[1:] - shared, out=np.zeros_like(shared), where=shared > 0)


@operator("RoiAlign", since=16)
def roi_align(
    x: AnyTensor,
    rois: Setting,
    images: AnyTensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> AnyTensor:
    """The samples have the axes (region, row, sample down, column, sample across, channel)."""
    centred, axes = coordinate_transformation_mode == "half_pixel", []
    corners = as_tensor(rois) * spatial_scale - 0.5 * centred
    for column, bins, length, shape in ((1, output_height, x.shape[2], (1, 1, 1)), (0, output_width, x.shape[3], (1,))):
        start, extent = corners[:, column, None, None], (corners[:, column + 2] - corners[:, column])[:, None, None]
        step = (extent if centred else mt.maximum(extent, 1)) / bins
        count = mt.full((), sampling_ratio, x.dtype) if sampling_ratio > 0 else step.ceil()
        sample = mt.arange(sampling_ratio or _most_samples(rois, column, spatial_scale / bins), dtype=x.dtype)
        at = start + mt.arange(bins, dtype=x.dtype)[:, None] * step + (sample + 0.5) * step / count
        inside, used = (at >= -1) & (at <= length), (sample < count).broadcast_to(at.shape)
        at, inside, used = (
            each.reshape(at.shape[0], *[1] * (3 - len(shape)), *at.shape[1:], *shape) for each in (at, inside, used)
        )
        taps = taps_around(at.clip(0, length - 1), cubic=False)
        axes.append(([(as_index(place, length)[..., 0], mt.where(inside & used, w, 0)) for place, w in taps], used))
    (rows, down), (columns, across) = axes
    pixels, image = mt.moveaxis(x, 1, -1), images.reshape(images.shape[0], 1, 1, 1, 1)
    terms = mt.stack([pixels[image, row, column] * (a * b) for row, a in rows for column, b in columns])
    if mode == "max":
        pooled = mt.where((down & across).any((2, 4)), mt.where(down & across, terms, -np.inf).max((0, 3, 5)), 0)
    else:
        pooled = terms.sum((0, 3, 5)) / mt.maximum((down & across).sum((2, 4)), 1)
    return mt.moveaxis(pooled, -1, 1)


def _most_samples(rois: Setting, column: int, scale: float) -> int:
    """Without a sampling ratio, each bin has a sample for each pixel that it spans."""
    if (boxes := numbers(rois)) is None:
        raise UnknownValueError("without a sampling_ratio, its regions must be known to trace it", [1])
    return int((boxes[:, column + 2] - boxes[:, column]).max(initial=0) * scale) + 2


@operator("RoiAlign")
def uncentred_roi_align(x: AnyTensor, rois: Setting, images: AnyTensor, **options: Any) -> AnyTensor:
    return roi_align(x, rois, images, **{"coordinate_transformation_mode": "output_half_pixel", **options})
