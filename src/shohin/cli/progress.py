"""Showing a run of `fit`: bars on a terminal, and only a line for each epoch in a pipe."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shohin.cli.terminal import duration, loss_text, say, say_json
from shohin.sizes import format_size

if TYPE_CHECKING:
    from shohin.training.results import ByClass, Evaluation, History

ERASE_LINE = "\r\x1b[K"
_BAR_FORMAT = "{desc} |{bar:12}| {percentage:3.0f}%, {remaining} left{postfix}"
_LOCK = threading.RLock()
_CLASSES_SHOWN = 12
_CURVE_POINTS = 400


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()  # A service may have closed it.


class Bar:
    """One line of progress on standard error, if that is a terminal."""

    def __init__(self, waiting_for: str | None = None) -> None:
        self._bar: Any = None
        self._label: str | None = None
        if waiting_for is not None:
            self.wait(waiting_for)

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def show(self, label: str, done: int, total: int, note: str = "") -> None:
        if label != self._label:
            self._start(label, _BAR_FORMAT, total=total, initial=done, postfix=note)
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
        if done == total:
            self.clear()

    def wait(self, label: str) -> None:
        """For work of unknown length."""
        self._start(f"{label}...", "{desc}")

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._label = None

    def _start(self, label: str, form: str, **counts: Any) -> None:
        self.clear()
        if on_terminal():
            from tqdm import tqdm

            # Its own lock and monitor would add a semaphore, a thread and their imports.
            tqdm.set_lock(_LOCK)
            tqdm.monitor_interval = 0
            columns, lines = os.get_terminal_size(sys.stderr.fileno())
            size = {"ncols": (columns or 80) - 1, "nrows": lines or 24}  # A serial line has 0.
            self._bar = tqdm(desc=label, bar_format=form, leave=False, miniters=1, **size, **counts)
            self._label = label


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
                self.bar.clear()
                say_json(event)
        elif kind in ("checking", "validating"):
            self.bar.show(kind.capitalize(), event["done"], event["total"])
        elif kind == "compiling":
            self.bar.wait("Compiling")
        elif kind == "step":
            length = event["steps"] // self.start["epochs"]
            label = f"Epoch {event['epoch']}/{self.start['epochs']}"
            done = (event["step"] - 1) % length + 1
            self.bar.show(label, done, length, _scores(event))
            if done == length and self.start["validation_samples"]:
                self.bar.wait("Validating")  # The first time, it compiles.
        elif kind in ("start", "epoch", "stopped"):
            self.bar.clear()
            self._announce(kind, event)

    def finish(
        self,
        paths: Sequence[Path],
        history: History,
        test: Evaluation | None,
        compiling: int | None,
    ) -> None:
        """Say how each class did, and what was written. `compiling` is all processes' peak then."""
        from shohin.runtime.memory import peak_resident

        step, peak = self.step_seconds, peak_resident()
        best, last = history.best.number if history.best else None, len(history.epochs)
        if self._as_json:
            if test is not None:
                say_json({"event": "test", "loss": test.loss, "accuracy": test.accuracy})
            done = {"best_epoch": best, "step_seconds": step, "peak_bytes": peak}
            done["compile_peak_bytes"] = compiling
            by_class = {"recall": history.recall, "iou": history.iou}
            say_json({"event": "done", "path": str(paths[0]), **done, **by_class})
            return
        if best and last < self.start["epochs"]:
            say(f"Stopped after epoch {last}, as validation has not improved since epoch {best}")
        if scores := history.iou or history.recall:
            part = "Validation" if best else "Training"
            say(f"{part} {'IoU' if history.iou else 'recall'}: {_by_class(scores)}")
        if test is not None:
            say(f"Test: {_scores(vars(test))}")
        written = " and ".join(map(str, paths))
        say(f"Wrote {written}" + (f", with the weights of epoch {best}" if best else ""))
        opening = f"Step time {duration(step)}, peak" if step else "Peak"
        others = f", and {format_size(compiling or 0)} in all processes while compiling"
        say(f"{opening} memory {format_size(peak)}{others * ((compiling or 0) > peak)}")

    def _announce(self, kind: str, event: dict[str, Any]) -> None:
        if kind == "start":
            say(_opening(event))
            if event["sound"]:
                say(f"Each sound is taken as {event['sound']}")
            if event["resumed_from"]:
                say(f"Resumed at step {event['step']} of {event['steps']}: {event['resumed_from']}")
        elif kind == "epoch":
            line = f"Epoch {event['epoch']}/{event['epochs']}: {_scores(event)}"
            if event["validation_loss"] is not None:
                line += f"; validation {_scores(event, 'validation_')}"
            if event["validation_iou"] is not None:
                line += f", mean IoU {event['validation_iou']:.1%}"
            if event["validation_perplexity"] is not None:
                line += f", perplexity {event['validation_perplexity']:.2f}"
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


def _scores(figures: dict[str, Any], prefix: str = "") -> str:
    accuracy = figures[f"{prefix}accuracy"]
    return f"loss {loss_text(figures[f'{prefix}loss'])}" + (
        "" if accuracy is None else f", accuracy {accuracy:.1%}"
    )


def _by_class(scores: ByClass) -> str:
    """All classes, or the weakest."""
    shown = list(scores)
    if len(shown) > _CLASSES_SHOWN:
        shown = sorted(shown, key=scores.__getitem__)[:_CLASSES_SHOWN]
    names = (f"class {key}" if isinstance(key, int) else key for key in shown)
    listed = ", ".join(f"{name} {scores[key]:.1%}" for name, key in zip(names, shown, strict=True))
    return listed + f", and {len(scores) - len(shown)} better" * (len(shown) < len(scores))


def _opening(start: dict[str, Any]) -> str:
    line = f"Training on {start['samples']} samples"
    if names := start["classes"]:
        line += f" of {len(names)} classes ({', '.join(names[:8])}{', ...' * (len(names) > 8)})"
    if start["new_classifier"]:
        line += ", with a new classifier"
    if start["validation_samples"]:
        line += f"; validating on {start['validation_samples']}"
    return line
