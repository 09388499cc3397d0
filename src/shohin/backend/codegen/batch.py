"""LLVM as a process of its own: it compiles a file of functions, and links them.

This imports no NumPy, and gives back LLVM's pages as it goes, so that it fits a small budget.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from shohin.backend.codegen.processors import Processor
from shohin.errors import ShohinError


def _sizes(process: int | str, file: str) -> dict[str, int]:
    with open(f"/proc/{process}/{file}") as lines:
        rows = [line.split() for line in lines if line.endswith("kB\n")]
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _joint_peak() -> int:
    """Of this process and its waiting parent, with the pages that they share counted once."""
    peak = _sizes("self", "status")["VmHWM"]
    with contextlib.suppress(OSError, KeyError):
        own, parent = (_sizes(each, "smaps_rollup") for each in ("self", os.getppid()))
        return peak - (own["Rss"] - own["Pss"]) + parent["Pss"]
    return peak


def serve(answer: Callable[[Any, IO[bytes]], Any]) -> None:
    """Be a child of the compiler: answer the one question on standard input."""
    # A terminal or a service manager signals the whole group, and the parent may want to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError), replies:
        try:
            with os.fdopen(int(sys.argv[1]), "r+b") as spool:
                reply = answer(pickle.load(sys.stdin.buffer), spool)
        except ShohinError as error:
            reply = error
        pickle.dump((reply, _joint_peak()), replies)


def _release_library() -> None:
    """Each kernel needs only a part of LLVM's code, and what is dropped is read again."""
    libc = ctypes.CDLL(None)
    with open("/proc/self/maps") as lines:
        spans = [line.split()[0] for line in lines if "llvm" in line.lower() and " r-xp " in line]
    for span in spans:
        start, stop = (int(each, 16) for each in span.split("-"))
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def _texts(spool: IO[bytes]) -> Iterator[str]:
    spool.seek(0)
    with contextlib.suppress(EOFError):
        while True:
            yield pickle.load(spool)


def _compile(processor: Processor, spool: IO[bytes]) -> tuple[bytes, list[int]]:
    from shohin.backend.codegen import linker, llvm

    objects = []
    for number, text in enumerate(_texts(spool)):
        if number % 16 == 0:
            _release_library()
        objects.append(llvm.object_for(text, processor))
    return linker.link(objects)


if __name__ == "__main__":
    serve(_compile)
