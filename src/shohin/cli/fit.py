"""`shohin fit`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Any

import click

from shohin.cli import options
from shohin.cli.progress import Progress
from shohin.cli.terminal import check_writable, duration, mebibytes, say, say_json


@click.command(short_help="Fine-tune a model, and write it in its own format.")
@options.model_argument
@click.argument("data", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, required=True, help="The model to write.")
@options.training_options
def fit(
    model: Path,
    data: Path,
    output: Path,
    epochs: int | None,
    val: str | None,
    labels: Path | None,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fine-tune MODEL on DATA: class folders of images, or a .npy, .npz, .csv or IDX file.

    Settings that the model file carries take the place of the defaults below.
    """
    from shohin.runtime.memory import peak_resident

    check_writable(output)
    check_writable(report)
    if output.is_dir() and not model.is_dir():
        raise click.BadParameter(f"{output} is a folder", param_hint="-o")
    samples, validation = options.data_and_validation(data, labels, val)
    progress = Progress(as_json)
    # Leave by an exception, so that the terminal is put right and no partial export stays.
    usual = signal.signal(signal.SIGTERM, _exit)
    try:
        with options.make_trainer(model, **settings) as trainer:
            history = trainer.fit(samples, epochs, validation, callback=progress)
            progress.bar.wait("Exporting")
            trainer.export(output)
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
        done = {"path": str(output), "best_epoch": best, "step_seconds": step, "peak_bytes": peak}
        say_json({"event": "done", **done})
        return
    say(f"Wrote {output}" + (f", with the weights of epoch {best}" if best else ""))
    say((f"Step time {duration(step)}, peak" if step else "Peak") + f" memory {mebibytes(peak)}")


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)
