"""Descriptions of the tensors that cross a model's boundary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Quantization:
    """How raw integers stand for real numbers: real = (raw - zero_point) * scale."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model.

    A free dimension is its name in the file, or None if it has none. `shape` itself is None
    where the file does not even give the rank.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType
    quantization: Quantization | None = None
    aliases: tuple[str, ...] = ()
    containers: tuple[str, ...] = ()  # "optional", "sequence" or "map", from the outermost in.
    keys: tuple[int | str, ...] = ()  # A map's.

    def __str__(self) -> str:
        kinds = (*self.containers, "string" if self.dtype.hasobject else self.dtype.name)
        shape = f"by {', '.join(map(repr, self.keys))}" if self.keys else format_shape(self.shape)
        return f"{self.name}: {' of '.join(kinds)} {shape}"


@dataclass(frozen=True)
class Boundary:
    """A model's inputs and outputs, where they are not all arrays of numbers."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    strings: tuple[str, ...]  # All that the model holds. Programs see only their positions.


@dataclass(frozen=True)
class Loading:
    """How a model's file is to be read and computed. It is part of every key in the cache."""

    precision: str = "float32"
    signature: str | None = None  # TFLite's.
    context: int | None = None  # The most tokens that a language model holds.
    any_shapes: bool = False  # Whether inputs take other extents than the file states.
    revealed: tuple[str, ...] = ()  # Inner tensors that become further outputs.
    adapter: Path | None = field(default=None, repr=False)  # Keys have its contents instead.


@dataclass(frozen=True)
class OptimizerSettings:
    """An optimiser's formula. The learning rate is given afresh at each step."""

    kind: str  # "sgd", "adam" or "adamw".
    momentum: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    epsilon_first: bool = False  # Add epsilon before the bias correction, as Keras does.
    weight_decay: float = 0.0


@dataclass(frozen=True)
class TrainingSettings:
    """Settings that a model file carries. They stand in for the options a user leaves out."""

    loss: str | None = None
    optimizer: str | None = None  # "sgd", "adam" or "adamw".
    learning_rate: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    epsilon_first: bool = False  # Add epsilon before the bias correction, as Keras does.
    weight_decay: float = 0.0
    sum_over_batch: bool = False
    batch_size: int | None = None
    epochs: int | None = None
    trained: tuple[str, ...] | None = None  # Parameter names; None for what `train` picks.
    train: str = "all"
    batch_norm: bool = False  # Whether it uses and updates the batch's statistics.
    loss_factor: float = 1.0  # Multiplies `loss`, for a file that sums where we average.

    # The rate falls to a factor of itself over a number of steps: "exponential", "linear" or
    # "cosine_restarts". With "piecewise", each factor starts on the step after its own.
    schedule: str | None = None
    schedule_steps: tuple[int, ...] = ()
    schedule_factors: tuple[float, ...] = ()

    # By parameter. Clipping comes first, by the joint norm of the gradients that have a limit.
    clip_norms: Mapping[str, float] = field(default_factory=dict)
    decays: Mapping[str, float] = field(default_factory=dict)  # Times w, added to the gradient.
    penalties: Mapping[str, float] = field(default_factory=dict)  # Times |w|, reported as loss.

    # Paths as the file has them. They are untrusted, and need not exist.
    training_data: str | None = None
    validation_data: str | None = None
    test_data: str | None = None
    save_paths: tuple[str, ...] = ()  # Where the file wants its trained weights.

    untrained: bool = False  # Whether the weights come from initialisers, for want of saved ones.
    misspelling: str = ""  # Why their absence looks like a mistake, if it does. `load` refuses it.
    restarts: bool = False  # Whether the file's own run starts from initialisers even so.
    warnings: tuple[str, ...] = ()  # Settings that the file's own runtime skips too.
    refusals: tuple[str, ...] = ()  # Settings that cannot be honoured, and so block training.


def filled(stated: Sequence[int | str | None], free: Sequence[int] = ()) -> Shape:
    """The shape with each free extent taken from `free`, by its axis, or else set to 1."""
    return tuple(
        extent if isinstance(extent, int) else free[axis] if axis < len(free) else 1
        for axis, extent in enumerate(stated)
    )


def settled(stated: Sequence[int | str | None] | None) -> Shape | None:
    """The shape for one sample, or None if more than the batch is free."""
    if stated is None or not all(isinstance(extent, int) for extent in stated[1:]):
        return None
    return filled(stated)


def format_shape(shape: tuple[int | str | None, ...] | None) -> str:
    if shape is None:
        return "[any shape]"
    return "[" + ", ".join("?" if extent is None else str(extent) for extent in shape) + "]"


def dtype_named(name: str) -> DType:
    """The type with this NumPy or ml_dtypes name."""
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        narrow: DType = np.dtype(getattr(ml_dtypes, name))
        return narrow
