"""`shohin generate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shohin.cli import options
from shohin.cli.terminal import printable, say_json
from shohin.errors import InputError

if TYPE_CHECKING:
    from shohin.language.model import Generation, LanguageModel


@click.command(short_help="Have a language model answer, or chat with it.")
@options.model_argument
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continue the text itself, with no chat template.")
@click.option("--system", metavar="TEXT", help="A system message to start the chat with.")
@click.option("--adapter", type=options.PATH, help="A LoRA adapter: a .gguf file or a PEFT folder.")
@click.option("--max-tokens", type=options.COUNT, default=256, metavar="N", help="[default: 256]")
@click.option(
    "--temperature", default=0.8, metavar="X", help="0 takes the likeliest.  [default: 0.8]"
)
@click.option("--top-k", default=40, metavar="N", help="0 keeps all tokens.  [default: 40]")
@click.option("--top-p", default=0.95, metavar="X", help="[default: 0.95]")
@click.option("--seed", type=int, metavar="N", help="[default: a new one each time]")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this. It may be repeated.")
@click.option("--ignore-end", is_flag=True, help="Write on past the model's end token.")
@click.option(
    "--context",
    type=options.COUNT,
    metavar="N",
    help="The most tokens to keep.  [default: the model's, up to 8192]",
)
@click.option("--memory", metavar="SIZE", help="Cap peak resident memory, such as 128MiB.")
@options.threads_option
@options.json_option
def generate(
    model: Path,
    prompt: str | None,
    raw: bool,
    system: str | None,
    adapter: Path | None,
    context: int | None,
    memory: str | None,
    threads: int | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Have MODEL, a GGUF file, answer PROMPT. A PROMPT of - is all of standard input.

    With no PROMPT, chat: each line is a message. Ctrl-C ends an answer, and Ctrl-D the chat.
    """
    from shohin.language.model import LanguageModel
    from shohin.text import decode

    if raw and system is not None:
        raise click.UsageError("--system is for a chat, and --raw has none")
    language = LanguageModel(model, threads, context, adapter, memory)
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None and not raw:
        _chat(language, messages, sampling, as_json)
        return
    text = decode(sys.stdin.buffer.read()) if prompt is None or prompt == "-" else prompt
    asked = text if raw else [*messages, {"role": "user", "content": text}]
    _show(language.generate(asked, **sampling), [], as_json)


def _show(answer: Generation, said: list[str], as_json: bool) -> None:
    """`said` takes the text as it comes, so that an interrupted answer is not lost."""
    for token in answer:
        said.append(token.text)
        if as_json:
            say_json(vars(token))
        else:
            click.echo("".join(map(_harmless, token.text)), nl=False)
    if as_json:
        say_json({"ended": answer.ended})
        return
    click.echo()
    if answer.ended == "max_tokens" and sys.stderr.isatty():
        click.echo(f"[cut at {len(said)} tokens; --max-tokens allows more]", err=True)


def _harmless(character: str) -> str:
    """Prose needs tabs and joiners, but no model may steer the terminal."""
    is_control = character < " " or "\x7f" <= character < "\xa0"
    return printable(character) if is_control and character != "\t" else character


def _chat(
    language: LanguageModel, messages: list[dict[str, str]], sampling: dict[str, Any], as_json: bool
) -> None:
    if on_terminal := sys.stdin.isatty():
        import readline  # noqa: F401  It gives `input` editing and history.
    while True:
        try:
            line = input("> " if on_terminal else "")
        except EOFError:
            return
        if not line.strip():
            continue
        asked, said = [*messages, {"role": "user", "content": line}], list[str]()
        try:
            _show(language.generate(asked, **sampling), said, as_json)
        except KeyboardInterrupt:
            if not on_terminal:
                raise
            click.echo()
        except InputError as error:
            if not on_terminal:
                raise
            click.echo(f"Error: {printable(str(error))}", err=True)
            continue
        messages = [*asked, {"role": "assistant", "content": "".join(said)}]
