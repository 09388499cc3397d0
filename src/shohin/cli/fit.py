"""`shohin fit`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from shohin.cli import options, paths
from shohin.cli.own_files import own_data, own_destinations
from shohin.cli.progress import Bar, Progress
from shohin.cli.terminal import say
from shohin.errors import InputError
from shohin.specs import TrainingSettings


@click.command(short_help="Fine-tune a model, and write it in its own format.")
@options.training_options
def fit(
    model: Path,
    data: Path | None,
    output: Path | None,
    overwrite: bool,
    epochs: int | None,
    patience: int | None,
    new_data: bool,
    save_adapter: Path | None,
    val: str | None,
    labels: Path | None,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fine-tune MODEL on DATA: class folders, images with masks, a table, or arrays.

    Settings that the model file carries take the place of the defaults below. An NNTrainer INI
    file may name its data and where to save, and then needs no DATA and no -o. With no DATA, it
    trains from scratch, unless it says continue_train.
    """
    from shohin.compiler.client import describe
    from shohin.training.trainer import session_of

    paths.check_model_comes_first(model, [data])
    with Bar("Reading the model"):
        description = describe(model, budgeted=settings["memory"] is not None)
    own, test_data = description.training or TrainingSettings(), None
    if data is None:
        if own.training_data is None:
            raise click.UsageError("Missing argument 'DATA'.")
        data = own_data(model, own.training_data)
        if val is None and own.validation_data is not None:
            val = str(own_data(model, own.validation_data))
        if own.test_data is not None:
            test_data = own_data(model, own.test_data)
        settings["from_scratch"] |= own.restarts
    outputs = (
        [output] if output else [] if save_adapter else own_destinations(model, own, overwrite)
    )
    for path in outputs:
        if path.is_dir() and not model.is_dir():
            raise click.BadParameter(f"{path} is a folder", param_hint="-o")
        paths.check_export(path, description.format)
    # The export may replace the model, since it does so only once it is whole.
    paths.check_outputs(
        [*outputs, save_adapter, report],
        [data, labels, val, test_data, settings["state"], settings["tokenizer"]],
    )
    paths.check_outputs([save_adapter, report], [model])
    samples, validation = options.data_and_validation(data, labels, val)
    if own.save_paths and not as_json:
        fresh = own.untrained or settings["from_scratch"]
        say("Starting from " + ("scratch" if fresh else f"the weights in {own.save_paths[0]}"))
    progress = Progress(as_json)
    weights_alone = output.suffix.lower() == ".bin" and own.save_paths if output else outputs

    def follow(event: dict[str, Any]) -> None:
        if event["event"] == "start" and event["new_classifier"] and weights_alone:
            raise InputError("a new classifier needs a new INI file too: give -o NAME.ini")
        progress(event)

    with _unwinding_on_sigterm(), progress.bar, options.make_trainer(model, **settings) as trainer:
        progress.bar.wait("Reading the data")
        history = trainer.fit(
            samples, epochs, validation, patience=patience, new_data=new_data, callback=follow
        )
        progress.bar.wait("Exporting")
        for path in outputs:
            trainer.export(path)
        if save_adapter is not None:
            trainer.export_adapter(save_adapter)
            outputs.append(save_adapter)
        tested = None if test_data is None else trainer.evaluate(test_data)
        if report is not None:
            from shohin.cli.report import write_fit_report

            progress.bar.wait("Writing the report")
            write_fit_report(report, model, trainer, history, progress)
        compiling = session_of(trainer).model.compile_peak
    progress.finish(outputs, history, tested, compiling)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Leave by an exception, so that the terminal is put right and no partial export stays."""
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
