"""What the compiler has made after each of its stages, as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from shohin.backend.codegen.target import Target
from shohin.backend.plan.steps import Access, Jump, Label, Run
from shohin.compiler.building import Builder
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Job
from shohin.compiler.pipeline import Planned
from shohin.formats.files import ModelFile
from shohin.ir.core import Constant, Input, Value, Variable
from shohin.ir.graphs import Graph

_SHOWN_ELEMENTS = 4  # Of a constant.


class _Reached(Exception):
    def __init__(self, made: Graph | Planned) -> None:
        self.made = made


def made_by(model: ModelHandle, job: Job[Any], target: Target, stage: str) -> Graph | Planned:
    """Compile, without the cache, as far as the stage that `pipeline` shows under this name."""

    def watch(name: str, made: Graph | Planned) -> None:
        if name == stage:
            raise _Reached(made)

    try:
        Builder(ModelFile(model.contents, model.path, model.loading), watch=watch).answer(
            job, target, None
        )
    except _Reached as reached:
        return reached.made
    raise AssertionError(f"there is no stage {stage!r}")


def graph_lines(graph: Graph, indent: str = "") -> Iterator[str]:
    names: dict[Value, str] = {}

    def defined(value: Value) -> str:
        return f"{names.setdefault(value, f'%{len(names)}')}: {value.type}"

    for value in graph.inputs:
        assert isinstance(value.operation, Input)
        yield f"{indent}{defined(value)} = input {value.operation.name}".rstrip()
    for node in graph.nodes:
        operation = node.operation
        if isinstance(operation, Input):
            continue
        settings: dict[str, Any] = (
            {f.name: getattr(operation, f.name) for f in fields(operation)}
            if is_dataclass(operation)
            else {}
        )
        regions = {name: each for name, each in settings.items() if isinstance(each, Graph)}
        if isinstance(operation, Constant):
            small = operation.array.size <= _SHOWN_ELEMENTS
            text = f"constant {operation.array.tolist()}" if small else "constant"
        elif isinstance(operation, Variable):
            text = f"variable {operation.name}"
        else:
            parts = [names.get(value, "?") for value in node.inputs]
            parts += [
                f"{n}={each!r}" for n, each in settings.items() if n not in (*regions, "result")
            ]
            text = f"{type(operation).__name__}({', '.join(parts)})"
        origin = f"  # {node.origin}" * bool(node.origin and node.inputs)
        yield f"{indent}{', '.join(map(defined, node.outputs))} = {text}{origin}"
        for name, region in regions.items():
            yield f"{indent}  {name}:"
            yield from graph_lines(region, indent + "    ")
    yield f"{indent}outputs {', '.join(names[value] for value in graph.outputs)}"
    for name, value in graph.updates.items():
        yield f"{indent}{name} becomes {names[value]}"


def plan_lines(planned: Planned, with_places: bool) -> Iterator[str]:
    """A step a line. Buffers have numbers or, once they are placed, offsets in the arena."""
    numbers: dict[object, int] = {}

    def shown(access: Access) -> str:
        buffer = access.buffer
        holder, offset = planned.arena.address(buffer) if with_places else (buffer, 0)
        if holder is None or holder.in_arena:
            name = f"@{offset}" if with_places else f"b{numbers.setdefault(buffer, len(numbers))}"
        else:
            name = holder.variable or "constant"
        return f"{name}:{buffer.bytes}"

    places = {step: number for number, step in enumerate(planned.schedule.steps)}
    for step, number in places.items():
        read = ", ".join(shown(each) for each in step.accesses if each.reads)
        written = ", ".join(shown(each) for each in step.accesses if each.writes)
        if isinstance(step, Run):
            kernel = type(step.kernel).__name__.removesuffix("Kernel")
            origins = f"  # {'; '.join(step.origins)}" * bool(step.origins)
            yield f"{number}: {written} = {kernel}({read}) in {step.kernel.tasks} tasks{origins}"
        elif isinstance(step, Jump):
            yield f"{number}: go to {places[step.target]}" + f" unless {read}" * bool(read)
        elif isinstance(step, Label):
            yield f"{number}:"
    if with_places:
        yield f"arena: {planned.arena.size} bytes"


def code_lines(planned: Planned) -> Iterator[str]:
    """Each distinct kernel, as LLVM's text."""
    steps = enumerate(planned.schedule.steps)
    firsts = {step.kernel: n for n, step in reversed(list(steps)) if isinstance(step, Run)}
    for kernel, number in sorted(firsts.items(), key=lambda pair: pair[1]):
        yield f"; {type(kernel).__name__}, first in step {number}"
        yield from kernel.source().splitlines()
