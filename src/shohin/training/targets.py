"""The outputs that have labels, and their classes."""

from __future__ import annotations

from dataclasses import replace

from shohin.compiler.bundles import Description
from shohin.data.inputs import Extents, extents_of
from shohin.data.labels import find_class_names, knows_all
from shohin.data.loading import Output
from shohin.data.records import Records
from shohin.errors import InputError
from shohin.training.metadata import Answer, Usage
from shohin.training.options import Options


class Targets:
    def __init__(self, description: Description, options: Options, recorded: Usage) -> None:
        self.description, self.options, self._recorded = description, options, recorded
        self.classes = options.classes  # Of a new classifier; None keeps the model's own.
        self.class_names = recorded.class_names if options.classes is None else None

    def outputs(self) -> list[Output]:
        if not self.options.loss.takes_labels:
            return []
        count, extents = self.classes or self.description.classes, self._extents()
        return [
            Output(self.options.loss.name, extents, count, self._class_axis(), self.class_names)
        ]

    def answers(self, absorbed: bool | None) -> tuple[Answer, ...]:
        """`absorbed` is whether the loss takes the place of a last activation, if that is known."""
        answer = replace(self._recorded.answers[0], class_names=self.class_names)
        if absorbed is not None:
            axis = self._class_axis()
            answer = replace(answer, loss=self.options.loss.name, probabilities=absorbed)
            answer = replace(answer, class_axis=None if axis is None else axis + 1)
        return (answer,)

    def settle(self, records: Records, training: bool, changed: bool, shared: bool) -> None:
        """Number the data's named classes, and give the model as many."""
        names = find_class_names(records) if self.options.loss.takes_labels else None
        if names is None:
            return
        known, settled = self.class_names, changed or shared
        if known and knows_all(known, names):
            if settled or not training or len(names) == len(known):
                return
        elif known and (settled or not training):
            strangers = ", ".join(repr(name) for name in names if not knows_all(known, [name]))
            raise InputError(
                f"{records.name} has classes that the model does not know: {strangers}"
            )
        if len(names) < 2:
            raise InputError(
                f"{records.name} has only the class {names[0]!r}; it needs two or more"
            )
        count = self.classes or self.description.classes
        if count is None:  # No classifier was found, so none can be replaced.
            count = max((extent or len(names) for extent in self._extents() or ()), default=None)
        binary = count == 1 and len(names) == 2 and self.options.loss.name != "cross_entropy"
        if count != len(names) and not binary:
            if count == 1 and self.options.loss.name == "mse":
                raise InputError(
                    f"{records.name} has labels such as {names[0]!r}, "
                    "but mse with one output takes numbers"
                )
            if self.options.classes is not None:
                raise InputError(f"classes is {count}, but {records.name} has {len(names)} classes")
            if changed:
                raise InputError(
                    f"{records.name} has {len(names)} classes, but the trainer's weights are for "
                    f"{count}; make the Trainer with classes={len(names)}"
                )
            self.classes = None if len(names) == self.description.classes else len(names)
        self.class_names = names

    def _class_axis(self) -> int | None:
        extents, count = self._extents() or (), self.classes or self.description.classes
        axes = [axis for axis, extent in enumerate(extents) if extent == (count or 1)]
        return (axes[0] if len(extents) > 2 else axes[-1]) if axes else None

    def _extents(self) -> Extents | None:
        shape = self.description.outputs[0].shape
        if shape is None:
            return None
        extents = list(extents_of(shape[1:]))
        if self.classes is not None:
            if extents.count(self.description.classes) == 0:
                return None
            last = len(extents) - 1 - extents[::-1].index(self.description.classes)
            extents[last] = self.classes
        return tuple(extents)
