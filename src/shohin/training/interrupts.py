"""Holding back Ctrl-C and SIGTERM until the run has been saved."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class HeldSignals:
    """Notes the first signal, and delivers it to its usual handler on leaving the block.

    A second signal is not held back, so an impatient user can still stop the process.
    """

    def __init__(self, enabled: bool) -> None:
        self.received: int | None = None
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> HeldSignals:
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.received is not None and kind is None:  # An error, such as a failed save, wins.
            signal.raise_signal(self.received)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in list(self._handlers.items()):
            signal.signal(number, handler)
        self._handlers.clear()
