"""An NNTrainer model as a Source."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from shohin import ops
from shohin.errors import InputError, ModelError
from shohin.formats.files import ModelFile, map_file
from shohin.formats.nntrainer import writing
from shohin.formats.nntrainer.backbones import Backbones
from shohin.formats.nntrainer.document import Section, parse
from shohin.formats.nntrainer.network import Network
from shohin.formats.nntrainer.settings import refused, training_settings
from shohin.formats.nntrainer.weights import Weight, contents, fits, read_weights
from shohin.formats.source import Lowered, Opener, Source, lowering
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.specs import Array, Shape, TensorSpec, TrainingSettings

_LIKENESS = (
    0.75  # Of two names, where one may be a slip for the other: "modle" and "model" have 0.8.
)


@dataclass(frozen=True)
class Model:
    network: Network
    settings: TrainingSettings
    preamble: Sequence[str]
    companions: Sequence[Path]
    arrays: Mapping[str, Array]  # The weights that do not come from their initialisers.
    seed: int = 0
    resized: bool = False  # Whether the weights no longer fit the original INI file.
    destination: Path = Path("model.ini")

    @property
    def stored(self) -> list[Weight]:
        """The weights, in the order of the .bin that goes with this INI file."""
        first = writing.is_first_layout(self.preamble)
        return list((self.network.weights if first else self.network.stored).values())


def _check_case(keys: Section, absent: Path) -> None:
    """Refuse a save_path that differs from a file's name only in case. Windows would find it."""
    with suppress(OSError):
        for name in os.listdir(absent.parent):
            if name.casefold() == absent.name.casefold():
                raise keys.wrong("save_path", f"the letter case of the file {name!r}")


def _likely_meant(folder: Path, saved: str, weights: Sequence[Weight]) -> str | None:
    """A file of the right size for these weights, whose path is nearly this absent one."""
    found = [folder]
    for part in Path(saved).parts:
        stem = Path(part).stem
        found = [
            each
            for parent in found
            for each in sorted(parent.glob("*"))
            if SequenceMatcher(None, stem, each.stem).ratio() >= _LIKENESS
        ]
    for path in filter(Path.is_file, found):
        with suppress(ModelError):
            if fits(map_file(path), weights):
                return path.relative_to(folder).as_posix()
    return None


def _with_saved_weights(model: Model, file: ModelFile) -> Model:
    keys, settings = model.network.reserved["model"], model.settings
    if "save_path" not in keys or file.path is None:
        return model
    saved = keys.path("save_path")
    if "\0" in saved or "\N{REPLACEMENT CHARACTER}" in saved:
        raise keys.wrong("save_path", "a file's name; if it has accents, save this file as UTF-8")
    path = file.path.absolute().parent / saved
    # The file is listed even if it is absent, so that the model is compiled again once it appears.
    model = replace(model, companions=[*model.companions, path])
    if not os.path.lexists(path):
        if not os.path.isabs(saved) and ".." not in Path(saved).parts:
            _check_case(keys, path)
            if model.stored and (
                meant := _likely_meant(file.path.absolute().parent, saved, model.stored)
            ):
                doubt = (
                    f"{keys.place('save_path')}: save_path is {saved!r}, which does not exist, so "
                    f"the model has no weights; did you mean {meant!r}?"
                )
                warnings = (*settings.warnings, doubt)
                return replace(
                    model, settings=replace(settings, misspelling=doubt, warnings=warnings)
                )
        return model
    arrays, mid_run = read_weights(map_file(file.neighbour(saved)), model.stored)
    if mid_run and not settings.restarts:
        settings = refused(
            settings,
            f"{keys.place('continue_train')}: the optimizer's state in {saved} cannot be taken "
            "up; remove continue_train to go on from the weights alone",
        )
    return replace(model, arrays=arrays, settings=replace(settings, untrained=False))


def read_model(file: ModelFile, load: Callable[[ModelFile], Source]) -> IniSource:
    with lowering(file.name):
        preamble, sections = parse(file.contents)
        backbones = Backbones(load)
        network = Network(backbones.resolve(file, sections), backbones.opaque)
        settings = training_settings(network, backbones.warnings)
        model = Model(network, settings, preamble, backbones.files, {})
        return IniSource(_with_saved_weights(model, file))


def _spec(name: str, title: str, sample: Shape) -> TensorSpec:
    """Names are in lower case, as in NNTrainer; the file's own spelling is an alias."""
    spelt = title + name[len(title) :]
    return TensorSpec(name, ("batch", *sample), FLOAT32, aliases=(spelt,) * (spelt != name))


class IniSource(Source):
    def __init__(self, model: Model) -> None:
        network, self._model = model.network, model
        self.format = "NNTrainer INI" + (", untrained" if model.settings.untrained else "")
        self.inputs = [
            _spec(name, network.nodes[name].keys.title, shape)
            for name, shape in network.inputs.items()
        ]
        self.outputs = [
            _spec(each.name, each.node.keys.title, each.value.shape[1:]) for each in network.outputs
        ]
        self.operators = Counter(node.kind for node in network.nodes.values())
        weights = network.weights.values()
        self.parameters, self.statistics = (
            contents(
                [each for each in weights if each.is_statistic == kind], model.arrays, model.seed
            )
            for kind in (False, True)
        )
        self.metadata = writing.read_metadata(model.preamble)
        self.training = model.settings
        self.companions = model.companions

    def _array(self, weight: Weight) -> Array:
        return (self.statistics if weight.is_statistic else self.parameters)[weight.name]

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        def supply(weight: Weight) -> Value:
            return tensors.get(weight.name) or ops.constant(self._array(weight))

        return Lowered([output.value for output in self._model.network.build(inputs, supply)])

    def initialized(self, seed: int, from_scratch: bool) -> IniSource:
        """Frozen layers keep their saved weights even from scratch: nothing would train them."""
        model, arrays = self._model, self._model.arrays
        if from_scratch:
            arrays = {n: a for n, a in arrays.items() if not model.network.weights[n].trained}
        elif seed == model.seed:
            return self
        return IniSource(replace(model, seed=seed, arrays=arrays))

    def with_tensors(self, tensors: Mapping[str, Array]) -> IniSource:
        model, network = self._model, self._model.network
        changed = {}
        for name, array in tensors.items():
            node = network.nodes[name.partition(":")[0]]
            if array.shape != network.weights[name].shape and node.type.size_key:
                size = array.shape[0 if node.type.size_key == "filters" else -1]
                changed[node.keys.name] = node.keys.with_value(node.type.size_key, str(size))
        if changed:
            sections = [changed.get(each.name, each) for each in network.sections]
            network = Network(sections, network.opaque)
        for name, array in tensors.items():
            if array.shape != (expected := network.weights[name].shape):
                raise InputError(f"{name!r} is {list(array.shape)}, expected {list(expected)}")
        kept = {n: a for n, a in model.arrays.items() if a.shape == network.weights[n].shape}
        resized = model.resized or bool(changed)
        return IniSource(
            replace(model, network=network, arrays={**kept, **tensors}, resized=resized)
        )

    def destined_for(self, path: Path) -> IniSource:
        return IniSource(replace(self._model, destination=path))

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        """Write the INI file and its weights. A .bin or a save_path gets only the weights."""
        model, path = self._model, self._model.destination
        saves = [Path(each).name for each in model.settings.save_paths]
        if path.suffix.lower() != ".bin" and path.name not in saves:
            merged = {**self.metadata, **metadata}
            arrays = map(self._array, model.network.stored.values())
            writing.write_model(model.network, arrays, model.preamble, merged, path, open_file)
        elif model.resized:
            raise InputError(
                f"the classifier has a new size, so the weights no longer fit the INI file: "
                f"export to {path.with_suffix('.ini').name}, which writes both"
            )
        else:
            writing.write_weights(open_file(""), map(self._array, model.stored))
