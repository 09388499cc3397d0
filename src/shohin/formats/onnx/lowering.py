"""Walking a parsed model to build its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from shohin.errors import ModelError
from shohin.formats.onnx.syntax import Body, Node
from shohin.formats.onnx.tensors import check_rank
from shohin.formats.source import lowering
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import random

# Sequences and optionals exist only while lowering: a list, and None for an empty optional.
Item: TypeAlias = "Value | list[Value] | None"

# What Python raises when an operator's arithmetic on shapes meets operands that break its rules.
_MISFITS = (ArithmeticError, IndexError, ValueError, TypeError)


@dataclass(frozen=True)
class Pass:
    """What all the graphs of a model share during one lowering."""

    tensors: Mapping[str, Value]  # The stand-ins for stored tensors.
    key: Value = field(default_factory=random.call_key)
    entropy: Value = field(default_factory=random.entropy)
    # How many elements are true, for each mask that has been counted so far.
    true_counts: dict[Value, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    """What an operator may know beyond its inputs and attributes."""

    node: Node
    scope: Mapping[str, Item]
    shared: Pass

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def random_key(self, seed: float | None) -> Value:
        """A key for this node, which differs on each call and each turn of a loop."""
        if seed is None:
            return random.derive_key(self.shared.key ^ self.shared.entropy, self.node.number)
        return random.derive_key(self.shared.key, int(np.float32(seed).view(np.uint32)))

    def call(self, body: Body, arguments: Sequence[Item], turn: Value | None = None) -> list[Item]:
        shared = self.shared
        if turn is not None:
            shared = replace(shared, key=random.derive_key(shared.key, turn))
        return lower_body(body, arguments, self.scope, shared)


def lower_body(
    body: Body, arguments: Sequence[Item], outer: Mapping[str, Item], shared: Pass
) -> list[Item]:
    require(
        len(arguments) == len(body.inputs),
        f"a graph that takes {len(body.inputs)} inputs is given {len(arguments)}",
    )
    scope: dict[str, Item] = {name: outer[name] for name in body.captured}
    scope.update(zip(body.inputs, arguments, strict=True))
    for name, stored in body.stored.items():
        scope[name] = shared.tensors.get(stored.name) or stored.value
    for node in body.nodes:
        with lowering(node.description) if node.description else nullcontext():
            results = _lower_node(node, scope, shared)
        scope.update(zip(node.outputs, results, strict=False))
    return [scope[name] if name else None for name in body.outputs]


def _lower_node(node: Node, scope: Mapping[str, Item], shared: Pass) -> tuple[Item, ...]:
    arguments = [scope[name] if name else None for name in node.inputs]
    if not node.takes_containers:
        for name, argument in zip(node.inputs, arguments, strict=True):
            if name and not isinstance(argument, Value):
                raise ModelError(f"its input {name!r} must be a tensor")
    keywords = node.keywords
    if node.wants_context:
        keywords = {**keywords, "context": Context(node, scope, shared)}
    try:
        result = node.function(*arguments, **keywords)
    except _MISFITS as error:
        given = ", ".join(str(each.type) for each in arguments if isinstance(each, Value))
        raise ModelError(f"its inputs ({given}) and attributes do not fit: {error}") from error
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(node.outputs):
        raise ModelError(f"it gives {len(results)} outputs, but names {len(node.outputs)}")
    check_rank("its result", max((v.rank for v in results if isinstance(v, Value)), default=0))
    return results


def tensors_only(items: Sequence[Item], what: str) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    require(len(values) == len(items), f"{what} must be tensors")
    return values
