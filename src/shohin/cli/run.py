"""`shohin run`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from shohin.cli import options, paths
from shohin.cli.progress import Bar
from shohin.cli.terminal import say, say_json
from shohin.errors import InputError
from shohin.specs import Array, Shape, TensorSpec, format_shape

if TYPE_CHECKING:
    from shohin.training.metadata import Usage

_VALUES_SHOWN = 12


@click.command(short_help="Run a model on images, arrays or a table.")
@options.model_argument
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("-o", "--output", type=options.NEW_FILE, metavar="OUT.npz", help="Save the outputs.")
@click.option("--top", type=options.COUNT, metavar="N", help="Classes to show.  [default: 1]")
@options.shape_option
@options.normalize_option
@options.threads_option
@options.json_option
def run(
    model: Path,
    inputs: tuple[str, ...],
    output: Path | None,
    top: int | None,
    shapes: Sequence[tuple[str | None, Shape]],
    normalize: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Run MODEL on each INPUT: an image, a folder of them, or a .csv, .npy or .npz file.

    For a model with several inputs, give a .npz file of arrays by input name, or a file for each
    input: in the model's order, or as NAME=FILE. Images are prepared as they were when Shohin
    fine-tuned the model.
    """
    from shohin.cli.feeding import Feeder
    from shohin.model import load
    from shohin.training.metadata import Usage

    paths.check_model_comes_first(model, inputs)
    paths.check_outputs([output], [model, *inputs, *(each.partition("=")[2] for each in inputs)])
    kept: list[dict[str, Array]] = []
    with Bar("Compiling") as bar:
        loaded = load(model, threads=threads)
        usage = Usage.from_metadata(loaded.metadata)
        named = options.named_shapes(shapes, loaded.inputs)
        for done, call in enumerate(
            Feeder(loaded.inputs, usage, named, normalize).calls(inputs), 1
        ):
            results = _joined([loaded.run(piece) for piece in call.pieces])
            ranked = None
            if call.pictures or usage.class_names or top:
                ranked = _ranked(results, loaded.outputs, usage, top or 1)
            bar.clear()
            if top and ranked is None and done == 1:
                logging.getLogger("shohin").warning("--top needs an output of class scores")
            _show(call.name, results, ranked, as_json, usage.loss != "mse")
            bar.wait(f"Running, with {done} done")
            if output is not None:
                kept.append(results)
    if output is not None:
        _save(output, _joined(kept))


def _joined(results: list[dict[str, Array]]) -> dict[str, Array]:
    """Several calls' outputs, one after another on the first axis."""
    if len(results) == 1:
        return results[0]
    joined = {}
    for name in results[0]:
        arrays = [np.atleast_1d(each[name]) for each in results]
        if len({array.shape[1:] for array in arrays}) > 1:
            raise InputError(f"output {name!r} differs in shape between inputs; run them singly")
        joined[name] = np.concatenate(arrays)
    return joined


def _ranked(
    results: dict[str, Array], specs: Sequence[TensorSpec], usage: Usage, top: int
) -> list[list[dict[str, Any]]] | None:
    """Each sample's likeliest classes, or None if the output is not a row of class scores."""
    array, names = results[specs[0].name], usage.class_names
    if array.ndim < 2 or not array.size or sum(extent > 1 for extent in array.shape[1:]) > 1:
        return None
    scores, scheme = array.reshape(len(array), -1).astype(np.float64), specs[0].quantization
    if scheme is not None:
        scores = (scores - scheme.zero_point[0]) * scheme.scale[0]
    elif array.dtype.kind in "iub":
        return None
    if not names and (len(specs) > 1 or scores.shape[1] == 1 or usage.loss == "mse"):
        return None
    if not np.isfinite(scores).all():
        return None
    if usage.loss != "mse" and not _are_probabilities(scores, usage):
        if usage.loss == "bce":
            scores = (1 + np.tanh(scores / 2)) / 2
        else:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
    if scores.shape[1] == 1:
        scores = np.concatenate([1 - scores, scores], axis=1)
    if names and len(names) != scores.shape[1]:
        return None
    return [
        [
            {"class": int(n), "name": names[n] if names else None, "score": float(row[n])}
            for n in np.argsort(-row, kind="stable")[:top]
        ]
        for row in scores
    ]


def _are_probabilities(scores: Array, usage: Usage) -> bool:
    if usage.loss in ("bce", "cross_entropy"):
        return usage.probabilities
    # The tolerance is for a softmax that was rounded to 8 bits.
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.05))


def _show(
    name: str,
    results: dict[str, Array],
    ranked: list[list[dict[str, Any]]] | None,
    as_json: bool,
    as_percent: bool,
) -> None:
    if as_json:
        outputs = {
            key: (array if array.dtype.kind in "iubUO" else array.astype(np.float64)).tolist()
            for key, array in results.items()
        }
        say_json({"input": name, "classes": ranked, "outputs": outputs})
    elif ranked is None:
        for key, array in results.items():
            say(f"{name}: {key}: {array.dtype.name} {format_shape(array.shape)} {_summary(array)}")
    else:
        for row, classes in enumerate(ranked):
            answers = (
                f"{each['name'] or 'class ' + str(each['class'])} "
                f"({each['score']:{'.1%' if as_percent else '.3f'}})"
                for each in classes
            )
            say(f"{name}{f'[{row}]' if len(ranked) > 1 else ''}: {', '.join(answers)}")


def _summary(array: Array) -> str:
    if array.dtype.kind in "iubUO" and array.size <= _VALUES_SHOWN:
        return f"= {array.ravel().tolist()}"
    if array.dtype.kind in "UO":
        return ""
    real = array.astype(np.float64).ravel()
    if real.size <= _VALUES_SHOWN:
        return f"= [{', '.join(f'{number:.6g}' for number in real)}]"
    return f"from {real.min():.6g} to {real.max():.6g}, mean {real.mean():.6g}"


def _save(path: Path, arrays: dict[str, Array]) -> None:
    """Not np.savez, which adds a suffix to the path and refuses an output called "file"."""
    import zipfile

    with paths.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.hasobject else array)
