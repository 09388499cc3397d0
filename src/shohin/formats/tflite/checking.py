"""What must hold of a model before it is lowered."""

from __future__ import annotations

from collections.abc import Iterator

from shohin.errors import UnsupportedError
from shohin.formats.source import lowering
from shohin.formats.tflite.model import Model, Operator, Signature, Subgraph
from shohin.formats.tflite.operators import COMPLEX_OPERATORS
from shohin.formats.tflite.registry import OPERATORS, REDUNDANT_OPTIONS, Kind
from shohin.ir.shapes import require

MAXIMUM_NESTING = 32
FLEX_ADVICE = (
    ". Flex operators need TensorFlow itself: convert without SELECT_TF_OPS, "
    "which for a recurrent layer takes a fixed batch size"
)


def describe(subgraph: Subgraph, operator: Operator) -> str:
    """TFLite operators have no names, so messages use the name of the first output."""
    named = [subgraph.tensors[index].name for index in operator.outputs[:1]]
    return " ".join([operator.kind, *map(repr, named)])


def check_signature(model: Model, signature: Signature) -> None:
    """Check a signature that is about to be used. Optimisers leave stale ones in good files."""
    require(signature.subgraph < len(model.subgraphs), "a signature's subgraph does not exist")
    subgraph = model.subgraphs[signature.subgraph]
    require(
        set(signature.inputs.values()) <= set(subgraph.inputs)
        and set(signature.outputs.values()) <= {*subgraph.outputs, *subgraph.makers},
        "a signature names tensors that are not its subgraph's inputs or results",
    )


def check(model: Model) -> None:
    if model.chosen:
        check_signature(model, model.chosen)
    subgraphs = [model.subgraphs[number] for number in model.reachable()]
    obstacles = {each for subgraph in subgraphs for each in _obstacles(subgraph)}
    for index in (*model.main.inputs, *model.outputs):
        if (name := model.main.tensors[index].type_name) in ("COMPLEX64", "RESOURCE"):
            obstacles.add(f"{name} inputs and outputs")
    if obstacles:
        advice = FLEX_ADVICE if any(each.startswith("custom Flex") for each in obstacles) else ""
        raise UnsupportedError(f"Shohin does not support: {', '.join(sorted(obstacles))}{advice}")
    _check_nesting(model)
    for subgraph in subgraphs:
        _check_order(subgraph)


def _obstacles(subgraph: Subgraph) -> Iterator[str]:
    used = {*subgraph.inputs, *subgraph.outputs}
    for operator in subgraph.operators:
        touched = [*operator.given, *operator.outputs]
        used.update(touched)
        definition = OPERATORS.get(operator.kind)
        if definition is None:
            yield operator.kind if operator.kind.isprintable() else repr(operator.kind)
            continue
        if operator.has_newer_options:
            yield f"{operator.kind} with options from a newer schema"
        for name in operator.chosen - definition.options.keys() - REDUNDANT_OPTIONS:
            yield f"{operator.kind} with {name}={operator.options[name]!r}"
        types = {subgraph.tensors[index].type_name for index in touched}
        if "COMPLEX64" in types and operator.kind not in COMPLEX_OPERATORS:
            yield f"{operator.kind} of complex numbers"
        if "RESOURCE" in types and definition.kind != Kind.RAW:
            yield f"{operator.kind} of resource handles"
    yield from filter(None, (subgraph.tensors[index].obstacle for index in used))


def _check_nesting(model: Model) -> None:
    called = [{n for each in graph.operators for n in each.subgraphs} for graph in model.subgraphs]
    level = {model.main_number, *model.initializers}
    for _ in range(MAXIMUM_NESTING):
        level = {inner for number in level for inner in called[number]}
    require(not level, f"subgraphs call each other in a cycle, or {MAXIMUM_NESTING} deep")


def _check_order(subgraph: Subgraph) -> None:
    """Check that each tensor is written once, before it is read. That also rules out cycles."""
    tensors = subgraph.tensors
    require(len(set(subgraph.inputs)) == len(subgraph.inputs), "a tensor is an input twice")
    written = set(subgraph.inputs)

    def require_ready(index: int) -> None:
        tensor = tensors[index]
        require(
            index in written or tensor.stored is not None or tensor.is_variable or not tensor.size,
            f"tensor {tensor.name!r} is read before anything writes it",
        )

    for operator in subgraph.operators:
        with lowering(describe(subgraph, operator)):
            OPERATORS[operator.kind].check(operator)
            for index in operator.given:
                require_ready(index)
            for index in operator.outputs:
                require(
                    index not in written and not tensors[index].is_variable,
                    f"tensor {tensors[index].name!r} is written twice",
                )
                written.add(index)
    for index in subgraph.outputs:
        require_ready(index)
