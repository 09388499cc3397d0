"""Branches and loops. A port map ties a layer's ports to its body's Parameters and Results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.openvino.boundary import partial_shape
from shohin.formats.openvino.document import (
    Layer,
    Network,
    input_positions,
    number_of,
    output_positions,
)
from shohin.formats.openvino.elements import element_type
from shohin.formats.openvino.operators.operands import (
    only_integer,
)
from shohin.formats.openvino.registry import Scope, operator
from shohin.ir.control import trace
from shohin.ir.core import TensorType, Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import normal_axis, replaced, require
from shohin.ops.counting import counted_loop

ENDLESS = 2**63 - 1


@dataclass(frozen=True)
class _Tie:
    """One entry of a port map: a position on the layer, and a layer of its body."""

    position: int
    inner: Layer
    entry: Element

    @property
    def is_sliced(self) -> bool:
        return "axis" in self.entry.attrib

    @property
    def is_reversed(self) -> bool:
        return number_of(self.entry, "stride", 1) < 0


class _PortMap:
    def __init__(self, layer: Layer, prefix: str = "") -> None:
        entries = layer.element.find(f"{prefix}port_map")
        if entries is None or f"{prefix}body" not in layer.bodies:
            raise ModelError(f"<{prefix}body> or <{prefix}port_map> is missing")
        self.body: Network = layer.bodies[f"{prefix}body"]
        self.purposes: dict[str, Layer] = {}
        self.inputs = self._ties(entries, "input", "parameter", input_positions(layer))
        outputs = self._ties(entries, "output", "result", output_positions(layer))
        self.outputs = sorted(outputs, key=lambda tie: tie.position)
        require(
            [tie.position for tie in self.outputs] == list(range(len(layer.outputs))),
            "the port map must give each output once",
        )

    def inner(self, number: int, kind: str) -> Layer:
        layer = self.body.by_id.get(number)
        if layer is None or layer.kind != kind:
            raise ModelError(f"layer {number} of the body is not a {kind}")
        return layer

    def _ties(self, entries: Element, side: str, kind: str, ports: dict[int, int]) -> list[_Tie]:
        numbered = []
        for entry in entries.findall(side):
            inner = self.inner(number_of(entry, "internal_layer_id"), kind)
            if "purpose" in entry.attrib:
                self.purposes[f"{side} {entry.attrib['purpose']}"] = inner
            if (port := number_of(entry, "external_port_id")) >= 0:
                numbered.append((port, inner, entry))
        # Older files number the outputs of an If from zero, not by their ports.
        if not all(port in ports for port, _, _ in numbered):
            ports = {position: position for position in ports.values()}
        for port, _, _ in numbered:
            require(port in ports, f"the port map names {side} {port}, which is not there")
        return [_Tie(ports[port], inner, entry) for port, inner, entry in numbered]


@operator("If", 8, "-o*")
def if_(condition: Value, *others: Value, scope: Scope) -> list[Value]:
    inputs = [condition, *others]

    def run(ports: _PortMap) -> list[Value]:
        results = scope.run(ports.body, {tie.inner: inputs[tie.position] for tie in ports.inputs})
        return [results[tie.inner] for tie in ports.outputs]

    then, otherwise = (partial(run, _PortMap(scope.layer, each)) for each in ("then_", "else_"))
    require(condition.size == 1 and condition.dtype == bool, f"{condition.type} is not a condition")
    if condition.array is None:
        try:
            return ops.branch(condition, then, otherwise)
        except (ModelError, UnsupportedError):
            pass  # The branches differ in shape, or only the one that is taken fits these inputs.
    return then() if ops.known(condition).item() else otherwise()


def _slices(x: Value, tie: _Tie) -> Value:
    """The part of x that each turn reads, along a new first axis."""
    axis = normal_axis(number_of(tie.entry, "axis"), x.rank)
    start, end, stride, size = (
        number_of(tie.entry, name, default)
        for name, default in (("start", 0), ("end", -1), ("stride", 1), ("part_size", 1))
    )
    if size <= 0 or abs(stride) != size:
        raise UnsupportedError(f"cannot take slices of {size} in steps of {stride}")
    # Both ends are included, and count from the end if they are negative.
    low, high = sorted(each + x.shape[axis] if each < 0 else each for each in (start, end))
    x = ops.slice_axis(x, axis, low, high + 1)
    parts = ops.reshape(x, replaced(x.shape, axis, x.shape[axis] // size, size))
    sequence = ops.move_axis(parts, axis, 0)
    return ops.flip(sequence, 0) if tie.is_reversed else sequence


def _joined(stacked: Value, tie: _Tie) -> Value:
    axis = normal_axis(number_of(tie.entry, "axis"), stacked.rank - 1)
    turns, *shape = stacked.shape
    moved = ops.move_axis(ops.flip(stacked, 0) if tie.is_reversed else stacked, 0, axis)
    return ops.reshape(moved, replaced(tuple(shape), axis, turns * shape[axis]))


class _Loop:
    """A body that runs on carried values and on one slice of each sequence."""

    def __init__(self, scope: Scope, inputs: Sequence[Value]) -> None:
        self.scope, self.ports = scope, (ports := _PortMap(scope.layer))
        self.fixed = {tie.inner: inputs[tie.position] for tie in ports.inputs if not tie.is_sliced}
        self.sequences = {
            tie.inner: _slices(inputs[tie.position], tie) for tie in ports.inputs if tie.is_sliced
        }
        self.back_edges = {
            ports.inner(number_of(edge, "to-layer"), "parameter"): ports.inner(
                number_of(edge, "from-layer"), "result"
            )
            for edge in scope.layer.element.findall("back_edges/edge")
        }
        require(
            self.back_edges.keys() <= self.fixed.keys(),
            "a value that the loop carries has no initial value",
        )
        self.initial = [self.fixed[parameter] for parameter in self.back_edges]
        self.sources = list(self.back_edges.values())
        # Outputs that are not just a carried value's last state must be kept for every turn.
        self.stacked = [
            tie for tie in ports.outputs if tie.is_sliced or tie.inner not in self.sources
        ]
        self.most_turns = min((each.shape[0] for each in self.sequences.values()), default=ENDLESS)

    def turn(
        self, number: Value, carried: Sequence[Value], items: Sequence[Value]
    ) -> dict[Layer, Value]:
        arguments = self.fixed | dict(
            zip([*self.back_edges, *self.sequences], [*carried, *items], strict=True)
        )
        counter = self.ports.purposes.get("input current_iteration")
        if counter is not None and counter not in self.back_edges:
            dtype = element_type(counter.attributes.get("element_type", "i64")).computed
            rank = len(partial_shape(counter.attributes.get("shape", "")) or ())
            arguments[counter] = ops.reshape(ops.cast(number, dtype), [1] * rank)
        return self.scope.run(self.ports.body, arguments)

    def limit(self, limit: Value, condition: Value) -> Value:
        """How often the body runs, unless its own condition stops it."""
        limit = ops.cast(ops.reshape(limit, ()), INT64)
        limit = ops.minimum(ops.where(limit < 0, ENDLESS, limit), self.most_turns)
        return ops.where(ops.cast(ops.reshape(condition, ()), bool), limit, 0)

    def repeat(self, limit: Value, verdict: Layer) -> list[Value]:
        """The number of turns until `verdict` is false, and then the last carried values."""

        def body(number: Value, *carried: Value) -> list[Value]:
            items = [ops.gather(each, number, check=False) for each in self.sequences.values()]
            results = self.turn(number, carried, items)
            again = ops.cast(ops.reshape(results[verdict], ()), bool) & (number + 1 < limit)
            return [again, number + 1, *(results[each] for each in self.sources)]

        return counted_loop(body, limit > 0, [ops.constant(0, INT64), *self.initial])

    def always_holds(self, verdict: Layer) -> bool:
        """Whether the body's condition is true whatever the turn and the carried values are."""
        count = len(self.initial)

        def body(number: Value, *arguments: Value) -> list[Value]:
            carried = list(arguments[:count])
            for position, result in enumerate(self.sources):
                # Converters may carry the condition as a loop value, which is true on every turn
                # that runs.
                if result.inputs == verdict.inputs and carried[position].dtype == bool:
                    carried[position] = self.initial[position]
            return [self.turn(number, carried, arguments[count:])[verdict]]

        items = [TensorType(each.shape[1:], each.dtype) for each in self.sequences.values()]
        types = [TensorType((), INT64), *(each.type for each in self.initial), *items]
        (region,), _ = trace([body], types)
        holds = region.outputs[0].array
        return holds is not None and bool(holds.all())

    def run(self, turns: int) -> list[Value]:
        require(turns < 2**31, "the loop never ends")
        count, sources, stacked = len(self.initial), self.sources, self.stacked

        def body(*arguments: Value) -> list[Value]:
            results = self.turn(arguments[count], arguments[:count], arguments[count + 1 :])
            return [results[each] for each in (*sources, *(tie.inner for tie in stacked))]

        sequences = [ops.slice_axis(each, 0, 0, turns) for each in self.sequences.values()]
        results = ops.scan(body, self.initial, [ops.iota([turns]), *sequences], turns)
        histories = dict(zip(stacked, results[count:], strict=True))
        outputs = []
        for tie in self.ports.outputs:
            if tie not in histories:
                outputs.append(results[sources.index(tie.inner)])
            elif tie.is_sliced:
                outputs.append(_joined(histories[tie], tie))
            else:
                outputs.append(
                    ops.gather(histories[tie], ops.constant(np.int64(turns - 1)), check=False)
                )
        return outputs


@operator("TensorIterator", roles="o*")
def tensor_iterator(*inputs: Value, scope: Scope) -> list[Value]:
    loop = _Loop(scope, inputs)
    return loop.run(loop.most_turns if loop.sequences else 1)


@operator("Loop", 5, "--o*")
def loop_(limit: Value, condition: Value, *others: Value, scope: Scope) -> list[Value]:
    loop = _Loop(scope, [limit, condition, *others])
    turns = loop.limit(limit, condition)
    verdict = loop.ports.purposes.get("output execution_condition")
    if verdict is not None and not loop.always_holds(verdict):
        turns, *last = loop.repeat(turns, verdict)
        if not loop.stacked:
            return [last[loop.sources.index(tie.inner)] for tie in loop.ports.outputs]
    # The number of turns decides the shapes of stacked outputs, so it is found first.
    return loop.run(only_integer(turns))
