"""`shohin plan`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from shohin.cli import options
from shohin.cli.progress import Bar
from shohin.cli.terminal import check_writable, say, say_json


@click.command(short_help="Will it train here, in how much memory, and what blocks it?")
@options.model_argument
@click.argument("data", type=options.PATH, required=False)
@click.option("-o", "--output", hidden=True, expose_value=False)
@click.option("--overwrite", is_flag=True, hidden=True, expose_value=False)
@options.training_options
def plan(
    model: Path,
    data: Path | None,
    epochs: int | None,
    val: str | None,
    labels: Path | None,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Show the memory that training MODEL takes, or everything that blocks it.

    It takes any command line of fit, and trains nothing. With DATA, it checks every sample, and
    plans for that data's classes and shapes.
    """
    check_writable(report)
    samples, validation = options.data_and_validation(data, labels, val)
    bar = Bar()
    bar.wait("Planning")
    try:
        with options.make_trainer(model, **settings) as trainer:
            planned = trainer.plan_for(samples, validation)
            if report is not None:
                from shohin.cli.report import write_plan_report

                write_plan_report(report, model, trainer)
    finally:
        bar.clear()
    if as_json:
        say_json(planned.as_dict())
    else:
        say(str(planned))
