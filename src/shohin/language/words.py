"""Where each family's tokenizer cuts text into words, by its name in `tokenizer.ggml.pre`."""

from __future__ import annotations

from dataclasses import dataclass

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_ENDINGS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


def _rest(digits: int, after_marks: str = "") -> str:
    return rf"\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|{_SPACES}"


_LLAMA3, _QWEN2 = (rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{_rest(digits)}" for digits in (3, 1))


@dataclass(frozen=True)
class Words:
    patterns: tuple[str, ...]  # Each cuts what the one before left. Text between matches stays.
    whole: bool = False  # A word that is a token needs no merges.
    starts: bool = False  # Texts begin with the start token, unless the file says otherwise.


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 mellum": Words((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Words((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Words((_LLAMA3,), True, True),
    "dbrx smaug-bpe chatglm-bpe": Words((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo": Words((_QWEN2,)),
    "tekken pixtral": Words((f"{_CASED}|{_rest(1, '/')}",), True, True),
    "gpt-4o llama4": Words((f"{_CASED}{_ENDINGS}?|{_rest(3, '/')}",)),
    "deepseek-coder": Words(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
    "falcon": Words((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
WORDS = {name: words for names, words in _FAMILIES.items() for name in names.split()}
