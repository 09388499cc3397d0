"""Showing a run of `fit`: bars on a terminal, and only a line for each epoch in a pipe."""

from __future__ import annotations

import sys
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

import click

from shohin.cli.terminal import duration, printable, say, say_json

_REDRAW_SECONDS = 0.1
_CURVE_POINTS = 400


class Bar:
    """One line of progress on standard error, if that is a terminal."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._bar: Any = None
        self._label: str | None = None
        self._drawn_at = 0.0
        self._visible = sys.stderr.isatty()

    def show(self, label: str, done: int, total: int, note: str = "") -> None:
        if not self._visible:
            return
        if label != self._label:
            self.clear()
            bar: Any = click.progressbar(
                length=total, label=label, file=sys.stderr, item_show_func=_same, width=24
            )
            self._bar, self._label = self._stack.enter_context(bar), label
        elif done < total and time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        self._bar.update(done - self._bar.pos, note)
        if done == total:
            self.clear()

    def wait(self, label: str) -> None:
        """For work of unknown length."""
        self.clear()
        if self._visible:
            click.echo(f"{label}...\r", err=True, nl=False)

    def clear(self) -> None:
        if self._bar is not None:
            self._stack.close()  # It ends its line, so go back up to erase that.
            click.echo("\x1b[A", err=True, nl=False)
        if self._visible:
            click.echo("\r\x1b[K", err=True, nl=False)
        self._bar = self._label = None


def _same(note: str | None) -> str | None:
    return note


class Progress:
    """The callback for `Trainer.fit`. What it remembers does not grow with the run."""

    def __init__(self, as_json: bool = False) -> None:
        self.bar = Bar()
        self.start: dict[str, Any] = {}
        self.curve: list[tuple[int, float]] = []  # Steps, with the mean loss since the last one.
        self._as_json = as_json
        self._losses = (0.0, 0)
        self._times: deque[float] = deque(maxlen=1000)

    @property
    def step_seconds(self) -> float | None:
        return sorted(self._times)[len(self._times) // 2] if self._times else None

    def __call__(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "start":
            self.start = event
        if kind == "step":
            self._remember(event)
        if self._as_json:
            if event.get("done") == event.get("total"):  # Not a line for every sample.
                say_json(event)
        elif kind in ("checking", "validating"):
            self.bar.show(kind.capitalize(), event["done"], event["total"])
        elif kind == "compiling":
            self.bar.wait("Compiling")
        elif kind == "step":
            length = event["steps"] // self.start["epochs"]
            label = f"Epoch {event['epoch']}/{self.start['epochs']}"
            self.bar.show(label, (event["step"] - 1) % length + 1, length, scores(event))
        elif kind in ("start", "epoch", "stopped"):
            self.bar.clear()
            self._announce(kind, event)

    def _announce(self, kind: str, event: dict[str, Any]) -> None:
        if kind == "start":
            say(_opening(event))
            if event["resumed_from"]:
                say(f"Resumed at step {event['step']} of {event['steps']}: {event['resumed_from']}")
        elif kind == "epoch":
            line = f"Epoch {event['epoch']}/{event['epochs']}: {scores(event)}"
            if event["validation_loss"] is not None:
                line += f"; validation {scores(event, 'validation_')}"
            say(f"{line} ({duration(event['seconds'])})")
        else:
            where = f"step {event['step']} of {event['steps']}"
            click.echo(f"Stopped and saved at {where}. Run it again to resume.", err=True)

    def _remember(self, step: dict[str, Any]) -> None:
        self._times.append(step["seconds"])
        total, count = self._losses[0] + step["loss"], self._losses[1] + 1
        self._losses = (total, count)
        if count * _CURVE_POINTS >= step["steps"]:
            self.curve.append((step["step"], total / count))
            self._losses = (0.0, 0)


def scores(figures: dict[str, Any], prefix: str = "") -> str:
    accuracy = figures[f"{prefix}accuracy"]
    return f"loss {figures[f'{prefix}loss']:.4f}" + (
        "" if accuracy is None else f", accuracy {accuracy:.1%}"
    )


def _opening(start: dict[str, Any]) -> str:
    line = f"Training on {start['samples']} samples"
    if names := start["classes"]:
        line += f" of {len(names)} classes ({', '.join(names[:8])}{', ...' * (len(names) > 8)})"
    if start["new_classifier"]:
        line += ", with a new classifier"
    if start["validation_samples"]:
        line += f"; validating on {start['validation_samples']}"
    return printable(line)
