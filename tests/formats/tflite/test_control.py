"""Branches, loops and resource variables."""

import numpy as np
import pytest
from circle_schema.v0_10 import circle

from shohin.errors import ModelError
from tests.formats.tflite.building import (
    LiteRT,
    Session,
    Subgraph,
    Tensor,
    build,
    constant,
    fed,
    options,
    pack,
    read,
    single,
    table,
    unpack,
    written,
)
from tests.formats.tflite.cases import CASES, normal
from tests.support import assert_close

BRANCHES = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
LOOP = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)


def agree_over_calls(contents, *calls):
    session, oracle = Session(contents), LiteRT(contents, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    for arrays in calls:
        for found, expected in zip(session(*arrays), oracle(*arrays), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("otherwise", [("NEG", []), ("TILE", [[2]])])
def test_if_with_equal_and_unequal_shapes(otherwise):
    x, (kind, more) = normal(3), otherwise
    main = single("IF", [np.array([True]), x], BRANCHES, Tensor(shape=(3,)))
    contents = build(main, single("EXP", [x]), single(kind, [x, *more]))
    agree_over_calls(contents, *([np.array([flag]), x] for flag in (True, False, True)))


def test_composite_means_its_decomposition():
    x = normal(3)
    root = unpack(
        build(single("STABLEHLO_COMPOSITE", [x], outputs=Tensor(shape=(3,))), single("EXP", [x]))
    )
    operator = root.subgraphs[0].operators[0]
    operator.builtinOptions2Type = circle.BuiltinOptions2.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = table(
        "StableHLOCompositeOptions",
        name="odml.exp",
        decompositionSubgraphIndex=1,
        compositeAttributes=[],
    )
    agree_over_calls(written(read(pack(root))), [x])


def loop(step, x):
    """for (; count < 4; count += 1) x = step(x), with tensors like `x`."""

    def carried():
        return [fed(np.int32([0])), fed(x.fed, x.scale, x.zero_point)]

    main = single("WHILE", carried(), LOOP, carried())
    for tensor in main.outputs:
        tensor.fed = None
    condition = Subgraph(inputs=carried())
    condition.add("LESS", [condition.inputs[0], [4]], outputs=Tensor(bool, shape=(1,)))
    body = Subgraph(inputs=carried())
    body.outputs = [body.add("ADD", [body.inputs[0], [1]]), step(body, body.inputs[1])]
    return build(main, condition, body)


def test_while():
    x = normal(2, 3)
    contents = loop(lambda body, x: body.add("MUL", [x, constant(normal(3))]), fed(x))
    agree_over_calls(contents, *([np.int32([start]), x] for start in (0, 3, 9)))


def test_while_whose_tensor_grows():
    x = normal(2)
    contents = loop(lambda body, x: body.add("PAD", [x, [[1, 0]]]), fed(x))
    agree_over_calls(contents, *([np.int32([start]), x] for start in (1, 9)))


def test_while_over_quantised_tensors():
    x = np.arange(-60, 60, dtype=np.int8)
    step = constant(np.int8([7]), 0.03)
    contents = loop(lambda body, x: body.add("ADD", [x, step], options("Add")), fed(x, 0.1, 3))
    agree_over_calls(contents, [np.int32([0]), x])


def handle(graph):
    resource = Tensor(fields={"type": 13})
    return graph.add("VAR_HANDLE", [], options("VarHandle", container="", sharedName="v"), resource)


def accumulate(graph, x):
    total = graph.add("READ_VARIABLE", [handle(graph)], outputs=Tensor(shape=(3,)))
    total = graph.add("ADD", [total, x], outputs=Tensor(shape=(3,)))
    graph.add("ASSIGN_VARIABLE", [handle(graph), total], outputs=[])
    graph.outputs = [total]
    return graph


def initializer():
    graph = Subgraph()
    graph.add("ASSIGN_VARIABLE", [handle(graph), [1.0, 2.0, 3.0]], outputs=[])
    return graph


def test_resource_variable_starts_from_its_initializer():
    main, x = single("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=1), []), normal(3)
    contents = build(accumulate(main, x), initializer())
    np.testing.assert_array_equal(read(contents).state["variable v"], [1, 2, 3])
    agree_over_calls(contents, [x], [x], [2 * x])


def test_resource_variable_assigned_in_one_branch():
    main, x = single("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=3), []), normal(3)
    main.add("IF", [np.array([True]), x], BRANCHES, Tensor(shape=(3,)))
    contents = build(main, accumulate(Subgraph(), x), single("NEG", [x]), initializer())
    agree_over_calls(contents, *([np.array([flag]), x] for flag in (True, False, True)))


@pytest.mark.parametrize("name", ["SVDF-0", "RNN-0", "LSTM-0", "BIDIRECTIONAL_SEQUENCE_LSTM-0"])
def test_recurrent_state_persists(name):
    agree_over_calls(build(CASES[name]), *[CASES[name].arrays] * 3)


def test_recursion_is_refused():
    graph = single("IF", [np.array([True])], options("If"))
    with pytest.raises(ModelError, match="cycle"):
        read(build(graph))
