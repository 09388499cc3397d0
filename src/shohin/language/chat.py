"""A chat as tokens, by the file's own template. That is a stranger's code, so it has a sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from shohin.errors import InputError, ModelError, ShohinError
from shohin.formats.gguf.container import Container
from shohin.language.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Message = Mapping[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_GUARDS = range(0xFDD0, 0xFDF0)  # Unicode keeps these for a program's own use.


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _checked(messages: object) -> list[Message]:
    """With the content of each as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"expected a list of messages, found {messages!r:.60}")
    checked: list[Message] = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise InputError(
                f'message {number} needs a "role" of {", ".join(_ROLES)}, and is {message!r:.80}'
            )
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list):
            texts: list[Any] = [part.get("text") for part in content if isinstance(part, Mapping)]
            if len(texts) == len(content) and all(isinstance(text, str) for text in texts):
                content = "".join(texts)
        if not isinstance(content, str):
            raise InputError(f'message {number} needs text as its "content", not {content!r:.60}')
        checked.append({**message, "content": content})
    return checked


def _with_each_string(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(_with_each_string(change, list(value.items())))
    if isinstance(value, list | tuple):
        return [_with_each_string(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


class ChatTemplate:
    def __init__(self, file: Container, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer = file.name, tokenizer
        self.source = file.get("tokenizer.chat_template", str, "")

    @cached_property
    def _template(self) -> Template:
        from shohin.language.sandbox import Sandbox

        sandbox = Sandbox()
        sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        sandbox.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
            bos_token=self._tokenizer.spelling(self._tokenizer.start),
            eos_token=self._tokenizer.spelling(self._tokenizer.end),
        )
        return sandbox.compiled(self.source)

    @cached_property
    def _reserved(self) -> re.Pattern[str]:
        """It matches the first character of each reserved token."""
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, self._tokenizer.reserved))}))(?s:.)")

    def _ids(self, messages: list[Message], tools: Any, invites: bool) -> list[int]:
        if not self.source:
            raise InputError(
                f"{self._name} has no chat template, so it takes text (--raw), not messages"
            )
        said = str((messages, tools))
        guard = next((chr(n) for n in _GUARDS if f"\\u{n:x}" not in said), "")
        if not guard:
            raise InputError("the messages hold all of Unicode's noncharacters, so are not text")
        if self._tokenizer.reserved:
            messages, tools = _with_each_string(
                lambda text: self._reserved.sub(rf"\g<0>{guard}", text), [messages, tools]
            )
        try:
            text = self._template.render(
                messages=messages, tools=tools, add_generation_prompt=invites
            )
        except ShohinError:
            raise
        except Exception as error:
            raise ModelError(f"the chat template of {self._name} failed: {error}") from None
        return self._tokenizer.started(self._tokenizer.encode(text, guard=guard))

    def prompt(self, messages: object, tools: Any = None) -> list[int]:
        """The messages, and then the opening of the assistant's answer."""
        return self._ids(_checked(messages), tools, invites=True)

    def sample(self, messages: object, tools: Any = None) -> tuple[list[int], list[range]]:
        """A whole chat, and the places of what the assistant says, each with its end token."""
        checked = _checked(messages)
        ids, spans = self._ids(checked, tools, invites=False), []
        for number, message in enumerate(checked):
            # An opening greeting answers nothing, and templates fail on an empty chat.
            if message["role"] == "assistant" and number:
                start = shared_length(ids, self._ids(checked[:number], tools, invites=True))
                # The turn may be longer or shorter as the last one, so its end token is surer.
                ends = (n + 1 for n in range(start, len(ids)) if ids[n] in self._tokenizer.ends)
                stop = next(ends, None)
                if stop is None:
                    stop = shared_length(ids, self._ids(checked[: number + 1], tools, False))
                spans.append(range(start, stop))
        return ids, spans
