"""A small float or index model for each operator and each of its options."""

import struct

import numpy as np
from flatbuffers import flexbuffers

from tests.formats.tflite.building import Subgraph, Tensor, constant, options, single, variable

random = np.random.default_rng(0)
CASES = {}
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
I32, I64, F32 = np.int32, np.int64, np.float32


def normal(*shape):
    return np.asarray(random.normal(size=shape), F32)


def positive(*shape):
    return random.uniform(0.2, 3, shape).astype(F32)


def whole(*shape, low=-9, high=9, dtype=I32):
    return np.asarray(random.integers(low, high, shape), dtype)


def flags(*shape):
    return random.random(shape) < 0.5


def weights(*shape):
    return constant(normal(*shape) / 2)


def register(kind, graph):
    CASES[f"{kind}-{sum(name.startswith(kind + '-') for name in CASES)}"] = graph


def case(kind, *inputs, using=None, gives=None):
    register(kind, single(kind, inputs, using, gives))


for kind in """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 SIGN SIN SQUARE TANH ZEROS_LIKE LOG_SOFTMAX""".split():  # noqa: SIM905
    case(kind, normal(3, 11) * 4)
for kind in ("LOG", "SQRT", "RSQRT"):
    case(kind, positive(3, 11))
case("ROUND", np.arange(-6, 6, dtype=F32) / 2)
case("LOGICAL_NOT", flags(9))
case("LEAKY_RELU", normal(9), using=options("LeakyRelu", alpha=0.3))
case("PRELU", normal(2, 3, 3, 4), weights(1, 1, 4))
for approximate in (False, True):
    case("GELU", normal(40) * 2, using=options("Gelu", approximate=approximate))
for kind in ("ADD", "SUB", "MUL", "DIV"):
    chosen = options(kind.title(), fusedActivationFunction=RELU_N1_TO_1)
    case(kind, normal(2, 1, 5), normal(3, 1), using=chosen)
    case(kind, whole(4, 5), whole(5, low=1), using=options(kind.title()))
for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"):
    case(kind, normal(2, 1, 5), normal(3, 1))
    case(kind, whole(4, 6), np.array([-4, -3, -1, 1, 2, 5], I32))
case("POW", positive(2, 5), normal(5))
case("ATAN2", F32([0, 0, -0.0, 1, -1, 2, -2, 0]), F32([1, -1, -1, 0, 0, -3, -3, 0]))
case("BITWISE_XOR", whole(7), whole(7))
case("RIGHT_SHIFT", whole(7, low=-999, high=999), I32([-1, 0, 1, 2, 5, 31, 40]))
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(kind, whole(4, 5, low=0, high=3), whole(5, low=0, high=3), gives=bool)
for kind in ("LOGICAL_AND", "LOGICAL_OR"):
    case(kind, flags(4, 5), flags(5))
case("ADD_N", normal(2, 3), normal(2, 3), normal(2, 3))
case("SELECT", flags(3), normal(3, 3), normal(3, 3), gives=F32)
case("SELECT", flags(3, 2), normal(3, 2), normal(3, 2), gives=F32)
case("SELECT_V2", flags(3), normal(3, 3), normal(1), gives=F32)
case("BUCKETIZE", F32([-5, 0, 0.5, 1, 9]), using=options("Bucketize", boundaries=[0, 1]), gives=I32)
case("FAKE_QUANT", normal(50), using=options("FakeQuant", min=-1.1, max=0.7, numBits=4))
for dtype in (I32, bool, np.float16, I64):
    case("CAST", F32([-2.7, -0.5, 0, 0.4, 3.9]), gives=dtype)
case("CAST", flags(5), gives=F32)
case("BITCAST", normal(3), gives=I32)
case("BITCAST", whole(3, low=-99999), gives=np.int8)
case("BITCAST", whole(3, 2, dtype=np.int16), gives=I32)
case("DEQUANTIZE", constant(normal(5).astype(np.float16)), gives=F32)

for padding in (SAME, VALID):
    sliding = {"padding": padding, "strideH": 2, "strideW": 1}
    dilated = {**sliding, "dilationWFactor": 2, "fusedActivationFunction": RELU6}
    image = normal(2, 8, 7, 4)
    case("CONV_2D", image, weights(5, 3, 2, 4), weights(5), using=options("Conv2D", **dilated))
    case("CONV_2D", image, weights(6, 3, 3, 2), weights(6), using=options("Conv2D", **sliding))
    chosen = options("DepthwiseConv2D", depthMultiplier=2, **dilated)
    case("DEPTHWISE_CONV_2D", image, weights(1, 3, 2, 8), weights(8), using=chosen)
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
        window = {"filterHeight": 3, "filterWidth": 2, "fusedActivationFunction": RELU_N1_TO_1}
        case(kind, image, using=options("Pool2D", **sliding, **window))
    shape = [2, 16, 7, 5] if padding == SAME else [2, 17, 8, 5]
    chosen = options("TransposeConv", fusedActivationFunction=RELU, **sliding)
    case("TRANSPOSE_CONV", shape, weights(5, 3, 2, 4), image, weights(5), using=chosen, gives=F32)
    volume, chosen = normal(1, 4, 6, 5, 2), options("Conv3D", strideD=1, **dilated)
    case("CONV_3D", volume, weights(2, 3, 2, 2, 3), weights(3), using=chosen)
    shape = [1, 4, 12, 5, 3] if padding == SAME else [1, 5, 13, 7, 3]
    filters = weights(2, 3, 2, 3, 2)
    case("CONV_3D_TRANSPOSE", shape, filters, volume, weights(3), using=chosen, gives=F32)
    packed, gives = struct.pack("<3i", padding + 1, 2, 2), Tensor(shape=(1, 8, 12, 3))
    filters = weights(3, 2, 2, 2)
    case(
        "Convolution2DTransposeBias",
        normal(1, 4, 6, 2),
        filters,
        weights(3),
        using=packed,
        gives=gives,
    )
chosen = options("Pool2D", strideH=1, strideW=2, filterHeight=99, filterWidth=100)
case("AVERAGE_POOL_2D", normal(1, 5, 6, 2), using=chosen)
case("FULLY_CONNECTED", normal(2, 3, 4), weights(5, 12), None, using=options("FullyConnected"))
chosen = options("FullyConnected", keepNumDims=True, fusedActivationFunction=RELU)
case("FULLY_CONNECTED", normal(2, 3, 4), weights(5, 4), weights(5), using=chosen)
case("BATCH_MATMUL", normal(2, 1, 3, 4), normal(3, 4, 5), using=options("BatchMatMul"))
chosen = options("BatchMatMul", adjointLhs=True, adjointRhs=True)
case("BATCH_MATMUL", normal(2, 4, 3), weights(5, 4), using=chosen)

for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
    case(kind, normal(2, 3, 4), [0, -1, 2], using=options("Reducer"))
    case(kind, whole(2, 3, 4), 1, using=options("Reducer", keepDims=True))
for kind in ("REDUCE_ALL", "REDUCE_ANY"):
    case(kind, flags(9, 2), [1], using=options("Reducer"))
case("ARG_MAX", whole(4, 9, high=-5), [-1], using=options("ArgMax", outputType=4), gives=I64)
case("ARG_MIN", normal(4, 9), 0, using=options("ArgMin", outputType=2), gives=I32)
for exclusive, reverse in np.ndindex(2, 2):
    case("CUMSUM", normal(3, 5), 1, using=options("Cumsum", exclusive=exclusive, reverse=reverse))
case("SOFTMAX", normal(2, 3, 7), using=options("Softmax", beta=0.6))
case("L2_NORMALIZATION", normal(3, 7) * F32([[1], [0], [1e-8]]), using=options("L2Norm"))
chosen = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
case("LOCAL_RESPONSE_NORMALIZATION", normal(1, 2, 3, 7), using=chosen)

case("SHAPE", normal(2, 3), using=options("Shape", outType=4), gives=I64)
case("RANK", normal(2, 3), gives=I32)
case("BROADCAST_ARGS", I32([3, 1, 2]), [4, 1])
case("BROADCAST_TO", normal(3, 1), [2, 3, 4])
case("RANGE", np.array(9, I32), -2, -3)
case("RANGE", 0.5, np.array(2.1, F32), 0.25)
case("FILL", I32([2, 3]), normal(), gives=F32)
case("RESHAPE", normal(2, 6), I32([3, -1]))
case("RESHAPE", normal(2, 6), using=options("Reshape", newShape=[-1, 2, 2]))
case("SQUEEZE", normal(1, 3, 1, 1), using=options("Squeeze"))
case("SQUEEZE", normal(1, 3, 1, 1), using=options("Squeeze", squeezeDims=[0, -1]))
case("EXPAND_DIMS", normal(2, 3), -2)
case("TRANSPOSE", normal(2, 3, 4), [2, 0, 1])
case("TILE", normal(2, 3), [2, 3])
case("REVERSE_V2", normal(2, 3, 4), [1, 2])
case("CONCATENATION", normal(2, 3), weights(2, 1), using=options("Concatenation", axis=-1))
case("PACK", normal(2, 3), normal(2, 3), using=options("Pack", valuesCount=2, axis=-2))
case("UNPACK", normal(2, 3), using=options("Unpack", num=3, axis=1), gives=[F32] * 3)
case("SPLIT", -1, normal(2, 6), using=options("Split", numSplits=3), gives=[F32] * 3)
case("SPLIT_V", normal(7, 2), [2, -1, 1], 0, using=options("SplitV", numSplits=3), gives=[F32] * 3)
for masks in (
    {},
    {"beginMask": 1, "endMask": 4},
    {"shrinkAxisMask": 2},
    {"ellipsisMask": 1, "newAxisMask": 2},
):
    bounds = [1, -3, 4], [4, 9, 0], [2, 1, -1]
    case("STRIDED_SLICE", normal(5, 4, 6), *bounds, using=options("StridedSlice", **masks))
chosen = options("StridedSlice", offset=True)
case("STRIDED_SLICE", normal(5, 4), [1, 2], [3, 2], [1, 1], using=chosen)
case("PAD", normal(2, 3), [[1, 0], [2, 3]])
case("PADV2", normal(2, 3), [[1, 0], [2, 3]], normal(1))
for mode in (0, 1):
    case("MIRROR_PAD", normal(3, 4), [[1, 2], [3, 0]], using=options("MirrorPad", mode=mode))
case("DEPTH_TO_SPACE", normal(1, 2, 3, 8), using=options("DepthToSpace", blockSize=2))
case("SPACE_TO_DEPTH", normal(1, 4, 6, 3), using=options("SpaceToDepth", blockSize=2))
case("SPACE_TO_BATCH_ND", normal(2, 3, 5, 2), [2, 3], [[1, 0], [0, 1]])
case("BATCH_TO_SPACE_ND", normal(6, 3, 2, 2), [2, 3], [[1, 0], [0, 2]])
for rule in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
    for size in ([7, 3], [1, 12]):
        case("RESIZE_BILINEAR", normal(1, 3, 6, 2), size, using=options("ResizeBilinear", **rule))
        chosen = options("ResizeNearestNeighbor", **rule)
        case("RESIZE_NEAREST_NEIGHBOR", normal(1, 3, 6, 2), size, using=chosen)

case("SLICE", normal(4, 5), [1, 2], [2, -1])
case("SLICE", normal(4, 5), I32([1, 2]), [2, -1])
case("DYNAMIC_UPDATE_SLICE", normal(2, 5, 6), normal(2, 2, 3), I32([1, 1, 5]))
case("GATHER", normal(3, 5, 2), whole(2, 4, low=0, high=5), using=options("Gather", axis=-2))
chosen = options("Gather", axis=2, batchDims=1)
case("GATHER", normal(3, 2, 5, 2), whole(3, 4, 2, low=0, high=5, dtype=I64), using=chosen)
case("GATHER_ND", normal(3, 4, 2), whole(5, 2, low=0, high=3))
case("EMBEDDING_LOOKUP", I32([2, 0, 2]), weights(4, 3), gives=F32)
case("SCATTER_ND", I32([[1], [3], [1]]), normal(3, 2), [4, 2], gives=F32)
chosen = options("SparseToDense")
case("SPARSE_TO_DENSE", I32([[0, 1], [2, 2]]), [3, 4], normal(2), 0.5, using=chosen, gives=F32)
case("SPARSE_TO_DENSE", I32([1, 3]), [5], normal(), 0.5, using=chosen, gives=F32)
case("SEGMENT_SUM", normal(4, 2), I32([0, 0, 1, 2]))
for name in ("SUM", "PROD", "MAX", "MIN"):
    case(f"UNSORTED_SEGMENT_{name}", whole(5, 2), I32([2, -1, 0, 2, 0]), 4)
case("ONE_HOT", I32([[0, 2], [-1, 5]]), 3, 2.0, -1.0, using=options("OneHot", axis=1), gives=F32)
case("TOPK_V2", whole(3, 9, high=-4).astype(F32), 4, gives=[F32, I32])
case("WHERE", flags(3, 2, 4), gives=I64)
case("UNIQUE", whole(12, high=-3), using=options("Unique"), gives=[I32, I32])
chosen = options("ReverseSequence", seqDim=2, batchDim=0)
case("REVERSE_SEQUENCE", normal(3, 2, 4), I32([4, 0, 2]), using=chosen)
case("MATRIX_DIAG", normal(2, 3))
case("MATRIX_SET_DIAG", normal(2, 4, 3), normal(2, 3))

for kind, shape, lengths in (
    ("COMPLEX_ABS", (3, 1, 12), [1, 16]),
    ("COMPLEX_ABS", (2, 1, 900), [1, 1024]),
    ("REAL", (5, 9), [4, 8]),
    ("IMAG", (2, 3, 4), [4, 4]),
):
    graph = Subgraph()
    spectrum = graph.add("RFFT2D", [normal(*shape), lengths], outputs=np.complex64)
    graph.add(kind, [graph.add("RESHAPE", [spectrum, [-1]])], outputs=F32)
    register(kind, graph)

corners = random.uniform(0, 1, (30, 4)).astype(F32)
case("NON_MAX_SUPPRESSION_V4", corners, positive(30), 40, 0.2, 1.0, gives=[I32, I32])
case("NON_MAX_SUPPRESSION_V5", corners, positive(30), 5, 0.2, 1.0, 0.0, gives=[I32, F32, I32])
for regular in (False, True):
    detector = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    detector |= {"nms_score_threshold": 1.0, "nms_iou_threshold": 0.3, "use_regular_nms": regular}
    detector |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs = normal(1, 30, 4), positive(1, 30, 4), constant(corners + 0.1)
    packed = bytes(flexbuffers.Dumps({**detector, "detections_per_class": 2}))
    case("TFLite_Detection_PostProcess", *inputs, using=packed, gives=[F32] * 4)


def lstm_weights(features, units, coupled=False, peepholes=False, projected=None):
    def gates(*shape):
        return [None if coupled else weights(*shape), *(weights(*shape) for _ in range(3))]

    peeks = gates(units)[:3] if peepholes else [None] * 3
    projection = [weights(projected, units), weights(projected)] if projected else [None] * 2
    recurrence = gates(units, projected or units)
    return [*gates(units, features), *recurrence, *peeks, *gates(units), *projection]


for time_major in (False, True):
    sequence = normal(5, 2, 3) if time_major else normal(2, 5, 3)
    common = {"fusedActivationFunction": TANH, "timeMajor": time_major}
    inputs = *lstm_weights(3, 4, coupled=time_major, peepholes=True, projected=6), variable(2, 6)
    scales = [None] * 4 if time_major else [weights(4) for _ in range(4)]
    chosen = options("UnidirectionalSequenceLSTM", cellClip=0.7, projClip=0.6, **common)
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence, *inputs, variable(2, 4), *scales, using=chosen)
    inputs = *lstm_weights(3, 4), *lstm_weights(3, 4), *(variable(2, 4) for _ in range(4))
    chosen = options("BidirectionalSequenceLSTM", mergeOutputs=time_major, **common)
    gives = [F32] * (2 - time_major)
    case("BIDIRECTIONAL_SEQUENCE_LSTM", sequence, *inputs, *[None] * 9, using=chosen, gives=gives)
    cells = [[weights(4, 3), weights(4, 4), weights(4), variable(2, 4)] for _ in range(2)]
    case("UNIDIRECTIONAL_SEQUENCE_RNN", sequence, *cells[0], using=options("SequenceRNN", **common))
    inputs = *cells[0], *cells[1], None, None, None
    chosen = options("BidirectionalSequenceRNN", mergeOutputs=time_major, **common)
    case("BIDIRECTIONAL_SEQUENCE_RNN", sequence, *inputs, using=chosen, gives=gives)
inputs = *lstm_weights(3, 4), variable(2, 4), variable(2, 4)
case("LSTM", normal(2, 3), *inputs, using=options("LSTM", fusedActivationFunction=TANH))
case("RNN", normal(2, 3), *cells[0], using=options("RNN", fusedActivationFunction=RELU))
inputs = weights(6, 3), weights(6, 4), weights(3), variable(2, 24)
case("SVDF", normal(2, 3), *inputs, using=options("SVDF", rank=2, fusedActivationFunction=RELU))
