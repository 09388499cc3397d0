"""Worker threads. They run generated code alone, and never touch the interpreter."""

from __future__ import annotations

import ctypes
import os
import weakref

import numpy as np

from shohin.errors import InputError, ShohinError
from shohin.runtime import abi, limits, memory
from shohin.runtime.memory import Pages, libc

MOST_THREADS = 256


def thread_count(threads: int | None) -> int:
    """The number asked for or, by default, the cores that this process may use."""
    if threads is None:
        return min(limits.cores(), MOST_THREADS)
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer):
        raise InputError(f"threads must be a whole number, not {threads!r}")
    if not 1 <= threads <= MOST_THREADS:
        raise InputError(f"threads must be from 1 to {MOST_THREADS}, not {threads}")
    return int(threads)


def _stop(shared: Pages, code: Pages, workers: list[ctypes.c_ulong], process: int) -> None:
    """Holding `code` keeps the workers' loop mapped until they have left it."""
    if os.getpid() != process:
        return
    np.asarray(shared).view(np.int64)[abi.POOL_STOP] = 1
    for _ in workers:
        libc.sem_post(ctypes.c_void_p(shared.address + 8 * abi.POOL_SEMAPHORE))
    for worker in workers:
        libc.pthread_join(worker, None)


class Pool:
    def __init__(self, threads: int, code: Pages, worker: int) -> None:
        shared = memory.zeroed(8 * (abi.POOL_THREAD_LINES + threads * abi.LINE))
        self.address = shared.address
        words = np.asarray(shared).view(np.int64)
        words[abi.POOL_THREADS] = threads
        words[abi.POOL_THREAD_LINES + abi.THREAD_NUMBER :: abi.LINE] = range(threads)
        for slot, function in (
            (abi.POOL_SLEEP, libc.sem_wait),
            (abi.POOL_WAKE, libc.sem_post),
            (abi.POOL_YIELD, libc.sched_yield),
            (abi.POOL_ADVISE, libc.madvise),
        ):
            words[slot] = ctypes.cast(function, ctypes.c_void_p).value or 0
        libc.sem_init(ctypes.c_void_p(self.address + 8 * abi.POOL_SEMAPHORE), 0, 0)
        workers: list[ctypes.c_ulong] = []
        weakref.finalize(self, _stop, shared, code, workers, os.getpid()).atexit = False
        for thread in range(1, threads):
            handle, routine = ctypes.c_ulong(), ctypes.c_void_p(code.address + worker)
            line = ctypes.c_void_p(self.address + 8 * (abi.POOL_THREAD_LINES + thread * abi.LINE))
            if error := libc.pthread_create(ctypes.byref(handle), None, routine, line):
                raise ShohinError(f"cannot start {threads} threads: {os.strerror(error)}")
            workers.append(handle)
