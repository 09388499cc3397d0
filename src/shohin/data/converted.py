"""A small data set as the model takes it, in a scratch file.

Checking and converting a sample takes longer than a small model takes to learn from it, and would
be repeated in every epoch.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shohin.data.disk import DiskBytes
from shohin.errors import InputError
from shohin.specs import Array, DType, Shape

_LARGEST = 32 << 20  # Flash memory wears with every write.


class Converted:
    """Holds the first samples that it is given: all of them, unless they are too many to keep."""

    def __init__(self, count: int) -> None:
        self._count, self._offered, self._kept, self._sample_bytes = count, 0, 0, 0
        self._layout: list[tuple[Shape, DType, int]] = []
        self._file: DiskBytes | None = None

    def append(self, arrays: Sequence[Array]) -> None:
        if not self._offered:
            for array in arrays:
                self._layout.append((array.shape, array.dtype, self._sample_bytes))
                self._sample_bytes += array.nbytes
        if self._kept == self._offered and self._count * self._sample_bytes <= _LARGEST:
            try:
                self._file = self._file or DiskBytes()
                self._file.append(b"".join(array.tobytes() for array in arrays))
                self._kept += 1
            except InputError:
                pass  # A full disk only means converting the other samples again.
        self._offered += 1

    def read(self, index: int) -> list[Array] | None:
        if self._file is None or index >= self._kept:
            return None
        contents = self._file.read(index * self._sample_bytes, self._sample_bytes)
        return [np.ndarray(shape, dtype, contents, start) for shape, dtype, start in self._layout]
