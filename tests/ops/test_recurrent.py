import numpy as np
import onnxruntime
import pytest
from onnx import helper

from shohin import ops
from shohin.ops.recurrent import gru, lstm, reorder_gates, rnn
from tests.support import assert_close, check_gradients, meaning

TIME, BATCH, FEATURES, UNITS = 5, 3, 4, 2
LENGTHS = np.int32([5, 2, 3])


def arrays(gates, *more):
    rows = gates * UNITS
    shapes = [(TIME, BATCH, FEATURES), (rows, FEATURES), (rows, UNITS), rows, rows, (BATCH, UNITS)]
    random = np.random.default_rng(0)
    return [random.normal(size=shape) for shape in (*shapes, *more)]


def compare(operator, build, given, reverse, **attributes):
    x, weights, recurrence, bias, other, *rest = singles = [a.astype(np.float32) for a in given]
    stacked = [each[None] for each in (weights, recurrence, np.r_[bias, other], *rest)]
    feeds = dict(zip("abcdefgh", [x, *stacked[:3], LENGTHS, *stacked[3:]], strict=False))
    outputs = ["y", "last", "memory"][: 3 if operator == "LSTM" else 2]
    direction = "reverse" if reverse else "forward"
    node = helper.make_node(
        operator, feeds, outputs, hidden_size=UNITS, direction=direction, **attributes
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    graph = helper.make_graph(
        [node], "g", inputs, map(helper.make_empty_tensor_value_info, outputs)
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for found, each in zip(meaning(build, LENGTHS, *singles), expected, strict=True):
        assert_close(found, each.squeeze(-3))
    check_gradients(build, LENGTHS, *given)


@pytest.mark.parametrize("reverse", [False, True])
def test_rnn(reverse):
    def build(lengths, x, w, r, b, other, h):
        return rnn(
            x, w, r, b + other, h, activation=ops.relu, clip=2.0, lengths=lengths, reverse=reverse
        )

    compare("RNN", build, arrays(1), reverse, activations=["Relu"], clip=2.0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_gru(reverse, before):
    def build(lengths, x, w, r, b, other, h):
        options = {"linear_before_reset": before, "lengths": lengths, "reverse": reverse}
        return gru(x, w, r, b, h, recurrent_bias=other, clip=1.5, **options)

    compare("GRU", build, arrays(3), reverse, linear_before_reset=int(before), clip=1.5)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("coupled", [False, True])
def test_lstm(reverse, coupled):
    def build(lengths, x, w, r, b, other, h, c, peepholes):
        w, r, b = (reorder_gates(each, "iofc", "ifco") for each in (w, r, b + other))
        peepholes = reorder_gates(peepholes, "iof", "ifo")
        options = {"input_forget": coupled, "lengths": lengths, "reverse": reverse}
        return lstm(x, w, r, b, h, c, peepholes=peepholes, clip=1.5, **options)

    given = arrays(4, (BATCH, UNITS), 3 * UNITS)
    compare("LSTM", build, given, reverse, input_forget=int(coupled), clip=1.5)


def test_lstm_with_a_projection_and_a_bounded_memory():
    x, weights, recurrence, *_ = arrays(4)

    def build(x, w, r):
        return lstm(x, w, r, memory_clip=0.1, projection=lambda h: ops.reduce_sum(h, 1, keep=True))

    h, c = np.zeros((BATCH, 1)), 0
    for item in x:
        totals = item @ weights.T + h @ recurrence[:, :1].T
        i, f, _, o = np.split(1 / (1 + np.exp(-totals)), 4, 1)
        c = np.clip(f * c + i * np.tanh(np.split(totals, 4, 1)[2]), -0.1, 0.1)
        h = (o * np.tanh(c)).sum(1, keepdims=True)
    _, last, memory = meaning(build, x, weights, recurrence[:, :1])
    assert_close(last, h)
    assert_close(memory, c)
