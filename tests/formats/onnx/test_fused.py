"""The operators that ONNX Runtime's optimisers write, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import shohin
from tests.formats.onnx.building import (
    assert_agrees,
    floats,
    integers,
    parse,
    reference,
    serialised,
    single,
    source_of,
)
from tests.support import assert_close

ROWS, IMAGE, FILTERS = floats(2, 3, 8), floats(1, 2, 5, 5), floats(4, 2, 3, 3)
PROJECTION = ROWS, floats(8, 24) / 3, floats(24)


def case(operator, *operands, **attributes):
    return pytest.param(*single(f"com.microsoft.{operator}", *operands, **attributes), id=operator)


def mask(*rows):
    return np.array(rows, np.int32)


CASES = [
    case("Gelu", ROWS),
    case("BiasGelu", ROWS, floats(8)),
    case("FastGelu", ROWS, floats(8)),
    case("QuickGelu", ROWS),
    case("FusedConv", IMAGE, FILTERS, floats(4), floats(1, 4, 3, 3), activation="Relu"),
    case("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[-1.0, 2.0]),
    case("FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.1, 0.3]),
    case("FusedGemm", floats(2, 3), floats(3, 4), activation="LeakyRelu", activation_alpha=0.3),
    case("FusedMatMul", ROWS, floats(2, 5, 8), transB=1, alpha=0.5),
    case("FusedMatMul", floats(4, 2, 3), floats(4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    case("Attention", *PROJECTION, mask(3, 1), num_heads=2),
    case("Attention", *PROJECTION, mask(3, 2, 1, 0), num_heads=2, scale=0.2),
    case("Attention", *PROJECTION, mask(*np.ones((2, 3, 3)) - np.eye(3)), num_heads=4),
    case("Attention", *PROJECTION, None, None, floats(1, 2, 3, 3), num_heads=2),
    case("Attention", *PROJECTION, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    case(
        "Attention",
        *(*PROJECTION, mask([1, 1, 1, 1, 1], [0, 1, 1, 0, 1]), floats(2, 2, 2, 2, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    pytest.param(*single("SimplifiedLayerNormalization", ROWS, floats(8)), id="Simplified"),
]


@pytest.mark.parametrize(("model", "inputs"), CASES)
def test_operator(model, inputs):
    assert_agrees(model, inputs)


@pytest.mark.parametrize(("kind", "vectors"), [("", 3), ("Simplified", 2)])
def test_a_skip_normalisation_also_gives_its_sum(kind, vectors):
    operator = f"com.microsoft.Skip{kind}LayerNormalization"
    model, inputs = single(operator, ROWS, floats(2, 3, 8), *floats(vectors, 8), outputs=4)
    del model.graph.output[1:3]
    model.graph.node[0].output[1:3] = ["", ""]
    assert_agrees(model, inputs)


@pytest.mark.parametrize("positions", [None, mask([4, 0, 2])])
def test_embeddings(positions):
    tokens, segments = (integers(0, count, 2, 3, dtype=np.int32) for count in (9, 2))
    weights = floats(9, 8), floats(5, 8), floats(2, 8), floats(8), floats(8)
    operands = tokens, segments, *weights, mask([1, 1, 1], [1, 0, 0]), positions
    model, inputs = single("com.microsoft.EmbedLayerNormalization", *operands, outputs=3)
    for output in model.graph.output[::2]:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_agrees(model, inputs)


def test_an_optimised_file_trains_as_its_original_does(tmp_path):
    model = parse(
        """g (float[1,2,5,5] x) => (float[1,3] y) {
            features = Conv(x, filters, shift)
            positive = Relu(features)
            flat = Flatten(positive)
            scores = Gemm(flat, dense, bias)
            gate = Tanh(scores)
            opening = Sigmoid(gate)
            y = Mul(gate, opening)
        }""",
        filters=FILTERS,
        shift=floats(4),
        dense=floats(36, 3) / 20,
        bias=floats(3),
    )
    optimised = tmp_path / "optimised.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimised)
    onnxruntime.InferenceSession(serialised(model), options)
    assert sum("com.microsoft" in name for name in source_of(optimised.read_bytes()).operators) == 3
    target, results = floats(1, 3), []
    for file in (serialised(model), optimised):
        with shohin.Trainer(file, "mse", shohin.SGD(0.1), batch_size=1, threads=1) as trainer:
            trainer.step(IMAGE, target)
            trainer.export(tmp_path / "tuned.onnx")
        results += reference(str(tmp_path / "tuned.onnx"), [IMAGE])
    assert_close(*results)
    assert not np.allclose(results[0], reference(model, [IMAGE])[0])
