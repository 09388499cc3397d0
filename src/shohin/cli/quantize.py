"""`shohin quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shohin.cli import options, paths
from shohin.cli.progress import Bar
from shohin.cli.terminal import say, say_json, say_lines, table
from shohin.sizes import format_size
from shohin.specs import Shape

if TYPE_CHECKING:
    from shohin.quantizing.report import QuantizationReport

_LAYERS_SHOWN = 5
_STAGES = {
    "running": "Running the float model",
    "calibrating": "Measuring ranges",
    "clipping": "Measuring outliers",
    "comparing": "Comparing",
    "blaming": "Trying each layer",
}


@click.command(short_help="Write an 8-bit version of a float ONNX or TFLite model.")
@options.model_argument
@click.argument("data", type=options.PATH)
@click.option("-o", "--output", type=options.NEW_FILE, required=True, help="The model to write.")
@options.normalize_option
@click.option(
    "--samples",
    type=options.COUNT,
    default=512,
    metavar="N",
    help="The most samples to calibrate on.  [default: 512]",
)
@click.option(
    "--keep-float", multiple=True, metavar="GLOB", help="Layers to leave as they are. Repeat it."
)
@options.shape_option
@click.option(
    "--label-column", multiple=True, metavar="NAME", help="A table's column to leave out."
)
@click.option("--tokenizer", type=options.PATH, metavar="FILE", help="A tokenizer.json, for text.")
@click.option("--features", metavar="KIND", help="mfcc or log_mel, for sound.  [default: samples]")
@options.threads_option
@options.json_option
def quantize(
    model: Path,
    data: Path,
    output: Path,
    shapes: Sequence[tuple[str | None, Shape]],
    as_json: bool,
    **settings: Any,
) -> None:
    """Quantise MODEL to 8 bits, calibrated on DATA: anything that fit reads, labelled or not.

    It prints how far the two models differ, and the layers most to blame.
    """
    import shohin

    paths.check_model_comes_first(model, [data])
    paths.check_outputs([output], [model, data])
    with Bar("Reading the model") as bar:
        loaded = shohin.load(model)
        paths.check_export(output, loaded._description.format)

        def follow(event: dict[str, Any]) -> None:
            bar.show(_STAGES[event["event"]], event["done"], event["total"])

        named = options.named_shapes(shapes, loaded.inputs)
        report = shohin.quantize(model, data, output, shapes=named, callback=follow, **settings)
    if as_json:
        say_json({"output": str(output), **report.as_dict()})
    else:
        _show(report, output)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}"


def _show(report: QuantizationReport, output: Path) -> None:
    share = report.quantized_bytes / report.float_bytes
    say(
        f"Wrote {output}: {format_size(report.quantized_bytes)}, {share:.0%} of the float model's "
        f"{format_size(report.float_bytes)}. Calibrated on {report.samples} samples."
    )
    if report.float_operators:
        counts = (f"{kind} ({count})" for kind, count in report.float_operators.items())
        say(f"Still computed in float: {', '.join(counts)}.")
    say()
    say(f"How far it differs from the float model, on {report.compared_samples} of those samples:")
    rows = [
        (name, _percent(each.error), f"{each.largest:.3g}", _percent(each.agreement))
        for name, each in report.outputs.items()
    ]
    agreement = "Same top class" if any(row[3] for row in rows) else ""
    say_lines(table([("Output", "Relative error", "Largest difference", agreement), *rows], "<>>>"))
    say()
    say("The layers most to blame, which --keep-float leaves as they are:")
    blamed = [
        (each.name, each.kind, _percent(each.error)) for each in report.layers[:_LAYERS_SHOWN]
    ]
    say_lines(table([("Layer", "Kind", "Error if it alone is 8-bit"), *blamed], "<<>"))
