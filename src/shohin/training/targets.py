"""Joins labels to a loss: the classes, a new classifier's size, and how labels are encoded."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shohin.compiler.bundles import Description, OutputFacts
from shohin.compiler.jobs import Task, with_tuples
from shohin.data.examples import Examples
from shohin.data.inputs import as_array, extents_of
from shohin.data.labels import OWN, find_class_names, knows_all, label_for, label_text
from shohin.data.loading import Output
from shohin.data.records import Named, Records
from shohin.data.splitting import balanced_weights
from shohin.errors import InputError
from shohin.losses import Labels, Loss, Scores
from shohin.losses.base import OnOneOutput, first_real
from shohin.losses.standard import IGNORED, CrossEntropy, one_channel
from shohin.losses.traced import Function
from shohin.specs import TensorSpec
from shohin.training.metadata import Answer, Usage
from shohin.training.options import Options

_WITH_CLASSES = ("cross_entropy", "bce", "ctc")


def _key(part: Loss) -> str | None:
    return part.output or None if isinstance(part, OnOneOutput) else None


class Targets:
    """Of a loss's parts, the first that has classes is the one whose classifier may change."""

    def __init__(self, description: Description, options: Options, recorded: Usage) -> None:
        self._description, self._options, self._usage = description, options, recorded
        fresh = options.add_head or options.classes is not None
        self._recorded = None if fresh else recorded.class_names
        self.loss = options.loss  # With "balanced" as numbers, once data has given them.
        self.classes = options.classes  # Of a new classifier; None keeps the model's own.
        self.class_names = self._recorded
        self.form: Hashable = None  # Of the latest labels.
        self._pools = options.loss.name != "ctc"  # Whether a new head gives one row of scores.
        parts = list(enumerate(self.loss.parts))
        self._labelled = [place for place, part in parts if part.takes_labels]
        self._labelled.sort(key=lambda place: parts[place][1].name not in _WITH_CLASSES)
        self._place = self._labelled[0] if self._labelled else 0
        self._part = self.loss.parts[self._place]
        if options.add_head and len(self.loss.parts) > 1:
            raise InputError("add_head gives the model one output, so it takes one loss")
        if options.add_classes and (options.add_head or options.classes is not None):
            raise InputError("add_classes keeps the classifier, unlike add_head and classes")
        if options.add_classes and self._facts(self._part).classes is None:
            raise InputError("add_classes found no classifier to add to; add_head makes one")

    @property
    def ignored(self) -> int:
        return self._part.ignore_label if isinstance(self._part, CrossEntropy) else IGNORED

    def task(self) -> Task:
        rows, known = None, self._old_names()
        if self.classes is not None and known and self.class_names:
            rows = tuple(_position(known, name) for name in self.class_names)
        return replace(
            self._options.task(self.classes),
            rows=rows,
            classified=self._number(self._part),
            add_head=("pooled" if self._pools else "positions") * self._options.add_head,
            sample_axes=self._description.sample_axes,
        )

    def as_record(self) -> dict[str, Any]:
        """What data has decided. Checkpoints store these keys."""
        weights = getattr(self.loss.parts[self._place], "class_weights", None)
        decided = {"classes": self.classes, "names": self.class_names, "pools": self._pools}
        return decided | {"form": self.form, "weights": weights}

    def adopt(self, record: Mapping[str, Any]) -> None:
        self.classes, self.class_names = record["classes"], with_tuples(record["names"])
        self._pools, self.form = record.get("pools", True), with_tuples(record.get("form"))
        if getattr(self._part, "class_weights", None) == "balanced":
            self._weigh(with_tuples(record.get("weights") or "balanced"))

    def _weigh(self, weights: tuple[float, ...] | str) -> None:
        assert isinstance(self._part, CrossEntropy)
        parts = list(self.loss.parts)
        parts[self._place] = replace(self._part, class_weights=weights)
        self.loss = self.loss.with_parts(parts)

    def _old_names(self) -> tuple[str, ...] | None:
        """What the rows of the file's classifier stand for."""
        count = self._facts(self._part).classes
        if self._recorded is None and self._options.add_classes:
            return tuple(map(str, range(count or 0)))
        return self._recorded if self._recorded and len(self._recorded) == count else None

    # Outputs.

    def _number(self, part: Loss) -> int:
        outputs = self._description.outputs
        if not isinstance(part, OnOneOutput) or self._options.add_head:
            return first_real(outputs)
        return next(iter(part.outputs(outputs).values()))

    def _facts(self, part: Loss) -> OutputFacts:
        return self._description.facts[self._number(part)]

    def _output(self, part: Loss) -> Output:
        own, facts = part is self._part, self._facts(part)
        new, names = (self.classes, self.class_names) if own else (None, None)
        name = OWN if isinstance(part, Function) else part.name
        plain = Output(name, None, new or facts.classes, None, names, _key(part))
        if self._options.add_head and self._pools:
            return replace(plain, extents=(new,), classes=new, class_axis=0)
        specs = self._description.sample_axes.first_in(self._description.outputs, outputs=True)
        if (shape := specs[self._number(part)].shape) is None:
            return plain
        axis = facts.class_axis
        if isinstance(part, CrossEntropy) and part.axis is not None:
            axis = part.axis % len(shape)
        extents = list(extents_of(shape[1:]))
        if axis is None and facts.classes == 1 and 1 in extents:
            axis = 1 if extents[0] == 1 else len(extents) - extents[::-1].index(1)
        if not axis or axis > len(extents):
            return plain if new else replace(plain, extents=tuple(extents))
        if self._options.add_head:
            del extents[axis - 1]
            return replace(plain, extents=(*extents, new), classes=new, class_axis=len(extents))
        if new is not None and extents[axis - 1] not in (facts.classes, None):
            return plain
        extents[axis - 1] = new or extents[axis - 1]
        count = extents[axis - 1] or plain.classes
        return replace(plain, extents=tuple(extents), classes=count, class_axis=axis - 1)

    def outputs(self) -> list[Output]:
        """Those that have labels, the classifier's first."""
        return [self._output(self._options.loss.parts[place]) for place in self._labelled]

    def answers(self, scores: Sequence[Scores] | None) -> tuple[Answer, ...]:
        """How to read the outputs of an export. `scores` are known once a step is compiled."""
        if scores is None:
            first, *others = self._usage.answers
            return replace(first, class_names=self.class_names), *others
        by_name, found = {each.name: each for each in scores}, []
        for place in self._labelled or [0]:
            part = self.loss.parts[place]
            name = self._description.outputs[self._number(part)].name
            each = by_name.get(name, scores[0])
            axis = self._output(part).class_axis
            found.append(
                Answer(
                    self.class_names if place == self._place else None,
                    part.name,
                    each.absorbed or each.probabilities,
                    name if self._number(part) and not self._options.add_head else None,
                    None if axis is None else axis + 1,
                )
            )
        return tuple(found)

    # What data decides.

    def check(self) -> None:
        """Before labels are read, since their complaints would miss the point."""
        for output in self.outputs():
            if (
                output.loss == "cross_entropy"
                and output.classes == 1
                and 1 in (output.extents or ())
            ):
                raise InputError(one_channel(output.key or "the output"))

    def expect(self, labels: Labels) -> None:
        self.form = self.loss.form(labels)

    def shape_head_for(self, x: Any, y: Any) -> None:
        """From a caller's own batch."""
        if (
            self._options.add_head
            and y is not None
            and len(labels := label_for(y, _key(self._part)))
        ):
            x = next(iter(x.values())) if isinstance(x, Mapping) else x
            if np.ndim(labels[0]) and isinstance(x[0], str):
                self._pools = False
            else:
                self._shape_head(labels[0], np.shape(x[0])[-1:])

    def _shape_head(self, label: Any, tokens: Sequence[int]) -> None:
        """A new head scores each position if a sample's label has a class for each."""
        if not self._options.add_head or not isinstance(self._part, CrossEntropy):
            return
        features = self._description.outputs
        if isinstance(label, Named):
            self._pools = False
        elif len(features[self._number(self._part)].shape or "...") > 2:
            array = as_array(label)
            self._pools = array.size == 1 or (array.ndim == 1 and array.shape != tuple(tokens))

    def settle(self, records: Records, training: bool, changed: bool, shared: bool) -> None:
        """Number the data's named classes, and give the model as many."""
        part, settled = self._part, changed or shared
        if not part.takes_labels:
            return
        with records.naming(0):
            is_dict = isinstance(part, Function) and isinstance(records.label(0), Mapping)
            if self._options.add_head and not settled:
                inputs, label = records.read(0)
                self._shape_head(label_for(label, _key(part)), getattr(inputs[0], "shape", ())[-1:])
        names = None if is_dict else find_class_names(records, _key(part))
        if names is None and not settled:
            names = self._settle_numbers(records, part)
        if names is None:
            return
        known = self.class_names or self._old_names()
        if known and knows_all(known, names):
            keeps = settled or not training or self._options.add_classes or part.name == "ctc"
            if keeps or len(names) == len(known):
                self.class_names = known
                return
        elif known and (settled or not training):
            strangers = ", ".join(repr(name) for name in names if not knows_all(known, [name]))
            raise InputError(
                f"{records.name} has classes that the model does not know: {strangers}"
            )
        if known and self._options.add_classes:
            names = (*known, *(name for name in names if not knows_all(known, [name])))
        if isinstance(part, Function) and not (self._options.add_head or self._old_names()):
            # Its labels may be identities, and the output an embedding.
            count, doubt = self.classes or self._facts(part).classes, self._facts(part).doubt
            if count not in (None, 1, len(names)) and not doubt and self.class_names != names:
                logging.getLogger("shohin").warning(
                    "the data has %d classes and the last layer %d outputs, which a function's "
                    "loss leaves as they are; classes=%d replaces it",
                    *(len(names), count, len(names)),
                )
            self.class_names = names
            return
        self._settle_names(records.name, names, part, changed)

    def _settle_numbers(self, records: Records, part: Loss) -> tuple[str, ...] | None:
        """For a classifier that grows or is new, count the classes that have only numbers."""
        options = self._options
        if not (options.add_classes or (options.add_head and self.classes is None)):
            return None
        count = 0
        for index in range(len(records)):
            with records.naming(index):
                label = label_for(records.label(index), _key(part))
                text = label_text(label)
                array = label.choices if isinstance(label, Named) else as_array(text or label)
                array = array.astype(np.float64) if text else array
            if self._pools and part.name != "ctc" and (array.size > 1 or part.name == "mse"):
                count = array.size
                break
            count = max(count, int(array[array != self.ignored].max(initial=0)) + 1)
        if options.add_head:
            self.classes = 1 if count <= 2 and part.name == "bce" and array.size == 1 else count
            return None
        known = self._old_names() or ()
        return (*known, *map(str, range(len(known), count)))

    def _settle_names(self, data: str, names: tuple[str, ...], part: Loss, changed: bool) -> None:
        if len(names) < 2:
            raise InputError(f"{data} has only the class {names[0]!r}; it needs two or more")
        facts, options = self._facts(part), self._options
        own = None if options.add_head else facts.classes
        count = self.classes or own
        if count is None and not options.add_head:  # No classifier was found, so none can change.
            count = max(
                (extent or len(names) for extent in self._output(part).extents or ()), default=None
            )
        binary = count == 1 and len(names) == 2 and part.name != "cross_entropy"
        renames = self._old_names() is not None and not binary
        if (count != len(names) or renames) and not binary:
            if count == 1 and part.name == "mse":
                raise InputError(
                    f"{data} has labels such as {names[0]!r}, but mse with one output takes numbers"
                )
            if options.classes is not None:
                raise InputError(f"classes is {count}, but {data} has {len(names)} classes")
            if changed:
                raise InputError(
                    f"{data} has {len(names)} classes, but the trainer's weights are for "
                    f"{count}; make the Trainer with classes={len(names)}"
                )
            if facts.doubt and not (renames or options.add_head):
                raise InputError(
                    f"{data} has {len(names)} classes, and the model seems to have no classifier: "
                    f"its last layer's {own} channels go on through {facts.doubt}, as a backbone's "
                    f"do. Put one after it with add_head=True (--add-head); or, if that layer is "
                    f"the classifier, replace it with classes={len(names)}"
                )
            self.classes = None if len(names) == own and not renames else len(names)
        self.class_names = names

    def note(self, examples: Examples, training: bool) -> None:
        """For "balanced", take the weights of the classes."""
        asked = [
            p for p in self._options.loss.parts if getattr(p, "class_weights", 0) == "balanced"
        ]
        if asked and (training or self.loss == self._options.loss):
            if asked != [self._part] or (count := self._output(self._part).classes) is None:
                raise InputError('class_weights="balanced" needs one classifier: give a list')
            self._weigh(tuple(balanced_weights(examples, count)))

    def samples_first(self, x: Any, y: Any) -> tuple[Any, Any]:
        """A caller's arrays, which are laid out as the model's inputs and outputs are."""
        description, axes = self._description, self._description.sample_axes
        x = _moved(x, description.inputs, axes.inputs)
        if any(axes.outputs) and y is not None:
            first = next(iter(x.values())) if isinstance(x, Mapping) else x
            count = len(
                first[0] if isinstance(first, list | tuple) and len(axes.inputs) > 1 else first
            )

            def moved(labels: Any, part: Loss) -> Any:
                axis = axes.of_output(self._number(part)) * isinstance(part, OnOneOutput)
                fits = getattr(labels, "shape", ())[axis : axis + 1] == (count,)
                return np.moveaxis(labels, axis, 0) if fits and part.name != "ctc" else labels

            parts = {_key(part): part for part in self.loss.parts}
            if isinstance(y, Mapping):
                return x, {key: moved(y[key], parts.get(key, self._part)) for key in y}
            y = moved(y, self._part)
        return x, y


def _moved(arrays: Any, specs: Sequence[TensorSpec], axes: Sequence[int]) -> Any:
    def moved(array: Any, axis: int) -> Any:
        return np.moveaxis(as_array(array), axis, 0) if axis and np.ndim(array) > axis else array

    if not any(axes):
        return arrays
    if isinstance(arrays, Mapping):
        named = {n: axis for s, axis in zip(specs, axes, strict=True) for n in (s.name, *s.aliases)}
        return {name: moved(array, named.get(name, 0)) for name, array in arrays.items()}
    if len(specs) > 1 and isinstance(arrays, list | tuple) and len(arrays) == len(specs):
        return list(map(moved, arrays, axes))
    return moved(arrays, axes[0]) if hasattr(arrays, "shape") else arrays


def _position(known: Sequence[str], name: str) -> int | None:
    if name in known:
        return known.index(name)
    return next((place for place, each in enumerate(known) if knows_all([each], [name])), None)
