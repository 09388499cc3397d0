"""Compiles a training step for an export, beside a forward pass that shares its weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shohin.backend.kernels.kernel import Machine
from shohin.compiler.inference import arguments
from shohin.compiler.requests import Choices, Examine, Prepare, Train
from shohin.compiler.trainable import any_shapes
from shohin.compiler.training import TrainingCompiler
from shohin.deploy.inference import Builder, exported_graph, fixed_shape
from shohin.deploy.layout import Deployment, Entry, Layout, TrainingEntry
from shohin.errors import InputError, MemoryBudgetError
from shohin.formats.source import Source
from shohin.runtime.abi import WEIGHTS
from shohin.sizes import MEBIBYTE, format_size
from shohin.specs import Shape, TensorSpec, dtype_named
from shohin.training.budget import Demands, Search
from shohin.training.options import Options
from shohin.training.trainer import Trainer, session_of


def _batch_shape(spec: TensorSpec, options: Options) -> Shape:
    if spec.shape == ():
        return ()
    if spec.shape is not None and len(spec.shape) == 1:
        return (options.batch_size,)
    return (options.batch_size, *(options.shapes.get(spec.name) or fixed_shape(spec, None))[1:])


class _Exporter:
    def __init__(self, source: Source, machine: Machine, options: Options, digest: str) -> None:
        self.machine, self.options, self.digest = machine, options, digest
        self.compiler = TrainingCompiler(source, machine.target)
        self.shapes = tuple(_batch_shape(spec, options) for spec in source.inputs)
        examined = Examine(Prepare(options.task(options.classes), self.shapes), self.shapes)
        self.model = self.compiler.trainable(examined.prepared)
        self.request = Train(examined, "step", Choices(), machine.threads)
        self.behaviour = self._facts(examined)
        classes = self.behaviour["output_shape"][self.behaviour["class_axis"]]
        if options.loss == "cross_entropy" and classes == 1:
            raise InputError("cross_entropy needs two classes or more; for one output, use bce")

    def _facts(self, request: Examine | Train) -> dict[str, Any]:
        return self.compiler.answer(request, Builder(self.machine).save)[0]

    def search(self, other_bytes: int) -> Search:
        """`other_bytes` stands for all that the planner's own estimate leaves out."""
        return Search(
            lambda choices: self._facts(replace(self.request, choices=choices, plan_only=True)),
            Demands(0, other_bytes, 0, 0),
            self.options.batch_size if self.behaviour["divisible"] else 1,
            can_page=False,
        )

    def _run(self, builder: Builder, choices: Choices) -> Entry:
        source, given = self.model.source, self.options.shapes
        wanted = [
            given.get(spec.name) or (shape and (1, *shape[1:]))
            for spec, shape in zip(source.inputs, self.shapes, strict=True)
        ]
        inputs = arguments(source, any_shapes(source, wanted)[0])
        graph = self.model.adapted(exported_graph(source, inputs, self.model.stand_ins()))
        return Entry(builder.program(graph, choices.winograd), source.inputs, source.outputs)

    def _step(self, builder: Builder, choices: Choices) -> TrainingEntry:
        options = self.options
        _, program = self.compiler.answer(replace(self.request, choices=choices), builder.save)
        assert program is not None
        pairs = zip(self.model.source.inputs, self.shapes, strict=True)
        inputs = [replace(spec, shape=shape) for spec, shape in pairs]
        if options.labelled:
            dtype = dtype_named(program.inputs[len(inputs)].dtype)
            inputs.append(TensorSpec("labels", self.behaviour["output_shape"], dtype))
        fewest = 1 if self.behaviour["separable"] else options.batch_size
        return TrainingEntry(
            program, inputs, [], options.rate, options.batch_size, fewest, options.sum_over_batch
        )

    def layout(self, choices: Choices) -> Layout:
        builder, options, tensors = Builder(self.machine), self.options, self.model.tensors
        run, step = self._run(builder, choices), self._step(builder, choices)
        initial = {WEIGHTS + name: np.asarray(each.contents) for name, each in tensors.items()}
        manifest = {
            "model": self.digest,
            "trainer": {
                "loss": options.loss,
                "train": options.train,
                "classes": options.classes,
                "batch_size": options.batch_size,
                "batch_norm": options.batch_norm,
                "seed": options.seed,
                "from_scratch": options.from_scratch,
                "shapes": options.shapes,
            },
            "trained": {
                name: {"tensor": WEIGHTS + name, "order": each.order}
                for name, each in tensors.items()
            },
        }
        initial |= self.model.source.state
        target = self.machine.target
        return Layout(Deployment(target, builder.constants, run, step, initial, manifest))


def deploy_training(source: Source, machine: Machine, trainer: Trainer) -> Layout:
    """The fastest export of the trainer's step whose `total_bytes` is within its budget."""
    session = session_of(trainer)
    exporter = _Exporter(source, machine, session.options, session.description.digest())
    budget, other_bytes = session.options.memory, 0
    found = exporter.search(other_bytes).fastest()
    layout = exporter.layout(found.choices)
    while budget is not None and layout.total_bytes > budget:
        # Correcting the estimate by what this plan really took also rules the plan out.
        other_bytes += layout.total_bytes - found.peak
        try:
            found = exporter.search(other_bytes).within(budget)
        except MemoryBudgetError as error:
            raise MemoryBudgetError(
                f"the export does not fit in {format_size(budget)}: the smallest budget that does "
                f"is {error.minimum // MEBIBYTE}MiB. What would lower it: training fewer weights, "
                "--optimizer sgd, smaller inputs, a smaller batch, or fewer threads",
                error.minimum,
            ) from None
        layout = exporter.layout(found.choices)
    return layout
