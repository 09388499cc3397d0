"""A GGUF file's own tokenizer, which gives llama.cpp's tokens."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from shohin.errors import InputError, UnsupportedError
from shohin.formats.gguf.container import Container, Strings
from shohin.language.merging import Index, merged
from shohin.language.words import WORDS, Words
from shohin.specs import Array

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6  # The types of tokens.
_SPACE = "\u2581"  # SentencePiece's.
# These end a turn whatever the file's metadata says, which often names only one of them.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("</s>", "<end_of_turn>", "<eos>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
# A byte-level vocabulary spells each byte as a printable character.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_SPELLING = dict(zip(sorted(set(range(256)) - set(_PRINTABLE)), range(256, 324), strict=True))
_MEANING = {character: byte for byte, character in _SPELLING.items()}
_KEPT_WORDS = 4096


def text_decoder() -> codecs.IncrementalDecoder:
    """It holds back the bytes of an unfinished character."""
    return codecs.getincrementaldecoder("utf-8")("replace")


class Tokenizer:
    def __init__(self, file: Container) -> None:
        self._file = file
        model = file.get("tokenizer.ggml.model", str)
        if model not in ("gpt2", "llama"):
            raise UnsupportedError(
                f"{file.name} has a tokenizer of the kind {model!r}; Shohin has gpt2 and llama"
            )
        self._tokens = file.get("tokenizer.ggml.tokens", Strings)
        self._ids = Index(self._tokens)
        self.size = len(self._tokens)
        self._types = self._for_each_token("token_type", _NORMAL).astype(np.int8)
        self._words: Words | None = None
        if model == "gpt2":
            self._words = self._family()
            self._merges = Index(file.get("tokenizer.ggml.merges", Strings))
            self._word_ids = lru_cache(_KEPT_WORDS)(self._by_merges)
        else:
            self._scores = self._for_each_token("scores", 0)
        sentencepiece = self._words is None
        self._adds_space = sentencepiece and file.get("tokenizer.ggml.add_space_prefix", bool, True)
        self.start = self._named("bos", 1 if sentencepiece else None)
        self.end = self._named("eos", 2 if sentencepiece else None)
        starts = self._words is None or self._words.starts
        self._starts = file.get("tokenizer.ggml.add_bos_token", bool, starts)
        spelled = {self._ids.find(name.encode()) for name in _ENDS}
        self._types[[token for token in spelled if token is not None]] = _CONTROL
        self.ends = frozenset({self.end, self._named("eot"), self._named("eom"), *spelled} - {None})
        special = np.flatnonzero(np.isin(self._types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
        special.sort(key=lambda token: -len(self._tokens[token]))
        self._special = {self.spelling(token): token for token in special if self._tokens[token]}
        # What only a template or a raw prompt may say, and never a person in a chat.
        self.reserved = [s for s, n in self._special.items() if self._types[n] != _USER_DEFINED]

    def _for_each_token(self, key: str, default: int) -> Array:
        filled = np.broadcast_to(default, self.size)
        found: Array = self._file.get(f"tokenizer.ggml.{key}", np.ndarray, filled)
        if len(found) < self.size:
            raise self._file.damaged(f"it has {self.size} tokens, and {len(found)} in {key}")
        return found[: self.size]

    def _named(self, role: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        token = self._file.get(key, int) if key in self._file.metadata else default
        return token if token is not None and 0 <= token < self.size else None

    def _family(self) -> Words:
        name = self._file.get("tokenizer.ggml.pre", str, "")
        if not name:
            logging.getLogger("shohin").warning(
                f"{self._file.name} does not say how its tokenizer splits words, so its tokens are "
                "a guess, as they are in llama.cpp; convert the model again"
            )
        elif name not in WORDS:
            raise UnsupportedError(
                f"{self._file.name} splits words as {name!r} does, which Shohin does not know"
            )
        return WORDS[name or "default"]

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self._tokens[token].decode(errors="replace")

    def started(self, ids: list[int]) -> list[int]:
        """With the start token first, if the model expects one."""
        lacks = self._starts and ids[:1] != [self.start]
        return [self.start, *ids] if lacks and self.start is not None else ids

    def encode(
        self, text: str, special: bool = True, guard: str = "", continues: bool = False
    ) -> list[int]:
        """Without `special`, reserved tokens are read as plain text.

        `guard` is a character that is left out, and keeps what it interrupts from being special.
        A text that `continues` another gains no space at its start.
        """
        parts: list[str | int] = [text]
        for spelling, token in self._special.items():
            if spelling in text and (special or self._types[token] == _USER_DEFINED):
                parts = [piece for part in parts for piece in _cut(part, spelling, token)]
        ids: list[int] = []
        try:
            for number, part in enumerate(parts):
                if isinstance(part, int):
                    ids.append(part)
                elif part:
                    space = " " if self._adds_space and (number or not continues) else ""
                    ids += self._plain(space + part.replace(guard, ""))
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise InputError(f"the text has {half!a}, which is only part of a character") from None
        return ids

    def _plain(self, text: str) -> Iterator[int]:
        if self._words is None:
            yield from self._by_scores(text)
            return
        import regex

        words: Iterable[str] = [text]
        for pattern in self._words.patterns:
            words = _split(regex.compile(f"({pattern})"), words)
        for word in words:
            yield from self._word_ids(word)

    def _by_merges(self, word: str) -> list[int]:
        assert self._words is not None
        spelled = word.encode().decode("latin-1").translate(_SPELLING)
        if self._words.whole and (token := self._ids.find(spelled.encode())) is not None:
            return [token]
        pieces = merged(spelled, lambda left, right: self._merges.find(left + b" " + right))
        # A vocabulary may lack a few control characters, which are then left out.
        return [token for token in map(self._ids.find, pieces) if token is not None]

    def _by_scores(self, text: str) -> Iterator[int]:
        def cost(left: bytes, right: bytes) -> float | None:
            token = self._ids.find(left + right)
            return None if token is None else -float(self._scores[token])

        for piece in merged(text.replace(" ", _SPACE), cost):
            found = [self._ids.find(piece)]
            if None in found:
                found = [self._ids.find(b"<0x%02X>" % byte) for byte in piece]
            for token in found:
                if token is None:
                    raise InputError(f"the model has no token for {piece.decode()!r}")
                yield token

    def bytes_of(self, token: int) -> bytes:
        """Nothing for a token that only pads the vocabulary."""
        kind = self._types[token] if token < self.size else None
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            return self._tokens[token]
        if kind == _BYTE:
            if not re.fullmatch("<0x[0-9A-Fa-f]{2}>", spelling := self.spelling(token)):
                raise self._file.damaged(f"token {token} should be a byte, and is {spelling!r}")
            return bytes.fromhex(spelling[3:5])
        if kind != _NORMAL:
            return b""
        if self._words is None:
            return self._tokens[token].replace(_SPACE.encode(), b" ")
        return self.spelling(token).translate(_MEANING).encode("latin-1", "replace")

    def opening(self, first: bytes) -> bytes:
        """The start of a text, without the space that encoding adds there."""
        return first.removeprefix(b" ") if self._adds_space else first

    def decode(self, ids: Iterable[int]) -> str:
        return text_decoder().decode(self.opening(b"".join(map(self.bytes_of, ids))))


def _cut(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    return [piece for text in part.split(spelling) for piece in (token, text)][1:]


def _split(pattern: Any, words: Iterable[str]) -> Iterator[str]:
    return (piece for word in words for piece in pattern.splititer(word) if piece)
