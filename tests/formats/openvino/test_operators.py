"""Each operator against OpenVINO, read both as written here and as OpenVINO writes it again."""

import itertools

import numpy as np
import pytest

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
