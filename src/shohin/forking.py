"""Makes a fork wait for work that another thread cannot be taken away from.

A process that forked in the middle of an import or a compile would find it half done, with its
locks held for good.
"""

from __future__ import annotations

# These two take locks of their own before a fork, which a compile needs to finish. The handlers
# that were registered last run first, so theirs must be there before ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def no_fork() -> Iterator[None]:
    """Threads take turns here."""
    with _lock:
        yield


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_in_child,
)
