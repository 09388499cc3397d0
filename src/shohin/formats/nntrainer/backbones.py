"""Backbones: another INI file's layers, spliced in, or a whole model as one frozen layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.files import ModelFile, map_file
from shohin.formats.nntrainer import recognises
from shohin.formats.nntrainer.document import RESERVED, Section, check_section_count, parse
from shohin.formats.nntrainer.registry import Layer, dimensions
from shohin.formats.source import Source, lowering
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ir.graphs import Graph
from shohin.ir.shapes import require
from shohin.specs import Shape, filled
from shohin.transforms.batching import batched

MAXIMUM_NESTING = 32


def _sample_shape(shape: Shape) -> Shape:
    """NNTrainer fills its four axes from the right, whatever they mean to the backbone."""
    if len(shape) > 4 or (len(shape) == 4 and shape[0] != 1):
        raise UnsupportedError(f"a backbone's tensor of {list(shape)} is not one sample")
    return (1, 1, 1, *shape)[-3:]


class Opaque:
    """A model of another format. It is written for one sample, and runs on each."""

    def __init__(self, file: ModelFile, source: Source) -> None:
        self.file, self.source = file, source
        for spec in (*source.inputs, *source.outputs):
            if spec.dtype != FLOAT32 or spec.shape is None:
                raise UnsupportedError(f"a backbone must take and give float32, found {spec}")
        if source.state or source.companions:
            raise UnsupportedError("a backbone must be one file, with no state between calls")
        self._shapes = [filled(spec.shape or ()) for spec in source.inputs]

    def __call__(self, layer: Layer, *inputs: Value) -> list[Value]:
        wanted = [":".join(map(str, _sample_shape(shape))) for shape in self._shapes]
        found = list(map(dimensions, inputs))
        require(found == wanted, f"it takes {' and '.join(wanted)}, found {' and '.join(found)}")
        arguments = tuple(ops.argument(shape, FLOAT32) for shape in self._shapes)
        single = Graph(arguments, tuple(self.source.lower(arguments, {}).outputs))
        size = inputs[0].shape[0]
        stacked = [
            ops.reshape(x, (size, *shape)) for x, shape in zip(inputs, self._shapes, strict=True)
        ]
        outputs = batched(single, stacked, size)
        return [ops.reshape(y, (size, *_sample_shape(y.shape[1:]))) for y in outputs]


@dataclass
class Backbones:
    load: Callable[[ModelFile], Source]
    opaque: dict[str, Opaque] = field(default_factory=dict)  # By layer.
    files: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _spliced: set[Path] = field(default_factory=set)
    _count: int = 0

    def resolve(
        self, file: ModelFile, sections: Sequence[Section], depth: int = 0
    ) -> list[Section]:
        """The sections, with each INI backbone's layers in its place."""
        self._count += len(sections)
        check_section_count(self._count)
        resolved = []
        for section in sections:
            if "backbone" not in section or section.name in RESERVED:
                resolved.append(section)
                continue
            with lowering(f"backbone {section.title!r} on {section.place('backbone')}"):
                path = file.neighbour(section.path("backbone"))
                other = map_file(path)
                self.files.append(path)
                if recognises(other.contents):
                    resolved += self._splice(section, path, other, depth)
                    continue
                self.opaque[section.name] = Opaque(other, self.load(other))
                resolved.append(section)
                if section.flag("trainable"):
                    self.warnings.append(f"the backbone {path.name} is frozen, as in NNTrainer")
        return resolved

    def _splice(self, section: Section, path: Path, file: ModelFile, depth: int) -> list[Section]:
        if path.resolve() in self._spliced:
            raise ModelError(f"{path.name} is spliced in twice, or into itself")
        if depth >= MAXIMUM_NESTING:
            raise ModelError(f"backbones may be nested {MAXIMUM_NESTING} deep")
        self._spliced.add(path.resolve())
        self.warnings += [
            f"{section.place(key)}: {key} has no effect on an INI backbone, as in NNTrainer"
            for key in section.entries
            if key not in ("backbone", "trainable")
        ]
        own = [each for each in parse(file.contents, path.name)[1] if each.name not in RESERVED]
        if not own:
            raise ModelError(f"{path.name} has no layers")
        trainable = section.flag("trainable", True)
        return [
            layer.with_value("trainable", str(trainable).lower())
            if layer.flag("trainable", True) != trainable
            else layer
            for layer in self.resolve(file, own, depth + 1)
        ]
