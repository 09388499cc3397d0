"""`--report`: one self-contained page, with no script and nothing to fetch."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path

from shohin.cli import charts, paths
from shohin.cli.progress import Progress
from shohin.cli.terminal import duration, loss_text, printable
from shohin.runtime.memory import peak_resident
from shohin.runtime.workspace import StepTime
from shohin.sizes import format_size
from shohin.training.evaluating import evaluate_last_fit
from shohin.training.plan import Plan
from shohin.training.results import Evaluation, History
from shohin.training.trainer import Trainer, session_of

_MOST_LAYERS = 25
_MOST_CLASSES = 20  # As many columns as the page is wide.
_VISIBLE_SHARE = 0.2  # An arena smaller than this share of the chart gets a second one.
_KINDS = {
    "weights": "the model itself",
    "optimiser": "what it remembers of earlier steps",
    "activations": "each layer's results",
    "gradients": "how each weight and result should change",
    "scratch": "working space",
    "data": "the batch, and room to read it",
    "interpreter": "Python, its libraries and the compiled code",
}
_STYLE = """
:root { color-scheme: light dark; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 920px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin: 2em 0 .3em }
p { margin: .3em 0 } .wide { overflow-x: auto }
dl { display: flex; flex-wrap: wrap; gap: .8em 2.5em } dt { opacity: .7; font-size: 13px }
dd { margin: 0; font-size: 1.3em }
svg { width: 100%; display: block } text { font-size: 12px; fill: currentColor }
.grid { stroke: var(--faint) } .limit { stroke: currentColor; stroke-dasharray: 6 4 }
.pair { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)) }
.pair { gap: 20px } .wide svg { min-width: 640px }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.2em; justify-content: center; font-size: 13px }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th { font-weight: normal; text-align: left; overflow-wrap: anywhere }
td { text-align: right; white-space: nowrap; padding: 1px .8em; font-variant-numeric: tabular-nums }
.bar { width: 40% } .bar div { height: .9em; background: #0072b2 }
.matrix { width: auto } .matrix th { white-space: nowrap; padding: .3em .6em; text-align: right }
.matrix tr:first-child th { vertical-align: bottom; text-align: center; min-width: 1.6em }
.matrix tr:first-child span { writing-mode: vertical-rl; rotate: 180deg }
.matrix tr + tr td { border: 1px solid var(--faint); text-align: center; padding: .5em }
"""


def write_plan_report(path: Path, model: Path, trainer: Trainer) -> None:
    plan, steps = trainer.plan, trainer.profile()
    figures = [
        ("Predicted peak", format_size(plan.peak)),
        ("Step time", duration(sum(step.seconds for step in steps))),
    ]
    sections = [_facts(plan, figures), _memory(plan), _layers(steps)]
    _write(path, f"Plan for {model.name}", sections)


def write_fit_report(
    path: Path, model: Path, trainer: Trainer, history: History, progress: Progress
) -> None:
    result, plan = evaluate_last_fit(session_of(trainer)), trainer.plan
    part = "validation" if history.best else "training"
    figures = [(f"{part.capitalize()} loss", loss_text(result.loss))]
    if result.perplexity is not None:
        figures.insert(0, (f"{part.capitalize()} perplexity", f"{result.perplexity:.2f}"))
    if result.accuracy is not None:
        figures.insert(0, (f"{part.capitalize()} accuracy", f"{result.accuracy:.1%}"))
    if result.mean_iou is not None:
        figures.insert(0, ("Mean IoU", f"{result.mean_iou:.1%}"))
    if history.best is not None:
        figures.append(("Best epoch", f"{history.best.number} of {len(history.epochs)}"))
    if progress.step_seconds is not None:
        figures.append(("Step time", duration(progress.step_seconds)))
    figures.append(("Peak memory", format_size(max(peak_resident(), plan.compile_peak or 0))))
    sections = [
        _facts(plan, figures),
        _curves(history, progress.curve),
        _classes(result, part),
        _confusion(result, trainer.class_names, part),
        _memory(plan),
        _layers(trainer.profile()),
    ]
    _write(path, f"Fine-tuning {model.name}", sections)


def _write(path: Path, title: str, sections: Sequence[str]) -> None:
    title = escape(printable(title))
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{''.join(sections)}</html>\n"
    )
    with paths.writing(path) as file:
        file.write(page.encode(errors="replace"))


def _facts(plan: Plan, figures: Sequence[tuple[str, str]]) -> str:
    budget = [("Budget", format_size(plan.budget))] if plan.budget else []
    return charts.facts([*figures, *budget, ("Trained parameters", f"{plan.trained_parameters:,}")])


def _memory(plan: Plan) -> str:
    count = max(map(len, plan.timeline.values()))
    steady = {kind: size for kind, size in plan.by_kind.items() if kind not in plan.timeline}
    layers = {kind: [size] * count for kind, size in reversed(steady.items())} | plan.timeline
    limits = {"Predicted peak": plan.peak} | ({"Budget": plan.budget} if plan.budget else {})
    across = "Operations of one training step, in order"
    chart = charts.stacked(layers, limits, across)
    if plan.arena < _VISIBLE_SHARE * max(limits.values()):
        chart += "<p>The part that changes during a step, enlarged:</p>"
        chart += charts.stacked(plan.timeline, {}, across)
    rows = [
        (f"{kind.capitalize()}: {_KINDS[kind]}" if kind in _KINDS else kind, size)
        for kind, size in plan.by_kind.items()
    ]
    table = charts.bars(rows, lambda size: format_size(int(size)))
    return f"<h2>Memory</h2>{chart}<p>At the peak:</p>{table}<p>{escape(_savings(plan))}</p>"


def _savings(plan: Plan) -> str:
    """What was done to fit the budget, and what it costs."""
    means = [
        f"works on {plan.micro_batch} of a batch's {plan.batch_size} samples at a time"
        * (plan.micro_batch < plan.batch_size),
        "uses slower methods that need less memory" * plan.lean_algorithms,
        "computes some results twice instead of keeping them" * (plan.recomputed_segments > 1),
        f"keeps these on disk until they are needed: {', '.join(plan.paged_kinds)}"
        * bool(plan.paged_kinds),
    ]
    if not plan.budget or not any(means):
        return "Training fits the budget as it is." if plan.budget else "No budget was set."
    writes = f", and writes {format_size(plan.written)} to disk" * bool(plan.written)
    return (
        f"To fit the budget, training {'; '.join(filter(None, means))}. "
        f"A step takes about {plan.slowdown:.2f} times as long as with no budget{writes}."
    )


def _layers(steps: Sequence[StepTime]) -> str:
    seconds: defaultdict[str, float] = defaultdict(float)
    for step in steps:
        origin = step.origins[0] if step.origins else step.kernel
        if re.match("update of |gradient norm", origin):
            origin = "Updating the weights"
        # TensorFlow's converter names a layer after everything that it merged into it.
        seconds[re.sub(r";.*?('?)$", r"\1", origin.removeprefix("gradient of "))] += step.seconds
    rows, total = sorted(seconds.items(), key=lambda each: -each[1]), sum(seconds.values()) or 1
    if len(rest := rows[_MOST_LAYERS:]) > 1:
        rows[_MOST_LAYERS:] = [(f"{len(rest)} others", sum(time for _, time in rest))]
    table = charts.bars(rows, lambda time: f"{duration(time)}, {time / total:.0%}")
    return (
        "<h2>Time by layer</h2><p>Each layer's part of one training step. "
        f"Where several layers run as one, the first is given their time.</p>{table}"
    )


def _curves(history: History, steps: Sequence[tuple[int, float]]) -> str:
    def series(field: str, scale: float = 1) -> charts.Points:
        points = ((epoch.number, getattr(epoch, field)) for epoch in history.epochs)
        return [(number, scale * value) for number, value in points if value is not None]

    length = history.steps / len(history.epochs)
    losses = {
        "training": series("loss"),
        "validation": series("validation_loss"),
        "each step": [(step / length, loss) for step, loss in steps],
    }
    accuracy = {
        "training": series("accuracy", 100),
        "validation": series("validation_accuracy", 100),
        "validation IoU": series("validation_iou", 100),
    }
    best = history.best.number if history.best else None
    pair = charts.curves(losses, "Loss", None, best)
    pair += charts.curves(accuracy, "Accuracy, %", 100, best)
    return f'<h2>Learning</h2><div class="pair">{pair}</div>'


def _classes(result: Evaluation, part: str) -> str:
    scores = result.iou or result.recall
    if not scores:
        return ""
    title, meaning = "Recall", f"The share of each class in the {part} data that the model finds."
    if result.iou:
        title = "IoU"
        meaning = (
            f"For each class in the {part} data: the pixels that both the mask and the model give "
            "to it, as a share of those that either does."
        )
    weakest = sorted(scores, key=scores.__getitem__)[:_MOST_CLASSES]
    meaning += f" These are the {len(weakest)} weakest classes." * (len(weakest) < len(scores))
    table = charts.bars([(str(key), scores[key]) for key in weakest], "{:.1%}".format, 1)
    return f"<h2>{title} by class</h2><p>{meaning}</p>{table}"


def _confusion(result: Evaluation, names: Sequence[str] | None, part: str) -> str:
    if not result.confusion:
        return ""
    mistakes: Counter[int] = Counter()
    for (true, predicted), count in result.confusion.items():
        for number in (true, predicted):
            mistakes[number] += count * (true != predicted)
    shown = sorted(number for number, _ in mistakes.most_common(_MOST_CLASSES))
    note = f" These are the {len(shown)} most confused classes." * (len(shown) < len(mistakes))
    table = charts.matrix(result.confusion, {n: names[n] if names else str(n) for n in shown})
    by_position = sum(result.confusion.values()) > result.samples
    counted = f"each {'pixel' if result.iou else 'label'} of " * by_position
    return (
        f"<h2>Confusion</h2><p>The exported model on {counted}the {result.samples} {part} samples. "
        f"Rows are true classes, and columns predicted ones.{note}</p>{table}"
    )
