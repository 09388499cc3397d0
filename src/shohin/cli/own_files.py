"""The data and the destinations that a model file names for its own training run."""

from __future__ import annotations

import os
from pathlib import Path

import click

from shohin.errors import InputError, ModelError
from shohin.specs import TrainingSettings


def beside(model: Path, name: str, advice: str) -> Path:
    """A model is untrusted, so it cannot have files read or written outside its own folder."""
    folder = model.absolute().parent
    if "\0" in name or not Path(os.path.realpath(folder / name)).is_relative_to(folder.resolve()):
        raise ModelError(f"{model} names {name!r}, which is outside the model's folder; {advice}")
    return model.parent / name


def own_data(model: Path, name: str) -> Path:
    path = beside(model, name, "give the data on the command line")
    if not path.is_file():
        raise InputError(f"{model} names the data file {path}, which is missing")
    return path


def own_destinations(model: Path, own: TrainingSettings, overwrite: bool) -> list[Path]:
    if not own.save_paths:
        raise click.UsageError("Missing option '-o' / '--output'.")
    paths = [beside(model, name, "give -o") for name in dict.fromkeys(own.save_paths)]
    for path in paths:
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path} exists: give -o another name, or --overwrite to replace it")
    return paths
