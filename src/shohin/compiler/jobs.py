"""What the compiler can be asked.

A job's repr is part of its key in the cache. One key may hold several answers: the fields that
the repr leaves out, and the budget, say which of them will do.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Generic, Self, TypeAlias, TypeVar

from shohin.compiler.bundles import (
    Bundle,
    Choices,
    Description,
    InferenceBundle,
    Paging,
    Pattern,
    SampleAxes,
    TrainingBundle,
)
from shohin.losses import Loss, Scores, loss_named
from shohin.specs import OptimizerSettings, Shape

Answer = TypeVar("Answer")
Contents: TypeAlias = tuple[Shape, str, bytes]  # An array's shape, type and bytes.
Outline: TypeAlias = tuple[int | None, ...]
Layouts: TypeAlias = Mapping[str, Shape]  # The trained tensors, and the order of each one's axes.


@dataclass(frozen=True)
class Budget:
    """A cap on memory, and how much of it is taken already."""

    total: int
    interpreter: int = 0
    data: int = 0
    pageable: Paging = Paging.NOTHING
    slack: int = 0  # How far a way that has been settled on may go over before it is given up.

    @property
    def room(self) -> int:
        return self.total - self.interpreter - self.data

    def holds(self, bundle: Bundle) -> bool:
        return bundle.footprint.total <= self.room + self.slack and bundle.paging in self.pageable


@dataclass(frozen=True)
class Job(Generic[Answer]):
    threads: int = field(default=1, repr=False, kw_only=True)

    @property
    def needs_code(self) -> bool:
        return False

    def accepts(self, earlier: Self, answer: Answer) -> bool:
        """Whether the answer to an earlier job of the same key serves this one."""
        return True


@dataclass(frozen=True)
class Describe(Job[Description]):
    with_classes: bool = False


@dataclass(frozen=True)
class Inference(Job[InferenceBundle]):
    """The program "run", for inputs of these shapes, in which each None is a symbol."""

    shapes: tuple[Outline, ...]
    optional: tuple[tuple[str, Outline], ...] = ()  # Inputs that replace the file's defaults.
    answers: tuple[Contents, ...] = ()  # To what earlier bundles asked.
    constants: tuple[tuple[str, Contents], ...] = ()  # Inputs that are built in.
    exact: bool = True  # Whether a size that the data decide is asked for, and not made a symbol.
    fixes_one_row: bool = True  # Whether a single row gets a faster program of its own.
    symbols: tuple[int, ...] = field(default=(), repr=False)  # Their values, as far as are known.

    @property
    def needs_code(self) -> bool:
        return True

    @property
    def outlines(self) -> list[Outline]:
        return [*self.shapes, *(outline for _, outline in self.optional)]

    @property
    def free_count(self) -> int:
        return sum(outline.count(None) for outline in self.outlines)

    def accepts(self, earlier: Self, answer: InferenceBundle) -> bool:
        if (conditions := answer.conditions) is None:
            return True
        if answer.fixing is not None and conditions.needed > len(self.symbols):
            return False
        sizing = answer.programs["run"].sizing if answer.is_unfinished else None
        is_news = sizing is None or sizing.symbols > len(self.symbols)
        return is_news and conditions.hold(self.symbols)


@dataclass(frozen=True)
class Freedom(Job[str]):
    """What makes the model compile again for new shapes, if anything does at typical ones."""


@dataclass(frozen=True)
class Task:
    """What is trained and how: everything that the mathematics depends on."""

    loss: Loss
    optimizer: OptimizerSettings
    train: str | tuple[str, ...]
    classes: int | None
    batch_norm: bool  # Whether batch normalisation uses and updates the batch's statistics.
    seed: int
    clip_norm: float | None = None
    from_scratch: bool = False
    rows: tuple[int | None, ...] | None = None  # The old row that each of the `classes` keeps.
    classified: int = 0  # The number of the output that they are for.
    add_head: str = ""  # Or "pooled", or "positions" for scores at each token or pixel.
    boost: float = 1.0  # The rate of a new classifier, over that of the other weights.
    sample_axes: SampleAxes = field(default_factory=SampleAxes)

    def as_record(self) -> dict[str, Any]:
        """What decides which tensors are trained. Adapters store these fields by name, so a new
        one needs a default."""
        unused = ("loss", "optimizer", "clip_norm", "boost")
        record = {name: value for name, value in vars(self).items() if name not in unused}
        return record | {"sample_axes": astuple(self.sample_axes)}

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> Task:
        """The tensors are named beside it, so any loss and optimiser will do."""
        fields: dict[str, Any] = {name: with_tuples(value) for name, value in record.items()}
        fields["sample_axes"] = SampleAxes(*fields.get("sample_axes", ()))
        return Task(**fields, loss=loss_named("mse"), optimizer=OptimizerSettings("sgd"))


def with_tuples(value: Any) -> Any:
    """JSON turns tuples into lists."""
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class Examine(Job[tuple[Scores, ...]]):
    """The outputs that the task's loss takes, for batches of these shapes."""

    task: Task
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Training(Job[TrainingBundle]):
    """Programs over one state, for batches of these shapes.

    They are "step", "evaluate", "gradients", "run" (the model itself) and "prefix"
    (the frozen layers). With `after_prefix`, the first two start from the prefix's outputs.
    What is left as None, the compiler chooses: the quickest way that fits the budget.
    """

    task: Task
    shapes: tuple[Shape, ...] | None
    programs: tuple[str, ...] = ()
    after_prefix: bool = False
    loss: Loss | None = None  # The task's, as it is for these shapes and labels.
    layouts: Layouts | None = field(default=None, repr=False)
    choices: Choices | None = field(default=None, repr=False)
    paging: Paging | None = field(default=None, repr=False)

    @property
    def needs_code(self) -> bool:
        return bool(self.programs)

    def accepts(self, earlier: Self, answer: TrainingBundle) -> bool:
        triples: list[tuple[Any, Any, Any]] = [
            (self.layouts, earlier.layouts, answer.layouts),
            (self.choices, earlier.choices, answer.choices),
            (self.paging, earlier.paging, answer.paging),
        ]
        return all(old is None if new is None else new == found for new, old, found in triples)

    def like(self, bundle: TrainingBundle, *programs: str, **changes: Any) -> Training:
        """The job for more programs that work as this bundle's do."""
        same = replace(self, layouts=bundle.layouts, choices=bundle.choices, paging=bundle.paging)
        return replace(same, programs=programs, **changes)


@dataclass(frozen=True)
class FindPattern(Job[Pattern]):
    """The pattern of an export to a file of this suffix."""

    task: Task
    shapes: tuple[Shape, ...] | None
    layouts: Layouts
    metadata: Mapping[str, str]
    suffix: str


@dataclass(frozen=True)
class Export(Job[None]):
    """Write the model. Nothing of this is cached."""

    task: Task
    shapes: tuple[Shape, ...] | None
    layouts: Layouts
    metadata: Mapping[str, str]
    path: str
    state: str  # A file of the trained tensors, end to end, as they are stored.
    only_adapter: bool = False  # In the form that the format itself has for one.
