"""The same kinds of model in TFLite and IR: nothing about them is decided by format."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shohin
from shohin.formats.detect import read_model
from shohin.formats.files import map_file
from tests.formats.tflite.building import Subgraph, Tensor, build, constant, fed, options
from tests.formats.tflite.test_control import LOOP
from tests.objectives.runtimes import run_elsewhere, saved_as_ir
from tests.objectives.support import check, classes, model_of, normal

DENSE = options("FullyConnected")
X, Y = normal(6, 5, scale=1), classes(4, 6)


def test_tflite_with_a_label_first_input_statistics_a_scalar_and_a_spelled_softmax(tmp_path):
    weights, mean = {"w": normal(4, 5), "heat": np.array(1.5, np.float32)}, normal(5)
    graph = Subgraph()
    x = graph.add("SUB", [fed(X[:1]), constant(mean, name="mean")])
    z = graph.add("FULLY_CONNECTED", [x, constant(weights["w"], name="w")], DENSE)
    powers = graph.add("EXP", [graph.add("DIV", [z, constant(weights["heat"], name="heat")])])
    total = graph.add("SUM", [powers, [1]], options("Reducer", keepDims=True))
    shares = graph.add("DIV", [powers, total], outputs=Tensor(shape=(1, 4)))
    label = graph.add("ARG_MAX", [shares, 1], options("ArgMax", outputType=2), np.int32)
    graph.outputs = [label, shares]
    assert list(shohin.Trainer(build(graph)).weights()) == ["w"]
    trainer = shohin.Trainer(build(graph), train=["w", "heat"])

    def reference(x, y, w, heat):
        return F.cross_entropy((x - torch.tensor(mean)) @ w.T / heat, y)

    check(trainer, X, Y, weights, reference)
    trainer.export(tmp_path / "tuned.tflite")
    again = shohin.Trainer(tmp_path / "tuned.tflite", train=["heat"]).weights()
    assert again["heat"] == trainer.weights()["heat"] != 1.5


def test_a_tflite_loop_that_each_sample_ends_for_itself():
    def carried():
        return [Tensor(np.int32), Tensor(np.int32), Tensor(shape=(1, 5))]

    weights, turns = {"w": normal(5, 5)}, np.int32([3, 0, 1, 4, 2, 1])
    main, condition, body = Subgraph(), Subgraph(inputs=carried()), Subgraph(inputs=carried())
    most = main.add("RESHAPE", [fed(turns[:1]), constant(np.zeros(0, np.int32))])
    main.outputs = main.add("WHILE", [0, most, fed(X[:1])], LOOP, carried())[2:]
    condition.add("LESS", condition.inputs[:2], outputs=bool)
    number, limit, state = body.inputs
    product = body.add("FULLY_CONNECTED", [state, constant(weights["w"], name="w")], DENSE)
    body.outputs = [body.add("ADD", [number, 1]), limit, body.add("TANH", [product])]

    def reference(x, y, w):
        state = x[1]
        for turn in range(4):
            state = torch.where(turn < x[0][:, None], (state @ w.T).tanh(), state)
        return F.cross_entropy(state, y)

    check(shohin.Trainer(build(main, condition, body)), [turns, X], Y, weights, reference)


@pytest.mark.parametrize("half", [False, True])
def test_ir_with_input_statistics_and_a_scalar(half, tmp_path):
    fixed = {"mean": normal(5), "heat": np.array(1.5, np.float32)}
    text = """(float[N,5] x) => (float[N,4] y) { c = Sub(x, mean) z = MatMul(c, w)
        h = Tanh(z) s = Mul(h, heat) y = Softmax(s) }"""
    (tmp_path / "net.onnx").write_bytes(model_of(text, w=normal(5, 4), **fixed))
    path = saved_as_ir(tmp_path / "net.onnx", half)
    (name,) = shohin.Trainer(path).weights()
    (heat,) = read_model(map_file(path)).buffers  # OpenVINO has renamed them all.
    trainer = shohin.Trainer(path, optimizer=shohin.SGD(0.5), train=[name, f"{heat}*"])
    trainer.step(X, Y)
    trainer.export(tuned := tmp_path / "tuned.xml")
    expected = -np.log(run_elsewhere(tuned, X)[np.arange(6), Y]).mean()
    assert trainer.evaluate((X, Y)).loss == pytest.approx(expected, 1e-3)
    assert trainer.weights()[heat] != 1.5
