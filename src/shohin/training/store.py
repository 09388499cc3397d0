"""The trained tensors and the optimiser's state. Each lives once, and all programs share it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shohin.compiler.requests import Answer
from shohin.errors import InputError
from shohin.runtime import memory
from shohin.runtime.abi import STEPS, WEIGHTS
from shohin.runtime.workspace import Workspace
from shohin.specs import Array, DType, Shape
from shohin.training.paging import paged_zeros

_PIECE = 1 << 20


def _move(source: memory.Pages, destination: memory.Pages) -> None:
    """Copy without ever holding much of a file's pages."""
    for start in range(0, source.size, _PIECE):
        piece = slice(start, start + _PIECE)
        np.asarray(destination)[piece] = np.asarray(source)[piece]
        for pages in (source, destination):
            if pages.is_file:
                pages.release()


class Store:
    """Nothing is in memory until it is first used, so a plan can be refused before it costs."""

    def __init__(self, workspace: Workspace, prepared: Answer) -> None:
        self._workspace = workspace
        self._tensors: dict[str, dict[str, Any]] = prepared.facts["tensors"]
        self._first = {
            WEIGHTS + n: prepared.weights[t["contents"]] for n, t in self._tensors.items()
        }
        self.needs_calibration = bool(prepared.facts["needs_calibration"])
        self.folder: Path | None = None  # Where the moments are paged to, if they are.
        self.weight_names = [name for name, t in self._tensors.items() if not t["is_statistic"]]
        self.trained_names = list(self._first)
        self.types: dict[str, tuple[Shape, DType]] = {}
        for prefix in (WEIGHTS, *prepared.facts["moments"]):
            for name in self._tensors if prefix == WEIGHTS else self.weight_names:
                tensor = self._tensors[name]
                shape = tuple(tensor["shape"][axis] for axis in tensor["order"])
                self.types[prefix + name] = shape, np.dtype(tensor["dtype"])
        # A dict's keys, for their order and a quick `in`.
        self.moment_names = dict.fromkeys(list(self.types)[len(self.trained_names) :]).keys()
        self.types[STEPS] = (), np.dtype(np.int64)

    @property
    def orders(self) -> dict[str, list[int]]:
        return {name: list(tensor["order"]) for name, tensor in self._tensors.items()}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(self._tensors[name]["shape"]) for name in self.weight_names)

    def bytes(self, names: Iterable[str]) -> int:
        """In whole pages."""
        return sum(-(-self._size(name) // memory.PAGE) * memory.PAGE for name in names)

    def _size(self, name: str) -> int:
        shape, dtype = self.types[name]
        return math.prod(shape) * dtype.itemsize

    def _allocate(self, name: str) -> memory.Pages:
        if self.folder and name in self.moment_names:
            return paged_zeros(self.folder, self._size(name))
        return memory.zeroed(self._size(name))

    def pages(self, name: str) -> memory.Pages:
        variables = self._workspace.variables
        if name not in variables:
            variables[name] = self._allocate(name)
            if name in self._first:
                _move(self._first.pop(name), variables[name])
        return variables[name]

    def page_to(self, folder: Path) -> None:
        """Keep the moments in files there from now on. Programs must be loaded anew."""
        self.folder, variables = folder, self._workspace.variables
        for name in filter(variables.__contains__, self.moment_names):
            old, variables[name] = variables[name], self._allocate(name)
            _move(old, variables[name])
            old.release()

    @contextmanager
    def tensor(self, name: str) -> Iterator[Array]:
        pages = self.pages(name)
        if pages.is_file:
            self._workspace.arena.release()  # To make room: it holds nothing between steps.
        try:
            yield pages.array(*self.types[name])
        finally:
            if pages.is_file:
                pages.release()

    def in_file_layout(self, name: str, stored: Array) -> Array:
        return stored.transpose(np.argsort(self._tensors[name]["order"]))

    def _view(self, name: str) -> Array:
        stored = self.pages(WEIGHTS + name).array(*self.types[WEIGHTS + name])
        return self.in_file_layout(name, stored)

    def weights(self) -> dict[str, Array]:
        return {name: self._view(name).copy() for name in self._tensors}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """All are checked before any is changed."""
        if not isinstance(weights, Mapping):
            raise InputError(f"expected a mapping of names to arrays, not {type(weights).__name__}")
        for name, given in weights.items():
            if name not in self._tensors:
                raise InputError(
                    f"{name!r} is not among the trained weights, which `weights` lists"
                )
            array, shape = np.asarray(given), tuple(self._tensors[name]["shape"])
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
            self._view(name)[...] = given
