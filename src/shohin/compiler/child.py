"""The compiler in processes of its own, whose memory goes back to the system when they end.

Under a budget there are two, one after the other. The first reads, plans and writes each kernel's
text to a file. The second is LLVM, with neither NumPy nor weights. Both ends of the pipes are ours,
so pickle carries the job.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from shohin.backend.codegen import batch
from shohin.backend.codegen.processors import processor_of
from shohin.backend.codegen.target import Target
from shohin.compiler import entries
from shohin.compiler.bundles import Bundle
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Budget, Job
from shohin.errors import ShohinError
from shohin.runtime import cache
from shohin.runtime.program import Code, Image


def _ask(module: str, question: Any, contents: Iterable[memoryview], spool: IO[bytes]) -> Any:
    """Run one child to its end. Gives its reply, and the peak memory of both processes."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)]),
        "MALLOC_MMAP_THRESHOLD_": "131072",  # Freed arrays then go straight back to the system.
        "OPENBLAS_NUM_THREADS": "1",
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(spool.fileno())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        pass_fds=[spool.fileno()],
    ) as process:
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                pickle.dump(question, process.stdin)
                process.stdin.writelines(contents)
            reply, peak = pickle.load(process.stdout)
        except EOFError:
            status = process.wait()
            hint = ", probably for lack of memory" if status == -signal.SIGKILL else ""
            raise ShohinError(f"the compiler's process ended with status {status}{hint}") from None
        finally:
            process.kill()
    if isinstance(reply, ShohinError):
        raise reply
    return reply, peak


def answer_in_children(
    model: ModelHandle, at_path: bool, job: Job[Any], target: Target, budget: Budget | None
) -> tuple[Any, int]:
    """The answer, and the most memory that this process and a child held together."""
    shelf = cache.cache_folder()
    with tempfile.TemporaryFile(dir=shelf) as spool:
        question = (
            model.path,
            at_path,
            model.loading,
            repr(model.identity[0]),
            shelf,
            job,
            target,
            budget,
        )
        entry, peak = _ask(__name__, question, () if at_path else model.pieces(), spool)
        image, starts = b"", []
        if os.fstat(spool.fileno()).st_size:
            (image, starts), second_peak = _ask(batch.__name__, processor_of(target), (), spool)
            peak = max(peak, second_peak)
    try:
        answer = entries.decode(entry, shelf)
    except entries.MissingWeights:
        raise ShohinError(f"cannot keep the packed weights in {shelf}: is it full?") from None
    if image:
        assert isinstance(answer, Bundle)
        shared = Image(image)
        programs = {
            name: replace(each, code=Code(shared, [starts[n] for n in each.code.entries]))
            for name, each in answer.programs.items()
        }
        answer = replace(answer, programs=programs)
    return answer, peak


def _answer(question: Any, spool: IO[bytes]) -> bytes:
    from shohin.compiler.assembly import Spooler, generate
    from shohin.compiler.building import Builder
    from shohin.formats.files import ModelFile, map_file

    path, at_path, loading, identity, shelf, job, target, budget = question
    if not at_path:
        contents = memoryview(sys.stdin.buffer.read())
    else:
        contents = memoryview(b"") if path.is_dir() else map_file(path).contents
    with cache.using_only(shelf):
        builder = Builder(
            ModelFile(contents, path, loading),
            Spooler(spool) if budget else generate,
            identity=identity,
        )
        return entries.encode(builder.answer(job, target, budget))


if __name__ == "__main__":
    batch.serve(_answer)
