"""Sequences, optionals, maps and strings as inputs and outputs, against ONNX Runtime."""

import numpy as np
import pytest

import shohin
from shohin.errors import InputError, ModelError, UnsupportedError
from tests.deploy.exports import shohin as command
from tests.formats.onnx.building import (
    assert_same,
    floats,
    parse,
    reference,
    serialised,
    source_of,
    written,
)

SEQUENCES = """g (seq(float) xs, float[?] y) => (seq(float) out, int64 n) {
    longer = SequenceInsert(xs, y)
    n = SequenceLength(xs)
    out = SequenceMap <body = b (float a) => (float r) { r = Relu(a) }> (longer)
}"""
LABELLED = """g (float[N,2] x) => (string[N] label, seq(map(string, float)) scores) {
    found, raw = ai.onnx.ml.LinearClassifier <
        coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.5], post_transform = "SOFTMAX",
        classlabels_strings = ["cat", "dog"]> (x)
    label = Cast <to = 8> (found)
    scores = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (raw)
}"""
NAMED = """g (map(string, float) x) => (float[?,3] y) {
    y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b", "c"]> (x)
}"""
STRINGS = """g (string[?] a, string[?] b) => (bool[?] same, string[?] picked)
<string[1] c = {"-"}> {
    same = Equal(a, b)
    picked = Where(same, c, a)
}"""


def model(text):
    parsed = parse(text)
    parsed.opset_import.add(domain="ai.onnx.ml", version=3)
    return serialised(parsed)


def words(*strings):
    return np.array(strings, object)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (
            SEQUENCES,
            [[[floats(2, 3), floats(4), floats(0)], floats(5)], [[floats(3, 2)], floats(5)]],
        ),
        (LABELLED, [[floats(5, 2)], [floats(1, 2)]]),
        (NAMED, [[{"c": 2.0, "unknown": 7.0, "a": -1.0}]]),
        (STRINGS, [[words("x", "é", "-"), words("x", "y", "z")], [words("q"), words("r")]]),
    ],
    ids=["sequences", "labels", "dictionary", "strings"],
)
def test_calls_agree(text, calls):
    loaded = shohin.load(written(source_of(model(text))), threads=1)
    for inputs in [*calls, calls[0]]:
        assert_same(list(loaded.run(inputs).values()), reference(model(text), inputs))


def test_an_empty_sequence():
    y = floats(3)
    results = shohin.load(model(SEQUENCES)).run({"xs": [], "y": y})
    assert_same(list(results.values()), [[np.maximum(y, 0)], np.array(0)])


def test_an_optional_may_be_left_out():
    loaded = shohin.load(
        model("""g (optional(float[2]) x) => (bool has, optional(float[2]) y) {
            has = OptionalHasElement(x)
            y = Identity(x)
        }""")
    )
    x = floats(2)
    assert_same(list(loaded.run({"x": x}).values()), [np.array(True), x])
    assert_same(list(loaded.run({}).values()), [np.array(False), None])


def test_the_model_lists_what_its_file_declares():
    loaded = shohin.load(model(LABELLED))
    assert [str(each) for each in loaded.outputs] == [
        "label: string [N]",
        "scores: sequence of map of float32 by 'cat', 'dog'",
    ]
    assert loaded.outputs[1].keys == ("cat", "dog")
    assert [each.containers for each in shohin.load(model(SEQUENCES)).inputs] == [("sequence",), ()]


def test_the_commands(tmp_path):
    (path := tmp_path / "labelled.onnx").write_bytes(model(LABELLED))
    np.save(tmp_path / "x.npy", np.float32([[3, 0], [0, 3]]))
    assert "label: string" in command("inspect", path)
    assert "['cat', 'dog']" in command("run", path, tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert (np.load(tmp_path / "y.npz")["scores[dog]"] > 0.5).tolist() == [False, True]
    with pytest.raises(
        UnsupportedError, match=r"training needs arrays of numbers, but .* a: string"
    ):
        shohin.Trainer(model(STRINGS))


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        (SEQUENCES, [floats(2, 3), floats(3)], "'xs' is a sequence: expected a list"),
        (SEQUENCES, [[np.arange(3)], floats(3)], "'xs' has type int64"),
        (STRINGS, [words("a"), np.array([1])], "'b' holds 1: expected strings"),
        (NAMED, {"x": {1: 2.0}}, "keys such as 'a'"),
    ],
    ids=["no list", "type", "no strings", "keys"],
)
def test_wrong_inputs(text, inputs, message):
    with pytest.raises(InputError, match=message):
        shohin.load(model(text)).run(inputs)


@pytest.mark.parametrize(
    ("output", "body", "error"),
    [
        ("int64", "y = Cast <to = 7> (s)", UnsupportedError),
        ("string", "y = Cast <to = 8> (n)", UnsupportedError),
        ("string", "y = Unique(s)", UnsupportedError),
        ("int64", "y = Gather(n, s)", UnsupportedError),
        ("float", "y = ai.onnx.ml.OneHotEncoder <cats_int64s = [1]> (s)", UnsupportedError),
        ("float", 'y = ai.onnx.ml.OneHotEncoder <cats_strings = ["a"]> (n)', UnsupportedError),
        ("bool", "y = Equal(s, n)", ModelError),
        ("int64", "y = Identity(s)", ModelError),
        ("string", "y = Identity(n)", ModelError),
    ],
)
def test_a_string_never_passes_for_a_number(output, body, error):
    with pytest.raises(error, match="strings"):
        source_of(model(f"g (string[2] s, int64[2] n) => ({output}[?] y) {{ {body} }}"))
