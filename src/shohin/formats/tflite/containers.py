"""An nnpackage's files, in a folder or a zip. A zip is read in place, never unpacked to disk."""

from __future__ import annotations

import logging
import os
import zipfile
from collections.abc import Generator, Sequence
from pathlib import Path, PureWindowsPath
from typing import IO

from shohin.formats.files import ModelFile, map_file
from shohin.formats.source import Opener
from shohin.formats.tflite import MANIFEST
from shohin.formats.tflite.archive import member_bytes, open_archive, unzipping
from shohin.ir.shapes import require

Copies = Generator[tuple[str, IO[bytes]], None, None]  # Each file, and where an export writes it.


def _leaves_its_folder(name: str) -> bool:
    # Some unzipping tools treat a backslash as a separator, so this does too.
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or "\0" in name


class Folder:
    def __init__(self, path: Path) -> None:
        require(os.path.isfile(path / MANIFEST), f"it is not an nnpackage: it has no {MANIFEST}")
        self.path = path

    def _is_inside(self, name: str) -> bool:
        return (self.path / name).resolve().is_relative_to(self.path.resolve())

    def open(self, name: str) -> memoryview:
        require(not _leaves_its_folder(name), f"{name!r} is outside the package's folder")
        require(os.path.isfile(self.path / name), f"{name!r} is missing")
        require(self._is_inside(name), f"{name!r} is a link out of the package's folder")
        return map_file(self.path / name).contents

    def paths(self, names: Sequence[str]) -> list[Path]:
        return [self.path / name for name in names]

    def copies(self, open_file: Opener, models: Sequence[str]) -> Copies:
        # List the files before writing any, since the export may lie inside this folder.
        files = filter(os.path.isfile, self.path.rglob("*"))
        for name in sorted({*models, *(each.relative_to(self.path).as_posix() for each in files)}):
            if self._is_inside(name):
                yield name, open_file(f"/{name}")
            else:
                logging.getLogger("shohin").warning(
                    "the export leaves out %r, a link out of the package's folder", name
                )


class Zip:
    def __init__(self, file: ModelFile) -> None:
        self.contents = file.contents
        with unzipping("it"):
            self.archive = open_archive(file.contents)
        names = self.archive.namelist()
        # An export copies every member, so an unsafe path would reach whoever unzips it.
        for name in names:
            require(not _leaves_its_folder(name), f"{name!r} is outside the package's folder")
        manifests = [name for name in names if f"/{name}".endswith(f"/{MANIFEST}")]
        require(manifests, f"it is not an nnpackage: it has no {MANIFEST}")
        self.root = min(manifests, key=len).removesuffix(MANIFEST)
        self.members = {
            member.filename.removeprefix(self.root): member
            for member in self.archive.infolist()
            if member.filename.startswith(self.root) and not member.filename.endswith("/")
        }

    def open(self, name: str) -> memoryview:
        require(name in self.members, f"{name!r} is missing")
        with unzipping("it"):
            return member_bytes(self.archive, self.members[name], self.contents)

    def paths(self, names: Sequence[str]) -> list[Path]:
        return []

    def copies(self, open_file: Opener, models: Sequence[str]) -> Copies:
        with zipfile.ZipFile(open_file(""), "w") as archive:
            for name in self.members:
                with archive.open(zipfile.ZipInfo(self.root + name), "w") as member:
                    yield name, member


Container = Folder | Zip
