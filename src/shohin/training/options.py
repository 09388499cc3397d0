"""A Trainer's options, checked, with the gaps filled from the model file and the defaults."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from shohin.compiler.bundles import Description
from shohin.compiler.jobs import Task
from shohin.data.inputs import Preprocessing
from shohin.data.sound import Features
from shohin.errors import InputError
from shohin.losses import Loss
from shohin.losses.base import first_real
from shohin.specs import OptimizerSettings, Shape, TrainingSettings
from shohin.training.schedules import Piecewise, Schedule


@dataclass(frozen=True, kw_only=True)
class Options:
    loss: Loss
    optimizer: OptimizerSettings
    rate: float
    head_rate: float
    schedule: Schedule | Piecewise
    batch_size: int
    train: str | list[str]
    classes: int | None
    add_head: bool
    add_classes: bool
    batch_norm: str
    clip_norm: float | None
    sum_over_batch: bool
    seed: int
    from_scratch: bool
    shapes: dict[str, Shape]
    normalize: Preprocessing | None
    augment: tuple[str, ...] = ()
    tokenizer: str | None = None  # The text of a tokenizer.json.
    features: Features | None = None
    label_columns: tuple[str, ...]
    memory: int | None
    threads: int | None
    state: Path | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        if self.batch_norm not in ("frozen", "train"):
            raise InputError(f"batch_norm is {self.batch_norm!r}: expected 'frozen' or 'train'")

    def task(self, classes: int | None) -> Task:
        """For the compiler, with the size of a new classifier that the data may have decided."""
        return Task(
            loss=self.loss,
            optimizer=self.optimizer,
            train=self.train if isinstance(self.train, str) else tuple(self.train),
            classes=classes,
            batch_norm=self.batch_norm == "train",
            seed=self.seed,
            clip_norm=self.clip_norm,
            from_scratch=self.from_scratch,
            boost=self.head_rate / self.rate if classes and self.rate else 1.0,
        )

    def identity(self) -> dict[str, Any]:
        """What decides the mathematics. Checkpoints store these keys, so they never change.

        A later option must be None at its default, which is how older checkpoints read.
        """
        optimizer = asdict(self.optimizer)
        return {
            "the loss": self.loss.name,
            "the optimizer": optimizer.pop("kind"),
            **{f"the optimizer's {name}": setting for name, setting in optimizer.items()},
            "the learning rate": self.rate,
            "the schedule": asdict(self.schedule),
            "the batch size": self.batch_size,
            "train": self.train,
            "batch_norm": self.batch_norm,
            "clip_norm": self.clip_norm,
            "the seed": self.seed,
            "from_scratch": self.from_scratch or None,
            "add_head": self.add_head or None,
            "add_classes": self.add_classes or None,
            **self.loss.settings(),
            "augment": ",".join(self.augment) or None,
        }


def whole_number(name: str, given: Any, least: int) -> int:
    try:
        if not isinstance(given, bool) and operator.index(given) >= least:
            return operator.index(given)
    except TypeError:
        pass
    raise InputError(f"{name} is {given!r}; expected a whole number of at least {least}")


def optional_whole_number(name: str, given: Any, least: int) -> int | None:
    return None if given is None else whole_number(name, given, least)


def optional_positive(name: str, given: Any) -> float | None:
    if given is not None and not (isinstance(given, Real) and 0 < float(given) < math.inf):
        raise InputError(f"{name} is {given!r}; expected a positive number")
    return None if given is None else float(given)


def trained_part(
    train: str | Sequence[str] | None, own: TrainingSettings | None
) -> str | list[str]:
    if train is None:
        if own is None or own.trained is None:
            return own.train if own else "all"
        # These are exact names, which must not be read as patterns.
        return ["".join(f"[{c}]" if c in "*?[" else c for c in name) for name in own.trained]
    if isinstance(train, str):
        return train
    if not isinstance(train, Sequence) or not all(isinstance(glob, str) for glob in train):
        raise InputError(f"train is {train!r}; expected a word such as 'head', or a list of names")
    return list(train)


def default_loss(description: Description, changes_classes: bool) -> str:
    """The model file's own, or else cross-entropy; which means nothing on a one-channel mask."""
    if description.training and description.training.loss:
        return description.training.loss
    if description.facts[first_real(description.outputs)].is_mask and not changes_classes:
        logging.getLogger("shohin").warning(
            "the model gives a mask of probabilities, so the loss is bce"
        )
        return "bce"
    return "cross_entropy"
