"""What the compiler can be asked. A request's repr is part of its answer's key in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shohin.runtime.memory import Pages
from shohin.runtime.program import Program
from shohin.specs import OptimizerSettings, Shape


@dataclass(frozen=True)
class Describe:
    """The model's boundary and metadata, as facts."""

    with_classes: bool = False


@dataclass(frozen=True)
class Infer:
    """A program for these inputs. If its notes say "asks", its one output is the next answer."""

    shapes: tuple[Shape, ...]
    threads: int
    optional: tuple[tuple[str, Shape], ...] = ()  # Inputs that replace the file's defaults.
    answers: tuple[tuple[Shape, str, bytes], ...] = ()


@dataclass(frozen=True)
class Task:
    """What is trained and how: everything that the mathematics depends on."""

    loss: str
    optimizer: OptimizerSettings
    train: str | tuple[str, ...]
    classes: int | None
    batch_norm: bool  # Whether batch normalisation uses and updates the batch's statistics.
    seed: int
    clip_norm: float | None = None
    from_scratch: bool = False


@dataclass(frozen=True)
class Choices:
    """How a step is carried out. These change only time, memory and the order of rounding.

    Checkpoints store the fields by name: add new ones with defaults, and rename none.
    """

    micro_batch: int = 0  # Samples at a time; 0 for the whole batch.
    winograd: bool = True
    hoist: bool = True  # Pack trained weights once a step, not once a micro-batch.
    segments: int = 1  # The forward pass is kept only between these, and recomputed within.


@dataclass(frozen=True)
class Prepare:
    """The trained tensors: their names, types, stored layouts and first contents."""

    task: Task
    shapes: tuple[Shape, ...] | None
    orders: tuple[tuple[str, Shape], ...] | None = None  # Layouts that a checkpoint has fixed.


@dataclass(frozen=True)
class Examine:
    """How the model behaves at these shapes: its output, and whether it mixes samples."""

    prepared: Prepare
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Train:
    """A program whose `purpose` is "step", "gradients", "evaluate", "calibrate" or "prefix"."""

    examined: Examine
    purpose: str
    choices: Choices
    threads: int
    paged: bool = False
    after_prefix: bool = False  # Start from the outputs of the frozen layers' "prefix".
    plan_only: bool = False  # Give the plan's facts, without making the code.


@dataclass(frozen=True)
class Export:
    prepared: Prepare
    path: str
    state: str  # A file of the trained tensors, end to end, as they are stored.
    metadata: dict[str, str]
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)


Request = Describe | Infer | Prepare | Examine | Train | Export


class Answer(NamedTuple):
    facts: dict[str, Any]
    program: Program | None
    weights: dict[str, Pages]  # The stored constants that the other two name.
