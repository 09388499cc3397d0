"""The trained tensors and the optimiser's state. Each lives once, and all programs share it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shohin.compiler.bundles import TrainingBundle
from shohin.errors import InputError
from shohin.runtime import memory
from shohin.runtime.abi import GRADIENTS, INPUTS, STEPS, WEIGHTS
from shohin.runtime.memory import Pages
from shohin.runtime.paging import PagingFile, start_paging
from shohin.runtime.workspace import Workspace
from shohin.specs import Array, DType, Shape


def _copy(source: Pages, destination: Pages) -> None:
    """Without ever holding much of a file's pages."""
    start = 0
    for piece in source.pieces():
        np.asarray(destination)[start : start + len(piece)] = piece
        start += len(piece)
        if destination.is_file:
            destination.release()


class State:
    """Each variable is in memory or in a file, as the loaded bundle expects.

    None exists until it is first used, so a plan can be refused before it has cost anything.
    `folder` is on a disk. Without one, all stay in memory.
    """

    def __init__(self, workspace: Workspace, bundle: TrainingBundle, folder: Path | None) -> None:
        self._workspace, self.folder = workspace, folder
        self._files: dict[str, PagingFile] = {}  # One for each prefix, as writes to one take turns.
        self.tensors, self.layouts = bundle.tensors, bundle.layouts
        self.weight_names = [name for name, each in self.tensors.items() if not each.is_statistic]
        self.trained_names = [WEIGHTS + name for name in self.tensors]
        self._types: dict[str, tuple[Shape, DType]] = {
            prefix + name: (self.tensors[name].stored_shape, self.tensors[name].dtype)
            for prefix in (WEIGHTS, *bundle.moments)
            for name in (self.tensors if prefix == WEIGHTS else self.weight_names)
        }
        self._types[STEPS] = (), np.dtype(np.int64)
        self.names = list(self._types)

    def size(self, name: str) -> int:
        shape, dtype = self._types[name]
        return math.prod(shape) * dtype.itemsize

    @property
    def resident_bytes(self) -> int:
        sizes = (pages.size for pages in self._workspace.variables.values())
        return sum(-(-size // memory.PAGE) * memory.PAGE for size in sizes)

    # Where the variables are. Programs must be loaded anew after any has moved.

    def _pages(self, name: str) -> Pages | None:
        on_disk = self._workspace.on_disk.get(name)
        return on_disk.pages if on_disk else self._workspace.variables.get(name)

    def _put(self, name: str, size: int, paged: bool) -> Pages:
        workspace, old = self._workspace, self._pages(name)
        if old is not None and old.is_file == paged:
            return old
        if paged:
            assert self.folder is not None
            file = self._files.setdefault(name.partition("/")[0], PagingFile(self.folder))
            workspace.on_disk[name] = file.place(name, size)
            new = workspace.on_disk[name].pages
        else:
            new = workspace.variable(name, size)
            np.asarray(new)[:: memory.PAGE] = 0  # So that `resident_bytes` is true from now on.
        if old is not None:
            _copy(old, new)
            (workspace.variables if paged else workspace.on_disk).pop(name)
            old.release()
        elif name.startswith(WEIGHTS):
            _copy(self.tensors[name.removeprefix(WEIGHTS)].first, new)
        return new

    def arrange(self, bundle: TrainingBundle) -> None:
        """Those that leave memory go first, to make room for those that come."""
        for name in sorted(self.names, key=lambda each: each not in bundle.paged):
            self._put(name, self.size(name), name in bundle.paged)
        for name in [
            each for each in self._workspace.on_disk if each.startswith((GRADIENTS, INPUTS))
        ]:
            del self._workspace.on_disk[name]
        for program in bundle.programs.values():
            for region in program.regions:
                if region.name.startswith((GRADIENTS, INPUTS)):
                    self._put(region.name, region.bytes, paged=True)
        if bundle.paged:
            start_paging(self._workspace)

    def leave_memory(self) -> None:
        for name in self.names if self.folder else ():
            if name in self._workspace.variables and self.size(name) > memory.PAGE:
                self._put(name, self.size(name), paged=True)

    # Their contents.

    def _any_pages(self, name: str) -> Pages:
        paged = self.folder is not None and self.size(name) > memory.PAGE
        return self._pages(name) or self._put(name, self.size(name), paged)

    @contextmanager
    def tensor(self, name: str) -> Iterator[Array]:
        """A variable as it is stored, to read or to write."""
        pages = self._any_pages(name)
        if pages.is_file:
            self._workspace.arena.release()  # To make room: it holds nothing between steps.
        try:
            yield pages.array(*self._types[name])
        finally:
            if pages.is_file:
                pages.release()

    def pieces(self, names: Iterable[str]) -> Iterator[memoryview]:
        return (piece for name in names for piece in self._any_pages(name).pieces())

    def checksum(self) -> str:
        checksum = 0
        for piece in self.pieces(self.trained_names):
            checksum = zlib.crc32(piece, checksum)
        return f"checksum {checksum:08x}"

    def in_file_layout(self, name: str, stored: Array) -> Array:
        return stored.transpose(np.argsort(self.layouts[name]))

    @contextmanager
    def weight(self, name: str) -> Iterator[Array]:
        """A view of a trained tensor, by the file's name and in its layout."""
        with self.tensor(WEIGHTS + name) as stored:
            yield self.in_file_layout(name, stored)

    def weights(self) -> dict[str, Array]:
        copies = {}
        for name in self.tensors:
            with self.weight(name) as array:
                copies[name] = array.copy()
        return copies

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """All are checked before any is changed."""
        if not isinstance(weights, Mapping):
            raise InputError(f"expected a mapping of names to arrays, not {type(weights).__name__}")
        for name, given in weights.items():
            if name not in self.tensors:
                raise InputError(
                    f"{name!r} is not among the trained weights, which `weights` lists"
                )
            array, shape = np.asarray(given), self.tensors[name].shape
            if array.shape != shape or not (
                "float" in array.dtype.name or array.dtype.kind in "iu"
            ):
                raise InputError(
                    f"weight {name!r} is {array.dtype.name} {list(array.shape)}: "
                    f"expected floats of shape {list(shape)}"
                )
            if not np.isfinite(array).all():
                raise InputError(f"weight {name!r} has NaN or infinite values")
        for name, given in weights.items():
            with self.weight(name) as array:
                array[...] = given
