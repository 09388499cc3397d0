"""How the learning rate changes from step to step."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass

from shohin.errors import InputError
from shohin.specs import TrainingSettings

_DEFAULT_FACTORS = {"constant": 1.0, "step": 0.1, "exponential": 0.1, "linear": 0.0, "cosine": 0.0}


@dataclass(frozen=True)
class Schedule:
    """After the warm-up, the rate falls to `factor` of itself over `steps` steps."""

    kind: str
    steps: int | None  # None: as long as the run, or a third of that for "step".
    factor: float
    warmup: int

    @classmethod
    def parse(cls, text: str, warmup: int) -> Schedule:
        """Read KIND[:STEPS[:FACTOR]], where STEPS may be left empty."""
        kind, *numbers = str(text).split(":")
        try:
            steps = int(numbers[0]) if numbers and numbers[0] else None
            factor = float(numbers[1]) if len(numbers) > 1 else _DEFAULT_FACTORS[kind]
            if (
                kind in _DEFAULT_FACTORS
                and len(numbers) <= (0 if kind == "constant" else 2)
                and (steps is None or steps > 0)
                and 0 <= factor <= 1
            ):
                return cls(kind, steps, factor, warmup)
        except (KeyError, ValueError):
            pass
        raise InputError(
            f"schedule is {text!r}; expected constant, or step, exponential, linear or cosine "
            "with an optional :STEPS and then :FACTOR from 0 to 1, such as cosine or step:500:0.5"
        )

    def scale(self, step: int, run_length: int | None) -> float:
        """What multiplies the learning rate at `step`, counted from 0."""
        if self.kind == "constant":
            return min(1.0, (step + 1) / self.warmup) if self.warmup else 1.0
        steps = self.steps
        if steps is None:
            if run_length is None:
                raise InputError(
                    f"outside fit, a schedule needs its length, such as '{self.kind}:1000'"
                )
            steps = max(
                1, math.ceil((run_length - self.warmup) / (3 if self.kind == "step" else 1))
            )
        if step < self.warmup:
            return (step + 1) / self.warmup
        progress = (step - self.warmup) / steps
        if self.kind in ("step", "exponential"):
            return math.pow(self.factor, math.floor(progress) if self.kind == "step" else progress)
        progress = progress % 1 if self.kind == "cosine_restarts" else min(progress, 1.0)
        left = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.factor + (1 - self.factor) * left


@dataclass(frozen=True)
class Piecewise:
    """After the warm-up, each factor holds from the step after its boundary."""

    boundaries: tuple[int, ...]
    factors: tuple[float, ...]
    warmup: int

    def scale(self, step: int, run_length: int | None) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        return (1.0, *self.factors)[bisect_left(self.boundaries, step - self.warmup)]


def chosen_schedule(text: str | None, warmup: int, own: TrainingSettings) -> Schedule | Piecewise:
    """The user's schedule, or else the model file's, or else a constant rate."""
    if text is not None or own.schedule is None:
        return Schedule.parse("constant" if text is None else text, warmup)
    if own.schedule == "piecewise":
        return Piecewise(own.schedule_steps, own.schedule_factors, warmup)
    return Schedule(own.schedule, own.schedule_steps[0], own.schedule_factors[0], warmup)
