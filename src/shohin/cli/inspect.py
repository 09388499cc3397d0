"""`shohin inspect`."""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from shohin.cli import options
from shohin.cli.terminal import say, say_json, say_lines, table
from shohin.specs import TensorSpec, TrainingSettings, format_shape

_METADATA_WIDTH = 200


@click.command(short_help="Show a model's inputs, outputs, operators and parameters.")
@options.model_argument
@click.option("--parameters", is_flag=True, help="List the names that --train can match.")
@options.json_option
def inspect(model: Path, parameters: bool, as_json: bool) -> None:
    """Show what MODEL takes, gives and is made of."""
    from shohin.compiler.client import compile, described
    from shohin.compiler.identity import ModelHandle
    from shohin.compiler.jobs import Freedom
    from shohin.training.metadata import KEY, TOKENIZER_KEY, Usage

    handle = ModelHandle(model, isolated=None)
    found = described(handle, with_classes=True)
    obstacle = compile(handle, Freedom())
    usage = Usage.from_metadata(found.metadata)
    operators = sorted(found.operators.items(), key=lambda each: (-each[1], each[0]))
    if as_json:
        record = {
            "format": found.format,
            "inputs": [_spec_record(spec) for spec in (found.boundary or found).inputs],
            "outputs": [_spec_record(spec) for spec in (found.boundary or found).outputs],
            "compiles_again": obstacle or None,
            "operators": dict(operators),
            "parameters": dict(found.parameters),
            "classes": found.classes,
            "class_names": usage.class_names,
            "training": found.training and asdict(found.training),
            "metadata": dict(found.metadata),
        }
        say_json(record)
        return
    weights = sum(math.prod(shape) for shape in found.parameters.values())
    rows = [("Format", found.format)]
    rows += [("Input", _spec_text(spec)) for spec in (found.boundary or found).inputs]
    rows += [("Output", _spec_text(spec)) for spec in (found.boundary or found).outputs]
    if obstacle:
        rows.append(("Shapes", f"each new one compiles again: {obstacle}"))
    rows.append(("Operators", ", ".join(f"{count} {name}" for name, count in operators)))
    rows.append(("Parameters", f"{weights:,} in {len(found.parameters)} tensors"))
    if usage.class_names or found.classes:
        rows.append(("Classes", ", ".join(usage.class_names or [str(found.classes)])))
    if (images := usage.preparation.images) is not None:
        mean = ",".join(f"{number:g}" for number in images.mean)
        deviation = ",".join(f"{number:g}" for number in images.deviation)
        rows.append(("Images", f"scaled to 0..1, less {mean}, over {deviation}"))
    if usage.preparation.sound is not None:
        rows.append(("Sound", str(usage.preparation.sound)))
    if usage.preparation.tokenizer is not None:
        rows.append(("Text", f"tokenized as the metadata entry {TOKENIZER_KEY} says"))
    if usage.preparation.columns is not None:
        rows.append(("Columns", ", ".join(usage.preparation.columns)))
    if found.training is not None:
        usual = asdict(TrainingSettings())
        own = {key: value for key, value in asdict(found.training).items() if value != usual[key]}
        rows.append(("Training", ", ".join(f"{key} {value}" for key, value in own.items())))
    for key, text in found.metadata.items():
        if key not in (KEY, TOKENIZER_KEY):
            short = " ".join(text[:_METADATA_WIDTH].split()) + "..." * (len(text) > _METADATA_WIDTH)
            rows.append(("Metadata", f"{key}: {short}"))
    say_lines(table(rows, "<<"))
    if parameters and found.parameters:
        say()
        shapes = [(name, format_shape(shape)) for name, shape in found.parameters.items()]
        say_lines(table(shapes, "<<"))


def _spec_text(spec: TensorSpec) -> str:
    text, scheme = str(spec), spec.quantization
    if scheme is not None and len(scheme.scale) == 1:
        text += f", scale {scheme.scale[0]:g}, zero point {scheme.zero_point[0]}"
    elif scheme is not None:
        text += f", quantised along axis {scheme.axis}"
    return text + "".join(f", also called {alias}" for alias in spec.aliases)


def _spec_record(spec: TensorSpec) -> dict[str, Any]:
    return {**asdict(spec), "dtype": spec.dtype.name}
