"""`shohin fit`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Any

import click

from shohin.cli import options
from shohin.cli.own_files import own_data, own_destinations
from shohin.cli.progress import Progress, scores
from shohin.cli.terminal import check_writable, duration, mebibytes, say, say_json
from shohin.errors import InputError
from shohin.specs import TrainingSettings


@click.command(short_help="Fine-tune a model, and write it in its own format.")
@options.model_argument
@click.argument("data", type=options.PATH, required=False)
@click.option("-o", "--output", type=options.PATH, help="The model to write.")
@click.option("--overwrite", is_flag=True, help="With no -o, replace an INI file's saved weights.")
@options.training_options
def fit(
    model: Path,
    data: Path | None,
    output: Path | None,
    overwrite: bool,
    epochs: int | None,
    val: str | None,
    labels: Path | None,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fine-tune MODEL on DATA: class folders of images, or a .npy, .npz, .csv or IDX file.

    Settings that the model file carries take the place of the defaults below. An NNTrainer INI
    file may name its data and where to save, and then needs no DATA and no -o. With no DATA, it
    trains from scratch, unless it says continue_train.
    """
    from shohin.runtime.memory import peak_resident
    from shohin.training.session import describe

    own = describe(model, budgeted=settings["memory"] is not None).training or TrainingSettings()
    test = None
    if data is None:
        if own.training_data is None:
            raise click.UsageError("Missing argument 'DATA'.")
        data, test = own_data(model, own.training_data), own.test_data
        if val is None and own.validation_data is not None:
            val = str(own_data(model, own.validation_data))
        settings["from_scratch"] |= own.restarts
    test_data = None if test is None else own_data(model, test)
    outputs = [output] if output else own_destinations(model, own, overwrite)
    for path in (*outputs, report):
        check_writable(path)
        if path is not None and path.is_dir() and not model.is_dir():
            raise click.BadParameter(f"{path} is a folder", param_hint="-o")
    samples, validation = options.data_and_validation(data, labels, val)
    progress = Progress(as_json)
    if own.save_paths and not as_json:
        fresh = own.untrained or settings["from_scratch"]
        say("Starting from " + ("scratch" if fresh else f"the weights in {own.save_paths[0]}"))

    def follow(event: dict[str, Any]) -> None:
        weights_alone = output is None or (own.save_paths and output.suffix.lower() == ".bin")
        if event["event"] == "start" and event["new_classifier"] and weights_alone:
            raise InputError("a new classifier needs a new INI file too: give -o NAME.ini")
        progress(event)

    # Leave by an exception, so that the terminal is put right and no partial export stays.
    usual = signal.signal(signal.SIGTERM, _exit)
    try:
        with options.make_trainer(model, **settings) as trainer:
            history = trainer.fit(samples, epochs, validation, callback=follow)
            progress.bar.wait("Exporting")
            for path in outputs:
                trainer.export(path)
            tested = None if test_data is None else trainer.evaluate(test_data)
            if report is not None:
                from shohin.cli.report import write_fit_report

                progress.bar.wait("Writing the report")
                write_fit_report(report, model, trainer, history, progress)
    finally:
        progress.bar.clear()
        signal.signal(signal.SIGTERM, usual)
    best = history.best and history.best.number
    step, peak = progress.step_seconds, peak_resident()
    if as_json:
        if tested is not None:
            say_json({"event": "test", "loss": tested.loss, "accuracy": tested.accuracy})
        done = {"best_epoch": best, "step_seconds": step, "peak_bytes": peak}
        say_json({"event": "done", "path": str(outputs[0]), **done})
        return
    if tested is not None:
        say(f"Test: {scores(vars(tested))}")
    written = " and ".join(map(str, outputs))
    say(f"Wrote {written}" + (f", with the weights of epoch {best}" if best else ""))
    say((f"Step time {duration(step)}, peak" if step else "Peak") + f" memory {mebibytes(peak)}")


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)
