"""Text as a model takes it: token ids, with the mask and the types that go with them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shohin import text
from shohin.data.disk import Spool
from shohin.data.extras import extra
from shohin.data.foreign import wrong_contents
from shohin.data.inputs import Feed, as_array
from shohin.data.labels import label_text, names_among
from shohin.data.records import Named, Pair, Records
from shohin.errors import InputError, UnsupportedError
from shohin.specs import Array

_log = logging.getLogger("shohin")
_LONG, _MOSTLY_PADDING = 64, 5  # In tokens, and in times the mean length.
_MOST_TOKENS = 512  # Unless the tokenizer or the model says: most encoders have no more positions.
_LENGTH_STEP = 8  # Lengths are rounded up to this, so that similar data shares a program.
_PROBES = 32
_ROLES = {
    "mask": "mask",
    "type|segment": "types",
    "position": "positions",
    "ids|token|input": "ids",
}


def read_tokenizer(option: str | os.PathLike[str]) -> str:
    """The definition in a tokenizer.json, or in a folder that holds one."""
    if not isinstance(option, str | os.PathLike):
        raise InputError(
            f"tokenizer is a {type(option).__name__}; expected a tokenizer.json's path"
        )
    path = Path(option, "tokenizer.json") if Path(option).is_dir() else Path(option)
    try:
        definition = text.decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {path}: {error.strerror}") from None
    if not re.search(r'"model"\s*:\s*\{', definition):
        cause = wrong_contents(path) or "give the model's file of that name"
        raise InputError(f"{path} is not a tokenizer.json: {cause}")
    return re.sub(r"\n\s*", "", definition)  # A line never ends within a JSON string.


@dataclass(frozen=True)
class Tokens:
    rows: Array  # The ids, their types, and for each the word that it starts, or else -1.
    words: list[str]  # Those that start at a token, in order.
    cut: bool


class Tokenizer:
    """Fills a model's inputs, which it knows by their names."""

    def __init__(self, definition: str, feeds: Sequence[Feed], length: int | None = None) -> None:
        """`length` is what a model was trained with, if it has no mask to hide the padding."""
        self.definition = definition
        self._roles = [_role(feed.spec.name) if len(feeds) > 1 else "ids" for feed in feeds]
        flat = all(feed.extents is None or len(feed.extents) == 1 for feed in feeds)
        if not flat or "" in self._roles or self._roles.count("ids") != 1:
            raise InputError(
                "a tokenizer feeds inputs of [batch, tokens] that are named like input_ids, "
                "attention_mask, token_type_ids and position_ids, but the model takes "
                + ", ".join(str(feed.spec) for feed in feeds)
            )
        self.masked = "mask" in self._roles
        self.length = next((feed.width for feed in feeds if feed.width), length)
        self._library: Any = None
        self._padding, self._pads_left = 0, False

    def release(self) -> None:
        """A vocabulary takes 10 MiB or more, which training can use once the text is read."""
        self._library = None

    def encode(self, sample: Any) -> Tokens:
        """A sentence, the path of one, a Pair of them, or a list of words."""
        if isinstance(sample, Path):
            sample = "".join(text.read_lines(sample))
        library = self._library or self._load()
        if isinstance(sample, Pair):
            found = library.encode(*sample)
        elif isinstance(sample, str):
            found = library.encode(sample)
        elif _is_words(sample):
            found = library.encode(list(sample), is_pretokenized=True)
        else:
            raise InputError(f"expected text or a list of words, found {type(sample).__name__}")
        words = [-1 if word is None else word for word in found.word_ids]
        starts = [
            -1 if now == last else now for last, now in zip([-1, *words], words, strict=False)
        ]
        begun = [word for word in starts if word >= 0]
        if isinstance(sample, str):
            spellings = [sample[slice(*found.word_to_chars(word))] for word in begun]
        else:
            spellings = (
                [""] * len(begun) if isinstance(sample, Pair) else [sample[n] for n in begun]
            )
        rows = np.array([found.ids, found.type_ids, starts], np.int32)
        return Tokens(rows, spellings, bool(found.overflowing))

    def padded(self, row: Array, length: int, filler: int) -> Array:
        whole = np.full(length, filler, np.int64)
        start = length - len(row) if self._pads_left else 0
        whole[start : start + len(row)] = row
        return whole

    def inputs(self, rows: Array, length: int) -> list[Array]:
        ids, types, _ = rows
        count = np.arange(len(ids))
        forms = {
            "ids": (ids, self._padding),
            "types": (types, 0),
            "mask": (count >= 0, 0),
            "positions": (count, 0),
        }
        return [self.padded(forms[role][0], length, forms[role][1]) for role in self._roles]

    def _load(self) -> Any:
        tokenizers = extra("tokenizers", "text")
        if not tokenizers.__version__.startswith("0."):
            raise UnsupportedError(
                f"tokenizers {tokenizers.__version__} does not say which word a token came from: "
                "pip install 'shohin[text]' gets a version that does"
            )
        try:
            library = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"the tokenizer cannot be read: {error}") from None
        known = (library.token_to_id(token) for token in ("[PAD]", "<pad>", "<|pad|>"))
        padding = library.padding or {"pad_id": next(filter(None, known), 0), "direction": "right"}
        self._padding, self._pads_left = padding["pad_id"], padding["direction"] == "left"
        own = library.truncation or {"max_length": _MOST_TOKENS, "direction": "right"}
        library.no_padding()
        library.enable_truncation(self.length or own["max_length"], direction=own["direction"])
        self._library = library
        return library


class TokenRecords(Records):
    """Text, tokenized once. Every sample is padded to `length`, which may be raised."""

    def __init__(self, texts: Records, tokenizer: Tokenizer) -> None:
        self.name, self.is_table = texts.name, texts.is_table
        self.class_names = texts.class_names
        self._texts, self.tokenizer, self._tokens = texts, tokenizer, Spool()
        self.tagged = _has_a_label_for_each_word(texts)
        longest, cut, total = 1, 0, 0
        tags: set[str] = set()
        for index in range(len(texts)):
            with texts.naming(index):
                (sample,), label = texts.read(index)
                if self.tagged:
                    sample, label = _split(sample), _split(label)
                    if len(sample) != len(label):
                        raise InputError(f"it has {len(sample)} words but {len(label)} labels")
                    tags.update(map(_tag, label))
                tokens = tokenizer.encode(sample)
            self._tokens.append(tokens.rows.tobytes())
            longest, cut = max(longest, tokens.rows.shape[1]), cut + tokens.cut
            total += tokens.rows.shape[1]
        if not tokenizer.length and longest > max(_LONG, _MOSTLY_PADDING * total / len(texts)):
            _log.warning(
                "the texts of %s have %d tokens on average, but each is padded to the longest's "
                "%d; a shorter shape for the inputs cuts the long ones, and trains faster",
                *(self.name, total / len(texts), longest),
            )
        if self.tagged:
            self.class_names = names_among(tags)
        if cut:
            _log.warning(
                "cut %d text(s) of %s to %d tokens; the input's shape sets that limit",
                *(cut, self.name, longest),
            )
        rounded = longest if cut else -(-longest // _LENGTH_STEP) * _LENGTH_STEP
        self.length = tokenizer.length or rounded

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, index: int) -> tuple[list[Any], Any]:
        return self.tokenizer.inputs(self._rows(index), self.length), self.label(index)

    def label(self, index: int) -> Any:
        """A word's label goes to its first token. The others and the padding have none."""
        label = self._texts.label(index)
        if not self.tagged:
            return label
        words = self.tokenizer.padded(self._rows(index)[2], self.length, -1)
        return Named(words, [_tag(each) for each in _split(label)])

    def place(self, index: int) -> str:
        return self._texts.place(index)

    def _rows(self, index: int) -> Array:
        return np.frombuffer(self._tokens[index], np.int32).reshape(3, -1)


def is_text(sample: Any) -> bool:
    return isinstance(sample, str) or _is_words(sample)


def _is_words(sample: Any) -> bool:
    listed = isinstance(sample, list | tuple) or getattr(sample, "ndim", 0) == 1
    return listed and len(sample) > 0 and all(isinstance(word, str) for word in sample)


def _role(name: str) -> str:
    return next((role for words, role in _ROLES.items() if re.search(words, name.lower())), "")


def _split(given: Any) -> list[Any]:
    if isinstance(given, str):
        return given.split()
    return list(given) if isinstance(given, list | tuple) else as_array(given).ravel().tolist()


def _tag(label: Any) -> str:
    return label_text(label) or f"{as_array(label).item():g}"


def _has_a_label_for_each_word(texts: Records) -> bool:
    """Rows of numbers that are all of one length are one-hot rows, whatever the sentences."""
    lengths, matches, words = set(), 0, False
    probes = range(min(len(texts), _PROBES))
    for index in probes:
        (sample,), label = texts.read(index)
        if label is None or isinstance(label, dict) or isinstance(sample, Path | Pair):
            return False
        if not is_text(sample):
            return False
        labels = _split(label)
        lengths.add(len(labels))
        matches += len(labels) == len(_split(sample)) > 1
        words |= isinstance(label, str) or _is_words(label) or not isinstance(sample, str)
    return 2 * matches > len(probes) and (words or len(lengths) > 1)
