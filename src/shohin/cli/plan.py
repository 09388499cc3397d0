"""`shohin plan`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from shohin.cli import options, paths
from shohin.cli.progress import Bar
from shohin.cli.terminal import say_json, say_lines


@click.command(short_help="Will it train here, in how much memory, and what blocks it?")
@options.training_options
def plan(
    model: Path,
    data: Path | None,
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
    for name in (
        "output",
        "overwrite",
        "epochs",
        "patience",
        "new_data",
        "save_adapter",
    ):  # They change nothing in a plan.
        del settings[name]
    paths.check_model_comes_first(model, [data])
    paths.check_outputs([report], [model, data, labels, val])
    samples, validation = options.data_and_validation(data, labels, val)
    with Bar("Reading the model") as bar, options.make_trainer(model, **settings) as trainer:

        def follow(checking: dict[str, Any]) -> None:
            bar.show("Checking", checking["done"], checking["total"])
            if checking["done"] == checking["total"]:
                bar.wait("Planning")

        bar.wait("Planning" if data is None else "Reading the data")
        planned = trainer.plan_for(samples, validation, callback=follow)
        if report is not None:
            from shohin.cli.report import write_plan_report

            bar.wait("Writing the report")
            write_plan_report(report, model, trainer)
    if as_json:
        say_json(planned.as_dict())
    else:
        say_lines(str(planned))
