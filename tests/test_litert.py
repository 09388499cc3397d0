"""`shohin.litert` and signatures, with LiteRT as the judge."""

from importlib.resources import files

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import shohin
from shohin import litert as ours
from tests.formats.tflite.building import (
    Subgraph,
    Tensor,
    build,
    constant,
    fed,
    options,
    single,
    table,
)
from tests.formats.tflite.cases import CASES
from tests.formats.tflite.test_control import accumulate, initializer
from tests.support import assert_close, shared_path
from tests.test_docs import examples

RANDOM = np.random.default_rng(0)
X, WEIGHTS = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((1, 4), (3, 4)))


def signature(key, number, graph, inputs, outputs):
    def entries(names, tensors):
        pairs = zip(names, map(graph.tensors.index, tensors), strict=True)
        return [table("TensorMap", name=name, tensorIndex=index) for name, index in pairs]

    sides = {"inputs": entries(inputs, graph.boundary), "outputs": entries(outputs, graph.outputs)}
    return table("SignatureDef", signatureKey=key, subgraphIndex=number, **sides)


def dense(x, weights):
    graph, shape = Subgraph(), (1, len(weights))
    inputs = [fed(x), constant(weights)]
    hidden = graph.add("FULLY_CONNECTED", inputs, options("FullyConnected"), Tensor(shape=shape))
    graph.add("TANH", [hidden], None, Tensor(shape=shape))
    return graph


def coder():
    encode, decode = dense(X, WEIGHTS), dense(X[:, :3], WEIGHTS.T.copy())
    definitions = [
        signature("encode", 0, encode, ["x"], ["code"]),
        signature("decode", 1, decode, ["code"], ["y"]),
    ]
    return build(encode, decode, signatureDefs=definitions)


def agree(contents, use, **settings):
    """`use` takes an interpreter, and returns arrays in any lists and dictionaries."""

    def same(found, expected):
        assert type(found) is type(expected)
        if isinstance(expected, dict):
            assert list(found) == list(expected)
            found, expected = list(found.values()), list(expected.values())
        if isinstance(expected, list | tuple):
            for pair in zip(found, expected, strict=True):
                same(*pair)
        elif isinstance(expected, np.ndarray):
            assert_close(found, expected)
        else:
            assert found == expected

    def result(module):
        kernels = module.OpResolverType.BUILTIN_REF
        return use(module.Interpreter(None, contents, None, 1, kernels, **settings))

    same(result(ours), result(litert))


def call(interpreter, *arrays):
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def test_every_public_method_is_there():
    for name in ("Interpreter", "SignatureRunner"):
        public = {each for each in vars(getattr(litert, name)) if not each.startswith("_")}
        assert public - {*dir(getattr(ours, name)), *vars(ours.Interpreter(None, coder()))} == set()


@pytest.mark.parametrize(
    "name",
    [
        "mlperf-tiny/str_ww_ref_model.tflite",
        "mlperf-tiny/kws_ref_model_float32.tflite",
        "mediapipe/face_detection_full_range_sparse.tflite",
    ],
)
def test_published_models_are_described_alike(name):
    def use(interpreter):
        sides = interpreter.get_input_details(), interpreter.get_output_details()
        return sides, interpreter.get_tensor_details(), interpreter.get_signature_list()

    agree(shared_path("models", name).read_bytes(), use)


def test_resizing_reaches_extents_that_the_file_fixes():
    def use(interpreter):
        seen = []
        for rows in (5, 1, 2):
            interpreter.resize_tensor_input(0, [rows, 4])
            seen.append(interpreter.get_input_details())
            interpreter.allocate_tensors()
            seen.append([each["shape"] for each in interpreter.get_tensor_details()])
            seen.append(call(interpreter, np.tile(X, (rows, 1)) * rows))
        return seen

    agree(coder(), use)


def test_tensors_are_read_and_written_in_place():
    def use(interpreter):
        interpreter.allocate_tensors()
        x, y = (interpreter.tensor(index) for index in (0, 3))
        seen = []
        for factor in (1, 2):
            x()[0] = X[0] * factor
            interpreter.invoke()
            seen += [y().copy(), *map(interpreter.get_tensor, range(4))]
        return seen

    agree(coder(), use, experimental_preserve_all_tensors=True)


def test_signature_runners():
    def use(interpreter):
        encode, decode = map(interpreter.get_signature_runner, ("encode", "decode"))
        results = [decode(**encode(x=x)) for x in (X, np.vstack([X, -X]))]
        return results, decode.get_input_details(), decode.get_output_details()

    agree(coder(), use)


def test_signatures_share_their_variables():
    x = np.array([1, 2, 4], np.float32)
    graphs = [single("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=2), []), Subgraph()]
    graphs = [accumulate(graph, x) for graph in graphs]
    definitions = [signature(key, n, graphs[n], ["x"], ["y"]) for n, key in enumerate("ab")]
    contents = build(*graphs, initializer(), signatureDefs=definitions)
    agree(contents, lambda each: [each.get_signature_runner(key)(x=x) for key in "abbab"])
    alone = [shohin.load(contents, signature=key).run(x)["y"] for key in "ab"]
    np.testing.assert_array_equal(*alone)


def test_variable_tensors_are_set_and_reset():
    graph = CASES["RNN-0"]
    (state,) = (n for n, each in enumerate(graph.tensors) if each.fields.get("isVariable"))

    def use(interpreter):
        interpreter.allocate_tensors()
        seen = [call(interpreter, *graph.arrays) for _ in range(2)]
        interpreter.set_tensor(state, -interpreter.get_tensor(state))
        seen.append(call(interpreter, *graph.arrays))
        interpreter.reset_all_variables()
        return seen, call(interpreter, *graph.arrays)

    agree(build(graph), use)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda each: each.invoke(),
        lambda each: each.set_tensor(0, X),
        lambda each: (each.allocate_tensors(), each.set_tensor(0, X.astype(float))),
        lambda each: (each.allocate_tensors(), each.set_tensor(0, X.T)),
        lambda each: (each.allocate_tensors(), each.resize_tensor_input(0, [2, 4]), each.invoke()),
        lambda each: each.get_tensor(99),
        lambda each: each.resize_tensor_input(0, [2, 4], strict=True),
        lambda each: each.get_signature_runner(),
        lambda each: each.get_signature_runner("other"),
        lambda each: each.get_signature_runner("encode")(y=X),
        lambda each: type(each)(model_content=b"not a model"),
        lambda each: type(each)(model_path="absent.tflite"),
    ],
)
def test_mistakes_raise_what_litert_raises(mistake):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        mistake(litert.Interpreter(model_content=coder()))
    with pytest.raises(theirs.type) as found:
        mistake(ours.Interpreter(model_content=coder()))
    assert isinstance(found.value, shohin.ShohinError)


def test_what_cannot_be_given_is_refused_by_name():
    interpreter = ours.Interpreter(model_content=coder())
    interpreter.allocate_tensors()
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(2)
    with pytest.raises(ValueError, match="it is a constant"):
        interpreter.set_tensor(1, WEIGHTS)
    with pytest.raises(ValueError, match="runs on the CPU"):
        ours.load_delegate("libedgetpu.so.1")


def test_the_manual_s_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.tflite").write_bytes(coder())
    exec(examples("docs/switching.md")[1][1], names := {})
    assert_close(names["outputs"][0], np.tanh(WEIGHTS.sum(1))[None])


def test_load_picks_a_signature_and_takes_its_names():
    model = shohin.load(coder(), signature="decode")
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["code", "y"]
    assert_close(model.run({"code": X[:, :3]})["y"], np.tanh(X[:, :3] @ WEIGHTS))
    with pytest.raises(shohin.InputError, match="no signature 'other', only 'encode', 'decode'"):
        shohin.load(coder(), signature="other")
    with pytest.raises(shohin.InputError, match="only TFLite and Circle files have signatures"):
        shohin.load(files("shohin") / "demo" / "clothes.onnx", signature="encode")
