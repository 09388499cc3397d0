"""Operators against ONNX Runtime, where the standard's own tests leave gaps."""

import numpy as np
import pytest

from shohin.errors import InputError
from tests.formats.onnx.building import assert_agrees, floats, integers, parse, run, single
from tests.support import assert_close

F, I8, U8 = np.float32, np.int8, np.uint8
EXTREMES = np.array([-1e30, -200, -89, -20, -1e-4, 0, 1e-20, 1e-4, 0.5, 20, 89, 200, 1e30], F)
HALVES = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 126.5, 127.5, 300, -300], F)
SIGNED, DIVISORS = np.array([7, -7, 7, -7, 0, 6]), np.array([2, 2, -2, -2, -3, -3])


def case(operator, *operands, **attributes):
    return pytest.param(*single(operator, *operands, **attributes), id=operator)


def recurrent(operator, gates, directions=1, **attributes):
    weights = [floats(directions, gates * 3, 4), floats(directions, gates * 3, 3)]
    states = [floats(directions, 2, 3) for _ in range(2 if operator == "LSTM" else 1)]
    rest = [floats(directions, gates * 6), np.array([5, 2], np.int32), *states]
    rest += [floats(directions, 9)] if operator == "LSTM" else []
    outputs = 1 + len(states)
    return case(
        operator, floats(5, 2, 4), *weights, *rest, hidden_size=3, outputs=outputs, **attributes
    )


OLD_VERSIONS = [
    case("Softmax", floats(2, 3, 4), opset=11),
    case("LogSoftmax", floats(2, 3, 4), opset=11, axis=0),
    case("Hardmax", floats(2, 3, 4), opset=11),
    case("Clip", floats(9), opset=7, min=-0.3),
    case("Pad", floats(2, 3), opset=7, pads=[1, 0, 0, 2], value=1.5),
    case("Slice", floats(5, 4), opset=9, starts=[-3], ends=[99], axes=[1]),
    case("Split", floats(5, 4), opset=11, split=[1, 4], outputs=2),
    case("Squeeze", floats(1, 4, 1), opset=11, axes=[-1]),
    case("Unsqueeze", floats(4), opset=11, axes=[2, 0]),
    case("ReduceSum", floats(2, 3), opset=11, axes=[-1], keepdims=0),
    case("TopK", floats(3, 7), opset=9, k=2, outputs=2),
    case("Dropout", floats(3, 7), opset=7, ratio=0.3),
    case("Upsample", floats(1, 2, 3, 4), opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Upsample", floats(1, 2, 3, 4), [1.0, 1.0, 1.7, 3.0], opset=9),
    case("Resize", floats(1, 2, 5, 10), [1.0, 1.0, 0.6, 0.7], opset=10),
    case("Scatter", floats(3, 3), np.array([[1, 0, 2]]), floats(1, 3), opset=9),
    case("GroupNormalization", floats(2, 6, 3), floats(2), floats(2), num_groups=2, opset=18),
    case("BatchNormalization", floats(2, 3, 2), *np.abs(floats(4, 3, 2)), spatial=0, opset=7),
    case("RoiAlign", floats(1, 2, 8, 9), np.array([[1, 1, 6, 7.5]], F), np.array([0]), opset=10),
    case("DFT", floats(1, 6, 3, 2), opset=17),
]
ROUNDING = [
    case("Round", HALVES),
    case("Cast", HALVES, to=6),
    case("Div", SIGNED, DIVISORS),
    case("Mod", SIGNED, DIVISORS),
    case("Mod", SIGNED.astype(F), DIVISORS.astype(F), fmod=1),
    case("ReduceMean", np.array([[1, 2, 4], [-1, -2, -4]], np.int32), [1]),
    case("Pow", np.array([2, -3, 5], np.int32), np.array([10, 3, 0])),
    case("Range", np.array(10), np.array(-1), np.array(-3)),
    case("Range", np.array(0, F), np.array(1, F), np.array(0.3, F)),
    case("QuantizeLinear", HALVES, F(1), I8(0)),
    case("QuantizeLinear", floats(2, 3, 4), [0.01, 0.02, 0.3], np.array([0, 128, 255], U8)),
    case("DequantizeLinear", integers(-99, 99, 2, 7, dtype=I8), floats(2, 3), block_size=3),
    case("DynamicQuantizeLinear", floats(5, 7), outputs=3),
    case("DynamicQuantizeLinear", np.zeros(3, F), outputs=3),
    case(
        "MatMulInteger",
        integers(0, 256, 2, 3, 70, dtype=U8),
        integers(0, 256, 70, 5, dtype=U8),
        U8(3),
        integers(0, 256, 5, dtype=U8),
    ),
    case(
        "QLinearConv",
        *(integers(0, 256, 1, 4, 6, 7, dtype=U8), F(0.02), U8(120)),
        *(integers(0, 256, 6, 2, 3, 3, dtype=U8), np.abs(floats(6)) / 99, U8(128)),
        *(F(0.05), U8(100), integers(-999, 999, 6, dtype=np.int32)),
        group=2,
        pads=[1, 0, 2, 1],
    ),
]
EMPTY = [
    case("Concat", floats(2, 0), floats(2, 3), axis=1),
    case("MatMul", floats(2, 0), floats(0, 3)),
    case("ReduceSum", floats(0, 3), [0]),
    case("ReduceProd", floats(0, 3), [0]),
    case("Reshape", floats(0, 3), [3, 0], allowzero=1),
    case("Slice", floats(4), [3], [1]),
    case("Gather", floats(4, 2), integers(0, 1, 0)),
    case("NonZero", np.zeros((2, 3), F)),
    case("Softmax", floats(0, 3)),
    case("Expand", floats(1, 3), [0, 1]),
    case("Conv", floats(0, 2, 4, 4), floats(3, 2, 3, 3)),
    case("Compress", floats(2, 3), np.zeros(2, bool), axis=0),
    case("CumSum", floats(0, 3), np.int64(0), exclusive=1),
    case("NonMaxSuppression", floats(1, 3, 4), floats(1, 2, 3), [2], [0.5], [99.0]),
]
OTHERS = [
    case("AffineGrid", floats(1, 2, 3), [1, 3, 4, 5], align_corners=1),
    case("AffineGrid", floats(1, 3, 4), [1, 3, 2, 1, 5]),
    case("Slice", floats(5), [-9], [-99], [0], [-1]),
    case("Slice", floats(5, 6), np.array([4, 1]), np.array([-(2**63), 2**63 - 1]), None, [-2, 3]),
    case("Pad", floats(3, 5), [0, 2, 1, -1], mode="reflect"),
    case("Pad", floats(3, 5), [1, 2], np.array(7, F), [-1]),
    case("ScatterND", floats(4, 3), np.array([[-1], [1], [3]]), floats(3, 3), reduction="add"),
    case("GatherElements", floats(3, 4), integers(-4, 4, 2, 7), axis=1),
    case("Unique", integers(0, 2, 9, 3), axis=0, sorted=0, outputs=4),
    case("Unique", integers(-3, 3, 4, 5), outputs=4),
    case("TopK", integers(0, 3, 4, 9), [5], largest=0, outputs=2),
    case("NonMaxSuppression", floats(2, 30, 4), floats(2, 3, 30), [6], [0.1], [-0.2]),
    case("Det", floats(3, 5, 5)),
    case("Det", np.array([[0, 1, 2], [0, 3, 4], [0, 5, 7]], F)),
    case("Einsum", floats(2, 3, 4), floats(2, 4, 5), floats(5), equation="bij,bjk,k->ib"),
    case("Einsum", floats(2, 3, 3, 4), floats(1, 4), equation="...iij,...j"),
    case("LRN", floats(1, 6, 2, 2), size=3, alpha=0.5),
    case("LpNormalization", floats(3, 4), p=1, axis=0),
    case("GlobalLpPool", floats(1, 2, 3, 4), p=3),
    case(
        "MaxRoiPool",
        floats(2, 3, 9, 8),
        np.array([[1, 0, 1, 6, 7], [0, 3, 2, 30, 4]], F),
        pooled_shape=[2, 3],
    ),
    case(
        "RoiAlign",
        *(floats(2, 3, 9, 8), np.array([[0, 1, 6, 7], [3, 2, 12, 4]], F), np.array([1, 0])),
        output_height=2,
        output_width=3,
    ),
    *(
        case("GridSample", floats(2, 3, 5, 4), floats(2, 3, 6, 2), mode=mode, padding_mode=edge)
        for mode in ("nearest", "linear", "cubic")
        for edge in ("zeros", "border", "reflection")
    ),
    case("STFT", floats(2, 90, 1), np.int64(7), floats(20)),
    case("Attention", floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6), opset=23),
    case("RMSNormalization", floats(2, 5), floats(5), opset=23),
    case("LayerNormalization", floats(2, 3, 5), floats(5), axis=2, outputs=3),
    recurrent("RNN", 1, 2, direction="bidirectional"),
    recurrent("GRU", 3, direction="reverse", linear_before_reset=1),
    recurrent(
        "GRU",
        3,
        activations=["HardSigmoid", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    recurrent("LSTM", 4, 2, direction="bidirectional", clip=0.9),
    recurrent("LSTM", 4, input_forget=1),
]


@pytest.mark.parametrize(("model", "inputs"), [*OLD_VERSIONS, *ROUNDING, *EMPTY, *OTHERS])
def test_agrees_with_onnx_runtime(model, inputs):
    assert_agrees(model, inputs)


def random_window(seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))
    kernel = random.integers(1, 4, rank)
    dilations = random.integers(1, 3, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": random.integers(1, 4, rank).tolist()}
    if seed % 3:
        attributes["pads"] = random.integers(0, np.tile(kernel, 2)).tolist()
        attributes["dilations"] = dilations.tolist()
    else:
        attributes["auto_pad"] = str(random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    extents = (kernel - 1) * dilations + random.integers(2, 6, rank)
    return random, floats(2, 4, *extents), attributes


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_windows_at_edges(operator, seed):
    random, x, attributes = random_window(seed)
    operands = []
    if operator.startswith("Conv"):
        group = attributes["group"] = int(random.choice([1, 2, 4]))

        operands = [floats(4, 4 // group, *attributes["kernel_shape"]), floats(4)]
    elif "pads" in attributes:
        attributes["ceil_mode"] = seed % 2
    if operator == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = random.integers(0, attributes["strides"]).tolist()
    if operator == "MaxPool":
        attributes.update(outputs=2, storage_order=int(random.integers(2)))
    if operator == "AveragePool":
        attributes["count_include_pad"] = int(random.integers(2))
    assert_agrees(*single(operator, x, *operands, **attributes))


@pytest.mark.parametrize(
    ("operator", "exact"),
    {
        "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
        "Softplus": lambda x: np.logaddexp(0, x),
        "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
        "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
        "Tanh": np.tanh,
        "Exp": np.exp,
        "Sinh": np.sinh,
        "Cosh": np.cosh,
        "Asinh": np.arcsinh,
        "Acosh": np.arccosh,
        "Atanh": np.arctanh,
        "Asin": np.arcsin,
        "Acos": np.arccos,
        "Softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
        "ReduceLogSumExp": lambda x: np.logaddexp.reduce(x, keepdims=True),
    }.items(),
)
def test_extreme_arguments(operator, exact):
    with np.errstate(all="ignore"):
        expected = exact(EXTREMES.astype(np.float64)).astype(F)
    (found,) = run(*single(operator, EXTREMES))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-35)


@pytest.mark.parametrize("length", [7, 600, 1031])  # One product; split in two; a prime.
def test_fourier_transforms_match_numpy(length):
    x = floats(2, length, 2)
    for inverse, function in enumerate([np.fft.fft, np.fft.ifft]):
        expected = function(x.astype(np.float64).view(complex), axis=1)
        (found,) = run(*single("DFT", x, inverse=inverse))
        assert_close(found, np.ascontiguousarray(expected).view(np.float64).astype(F), 1e-5)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        case("Gather", floats(3, 2), np.array([0, 3])),
        case("GatherElements", floats(3, 2), np.array([[0, -4]])),
        case("GatherND", floats(3, 2), np.array([[0, 2]])),
        case("ScatterND", floats(3), np.array([[2**40]]), floats(1)),
        case("ScatterElements", floats(3), np.array([-4]), floats(1)),
        case("MaxUnpool", floats(1, 1, 1), np.array([[[2]]]), kernel_shape=[2]),
    ],
)
def test_an_index_out_of_range_names_the_node(model, inputs):
    with pytest.raises(InputError, match=r"'only'.*out of range"):
        run(model, inputs)


def test_a_value_that_is_fused_is_still_an_output():
    model = parse(
        """g (float[1,2,5,5] x) => (float[1,3,3,3] c, float[1,3,3,3] y, float[1,2,5,5] same) {
            c = Conv(x, w)
            n = BatchNormalization(c, s, b, m, v)
            r = Relu(n)
            y = Add(r, c)
            same = Identity(x)
        }""",
        w=floats(3, 2, 3, 3),
        **dict(zip("sbmv", np.abs(floats(4, 3)), strict=True)),
    )
    assert_agrees(model, [floats(1, 2, 5, 5)])


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_explicit_zeros_are_not_a_pool_s_padding(pool):
    model = parse(
        f"""g (float[1,2,4,4] x) => (float[1,2,?,?] y) {{
            padded = Pad(x, pads)
            y = {pool} <kernel_shape = [2, 2], pads = [1, 0, 0, 1]> (padded)
        }}""",
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    )
    assert_agrees(model, [-np.abs(floats(1, 2, 4, 4))])


def test_dropout_in_training_mode_drops_and_rescales():
    x = np.ones(20_000, F)
    y, mask = run(*single("Dropout", x, F(0.25), np.True_, outputs=2))
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, mask / 0.75, rtol=1e-6)


def test_random_draws_have_their_distributions():
    like = np.full(20_000, 0.3, F)
    (uniform,) = run(*single("RandomUniformLike", like, low=1.0, high=3.0))
    (normal,) = run(*single("RandomNormalLike", like, mean=2.0, scale=0.5))
    (hits,) = run(*single("Bernoulli", like))
    (classes,) = run(*single("Multinomial", np.log([[1, 6, 3]], dtype=F), sample_size=20_000))
    assert [uniform.min(), uniform.mean(), uniform.max()] == pytest.approx([1, 2, 3], abs=0.02)
    assert [normal.mean(), normal.std(), hits.mean()] == pytest.approx([2, 0.5, 0.3], abs=0.02)
    assert np.bincount(classes[0]) / 20_000 == pytest.approx([0.1, 0.6, 0.3], abs=0.02)
