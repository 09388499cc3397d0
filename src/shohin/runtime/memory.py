"""Pages from the system. Unlike Python's mmap objects, these keep no file open."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np

from shohin.errors import MemoryBudgetError, UnsupportedError
from shohin.runtime import limits
from shohin.specs import Array, DType, Shape

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

PAGE = mmap.PAGESIZE
PIECE = 1 << 19  # Bytes that are copied or hashed between two releases.
_HUGE_PAGE = 2 << 20
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAILED = ctypes.c_void_p(-1).value


class Pages:
    """A mapping that lasts as long as this object or any array made from it."""

    def __init__(
        self, size: int, protection: int, flags: int, file: int = -1, at: int = 0, slack: int = 0
    ) -> None:
        length = max(size, 1) + slack
        start = libc.mmap(None, length, protection, flags, file, at)
        if start == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, start, length).atexit = False
        self.address: int = start + -start % (slack or 1)
        self.size = size
        self.is_file = file >= 0
        self.name = ""  # The digest of its contents, if it is a file of the cache.
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, not protection & mmap.PROT_WRITE),
        }

    def array(self, shape: Shape, dtype: DType, offset: int = 0) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self), offset)

    def release(self) -> None:
        """Give the pages back. A file's are read again when touched; others become zeros."""
        libc.madvise(self.address, self.size, mmap.MADV_DONTNEED)

    def pieces(self) -> Iterator[memoryview]:
        """The contents, without ever holding much of a file's pages."""
        for start in range(0, self.size, PIECE):
            yield np.asarray(self)[start : start + PIECE].data
            if self.is_file:
                self.release()


def pieces_of(array: Array) -> Iterator[memoryview]:
    """An array's bytes in row-major order, without ever copying much of it."""
    if array.nbytes <= 2 * PIECE:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from pieces_of(array[0])
    else:
        yield from pieces_of(array[: len(array) // 2])
        yield from pieces_of(array[len(array) // 2 :])


def zeroed(size: int, sparse: bool = False) -> Pages:
    """Large blocks ask for huge pages, though only whole ones, so they hold no more than asked.

    A `sparse` block does not, since most of it may never be touched.
    """
    huge = size >= _HUGE_PAGE and not sparse
    limits.require(size, "the model")
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        pages = Pages(size, _READ_WRITE, flags, slack=_HUGE_PAGE * huge)
    except OSError as error:
        refusal = f"the model needs {size / 2**20:,.0f} MiB more, which the system refused"
        raise MemoryBudgetError(f"{refusal}: {error.strerror}", size) from None
    whole = size // _HUGE_PAGE * _HUGE_PAGE * huge
    libc.madvise(pages.address, whole, mmap.MADV_HUGEPAGE)
    libc.madvise(pages.address + whole, size - whole, mmap.MADV_NOHUGEPAGE)
    return pages


def holding(contents: bytes | memoryview) -> Pages:
    pages = zeroed(len(contents))
    np.asarray(pages)[:] = np.frombuffer(contents, np.uint8)
    return pages


def mapped(file: int, size: int, writable: bool = False, at: int = 0) -> Pages:
    if writable:
        return Pages(size, _READ_WRITE, mmap.MAP_SHARED, file, at)
    return Pages(size, mmap.PROT_READ, mmap.MAP_PRIVATE, file, at)


def executable(code: bytes) -> Pages:
    """Never writable and executable at once. Linux syncs the instruction cache on the change."""
    pages = holding(code)
    if libc.mprotect(pages.address, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise UnsupportedError(f"the system forbids running generated code: {reason}")
    return pages


def _status_bytes(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith(field))


def resident() -> int:
    """The bytes that this process has in memory now."""
    return _status_bytes("VmRSS:")


def peak_resident() -> int:
    return _status_bytes("VmHWM:")
