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
from shohin.specs import Array, Shape, format_shape

if TYPE_CHECKING:
    from shohin.cli.answers import Reading
    from shohin.cli.feeding import Call
    from shohin.model import Model
    from shohin.training.metadata import Usage

_VALUES_SHOWN = 12


@click.command(short_help="Run a model on images, sounds, text, arrays or a table.")
@options.model_argument
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option("--text", "texts", multiple=True, help="A text to run on. It may be repeated.")
@click.option(
    "-o",
    "--output",
    type=options.NEW_FILE,
    metavar="OUT.npz",
    help="Save the outputs; or as OUT.png, one image's mask.",
)
@click.option("--top", type=options.COUNT, metavar="N", help="Classes to show.  [default: 1]")
@click.option("--adapter", type=options.PATH, metavar="FILE", help="What fit --save-adapter wrote.")
@options.shape_option
@options.normalize_option
@options.tokenizer_option
@options.features_option
@options.threads_option
@options.precision_option
@options.json_option
def run(
    model: Path,
    inputs: tuple[str, ...],
    texts: tuple[str, ...],
    output: Path | None,
    top: int | None,
    shapes: Sequence[tuple[str | None, Shape]],
    adapter: Path | None,
    threads: int | None,
    precision: str | None,
    as_json: bool,
    **preparing: Any,
) -> None:
    """Run MODEL on each INPUT: an image, a sound, a folder of either, or a .csv, .npy or .npz file.

    For a model with several inputs, give a .npz file of arrays by input name, or a file for each
    input: in the model's order, or as NAME=FILE. Images, sounds and text are prepared as they were
    when Shohin fine-tuned the model.
    """
    from shohin.boundary import as_arrays, require_arrays
    from shohin.cli.feeding import Feeder
    from shohin.model import load
    from shohin.training.metadata import Usage

    if not inputs and not texts:
        raise click.UsageError("Missing argument 'INPUT...', or --text.")
    paths.check_model_comes_first(model, inputs)
    read = [
        model,
        adapter,
        preparing["tokenizer"],
        *inputs,
        *(each.partition("=")[2] for each in inputs),
    ]
    paths.check_outputs([output], read)
    kept: list[dict[str, Array]] = []
    with Bar("Compiling") as bar:
        loaded = load(model, threads, precision or "float32", adapter=adapter)
        require_arrays(loaded.inputs, "this command", strings=True)
        usage = Usage.from_metadata(loaded.metadata)
        named = options.named_shapes(shapes, loaded.inputs)
        feeder = Feeder(loaded, usage, named, **preparing)
        for done, call in enumerate(feeder.calls(inputs, texts), 1):
            results = _joined(
                [as_arrays(loaded.run(piece), loaded.outputs) for piece in call.pieces]
            )
            readings = _readings(results, loaded, usage, call, top)
            bar.clear()
            if top and done == 1 and all(each.key != "classes" for each in readings.values()):
                logging.getLogger("shohin").warning("--top needs an output of class scores")
            _show(call.name, results, readings, usage, as_json)
            bar.wait(f"Running, with {done} done")
            if output is not None:
                kept.append(results)
    if output is not None and output.suffix.lower() == ".png":
        _save_mask(output, readings, usage.class_names, len(kept))
    elif output is not None:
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


def _readings(
    results: dict[str, Array], model: Model, usage: Usage, call: Call, top: int | None
) -> dict[str, Reading]:
    """By output, for those that can be put in words."""
    from shohin.cli import answers

    readings = {}
    for answer in usage.answers:
        spec = next(
            (each for each in model.outputs if each.name == answer.output), model.outputs[0]
        )
        if spec.containers or spec.dtype.hasobject:
            continue
        if (scores := answers.real_values(results[spec.name], spec)) is None:
            continue
        if answer.loss == "reconstruct":
            source = model.inputs[0]
            given = np.concatenate([piece[source.name] for piece in call.pieces])
            reading = answers.reconstruction(scores, answers.real_values(given, source))
        else:
            known = answer.loss == "cross_entropy" and len(model.outputs) > 1
            likely = call.perceived and answer.loss in (None, "cross_entropy", "bce")
            may_guess = known or (len(model.outputs) == 1 and bool(likely or top))
            reading = answers.read(scores, answer, call, top or 1, may_guess)
        if reading is not None:
            readings[spec.name] = reading
    return readings


def _show(
    name: str, results: dict[str, Array], readings: dict[str, Reading], usage: Usage, as_json: bool
) -> None:
    if as_json:
        outputs = {
            key: (array if array.dtype.kind in "iubUO" else array.astype(np.float64)).tolist()
            for key, array in results.items()
        }
        found = {each.key: each.record for each in reversed(readings.values())}
        say_json({"input": name, "classes": None, **found, "outputs": outputs})
        return
    several = len(usage.answers) > 1
    for key, reading in readings.items():
        for row, line in enumerate(reading.lines):
            say(f"{name}{f'[{row}]' * (len(reading.lines) > 1)}: {f'{key}: ' * several}{line}")
    for key, array in results.items():
        if key not in readings and (several or not readings):
            say(f"{name}: {key}: {array.dtype.name} {format_shape(array.shape)} {_summary(array)}")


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


def _save_mask(
    path: Path, readings: dict[str, Reading], names: Sequence[str] | None, calls: int
) -> None:
    from shohin.data.masks import mask_image

    masks = next((each.masks for each in readings.values() if each.masks is not None), None)
    if masks is None or masks.ndim != 3 or calls * len(masks) > 1:
        raise InputError(
            f"{path} takes the mask of one image, from a model that was tuned on masks"
        )
    with paths.writing(path) as file:
        mask_image(masks[0], names).save(file, "PNG")
