"""The compiler's answers to the requests of a trainer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shohin import ops
from shohin.backend.codegen.target import Target
from shohin.backend.kernels.kernel import Machine
from shohin.backend.plan.costs import estimate
from shohin.compiler import trainable
from shohin.compiler.assembly import SaveWeights, assemble
from shohin.compiler.inference import arguments
from shohin.compiler.pipeline import Planned, plan_graph
from shohin.compiler.requests import Examine, Export, Prepare, Train
from shohin.compiler.trainable import Trainable
from shohin.errors import ShohinError
from shohin.formats.files import map_file
from shohin.formats.source import Source
from shohin.formats.writing import write_model
from shohin.ir.contraction import Conv, Matmul
from shohin.ir.control import Scan
from shohin.ir.core import Primitive, Value
from shohin.ir.gradient import reached
from shohin.ir.graphs import Graph
from shohin.runtime.program import Program
from shohin.specs import Shape, TrainingSettings
from shohin.transforms.autodiff import losses, optimizers
from shohin.transforms.autodiff.prefix import split_frozen_prefix
from shohin.transforms.autodiff.step import Objective, is_micro_batch_loop, step_graph
from shohin.transforms.batching import in_parts
from shohin.transforms.lowering import scan_as_while
from shohin.transforms.passes import rewrite

Facts = dict[str, Any]


class TrainingCompiler:
    def __init__(self, source: Source, target: Target) -> None:
        self._source, self._target = source, target
        self._trainable: tuple[Prepare, Trainable] | None = None
        self._estimated: dict[Train, Planned] = {}

    def classes(self) -> int | None:
        try:
            return trainable.classes_of(*trainable.survey(self._source, None))
        except ShohinError:
            return None

    def trainable(self, request: Prepare) -> Trainable:
        if self._trainable is None or self._trainable[0] != request:
            self._trainable = request, Trainable(self._source, request)
        return self._trainable[1]

    def answer(
        self, request: Prepare | Examine | Train | Export, save: SaveWeights
    ) -> tuple[Facts, Program | None]:
        if isinstance(request, Prepare):
            return self._prepare(self.trainable(request), save), None
        if isinstance(request, Examine):
            return self._examine(self.trainable(request.prepared), request.shapes), None
        if isinstance(request, Export):
            self._export(self.trainable(request.prepared), request)
            return {}, None
        model = self.trainable(request.examined.prepared)
        if request.purpose == "calibrate":
            return self._calibration(model, request, save)
        planned = self._latest_plan(model, request)
        if planned is None:
            return {}, None
        facts = estimate(planned.schedule, planned.arena, self._parts(request))
        facts["features"] = sum(value.type.bytes for value in planned.graph.outputs)
        facts["boundary"] = facts["features"] + sum(
            value.type.bytes for value in planned.graph.inputs
        )
        if request.plan_only:
            return facts, None
        facts |= {"timeline": planned.arena.timeline(), "placements": planned.arena.alternatives()}
        prefixes = optimizers.moment_prefixes(model.task.optimizer) if request.paged else []
        paged = {prefix + name for prefix in prefixes for name in model.weights}
        return facts, assemble(planned, save, paged)

    def _prepare(self, model: Trainable, save: SaveWeights) -> Facts:
        return {
            "moments": optimizers.moment_prefixes(model.task.optimizer),
            "needs_calibration": bool(self._calibration_values(model, model.shapes)[1]),
            "tensors": {
                name: {
                    "shape": stored.array.shape,
                    "order": stored.order,
                    "dtype": model.variables[name].dtype.name,
                    "is_statistic": stored.is_statistic,
                    "contents": save(stored.contents),
                }
                for name, stored in model.tensors.items()
            },
        }

    def _examine(self, model: Trainable, shapes: Sequence[Shape]) -> Facts:
        graph, apart = model.forward(shapes)
        (output,), loss = graph.outputs, model.task.loss
        separable = apart and not model.task.batch_norm
        flowing = reached(output)
        halves = split_frozen_prefix(graph) if separable else None
        return {
            "separable": separable,
            "divisible": separable and model.is_divisible(shapes),
            "has_prefix": bool(
                halves and any(isinstance(n.operation, Conv | Matmul) for n in halves[0].nodes)
            ),
            "unreached": [name for name, value in model.weights.items() if value not in flowing],
            "output_shape": output.shape,
            "class_axis": losses.class_axis(output, model.classes),
            "absorbed": losses.absorbed(loss, output) is not None,
            "probabilities": losses.are_probabilities(loss, output),
        }

    def _parts(self, request: Train) -> int:
        shapes, size = request.examined.shapes, request.choices.micro_batch
        return shapes[0][0] // size if size else 1

    def _latest_plan(self, model: Trainable, request: Train) -> Planned | None:
        """A search tends to end on the plan that it then asks the code of."""
        key = replace(request, paged=False, plan_only=False)
        planned = self._estimated.pop(key, None)
        self._estimated.clear()
        planned = planned or self._plan(model, request)
        if planned and request.plan_only:
            self._estimated[key] = planned
        return planned

    def _plan(self, model: Trainable, request: Train) -> Planned | None:
        """None if the request needs a frozen prefix, and none can be split off."""
        choices, parts, task = request.choices, self._parts(request), model.task
        shapes = request.examined.shapes
        forward, _ = model.forward([(n[0] // parts, *n[1:]) if parts > 1 else n for n in shapes])
        machine = Machine(self._target, request.threads)
        if request.purpose == "prefix" or request.after_prefix:
            if (halves := split_frozen_prefix(forward)) is None:
                return None
            if request.purpose == "prefix":
                return plan_graph(in_parts(halves[0], parts), machine, choices.winograd)
            forward = halves[1]
        axis = losses.class_axis(forward.outputs[0], model.classes)
        own = model.source.training or TrainingSettings()
        objective = Objective(
            task.loss, axis, task.batch_norm, task.seed, task.optimizer, task.clip_norm, own
        )
        graph = step_graph(
            forward, model.weights, objective, request.purpose, parts, choices.segments
        )

        def pack_each_turn(operation: Primitive, inputs: list[Value]) -> list[Value] | None:
            if isinstance(operation, Scan) and is_micro_batch_loop(operation):
                return scan_as_while(operation, inputs, hoist=False)
            return None

        def adjust(graph: Graph) -> Graph:
            return graph if choices.hoist else rewrite(graph, [pack_each_turn])

        return plan_graph(graph, machine, choices.winograd, adjust)

    def _calibration_values(
        self, model: Trainable, shapes: Sequence[Shape]
    ) -> tuple[list[Value], dict[str, Value]]:
        source, inputs = model.source, arguments(model.source, shapes)
        state = {name: ops.constant(array) for name, array in source.state.items()}
        return inputs, dict(source.calibration_values(inputs, state | model.stand_ins()))

    def _calibration(
        self, model: Trainable, request: Train, save: SaveWeights
    ) -> tuple[Facts, Program]:
        """A program that gives the lowest and the highest value of each tensor in "names"."""
        inputs, values = self._calibration_values(model, request.examined.shapes)
        ranges = [
            ops.stack([ops.reduce_min(each), ops.reduce_max(each)]) for each in values.values()
        ]
        graph = model.adapted(Graph(tuple(inputs), tuple(ranges)))
        planned = plan_graph(
            graph, Machine(self._target, request.threads), request.choices.winograd
        )
        return {"names": list(values)}, assemble(planned, save)

    def _export(self, model: Trainable, request: Export) -> None:
        state, offset, contents = map_file(Path(request.state)).contents, 0, {}
        for name, variable in model.variables.items():
            stored = np.frombuffer(state, variable.dtype, variable.size, offset)
            contents[name] = stored.reshape(variable.shape)
            offset += stored.nbytes
        source = model.with_contents(contents)
        if request.ranges:
            source = source.with_ranges(request.ranges)
        write_model(source, Path(request.path), request.metadata)
