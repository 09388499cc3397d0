"""ONNX Runtime's further operators for the CPU, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.formats.onnx.building import assert_agrees, floats, integers, single

ROWS, IMAGE, STEP = floats(2, 3, 8), floats(2, 3, 5, 6), np.float32(0.05)
MASK = np.int32([[1, 1, 1], [1, 0, 0]])


def case(operator, *operands, types="f", opset=21, **attributes):
    """`types` has NumPy's letter for each output."""
    name = operator if opset < 21 else f"com.microsoft.{operator}"
    model, inputs = single(name, *operands, outputs=len(types), opset=opset, **attributes)
    for output, letter in zip(model.graph.output, types, strict=True):
        output.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(letter))
    return pytest.param(model, inputs, id=operator)


def octets(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def stored(array):
    """As an initializer, in its own type."""
    return list(array)


def projection(per_column):
    weights = stored(integers(-60, 60, 8, 24, dtype=np.int8))
    scale = stored(np.abs(floats(24)) / 200) if per_column else np.float32(0.004)
    zero = stored(integers(-3, 3, 24, dtype=np.int8)) if per_column else np.int8(2)
    return octets(2, 3, 8), weights, floats(24), np.float32(0.02), scale, MASK, np.uint8(120), zero


def embeddings(segmented):
    tables = stored(octets(9, 8)), stored(octets(5, 8)), stored(octets(2, 8)) if segmented else None
    scales = [np.float32(each / 90) for each in range(1, 6)]
    zeros = [np.uint8(each) for each in range(100, 150, 10)]
    if not segmented:
        scales[2] = zeros[2] = None
    tokens, segments = integers(0, 9, 2, 3, dtype="i4"), MASK if segmented else None
    return tokens, segments, *tables, octets(8), octets(8), MASK, *scales, *zeros


def linear_attention(rule, queries, keys, values, decays):
    tensors = (
        floats(2, 5, heads * size) / 2 for heads, size in ((queries, 4), (keys, 4), (values, 3))
    )
    decay = -np.abs(floats(2, 5, values * decays)) if "gated" in rule else None
    rate = np.abs(floats(2, 5, values)) / 3 if "delta" in rule else None
    past = floats(2, values, 4, 3) if decays == 1 else None
    heads = {"q_num_heads": queries, "kv_num_heads": values}
    return case(
        "LinearAttention", *tensors, past, decay, rate, types="ff", update_rule=rule, **heads
    )


def experts(bits, blocks, zeros=False):
    def layer(rows, depth):
        scales = np.abs(floats(4, rows, *[depth // 16] * blocks)) / 2 ** (bits + 1)
        return stored(octets(4, rows, depth * bits // 8)), stored(scales), floats(4, rows)

    points = [None] * 3 + [stored(octets(4, rows, 2 * bits // 8)) for rows in (64, 32)]
    settings = {"expert_weight_bits": bits, **SWIGLU} | ({"block_size": 16} if blocks else {})
    operands = floats(3, 32), floats(3, 4), *layer(64, 32), *layer(32, 32), *points * zeros
    return case("QMoE", *operands, k=2, **settings)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}
SWIGLU |= {"activation_alpha": 1.7, "activation_beta": 1.0}
ROUTED = ROWS, floats(6, 4)
ROTATED = floats(2, 3, 24), integers(0, 7, 3, 2, 3), floats(7, 6), floats(7, 6)
BOXES = IMAGE, np.float32([[0.1, 0.2, 0.9, 0.7], [0.6, -0.3, 0.2, 1.2]]), np.int32([1, 0])
CASES = [
    case("QAttention", *projection(False), num_heads=2),
    case("QAttention", *projection(True), num_heads=4, unidirectional=1),
    case(
        "QAttention",
        *projection(False)[:5],
        *[None] * 3,
        floats(2, 2, 2, 4, 4),
        types="ff",
        num_heads=2,
        unidirectional=1,
    ),
    case("QEmbedLayerNormalization", *embeddings(True), types="fi", epsilon=1e-5),
    case("QEmbedLayerNormalization", *embeddings(False), types="fi", epsilon=1e-5),
    *(
        case(
            "MatMulBnb4",
            ROWS,
            stored(octets(20)),
            stored(floats(3)),
            K=8,
            N=5,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
    *(
        case(
            "MoE",
            *ROUTED,
            floats(4, 5, 8),
            floats(4, 5),
            floats(4, 8, 5),
            k=count,
            activation_type=kind,
            normalize_routing_weights=count - 1,
        )
        for count, kind in ((1, "relu"), (2, "gelu"), (2, "silu"))
    ),
    case("MoE", *ROUTED, floats(4, 10, 8), None, floats(4, 8, 5), floats(4, 8), k=2, **SWIGLU),
    experts(4, blocks=False),
    experts(8, blocks=False),
    experts(4, blocks=True, zeros=True),
    case("CausalConvWithState", ROWS, floats(3, 1, 4), floats(3), types="ff", activation="silu"),
    case(
        "CausalConvWithState",
        ROWS,
        floats(8, 1, 3),
        None,
        floats(2, 4, 8),
        types="ff",
        channels_last=1,
        dilation=2,
    ),
    linear_attention("gated_delta", 2, 2, 4, 1),
    linear_attention("gated", 4, 2, 2, 4),
    linear_attention("delta", 2, 2, 2, 1),
    linear_attention("linear", 2, 1, 2, 1),
    case("LinearAttentionGate", ROWS, floats(8), floats(8), floats(2, 3, 8), types="ff"),
    case("GatedRMSNorm", ROWS, floats(4), floats(2, 3, 8)),
    case("GatedAdd", ROWS, floats(2, 3, 8), floats(2, 3, 1)),
    case("ScaledSiLU", ROWS, alpha=0.7),
    case("MRotaryEmbedding", *ROTATED, mrope_section=[1, 3, 2], num_heads=2),
    case(
        "MRotaryEmbedding",
        *ROTATED,
        mrope_section=[3, 2, 1],
        mrope_layout=1,
        interleaved=1,
        num_heads=2,
        scale=0.5,
    ),
    case("GatherND", ROWS, integers(0, 2, 4, 2)),
    case("GridSample", IMAGE, floats(2, 3, 3, 2), mode="bicubic", padding_mode="border"),
    case("TransposeMatMul", ROWS, floats(5, 8), transB=1),
    case("Trilu", IMAGE, np.int64(-1), upper=0),
    case("ExpandDims", ROWS, np.int32(-2)),
    case("Range", np.array(2, np.int32), np.int32(7), types="i"),
    case("Inverse", floats(2, 4, 4) + 3 * np.eye(4, dtype="f")[::-1]),
    case("Unique", np.float32([3, 1, 3, 2, 1]), types="fll"),
    case("UnfoldTensor", IMAGE, dim=2, size=2, step=2),
    case("CDist", floats(3, 4), floats(5, 4), metric="euclidean"),
    case("CropAndResize", *BOXES, stored(np.int32([3, 4])), extrapolation_value=7.0),
    case("CropAndResize", *BOXES, stored(np.int32([1, 5])), mode="nearest"),
    case("MatMulInteger16", *integers(-9999, 9999, 2, 3, 3, dtype="i2"), types="i"),
    case(
        "QLinearWhere",
        MASK > 0,
        octets(2, 3),
        STEP,
        np.uint8(9),
        octets(3),
        STEP * 3,
        np.uint8(99),
        STEP * 3,
        np.uint8(99),
        types="B",
    ),
    case(
        "NhwcMaxPool",
        octets(1, 5, 6, 3),
        types="B",
        kernel_shape=[2, 3],
        strides=[2, 2],
        ceil_mode=1,
    ),
    case(
        "QLinearConv",
        octets(1, 5, 6, 3),
        STEP,
        np.uint8(128),
        stored(octets(4, 3, 2, 2)),
        STEP,
        np.uint8(120),
        np.float32(1.3),
        np.uint8(99),
        types="B",
        channels_last=1,
    ),
    case("Affine", ROWS, opset=9, alpha=2.0, beta=1.0),
    case("Scale", ROWS, opset=9, scale=2.0),
    case("ImageScaler", IMAGE, opset=9, scale=0.5, bias=[1.0, 2.0, 3.0]),
    case("ScaledTanh", ROWS, opset=9, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", ROWS, opset=9, alpha=2.0, beta=0.5),
    case("Crop", IMAGE, opset=9, border=[1, 2, 0, 1]),
    case("Crop", IMAGE, opset=9, border=[1, 2, 0, 0], scale=[2, 3]),
    case("DynamicSlice", ROWS, [1], [-1], [2], opset=9),
]


@pytest.mark.parametrize(("model", "inputs"), CASES)
def test_agrees_with_onnx_runtime(model, inputs):
    assert_agrees(model, inputs, 1e-4)
