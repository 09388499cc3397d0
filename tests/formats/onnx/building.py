"""Making small ONNX models, and running them here and in ONNX Runtime."""

import io

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import shohin
from shohin.formats.files import ModelFile
from shohin.formats.onnx import read
from tests.support import assert_close

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

RANDOM = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return RANDOM.integers(low, high, shape).astype(dtype)


def parse(text, opset=21, **initializers):
    """A model from ONNX's textual syntax, with arrays as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in initializers.items())
    return model


def single(operator, *operands, opset=21, outputs=1, **attributes):
    """A model of one node, and its inputs.

    An array is an input, a list or a NumPy scalar is an initializer, and None is left out.
    """
    domain, _, operator = operator.rpartition(".")
    names, inputs, initializers = [], {}, []
    for position, operand in enumerate(operands):
        names.append("" if operand is None else f"x{position}")
        if isinstance(operand, np.ndarray):
            inputs[names[-1]] = operand
        elif operand is not None:
            array = np.array(operand)
            if isinstance(operand, list) and array.dtype == np.float64:
                array = array.astype(np.float32)
            initializers.append(numpy_helper.from_array(array, names[-1]))
    results = [f"y{position}" for position in range(outputs)]
    graph = helper.make_graph(
        [
            helper.make_node(
                operator, names, results, name="only", domain=domain or None, **attributes
            )
        ],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        initializers,
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    if domain:
        model.opset_import.add(domain=domain, version=1)
    model = onnx.shape_inference.infer_shapes(model)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
        if not output.type.tensor_type.elem_type:
            output.type.tensor_type.elem_type = graph.input[0].type.tensor_type.elem_type
    del model.graph.value_info[:]
    return model, list(inputs.values())


def serialised(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def source_of(model):
    return read(ModelFile(memoryview(serialised(model)), None))


def written(source, metadata=None):
    stream = io.BytesIO()
    source.write(lambda suffix: stream, metadata or {})
    return stream.getvalue()


def reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(serialised(model), options)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def run(model, inputs):
    return list(shohin.load(serialised(model), threads=1).run(list(inputs)).values())


def assert_agrees(model, inputs, tolerance=1e-5):
    assert_same(run(model, inputs), reference(model, inputs), tolerance)


def assert_same(found, expected, tolerance=1e-5):
    """`assert_close`, for sequences, maps and empty optionals too."""
    if isinstance(expected, np.ndarray):
        assert_close(found, expected, tolerance)
    elif expected and isinstance(expected[0], dict):
        assert [list(map(repr, sorted(row))) for row in found] == [
            list(map(repr, sorted(row))) for row in expected
        ]
        tables = ([[row[key] for key in expected[0]] for row in rows] for rows in (found, expected))
        assert_close(*map(np.array, tables), tolerance)
    elif expected is None:
        assert found is None
    else:
        assert isinstance(found, list)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other, tolerance)
