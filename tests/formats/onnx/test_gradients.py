"""Every differentiable operator's gradient, against finite differences."""

import numpy as np
import pytest

from tests.formats.onnx.building import RANDOM, integers, parse, single, source_of
from tests.formats.onnx.test_control import BRANCH, COLLECTING, SCANNING
from tests.support import check_gradients


def x(*shape):
    return RANDOM.normal(size=shape)


def unit(*shape):
    return RANDOM.uniform(0.1, 0.9, shape)


def case(operator, *operands, opset=29, **attributes):
    return pytest.param(*single(operator, *operands, opset=opset, **attributes), id=operator)


ANYWHERE = """Abs Asinh Atan Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid HardSwish Identity
    LeakyRelu LogCumSumExp LogSoftmax LpNormalization Mish Neg Relu Selu Shrink Sigmoid Sin Sinh
    Softmax Softplus Softsign Swish Tanh ThresholdedRelu Transpose Flatten Trilu Det Dropout
    ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
INSIDE_THE_UNIT = "Acos Asin Atanh Log Log1p Reciprocal Sqrt Tan ReduceLogSum"
BINARY = "Add Sub Mul Div Max Min Mean Sum PRelu Mod"
IMAGE = x(2, 4, 5, 6)
WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 2]}
ROIS = np.array([[0.3, 1.2, 4.4, 3.7], [1.1, 0.2, 3.3, 2.9]])

CASES = [
    *(case(name, x(3, 3) * 2) for name in ANYWHERE.split()),
    *(case(name, unit(3, 3)) for name in INSIDE_THE_UNIT.split()),
    *(case(name, x(2, 3), x(3)) for name in BINARY.split()),
    *(case(name, IMAGE) for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")),
    *(case(name, IMAGE, **WINDOW) for name in ("MaxPool", "AveragePool", "LpPool")),
    *(case("Pad", x(3, 4), [1, 2, 0, 1], mode=mode) for mode in ("reflect", "edge", "wrap")),
    *(
        case("Resize", IMAGE, None, None, [2, 4, 8, 4], mode=m)
        for m in ("nearest", "linear", "cubic")
    ),
    *(case("GridSample", IMAGE, x(2, 3, 2, 2), mode=mode) for mode in ("linear", "cubic")),
    *(
        case("ScatterND", x(4, 3), np.array([[1], [-1], [1]]), x(3, 3), reduction=reduction)
        for reduction in ("none", "add", "mul", "max", "min", "mean")
    ),
    case("Acosh", unit(4) + 1),
    case("Pow", unit(2, 3), x(3)),
    case("Pow", x(2, 3), np.float64(3)),
    case("Clip", x(9), np.array(-0.5), np.array(0.4)),
    case("Where", x(2, 3) > 0, x(2, 3), x(3)),
    case("SwiGLU", x(2, 3), x(2, 3)),
    case("GeGLU", x(2, 3), x(2, 3)),
    case("MatMul", x(2, 1, 3, 4), x(3, 4, 2)),
    case("Gemm", x(4, 3), x(2, 4), x(2), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Einsum", x(2, 3, 3), x(3, 4), equation="bii,ij->jb"),
    case("Conv", IMAGE, x(6, 2, 2, 3), x(6), group=2, **WINDOW),
    case("ConvTranspose", IMAGE, x(4, 3, 2, 3), x(6), group=2, output_padding=[1, 0], **WINDOW),
    case("DeformConv", IMAGE, x(2, 4, 2, 2), x(2, 8, 4, 5), x(2), unit(2, 4, 4, 5)),
    case("CausalConvWithState", x(2, 3, 5), x(3, 1, 2), x(3), x(2, 3, 1), outputs=2),
    case("MaxUnpool", x(1, 1, 2), np.array([[[1, 2]]]), kernel_shape=[2], strides=[2]),
    case("Col2Im", x(1, 4, 6), [3, 4], [2, 2]),
    case("RoiAlign", IMAGE, ROIS, np.array([1, 0]), output_height=2, sampling_ratio=2),
    case("MaxRoiPool", IMAGE, [[1.0, 0, 1, 4, 4], [0, 1, 1, 3, 4]], pooled_shape=[2, 2]),
    case("AffineGrid", x(2, 2, 3), [2, 1, 3, 4]),
    case("BatchNormalization", IMAGE, x(4), x(4), x(4), unit(4)),
    case("BatchNormalization", IMAGE, x(4), x(4), x(4), unit(4), training_mode=1, outputs=3),
    case("InstanceNormalization", IMAGE, x(4), x(4)),
    case("GroupNormalization", IMAGE, x(4), x(4), num_groups=2),
    case("LayerNormalization", x(2, 3, 4), x(3, 4), x(4), axis=1),
    case("RMSNormalization", x(2, 3, 4), x(4)),
    case("MeanVarianceNormalization", IMAGE),
    case("LRN", IMAGE, size=2, alpha=0.7),
    case("Dropout", x(20), np.float32(0.5), np.True_),
    case("Gather", x(5, 3), np.array([[0, 4], [4, -1]])),
    case("GatherElements", x(3, 4), integers(0, 4, 3, 6), axis=1),
    case("GatherND", x(2, 3, 4), integers(0, 3, 2, 5, 1), batch_dims=1),
    case("ScatterElements", x(3, 4), np.array([[0, 2, 2]]), x(1, 3), axis=1, reduction="add"),
    case("TensorScatter", x(2, 5, 3), x(2, 2, 3), np.array([1, 3])),
    case("Compress", x(3, 2), np.array([True, False, True]), axis=0),
    case("ReverseSequence", x(4, 2), np.array([3, 4])),
    case("TopK", x(3, 5), [2], outputs=2),
    case("CumSum", x(3, 4), np.int64(1), exclusive=1, reverse=1),
    case("CumProd", x(3, 4), np.int64(0)),
    case("Concat", x(2, 3), x(1, 3), axis=0),
    case("Split", x(5, 2), [2, 3], outputs=2),
    case("Slice", x(5, 4), [4], [0], [0], [-2]),
    case("Tile", x(2, 3), [2, 2]),
    case("Expand", x(3, 1), [2, 3, 4]),
    case("Pad", x(3), [1, 2], np.array(0.5)),
    case("DepthToSpace", IMAGE, blocksize=2),
    case("SpaceToDepth", x(1, 2, 4, 2), blocksize=2),
    case("CenterCropPad", x(5, 3), [3, 6]),
    case("DFT", x(2, 6, 2)),
    case("DFT", x(2, 4, 2), inverse=1, onesided=1),
    case("STFT", x(1, 20, 1), np.int64(3), x(8)),
    case("Attention", x(2, 4, 3, 4), x(2, 2, 5, 4), x(2, 2, 5, 3), x(3, 5), is_causal=1),
    case("RotaryEmbedding", x(1, 2, 3, 4), x(1, 3, 2), x(1, 3, 2)),
    case("GroupedMatMul", x(4, 3), x(2, 3, 5), np.array([[0], [1], [1], [0]])),
    case("NegativeLogLikelihoodLoss", x(4, 3), np.array([0, 2, 1, 2]), unit(3), ignore_index=1),
    case("SoftmaxCrossEntropyLoss", x(4, 3), np.array([0, 2, 1, 2])),
    case("RNN", x(3, 2, 4), x(1, 3, 4), x(1, 3, 3), x(1, 6), hidden_size=3, outputs=2),
    case("GRU", x(3, 2, 4), x(1, 9, 4), x(1, 9, 3), x(1, 18), hidden_size=3, outputs=2),
    case(
        "LSTM",
        *(x(3, 2, 4), x(2, 12, 4), x(2, 12, 3), x(2, 24), np.array([3, 2], np.int32)),
        *(x(2, 2, 3), x(2, 2, 3), x(2, 9)),
        hidden_size=3,
        direction="bidirectional",
        outputs=3,
    ),
]
FORK = """g (double[2,3] x, double[3,3] w) => (double[2,3] y) {
    h = MatMul(x, w)
    r = Relu(h)
    again = MatMul(r, w)
    y = Sum(again, h, h, x)
}"""
GRAPHS = [
    pytest.param(parse(text.replace("float[", "double[")), inputs, id=name)
    for name, text, inputs in [
        ("fork", FORK, [x(2, 3), x(3, 3)]),
        ("scan", SCANNING, [x(2), x(2, 5)]),
        ("sequences", COLLECTING, [x(3, 2)]),
        ("if", (BRANCH % "Neg(x)").replace("value_float = 0.0", "value = double {0}"), [unit(3)]),
    ]
]


@pytest.mark.parametrize(("model", "inputs"), [*CASES, *GRAPHS])
def test_gradient(model, inputs):
    source = source_of(model)
    check_gradients(lambda *values: source.lower(values, {}).outputs, *inputs)
