"""The state folder: checkpoints that survive a power cut at any moment."""

from __future__ import annotations

import fcntl
import logging
import os
import re
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from shohin import tensorfile
from shohin.errors import CheckpointError
from shohin.replacing import Replacement
from shohin.tensorfile import DamagedError, Header, Tensors

_log = logging.getLogger("shohin")
DATA = ("the data", "the validation data")  # Keys of a run's identity.
_OURS = re.compile(r"(checkpoint|best)-(\d+)\.safetensors(\.partial)?")
_locks: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:  # A worker that outlives its parent must not keep the folder locked.
        lock.close()


os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class Saved:
    path: Path
    header: Header

    @property
    def best(self) -> dict[str, str] | None:
        """The name and checksum of the file with the best epoch's weights so far."""
        best: dict[str, str] | None = self.header.record["best"]
        return best

    @property
    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = self.header.record["identity"]
        return identity

    @property
    def position(self) -> dict[str, Any] | None:
        """None unless `fit` saved it."""
        position: dict[str, Any] | None = self.header.record["position"]
        return position


class StateFolder:
    """Holds the two newest checkpoints and the best weights that they name. Use it `locked`.

    No file is changed once it has its name, and none is deleted until its successor is on disk.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._best: dict[str, str] | None = None
        self._previous: set[str] = set()  # The files that make up the newest good checkpoint.
        self._serial = 0  # Of the newest file that this object has seen or written.
        self._lock: IO[str] | None = None
        self.found: Saved | None = None  # By the last call of `newest`.

    @contextmanager
    def locked(self) -> Iterator[StateFolder]:
        if self._lock is not None:
            yield self
            return
        with self._failing("use"):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("a")
        with lock:
            _locks.add(lock)
            with self._failing("lock"):
                _claim(lock.fileno(), self.path)
            self._lock = lock
            try:
                yield self
            finally:
                self._lock = None

    def is_empty(self) -> bool:
        return not self.path.is_dir() or not self._files()

    def _last_serial(self) -> int:
        return max((serial for _, _, serial in self._files()), default=0)

    def has_changed(self) -> bool:
        return self._last_serial() > self._serial

    def newest(self) -> Saved | None:
        """The newest sound checkpoint."""
        self._serial = self._last_serial()
        found, damaged = None, False
        headers: dict[str, Header] = {}
        whole = [each for each in self._files() if each[0].suffix != ".partial"]
        for path, _, _ in whole:
            try:
                with path.open("rb") as file:
                    headers[path.name] = tensorfile.verify(file)
            except PermissionError as error:
                raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
            except (DamagedError, OSError) as error:
                damaged = True
                _log.warning("passing over %s, which is damaged: %s", path, error)
        for path, kind, _ in whole:
            if kind != "checkpoint" or path.name not in headers:
                continue
            saved = Saved(path, headers[path.name])
            best = saved.best and headers.get(saved.best["file"])
            if saved.best is None or (best and best.checksum == saved.best["checksum"]):
                found = saved
                break
            damaged = True
            _log.warning("passing over %s, which needs %s", path, saved.best["file"])
        if found is not None:
            self._best = found.best
            self._previous = self._names(found.path)
        elif damaged:
            _log.warning("%s has no good checkpoint, so training starts afresh", self.path)
        with self._failing("tidy"):
            for path, _, _ in self._files():
                if path.suffix == ".partial":
                    path.unlink()
        self.found = found
        return found

    def load(self, saved: Saved, tensors: Tensors, names: Sequence[str]) -> None:
        with self._failing("read"), saved.path.open("rb") as file:
            tensorfile.read(file, saved.header, tensors, names)

    def save(self, tensors: Tensors, names: Sequence[str], record: Mapping[str, Any]) -> Path:
        self._best = self._best if record["position"] else None
        path, _ = self._write("checkpoint", tensors, names, {**record, "best": self._best})
        keep, self._previous = self._previous, self._names(path)
        with self._failing("tidy"):
            for old, _, _ in self._files():
                if old.name not in keep | self._previous:
                    old.unlink()
        return path

    def forget_best(self) -> None:
        """The next checkpoint is of a new run."""
        self._best = None

    def save_best(self, tensors: Tensors, names: Sequence[str]) -> None:
        """It counts once a checkpoint names it."""
        path, checksum = self._write("best", tensors, names, {})
        self._best = {"file": path.name, "checksum": checksum}

    def load_best(self, tensors: Tensors, names: Sequence[str]) -> None:
        assert self._best is not None
        path = self.path / self._best["file"]
        with self._failing("read"), path.open("rb") as file:
            try:
                header = tensorfile.verify(file)
            except DamagedError as error:
                raise CheckpointError(f"{path} is damaged: {error}") from None
            tensorfile.read(file, header, tensors, names)

    def _write(
        self, kind: str, tensors: Tensors, names: Sequence[str], record: dict[str, Any]
    ) -> tuple[Path, str]:
        self._serial += 1
        path = self.path / f"{kind}-{self._serial:06d}.safetensors"
        aside = path.with_name(path.name + ".partial")
        with self._failing("write to", "; what was saved before is intact"), Replacement() as files:
            checksum = tensorfile.write(files.open(path, aside), tensors, names, record)
        return path, checksum

    def _names(self, checkpoint: Path) -> set[str]:
        return {checkpoint.name} | ({self._best["file"]} if self._best else set())

    def _files(self) -> list[tuple[Path, str, int]]:
        """Our own files with their kinds and serial numbers, newest first."""
        matches = filter(None, map(_OURS.fullmatch, os.listdir(self.path)))
        files = [(self.path / match[0], match[1], int(match[2])) for match in matches]
        return sorted(files, key=lambda each: -each[2])

    def check(self, checkpoint: Saved, wanted: Mapping[str, Any], keys: Collection[str]) -> None:
        """It must come from a run whose identity agrees with this one in these keys."""
        saved = checkpoint.identity
        reasons = [
            "it was made for another model"
            if key == "model"
            else f"{key} was {_shown(saved.get(key))} and is now {_shown(wanted.get(key))}"
            for key in keys
            if saved.get(key) != wanted.get(key)
        ]
        differing = {key for key in keys if saved.get(key) != wanted.get(key)}
        advice = "Use another folder, or delete this one to start afresh"
        if differing <= set(DATA):
            advice += (
                "; or give new_data=True (--new-data) to go on from its weights with this data"
            )
        if reasons:
            raise CheckpointError(
                f"the state folder {self.path} is from another run: {'; '.join(reasons)}. {advice}"
            )

    @contextmanager
    def _failing(self, action: str, comfort: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"cannot {action} the state folder {self.path}: {error.strerror}{comfort}"
            ) from None


def _claim(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CheckpointError(f"the state folder {path} is in use by another process") from None


def _shown(setting: Any) -> str:
    text = "none" if setting is None else str(setting)
    return text if len(text) <= 120 else text[:117] + "..."
