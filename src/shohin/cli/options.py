"""Options that several commands share."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from shohin.errors import InputError
from shohin.specs import Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.training.trainer import Trainer

_Command = TypeVar("_Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)  # A missing file is an error, not wrong usage.
NEW_FILE = click.Path(path_type=Path, dir_okay=False, readable=False)
COUNT = click.IntRange(min=1)


def _parse_extent(text: str) -> int | range:
    low, high = int(text.partition("..")[0]), int(text.rpartition("..")[2])
    if low > high:
        raise click.BadParameter(f"the range {text.strip()} is empty")
    return low if low == high else range(low, high + 1)


def _parse_shapes(
    context: click.Context, option: object, texts: Sequence[str]
) -> list[tuple[str | None, tuple[int | range, ...]]]:
    shapes, extent = [], r" *[1-9][0-9]* *(\.\. *[1-9][0-9]* *)?"
    for text in texts:
        name, _, extents = text.rpartition("=")
        if not re.fullmatch(f"{extent}([,x]{extent})*", extents):
            raise click.BadParameter(f"{text!r} is not a shape such as input=1,3,224,224")
        if ".." in extents and context.command.name != "compile":
            raise click.BadParameter(f"{text!r} has a range, which only `shohin compile` takes")
        shapes.append((name or None, tuple(map(_parse_extent, re.split("[,x]", extents)))))
    return shapes


def _parse_weights(context: object, option: object, text: str | None) -> str | list[float] | None:
    if text is None or text.lower() == "balanced":
        return text and text.lower()
    try:
        return [float(weight) for weight in text.strip("[] ").split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither balanced nor a list such as 1,5,2") from None


model_argument = click.argument("model", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, an object a line.")
threads_option = click.option(
    "--threads", type=COUNT, metavar="N", help="Threads to compute on.  [default: all processors]"
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["float32", "bfloat16"]),
    help="Of the products' operands.  [default: float32]",
)
shape_option = click.option(
    "--shape",
    "shapes",
    callback=_parse_shapes,
    multiple=True,
    metavar="[NAME=]1,3,224,224",
    help="The shape of an input with free dimensions. Repeat it for each input. To compile, an "
    "extent may be a range, as in 1,4..128.",
)
normalize_option = click.option(
    "--normalize",
    metavar="HOW",
    help="For images: none (0..1), imagenet, symmetric (-1..1), bytes (0..255) or MEAN/DEVIATION."
    "  [default: as the model's metadata says, else none]",
)
tokenizer_option = click.option(
    "--tokenizer", type=PATH, metavar="FILE", help="For text: the model's tokenizer.json."
)
features_option = click.option(
    "--features",
    metavar="KIND[:SETTINGS]",
    help="For sound: mfcc or log_mel, with any settings, as in mfcc:rate=8000,hop=10."
    "  [default: as the model's metadata says, else samples]",
)

_TRAINING_OPTIONS = [
    model_argument,
    click.argument("data", type=PATH, required=False),
    click.option("-o", "--output", type=PATH, help="The model that fit writes."),
    click.option(
        "--save-adapter",
        type=NEW_FILE,
        metavar="FILE",
        help="Write only what changed, for run --adapter. Then -o may be left out.",
    ),
    click.option("--overwrite", is_flag=True, help="With no -o, replace an INI file's weights."),
    click.option("--epochs", type=COUNT, metavar="N", help="Passes over the data.  [default: 3]"),
    click.option(
        "--patience",
        type=COUNT,
        metavar="N",
        help="Stop after N epochs with no better validation.",
    ),
    click.option("--batch-size", type=COUNT, metavar="N", help="Samples a step.  [default: 8]"),
    click.option(
        "--train",
        metavar="WHAT",
        help="all, head, last:N, bias, lora:RANK, or name globs with commas.  [default: all]",
    ),
    click.option("--classes", type=COUNT, metavar="N", help="Make a new classifier of N classes."),
    click.option(
        "--add-classes", is_flag=True, help="Keep the model's classes, and add the data's."
    ),
    click.option("--add-head", is_flag=True, help="Put a classifier on a model that has none."),
    click.option(
        "--loss",
        metavar="LOSS",
        help="cross_entropy (the default), mse, bce, ctc, reconstruct, output:NAME, a function as "
        "FILE.py:NAME, or one for each output as in kind=cross_entropy,box=mse.",
    ),
    click.option(
        "--class-weights",
        callback=_parse_weights,
        metavar="HOW",
        help="balanced, or a weight for each class, with commas.",
    ),
    click.option("--label-smoothing", type=float, metavar="X", help="From 0 to 1.  [default: 0]"),
    click.option(
        "--ignore-label",
        type=int,
        metavar="N",
        help="Leave pixels or tokens with this label out of the loss.  [default: -100]",
    ),
    click.option(
        "--optimizer", type=click.Choice(["sgd", "adam", "adamw"]), help="[default: adamw]"
    ),
    click.option(
        "--lr",
        type=float,
        metavar="X",
        help="The learning rate.  [default: 5e-5, or 1e-3 for head, bias and lora]",
    ),
    click.option("--momentum", type=float, metavar="X", help="For sgd.  [default: 0]"),
    click.option(
        "--weight-decay", type=float, metavar="X", help="[default: 0.01 for adamw, else 0]"
    ),
    click.option(
        "--schedule",
        metavar="KIND[:STEPS[:FACTOR]]",
        help="constant (the default), step, exponential, linear or cosine.",
    ),
    click.option(
        "--warmup",
        type=click.IntRange(min=0),
        default=0,
        metavar="STEPS",
        help="Raise the rate from zero over this many steps.",
    ),
    click.option("--clip-norm", type=float, metavar="X", help="Limit the gradients' joint norm."),
    click.option(
        "--batch-norm",
        type=click.Choice(["frozen", "train"]),
        help="Keep (the default) or update the stored statistics.",
    ),
    click.option(
        "--from-scratch", is_flag=True, help="Start from an INI file's initialisers, not its .bin."
    ),
    click.option("--val", metavar="X", help="Validation data, or a fraction to hold out."),
    click.option("--labels", type=PATH, metavar="FILE", help="The labels of a .npy or IDX file."),
    click.option(
        "--label-column",
        multiple=True,
        metavar="NAME",
        help="A table's label: a heading, or a number from 1. Repeat it for several outputs.",
    ),
    shape_option,
    normalize_option,
    click.option(
        "--augment",
        metavar="HOW",
        help="Some of flip,crop,color,rotate for images, or of shift,noise for sound.",
    ),
    tokenizer_option,
    features_option,
    click.option("--memory", metavar="SIZE", help="Cap peak resident memory, such as 128MiB."),
    click.option("--state", type=PATH, metavar="DIR", help="Save checkpoints here, and resume."),
    click.option(
        "--new-data",
        is_flag=True,
        help="Go on from the state's weights though the data has changed.",
    ),
    click.option(
        "--checkpoint-every",
        type=COUNT,
        metavar="STEPS",
        help="Besides after each epoch.  [default: every five minutes]",
    ),
    click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="[default: 0]"),
    threads_option,
    precision_option,
    click.option(
        "--report", type=NEW_FILE, metavar="FILE.html", help="Also write a page of charts."
    ),
    json_option,
]


def training_options(command: _Command) -> _Command:
    """The command line of `fit`. Those that a command does not take itself go to `make_trainer`."""
    for option in reversed(_TRAINING_OPTIONS):
        command = option(command)
    return command


def named_shapes(
    shapes: Sequence[tuple[str | None, Shape]], specs: Sequence[TensorSpec]
) -> dict[str, Shape]:
    if len(specs) != 1 and any(name is None for name, _ in shapes):
        names = ", ".join(spec.name for spec in specs)
        raise InputError(f"--shape needs NAME= in front, since the model's inputs are: {names}")
    return {name or specs[0].name: shape for name, shape in shapes}


def parse_train(text: str | None) -> str | list[str] | None:
    if text is None or re.fullmatch(r"all|head|bias|(last|lora):.*", text):
        return text
    return [glob.strip() for glob in text.split(",")]


def parse_loss(text: str | None) -> Any:
    """A name as it is, a function from a file, or a dict of names by output."""
    file, _, name = (text or "").rpartition(":")
    if file.endswith(".py"):
        return _function_in(Path(file), name)
    if text is not None and text.endswith(".py"):
        raise InputError(f"--loss needs the function's name too, as in {text}:my_loss")
    if text is None or "=" not in text or text.startswith("output:"):
        return text
    pairs = [part.rpartition("=") for part in text.split(",")]
    losses = {output.strip(): loss.strip() for output, _, loss in pairs}
    if "" in losses or len(losses) < len(pairs):
        raise InputError(f"--loss is {text!r}; expected each output once, as in kind=bce,box=mse")
    return losses


def _function_in(path: Path, name: str) -> Callable[..., Any]:
    """The file runs as a module would, and may import those beside it."""
    import importlib.util
    import traceback

    if not path.is_file():
        raise InputError(f"--loss names {path}, and there is no such file")
    spec = importlib.util.spec_from_file_location(f"shohin_loss_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == spec.origin]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{path} has no function {name!r}")
    return function


def make_trainer(
    model: Path,
    *,
    loss: str | None,
    train: str | None,
    optimizer: str | None,
    lr: float | None,
    momentum: float | None,
    weight_decay: float | None,
    shapes: Sequence[tuple[str | None, Shape]],
    **others: Any,
) -> Trainer:
    """A flag changes that one setting of the optimiser that the Trainer would choose."""
    from shohin.compiler.client import describe
    from shohin.training.optimizers import SGD, Adam, AdamW, default_optimizer
    from shohin.training.options import trained_part
    from shohin.training.trainer import Trainer

    description = describe(model, budgeted=others["memory"] is not None)
    part = trained_part(parse_train(train), description.training)
    chosen = default_optimizer(description.training, part, description.parameters)
    kinds: dict[str, type[SGD | Adam]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}
    if optimizer is not None and type(chosen) is not kinds[optimizer]:
        chosen = kinds[optimizer](chosen.lr)
    if momentum is not None and not isinstance(chosen, SGD):
        raise click.UsageError("--momentum needs --optimizer sgd")
    flags: dict[str, Any] = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    chosen = replace(chosen, **{name: flag for name, flag in flags.items() if flag is not None})
    named = named_shapes(shapes, description.inputs)
    given = {name: flag for name, flag in others.items() if flag is not None and flag is not False}
    return Trainer(model, parse_loss(loss), optimizer=chosen, train=part, shapes=named, **given)


def data_and_validation(data: Path | None, labels: Path | None, val: str | None) -> tuple[Any, Any]:
    validation: Any = val
    if val is not None and not Path(val).exists():
        try:
            validation = float(val.removesuffix("%")) / (100 if val.endswith("%") else 1)
        except ValueError:
            raise InputError(f"--val is {val!r}, which is neither a fraction nor a file") from None
    if data is None and (labels is not None or isinstance(validation, str)):
        raise click.UsageError("--labels and --val FILE need DATA")
    if labels is not None and data is not None and data.is_dir():
        raise InputError(
            f"--labels is for a .npy or IDX file, and {data} is a folder; "
            "a CSV file of image paths and labels can be DATA itself"
        )
    return data if labels is None else (data, labels), validation
