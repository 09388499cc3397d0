"""What is read from a graph: last activations, class axes, parameters and sample axes."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import shohin
from shohin import ops
from shohin.ir.graphs import Graph, interpret
from shohin.ops.endings import class_axis, ending_of
from shohin.ops.normalization import layer_norm
from shohin.ops.quantization import whole_steps
from shohin.transforms.autodiff.modes import respelled
from tests.objectives.support import check, classes, model_of, normal, stored_in

ROWS, DENSE = normal(6, 5, scale=1), {"w": normal(5, 4)}


def ended(tail, shape=(2, 4, 4)):
    x = ops.argument(shape, np.float32)
    z = ops.matmul(x, ops.constant(normal(shape[-1], shape[-1])))
    return respelled(Graph((x,), (tail(z), z)))


def spelled(z, axis=2):
    powers = ops.exp(z - ops.reduce_max(z, axis, keep=True))
    return powers * (1 / ops.expand_axis(ops.reduce_sum(powers, axis), axis))


@pytest.mark.parametrize(
    ("tail", "activation", "probabilities"),
    [
        (lambda z: z, "", False),
        (spelled, "softmax", False),
        (lambda z: ops.exp(ops.log_softmax(z)), "softmax", False),
        (lambda z: ops.cast(ops.clip(ops.softmax(z), 1e-7, 1), np.float16), "softmax", False),
        (lambda z: 1 / (ops.exp(-z) + 1), "sigmoid", False),
        (lambda z: ops.gather(ops.sigmoid(z), ops.constant([3, 0]), 2), "sigmoid", False),
        (lambda z: ops.concat([ops.sigmoid(z), ops.flip(ops.sigmoid(z), 1)], 2), "sigmoid", False),
        (lambda z: whole_steps(ops.sigmoid(z) * 256, None, 0, 255) / 256, "sigmoid", False),
        (lambda z: ops.reduce_mean(ops.softmax(z), 1), "", True),
        (lambda z: 1 - ops.sigmoid(z), "", True),
        (lambda z: ops.tanh(z / 2) * 0.5 + 0.5, "", True),
        (ops.hard_sigmoid, "", True),
        (ops.swish, "", False),
        (lambda z: ops.relu(z) / ops.reduce_sum(ops.relu(z), 2, keep=True), "", True),
        (lambda z: layer_norm(z, [2], 1e-5), "", False),
        (ops.tanh, "", False),
        (lambda z: ops.sigmoid(z) * 2, "", False),
        (lambda z: ops.log(ops.softmax(z)), "", False),
    ],
)
def test_the_last_activation_is_found_however_it_is_written(tail, activation, probabilities):
    graph = ended(tail)
    ending = ending_of(graph.outputs[0])
    assert (ending.activation, ending.are_probabilities) == (activation, probabilities)
    if activation:
        again = getattr(ops, activation)(ending.scores)
        found, expected = interpret(
            Graph(graph.inputs, (again, graph.outputs[0])), [normal(2, 4, 4)]
        )
        np.testing.assert_allclose(found, expected, atol=0.004)


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        (lambda z: z, (2, True)),
        (lambda z: ops.transpose(z * 2, (0, 2, 1)), (1, True)),
        (lambda z: spelled(z, 1), (1, True)),
        (lambda z: ops.reshape(ops.transpose(z, (0, 2, 1)), (2, 4, 2, 2)), (1, True)),
        (lambda z: ops.reshape(z, (2, 4, 2, 2)), (3, False)),
        (lambda z: ops.slice_axis(z, 2, 0, 1), (None, True)),
    ],
)
def test_the_class_axis_is_that_of_the_softmax_or_the_last_layers_channels(tail, expected):
    assert class_axis(ended(tail).outputs[0]) == expected


@pytest.mark.parametrize(
    ("tail", "loss", "reference"),
    [
        ("p = Softmax(z) y = Log(p)", "cross_entropy", F.cross_entropy),
        (
            "a = Softmax(z) h = Neg(z) b = Softmax(h) y = Mean(a, b)",
            "cross_entropy",
            lambda z, y: F.nll_loss(((z.softmax(1) + (-z).softmax(1)) / 2).log(), y),
        ),
        (
            "n = Neg(z) e = Exp(n) d = Add(e, one) y = Reciprocal(d)",
            "bce",
            lambda z, y: F.binary_cross_entropy_with_logits(z, F.one_hot(y, 4).float()),
        ),
    ],
)
def test_an_activation_is_applied_once(tail, loss, reference):
    weights = {"w": normal(5, 4, scale=2 if "Mean" in tail else 60)}
    model = model_of(
        f"(float[N,5] x) => (float[N,4] y) {{ z = MatMul(x, w) {tail} }}", one=1.0, **weights
    )
    check(
        shohin.Trainer(model, loss),
        ROWS,
        classes(4, 6),
        weights,
        lambda x, y, w: reference(x @ w, y),
    )


def test_an_axis_in_doubt_is_said_aloud_and_can_be_named(caplog):
    weights, y = {"w": normal(5, 9)}, classes(3, 6, 3)
    text = "(float[N,5] x) => (float[N,3,3] y) { z = MatMul(x, w) y = Reshape(z, shape) }"
    model = model_of(text, shape=[-1, 3, 3], **weights)
    shohin.Trainer(model).evaluate((ROWS, y))
    assert "cross_entropy:AXIS" in caplog.text
    trainer = shohin.Trainer(model, "cross_entropy:1")
    check(trainer, ROWS, y, weights, lambda x, y, w: F.cross_entropy((x @ w).reshape(-1, 3, 3), y))


def test_one_channel_is_no_choice_of_classes():
    x, y = normal(2, 3, 4, 4), classes(2, 2, 4, 4)
    text = "(float[N,3,4,4] x) => (float[N,1,4,4] y) {{ z = Conv(x, w) y = {}(z) }}"
    weights = {"w": normal(1, 3, 1, 1)}
    with pytest.raises(shohin.InputError, match="bce"):
        shohin.Trainer(model_of(text.format("Identity"), **weights)).step(x, y)

    def reference(x, y, w):
        return F.binary_cross_entropy_with_logits(F.conv2d(x, w)[:, 0], y.float())

    check(shohin.Trainer(model_of(text.format("Sigmoid"), **weights)), x, y, weights, reference)


def test_the_inputs_statistics_and_scalars_train_only_when_named(caplog):
    fixed = {"mean": normal(5), "spread": normal(5, seed=1) + 2, "heat": np.array(1.5, np.float32)}
    text = """(float[N,5] x) => (float[N,4] y) {
        c = Sub(x, mean) s = Div(c, spread) z = MatMul(s, w) y = Div(z, heat) }"""
    model = model_of(text, **fixed, **DENSE)
    assert list(shohin.Trainer(model).gradients(ROWS, classes(4, 6))) == ["w"]
    assert "'mean' and 'spread'" in caplog.text

    def reference(x, y, mean, spread, heat, w):
        return F.cross_entropy((x - mean) / spread @ w / heat, y)

    trainer = shohin.Trainer(model, train=[*fixed, "w"])
    check(trainer, ROWS, classes(4, 6), fixed | DENSE, reference)


@pytest.mark.parametrize("train", ["all", "head"])
def test_a_copy_of_an_embedding_stays_tied(train, tmp_path):
    table, (x, y) = normal(11, 6), classes(11, 2, 4, 5)
    text = "(int64[N,5] x) => (float[N,5,11] y) { e = Gather(table, x) y = MatMul(e, copy) }"
    trainer = shohin.Trainer(model_of(text, table=table, copy=table.T.copy()), train=train)

    def reference(x, y, table):
        return F.cross_entropy((table[x] @ table.T).transpose(1, 2), y)

    check(trainer, x, y, {"table": table}, reference)
    trainer.export(tmp_path / "tuned.onnx")
    tuned = stored_in(tmp_path / "tuned.onnx")
    assert np.array_equal(tuned["table"].T, tuned["copy"]) and np.any(tuned["table"] != table)


def test_a_model_saved_in_training_mode_is_exported_for_inference(tmp_path):
    norm = {"scale": normal(4) + 1, "shift": normal(4, seed=1)}
    statistics = {"mean": np.zeros(4, np.float32), "variance": np.ones(4, np.float32)}
    text = """(float[N,5] x) => (float[N,4] y) { z = MatMul(x, w)
        n, m, v = BatchNormalization <training_mode = 1, momentum = 0.8> (z, scale, shift, mean, variance)
        y, kept = Dropout(n, ratio, on) }"""  # noqa: E501
    trainer = shohin.Trainer(model_of(text, ratio=0.5, on=True, **DENSE, **norm, **statistics))
    trainer.step(ROWS, classes(4, 6))
    trainer.export(tmp_path / "tuned.onnx")
    tuned = {name: torch.tensor(each) for name, each in stored_in(tmp_path / "tuned.onnx").items()}
    np.testing.assert_allclose(tuned["mean"], 0.2 * (ROWS @ DENSE["w"]).mean(0), 1e-4)
    given = (tuned[name] for name in ("mean", "variance", "scale", "shift"))
    expected = F.batch_norm(torch.tensor(ROWS) @ tuned["w"], *given)
    (found,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": ROWS})
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("stated", ["4", "N"])
def test_a_batch_that_is_written_into_a_reshape(stated):
    text = (
        f"(float[{stated},5,1] x) => (float[{stated},4] y) {{ f = Reshape(x, s) y = MatMul(f, w) }}"
    )
    trainer = shohin.Trainer(model_of(text, s=[4, -1], **DENSE), batch_size=7)
    x = ROWS[..., None]
    check(trainer, x, classes(4, 6), DENSE, lambda x, y, w: F.cross_entropy(x[..., 0] @ w, y))


@pytest.mark.parametrize("batch", ["samples", "1"])
def test_time_may_come_before_the_samples(batch):
    weights = {"w": normal(1, 4, 3), "r": normal(1, 4, 4)}
    text = f"""(float[T,{batch},3] x, float[1,{batch},4] h) => (float[T,{batch},4] y) {{
        states = RNN <hidden_size = 4> (x, w, r, "", "", h) y = Squeeze(states, one) }}"""
    x, y = {"x": normal(5, 5, 3), "h": normal(1, 5, 4)}, classes(4, 5, 5)

    def reference(x, y, w, r):
        states = [x["h"][0]]
        for item in x["x"]:
            states.append((item @ w[0].T + states[-1] @ r[0].T).tanh())
        return F.cross_entropy(torch.stack(states[1:]).transpose(1, 2), y)

    check(shohin.Trainer(model_of(text, one=[1], **weights)), x, y, weights, reference)


def test_a_model_with_its_own_loss_takes_a_short_batch():
    text = """(float[4,5] x, int64[4] t) => (float loss) {
        z = MatMul(x, w) loss = SoftmaxCrossEntropyLoss(z, t) }"""
    trainer = shohin.Trainer(model_of(text, **DENSE), "output:loss", shohin.SGD(0), batch_size=4)
    data = {"x": ROWS, "t": classes(4, 6)}
    expected = F.cross_entropy(torch.tensor(ROWS @ DENSE["w"]), torch.tensor(data["t"])).item()
    assert trainer.fit(data, epochs=1).epochs[0].loss == pytest.approx(expected, 1e-5)


def test_rows_of_attention_that_are_all_masked():
    text = """(float[N,4,5] x, bool[N,4,4] allowed) => (float[N,4,4] y) {
        z = MatMul(x, w) m = Where(allowed, z, never) p = Softmax(m)
        empty = IsNaN(p) safe = Where(empty, zero, p) y = MatMul(safe, z) }"""
    x = {"x": normal(2, 4, 5), "allowed": np.stack([np.tri(4, k=-1, dtype=bool)] * 2)}

    def reference(x, y, w):
        z = x["x"] @ w
        shares = z.masked_fill(~x["allowed"], -1e9).softmax(2) * x["allowed"].any(2, keepdim=True)
        return F.mse_loss(shares @ z, y)

    model = model_of(text, never=-np.inf, zero=0.0, **DENSE)
    check(shohin.Trainer(model, "mse"), x, normal(2, 4, 4), DENSE, reference)


def test_rows_that_a_mask_picks_before_the_models_own_loss():
    text = """(float[N,3,5] x, int64[N,3] t) => (float loss) {
        chosen = GreaterOrEqual(t, zero) found = NonZero(chosen) places = Transpose(found)
        picked = GatherND(x, places) wanted = GatherND(t, places) z = MatMul(picked, w)
        first = SoftmaxCrossEntropyLoss(z, wanted)
        shares = Softmax <axis = 0> (z) weighted = Mul(shares, z)
        second = ReduceMean <keepdims = 0> (weighted) loss = Add(first, second) }"""
    trainer = shohin.Trainer(model_of(text, zero=0, **DENSE), "output:loss", shohin.SGD(0))

    def reference(x, y, w):
        z, wanted = x["x"][x["t"] >= 0] @ w, x["t"][x["t"] >= 0]
        return F.cross_entropy(z, wanted) + (z.softmax(0) * z).mean()

    for count in (1, 5, 12):
        t = np.where(np.arange(12)[::-1] < count, classes(4, 12), -7).reshape(4, 3)
        check(trainer, {"x": normal(4, 3, 5), "t": t}, None, DENSE, reference)
