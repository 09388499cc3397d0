"""What every loss offers to the compiler and to the trainer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from shohin.errors import InputError
from shohin.specs import Array, DType, Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.ir.core import Value

Labels: TypeAlias = Array | Mapping[str, Array] | None
INPUT = -1  # Among a loss's outputs, it stands for the model's first input, as real numbers.


@dataclass(frozen=True)
class Scores:
    """What a loss has found out about an output that it takes."""

    name: str
    shape: Shape  # For a whole batch.
    dtype: DType
    class_axis: int = -1
    absorbed: bool = False  # Whether the loss takes the place of the model's last activation.
    probabilities: bool = False  # Whether the scores are probabilities even so.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measurement:
    loss: float
    weight: float  # Of this loss, in a mean over batches.
    correct: float | None = None
    count: float = 0  # Of samples. One with pixels or tokens counts by the share that have labels.
    predictions: Array | None = None  # The class of each sample, pixel or token that counts.
    truths: Array | None = None  # Their labels.


@dataclass(frozen=True)
class Loss:
    """Its repr is part of the cache's keys, and checkpoints and exports store its name."""

    name: str
    takes_labels: ClassVar[bool] = True
    # Whether it is a sum over the samples. Then a short batch can be padded, and each micro-batch
    # can take its own gradient. Its outputs come as [samples, ...], with two axes or more.
    by_sample: ClassVar[bool] = True

    @property
    def parts(self) -> Sequence[Loss]:
        """The losses that it is the sum of."""
        return (self,)

    def with_parts(self, parts: Sequence[Loss]) -> Loss:
        return parts[0]

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        """The names and numbers of the model's outputs that it is computed from."""
        raise NotImplementedError

    # In the compiler.

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        """The values that `graph` starts from, with what is known of each."""
        return [(value, Scores(name, value.shape, value.dtype)) for name, value in outputs.items()]

    def labels(self, found: Sequence[Scores]) -> dict[str, tuple[Shape, DType]]:
        """The ports that `fill` writes, each with a row for each sample."""
        return {}

    def totals(
        self, labels: Mapping[str, Value], shares: Value, found: Sequence[Scores]
    ) -> dict[str, Value]:
        """What a micro-batch must know of the whole batch. `graph` gets it among the labels."""
        return {}

    def graph(
        self,
        scores: Sequence[Value],
        labels: Mapping[str, Value],
        shares: Value,
        found: Sequence[Scores],
    ) -> Value:
        """The loss. `shares` has each sample's part in it, which is zero for padding."""
        raise NotImplementedError

    def shown(self, scores: Sequence[Value], labels: Mapping[str, Value]) -> list[Value]:
        """What `measure` needs of a step, each with a row for each sample."""
        return []

    # In the trainer.

    def settings(self) -> dict[str, Any]:
        """What a checkpoint must agree with, besides the name. Each is None at its default."""
        return {}

    def form(self, labels: Labels) -> Hashable:
        """What the graph depends on in a batch's labels."""
        return None

    def fitted(self, form: Hashable, samples: int, examine: Callable[[], Sequence[Scores]]) -> Loss:
        """The loss to compile for a batch with labels of this form. None is before any data."""
        return self

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        """Check a batch's labels, and write them as `graph` takes them."""

    def measure(
        self,
        loss: float,
        shown: Sequence[Array],
        labels: Labels,
        found: Sequence[Scores],
        samples: int,
    ) -> Measurement:
        return Measurement(loss, samples)


def output_named(name: str, specs: Sequence[TensorSpec]) -> int:
    for number, spec in enumerate(specs):
        if name in (spec.name, *spec.aliases):
            return number
    listed = ", ".join(repr(spec.name) for spec in specs)
    raise InputError(f"the loss's {name!r} names no output: the model has {listed}")


def is_real(spec: TensorSpec) -> bool:
    return "float" in spec.dtype.name or spec.quantization is not None


def first_real(specs: Sequence[TensorSpec]) -> int:
    """Converters may put a label before the probabilities."""
    return next((number for number, spec in enumerate(specs) if is_real(spec)), 0)


@dataclass(frozen=True)
class OnOneOutput(Loss):
    """A mean over the samples and positions of one output."""

    output: str = field(default="", kw_only=True)  # Without a name, the first of real numbers.

    @property
    def port(self) -> str:
        return self.output or "labels"

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        number = output_named(self.output, specs) if self.output else first_real(specs)
        return {specs[number].name: number}

    def at_each_position(self, scores: Sequence[Value], labels: Value, found: Scores) -> Value:
        raise NotImplementedError

    def graph(
        self,
        scores: Sequence[Value],
        labels: Mapping[str, Value],
        shares: Value,
        found: Sequence[Scores],
    ) -> Value:
        each = self.at_each_position(scores, labels.get(self.port, scores[-1]), found[0])
        return shared_out(each, shares)


def shared_out(each: Value, shares: Value) -> Value:
    """The sum over the samples of each one's share times its mean."""
    from shohin import ops

    means = ops.reduce_mean(each, range(1, each.rank))
    return ops.reduce_sum(means * ops.cast(shares, means.dtype))
