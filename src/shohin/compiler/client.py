"""Answers requests from the cache and, failing that, by compiling here or in a child process."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shohin.compiler.description import Description
from shohin.compiler.identity import ModelHandle, ModelLike, compiler_identity, file_identity
from shohin.compiler.requests import Answer, Describe, Export, Request
from shohin.errors import ModelError, ShohinError
from shohin.runtime import cache
from shohin.runtime.program import Program

if TYPE_CHECKING:
    from shohin.compiler.child import Child
    from shohin.compiler.service import Service


def encode(answer: Answer) -> bytes:
    sizes = {name: pages.size for name, pages in answer.weights.items()}
    program = answer.program.to_bytes() if answer.program else b""
    return json.dumps([answer.facts, sizes]).encode() + b"\n" + program


def _decode(entry: bytes | None) -> Answer | None:
    if entry is None:
        return None
    header, _, program = entry.partition(b"\n")
    facts, sizes = json.loads(header)
    found = {name: cache.load_weights(name, size) for name, size in sizes.items()}
    weights = {name: pages for name, pages in found.items() if pages}
    if len(weights) < len(sizes):
        return None
    return Answer(facts, Program.from_bytes(program) if program else None, weights)


def _unchanged(companions: dict[str, Any]) -> bool:
    return all(file_identity(path) == identity for path, identity in companions.items())


class Compiler:
    """With `isolated`, this process never pays the compiler's memory. With None, it does so only
    where that is next to nothing: the compiler is already imported, and the model is small."""

    def __init__(
        self, model: ModelLike, isolated: bool | None = False, with_classes: bool = False
    ) -> None:
        self.handle = ModelHandle(model)
        self.peak: int | None = None  # The most memory that a child has held.
        small = len(self.handle.contents) < 1 << 20 and "shohin.compiler.service" in sys.modules
        self._isolated = not small if isolated is None else isolated
        self._service: Service | None = None
        self._child: Child | None = None
        self._busy = 0
        self._companions: dict[str, Any] = {}
        self.first_answer = self.ask(Describe(with_classes))
        self._companions = self.first_answer.facts["companions"]
        self.description = Description(self.handle, self.first_answer.facts)

    def ask(self, request: Request) -> Answer:
        identity = compiler_identity(), self.handle.identity, self._companions, request
        key = cache.digest(repr(identity).encode())
        answer = _decode(cache.load_entry(key))
        if answer and _unchanged(answer.facts.get("companions", {})):
            return answer
        with self.working():
            answer = self._compile(request)
        if not isinstance(request, Export):
            cache.save_entry(key, encode(answer))
            cache.prune()
        return answer

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep one child for several requests. It ends with the outermost of these."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            if not self._busy and self._child:
                child, self._child = self._child, None
                child.close()
            if not self._busy:
                self.handle.release()

    def _compile(self, request: Request) -> Answer:
        at_path = self.handle.is_at_path()
        if not self._isolated:
            from shohin.compiler.service import Service

            if self._service is None:
                self._require_companions()
                self._service = Service(self.handle.contents, self.handle.path)
            return self._service.answer(request)
        from shohin.compiler.child import Child

        if self._child is None:
            self._require_companions()
            self._child = Child(self.handle, at_path)
        entry, peak = self._child.ask(request)
        self.peak = max(self.peak or 0, peak)
        answer = _decode(entry)
        if answer is None:
            raise ShohinError(
                f"cannot keep the packed weights in {cache.cache_folder()}: is it full?"
            )
        return answer

    def _require_companions(self) -> None:
        if not _unchanged(self._companions):
            listed = ", ".join(self._companions)
            raise ModelError(f"{listed} changed since the model was loaded; load it again")


def open_compiler(model: ModelLike, budgeted: bool = False) -> Compiler:
    """One for training. Under a budget, even parsing the model is left to a child process."""
    return Compiler(model, isolated=True if budgeted else None, with_classes=True)


def describe(model: ModelLike, budgeted: bool = False) -> Description:
    return open_compiler(model, budgeted).description
