"""Recurrent layers as TensorFlow's converter writes them: a WHILE over rows of tensors."""

import numpy as np
import pytest

import shohin
from shohin import ops
from shohin.errors import ModelError
from shohin.ir.control import Scan
from shohin.ir.graphs import ancestors
from tests.formats.tflite.building import (
    LiteRT,
    Subgraph,
    Tensor,
    build,
    constant,
    fed,
    options,
    read,
    run,
    single,
)
from tests.formats.tflite.cases import normal
from tests.formats.tflite.test_control import LOOP
from tests.support import assert_close

UNITS = 3
JOIN = options("Concatenation")


def set_row(body, rows, position, item, gap=1):
    """concat(rows[:position], item, rows[position + gap:])"""

    def vector(first, rest):
        return body.add("CONCATENATION", [body.add("RESHAPE", [first, [1]]), [rest, rest]], JOIN)

    head = body.add("SLICE", [rows, [0, 0, 0], vector(position, -1)])
    after = vector(body.add("ADD", [position, gap]), 0)
    tail = body.add("SLICE", [rows, after, [-1, -1, -1]])
    row = body.add("RESHAPE", [item, [1, 1, UNITS]], outputs=Tensor(shape=(1, 1, UNITS)))
    return body.add("CONCATENATION", [head, row, tail], JOIN, Tensor(shape=rows.shape))


def recurrent(steps, start=0, stride=1, gap=1, reads_its_rows=False):
    """for i in range(start, steps, stride): h = rows[i] = tanh(w h + x[i])"""
    sequence = (steps, 1, UNITS)

    def carried():
        return [
            Tensor(np.int32),
            *(Tensor(shape=each) for each in (sequence, (1, UNITS), sequence)),
        ]

    main = Subgraph()
    x = main.add("RESHAPE", [normal(1, steps, UNITS), sequence], outputs=Tensor(shape=sequence))
    first = [start, constant(np.ones(sequence, np.float32)), [[0.0] * UNITS], x]
    rows = main.add("WHILE", first, LOOP, carried())[1]
    main.add("RESHAPE", [rows, [1, -1]], outputs=Tensor(shape=(1, steps * UNITS)))
    condition = Subgraph(inputs=carried())
    condition.add("LESS", [condition.inputs[0], steps], outputs=bool)
    body = Subgraph(inputs=carried())
    position, rows, h, x = body.inputs
    if reads_its_rows:
        h = body.add("GATHER", [rows, 0], options("Gather"))
    dense = [h, constant(normal(UNITS, UNITS) / 2, name="w")]
    h = body.add("FULLY_CONNECTED", dense, options("FullyConnected"))
    h = body.add("ADD", [h, body.add("GATHER", [x, position], options("Gather"))])
    h = body.add("TANH", [h], outputs=Tensor(shape=(1, UNITS)))
    rows = set_row(body, rows, position, h, gap)
    body.outputs = [body.add("ADD", [position, stride]), rows, h, x]
    return build(main, condition, body)


@pytest.mark.parametrize(
    ("steps", "changes"),
    [
        (100, {}),
        (1, {}),
        (7, {"start": 2, "stride": 2}),
        (4, {"start": 4}),
        (4, {"reads_its_rows": True}),
        (3, {"gap": 0}),  # This inserts rows, so it is no update.
    ],
)
def test_loops_match_litert(steps, changes):
    contents, x = recurrent(steps, **changes), normal(1, steps, UNITS)
    (expected,) = LiteRT(contents, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")(x)
    assert_close(run(contents, x)[0], expected)


def test_no_sequence_is_carried_from_turn_to_turn():
    """The gradient would keep a copy for each turn."""
    outputs = read(recurrent(100)).lower([ops.argument((1, 100, UNITS), np.float32)], {}).outputs
    (node,) = (each for each in ancestors(outputs) if isinstance(each.operation, Scan))
    assert [value.size for value in node.inputs[: node.operation.carried]] == [1, UNITS]


def test_the_gradient_is_the_slope_of_litert(tmp_path):
    x, y, direction = normal(2, 6, UNITS), normal(2, 6 * UNITS), normal(UNITS, UNITS)
    trainer = shohin.Trainer(recurrent(6), "mse", batch_size=2, threads=1)
    gradient, weights = trainer.gradients(x, y)["w"], trainer.weights()["w"]

    def loss(step):
        trainer.set_weights({"w": weights + step * direction})
        trainer.export(tmp_path / "moved.tflite")
        oracle = LiteRT((tmp_path / "moved.tflite").read_bytes())
        return np.mean((np.concatenate([oracle(each[None])[0] for each in x]) - y) ** 2)

    slope = (loss(2e-3) - loss(-2e-3)) / 4e-3
    assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-2)


def counting_to(last, stride):
    count = fed(np.int32(0))
    condition = single("NOT_EQUAL", [count, last], outputs=bool)
    return build(single("WHILE", [0], LOOP), condition, single("ADD", [count, stride]))


def test_a_loop_whose_counter_stands_still_is_refused():
    with pytest.raises(ModelError, match="never ends"):
        read(counting_to(1, 0)).lower([], {})


def test_a_long_loop_of_constants_is_compiled(monkeypatch):
    monkeypatch.setattr("shohin.ops.counting.MOST_COUNTED_TURNS", 100)
    (count,) = shohin.load(counting_to(3_000_000, 1)).run([]).values()
    assert count == 3_000_000
