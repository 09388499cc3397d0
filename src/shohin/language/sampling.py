"""Choosing the next token, and turning tokens into text as they come."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from shohin.errors import InputError, ModelError
from shohin.language.tokenizer import text_decoder
from shohin.specs import Array


@dataclass(frozen=True)
class Token:
    """One generated token. `text` is the characters that it completes, which may be none."""

    id: int
    text: str


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)


def _is_within(value: object, most: float) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= most


class Sampler:
    """In llama.cpp's order: `top_k`, then `top_p`, and only then the temperature."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not _is_within(temperature, sys.float_info.max):
            raise InputError(f"temperature must be a number from 0, not {temperature!r}")
        if not _is_within(top_p, 1):
            raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
        seed = None if seed is None else whole_number("seed", seed, 0)
        self._random = np.random.default_rng(seed) if temperature else None

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError("the model's logits are not numbers: its weights may be damaged")
        if self._random is None:
            return best
        count = min(self._top_k or len(logits), len(logits))
        tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
        gaps = logits[tokens].astype(np.float64) - logits[best]
        totals = np.exp(gaps).cumsum()
        kept = np.searchsorted(totals, self._top_p * totals[-1]) + 1 if self._top_p < 1 else count
        with np.errstate(over="ignore"):
            totals = np.exp(gaps[:kept] / self._temperature).cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1])])


class Stream:
    """Lets tokens through once their text cannot be the start of a stop string."""

    def __init__(self, stop: str | Sequence[str] | None) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) and each for each in self._stops):
            raise InputError(f"stop must be strings that are not empty, not {stop!r}")
        self._decoder = text_decoder()
        self.held: list[Token] = []
        self.stopped = False

    def add(self, token: int, contents: bytes) -> list[Token]:
        self.held.append(Token(token, self._decoder.decode(contents)))
        text = "".join(each.text for each in self.held)
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        doubtful = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stops))
        clear = min(found) if found else next(doubtful, len(text))
        passed = []
        while self.held and len(self.held[0].text) <= clear:
            clear -= len(self.held[0].text)
            passed.append(self.held.pop(0))
        if self.stopped:
            passed += [Token(self.held[0].id, self.held[0].text[:clear])] if clear else []
            self.held = []
        return passed
