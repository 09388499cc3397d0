"""Each operator against OpenVINO, read both as written here and as OpenVINO writes it again."""

import itertools

import numpy as np
import pytest

import shohin
from tests.formats.openvino.support import (
    Net,
    assert_all_close,
    in_numpy,
    in_openvino,
    in_shohin,
    one_layer,
    resaved,
)

RANDOM = np.random.default_rng(0)
CASES = []


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def uniform(low, high, *shape):
    return RANDOM.uniform(low, high, shape).astype(np.float32)


def whole(low, high, *shape, dtype=np.int32):
    return RANDOM.integers(low, high, shape).astype(dtype)


def fixed(array):
    """As a constant, in its own type."""
    return list(array)


def case(type, opset, *inputs, **attributes):
    CASES.append(pytest.param(type, opset, inputs, attributes, id=f"{type}-{opset}"))


def each(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


X, IMAGE = normal(2, 3, 4), normal(2, 4, 7, 6)
SPECIAL = np.float32([0, -1, np.inf, -np.inf, np.nan])
FLAGS = whole(0, 2, 2, 3, 4, dtype=bool)

for name in (
    *("Abs", "Asinh", "Atan", "Ceiling", "Cos", "Cosh", "Erf", "Exp", "Floor", "HSigmoid"),
    *("HSwish", "Identity", "Mish", "Negative", "ReLU", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("SoftPlus", "SoftSign", "Swish", "Tanh"),
):
    case(name, 16, X * 3)
for name in ("Acos", "Asin", "Atanh", "Tan"):
    case(name, 4, uniform(-0.99, 0.99, 9))
for name in ("Acosh", "Log", "Sqrt"):
    case(name, 4, uniform(1, 9, 9))
for name in ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference"):
    case(name, 1, X, normal(3, 1))
for name in ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"):
    case(name, 1, whole(0, 3, 4, 5), whole(0, 3, 5))
for name in ("Mod", "FloorMod", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    case(name, 13, whole(-9, 9, 4, 4), np.int32([3, -4, 5, -2]))
for name in ("BitwiseLeftShift", "BitwiseRightShift"):
    case(name, 15, whole(-99, 99, 4), whole(0, 4, 4))
for name in ("LogicalAnd", "LogicalOr", "LogicalXor"):
    case(name, 1, FLAGS, FLAGS[::-1].copy(), auto_broadcast="none")
for name in ("IsNaN", "IsFinite"):
    case(name, 10, SPECIAL)
case("IsInf", 10, SPECIAL, detect_negative=False, detect_positive=True)
case("LogicalNot", 1, FLAGS)
case("BitwiseNot", 13, whole(-9, 9, 5))
case("Divide", 1, whole(-9, 9, 4, 4), np.int32([3, -4, 5, -2]), m_pythondiv=True)
case("Power", 1, uniform(0.1, 2, 3, 4), X)
case("Select", 1, FLAGS, X, normal(4))
for mode in ("half_to_even", "half_away_from_zero"):
    case("Round", 5, np.arange(-3, 3, 0.25, np.float32), mode=mode)
case("Clamp", 1, X, min=-0.5, max=0.25)
case("Clamp", 1, whole(-9, 9, 20), min=-2.5, max=1e30)
case("Elu", 1, X, alpha=0.3)
case("Selu", 1, X, fixed(normal(1)), fixed(normal(1)))
case("Gelu", 2, X)
case("Gelu", 7, X, approximation_mode="TANH")
case("HardSigmoid", 1, X, 0.3, 0.6)
case("Swish", 4, X, 1.7)
case("PReLU", 1, IMAGE, fixed(normal(4)))
case("PReLU", 1, IMAGE, fixed(normal(1, 4, 1, 6)))
for type in ("i32", "i8", "f16", "boolean"):
    case("Convert", 1, X * 9, destination_type=type)
case("ConvertLike", 1, X * 9, whole(0, 2, 1))
case("FakeQuantize", 1, X, fixed(uniform(-2, -1, 3, 1)), 1.2, -3.0, 5.0, levels=16)
case("FakeQuantize", 1, normal(20), 0.1, 0.1, -1.0, 1.0, levels=2)

for name, keep in itertools.product(("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2"), (0, 1)):
    case(f"Reduce{name}", 4, X, [0, -1], keep_dims=bool(keep))
for name in ("ReduceLogicalAnd", "ReduceLogicalOr"):
    case(name, 1, FLAGS, [1], keep_dims=False)
for options in each(exclusive=[False, True], reverse=[False, True]):
    case("CumSum", 3, X, -1, **options)
case("Softmax", 1, X, axis=1)
case("SoftMax", 8, X, axis=-3)
case("LogSoftmax", 5, X, axis=-1)
for options in each(mode=["max", "min"], sort=["value", "index"]):
    case("TopK", 11, IMAGE, 3, outputs=2, axis=2, index_element_type="i64", stable=True, **options)
case("TopK", 1, X, 1, outputs=2, axis=1, mode="max", sort="value")

VECTORS = [fixed(uniform(0.5, 2, 4)) for _ in range(4)]
case("BatchNormInference", 5, IMAGE, *VECTORS, epsilon=0.1)
case("BatchNormInference", 1, *VECTORS[:2], IMAGE, *VECTORS[2:], epsilon=0.1)
case("GroupNormalization", 12, IMAGE, *VECTORS[:2], num_groups=2, epsilon=0.1)
for options in each(normalize_variance=[False, True], across_channels=[False, True]):
    case("MVN", 2, IMAGE, eps=0.1, **options)
for mode in ("INSIDE_SQRT", "OUTSIDE_SQRT"):
    case("MVN", 6, IMAGE, [-1], eps=0.1, normalize_variance=True, eps_mode=mode)
for mode in ("add", "max"):
    case("NormalizeL2", 1, IMAGE, [1], eps=2.0, eps_mode=mode)
case("GRN", 1, IMAGE, bias=0.5)
for axes, size in (([1], 3), ([1], 4), ([2, 3], 3)):
    case("LRN", 1, IMAGE, axes, alpha=0.7, beta=0.6, bias=2, size=size)  # OpenVINO rounds a bias.

case("MatMul", 1, X, normal(5, 3), transpose_a=True, transpose_b=True)
case("MatMul", 1, normal(3), X, transpose_a=True, transpose_b=False)
case("Einsum", 7, X, normal(4, 3, 5), equation="abc,cbd->da")
QKV = normal(2, 3, 4, 8), normal(2, 3, 5, 8), normal(2, 3, 5, 8)
case("ScaledDotProductAttention", 13, *QKV, causal=False)
case("ScaledDotProductAttention", 13, normal(2, 3, 5, 8), *QKV[1:], causal=True)
case("ScaledDotProductAttention", 13, *QKV, normal(2, 1, 4, 5), 0.2, causal=False)
case("ScaledDotProductAttention", 13, *QKV, np.tri(4, 5, dtype=bool), causal=False)
case("ScaledDotProductAttention", 13, *QKV, normal(4, 5), 0.2, normal(1, 3, 1, 1), causal=False)

PADDINGS = ["explicit", "valid", "same_upper", "same_lower"]
STEPS = {"strides": [2, 3], "pads_begin": [1, 0], "pads_end": [1, 2]}
for auto_pad in PADDINGS:
    options = {**STEPS, "dilations": [2, 1], "auto_pad": auto_pad}
    case("Convolution", 1, IMAGE, fixed(normal(5, 4, 3, 4)), **options)
    case("GroupConvolution", 1, IMAGE, fixed(normal(2, 3, 2, 3, 4)), **options)
    options["output_padding"] = [1, 0]
    case("ConvolutionBackpropData", 1, IMAGE, fixed(normal(4, 5, 3, 4)), **options)
    case("GroupConvolutionBackpropData", 1, IMAGE, fixed(normal(2, 2, 3, 3, 4)), **options)
    case("ConvolutionBackpropData", 1, IMAGE, fixed(normal(4, 5, 3, 4)), [15, 18], **options)
case("Convolution", 1, X, normal(2, 3, 2), strides=1, dilations=1, pads_begin=2, pads_end=0)
for options in each(exclude_pad=[False, True], auto_pad=PADDINGS, rounding_type=["floor", "ceil"]):
    case("AvgPool", 1, IMAGE, kernel=[4, 4], **STEPS | {"pads_end": [1, 1]}, **options)
for options in each(exclude_pad=[False, True]):
    case("AvgPool", 14, IMAGE, kernel=[4, 4], rounding_type="ceil_torch", **STEPS, **options)
    case("AvgPool", 16, IMAGE, kernel=[2, 3], dilations=[2, 2], **STEPS, **options)
for sizes in ([1, 3], [3, 4], [9, 6]):
    case("AdaptiveAvgPool", 8, IMAGE, sizes)
    case("AdaptiveMaxPool", 8, IMAGE, sizes, outputs=2, index_element_type="i32")

RULES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
for options in [
    *each(mode=["nearest"], coordinate_transformation_mode=RULES, nearest_mode=ROUNDINGS),
    *each(mode=["linear_onnx", "cubic", "linear"], coordinate_transformation_mode=RULES),
    *each(mode=["linear"], antialias=[True]),
    *each(mode=["bilinear_pillow", "bicubic_pillow"], cube_coeff=[-0.75]),
]:
    case("Interpolate", 11, IMAGE, [3, 16], [2, 3], shape_calculation_mode="sizes", **options)
options = {"mode": "linear", "antialias": True, "shape_calculation_mode": "sizes"}
case("Interpolate", 11, normal(1, 2, 5, 7, 6), [2, 3, 4], [2, 3, 4], **options)
for mode in ("nearest", "linear_onnx"):
    options = {"mode": mode, "shape_calculation_mode": "scales", "pads_end": [0, 0, 2, 0]}
    case("Interpolate", 4, IMAGE, [1, 1], fixed(np.float32([1 / 3, 1.7])), [2, 3], **options)
for options in each(mode=["nearest", "linear", "cubic"], align_corners=[False, True]):
    case("Interpolate", 1, IMAGE, [12, 4], axes=[2, 3], **options)
for options in each(mode=["bilinear", "bicubic", "nearest"], padding_mode=["zeros", "reflection"]):
    case("GridSample", 9, IMAGE, normal(2, 3, 5, 2), align_corners=False, **options)

case("ShapeOf", 3, X, output_type="i32")
case("Range", 4, np.array(9, np.int32), 1, -3, output_type="i64")
case("Range", 1, np.array(0.5, np.float32), 2.1, 0.25)
case("Eye", 9, 3, 4, np.array(1), [2], output_type="f32")
case("Reshape", 1, X, [0, -1, 2], special_zero=True)
case("Reshape", 1, X, np.int32([4, 6]), special_zero=False)
case("Squeeze", 1, normal(1, 3, 1, 1), [0, -1])
case("Squeeze", 15, normal(1, 3, 1, 1), allow_axis_skip=False)
case("Unsqueeze", 1, X, [-1, 1])
case("Transpose", 1, X, [1, 2, 0])
case("Broadcast", 3, normal(3, 1), [2, 3, 4], mode="numpy")
case("Broadcast", 3, normal(3, 1), [2, 1, 4], mode="bidirectional")
case("Broadcast", 1, normal(3, 2), [3, 5, 2], [0, 2], mode="explicit")
case("Tile", 1, X, [2, 1])
case("Tile", 1, X, [2, 1, 1, 3])
case("Concat", 1, X, normal(2, 1, 4), X, axis=-2)
case("Split", 1, X, -1, outputs=2, num_splits=2)
case("VariadicSplit", 1, IMAGE, 2, [1, -1, 2], outputs=3)
case("Slice", 8, IMAGE, [-1, 1], [-99, 2**62], [-2, 1], [3, 1])
MASKS = {"begin_mask": [0, 0, 0, 1], "end_mask": [0, 0, 0, 0], "new_axis_mask": [0, 0, 1, 0]}
MASKS |= {"shrink_axis_mask": [1, 0, 0, 0], "ellipsis_mask": [0, 1, 0, 0]}
case("StridedSlice", 1, IMAGE, [-1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 1, -2], **MASKS)
for mode in ("constant", "edge", "reflect", "symmetric"):
    case("Pad", 12, IMAGE, [0, 2, -2, 1], [1, 0, 3, -1], 1.5, pad_mode=mode)
case("Reverse", 1, X, [0, 2], mode="index")
case("Roll", 7, X, [1, -5], [1, -1])
case("ShuffleChannels", 3, IMAGE, axis=-1, group=2)
for mode in ("blocks_first", "depth_first"):
    case("DepthToSpace", 1, normal(2, 8, 3, 2), mode=mode, block_size=2)
    case("SpaceToDepth", 1, normal(2, 3, 4, 6), mode=mode, block_size=2)
case("SpaceToBatch", 2, IMAGE, [1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 3])
case("BatchToSpace", 2, normal(12, 2, 3, 2), [1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2])

case("Gather", 1, X, whole(0, 3, 2, 2), 1)
case("Gather", 8, X, np.int32([-1, 2, 7, -9]), -1, batch_dims=0)
case("Gather", 8, IMAGE, whole(-7, 9, 2, 5), 2, batch_dims=1)
case("Gather", 7, X, whole(0, 4, 2, 3, 2), 2, batch_dims=-1)
case("GatherElements", 6, X, whole(0, 3, 2, 5, 4), axis=1)
for opset in (5, 8):
    case("GatherND", opset, IMAGE, whole(0, 6, 2, 4, 3, 1), batch_dims=2)
case("ScatterUpdate", 3, X, np.int32([2, 0]), normal(2, 2, 4), 1)
for options in each(reduction=["none", "sum", "prod", "min", "max", "mean"], use_init_val=[0, 1]):
    case("ScatterElementsUpdate", 12, X, whole(-3, 3, 2, 3, 2), normal(2, 3, 2), 1, **options)
case("SliceScatter", 15, X, normal(2, 3, 2), [3], [0], [-2], [2])
case("OneHot", 1, whole(-1, 5, 2, 3), 4, 2.0, -1.0, axis=1)
case("OneHot", 16, whole(-3, 4, 6), 4, 2.0, -1.0, axis=-1, negative_indices_mode="normalize")
case("NonZero", 3, whole(0, 2, 2, 3, 4), output_type="i64")

for prefix, gates, states, extra in [
    ("LSTM", 4, 2, {}),
    ("RNN", 1, 1, {}),
    ("GRU", 3, 1, {"linear_before_reset": False}),
    ("GRU", 3, 1, {"linear_before_reset": True}),
]:
    shapes = (gates * 5, 4), (gates * 5, 5), (gates * 5 + 5 * extra.get("linear_before_reset", 0),)
    names = {4: "sigmoid,tanh,tanh", 3: "sigmoid,tanh", 1: "tanh"}[gates]
    options = {"hidden_size": 5, "activations": names, **extra}
    weights = [fixed(normal(*shape)) for shape in shapes]
    starts = [normal(2, 5) for _ in range(states)]
    case(f"{prefix}Cell", 4, normal(2, 4), *starts, *weights, outputs=states, clip=0.8, **options)
    for direction, count in (("reverse", 1), ("bidirectional", 2)):
        weights = [fixed(normal(count, *shape)) for shape in shapes]
        inputs = X, *(normal(2, count, 5) for _ in range(states)), np.int32([3, 2]), *weights
        case(f"{prefix}Sequence", 5, *inputs, outputs=states + 1, direction=direction, **options)

GRID = [3, 4], [60, 100]
for options in [
    {"min_size": [10, 20], "max_size": [30, 50], "flip": True, "step": 0, "clip": True},
    {"min_size": [10], "max_size": [30], "step": 16, "min_max_aspect_ratios_order": False},
    {
        "min_size": [0.2, 0.3],
        "step": -1,
        "scale_all_sizes": False,
        "variance": [0.1, 0.1, 0.2, 0.2],
    },
    {"fixed_size": [32, 21], "density": [2, 3], "step": 20},
    {"fixed_size": [32], "density": [2], "fixed_ratio": [1.5], "aspect_ratio": []},
]:
    case("PriorBox", 8, *GRID, **{"aspect_ratio": [2, 3], "offset": 0.4} | options)
for options in each(step=[0, 16], clip=[False, True]):
    case("PriorBoxClustered", 1, *GRID, width=[9, 40], height=[20, 7], offset=0.5, **options)
CORNERS = np.dstack([low := uniform(0, 0.6, 1, 30, 2), low + uniform(0.2, 0.5, 1, 30, 2)])
for options in each(box_encoding=["corner", "center"], sort_result_descending=[False, True]):
    inputs = np.tile(CORNERS, (2, 1, 1)), uniform(0, 1, 2, 3, 30), 6, 0.3, 0.4
    case("NonMaxSuppression", 9, *inputs, outputs=3, output_type="i32", **options)
PRIORS = np.stack([CORNERS.reshape(1, -1), uniform(0.05, 0.2, 1, 120)], 1)
for options in [
    {"keep_top_k": 20, "top_k": 12, "code_type": "caffe.PriorBoxParameter.CENTER_SIZE"},
    {"keep_top_k": -1, "top_k": 12, "clip_before_nms": True, "background_label_id": -1},
    {"keep_top_k": 99, "clip_after_nms": True, "share_location": False},
]:
    inputs = normal(2, 120 if "top_k" in options else 360), uniform(0, 1, 2, 90), PRIORS
    thresholds = {"nms_threshold": 0.4, "confidence_threshold": 0.3}
    case("DetectionOutput", 8, *inputs, normalized=True, **thresholds, **options)
for options in [
    *each(sort_result_type=["score", "classid"], sort_result_across_batch=[False, True]),
    {"sort_result_type": "score", "normalized": False, "nms_top_k": 9, "background_class": 1},
]:
    inputs = np.tile(CORNERS, (2, 1, 1)) * 20, uniform(0, 1, 2, 3, 30)
    options |= {"outputs": 3, "score_threshold": 0.3, "keep_top_k": 25, "output_type": "i32"}
    case("MulticlassNms", 9, *inputs, iou_threshold=0.4, **options)
    decay = "linear" if "normalized" in options else "gaussian"
    case("MatrixNms", 8, *inputs, post_threshold=0.4, decay_function=decay, **options)
REGIONS = np.float32([[1, 2, 9, 11], [-3, 0.5, 4, 20], [5, 5, 5.5, 5.2]])
for options in each(
    mode=["avg", "max"], aligned_mode=["asymmetric", "half_pixel_for_nn", "half_pixel"]
):
    options |= {"pooled_h": 2, "pooled_w": 3, "sampling_ratio": 2 * (options["mode"] == "max")}
    case("ROIAlign", 9, IMAGE, REGIONS, np.int32([1, 0, 1]), spatial_scale=0.5, **options)
for method, scale in (("max", 1), ("bilinear", 0.08)):
    regions = np.float32(np.c_[[1, 0, 1], REGIONS * scale])
    case("ROIPooling", 2, IMAGE, regions, pooled_h=2, pooled_w=3, spatial_scale=0.5, method=method)
for options in ({"do_softmax": True, "num": 2}, {"do_softmax": False, "num": 6, "mask": [3, 4]}):
    case("RegionYolo", 1, normal(2, 16, 3, 4), axis=1, end_axis=3, classes=3, coords=4, **options)
case("ReorgYolo", 2, normal(2, 8, 4, 6), stride=2)
for options in each(auto_pad=["valid", "same_upper", "same_lower"]):
    case("ExtractImagePatches", 3, IMAGE, sizes=[2, 3], strides=[2, 1], rates=[1, 2], **options)
SLIDE = {"strides": [2, 1], "dilations": [1, 2], "pads_begin": [1, 0], "pads_end": [1, 0]}
case("Col2Im", 15, normal(2, 12, 8), [7, 6], [2, 3], **SLIDE)
for options in each(bilinear_interpolation_pad=[False, True]):
    inputs = IMAGE, normal(2, 24, 4, 2), normal(6, 2, 2, 3), uniform(0, 1, 2, 12, 4, 2)
    case("DeformableConvolution", 8, *inputs, group=2, deformable_group=2, **SLIDE, **options)

for colours in ("RGB", "BGR"):
    luma, u, v = uniform(0, 255, 2, 4, 6, 1), *uniform(0, 255, 2, 2, 2, 3, 1)
    case(f"NV12to{colours}", 8, luma, np.concatenate([u, v], 3))
    case(f"I420to{colours}", 8, luma, u, v)
    for layout in ("NV12", "I420"):
        case(f"{layout}to{colours}", 8, uniform(0, 255, 2, 9, 4, 1))
case("NV12toRGB", 8, whole(0, 256, 1, 6, 4, 1, dtype=np.uint8))

TABLE, ROWS = normal(9, 2, 3), whole(0, 9, 7)
for reduction in ("sum", "mean"):
    case("EmbeddingBagOffsets", 15, TABLE, ROWS, np.int32([0, 2, 2, 6]), reduction=reduction)
    case("EmbeddingBagPacked", 15, TABLE, whole(0, 9, 3, 4), reduction=reduction)
for default in (-1, 4):
    case("EmbeddingBagOffsets", 15, TABLE, ROWS, np.int32([1, 3, 3]), np.int32(default), normal(7))
case("EmbeddingBagOffsetsSum", 3, TABLE, ROWS, np.int32([0, 0, 5]), np.int32(2))
case("EmbeddingBagPackedSum", 3, TABLE, whole(0, 9, 3, 4), normal(3, 4))
SEGMENTS = np.int32([0, 0, 2, 2, 2, 3, 5])
case("EmbeddingSegmentsSum", 3, TABLE, ROWS, SEGMENTS, np.int32(7), np.int32(1), normal(7))
case("SegmentMax", 16, normal(7, 2), SEGMENTS, fill_mode="ZERO")
case("SegmentMax", 16, normal(7, 2), SEGMENTS, np.int32(4), fill_mode="LOWEST")

for name in ("DFT", "IDFT", "RDFT", "IRDFT"):
    case(name, 9, normal(3, 5, 6, 2), [1])
    case(name, 9, normal(3, 5, 6, 2), [-1, 0, 1], *[[4, -1, 7]] * ("R" not in name))
for options in each(transpose_frames=[False, True]):
    case("STFT", 15, normal(2, 50), uniform(0.2, 1, 11), 16, 5, **options)
for options in each(center=[False, True], normalized=[False, True]):
    length = [40] if options["normalized"] else []
    case("ISTFT", 16, normal(2, 9, 6, 2), uniform(0.2, 1, 13), 16, 4, *length, **options)

for right in (False, True):
    case("SearchSorted", 15, np.sort(whole(0, 9, 2, 7)), whole(-1, 11, 2, 9), right_mode=right)
    case(
        "Bucketize",
        3,
        whole(0, 9, 3, 4),
        np.float32([1, 3, 3.5, 7]),
        with_right_bound=right,
        output_type="i32",
    )
    case("Unique", 10, whole(0, 6, 3, 4), outputs=4, sorted=right, count_element_type="i32")
    scores, lengths = normal(2, 9, 3), np.int32([9, 6])
    case(
        "CTCGreedyDecoderSeqLen",
        6,
        scores,
        lengths,
        *[np.int32(0)] * right,
        outputs=2,
        merge_repeated=right,
    )
    mask = np.float32(np.arange(9)[:, None] < lengths)
    case("CTCGreedyDecoder", 1, normal(9, 2, 3), mask, ctc_merge_repeated=right)
    case("Inverse", 14, normal(2, 5, 5) * (1 - np.eye(5, dtype="f4")), adjoint=right)
    case("Histc", 17, X, bins=5, min=-1.0 * right, max=1.0 * right, preserve_input_type=right)
case("Unique", 10, whole(0, 2, 9, 2), 0, outputs=4)
case("GatherTree", 1, whole(0, 6, 5, 2, 3), whole(0, 3, 5, 2, 3), np.int32([5, 3]), np.int32(2))
case("ReverseSequence", 1, X, np.int32([3, 1, 4]), batch_axis=1, seq_axis=-1)
case("ErfInv", 17, np.float32([-1, -0.9999, -0.6, 0, 0.01, 0.995, 1, 2]))
case("GroupedMatMul", 17, X, fixed(normal(2, 5, 4)))
case("GroupedMatMul", 17, normal(7, 4), fixed(normal(3, 5, 4)), np.int32([2, 2, 7]))
for other in (X, whole(0, 9, 4, dtype=np.uint8), np.int32(3)):
    options = {"promote_unsafe": True, "pytorch_scalar_promotion": True}
    case("ConvertPromoteTypes", 14, whole(0, 9, 4, dtype=np.int8), other, outputs=2, **options)


@pytest.mark.parametrize(("type", "opset", "inputs", "attributes"), CASES)
def test_matches_openvino(tmp_path, type, opset, inputs, attributes):
    path, arrays = one_layer(tmp_path, type, opset, *inputs, **attributes)
    expected = in_openvino(path, *arrays)
    assert_all_close(in_numpy(path, *arrays), expected)
    assert_all_close(in_shohin(resaved(path), *arrays), expected)


@pytest.mark.parametrize("type", ["u1", "u2", "u4", "i4", "nf4", "f4e2m1", "f8e4m3", "bf16", "u8"])
def test_compressed_constants(tmp_path, type):
    data = bytes([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE])
    count = {"u1": 61, "u2": 31, "bf16": 4, "u8": 8, "f8e4m3": 8}.get(type, 16)
    net, x = Net(), np.ones(count, np.float32)
    weights = net.layer("Convert", 1, net.stored(data, type, [count]), destination_type="f32")
    path = net.save(tmp_path / "net.xml", net.layer("Multiply", 1, net.input(x), weights))
    np.testing.assert_allclose(in_numpy(path, x)[0], in_openvino(path, x)[0], 1e-6)


def test_real_transforms_of_other_sizes(tmp_path):
    """OpenVINO's CPU device cannot pad these, so NumPy is the judge."""
    x, axes, sizes = normal(3, 5, 6, 2), [2, 0, 1], [4, 5, 7]
    spectrum, signal = np.fft.rfftn(x, sizes, axes), np.fft.irfftn(x @ [1, 1j], sizes, axes)
    for name, expected in ("RDFT", np.stack([spectrum.real, spectrum.imag], -1)), ("IRDFT", signal):
        path, _ = one_layer(tmp_path, name, 9, x, axes, sizes)
        assert_all_close(in_numpy(path, x), [expected.astype(np.float32)])


@pytest.mark.parametrize("type", ["f8e4m3", "f8e5m2"])
def test_rounding_to_eight_bit_floats(tmp_path, type):
    net = Net()
    rounded = net.layer("FakeConvert", 13, net.input(X), 300.0, 7.0, destination_type=type)
    path = net.save(tmp_path / "net.xml", net.layer("Negative", 1, rounded))
    assert_all_close(in_shohin(path, X), in_openvino(path, X))


@pytest.mark.parametrize(("type", "low", "high"), [("f32", -2.0, 3.0), ("i32", *np.int32([-2, 3]))])
def test_uniform_numbers(tmp_path, type, low, high):
    path, _ = one_layer(tmp_path, "RandomUniform", 8, [4000], low, high, output_type=type)
    model = shohin.load(path)
    (first,), (second,) = (model.run({}).values() for _ in range(2))
    counts = np.histogram(first, 5, (-2, 3))[0]
    assert counts.sum() == 4000 and counts.min() > 700 and first.max() < 3
    assert (first != second).mean() > 0.7


@pytest.mark.parametrize("replacing", [False, True])
def test_multinomial_draws(tmp_path, replacing):
    chances = np.tile(np.float32([2, 0, 1, 5]), (3000, 1))
    options = {"convert_type": "i32", "with_replacement": replacing, "log_probs": False}
    (drawn,) = in_shohin(one_layer(tmp_path, "Multinomial", 13, chances, 3, **options)[0], chances)
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 3000, chances[0] / 8, atol=0.03)
    assert (np.sort(drawn) == [0, 2, 3]).all() != replacing
