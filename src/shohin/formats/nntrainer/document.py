"""The INI syntax. A section keeps its lines, so that an export keeps the user's comments."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shohin.errors import ModelError, UnsupportedError
from shohin.specs import Shape
from shohin.text import decode

# The sections that are not layers.
RESERVED = (
    *("model", "optimizer", "learningratescheduler"),
    *("train_set", "valid_set", "test_set", "dataset"),
)
MAXIMUM_SECTIONS = 100_000  # With those of every INI backbone.
LARGEST_FILE = 2**24
LARGEST_NUMBER = 2**31 - 1
_HEADING = re.compile(r"\[([^\]]*)\]\s*([#;].*)?")
_QUOTED = re.compile("[\"'\u201c\u2018]([^\"'\u201d\u2019]*)[\"'\u201d\u2019]\\s*([#;].*)?")
_WHOLE = re.compile(r"[-+]?[0-9]{1,10}")
_REAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"(?<![^,\s])0,0*[1-9]")  # In a list, 0,01 would pass for 0 and 1.


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(known), 1, 0.7)
    return f"; did you mean {close[0]!r}?" if close else ""


def _is_remark(line: str) -> bool:
    return line.strip()[:1] in ("", "#", ";")


def _value(text: str) -> str:
    quoted = _QUOTED.fullmatch(text.strip())
    return (quoted[1] if quoted else re.split("[#;]", text)[0]).strip()


@dataclass(frozen=True, eq=False)
class Section:
    """Names, keys and words ignore case. A getter with no default requires its key."""

    title: str
    lines: tuple[str, ...]  # From the heading on.
    first_line: int
    file: str = ""  # The backbone's file, if the section comes from one.

    @property
    def name(self) -> str:
        return self.title.lower()

    @cached_property
    def entries(self) -> dict[str, tuple[str, int]]:
        """Each key's value, and its place among `lines`."""
        found: dict[str, tuple[str, int]] = {}
        for index, line in enumerate(self.lines):
            if index == 0 or _is_remark(line):
                continue
            key, equals, rest = line.partition("=")
            key, value = key.strip().lower(), _value(rest)
            if not (key and equals):
                problem = f"expected 'key = value' or '[section]', found {shown(line.strip())}"
            elif not value:
                problem = f"{shown(key)} has no value"
            elif key in found and found[key][0] != value:
                problem = f"{shown(key)} has another value on {self._place(found[key][1])}"
            else:
                found[key] = value, index
                continue
            raise ModelError(f"{self._place(index)}: {problem}")
        return found

    def _place(self, index: int) -> str:
        return f"line {self.first_line + index}" + (f" of {self.file}" if self.file else "")

    def place(self, key: str | None = None) -> str:
        return self._place(self.entries[key][1] if key in self.entries else 0)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def with_value(self, key: str, value: str) -> Section:
        lines = list(self.lines)
        written = f"{key} = " + (f'"{value}"' if re.search(r"[#;\s]", value) else value)
        for index, line in enumerate(lines):
            if index and line.partition("=")[0].strip().lower() == key:
                lines[index] = written
        if key not in self:
            lines.insert(max((index for _, index in self.entries.values()), default=0) + 1, written)
        return replace(self, lines=tuple(lines))

    def allow(self, keys: Collection[str], unlisted: Collection[str] = ()) -> None:
        """Refuse any other key. The message lists `keys`, but not the `unlisted` ones."""
        for key in self.entries:
            if key not in keys and key not in unlisted:
                advice = suggestion(key, keys) or f"; its keys are {', '.join(sorted(keys))}"
                raise ModelError(
                    f"{self.place(key)}: [{self.title}] has no key {shown(key)}{advice}"
                )

    def only(self, key: str, *supported: str) -> None:
        """Refuse a setting that NNTrainer has and Shohin does not."""
        if self.text(key, supported[0]).lower() not in map(str.lower, supported):
            raise UnsupportedError(str(self.wrong(key, f"{supported[0]}, the only one supported")))

    def wrong(self, key: str, expected: str) -> ModelError:
        return ModelError(
            f"{self.place(key)}: {key} is {shown(self.text(key))}, expected {expected}"
        )

    def text(self, key: str, default: str | None = None) -> str:
        if key in self.entries:
            return self.entries[key][0]
        if default is not None:
            return default
        for found in difflib.get_close_matches(key, list(self.entries), 1, 0.75):
            raise ModelError(
                f"{self.place(found)}: [{self.title}] needs the key {key!r}, and has {shown(found)}"
            )
        raise ModelError(f"{self.place()}: [{self.title}] needs the key {key!r}")

    def path(self, key: str) -> str:
        """A file's path. Backslashes separate folders too, as on Windows."""
        return self.text(key).replace("\\", "/")

    def choice(self, key: str, words: Collection[str], default: str | None = None) -> str:
        word = self.text(key, default).lower()
        if word not in words:
            raise self.wrong(key, f"one of {', '.join(words)}{suggestion(word, words)}")
        return word

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, ("true", "false"), str(default)) == "true"

    def items(self, key: str, separator: str = ",") -> list[str]:
        return [_value(item) for item in self.text(key).split(separator)]

    def integers(
        self, key: str, least: int = 1, most: int = LARGEST_NUMBER, separator: str = ","
    ) -> list[int]:
        items = self.items(key, separator)
        if not all(_WHOLE.fullmatch(item) and least <= int(item) <= most for item in items):
            numbers = re.split(r"\s*[,:xX*\u00d7]\s*|\s+", self.text(key).strip("()[] "))
            meant = separator.join(numbers)
            if all(map(str.isdecimal, numbers)) and numbers != items:
                raise self.wrong(key, f"numbers with {separator!r} between them: write {meant}")
            limit = "" if most == LARGEST_NUMBER else f" to {most}"
            joined = f", joined by {separator!r}" if len(items) > 1 else ""
            raise self.wrong(key, f"whole numbers from {least}{limit}{joined}")
        return list(map(int, items))

    def integer(
        self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_NUMBER
    ) -> int:
        if default is not None and key not in self:
            return default
        if "," in self.text(key):
            raise self.wrong(key, "one whole number, with no commas")
        if not _WHOLE.fullmatch(self.text(key)):
            raise self.wrong(key, "one whole number")
        return self.integers(key, least, most)[0]

    def per_axis(self, key: str, count: int, default: int | None = None) -> list[int]:
        numbers = [default] if default and key not in self else self.integers(key)
        if len(numbers) not in (1, count):
            raise self.wrong(key, "one number" if count == 1 else "a height and a width")
        return numbers * (count // len(numbers))

    def numbers(self, key: str, below: float = 1e30) -> list[float]:
        items = self.items(key)
        if _DECIMAL_COMMA.search(self.text(key)):
            raise self.wrong(key, "numbers with a point as their decimal mark")
        if not all(_REAL.fullmatch(item) and 0 <= float(item) < below for item in items):
            raise self.wrong(key, "a number of at least 0" + f" and below {below:g}" * (below <= 1))
        return list(map(float, items))

    def number(self, key: str, default: float | None = None, below: float = 1e30) -> float:
        if default is not None and key not in self:
            return default
        if "," in self.text(key):
            raise self.wrong(key, "one number, with a point as its decimal mark")
        return self.numbers(key, below)[0]

    def shape(self, key: str, size: int | None = None) -> Shape:
        """Channels, height and width. Where the `size` is known, one of them may be -1."""
        # NNTrainer saves -1 as the largest unsigned number.
        signed = re.sub(f"{2**64 - 1}|{2**32 - 1}", "-1", self.text(key))
        keys = self if signed == self.text(key) else self.with_value(key, signed)
        given = keys.integers(key, 1 if size is None else -1, separator=":")
        if len(given) > 4:
            raise self.wrong(key, "channels:height:width")
        shape = (1, 1, *given)[-3:]
        if size is not None:
            rest = math.prod(extent for extent in shape if extent != -1) or 1
            shape = tuple(size // rest if extent == -1 else extent for extent in shape)
            if math.prod(shape) != size or given[-3:].count(-1) > 1:
                raise self.wrong(key, f"a shape of {size} elements")
        return shape


def check_section_count(count: int) -> None:
    if count > MAXIMUM_SECTIONS:
        raise ModelError(f"the model has more than {MAXIMUM_SECTIONS:,} sections")


def parse(contents: memoryview, file: str = "") -> tuple[list[str], list[Section]]:
    """The lines before the first heading, and the sections."""
    if len(contents) > LARGEST_FILE:
        raise ModelError(f"an INI file may have {LARGEST_FILE} bytes, found {len(contents)}")
    text = decode(contents).rstrip("\x1a\r\n")
    check_section_count(sum(1 for _ in re.finditer(r"[\r\n][ \t]*\[", text)))
    lines = re.split(r"\r*\n|\r", text)
    headings = {
        index: match[1].strip()
        for index, line in enumerate(lines)
        if (match := _HEADING.fullmatch(line.strip()))
    }
    bounds = [*headings, len(lines)]
    sections = [
        Section(title, tuple(lines[start:stop]), start + 1, file)
        for (start, title), stop in zip(headings.items(), bounds[1:], strict=True)
    ]
    return _preamble(lines[: bounds[0]], file), sections


def _preamble(lines: Sequence[str], file: str) -> list[str]:
    """Turn plain text above the first heading into comments, but refuse a setting there."""
    for number, line in enumerate(lines, 1):
        if not _is_remark(line) and re.match(r"\s*\w+\s*=", line):
            place = f"line {number}" + (f" of {file}" if file else "")
            raise ModelError(f"{place}: {shown(line.strip())} comes before any [section] heading")
    return [line if _is_remark(line) else f"# {line}" for line in lines]
