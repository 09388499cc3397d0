"""Object detection: prior boxes, and choosing among the boxes that a detector proposes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.openvino.operators.operands import (
    IndexType,
    as_indices,
    integers,
    only_integer,
    only_number,
    same_lengths,
)
from shohin.formats.openvino.registry import Floats, Integers, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT64, is_float
from shohin.ir.shapes import require
from shohin.ops import rearrange

# A box of one cell: its centre's shift in x and y, its width and height, and whether it is cut
# to the image even without `clip`. All in pixels.
CellBox = tuple[float, float, float, float, bool]
Sorting = Literal["none", "score", "classid"]
MOST_PRIORS = 2**24


def _sizes(grid: Value, image: Value) -> tuple[list[int], list[int]]:
    """The size of the grid and that of the image, each as (width, height)."""
    cells, pixels = integers(grid)[::-1], integers(image)[::-1]
    require(
        len(cells) == len(pixels) == 2 and min(*cells, *pixels) > 0,
        f"cannot lay a grid of {cells} over an image of {pixels}",
    )
    return cells, pixels


def _priors(
    cells: Sequence[int],
    pixels: Sequence[int],
    steps: Sequence[float],
    offset: float,
    boxes: Sequence[CellBox],
    clip: bool,
    variance: Floats,
) -> Value:
    """Two rows: the corners of every cell's boxes as shares of the image, and their variances."""
    require(len(variance) in (0, 1, 4), f"expected one variance or four, found {len(variance)}")
    require(0 < math.prod(cells) * len(boxes) < MOST_PRIORS, f"cannot place {len(boxes)} boxes")
    table = np.array(boxes, np.float64)
    with np.errstate(all="ignore"):
        places = np.stack(np.meshgrid(*map(np.arange, cells)), -1).reshape(-1, 1, 2)
        centres, halves = (places + offset) * steps + table[:, :2], table[:, 2:4] / 2
        low, high = (centres - halves) / pixels, (centres + halves) / pixels
        cut = table[:, 4:] > 0
        corners = np.dstack(
            [np.where(cut, low.clip(0), low), np.where(cut, high.clip(max=1), high)]
        )
        variances = np.broadcast_to(variance or 0.1, corners.shape)
        both = np.stack([corners.clip(0, 1) if clip else corners, variances])
        return ops.constant(both.reshape(2, -1), FLOAT32)


def _stretched(size: float, ratio: float) -> tuple[float, float]:
    return size * math.sqrt(ratio), size / math.sqrt(ratio)


def _dense_boxes(size: float, density: float, ratios: Sequence[float]) -> Iterator[CellBox]:
    require(1 <= density <= 64 and size < 2**31, f"cannot tile boxes of {size} {density} times")
    count = int(density)
    shifts = [(turn + 0.5) * int(size / count) - int(size) // 2 for turn in range(count)]
    for ratio, down, across in itertools.product(ratios, shifts, shifts):
        yield across, down, *_stretched(size, ratio), True


@operator("PriorBox", roles="-")
def prior_box(
    grid: Value,
    image: Value,
    *,
    offset: float,
    min_size: Floats = (),
    max_size: Floats = (),
    aspect_ratio: Floats = (),
    density: Floats = (),
    fixed_ratio: Floats = (),
    fixed_size: Floats = (),
    clip: bool = False,
    flip: bool = False,
    step: float = 0.0,
    variance: Floats = (),
    scale_all_sizes: bool = True,
    min_max_aspect_ratios_order: bool = True,
) -> Value:
    cells, pixels = _sizes(grid, image)
    listed = (*min_size, *max_size, *aspect_ratio, *fixed_ratio, *fixed_size)
    require(all(each > 0 for each in listed), "sizes and ratios must be positive")
    same_lengths(fixed_size=fixed_size, density=density)
    ratios = [1.0]
    for ratio in aspect_ratio:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    if not scale_all_sizes:
        step = pixels[1] / cells[1] if step == -1 else step * pixels[1]
        min_size = tuple(size * pixels[1] for size in min_size)
    boxes: list[CellBox] = []
    for size, count in zip(fixed_size, density, strict=True):
        boxes += _dense_boxes(size, count, fixed_ratio or ratios)
    for number, size in enumerate(min_size):
        larger = [_stretched(math.sqrt(size * each), 1) for each in max_size[number : number + 1]]
        others = [_stretched(size if scale_all_sizes else min_size[0], each) for each in ratios[1:]]
        if not scale_all_sizes and number < len(min_size) - 1:
            others = []
        rest = [*larger, *others] if min_max_aspect_ratios_order else [*others, *larger]
        boxes += [(0, 0, *each, False) for each in [(size, size), *rest]]
    steps = [step or whole / count for whole, count in zip(pixels, cells, strict=True)]
    return _priors(cells, pixels, steps, offset if step else 0.5, boxes, clip, variance)


@operator("PriorBoxClustered", roles="-")
def prior_box_clustered(
    grid: Value,
    image: Value,
    *,
    width: Floats,
    height: Floats,
    offset: float,
    clip: bool = True,
    step: float = 0.0,
    step_w: float = 0.0,
    step_h: float = 0.0,
    variance: Floats = (),
) -> Value:
    cells, pixels = _sizes(grid, image)
    same_lengths(width=width, height=height)
    steps = [step_w or step, step_h or step]
    if not any(steps):
        steps = [whole / count for whole, count in zip(pixels, cells, strict=True)]
    boxes = [(0.0, 0.0, *size, False) for size in zip(width, height, strict=True)]
    return _priors(cells, pixels, steps, offset, boxes, clip, variance)


def _counting(extent: int, axis: int, rank: int) -> Value:
    return ops.along_axis(ops.arange(extent), axis, rank)


def _ranked(boxes: Value, scores: Value, count: int) -> tuple[Value, Value, Value]:
    """The best `count` of boxes [batch, classes or 1, n, 4] by scores [batch, classes, n].

    Gives their positions, their scores and their boxes, each with a row for every class.
    """
    batch, kinds, total, _ = boxes.shape
    order = ops.slice_axis(ops.argsort(scores, descending=True), 2, 0, count)
    rows = order + (_counting(batch, 0, 3) * kinds + _counting(kinds, 1, 3)) * total
    ranked = ops.gather(ops.reshape(boxes, (batch * kinds * total, 4)), rows, check=False)
    return order, ops.gather_elements(scores, order, 2), ranked


def _suppressed(boxes: Value, candidates: Value, overlap: Value, limit: Value) -> Value:
    rows = (math.prod(candidates.shape[:2]), candidates.shape[2])
    kept = ops.suppress(
        ops.reshape(boxes, (*rows, 4)), ops.reshape(candidates, rows), overlap, limit
    )
    return ops.reshape(kept, candidates.shape)


@operator("NonMaxSuppression", 5, "-")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    soft_sigma: Value | None = None,
    *,
    box_encoding: Literal["corner", "center"] = "corner",
    sort_result_descending: bool = True,
    output_type: IndexType = "i64",
) -> list[Value]:
    """Rows of (sample, class, box), rows of (sample, class, score), and how many there are."""
    require(
        scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4) and scores.size,
        f"boxes {boxes.type} do not go with scores {scores.type}",
    )
    if soft_sigma is not None and only_number(soft_sigma) != 0:
        raise UnsupportedError("soft suppression is not supported")
    _, classes, count = scores.shape
    first, second = ops.split(ops.expand_axis(boxes, 1), 3, [2, 2])
    if box_encoding == "center":
        first, second = first - second / 2, first + second / 2
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 3)
    order, best, ranked = _ranked(corners, scores, count)
    zero = ops.constant(0, scores.dtype)
    # OpenVINO drops a box whose overlap equals the threshold and `ops.suppress` keeps it, so lower
    # the threshold a little.
    bound = ops.cast(overlap or zero, FLOAT32) * (1 - 2.0**-24)
    passing = best > ops.cast(ops.reshape(threshold or zero, ()), scores.dtype)
    bound = ops.where(bound > 0, bound, -1)
    positions, found = ops.compact(_suppressed(ranked, passing, bound, limit or zero))
    kept = ops.slice_axis(positions, 0, 0, only_integer(found))
    order, best = (ops.reshape(each, [each.size]) for each in (order, best))
    if sort_result_descending:
        kept = ops.gather(kept, ops.argsort(ops.gather(best, kept), descending=True))
    places = [kept / (classes * count), ops.remainder(kept / count, classes)]
    scored = [*(ops.cast(each, scores.dtype) for each in places), ops.gather(best, kept)]
    return [
        as_indices(ops.stack([*places, ops.gather(order, kept)], 1), output_type),
        ops.stack(scored, 1),
        as_indices(ops.constant([kept.size], INT64), output_type),
    ]


def _decoded(moves: Value, priors: Value, by_centre: bool) -> Value:
    """Boxes as (low x, low y, high x, high y), from moves already scaled by their variances."""
    if not by_centre:
        return priors + moves
    (low, high), (shift, growth) = (ops.split(each, -1, [2, 2]) for each in (priors, moves))
    centre, half = shift * (high - low) + (low + high) / 2, ops.exp(growth) * (high - low) / 2
    return ops.concat([centre - half, centre + half], -1)


def _best_overall(kept: Value, scores: Value, count: int) -> Value:
    """The mask with only each sample's `count` highest scores left in it."""
    rows = ops.reshape(ops.where(kept, scores, -math.inf), (kept.shape[0], -1))
    best = ops.slice_axis(ops.argsort(rows, descending=True), 1, 0, count)
    chosen = ops.scatter_elements(
        ops.full(rows.shape, False, bool), best, ops.full(best.shape, True, bool), 1
    )
    return kept & ops.reshape(chosen, kept.shape)


def _listed_boxes(
    kept: Value,
    order: Value,
    scores: Value,
    boxes: Value,
    keep_top_k: int,
    sorting: Sorting,
    across_batch: bool,
    index_type: IndexType,
) -> list[Value]:
    """Rows of (class, score, box), their places among all boxes, and how many each sample has."""
    kept = _best_overall(kept, scores, keep_top_k) if keep_top_k >= 0 else kept
    _, classes, count = kept.shape
    chosen, flat_scores = rearrange.true_positions(kept), ops.reshape(scores, [scores.size])

    def sorted_by(keys: Value, descending: bool = False) -> Value:
        return ops.gather(chosen, ops.argsort(keys, descending=descending), check=False)

    # The sorts are stable, so the last one is the main order and earlier ones break its ties.
    chosen = sorted_by(ops.gather(flat_scores, chosen), descending=True)
    if sorting != "score" or not across_batch:
        chosen = sorted_by(chosen / (classes * count))
    if sorting == "classid":
        chosen = sorted_by(
            ops.remainder(chosen / count, classes) if across_batch else chosen / count
        )
    kinds = ops.cast(ops.remainder(chosen / count, classes), scores.dtype)
    firsts = ops.stack([kinds, ops.gather(flat_scores, chosen)], 1)
    rows = ops.concat([firsts, ops.gather(ops.reshape(boxes, (kept.size, 4)), chosen)], 1)
    places = ops.gather(ops.reshape(order, (kept.size, 1)), chosen)
    counts = ops.reduce_sum(ops.cast(kept, INT64), (1, 2))
    return [rows, as_indices(places, index_type), as_indices(counts, index_type)]


def _candidates(
    boxes: Value, scores: Value, most: int, background: int
) -> tuple[Value, Value, Value, Value]:
    """What `_ranked` gives, with positions across the batch, and a mask without the background."""
    require(
        scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4) and scores.size,
        f"boxes {boxes.type} do not go with scores {scores.type}",
    )
    require(is_float(scores.dtype), f"scores must be floats, not {scores.dtype}")
    batch, classes, count = scores.shape
    order, best, ranked = _ranked(ops.expand_axis(boxes, 1), scores, count if most < 0 else most)
    real = ops.not_equal(_counting(classes, 1, 3), background)
    return order + _counting(batch, 0, 3) * count, best, ranked, real


def _whole_pixels(boxes: Value, normalized: bool) -> Value:
    """A box in pixels includes its last row and column."""
    return boxes if normalized else boxes + ops.constant([0, 0, 1, 1], boxes.dtype)


@operator("MulticlassNms", 8, "-")
def multiclass_suppression(
    boxes: Value,
    scores: Value,
    counts: Value | None = None,
    *,
    sort_result_type: Sorting = "none",
    sort_result_across_batch: bool = False,
    output_type: IndexType = "i64",
    iou_threshold: float = 0.0,
    score_threshold: float = 0.0,
    nms_top_k: int = -1,
    keep_top_k: int = -1,
    background_class: int = -1,
    nms_eta: float = 1.0,
    normalized: bool = True,
) -> list[Value]:
    if counts is not None or nms_eta < 1:
        raise UnsupportedError("boxes for each class and an nms_eta below 1 are not supported")
    order, best, ranked, real = _candidates(boxes, scores, nms_top_k, background_class)
    bound = ops.constant(iou_threshold * (1 - 2.0**-24) if iou_threshold else -1, FLOAT32)
    passing, limit = real & (best >= score_threshold), ops.constant(best.shape[2])
    kept = _suppressed(_whole_pixels(ranked, normalized), passing, bound, limit)
    listing = keep_top_k, sort_result_type, sort_result_across_batch, output_type
    return _listed_boxes(kept, order, best, ranked, *listing)


@operator("MatrixNms", 8, "-")
def matrix_suppression(
    boxes: Value,
    scores: Value,
    *,
    sort_result_type: Sorting = "none",
    sort_result_across_batch: bool = False,
    output_type: IndexType = "i64",
    score_threshold: float = 0.0,
    nms_top_k: int = -1,
    keep_top_k: int = -1,
    background_class: int = -1,
    decay_function: Literal["linear", "gaussian"] = "linear",
    gaussian_sigma: float = 2.0,
    post_threshold: float = 0.0,
    normalized: bool = True,
) -> list[Value]:
    """SOLOv2's suppression: each score decays by the box's overlap with the better boxes."""
    order, best, ranked, real = _candidates(boxes, scores, nms_top_k, background_class)
    count = best.shape[2]
    better = ops.iota((count, 1)) < ops.iota((1, count))

    def decay(corners: Value) -> list[Value]:
        low, high = ops.split(corners, 1, [2, 2])
        sides = ops.minimum(ops.expand_axis(high, 1), high) - ops.maximum(
            ops.expand_axis(low, 1), low
        )
        touching = ops.reduce_min(sides, 2) >= (0 if normalized else 1)
        shared, areas = (
            ops.reduce("multiply", ops.relu(sides), 2),
            ops.reduce("multiply", ops.relu(high - low), 1),
        )
        overlaps = ops.where(
            better & touching & (shared > 0),
            shared / (ops.expand_axis(areas, 1) + areas - shared),
            0,
        )
        worst = ops.expand_axis(ops.reduce_max(overlaps, 0), 1)
        if decay_function == "gaussian":
            factors = ops.exp((worst * worst - overlaps * overlaps) * gaussian_sigma)
        else:
            factors = (1 - overlaps) / (1 - worst + 1e-10)
        return [ops.reduce_min(ops.where(better, factors, 1), 0)]

    # One class at a time, since each needs a table of all its pairs of boxes.
    by_class = ops.reshape(_whole_pixels(ranked, normalized), (-1, count, 4))
    decayed = best * ops.reshape(ops.scan(decay, [], [by_class], by_class.shape[0])[0], best.shape)
    kept = real & (best > score_threshold) & (decayed > post_threshold)
    sorting = sort_result_type if sort_result_across_batch else "score"  # As OpenVINO does.
    listing = keep_top_k, sorting, sort_result_across_batch, output_type
    return _listed_boxes(kept, order, decayed, ranked, *listing)


def _detection_rows(kept: Value, scores: Value, boxes: Value, length: int) -> Value:
    """Rows of (sample, class, score, box), ended by a row that starts with -1, and then zeros."""
    _, classes, count = kept.shape
    positions, found = ops.compact(kept)
    positions = ops.pad_constant(positions, [(0, length - positions.size)])
    places = [positions / (classes * count), ops.remainder(positions / count, classes)]
    columns = [ops.expand_axis(ops.cast(each, scores.dtype), 1) for each in places]
    for table, width in ((scores, 1), (boxes, 4)):
        columns.append(ops.gather(ops.reshape(table, (kept.size, width)), positions, check=False))
    numbers, end = _counting(length, 0, 2), ops.constant([-1, 0, 0, 0, 0, 0, 0], scores.dtype)
    rows = ops.where(numbers < found, ops.concat(columns, 1), ops.where(numbers > found, 0, end))
    return ops.with_rank(rows, 4)


@operator("DetectionOutput", roles="-")
def detection_output(
    moves: Value,
    scores: Value,
    priors: Value,
    *refinements: Value,
    keep_top_k: Integers,
    nms_threshold: float,
    num_classes: int | None = None,
    background_label_id: int = 0,
    top_k: int = -1,
    variance_encoded_in_target: bool = False,
    code_type: Literal[
        "caffe.priorboxparameter.corner", "caffe.priorboxparameter.center_size"
    ] = "caffe.priorboxparameter.corner",
    share_location: bool = True,
    confidence_threshold: float = 0.0,
    clip_after_nms: bool = False,
    clip_before_nms: bool = False,
    decrease_label_id: bool = False,
    normalized: bool = False,
    input_height: int = 1,
    input_width: int = 1,
    objectness_score: float = 0.0,  # It applies only to refinements.
) -> Value:
    """The last layer of an SSD: decode, suppress within each class, and keep the best."""
    if refinements or decrease_label_id:
        raise UnsupportedError("refined boxes and decrease_label_id are not supported")
    require(
        moves.rank == scores.rank == priors.rank - 1 == 2
        and priors.shape[0] in (1, moves.shape[0])
        and priors.shape[1] in (2, 2 - variance_encoded_in_target)
        and min(priors.shape[2] - 4 + normalized, scores.size, len(keep_top_k)) > 0
        and is_float(scores.dtype),
        f"boxes {moves.type}, scores {scores.type} and priors {priors.type} do not go together",
    )
    batch, count = moves.shape[0], priors.shape[2] // (4 if normalized else 5)
    classes = scores.shape[1] // count if num_classes is None else num_classes
    scores = ops.move_axis(ops.reshape(scores, (batch, count, classes)), 2, 1)
    moves = ops.move_axis(
        ops.reshape(moves, (batch, count, 1 if share_location else classes, 4)), 2, 1
    )
    anchors = ops.reshape(ops.slice_axis(priors, 1, 0, 1), (priors.shape[0], 1, count, -1))
    if not normalized:
        pixels = ops.constant([input_width, input_height] * 2, priors.dtype)
        anchors = ops.slice_axis(anchors, 3, 1, 5) / pixels
    if not variance_encoded_in_target:
        variances = ops.slice(priors, [slice(None), slice(1, 2), slice(4 * count)])
        moves = moves * ops.reshape(variances, anchors.shape)
    boxes = _decoded(moves, anchors, code_type.endswith("center_size"))
    _, best, boxes = _ranked(
        ops.clip(boxes, 0, 1) if clip_before_nms else boxes, scores, count if top_k < 0 else top_k
    )
    require(best.size, "top_k cannot be zero")
    passing = (best > confidence_threshold) & ops.not_equal(
        _counting(classes, 1, 3), background_label_id
    )
    kept = _suppressed(boxes, passing, ops.constant(nms_threshold), ops.constant(count))
    if keep_top_k[0] >= 0:
        kept = _best_overall(kept, best, keep_top_k[0])
    length = keep_top_k[0] if keep_top_k[0] > 0 else classes * (top_k if top_k > 0 else count)
    require(length < MOST_PRIORS, f"cannot list {length} detections")
    return _detection_rows(
        kept, best, ops.clip(boxes, 0, 1) if clip_after_nms else boxes, batch * length
    )
