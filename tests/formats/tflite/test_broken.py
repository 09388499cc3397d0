"""Malformed and unsupported files give a ShohinError, and nothing else."""

import contextlib
import os

import numpy as np
import pytest

from shohin import ops
from shohin.errors import ModelError, ShohinError, UnsupportedError
from shohin.ir.staging import ValueNeeded
from tests.formats.tflite import (
    test_blockwise,
    test_control,
    test_packages,
    test_quantized,
    test_storage,
)
from tests.formats.tflite.building import (
    Subgraph,
    Tensor,
    build,
    constant,
    options,
    pack,
    read,
    run,
    single,
    unpack,
    written,
)
from tests.formats.tflite.cases import CASES, normal, weights
from tests.support import shared_path

MUTATIONS = int(os.environ.get("SHOHIN_TEST_MUTATIONS", 8))
INT32 = 2
AWKWARD = [0, 1, 2, 3, -1, -2, 7, 127, 255, 2**15, 2**31 - 1, -(2**31)]


def test_all_obstacles_are_listed_at_once():
    graph = Subgraph()
    graph.add("HASHTABLE_LOOKUP", [normal(2)])
    graph.add("FlexErf", [normal(2)], b"")
    graph.add(
        "FULLY_CONNECTED", [normal(2), weights(2, 2)], options("FullyConnected", weightsFormat=1)
    )
    graph.add("RESHAPE", [Tensor(fields={"type": 5}), [1]])
    with pytest.raises(UnsupportedError) as refusal:
        read(build(graph))
    for part in ("HASHTABLE_LOOKUP", "custom FlexErf", "weights_format=1", "STRING tensors"):
        assert part in str(refusal.value)
    assert "convert without SELECT_TF_OPS" in str(refusal.value)


def test_too_many_operators_are_refused_before_any_is_read(monkeypatch):
    monkeypatch.setattr("shohin.formats.tflite.parsing.MAXIMUM_OPERATORS", 1)
    graph = Subgraph()
    graph.add("NEG", [graph.add("HASHTABLE_LOOKUP", [normal(2)])])
    with pytest.raises(ModelError, match="2 operators"):
        read(build(graph))


def test_an_option_from_a_newer_schema_is_refused():
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    graph = single("FULLY_CONNECTED", [normal(2), weights(2, 2)], options("FullyConnected"))
    root = schema.ModelT.InitFromPackedBuf(build(graph))
    root.subgraphs[0].operators[0].builtinOptions.quantSpec = [1]
    with pytest.raises(UnsupportedError, match="newer schema"):
        read(pack(root))


def test_a_fused_activation_that_is_not_honoured_is_refused():
    graph = single("ADD", [normal(2), normal(2)], options("Add", fusedActivationFunction=5))
    with pytest.raises(UnsupportedError, match="ADD 't2': fused activation 5"):
        run(build(graph), *graph.arrays)


def test_a_cycle_is_refused():
    graph, looped = Subgraph(), Tensor(shape=(2,))
    graph.add("NEG", [graph.add("ADD", [normal(2), looped])], outputs=looped)
    with pytest.raises(ModelError, match="read before anything writes it"):
        read(build(graph))


def test_a_short_buffer_is_named():
    short = constant(normal(3), name="w", fields={"shape": [4]})
    with pytest.raises(ModelError, match="'w' needs 16 bytes, but its buffer has 12"):
        read(build(single("ADD", [normal(4), short])))


def test_a_file_cut_short_is_refused():
    contents = shared_path("models/mlperf-tiny/kws_ref_model.tflite").read_bytes()
    for length in (*range(8, 40), *range(40, len(contents) - 16, 499)):
        with pytest.raises(ModelError):
            read(contents[:length])


def exercise(contents):
    """Read, lower and write a file."""
    source = read(contents)
    inputs = [ops.argument([n or 1 for n in s.shape], s.dtype) for s in source.inputs]
    state = {k: ops.variable(k, v.shape, v.dtype) for k, v in source.state.items()}
    with contextlib.suppress(ValueNeeded):
        source.lower(inputs, state)
    written(source.with_tensors(source.parameters))


def check_mutations(originals, mutate, count):
    """The originals must work, and their mutations must reach both outcomes."""
    random, survived = np.random.default_rng(0), []
    for contents in originals:
        exercise(contents)
        for _ in range(count):
            survived.append(False)
            with contextlib.suppress(ShohinError):
                exercise(mutate(contents, random))
                survived[-1] = True
    assert 0.1 < np.mean(survived) < 0.9


def with_bytes_changed(contents, random):
    changed = np.frombuffer(contents, np.uint8).copy()
    words = changed[: len(changed) // 4 * 4].view(np.int32)
    for _ in range(random.integers(1, 4)):
        if random.random() < 0.5:
            changed[random.integers(8, len(changed))] = random.integers(256)
        else:
            words[random.integers(2, len(words))] = random.choice(AWKWARD)
    return changed.tobytes()


def with_structure_changed(contents, random):
    """A well-formed file whose operator is given the wrong things."""
    root = unpack(contents)
    graph = random.choice(root.subgraphs)
    operator, tensor = random.choice(graph.operators), random.choice(graph.tensors)
    match random.integers(9):
        case 0:
            tensor.shape = random.integers(0, 4, random.integers(5)).tolist()
        case 1:
            tensor.type = random.integers(19)
        case 2:
            operator.inputs = random.permutation(operator.inputs.tolist()).tolist()
        case 3:
            operator.inputs = [
                *operator.inputs[: random.integers(4)],
                *[-1, 0][random.integers(3) :],
            ]
        case 4:
            operator.outputs = operator.outputs[1:].tolist()
            graph.outputs = [0]
        case 5:
            tensor.shape = [*tensor.shape, 1][random.integers(2) :]
        case 6 if operator.builtinOptions and vars(operator.builtinOptions):
            name = random.choice(list(vars(operator.builtinOptions)))
            old = getattr(operator.builtinOptions, name)
            with contextlib.suppress(TypeError):  # The number does not fit the field.
                if isinstance(old, int | float):
                    setattr(operator.builtinOptions, name, type(old)(random.choice(AWKWARD)))
                return pack(root)
            return contents
        case _ if tensor.buffer and tensor.type == INT32:
            numbers = root.buffers[tensor.buffer].data.view(np.int32).copy()
            numbers[random.integers(len(numbers))] = random.choice(AWKWARD)
            root.buffers[tensor.buffer].data = numbers.view(np.uint8)
    return pack(root)


def seeds():
    yield from map(build, CASES.values())
    for make, dtypes in (*test_quantized.EXACT.values(), *test_quantized.WITHIN_A_STEP.values()):
        yield build(make(test_quantized.Chance(1, dtypes[0])))
    x = normal(3)
    yield test_control.loop(lambda body, x: body.add("NEG", [x]), test_control.fed(x))
    main = single("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=1), [])
    yield build(test_control.accumulate(main, x), test_control.initializer())
    yield test_storage.sparse_model(normal(1, 8), normal(4, 8), densified=True)
    yield test_blockwise.model("FULLY_CONNECTED", zero_points=True)[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mutate", [with_bytes_changed, with_structure_changed])
def test_mutated_models(mutate):
    check_mutations(seeds(), mutate, MUTATIONS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_packages_and_settings():
    deflated = test_packages.zipped(test_packages.members(), compression=8)
    settings = shared_path("onert/tiny_plus.circle").read_bytes()
    originals = test_packages.connected(), deflated, settings
    check_mutations(originals, with_bytes_changed, 25 * MUTATIONS)
