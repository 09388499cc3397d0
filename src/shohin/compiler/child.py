"""The compiler in a process of its own, whose memory goes back to the system when it ends.

Both ends of the pipes are ours, so pickle carries the requests.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

from shohin.compiler.identity import ModelHandle
from shohin.compiler.requests import Request
from shohin.errors import ShohinError
from shohin.runtime.cache import cache_folder
from shohin.runtime.memory import peak_resident


class Child:
    def __init__(self, handle: ModelHandle, at_path: bool) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).parents[2]), *filter(None, sys.path)]
            ),
            "SHOHIN_CACHE": str(cache_folder().parent),
            "MALLOC_MMAP_THRESHOLD_": "262144",  # Freed arrays then go straight back to the system.
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        size = 0 if at_path else len(handle.contents)
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((handle.path, at_path, size), self._requests)
            self._requests.writelines(handle.pieces() if size else ())

    def ask(self, request: Request) -> tuple[bytes, int]:
        """The encoded answer, and the child's peak memory so far."""
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            reply: tuple[bytes, int] | ShohinError = pickle.load(self._answers)
        except (BrokenPipeError, EOFError):
            status = self._process.wait()
            hint = ", probably for lack of memory" if status == -signal.SIGKILL else ""
            raise ShohinError(f"the compiler's process ended with status {status}{hint}") from None
        if isinstance(reply, ShohinError):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()


def _serve() -> None:
    from shohin.compiler.client import encode
    from shohin.compiler.service import Service

    # A terminal or a service manager signals the whole group, and the parent may want to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        path, at_path, size = pickle.load(requests)
        contents = ModelHandle(path).contents if at_path else memoryview(requests.read(size))
        service = Service(contents, path)
        while True:
            request = pickle.load(requests)
            try:
                pickle.dump((encode(service.answer(request)), peak_resident()), answers)
            except ShohinError as error:
                pickle.dump(error, answers)
            answers.flush()
            gc.collect()  # Graphs are cycles, and the next request should not stand beside these.


if __name__ == "__main__":
    _serve()
