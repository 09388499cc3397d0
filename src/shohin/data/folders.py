"""Images in a folder for each class."""

from __future__ import annotations

import logging
import os
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shohin.data.disk import Spool, sorted_on_disk
from shohin.data.images import is_image_name
from shohin.data.records import Records
from shohin.errors import InputError

_log = logging.getLogger("shohin")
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


class FolderRecords(Records):
    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        classes = subfolders(folder)
        if not classes:
            raise InputError(
                f"{folder} has no class folders: put the images in a folder for each class, "
                f"such as {folder / 'cat' / '1.jpg'}, or list their paths and labels in a CSV file"
            )
        self._names = self.class_names = tuple(classes)
        self._paths = Spool()
        self._ends: list[int] = []
        self._skipped = 0
        self._first_skipped = ""
        for entry in entries(folder):
            if not entry.is_dir() and is_image_name(entry.name):
                self._skip(entry.path)
        empty = []
        for name, path in classes.items():
            before = len(self._paths)
            for image in sorted_on_disk(self._images(path.absolute(), folder)):
                self._paths.append(image)
            self._ends.append(len(self._paths))
            if len(self._paths) == before:
                empty.append(name)
        if not len(self._paths):
            raise InputError(f"the class folders of {folder} hold no images")
        if empty:
            _log.warning(
                "%s has no images of %s; an empty class keeps its number",
                folder,
                ", ".join(map(repr, empty)),
            )
        if self._skipped:
            _log.warning(
                "left out %d file(s) that are not images in a class folder, such as %s",
                self._skipped,
                self._first_skipped,
            )

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, index: int) -> tuple[list[Any], Any]:
        return [Path(self.place(index))], self.label(index)

    def label(self, index: int) -> str:
        return self._names[bisect_right(self._ends, index)]

    def place(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def _images(self, folder: Path, root: Path) -> Iterator[bytes]:
        for path in files_below(folder, (root.resolve(),)):
            if is_image_name(path):
                yield os.fsencode(path)
            else:
                self._skip(path)

    def _skip(self, path: str) -> None:
        self._skipped += 1
        self._first_skipped = self._first_skipped or path
