"""Folders of images, sounds or texts, with a file for each sample."""

from __future__ import annotations

import logging
import os
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shohin import text
from shohin.data.disk import Spool, sorted_on_disk
from shohin.data.images import is_image_name
from shohin.data.records import Records
from shohin.data.sound import is_sound_name
from shohin.errors import InputError

_log = logging.getLogger("shohin")
_NOISE_FOLDER = "_background_noise_"  # Speech Commands has it beside its words.
_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "icon\r"}


def entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """What a folder holds, less the files that operating systems leave behind."""
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                if not entry.name.startswith(".") and entry.name.lower() not in _LITTER:
                    yield entry
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None


def subfolders(folder: Path) -> dict[str, Path]:
    """By name, in sorted order. Accents are composed, since macOS stores them apart."""
    found: dict[str, Path] = {}
    for entry in entries(folder):
        if entry.is_dir():
            name = unicodedata.normalize("NFC", entry.name)
            if name in found:
                raise InputError(
                    f"{folder} has two folders called {name!r}, whose accents are stored "
                    "differently; merge them"
                )
            found[name] = folder / entry.name
    return dict(sorted(found.items()))


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files at any depth, in no order. Links back up to a folder in `above` are passed over."""
    above = (*above, folder.resolve())
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif not any(each.is_relative_to(Path(entry.path).resolve()) for each in above):
            yield from files_below(Path(entry.path), above)


@dataclass(frozen=True)
class Kind:
    """A kind of file that holds one sample."""

    plural: str
    suffix: str
    matches: Callable[[str], bool]


IMAGES = Kind("images", ".jpg", is_image_name)
SOUNDS = Kind("sounds", ".wav", is_sound_name)
TEXTS = Kind("texts", ".txt", lambda name: name.lower().endswith(".txt"))


def main_kind(folder: Path) -> Kind:
    """Photos may have a stray recording among them, and recordings a picture."""
    counts = Counter[Kind]()
    for path in files_below(folder):
        counts.update(kind for kind in (IMAGES, SOUNDS) if kind.matches(path))
    return SOUNDS if counts[SOUNDS] > counts[IMAGES] else IMAGES


class FileRecords(Records):
    """The files at any depth in a folder, with no labels."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.name, self._root, self._kind = str(folder), folder, kind
        self._paths = Spool()
        self._skipped = 0
        self._first_skipped = ""
        self._gather()
        if self._skipped:
            _log.warning(
                "left out %d file(s) that are not %s, such as %s",
                self._skipped,
                kind.plural + " in a class folder" * bool(self.class_names),
                self._first_skipped,
            )

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, index: int) -> tuple[list[Any], Any]:
        return [Path(self.place(index))], self.label(index)

    def label(self, index: int) -> str | None:
        return None

    def place(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def _gather(self) -> None:
        self._add(self._root)
        if not len(self._paths):
            raise InputError(f"{self._root} holds no {self._kind.plural}")

    def _add(self, folder: Path) -> None:
        def matching() -> Iterator[bytes]:
            for path in files_below(folder.absolute(), (self._root.resolve(),)):
                if self._kind.matches(path):
                    yield os.fsencode(path)
                else:
                    self._skip(path)

        for path in sorted_on_disk(matching()):
            self._paths.append(path)

    def _skip(self, path: str) -> None:
        self._skipped += 1
        self._first_skipped = self._first_skipped or path


class FolderRecords(FileRecords):
    """A folder for each class."""

    def label(self, index: int) -> str:
        return self._names[bisect_right(self._ends, index)]

    def _gather(self) -> None:
        folder, kind, classes = self._root, self._kind, subfolders(self._root)
        if kind is SOUNDS and _NOISE_FOLDER in classes:
            _log.warning("left out %s, which is not a class", classes.pop(_NOISE_FOLDER))
        if not classes:
            raise InputError(
                f"{folder} has no class folders: put the {kind.plural} in a folder for each class, "
                f"such as {folder / 'cat' / '1'}{kind.suffix}, or list them with their labels "
                "in a CSV file"
            )
        self._names = self.class_names = tuple(classes)
        self._ends: list[int] = []
        for entry in entries(folder):
            if not entry.is_dir() and kind.matches(entry.name):
                self._skip(entry.path)
        empty = []
        for name, path in classes.items():
            before = len(self._paths)
            self._add(path)
            self._ends.append(len(self._paths))
            if len(self._paths) == before:
                empty.append(name)
        if not len(self._paths):
            raise InputError(f"the class folders of {folder} hold no {kind.plural}")
        if empty:
            _log.warning(
                "%s has no %s of %s; an empty class keeps its number",
                *(folder, kind.plural, ", ".join(map(repr, empty))),
            )


class TranscribedRecords(FileRecords):
    """Each image or sound has what it says in a text file of the same name."""

    def label(self, index: int) -> str:
        path = Path(self.place(index))
        for suffix in (".txt", ".gt.txt"):
            if path.with_suffix(suffix).is_file():
                return "".join(text.read_lines(path.with_suffix(suffix))).strip()
        raise InputError(f"{path} has no transcript, {path.with_suffix('.txt').name}")

    def _skip(self, path: str) -> None:
        if not TEXTS.matches(path):
            super()._skip(path)
