"""`shohin demo`."""

from __future__ import annotations

from pathlib import Path

import click

from shohin.cli import options, paths
from shohin.cli.progress import Progress
from shohin.cli.terminal import duration, say
from shohin.sizes import format_size

_FILES = Path(__file__).parents[1] / "demo"
_EPOCHS = 5
_RATE = 1e-3


@click.command(short_help="Fine-tune the small network that comes with Shohin.")
@click.option("-o", "--output", type=options.NEW_FILE, help="Keep the fine-tuned model.")
@click.option("--memory", default="64MiB", show_default=True, help="Cap peak resident memory.")
@options.threads_option
def demo(output: Path | None, memory: str, threads: int | None) -> None:
    """Teach a network that knows clothes to tell shoes apart. It needs no network connection."""
    from shohin.runtime.memory import peak_resident
    from shohin.training.optimizers import AdamW
    from shohin.training.trainer import Trainer

    if output is not None:
        paths.check_outputs([output], [])
        paths.check_export(output, "ONNX")
    say("A small network has learnt seven kinds of clothes, and has never seen a shoe.")
    say("The images are from Fashion-MNIST, by Zalando Research (MIT licence).")
    say()
    progress, unseen = Progress(), _FILES / "shoes-unseen.npz"
    trainer = Trainer(
        _FILES / "clothes.onnx",
        optimizer=AdamW(_RATE),
        classes=3,
        memory=memory,
        threads=threads,
        schedule="cosine",
    )
    with progress.bar, trainer:
        progress.bar.wait("Compiling")
        before = trainer.evaluate(unseen)
        trainer.fit(_FILES / "shoes-train.npz", _EPOCHS, callback=progress)
        after = trainer.evaluate(unseen)
        if output is not None:
            trainer.export(output)
    say()
    say(
        f"Accuracy on {after.samples} unseen images: "
        f"{before.accuracy:.1%} before, {after.accuracy:.1%} after"
    )
    step = duration(progress.step_seconds or 0)
    say(f"Step time {step}, peak memory {format_size(peak_resident())} (budget {memory})")
    if output is not None:
        say(f"Wrote {output}")
    say()
    say("Next, your own: shohin fit MODEL.onnx FOLDER_OF_CLASS_FOLDERS -o tuned.onnx")
