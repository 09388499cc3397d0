"""Chats, completions and text as samples: ids, each with the token that should follow it."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from shohin.errors import InputError
from shohin.formats.gguf.container import Container
from shohin.formats.strangers import failed_download
from shohin.language.chat import ChatTemplate, shared_length
from shohin.language.tokenizer import Tokenizer
from shohin.text import read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".md")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_FORMS = 'an object with "messages", with "prompt" and "completion", or with "text"'
_PIECE_CHARACTERS = 1 << 14  # Of a text file that are tokenised together.


@dataclass(frozen=True)
class Sample:
    place: str  # For people, such as "chats.jsonl, line 3".
    tokens: list[int]  # All but the last are read.
    learnt: list[range]  # The places of those that the model should predict.


class Reader:
    def __init__(self, file: Container, longest: int, window: int) -> None:
        """No sample has more than `longest` ids, and a text file is cut into `window`s."""
        self._tokenizer = Tokenizer(file)
        self._template = ChatTemplate(file, self._tokenizer)
        self._longest, self._window = longest, window
        self._end = [] if self._tokenizer.end is None else [self._tokenizer.end]
        self._cut: list[str] = []

    def samples(self, data: Any) -> Iterator[Sample]:
        if isinstance(data, str | os.PathLike):
            for path in _files(Path(data)):
                yield from self._file(path)
        else:
            records = ({"text": each} if isinstance(each, str) else each for each in data)
            yield from self._records((f"sample {n}", each) for n, each in enumerate(records))
        if self._cut:
            logging.getLogger("shohin").warning(
                f"{len(self._cut)} text(s) of more than {self._longest} tokens became several "
                f"samples each, the first at {self._cut[0]}"
            )
            self._cut = []

    def _file(self, path: Path) -> Iterator[Sample]:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            raise InputError(f"{path} is a table: expected plain text, or on each line {_FORMS}")
        try:
            first = next((line.strip() for line in read_lines(path) if line.strip()), "")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        is_json = path.suffix.lower() in _JSON_SUFFIXES or first.startswith('{"')
        if is_json and (kind := failed_download(first.encode())):
            raise InputError(f"{path} is {kind}")
        if is_json:
            return self._records(_json_records(path, first))
        return self._windows(str(path), self._file_tokens(path) if first else (), self._window)

    def _file_tokens(self, path: Path) -> Iterator[int]:
        piece, continues = "", False
        for line in (line.replace("\r\n", "\n") for line in read_lines(path)):
            # No word runs from a line's end into a letter, so cutting there changes no token.
            if len(piece) > _PIECE_CHARACTERS and (line[0].isalpha() or len(piece) > 1 << 20):
                yield from self._encoded(piece, continues)
                piece, continues = "", True
            piece += line
        yield from chain(self._encoded(piece, continues), self._end)

    def _encoded(self, text: str, continues: bool = False) -> list[int]:
        ids = self._tokenizer.encode(text, continues=continues)
        return ids if continues else self._tokenizer.started(ids)

    def _windows(self, name: str, tokens: Iterable[int], size: int) -> Iterator[Sample]:
        """They overlap by one token, so that each is predicted once."""
        window: list[int] = []
        start = 0
        for token in chain(tokens, [None]):
            if len(window) > size or (token is None and len(window) > 1):
                place = f"{name}, from token {start}" if start else name
                yield Sample(place, window, [range(1, len(window))])
                window, start = window[-1:], start + size
            if token is not None:
                window.append(token)

    def _records(self, records: Iterable[tuple[str, Any]]) -> Iterator[Sample]:
        for place, record in records:
            try:
                tokens, learnt = self._tokens(record)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if learnt is None:
                self._cut += [place] if len(tokens) > self._longest + 1 else []
                yield from self._windows(place, tokens, self._longest)
                continue
            if not (learnt := [span for span in learnt if span]):
                raise InputError(f"{place}: the assistant answers nothing, so there is no loss")
            if (count := learnt[-1].stop) > self._longest + 1:
                raise InputError(
                    f"{place}: it has {count} tokens, and a sample may have {self._longest}; "
                    "shorten it or leave it out"
                )
            yield Sample(place, tokens[:count], learnt)

    def _tokens(self, record: Any) -> tuple[list[int], list[range] | None]:
        """With the places of those that are learnt, or None for all."""
        if not isinstance(record, Mapping):
            raise InputError(f"expected {_FORMS}, found {record!r:.60}")
        messages, prompt, completion, text = map(
            record.get, ("messages", "prompt", "completion", "text")
        )
        if messages is not None:
            return self._template.sample(messages, record.get("tools"))
        if isinstance(prompt, list) and isinstance(completion, list):
            tokens, spans = self._template.sample(prompt + completion, record.get("tools"))
            start = shared_length(tokens, self._template.prompt(prompt, record.get("tools")))
            return tokens, [span for span in spans if span.stop > start]
        if prompt is not None and completion is not None:
            if not (isinstance(prompt, str) and isinstance(completion, str)) or not completion:
                raise InputError('"prompt" and "completion" must be text, or lists of messages')
            # Apart, since that is how the prompt will be read when the model is used.
            asked = self._encoded(prompt)
            tokens = self._ended(asked + self._encoded(completion, continues=bool(prompt)))
            return tokens, [range(max(len(asked), 1), len(tokens))]
        if text is None:
            raise InputError(f"expected {_FORMS}, found the keys {list(record)!r:.80}")
        if not isinstance(text, str) or not text.strip():
            raise InputError(f'"text" must be text that is not empty, not {text!r:.60}')
        return self._ended(self._encoded(text)), None

    def _ended(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[-1:] == self._end else tokens + self._end


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (each for each in path.rglob("[!.]*") if "/." not in f"/{each.relative_to(path)}")
    files = sorted(each for each in visible if each.is_file())
    known = [each for each in files if each.suffix.lower() in _JSON_SUFFIXES + _TEXT_SUFFIXES]
    if not known:
        raise InputError(f"{path} has no .jsonl, .json, .txt or .md files")
    if others := [each for each in files if each not in known]:
        logging.getLogger("shohin").warning(
            f"left out {len(others)} file(s) that are not named as text, such as {others[0]}"
        )
    return known


def _json_records(path: Path, first: str) -> Iterator[tuple[str, Any]]:
    """JSON lines, or one list of records over any number of lines."""

    def parsed(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {line + error.lineno - 1}: this is not JSON: "
                f"{error.msg.lower().removesuffix(' at')} at column {error.colno}"
            ) from None

    if first.startswith("[") and (path.suffix.lower() == ".json" or not first.endswith("]")):
        records = parsed("".join(read_lines(path)), 1)
        return ((f"{path}, record {number}", each) for number, each in enumerate(records, 1))
    lines = ((n, line.strip("\ufeff \t\r\n")) for n, line in enumerate(read_lines(path), 1))
    return ((f"{path}, line {number}", parsed(line, number)) for number, line in lines if line)
