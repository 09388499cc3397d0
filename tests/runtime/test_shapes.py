"""One loaded model at many shapes: its results, and how often it compiles."""

import logging

import numpy as np
import pytest

import shohin
from shohin.compiler import variants
from shohin.runtime.memory import resident
from tests.formats.onnx.building import assert_same, floats, parse, reference, serialised

ENCODER = parse(
    """encoder (int64[b, n] ids, float[b, n] mask) => (float[b, 16] y) {
        shape = Shape(ids)
        n = Gather(shape, one)
        places = Range(zero, n, one)
        words = Gather(table, ids)
        marks = Gather(table, places)
        x = Add(words, marks)
        heads = Reshape(x, split)
        q = Transpose<perm = [0, 2, 1, 3]>(heads)
        k = Transpose<perm = [0, 2, 3, 1]>(heads)
        scores = MatMul(q, k)
        hidden = Unsqueeze(mask, middle)
        masked = Add(scores, hidden)
        shares = Softmax(masked)
        mixed = MatMul(shares, q)
        turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
        merged = Concat<axis = 0>(shape, rest)
        joined = Reshape(turned, merged)
        y = ReduceMean<keepdims = 0>(joined, time)
    }""",
    table=floats(50, 16),
    zero=np.array(0),
    one=np.array(1),
    split=np.array([0, 0, 2, -1]),
    middle=np.array([1, 2]),
    rest=np.array([-1]),
    time=np.array([1]),
)
PYRAMID = parse(
    """pyramid (float[b, 3, h, w] x) => (float[b, 8, h, w] y) {
        fine = Conv<pads = [1, 1, 1, 1]>(x, filters)
        coarse = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(fine)
        again = Resize(coarse, , scales)
        y = Add(fine, again)
    }""",
    filters=floats(8, 3, 3, 3),
    scales=np.float32([1, 1, 2, 2]),
)
SELECTING = parse(
    """selecting (float[n] x) => (float[?, ?] y, int64[?] places) {
        positive = Greater(x, zero)
        found = NonZero(positive)
        kept = Gather(x, found)
        y = Tanh(kept)
        total = ReduceSum<keepdims = 0>(y)
        length = Cast<to = 7>(total)
        places = Range(start, length, step)
    }""",
    zero=np.float32(0),
    start=np.array(0),
    step=np.array(2),
)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The jobs that have gone to the compiler, or to a cache that starts empty."""
    jobs, real = [], variants.compile
    monkeypatch.setenv("SHOHIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(variants, "compile", lambda *given: jobs.append(given[1]) or real(*given))
    return jobs


def check(model, calls, tolerance=1e-4):
    loaded = shohin.load(serialised(model), threads=2)
    for inputs in calls:
        assert_same(list(loaded.run(inputs).values()), reference(model, inputs), tolerance)
    return loaded


def sentences(*shapes):
    random = np.random.default_rng(0)
    return [[random.integers(0, 50, shape), floats(*shape)] for shape in shapes]


def test_sentences_of_any_length_compile_once(compiled):
    check(ENCODER, sentences((2, 9), (1, 1), (3, 3), (1, 50), (16, 16), (2, 17), (1, 33)))
    assert len(compiled) == 1


def test_a_result_has_the_same_bits_whatever_ran_before(monkeypatch, tmp_path):
    calls, results = sentences((1, 1), (2, 9), (3, 47)), []
    for turn, order in enumerate([calls, calls[::-1]]):
        monkeypatch.setenv("SHOHIN_CACHE", str(tmp_path / str(turn)))
        monkeypatch.setattr("shohin.compiler.assembly._recent_objects", {})
        model = shohin.load(serialised(ENCODER), threads=2)
        results.append({each[0].shape: model.run(each)["y"].tobytes() for each in order})
    assert results[0] == results[1]


def test_a_shape_that_does_not_fit_is_refused_in_numbers(compiled):
    model = check(PYRAMID, [[floats(1, 3, h, w)] for h, w in [(8, 12), (2, 2), (34, 34), (6, 50)]])
    assert len(compiled) == 1
    with pytest.raises(shohin.InputError, match=r"\[1, 3, 7, 8\].*Add.*do not broadcast"):
        model.run(floats(1, 3, 7, 8))
    assert model.run(floats(2, 3, 4, 8))["y"].shape == (2, 8, 4, 8)
    assert model.run(floats(0, 3, 4, 8))["y"].shape == (0, 8, 4, 8)


def test_sizes_that_the_data_decide_stop_compiling(compiled):
    model = check(SELECTING, [[floats(40)], [-np.ones(3, np.float32)], [floats(90)]])
    before = len(compiled)
    for size in range(20, 200, 13):
        x = floats(size) + 1
        assert_same(list(model.run(x).values()), reference(SELECTING, [x]))
    assert len(compiled) == before


def test_a_shape_that_is_computed_from_a_computed_size():
    model = parse(
        "g (float[?, ?] x, int64[2] s) => (float[?, ?] y) { y = CenterCropPad(x, s) }", 18
    )
    check(model, [[floats(20, 10), np.array([10, 7])], [floats(9, 13), np.array([4, 10])]])


def test_a_quotient_by_a_free_extent_can_be_divided_again():
    model = parse(
        "g (float[?, ?, ?] x) => (float[?, ?, ?] y) { y = Tile(x, r) }", r=np.array([3, 5, 2])
    )
    check(model, [[floats(2, 3, 5)], [floats(1, 7, 2)]])


def test_a_loop_takes_any_number_of_turns(compiled):
    model = parse("""g (float[3] x, int64 turns) => (float[3] last, float[?, 3] all) {
        last, all = Loop(turns, , x) <body = b (int64 i, bool go, float[3] a) => (bool again, float[3] next, float[3] row) {
            again = Identity(go)
            next = Sin(a)
            row = Neg(next)
        }>
    }""")  # noqa: E501
    check(model, [[floats(3), np.array(turns)] for turns in (4, 1, 9, 30, 2)])
    assert len(compiled) == 2  # The first only counts.


def test_a_decoder_grows_its_keys_without_compiling(compiled):
    model = parse("""g (float[1, n, 8] x, float[1, p, 8] past) => (float[1, n, 8] y, float[1, t, 8] keys) {
        keys = Concat<axis = 1>(past, x)
        turned = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(x, turned)
        y = MatMul(scores, keys)
    }""")  # noqa: E501
    check(
        model, [[floats(1, 1 if past else 5, 8), floats(1, past, 8)] for past in (0, *range(5, 40))]
    )
    assert len(compiled) == 2  # With no past, and with any.


def test_a_node_that_needs_a_number_is_named(compiled, caplog):
    model = parse("g (float[b, n, 1] x) => (float[b, n, 2] y) { y = DFT<onesided = 0>(x) }", 17)
    with caplog.at_level(logging.WARNING, "shohin"):
        loaded = check(model, [[floats(2, 4, 1)], [floats(3, 4, 1)]])
        assert not caplog.messages and len(compiled) == 2  # The batch stays free.
        loaded.run(floats(2, 6, 1))
    assert caplog.messages == [
        "each new shape compiles again: DFT 'y' needs to know dimension 1 of 'x'"
    ]


def test_memory_follows_the_largest_shape_in_use():
    model = parse("g (float[1, n] x) => (float[1, n] y) { y = Neg(x) }")
    loaded = check(model, [[floats(1, 8)]])
    before = resident()
    assert loaded.run(np.ones((1, 30 << 20), np.float32))["y"][0, -1] == -1
    assert resident() < before + (130 << 20)
    loaded.run(floats(1, 9))
    assert resident() < before + (8 << 20)
