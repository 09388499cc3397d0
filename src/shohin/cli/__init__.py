"""The `shohin` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import io
import logging
import signal
import sys
from typing import Any

import click

from shohin.cli.bench import bench
from shohin.cli.compile import collect, compile_model
from shohin.cli.demo import demo
from shohin.cli.dump import dump
from shohin.cli.fit import fit
from shohin.cli.generate import generate
from shohin.cli.inspect import inspect
from shohin.cli.plan import plan
from shohin.cli.prepare import prepare
from shohin.cli.progress import ERASE_LINE, on_terminal
from shohin.cli.quantize import quantize
from shohin.cli.run import run
from shohin.cli.terminal import one_line
from shohin.errors import ShohinError
from shohin.runtime.limits import out_of_memory

__all__ = ["main"]


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        erase = ERASE_LINE if on_terminal() else ""  # It may show some progress.
        click.echo(f"{erase}Warning: {one_line(record.getMessage())}", err=True)


class _Commands(click.Group):
    """Turns the errors that users can cause into a message and exit status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may be in any script.
            sys.stdout.reconfigure(errors="backslashreplace")
        logger, handler = logging.getLogger("shohin"), _Warnings()
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except ShohinError as error:
            raise click.ClickException(one_line(str(error))) from None
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has had enough.
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(one_line(f"{where}{error.strerror or error}")) from None
        except MemoryError as error:
            raise click.ClickException(str(out_of_memory("the command", error))) from None
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None
        finally:
            logger.removeHandler(handler)


@click.group(
    cls=_Commands,
    commands=[
        demo,
        run,
        generate,
        fit,
        plan,
        inspect,
        bench,
        quantize,
        prepare,
        compile_model,
        collect,
        dump,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="shohin", prog_name="shohin")
def main() -> None:
    """Run the neural-network file you already ship, and fine-tune it on the device."""
