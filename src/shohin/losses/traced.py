"""A user's own loss, written in NumPy.

The trainer traces it for each shape of batch. The graph, and never the function, goes to the
compiler and into the cache's key.
"""

from __future__ import annotations

import hashlib
import importlib
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shohin.errors import InputError
from shohin.losses.base import Labels, Loss, Scores
from shohin.specs import Array, DType, Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.ir.core import Primitive, Value

_ARRAY = "labels"  # The port of labels that are one array.


@dataclass(frozen=True)
class Function(Loss):
    """The function, before it is traced. It may mix the samples of a batch."""

    function: Callable[[Any, Any], Any] | None = field(repr=False, compare=False)
    by_sample: ClassVar[bool] = False

    @staticmethod
    def of(function: Callable[[Any, Any], Any]) -> Function:
        # Tracing takes memory, which a budget must find taken when it measures the process.
        importlib.import_module("shohin.ops.tracing.indexing")
        return Function(
            f"function:{getattr(function, '__name__', type(function).__name__)}", function
        )

    def __reduce__(self) -> tuple[type, tuple[str, None]]:
        return Function, (self.name, None)

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        return {spec.name: number for number, spec in enumerate(specs)}

    def form(self, labels: Labels) -> Hashable:
        """Whether they are a dict, and each one's name, a sample's shape and its type."""
        named = (
            labels if isinstance(labels, Mapping) else {} if labels is None else {_ARRAY: labels}
        )
        forms = tuple((n, each.shape[1:], each.dtype.kind) for n, each in sorted(named.items()))
        return isinstance(labels, Mapping), forms

    def fitted(self, form: Hashable, samples: int, examine: Callable[[], Sequence[Scores]]) -> Loss:
        found = examine()
        if isinstance(form, tuple):
            return self._traced(found, samples, *form)
        # With no data, as for a plan or an export to C, the first form that it accepts will do.
        like = tuple((each.name, each.shape[1:], "f") for each in found)
        for is_dict, forms in (
            (False, ()),
            (False, ((_ARRAY, *like[0][1:]),)),
            (False, ((_ARRAY, (), "i"),)),
            (True, like),
        ):
            try:
                traced = self._traced(found, samples, is_dict, forms)
            except InputError:
                continue
            if forms:
                listed = ", ".join(
                    f"{n}: {dtype} {list(shape)}" for n, shape, dtype in traced.ports
                )
                logging.getLogger("shohin").warning(
                    "with no data to show the loss's labels, taking them to be %s", listed
                )
            return traced
        raise InputError(f"the loss {self.name} needs data, to show what its labels are like")

    def _traced(
        self,
        found: Sequence[Scores],
        samples: int,
        is_dict: bool,
        forms: Sequence[tuple[str, Shape, str]],
    ) -> Traced:
        from shohin import ops
        from shohin.ir.graphs import ancestors
        from shohin.ops.tracing import trace

        assert self.function is not None
        types = {"f": np.dtype(np.float32), "b": np.dtype(bool)}
        outputs = {each.name: ops.argument(each.shape, each.dtype) for each in found}
        labels = {
            name: ops.argument((samples, *shape), types.get(kind, np.int64))
            for name, shape, kind in forms
        }
        result = trace(self.function, outputs, labels if is_dict else labels.get(_ARRAY))
        if result.size != 1 and result.shape != (samples,):
            raise InputError(
                f"the loss {self.name} gives an array of {list(result.shape)}: expected one "
                "number, or one for each sample"
            )
        result = ops.reduce_mean(ops.cast(result, np.float32))
        nodes = ancestors([result])
        used = {name: value for name, value in outputs.items() if value.node in nodes}
        if not used:
            raise InputError(f"the loss {self.name} does not use any of the model's outputs")
        numbers = {value: n for n, value in enumerate([*used.values(), *labels.values()])}
        steps: list[tuple[Primitive | Array, tuple[int, ...]]] = []
        digest = hashlib.sha256()
        for node in (node for node in nodes if node.output not in numbers):
            array, operands = node.output.array, tuple(map(numbers.__getitem__, node.inputs))
            steps.append((node.operation if array is None else array, operands))
            digest.update(f"{node.output.type} {operands}".encode())
            digest.update(repr(node.operation).encode() if array is None else array.tobytes())
            numbers[node.output] = len(numbers)
        ports = tuple((name, each.shape, each.dtype) for name, each in labels.items())
        return Traced(self.name, tuple(used), ports, digest.hexdigest(), tuple(steps))


@dataclass(frozen=True)
class Traced(Loss):
    """Values are numbered: the outputs, the labels, and then each step's result."""

    used: tuple[str, ...]
    ports: tuple[tuple[str, Shape, DType], ...]
    digest: str
    steps: tuple[tuple[Primitive | Array, tuple[int, ...]], ...] = field(repr=False, compare=False)
    by_sample: ClassVar[bool] = False

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        return {spec.name: number for number, spec in enumerate(specs) if spec.name in self.used}

    def labels(self, found: Sequence[Scores]) -> dict[str, tuple[Shape, DType]]:
        return {name: (shape, dtype) for name, shape, dtype in self.ports}

    def graph(
        self,
        scores: Sequence[Value],
        labels: Mapping[str, Value],
        shares: Value,
        found: Sequence[Scores],
    ) -> Value:
        from shohin import ops
        from shohin.ir.core import apply
        from shohin.ops.spellings import respelled_node

        values = [*scores, *labels.values()]
        for step, operands in self.steps:
            inputs = [values[number] for number in operands]
            if isinstance(step, np.ndarray):
                values.append(ops.constant(step))
            else:
                values.append(respelled_node(step, inputs) or apply(step, *inputs))
        # The shares only say whether this is a real step: a profile makes them NaN.
        return (values[-1] if self.steps else scores[0]) + ops.reduce_sum(shares) * 0

    def settings(self) -> dict[str, Any]:
        return {"the loss's formula": self.digest[:16]}

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        for name, port in ports.items():
            port[...] = labels[name] if isinstance(labels, Mapping) else labels
