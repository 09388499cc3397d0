"""Non-maximum suppression. Outputs have a fixed size, with a count of the rows that are filled."""

from __future__ import annotations

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.tflite.layer import Layer, integer, ranked
from shohin.formats.tflite.operators.custom import flexible_options
from shohin.formats.tflite.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64
from shohin.ir.shapes import require
from shohin.ops import rearrange

MOST_DETECTIONS = 2**20


def _survivors(
    boxes: Value, scores: Value, wanted: Value, overlap: Value, limit: int
) -> tuple[Value, Value]:
    """For scores [rows, n]: each row's boxes from best to worst, and which of those are kept."""
    order = ops.argsort(scores, -1, descending=True)
    candidates = ops.gather_elements(wanted, order, 1)
    ordered = ops.gather(boxes, order, check=False)
    return order, ops.suppress(ordered, candidates, overlap, ops.constant(limit, INT64))


def _first(values: Value, count: int) -> Value:
    """The first `count` rows, padded with zeros if there are fewer."""
    require(0 <= count <= MOST_DETECTIONS, f"cannot give {count} detections")
    return ops.pad_constant(values, [(0, count - values.shape[0]), *[(0, 0)] * (values.rank - 1)])


def _select(
    boxes: Value, scores: Value, wanted: Value, overlap: Value, limit: int
) -> tuple[Value, Value]:
    """The positions of the best `limit` boxes that survive, and a mask that excludes padding."""
    scores, wanted = ops.expand_axis(scores, 0), ops.expand_axis(wanted, 0)
    order, kept = _survivors(boxes, scores, wanted, overlap, limit)
    positions, count = ops.compact(kept)
    chosen = _first(ops.gather(ops.reshape(order, [order.size]), positions, check=False), limit)
    return chosen, ops.iota([limit]) < count


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    layer: Layer,
    boxes: Value,
    scores: Value,
    limit: Value,
    overlap: Value,
    threshold: Value,
    sigma: Value | None = None,
) -> list[Value]:
    if sigma is not None and ops.known(sigma).any():
        raise UnsupportedError("soft suppression is not supported")
    require(boxes.shape == (*ranked(scores, 1).shape, 4), f"{boxes.type} do not fit {scores.type}")
    first, second = ops.split(boxes, 1, [2, 2])
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 1)
    wanted = scores > ops.reshape(threshold, ())
    chosen, filled = _select(corners, scores, wanted, overlap, integer(limit))
    numbers = ops.cast(ops.where(filled, chosen, 0), INT32)
    their_scores = [] if sigma is None else [ops.where(filled, ops.gather(scores, chosen), 0)]
    return [numbers, *their_scores, ops.reduce_sum(ops.cast(filled, INT32))]


def _decoded(encodings: Value, anchors: Value, scales: list[float]) -> Value:
    """Corners, from offsets and log sizes relative to anchors of (y, x, height, width)."""
    relative = ops.slice_axis(encodings, 1, 0, 4) / ops.constant(scales, FLOAT32)
    offsets, growth = ops.split(relative, 1, [2, 2])
    centres, sizes = ops.split(anchors, 1, [2, 2])
    centres, halves = centres + offsets * sizes, ops.exp(growth) * sizes * 0.5
    return ops.concat([centres - halves, centres + halves], 1)


@operator("custom TFLite_Detection_PostProcess", fixed_range=True)
def detection_post_process(
    layer: Layer, encodings: Value, predictions: Value, anchors: Value, *, packed: bytes
) -> list[Value]:
    """An SSD detector's boxes, classes, scores and count."""
    options = flexible_options(
        packed,
        max_detections=0,
        max_classes_per_detection=1,
        detections_per_class=100,
        use_regular_nms=False,
        nms_score_threshold=0.0,
        nms_iou_threshold=0.0,
        num_classes=0,
        y_scale=0.0,
        x_scale=0.0,
        h_scale=0.0,
        w_scale=0.0,
        _output_quantized=False,
        _support_output_type_float_in_quantized_op=False,
    )
    if options["max_classes_per_detection"] != 1:
        raise UnsupportedError("more than one class for a detection is not supported")
    count = ranked(anchors, 2).shape[0]
    classes, limit = options["num_classes"], options["max_detections"]
    require(
        ranked(encodings, 3).shape[:2] == ranked(predictions, 3).shape[:2] == (1, count)
        and predictions.shape[2] - classes in (0, 1)  # There may be a background class first.
        and predictions.dtype == FLOAT32
        and min(classes, count) > 0,
        f"{encodings.type} and {predictions.type} do not fit {count} anchors and {classes} classes",
    )
    scales = [options[f"{axis}_scale"] for axis in "yxhw"]
    boxes = _decoded(ops.reshape(encodings, (count, -1)), anchors, scales)
    table = ops.slice_axis(ops.reshape(predictions, (count, -1)), 1, -classes, None)
    threshold = options["nms_score_threshold"]
    overlap = ops.constant(options["nms_iou_threshold"], FLOAT32)
    if options["use_regular_nms"]:
        table = ops.transpose(table, (1, 0))
        order, kept = _survivors(
            boxes, table, table >= threshold, overlap, options["detections_per_class"]
        )
        remaining = ops.where(kept, ops.gather_elements(table, order, 1), -np.inf)
        scores, best = rearrange.top_k(ops.reshape(remaining, [-1]), min(limit, table.size))
        filled = _first(scores > -np.inf, limit)
        chosen = _first(ops.gather(ops.reshape(order, [-1]), best), limit)
        labels, scores = _first(best / count, limit), _first(scores, limit)
    else:
        highest = ops.reduce_max(table, 1)
        chosen, filled = _select(boxes, highest, highest >= threshold, overlap, limit)
        labels = ops.gather(ops.arg_extreme("maximum", table, 1), chosen)
        scores = ops.gather(highest, chosen)
    results = [
        ops.where(ops.expand_axis(filled, 1), ops.gather(boxes, chosen), 0),
        ops.where(filled, ops.cast(labels, FLOAT32), 0),
        ops.where(filled, scores, 0),
        ops.reduce_sum(ops.cast(filled, FLOAT32)),
    ]
    return [ops.expand_axis(each, 0) for each in results]
