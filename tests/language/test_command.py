"""`shohin generate`, with a model that says what the test wants."""

import json

import pytest
from click.testing import CliRunner

from shohin.cli import main
from shohin.language.model import LanguageModel
from shohin.language.sampling import Sampler


@pytest.fixture
def generate(tiny, language, monkeypatch):
    """Gives what was printed, and the prompts that the model saw."""

    def run(says, *arguments, typed=None, status=0):
        tokens, prompts, usual = iter(language.tokenize(says)), [], LanguageModel.generate

        def noting(self, *given, **options):
            answer = usual(self, *given, **options)
            prompts.append(language.detokenize(answer.prompt))
            return answer

        monkeypatch.setattr(Sampler, "choose", lambda *_: next(tokens))
        monkeypatch.setattr(LanguageModel, "generate", noting)
        command = ["generate", str(tiny), *arguments, "--threads", "1"]
        result = CliRunner().invoke(main, command, input=typed, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output, prompts

    return run


def test_a_chat_remembers_its_turns(generate):
    printed, prompts = generate("a<|im_end|>b<|im_end|>", "--system", "s", typed="one\n\ntwo\n")
    turns = ["system\ns", "user\none", "assistant\na", "user\ntwo"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert (printed, prompts[1]) == ("a\nb\n", f"{expected}<|im_start|>assistant\n")


def test_raw_text_may_come_from_standard_input(generate):
    assert generate(" sat. Then", "--raw", "--stop", ".", typed="the cat") == (
        " sat\n",
        ["the cat"],
    )


def test_a_model_cannot_steer_the_terminal(generate):
    printed, _ = generate("\x1b[2J\té\u200d😀\r\n<|im_end|>", "hello")
    assert printed == "\\x1b[2J\té\u200d😀\\r\n\n"


def test_json_has_each_token_and_the_ending(generate):
    printed, _ = generate("é!", "hello", "--json", "--max-tokens", "2")
    *tokens, last = map(json.loads, printed.splitlines())
    assert ([token["text"] for token in tokens], last) == (["", "é"], {"ended": "max_tokens"})


def test_a_prompt_that_is_too_long_is_an_error(generate):
    assert "the context holds 256" in generate("", "z" * 300, status=1)[0]
