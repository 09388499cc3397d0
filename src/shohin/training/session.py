"""Ties a model, its options and its data to a Learner.

A Learner costs nothing until it is used, and is replaced as more becomes known: the data decides
the classifier's size and the room to leave for loading, and a checkpoint decides the plan.
"""

from __future__ import annotations

import logging
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shohin.compiler.client import Compiler
from shohin.data import images
from shohin.data.batches import batch_shapes, convert_batch
from shohin.data.columns import FeatureOrder
from shohin.data.disk import scratch_file
from shohin.data.examples import BatchBuffers, Examples, loading_bytes
from shohin.data.inputs import Extents, Feed, extents_of
from shohin.data.labels import Target, find_class_names, knows_all
from shohin.data.opening import Opener
from shohin.data.order import Shuffle
from shohin.data.records import Records
from shohin.errors import InputError
from shohin.specs import Array, Shape
from shohin.training import tensorfile
from shohin.training.learner import Learner
from shohin.training.metadata import Usage
from shohin.training.options import Options
from shohin.training.results import Evaluation

Event: TypeAlias = dict[str, Any]
Callback: TypeAlias = Callable[[Event], object]

_log = logging.getLogger("shohin")
_DECODERS_BYTES = 3 << 20  # What stays resident once real files have been listed and decoded.
_CALIBRATION_SAMPLES = 128
_CALIBRATION_STEPS = 4  # Without a data set, copies of this many recent batches are kept.


class Session:
    def __init__(self, compiler: Compiler, options: Options) -> None:
        self._compiler, self.options = compiler, options
        self.description = description = compiler.description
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
        self.buffers = BatchBuffers()
        self.spare = 0  # Bytes of the budget that the caller has asked for.
        self._reserve = 0
        self._warned = False
        self._shapes: list[Shape] | None = None  # What the learner is prepared for.
        self._trained_on: Examples | None = None
        self._validated_on: Examples | None = None
        self._recent: deque[list[Array]] = deque(maxlen=_CALIBRATION_STEPS)
        self.learner = self._new(None)

    # The learner.

    def ready(
        self, samples: Sequence[Shape], pictures: bool, choices: dict[str, Any] | None = None
    ) -> Learner:
        """The learner, compiled and planned for full batches of samples of these shapes.

        `choices` come from a checkpoint, whose state the caller loads next.
        """
        shapes = [
            () if feed.spec.shape == () else (self.options.batch_size, *sample)
            for feed, sample in zip(self.feeds, samples, strict=False)
        ]
        return self._ready(shapes, pictures, choices)

    def _ready(
        self, shapes: list[Shape], pictures: bool, choices: dict[str, Any] | None = None
    ) -> Learner:
        if pictures:
            images.load_decoders()
        reserve = loading_bytes(self.feeds, shapes, pictures) + self.spare
        # Without a budget the reserve only informs the plan, so it is not worth moving state for.
        matters = self.options.memory is not None or (self._shapes is None and not self.changed)
        if choices is not None or (reserve > self._reserve and matters):
            self._replan(shapes, max(reserve, self._reserve), choices)
        elif shapes != self._shapes:
            self.learner.prepare(shapes)
        self._shapes = shapes
        if not self._warned:
            self._warned = True
            self._warn_of_what_does_not_train()
        return self.learner

    def _warn_of_what_does_not_train(self) -> None:
        first, *others = self.description.outputs
        if others and self.options.labelled:
            _log.warning("the model has several outputs; the loss takes the first, %r", first.name)
        if names := self.learner.unreached:
            listed = ", ".join(map(repr, names[:3]))
            if len(names) > 3:
                listed += f" and {len(names) - 3} more"
            _log.warning("no gradient reaches %s, which will not change", listed)

    def planned(self, pictures: bool = False) -> Learner:
        """The learner as it is prepared now, or else for the shapes that the model states."""
        if self._shapes is not None:
            return self._ready(self._shapes, pictures)
        self.spare += _DECODERS_BYTES * pictures
        try:
            return self.ready([feed.stated_shape() for feed in self.feeds], pictures)
        finally:
            self.spare -= _DECODERS_BYTES * pictures

    def take_over(self, orders: Mapping[str, Sequence[int]]) -> None:
        """Train just these tensors, in these layouts, as a stored state does. It comes first."""
        self._replace({"orders": orders, "shapes": None})

    def _replace(self, choices: dict[str, Any] | None = None) -> None:
        self.learner.close()
        self.learner, self._shapes = self._new(choices), None

    def _replan(self, shapes: list[Shape], reserve: int, choices: dict[str, Any] | None) -> None:
        """Go over to a new learner. If no plan fits, the old one's state outlives that."""
        with self._state_aside() as (layouts, restore):
            old_reserve, self._reserve = self._reserve, reserve
            try:
                self._replace(choices or layouts)
                self.learner.prepare(shapes)
            except BaseException:
                self._reserve = old_reserve
                self._replace(layouts)
                restore()
                raise
            if choices is None:
                restore()

    @contextmanager
    def _state_aside(self) -> Iterator[tuple[dict[str, Any] | None, Callable[[], None]]]:
        """The choices under which the next learner can take this one's state, and a way to."""
        if not self.changed:
            yield None, lambda: None
        elif self._shapes is None:  # No step has run, so there are only weights, and no arena.
            weights = self.learner.weights()
            yield None, lambda: self.learner.set_weights(weights)
        else:
            with scratch_file() as file:  # By way of the disk, so never do both learners hold it.
                names = self.learner.state_names
                tensorfile.write(file, self.learner, names, {})
                header = tensorfile.verify(file)
                layouts = {**self.learner.choices, "shapes": None}
                yield layouts, lambda: tensorfile.read(file, header, self.learner, names)

    def _new(self, choices: dict[str, Any] | None) -> Learner:
        return Learner(self._compiler, self.options, self.classes, self._reserve, choices)

    def weights_checksum(self) -> str:
        learner, checksum = self.learner, 0
        for name in learner.trained_names:
            with learner.tensor(name) as array:
                checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
        return f"checksum {checksum:08x}"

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
        columns = self._trained_on.records.columns if self._trained_on else None
        records = self._opener(columns).open(data)[0]
        self._settle_classes(records, training=False)
        return self._examples(records, None)

    def note_training(self, examples: Examples, held: Examples | None = None) -> None:
        self.changed = True
        self._trained_on, self._validated_on = examples, held
        if examples.pictures:
            feed = next((feed for feed in self.feeds if feed.channel_axis is not None), None)
            size = self.feeds[0].size
            if feed is not None:
                shape = examples.shapes[self.feeds.index(feed)]
                size = (shape[1], shape[2]) if feed.channel_axis == 0 else (shape[0], shape[1])
            self._preprocessing = replace(self.feeds[0].preprocessing, size=size)

    def note_step(self, inputs: list[Array]) -> None:
        self.changed = True
        if self.learner.needs_calibration:
            self._recent.append([array.copy() for array in inputs])

    def batch(self, x: Any, y: Any) -> tuple[Learner, list[Array], Array | None]:
        """A caller's own batch, converted, and the learner made ready for it."""
        inputs, labels = convert_batch(self.feeds, self._target(), self.options.loss, x, y)
        shapes = batch_shapes(self.feeds, inputs, self.options.batch_size, labels is None)
        return self._ready(shapes, False), inputs, labels

    def _opener(self, columns: tuple[str, ...] | None = None) -> Opener:
        options = self.options
        order = FeatureOrder(columns, required=True) if columns else self._recorded.feature_order
        own, output = self.description.training, self._output()
        raw = own is not None and own.training_data is not None
        return Opener(self.feeds, options.labelled, output, options.label_columns, order, raw)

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
        if not self.options.labelled:
            return None
        count = self.classes or self.description.classes
        return Target(self.options.loss, self._output(), count, self.class_names)

    def _settle_classes(self, records: Records, training: bool) -> None:
        """Number the data's named classes, and give the model as many."""
        names = find_class_names(records) if self.options.labelled else None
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
        binary = count == 1 and len(names) == 2 and self.options.loss != "cross_entropy"
        if count != len(names) and not binary:
            if count == 1 and self.options.loss == "mse":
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
            self._reserve = 0
            self._replace()
        self.class_names = names

    # Results.

    def evaluate(
        self, examples: Examples, proceed: Callable[[int], bool] = lambda done: True
    ) -> Evaluation | None:
        """None if `proceed`, asked after each batch with the samples done so far, says no."""
        learner = self.ready(examples.shapes, examples.pictures)
        loss, correct, count, done = 0.0, None, 0, 0
        confusion: Counter[tuple[int, int]] = Counter()
        for batch in examples.batches(self.options.batch_size, self.buffers):
            measured = learner.evaluate(batch.inputs, batch.labels)
            loss += measured.loss * measured.count
            count += measured.count
            if measured.correct is not None:
                correct = (correct or 0) + measured.correct
            if measured.predictions is not None and batch.labels is not None:
                confusion.update(_pairs(batch.labels, measured.predictions))
            done += len(batch.indices)
            if not proceed(done):
                return None
        return Evaluation(
            loss=loss / count,
            accuracy=None if correct is None else correct / count,
            samples=len(examples),
            confusion=dict(confusion),
        )

    def evaluate_last_fit(self) -> Evaluation:
        """On its validation data, or else on its training data."""
        examples = self._validated_on or self._trained_on
        assert examples is not None
        result = self.evaluate(examples)
        assert result is not None
        return result

    def export(self, path: Path) -> None:
        usage = replace(
            self._recorded, class_names=self.class_names, preprocessing=self._preprocessing
        )
        if self._trained_on is not None:
            usage = replace(usage, columns=self._trained_on.records.columns or usage.columns)
        if self._shapes is not None:
            ends_itself = self.learner.absorbed_activation
            usage = replace(usage, loss=self.options.loss, probabilities=ends_itself)
        seen = self._trained_on is not None or self._recent
        self.learner.export(path, usage.as_metadata(), self._calibration if seen else None)

    def _calibration(self) -> Iterator[list[Array]]:
        yield from self._recent
        if (examples := self._trained_on) is not None:
            size = self.options.batch_size
            order = Shuffle(len(examples), self.options.seed, 0)
            batches = examples.batches(size, self.buffers, order)
            for batch in islice(batches, -(-_CALIBRATION_SAMPLES // size)):
                yield batch.inputs


def _pairs(labels: Array, predictions: Array) -> list[tuple[int, int]]:
    """The true and the predicted class of each sample, where it has just one."""
    if predictions.size != len(labels):
        return []
    rows = labels.reshape(len(labels), -1)
    truth = rows.argmax(axis=1) if rows.shape[1] > 1 else np.rint(rows[:, 0])
    return [(int(a), int(b)) for a, b in zip(truth, predictions.ravel(), strict=True)]
