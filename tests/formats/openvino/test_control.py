"""Branches, loops and variables, in files that OpenVINO writes."""

import random

import numpy as np
import pytest

import shohin
from tests.formats.openvino.mutation import is_refused_once_mutated
from tests.formats.openvino.support import (
    SETTINGS,
    assert_all_close,
    core,
    export,
    in_openvino,
    in_shohin,
    oracle,
    read,
)

X = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
START = np.ones((2, 2, 3), np.float32)


def saved(path, outputs, parameters, sinks=()):
    results = [oracle().opset15.result(each) for each in outputs]
    oracle().save_model(oracle().Model(results, list(sinks), parameters), path)
    return path


def check(path, *arrays):
    expected = in_openvino(path, *arrays)
    assert_all_close(in_shohin(path, *arrays), expected)
    assert_all_close(in_openvino(export(read(path), path.with_name("copy.xml")), *arrays), expected)


def branch(folder, same_shapes):
    make = oracle().opset15
    flag, x = make.parameter([], bool), make.parameter(X.shape, np.float32)
    a, b = (make.parameter(X.shape, np.float32) for _ in range(2))
    first = make.result(a * make.constant(np.float32([1, 2, 3]), name="scale"))
    second = make.result(make.relu(b) if same_shapes else make.concat([b, b], 1))
    node = make.if_op(flag.output(0))
    node.set_then_body(oracle().Model([first], [a]))
    node.set_else_body(oracle().Model([second], [b]))
    node.set_input(x.output(0), a, b)
    return saved(folder / "if.xml", [node.set_output(first, second)], [flag, x])


@pytest.mark.parametrize("same_shapes", [True, False])
@pytest.mark.parametrize("condition", [True, False])
def test_if(tmp_path, same_shapes, condition):
    check(branch(tmp_path, same_shapes), np.array(condition), X)


def nested(x, depth, stacked):
    """Loops inside one another that add ones, each for up to three turns while the sum is small."""
    make = oracle().opset15
    if depth == 0:
        return (x + make.constant(np.float32([1, 1]))).output(0)
    carried = make.parameter([2], np.float32)
    following = make.result(nested(carried, depth - 1, stacked))
    total = make.reduce_sum(following.input_value(0), [0])
    again = make.result(make.less(total, np.float32(15)))
    node = make.loop(make.constant(np.int64(3)).output(0), make.constant(True).output(0))
    node.set_function(oracle().Model([following, again], [carried]))
    node.set_special_body_ports([-1, 1])
    node.set_merged_input(carried, x.output(0), following.output(0))
    last = node.get_iter_value(following.output(0), -1)
    if stacked:
        node.get_concatenated_slices(following.output(0), 0, 1, 1, -1, 0)
    node.validate_and_infer_types()
    return last


def test_a_loop_inside_another_may_stop_early(tmp_path):
    x, start = oracle().opset15.parameter([2], np.float32), np.float32([0, 1])
    check(saved(tmp_path / "last.xml", [nested(x, 2, False)], [x]), start)
    with pytest.raises(shohin.UnsupportedError, match="a shape inside a loop depends"):
        in_shohin(saved(tmp_path / "stacked.xml", [nested(x, 2, True)], [x]), start)


def test_bodies_count_each_time_that_they_are_lowered(tmp_path, monkeypatch):
    path = loop(tmp_path, 4, True)
    layers = path.read_text().count("<layer ")
    monkeypatch.setattr("shohin.formats.openvino.lowering.MAXIMUM_TENSORS", layers + 2)
    with pytest.raises(shohin.ModelError, match="unfold to more than"):
        in_shohin(path, START)


def test_mutated_bodies_raise_only_our_errors(tmp_path):
    refused = 0
    for path, arrays in (
        (branch(tmp_path, False), [np.array(True), X]),
        (iterator(tmp_path, (0, 2, 2, -1, 1)), [X, START]),
        (loop(tmp_path, 4, True), [START]),
    ):
        originals = {each: each.read_bytes() for each in (path, path.with_suffix(".bin"))}
        for seed in range(80):
            for file, contents in originals.items():
                file.write_bytes(contents)
            refused += is_refused_once_mutated(path, arrays, random.Random(seed))
    assert 40 < refused < 230


def test_a_weight_inside_a_branch_is_a_parameter(tmp_path):
    source = read(branch(tmp_path, True))
    (name,) = source.parameters
    path = export(source.with_tensors({name: np.float32([0.1, 0.2, 0.3])}), tmp_path / "new.xml")
    assert_all_close(in_openvino(path, np.array(True), X), [X * np.float32([0.1, 0.2, 0.3])], 1e-7)


def iterator(folder, walk):
    make = oracle().opset15
    x, start = make.parameter(X.shape, np.float32), make.parameter(START.shape, np.float32)
    item, state = (make.parameter(START.shape, np.float32) for _ in range(2))
    total = make.tanh(item + state)
    other = make.relu(item)
    node = make.tensor_iterator()
    node.set_body(oracle().Model([total, other], [item, state]))
    node.set_sliced_input(item, x.output(0), *walk)
    node.set_merged_input(state, start.output(0), total.output(0))
    outputs = [node.get_iter_value(each.output(0), -1) for each in (total, other)]
    outputs.append(node.get_concatenated_slices(total.output(0), *walk))
    return saved(folder / "iterator.xml", outputs, [x, start])


@pytest.mark.parametrize("walk", [(0, 2, 2, -1, 1), (-1, -2, 2, 0, 1)])
def test_tensor_iterator(tmp_path, walk):
    check(iterator(tmp_path, walk), X, START)


def loop(folder, limit, stops_itself):
    make = oracle().opset15
    start, state = (make.parameter(START.shape, np.float32) for _ in range(2))
    turn = make.parameter([1], np.int64)
    total = state + state + make.convert(turn, "f32")
    row = make.reduce_sum(total, [0], keep_dims=True)
    small = make.less(make.reduce_max(total, [0, 1, 2]), make.constant(50, np.float32))
    again = small if stops_itself else make.constant(True)
    node = make.loop(make.constant(limit).output(0), make.constant(True).output(0))
    node.set_function(oracle().Model([total, again, row], [state, turn]))
    node.set_special_body_ports([1, 1])
    node.set_merged_input(state, start.output(0), total.output(0))
    outputs = [
        node.get_iter_value(total.output(0), -1),
        node.get_concatenated_slices(row.output(0), 0, 1, 1, -1, 0),
    ]
    return saved(folder / "loop.xml", outputs, [start])


@pytest.mark.parametrize(("limit", "stops_itself"), [(4, False), (-1, True), (2, True)])
def test_loop(tmp_path, limit, stops_itself):
    check(loop(tmp_path, limit, stops_itself), START)


def test_a_variable_with_a_free_dimension_grows(tmp_path):
    make, free = oracle().opset15, oracle().PartialShape([1, -1, 4])
    x = make.parameter(free, np.float32)
    past = make.read_value(make.constant(np.zeros((1, 0, 4), np.float32)), "past", np.float32, free)
    keys = make.concat([past, x], 1)
    scores = make.matmul(x, keys, False, True)
    path = saved(tmp_path / "net.xml", [scores], [x], [make.assign(keys, "past")])
    model, request = (
        shohin.load(path),
        core().compile_model(path, "CPU", SETTINGS).create_infer_request(),
    )
    for lengths in ([3, 1, 1, 20], [2, 1]):
        for length in lengths:
            given = np.random.default_rng(length).normal(size=(1, length, 4)).astype(np.float32)
            assert_all_close(model.run(given).values(), request.infer([given]).values())
        model.reset_state()
        request.reset_state()


def test_a_variable_persists_between_calls(tmp_path):
    make = oracle().opset15
    x = make.parameter(START.shape, np.float32)
    total = make.read_value(make.exp(x), "total", np.float32, oracle().Shape(START.shape)) + x
    path = saved(tmp_path / "net.xml", [total], [x], [make.assign(total, "total")])
    model, request = shohin.load(path), core().compile_model(path, "CPU").create_infer_request()
    for _ in range(2):
        for _ in range(3):
            assert_all_close(model.run(START).values(), request.infer([START]).values())
        model.reset_state()
        request.reset_state()
