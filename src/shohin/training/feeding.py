"""Joins data to a model: its inputs' feeds, its classes, and what an export records of them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Real
from typing import Any, TypeAlias

from shohin.compiler.bundles import Description
from shohin.data import images
from shohin.data.batches import batch_shapes, convert_batch
from shohin.data.columns import FeatureOrder
from shohin.data.examples import BatchBuffers, Examples, loading_bytes
from shohin.data.inputs import Extents, Feed, extents_of
from shohin.data.labels import Target, find_class_names, knows_all
from shohin.data.opening import Opener
from shohin.data.order import Shuffle
from shohin.data.records import Records
from shohin.errors import InputError
from shohin.specs import Array, Shape
from shohin.training.metadata import Usage
from shohin.training.options import Options

Event: TypeAlias = dict[str, Any]
Callback: TypeAlias = Callable[[Event], object]

_log = logging.getLogger("shohin")
_DECODERS_BYTES = 3 << 20  # What stays resident once real files have been listed and decoded.
_CALIBRATION_SAMPLES = 128
_CALIBRATION_STEPS = 4  # Without a data set, copies of this many recent batches are kept.


class Feeding:
    def __init__(self, description: Description, options: Options) -> None:
        self.description, self.options = description, options
        self._recorded = recorded = Usage.from_metadata(description.metadata)
        self._preprocessing = recorded.preprocessing_with(options.normalize)
        self.feeds = [
            Feed(spec, options.shapes.get(spec.name), self._preprocessing)
            for spec in description.inputs
        ]
        self.classes = options.classes  # Of a new classifier; None keeps the model's own.
        self.class_names = recorded.class_names if options.classes is None else None
        self.changed = False  # Whether the weights or the optimiser have moved since loading.
        self.shared = False  # Whether other devices rely on the classifier staying as it is.
        self.is_fitting = False  # Then `buffers` are the fit's alone.
        self.buffers = BatchBuffers()
        self.trained_on: Examples | None = None
        self.validated_on: Examples | None = None
        self._recent: deque[list[Array]] = deque(maxlen=_CALIBRATION_STEPS)

    # Shapes.

    def full_batch(self, samples: Sequence[Shape], pictures: bool) -> tuple[list[Shape], int]:
        """The shapes of a batch of such samples, and the bytes that loading it takes."""
        shapes = [
            () if feed.spec.shape == () else (self.options.batch_size, *sample)
            for feed, sample in zip(self.feeds, samples, strict=False)
        ]
        return shapes, self.loading_bytes(shapes, pictures)

    def loading_bytes(self, shapes: Sequence[Shape], pictures: bool) -> int:
        if pictures:
            images.load_decoders()
        return loading_bytes(self.feeds, shapes, pictures)

    def stated_batch(self, pictures: bool) -> tuple[list[Shape], int]:
        """As `full_batch`, before any data has been seen."""
        shapes, size = self.full_batch([feed.stated_shape() for feed in self.feeds], pictures)
        return shapes, size + _DECODERS_BYTES * pictures

    def given_shapes(self) -> tuple[Shape, ...] | None:
        """The user's, if they leave no extent free but the batch's."""
        given, shapes = self.options.shapes, []
        for spec in self.description.inputs if given else ():
            stated = given.get(spec.name, spec.shape)
            if stated is None or not all(isinstance(extent, int) for extent in stated[1:]):
                return None
            shapes.append(tuple(extent if isinstance(extent, int) else 1 for extent in stated))
        return tuple(shapes) or None

    # Data.

    def training_data(
        self, data: Any, validation: Any, callback: Callback | None
    ) -> tuple[Examples, Examples | None]:
        if isinstance(validation, Real) and not 0 <= float(validation) < 1:
            raise InputError(f"validation is {validation!r}; expected a fraction below 1, or data")
        records, held = self._opener().open(data, with_validation=validation is None)
        if validation is not None and not isinstance(validation, Real):
            held = self._opener(records.columns).open(validation)[0]
        if self.options.label_columns and not records.is_table:
            raise InputError(f"label_column is for tables, and {records.name} is not one")
        self._settle_classes(records, training=True)
        training = self._examples(records, callback)
        if self.options.normalize is not None and not training.pictures:
            raise InputError(
                f"normalize is for images, but {records.name} holds other arrays, "
                "which reach the model as they are"
            )
        if training.bare_pixels and self._preprocessing is None:
            _log.warning(
                "taking the 8-bit arrays of %s as images, scaled to 0..1; "
                "float arrays reach the model as they are",
                records.name,
            )
        if isinstance(validation, Real) and validation:
            return training.split(float(validation), self.options.seed)
        return training, None if held is None else self._examples(held, callback)

    def evaluation_data(self, data: Any) -> Examples:
        columns = self.trained_on.records.columns if self.trained_on else None
        records = self._opener(columns).open(data)[0]
        self._settle_classes(records, training=False)
        return self._examples(records, None)

    def note_training(self, examples: Examples, held: Examples | None = None) -> None:
        self.changed = True
        self.trained_on, self.validated_on = examples, held
        if examples.pictures:
            feed = next((feed for feed in self.feeds if feed.channel_axis is not None), None)
            size = self.feeds[0].size
            if feed is not None:
                shape = examples.shapes[self.feeds.index(feed)]
                size = (shape[1], shape[2]) if feed.channel_axis == 0 else (shape[0], shape[1])
            self._preprocessing = replace(self.feeds[0].preprocessing, size=size)

    def note_calibration(self, inputs: list[Array]) -> None:
        self._recent.append([array.copy() for array in inputs])

    def batch(self, x: Any, y: Any) -> tuple[list[Array], Array | None, list[Shape]]:
        """A caller's own batch, converted, and the shapes to compile for."""
        inputs, labels = convert_batch(self.feeds, self._target(), self.options.loss.name, x, y)
        shapes = batch_shapes(self.feeds, inputs, self.options.batch_size, labels is None)
        return inputs, labels, shapes

    def _opener(self, columns: tuple[str, ...] | None = None) -> Opener:
        options = self.options
        order = FeatureOrder(columns, required=True) if columns else self._recorded.feature_order
        own, output = self.description.training, self._output()
        raw = own is not None and own.training_data is not None
        return Opener(
            self.feeds, options.loss.takes_labels, output, options.label_columns, order, raw
        )

    def _examples(self, records: Records, callback: Callback | None) -> Examples:
        def report(done: int, total: int) -> None:
            if callback is not None:
                callback({"event": "checking", "data": records.name, "done": done, "total": total})

        return Examples(records, self.feeds, self._target(), self.options.memory, report)

    def _output(self) -> Extents | None:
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

    def _target(self) -> Target | None:
        if not self.options.loss.takes_labels:
            return None
        count = self.classes or self.description.classes
        return Target(self.options.loss.name, self._output(), count, self.class_names)

    def _settle_classes(self, records: Records, training: bool) -> None:
        """Number the data's named classes, and give the model as many."""
        names = find_class_names(records) if self.options.loss.takes_labels else None
        if names is None:
            return
        known, settled = self.class_names, self.changed or self.shared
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
            count = max((extent or len(names) for extent in self._output() or ()), default=None)
        binary = count == 1 and len(names) == 2 and self.options.loss.name != "cross_entropy"
        if count != len(names) and not binary:
            if count == 1 and self.options.loss.name == "mse":
                raise InputError(
                    f"{records.name} has labels such as {names[0]!r}, "
                    "but mse with one output takes numbers"
                )
            if self.options.classes is not None:
                raise InputError(f"classes is {count}, but {records.name} has {len(names)} classes")
            if self.changed:
                raise InputError(
                    f"{records.name} has {len(names)} classes, but the trainer's weights are for "
                    f"{count}; make the Trainer with classes={len(names)}"
                )
            self.classes = None if len(names) == self.description.classes else len(names)
        self.class_names = names

    # The export.

    def usage(self, absorbed: bool | None) -> Usage:
        """`absorbed` is whether the loss takes the place of a last activation, if that is known."""
        usage = replace(
            self._recorded, class_names=self.class_names, preprocessing=self._preprocessing
        )
        if self.trained_on is not None:
            usage = replace(usage, columns=self.trained_on.records.columns or usage.columns)
        if absorbed is not None:
            usage = replace(usage, loss=self.options.loss.name, probabilities=absorbed)
        return usage

    def calibration_batches(self) -> Iterator[list[Array]] | None:
        return self._calibration() if self.trained_on is not None or self._recent else None

    def _calibration(self) -> Iterator[list[Array]]:
        yield from self._recent
        if (examples := self.trained_on) is not None:
            size = self.options.batch_size
            order = Shuffle(len(examples), self.options.seed, 0)
            batches = examples.batches(size, self.buffers, order)
            for batch in islice(batches, -(-_CALIBRATION_SAMPLES // size)):
                yield batch.inputs
