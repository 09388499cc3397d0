"""Jinja as chat templates expect it, with limits on how much a template can make it do."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sized
from types import FrameType
from typing import Any

from jinja2 import Template
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_SECONDS = 5  # Of processor time. Real templates take a few milliseconds.
_LARGEST_SIZE = 1 << 24  # Of what a template writes, and of a product or a power's bits.
# Transformers' own tags mark the assistant's words, and write nothing.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class _Limited(Template):
    def render(self, *arguments: Any, **names: Any) -> str:
        deadline = time.thread_time() + _LONGEST_SECONDS

        def watch(frame: FrameType, event: str, argument: object) -> Any:
            if time.thread_time() > deadline:
                raise SecurityError(f"it ran for more than {_LONGEST_SECONDS} seconds")
            return watch if frame.f_code.co_filename == "<template>" else None

        pieces, size, usual = [], 0, sys.gettrace()
        sys.settrace(watch)
        try:
            for piece in self.generate(*arguments, **names):
                pieces.append(piece)
                if (size := size + len(piece)) > _LARGEST_SIZE:
                    raise SecurityError(f"it wrote more than {_LARGEST_SIZE:,} characters")
        finally:
            sys.settrace(usual)
        return "".join(pieces)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "+"])
    template_class = _Limited

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=["jinja2.ext.loopcontrols"],
        )

    def compiled(self, source: str) -> Template:
        def as_condition(found: re.Match[str]) -> str:
            return found[1] + ("endif" if found[2] else "if true") + found[3]

        return self.from_string(_GENERATION.sub(as_condition, source))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        one, other = (len(each) if isinstance(each, Sized) else each for each in (left, right))
        if operator == "**":
            size = abs(other) * int(one).bit_length()
        else:
            size = one + other if operator == "+" else one * other
        if size > _LARGEST_SIZE and (operator != "+" or isinstance(left, Sized)):
            raise SecurityError(f"it makes something too large with {operator}")
        return super().call_binop(context, operator, left, right)
