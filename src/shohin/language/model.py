"""Running a language model."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shohin.compiler.bundles import Paging
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Budget
from shohin.errors import InputError, ShohinError
from shohin.formats.gguf.container import Container
from shohin.language.chat import ChatTemplate, Message, shared_length
from shohin.language.opening import open_container
from shohin.language.sampling import Sampler, Stream, Token, whole_number
from shohin.language.tokenizer import Tokenizer
from shohin.model import open_model
from shohin.runtime import cache
from shohin.runtime.memory import resident
from shohin.runtime.paging import is_on_disk
from shohin.sizes import MEBIBYTE, parse_size
from shohin.specs import Array, Loading

__all__ = ["Generation", "LanguageModel", "Token"]

Ending = Literal["end", "stop", "max_tokens", "context"]
_USUAL_CONTEXT, _LEAST_CONTEXT = 8192, 256
_INTERPRETER = 48 * MEBIBYTE  # Roughly, with NumPy and Jinja.
_HEADROOM = 4 * MEBIBYTE  # For a row of logits, sampling from it, and the words seen lately.
_CHUNK = 256  # Tokens that are read at once: enough to pay for decoding the weights.
_PADDED_CHUNK = 64  # Under a budget, each length would be a program of its own.
_LOGIT_ROWS = 32  # Computed at once, when all are wanted: 19 MiB for the largest vocabularies.


def _context_within(file: Container, total: int | None) -> int:
    """A power of two whose keys and values leave most of the budget to the weights."""
    if total is None:
        return _USUAL_CONTEXT
    tensors = file.tensors.items()
    each = 4 * sum(tensor.shape[0] for name, tensor in tensors if name.endswith("attn_k.weight"))
    fitting = (total - _INTERPRETER) // 3 // max(each, 1)
    return 1 << max(fitting, _LEAST_CONTEXT).bit_length() - 1


class Generation(Iterator[Token]):
    """Tokens as they are written. Once they run out, `ended` says why."""

    def __init__(self, tokens: Iterator[Token | Ending], prompt: Sequence[int]) -> None:
        self._tokens = tokens
        self.prompt = tuple(prompt)
        self.ended: Ending | None = None

    def __next__(self) -> Token:
        following = next(self._tokens)
        if isinstance(following, Token):
            return following
        self.ended = following
        raise StopIteration


class LanguageModel:
    """A GGUF file, with its tokenizer and chat template. Calls from several threads take turns.

    It keeps the keys and values of the tokens that it read last, and reads only what differs.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        threads: int | None = None,
        context: int | None = None,
        adapter: str | os.PathLike[str] | None = None,
        memory: str | int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"expected the path of a GGUF file, found {type(model).__name__}")
        self._file = file = open_container(Path(model))
        self._has_text = "tokenizer.ggml.tokens" in file.metadata  # Else it only continues ids.
        trained = file.get(f"{file.get('general.architecture', str)}.context_length", int, 0)
        total = None if memory is None else parse_size(memory)
        if context is None:
            context = max(min(trained, _USUAL_CONTEXT, _context_within(file, total)), 1)
        self._context = whole_number("context", context, 1)
        self._is_budgeted = total is not None
        loading = Loading(
            context=self._context + _PADDED_CHUNK * self._is_budgeted,
            adapter=None if adapter is None else Path(adapter).absolute(),
        )
        handle = ModelHandle(model, loading, isolated=True if total else None)
        self._model = open_model(handle, threads, self._budget(total) if total else None)
        if self._context > trained:
            logging.getLogger("shohin").warning(
                f"the context is {self._context} tokens, and the model was made for {trained}"
            )
        *_, size = self._model.outputs[0].shape or ()
        assert isinstance(size, int)
        self._vocabulary = size
        self._read: list[int] = []  # What the cache holds.
        self._lock = threading.Lock()

    def _budget(self, total: int) -> Budget:
        """What text takes is measured once it has been used."""
        with contextlib.suppress(ShohinError):  # They are raised again when they matter.
            self._tokenizer.encode("a")
            self._template.prompt([{"role": "user", "content": "a"}])
        Sampler(1, 1, 1, 0)
        pageable = Paging.FROZEN if all(map(is_on_disk, cache.shelves())) else Paging.NOTHING
        return Budget(total, resident() + _HEADROOM, pageable=pageable, slack=MEBIBYTE)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._context

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._file)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._file, self._tokenizer)

    def tokenize(self, text: str, special: bool = True) -> list[int]:
        """It adds no special tokens. Without `special`, those that `text` spells stay text."""
        if not isinstance(text, str):
            raise InputError(f"expected text, found {type(text).__name__}")
        return self._tokenizer.encode(text, special)

    def detokenize(self, ids: Sequence[int] | Array) -> str:
        return self._tokenizer.decode(self._checked(ids))

    def logits(self, ids: Sequence[int] | Array) -> Array:
        """A row of float32 for each id: the scores of the token that follows it."""
        tokens = self._checked(ids)
        self._require_room(len(tokens), "the ids")
        rows = np.empty((len(tokens), self._vocabulary), np.float32)
        with self._lock:
            self._read.clear()
            for start in range(0, len(tokens), _LOGIT_ROWS):
                part = slice(start, start + _LOGIT_ROWS)
                rows[part] = self._feed(tokens[part], True)
        return rows

    def generate(
        self,
        prompt: str | Sequence[int] | Array | Sequence[Message],
        max_tokens: int | None = 256,
        temperature: float = 0.8,
        top_k: int | None = 40,
        top_p: float = 0.95,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        ignore_end: bool = False,
    ) -> Generation:
        """Continue a text or some ids, or answer a list of chat messages."""
        sampler, stream = Sampler(temperature, top_k, top_p, seed), Stream(stop)
        most = self._context if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        first: Any = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
        if is_chat := hasattr(first, "keys"):
            ids = self._checked(self._template.prompt(prompt))
        elif isinstance(prompt, str):
            ids = self._checked(self._tokenizer.started(self.tokenize(prompt)))
        else:
            ids = self._checked(prompt)
        if not ids:
            raise InputError("the prompt is empty")
        self._require_room(len(ids) + 1, "the prompt and one more token")
        ends = self._tokenizer.ends if self._has_text and not ignore_end else frozenset()
        return Generation(self._write(ids, most, sampler, stream, ends, is_chat), ids)

    def _write(
        self,
        ids: list[int],
        most: int,
        sampler: Sampler,
        stream: Stream,
        ends: frozenset[int | None],
        opens_text: bool,
    ) -> Iterator[Token | Ending]:
        ending: Ending = "max_tokens"
        for count in range(most):
            if len(ids) == self._context:
                ending = "context"
                logging.getLogger("shohin").warning(
                    f"the answer stops here, since the context of {self._context} tokens is full"
                )
                break
            if (token := sampler.choose(self._scores_after(ids))) in ends:
                ending = "end"
                break
            ids.append(token)
            contents = self._tokenizer.bytes_of(token) if self._has_text else b""
            opens = opens_text and not count
            yield from stream.add(token, self._tokenizer.opening(contents) if opens else contents)
            if stream.stopped:
                ending = "stop"
                break
        yield from stream.held
        yield ending

    def _scores_after(self, ids: list[int]) -> Array:
        with self._lock:
            # Another generation may have taken a turn, so this is asked for every token.
            if self._read != (known := ids[:-1]):
                del self._read[shared_length(self._read, known) :]
            size = _PADDED_CHUNK if self._is_budgeted else _CHUNK
            for start in range(len(self._read), len(ids), size):
                logits = self._feed(ids[start : start + size], False)
        return np.asarray(logits[0])

    def _feed(self, tokens: list[int], all_rows: bool) -> Array:
        """Add tokens to the cache, and give the logits of them all or of the last."""
        size = len(tokens)
        if self._is_budgeted and size > 1:
            size = _PADDED_CHUNK
        ids = np.zeros((1, size), np.int64)
        ids[0, : len(tokens)] = tokens
        wanted = np.arange(min(size, _LOGIT_ROWS)) if all_rows else np.array([len(tokens) - 1])
        inputs = {"ids": ids, "position": np.array(len(self._read)), "wanted": wanted}
        logits = self._model.run(inputs)["logits"]
        self._read += tokens
        return np.asarray(logits[0, : len(tokens)])

    def _checked(self, ids: object) -> list[int]:
        try:
            array = np.asarray(ids)
        except ValueError:
            array = np.empty(())
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(f"expected a list of token ids, found {ids!r:.80}")
        if (outside := array[(array < 0) | (array >= self._vocabulary)]).size:
            raise InputError(f"{outside[0]} is no token: ids go from 0 to {self._vocabulary - 1}")
        return [int(each) for each in array.tolist()]

    def _require_room(self, count: int, what: str) -> None:
        if count > self._context:
            raise InputError(
                f"{what} take {count} tokens, and the context holds {self._context}: "
                "shorten them, or load the model with a larger context"
            )
