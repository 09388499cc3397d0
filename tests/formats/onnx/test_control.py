"""Branches, loops, sequences and functions, against ONNX Runtime."""

import numpy as np
import pytest

import shohin
from shohin import ops
from shohin.ir.control import If, Scan, While
from shohin.ir.graphs import ancestors
from shohin.ir.staging import answering
from tests.formats.onnx.building import assert_agrees, floats, parse, serialised, source_of
from tests.support import assert_close, check_gradients, source_meaning

BRANCH = """g (float[3] x) => (float[?] y) {
    total = ReduceSum <keepdims = 0> (x)
    zero = Constant <value_float = 0.0> ()
    positive = Greater(total, zero)
    y = If (positive) <
        then_branch = a () => (float[?] r) { r = Exp(x) },
        else_branch = b () => (float[?] s) { s = %s }
    >
}"""
COUNTED = """g (float[4,3] x) => (float[3] last, float[?,3] all) {
    turns = Constant <value_int = 4> ()
    start = Constant <value_floats = [1.0, 2.0, 3.0]> ()
    last, all = Loop (turns, "", start) <
        body = b (int64 i, bool c, float[3] h) => (bool again, float[3] next, float[3] out) {
            again = Identity(c)
            row = Gather(x, i)
            product = Mul(h, row)
            next = Tanh(product)
            out = Neg(next)
        }
    >
}"""
UNTIL = """g (float x, bool go) => (float last%s) {
    last%s = Loop ("", go, x) <
        body = b (int64 i, bool c, float h) => (bool again, float next%s) {
            next = Add(h, h)
            limit = Constant <value_float = 100.0> ()
            again = Less(next, limit)
            out = Neg(h)
        }
    >
}"""
GROWING = """g (float[2] x, int64 turns) => (float[?] last) {
    last = Loop (turns, "", x) <
        body = b (int64 i, bool c, float[?] h) => (bool again, float[?] next) {
            again = Identity(c)
            next = Concat <axis = 0> (h, x)
        }
    >
}"""
COLLECTING = """g (float[3,2] x) => (float[?,?] y) {
    parts = SplitToSequence <keepdims = 0> (x)
    turns = SequenceLength(parts)
    none = SequenceEmpty()
    all = Loop (turns, "", none) <
        body = b (int64 i, bool c, seq(float[2]) s) => (bool again, seq(float[2]) next) {
            again = Identity(c)
            part = SequenceAt(parts, i)
            front = Constant <value_int = 0> ()
            next = SequenceInsert(s, part, front)
        }
    >
    fewer = SequenceErase(all)
    squares = SequenceMap (fewer) <body = m (float[2] v) => (float[2] w) { w = Mul(v, v) }>
    y = ConcatFromSequence <axis = 1, new_axis = 1> (squares)
}"""
SCANNING = """g (float[2] h0, float[2,5] x) => (float[2] last, float[2,5] all) {
    last, all = Scan (h0, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[2] h, float[2] item) => (float[2] next, float[2] out) {
            sum = Add(h, item)
            next = Sin(sum)
            out = Mul(next, h0)
        }
    >
}"""
FUNCTIONS = """g (float[4] x) => (float[4] y) {
    a = local.Twice <slope = 0.5> (x)
    y = local.Leak(a)
}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <slope> (x) => (y) {
    t = local.Leak <alpha: float = @slope> (x)
    y = local.Leak <alpha: float = @slope> (t)
}
<domain: "local", opset_import: ["": 21]>
Leak <alpha: float = 0.2> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }"""
ONE = np.array(1, np.float32)


@pytest.mark.parametrize("other", ["Neg(x)", "Concat <axis = 0> (x, x)"])
@pytest.mark.parametrize("sign", [1, -1])
def test_branches(other, sign):
    assert_agrees(parse(BRANCH % other), [sign * np.abs(floats(3))])


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (COUNTED, [floats(4, 3)]),
        (UNTIL % ("", "", ""), [ONE, np.array(True)]),
        (UNTIL % ("", "", ""), [ONE, np.array(False)]),
        (UNTIL % (", float[?] all", ", all", ", float out"), [ONE, np.array(True)]),
        (UNTIL % (", float[?] all", ", all", ", float out"), [ONE, np.array(False)]),
        (GROWING, [floats(2), np.array(3)]),
        (GROWING, [floats(2), np.array(0)]),
        (COLLECTING, [floats(3, 2)]),
        (SCANNING, [floats(2), floats(2, 5)]),
        (FUNCTIONS, [floats(4) - 1]),
    ],
    ids=lambda each: "" if isinstance(each, str) else None,
)
def test_loops_and_functions(text, inputs):
    assert_agrees(parse(text), inputs)


@pytest.mark.parametrize(
    ("text", "primitive"),
    [(BRANCH % "Neg(x)", If), (COUNTED, Scan), (SCANNING, Scan), (UNTIL % ("", "", ""), While)],
    ids=["if", "counted", "scan", "while"],
)
def test_fixed_shapes_need_no_decision_while_lowering(text, primitive):
    source = source_of(parse(text))
    outputs = source.lower([ops.argument(x.shape, x.dtype) for x in source.inputs], {}).outputs
    assert any(isinstance(node.operation, primitive) for node in ancestors(outputs))


def test_one_mask_is_one_question():
    model = parse(
        """g (float[6] x) => (int64[1,?] above, int64[1,?] others, float[?] values) {
            zero = Constant <value_float = 0.0> ()
            mask = Greater(x, zero)
            inverse = Not(mask)
            above = NonZero(mask)
            others = NonZero(inverse)
            values = Compress(x, mask)
        }"""
    )
    with answering([np.array(2)]):
        outputs = source_of(model).lower([ops.argument([6], np.float32)], {}).outputs
    assert [each.shape for each in outputs] == [(1, 2), (1, 4), (2,)]
    for x in (floats(6), np.ones(6, np.float32), np.zeros(6, np.float32)):
        assert_agrees(model, [x])


def test_a_loop_on_a_counter_has_a_gradient():
    text = """g (float[2,3] x) => (float[2,3] last) {
        zero = Constant <value_int = 0> ()
        n, last = Loop ("", "", zero, x) <
            body = b (int64 i, bool c, int64 k, float[2,3] h) => (bool on, int64 j, float[2,3] t) {
                one = Constant <value_int = 1> ()
                most = Constant <value_int = 4> ()
                j = Add(k, one)
                on = Less(j, most)
                t = Tanh(h)
            }
        >
    }"""
    x = floats(2, 3)
    source = source_of(parse(text))
    assert_close(source_meaning(source, x)[0], np.tanh(np.tanh(np.tanh(np.tanh(x)))))
    check_gradients(lambda x: source.lower([x], {}).outputs, x, step=1e-3, tolerance=1e-2)


def test_a_long_loop_of_constants_is_compiled():
    text = """g (int64 x) => (int64 y) {
        turns = Constant <value_int = 3000000> ()
        total = Loop (turns, "", turns) <
            body = b (int64 i, bool c, int64 k) => (bool on, int64 j) {
                on = Identity(c)
                j = Add(k, i)
            }
        >
        y = Add(total, x)
    }"""
    found = shohin.load(serialised(parse(text))).run(np.array(1))
    assert found["y"] == 3_000_000 + sum(range(3_000_000)) + 1
