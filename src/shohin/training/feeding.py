"""Joins data to a model: the loader of its inputs, its targets, and what an export records."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

from shohin.compiler.bundles import Description
from shohin.data import images
from shohin.data.augmenting import Variation
from shohin.data.batches import batch_shapes
from shohin.data.examples import BatchBuffers, Examples, loading_bytes
from shohin.data.inputs import Feed
from shohin.data.labels import OWN
from shohin.data.loading import Loader, Output
from shohin.data.masks import MaskRecords
from shohin.data.records import Records
from shohin.data.splitting import split
from shohin.errors import InputError
from shohin.losses import Scores
from shohin.specs import Array, Shape, settled
from shohin.training.metadata import Usage
from shohin.training.options import Options
from shohin.training.tally import Tally
from shohin.training.targets import Targets

Event: TypeAlias = dict[str, Any]
Callback: TypeAlias = Callable[[Event], object]

_log = logging.getLogger("shohin")
_DECODERS_BYTES = 3 << 20  # What stays resident once real files have been listed and decoded.


def reporter(records: Records, callback: Callback | None) -> Callable[[int, int], None]:
    def report(done: int, total: int) -> None:
        if callback is not None:
            callback({"event": "checking", "data": records.name, "done": done, "total": total})

    return report


class Feeding:
    def __init__(
        self,
        description: Description,
        options: Options,
        examine: Callable[[Sequence[Shape]], Sequence[Scores]],
    ) -> None:
        """`examine` finds the outputs that the loss takes, for inputs of some shapes."""
        self.description, self.options, self._examine = description, options, examine
        recorded, own = Usage.from_metadata(description.metadata), description.training
        self.targets = Targets(description, options, recorded)
        self.loader = Loader(
            description.batch_inputs,
            options.shapes,
            recorded.preparation.with_options(
                options.normalize, options.features, options.tokenizer
            ),
            label_columns=options.label_columns,
            ignore=self.targets.ignored,
            budget=options.memory,
            raw=own is not None and own.training_data is not None,
        )
        self.changed = False  # Whether the weights or the optimiser have moved since loading.
        self.shared = False  # Whether other devices rely on the classifier staying as it is.
        self.is_fitting = False  # Then `buffers` are the fit's alone.
        self.buffers = BatchBuffers()
        self.trained_on: Examples | None = None
        self.validated_on: Examples | None = None

    @property
    def feeds(self) -> list[Feed]:
        return self.loader.feeds

    @property
    def classes(self) -> int | None:
        return self.targets.classes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.targets.class_names

    # Shapes.

    def full_batch(self, samples: Sequence[Shape], pictures: bool) -> tuple[list[Shape], int]:
        shapes = self._batched(samples)
        return shapes, self.loading_bytes(shapes, pictures)

    def batch_of(self, examples: Examples, held: Examples | None = None) -> tuple[list[Shape], int]:
        """The shapes of a batch of these samples, and the bytes that loading either's takes."""
        parts, size = [examples] if held is None else [examples, held], self.options.batch_size
        if any(part.pictures for part in parts):
            images.load_decoders()
        varied = bool(self.options.augment)
        self.targets.expect(examples.labels_like(1))
        return self._batched(examples.shapes), max(
            part.loading_bytes(size, varied) for part in parts
        )

    def _batched(self, samples: Sequence[Shape]) -> list[Shape]:
        return [
            () if feed.spec.shape == () else (self.options.batch_size, *sample)
            for feed, sample in zip(self.feeds, samples, strict=False)
        ]

    def loading_bytes(self, shapes: Sequence[Shape], pictures: bool) -> int:
        if pictures:
            images.load_decoders()
        return loading_bytes(self.feeds, shapes, pictures)

    def stated_batch(self, pictures: bool) -> tuple[list[Shape], int]:
        """As `batch_of`, before any data has been seen."""
        shapes = self._batched([feed.stated_shape() for feed in self.feeds])
        return shapes, self.loading_bytes(shapes, pictures) + _DECODERS_BYTES * pictures

    def given_shapes(self) -> tuple[Shape, ...] | None:
        """The user's, if they leave no extent free but the batch's."""
        given, shapes = self.options.shapes, []
        for spec in self.description.batch_inputs if given else ():
            if (shape := settled(given.get(spec.name, spec.shape))) is None:
                return None
            shapes.append(shape)
        return tuple(shapes) or None

    # Data.

    def training_data(
        self, data: Any, validation: Any, callback: Callback | None, by_class: bool = True
    ) -> tuple[Examples, Examples | None]:
        """`by_class` is how a fraction is held out."""
        fraction = float(validation) if isinstance(validation, Real) else None
        if fraction is not None and not 0 <= fraction < 1:
            raise InputError(f"validation is {validation!r}; expected a fraction below 1, or data")
        more = False if fraction is not None else True if validation is None else validation
        records, held = self.loader.open(
            self._laid_out(data), self.targets.outputs(), self._laid_out(more)
        )
        if self.options.label_columns and not records.is_table:
            raise InputError(f"label_column is for tables, and {records.name} is not one")
        self.targets.settle(records, True, self.changed, self.shared)
        training = self._examples(records, callback)
        self._check_options(training)
        validating = None if held is None else self._examples(held, callback)
        if fraction:
            training, validating = split(training, fraction, self.options.seed, by_class)
        self.targets.note(training, training=True)
        return training, validating

    def _laid_out(self, data: Any) -> Any:
        """A pair of arrays is as the model has them. Files and data sets go by sample."""
        is_pair = isinstance(data, tuple) and len(data) == 2
        return self.targets.samples_first(*data) if is_pair else data

    def evaluation_data(self, data: Any) -> Examples:
        records = self.loader.open(self._laid_out(data), self.targets.outputs())[0]
        self.targets.settle(records, False, self.changed, self.shared)
        examples = self._examples(records, None)
        self.targets.note(examples, training=False)
        return examples

    def note_training(self, examples: Examples, held: Examples | None = None) -> None:
        self.changed = True
        self.trained_on, self.validated_on = examples, held
        self.loader.note_training(examples)

    def warn_of_misses(self, tally: Tally, where: str) -> None:
        tally.warn_of_misses(self.class_names, where, self.is_weighted)

    @property
    def is_weighted(self) -> bool:
        """Or else cannot be, so that advising class weights would not help."""
        return all(getattr(part, "class_weights", True) for part in self.options.loss.parts)

    def variations(self, turn: int) -> Callable[[int], Variation] | None:
        """What augmentation does to each sample in this epoch, or in this one of `step`'s steps."""
        words = self.options.augment
        return partial(Variation, words, self.options.seed, turn) if words else None

    def batch(
        self, x: Any, y: Any, step: int | None = None
    ) -> tuple[list[Array], Any, list[Shape]]:
        """A caller's own batch, converted, and the shapes to compile for. A step's is augmented."""
        vary = None if step is None else self.variations(step)
        targets, (x, y) = self.targets, self.targets.samples_first(x, y)
        if not self.changed:
            targets.shape_head_for(x, y)
        targets.check()
        inputs, labels = self.loader.batch(
            x, y, self.targets.outputs(), self.options.loss.name, vary
        )
        targets.expect(labels)
        if not targets.loss.by_sample:  # It cannot be padded, so a full batch is of no use.
            return inputs, labels, [array.shape for array in inputs]
        shapes = batch_shapes(self.feeds, inputs, self.options.batch_size, labels is None)
        return inputs, labels, shapes

    def _examples(self, records: Records, callback: Callback | None) -> Examples:
        self.targets.check()
        outputs = self.targets.outputs()
        if isinstance(records, MaskRecords) and outputs[0].loss != OWN:
            outputs = [self._sized(outputs[0], records), *outputs[1:]]
        return self.loader.examples(records, outputs, reporter(records, callback))

    def _sized(self, output: Output, records: MaskRecords) -> Output:
        """A model with free sides may give masks smaller than its images, and not say so."""
        if output.extents is not None and None not in output.extents:
            return output
        with records.naming(0):
            image = self.feeds[0].convert(records.read(0)[0][0])
        scores = self._examine(self._batched([image.shape]))[0]
        axis = scores.class_axis % len(scores.shape) - 1
        return replace(output, extents=scores.shape[1:], class_axis=axis)

    def _check_options(self, training: Examples) -> None:
        """Refuse those that this data would ignore."""
        options, name = self.options, training.records.name
        if options.normalize is not None and not training.pictures:
            raise InputError(
                f"normalize is for images, but {name} holds other arrays, "
                "which reach the model as they are"
            )
        if options.features is not None and not training.sounds:
            raise InputError(f"features is for sound, but {name} holds no sound files or waveforms")
        if options.augment:
            training.check_augmentation(options.augment)
        if training.bare_pixels and self.loader.preparation.images is None:
            _log.warning(
                "taking the 8-bit arrays of %s as images, scaled to 0..1; "
                "float arrays reach the model as they are",
                name,
            )

    # The export.

    def usage(self, scores: Sequence[Scores] | None) -> Usage:
        return Usage(self.loader.preparation, self.targets.answers(scores))
