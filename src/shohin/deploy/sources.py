"""The C sources of an export: its header and an example, from the templates beside this file."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from string import Template

from shohin.backend.codegen.cpus import support_test
from shohin.deploy import symbols
from shohin.deploy.layout import Layout
from shohin.runtime.program import Port
from shohin.specs import TensorSpec


def _string(text: str) -> str:
    """Names come from the model file, so nothing in one may end the literal or form a trigraph."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return '"' + "".join(escaped) + '"'


def _tensors(
    layout: Layout, specs: Sequence[TensorSpec], ports: Sequence[Port], is_step: bool = False
) -> str:
    """A step's ports have an axis of micro-batches in front, which C need not know about."""
    rows = []
    for spec, port in zip(specs, ports, strict=False):
        extents = tuple(spec.shape or ()) if is_step else port.shape
        scale, zero_point = 0.0, 0
        if spec.quantization is not None and len(spec.quantization.scale) == 1:
            scale, zero_point = spec.quantization.scale[0], spec.quantization.zero_point[0]
        shape = "{" + ", ".join(map(str, extents or [0])) + "}"
        place = [port.bytes, layout.tensors + port.offset]
        if layout.deployment.ranges:  # Sizes are then cells, which the header looks up.
            place = [port._replace(shape=()).bytes, port.offset]
        fields = [_string(spec.name), _string(port.dtype), len(extents), shape, *place]
        fields += [repr(float(scale)), zero_point]
        rows.append("    {" + ", ".join(map(str, fields)) + "},")
    return "\n".join([*rows, "    {NULL, NULL, 0, {0}, 0, 0, 0.0, 0},"])


def _failures(layout: Layout) -> str:
    refusal = f'    case {symbols.BAD_SHAPE}: return "the object does not take these extents";\n'
    return refusal * bool(layout.deployment.ranges) + "".join(
        f"    case {symbols.failure_base(layout, name) + number}: return "
        f"{_string(': '.join([*filter(None, step.origins), step.complaint]))};\n"
        for name, program in layout.programs.items()
        for number, step in enumerate(program.steps)
        if step.complaint
    )


def _template(name: str) -> Template:
    return Template(resources.files(__package__).joinpath(name).read_text())


def _tensor_tables(layout: Layout, names: dict[str, str]) -> str:
    run, ranges = layout.deployment.run, layout.deployment.ranges
    tables = {
        "inputs": _tensors(layout, run.inputs, run.program.inputs),
        "outputs": _tensors(layout, run.outputs, run.program.outputs),
    }
    if ranges is None:
        return _template("tensors.h.in").substitute(names | tables)
    lines = [
        # A name must not end the comment.
        f" *   {_string(each.description).replace('*', '_')}, "
        f"{each.values[0]} to {each.values[-1]}\n"
        for each in ranges.extents
    ]
    return _template("resizing.h.in").substitute(
        names | tables,
        descriptions="".join(lines),
        count=len(lines),
        bad_shape=symbols.BAD_SHAPE,
        cells_offset=layout.cells,
        tensors_offset=layout.tensors,
    )


def header_source(layout: Layout, prefix: str) -> str:
    deployment = layout.deployment
    run, step = deployment.run, deployment.step
    ports = [port for each in layout.programs.values() for port in (*each.inputs, *each.outputs)]
    includes, supported = support_test(deployment.target)
    names = {"name": prefix, "NAME": prefix.upper()}
    training = ""
    if step is not None:
        training = _template("training.h.in").substitute(
            names,
            rate=f"{float(step.rate)!r}f",
            batch_size=step.batch_size,
            fewest=step.fewest_samples,
            input_count=len(step.inputs),
            inputs=_tensors(layout, step.inputs, step.program.inputs, is_step=True),
        )
    return _template("model.h.in").substitute(
        names,
        architecture=deployment.target.architecture,
        includes=includes,
        supported=supported,
        arena_bytes=layout.arena_bytes,
        weights_bytes=layout.weights_bytes,
        state_offset=layout.state,
        state_bytes=layout.state_bytes,
        threads=layout.threads,
        rank=max([1, *(len(port.shape) for port in ports)]),
        input_count=len(run.inputs),
        output_count=len(run.outputs),
        tensors=_tensor_tables(layout, names),
        bad_arena=symbols.BAD_ARENA,
        bad_weights=symbols.BAD_WEIGHTS,
        bad_state=symbols.BAD_STATE,
        bad_threads=symbols.BAD_THREADS,
        bad_samples=symbols.BAD_SAMPLES,
        not_finite=symbols.NOT_FINITE,
        failures=_failures(layout),
        training=training,
    )


def example_source(prefix: str) -> str:
    return _template("example.c.in").substitute(name=prefix, NAME=prefix.upper())
