"""A trainer's dealings with its state folder: taking up what is there, and saving to it.

A checkpoint of `fit` has a position in some data. One of `step` or `save` has none, and a later
`fit` starts its first epoch from it.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shohin.compiler.bundles import Choices
from shohin.errors import CheckpointError, InputError
from shohin.training.checkpoints import Saved, StateFolder
from shohin.training.exporting import metadata_of
from shohin.training.session import Session

STARTING_WEIGHTS = "the starting weights"
_log = logging.getLogger("shohin")
_CHECKPOINT_SECONDS = 300  # The most work lost by default; flash memory wears with every save.
# What must be as it was for a trainer to take up a state. Rates and data may change between runs.
_SHAPING = ("model", "the loss", "the optimizer", "train", "batch_norm", "add_head", "add_classes")


class Keeper:
    """Callers hold the session's lock. The folder is locked only while it is in use."""

    def __init__(self, session: Session) -> None:
        self._session, self._options = session, session.options
        self._folder = StateFolder(session.options.state) if session.options.state else None
        self.steps = 0  # Taken by `step`.
        self.unsaved = 0  # Of those.
        self.set_by_hand = False  # Since the last fit began.
        self._current = self._folder is None  # Whether the trainer has what the folder holds.
        self._as_taken: Saved | None = None  # What it took up, while it has not changed that.
        self._saved_at = time.monotonic()
        self._model: str | None = None
        self._before = session.feeding.targets.as_record()
        self.starting_weights: str | None = None  # A checksum, if a fit's were set by hand.
        self.saving: Callable[[], None] | None = None  # How a running fit saves.

    @contextmanager
    def folder(self) -> Iterator[StateFolder | None]:
        if self._folder is None:
            yield None
            return
        with self._folder.locked():
            yield self._folder

    def identity(self, others: Mapping[str, Any]) -> dict[str, Any]:
        """As a checkpoint stores it."""
        feeding = self._session.feeding
        self._model = self._model or self._session.model.digest()
        identity = {
            "model": self._model,
            **self._options.identity(),
            "classes": feeding.classes,
            "the class names": feeding.class_names,
        }
        as_stored: dict[str, Any] = json.loads(json.dumps({**identity, **others}))
        return as_stored

    # Reading.

    def take_up(self, to_set_weights: bool = False) -> None:
        """Go on from the folder's newest checkpoint, the first time that the weights are needed.

        A fit that began with weights set by hand resumes by setting the same ones again.
        """
        if to_set_weights and self._as_taken and self._as_taken.identity.get(STARTING_WEIGHTS):
            self._forget()
        if self._current or self._folder is None or self._folder.is_empty():
            self._current = True
            return
        with self._folder.locked():
            saved = self._folder.newest()
            if saved and not (to_set_weights and saved.identity.get(STARTING_WEIGHTS)):
                self._adopt(saved)
        self._current = True

    def _adopt(self, saved: Saved) -> None:
        """Become the trainer that was saved, with its best weights if it was between epochs."""
        session, feeding, record = self._session, self._session.feeding, saved.header.record
        assert self._folder is not None
        compared = _SHAPING + ("classes",) * (self._options.classes is not None)
        self._folder.check(saved, self.identity({}), compared)
        known = {"classes": saved.identity["classes"], "names": saved.identity["the class names"]}
        feeding.targets.adopt(known | record.get("targets", {}))
        self.lay_out(saved)
        if shapes := record["choices"]["shapes"]:
            session.ready(shapes, feeding.loading_bytes(list(map(tuple, shapes)), False))
        self._folder.load(saved, session.state, session.state.names)
        if saved.best and saved.position and not saved.position["sample"]:
            self._folder.load_best(session.state, session.state.trained_names)
        session.stored_metadata = record.get("metadata")
        self.steps, feeding.changed, self._as_taken = record.get("steps", 0), True, saved

    def lay_out(self, saved: Saved) -> None:
        """Start the session again, to train the checkpoint's tensors in the checkpoint's way."""
        record = saved.header.record
        stored = record["choices"]
        self._session.restart({name: tuple(order) for name, order in stored["orders"].items()})
        if record["memory"] != self._options.memory:
            _log.warning("the memory budget has changed, so rounding may differ from here on")
        elif stored["shapes"]:
            self._session.settled[tuple(map(tuple, stored["shapes"]))] = Choices(**stored["step"])

    def _forget(self) -> None:
        feeding = self._session.feeding
        feeding.targets.adopt(self._before)
        feeding.changed, self._as_taken, self._current = False, None, False
        self._session.restart()

    def before_fit(self, new_data: bool) -> bool:
        """Whether the fit begins from the weights as they are, whatever the folder holds."""
        if self._folder is None:
            return True
        saved = self._folder.newest()
        if saved and (new_data or not saved.position):
            if not self._current:
                self._adopt(saved)
        elif self._as_taken:
            self._forget()  # The fit finds its own place in the checkpoint.
        self._current, self._as_taken = True, None
        if saved and saved.position and not saved.header.record.get("finished") and self.unsaved:
            _log.warning("an unfinished fit resumes, so the steps taken before this call are lost")
            self.unsaved = 0
        stepped = self.unsaved > 0 and not self.set_by_hand
        return stepped or (saved is not None and not saved.position)

    # Writing.

    def note_change(self, by_hand: bool) -> None:
        self._as_taken = None
        self.set_by_hand |= by_hand
        self.steps += not by_hand
        self.unsaved += not by_hand

    def is_due(self, step: int) -> bool:
        if self._options.checkpoint_every is not None:
            return step % self._options.checkpoint_every == 0
        return self._folder is not None and time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS

    def save_now(self) -> None:
        """What a fit has saved is not saved again, so that the same fit is known to be done."""
        if self.saving:
            self.saving()
        elif self.unsaved or self.set_by_hand or not self._folder or self._folder.is_empty():
            self.save()

    def save(self, of_fit: Mapping[str, Any] | None = None) -> Path:
        if self._folder is None:
            raise InputError("saving needs a state folder: make the Trainer with state=")
        session, state = self._session, self._session.state
        choices = session.main.bundle.choices if session.main else Choices()
        record = {
            "identity": self.identity({}),
            "position": None,
            "memory": self._options.memory,
            "choices": {
                "shapes": session.main and session.main.shapes,
                "step": asdict(choices),
                "orders": state.layouts,
            },
            "steps": self.steps,
            "targets": session.feeding.targets.as_record(),
            "metadata": metadata_of(session),
            **(of_fit or {}),
        }
        with self._folder.locked():
            if self._folder.has_changed():
                raise CheckpointError(
                    f"another trainer has saved to {self._folder.path} since this one read it"
                )
            path = self._folder.save(state, state.names, record)
        self._saved_at, self.unsaved = time.monotonic(), 0
        self.set_by_hand &= of_fit is not None
        return path
