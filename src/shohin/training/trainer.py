"""The Trainer: fine-tune a model file, and write it back in its own format."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shohin import checking
from shohin.compiler.client import described
from shohin.compiler.identity import ModelHandle
from shohin.compiler.precision import checked_precision
from shohin.data.augmenting import parse_augment
from shohin.data.examples import BatchBuffers
from shohin.data.inputs import Normalize, given_shapes, parse_normalize
from shohin.data.sound import parse_features
from shohin.data.tokens import read_tokenizer
from shohin.errors import InputError, UnsupportedError
from shohin.losses import LossChoice, chosen_loss
from shohin.sizes import parse_size
from shohin.specs import Array, Loading, TrainingSettings
from shohin.training import evaluating, exporting, fitting
from shohin.training.keeping import Keeper
from shohin.training.optimizers import SGD, Adam, default_optimizer, head_rate, optimizer_settings
from shohin.training.options import (
    Options,
    default_loss,
    optional_positive,
    optional_whole_number,
    trained_part,
    whole_number,
)
from shohin.training.plan import Plan, plan_of
from shohin.training.results import Evaluation, History
from shohin.training.schedules import chosen_schedule
from shohin.training.session import Session, Shaped
from shohin.training.tally import Tally

if TYPE_CHECKING:
    from shohin.runtime.workspace import StepTime


class Trainer:
    """Fine-tunes a model, given as a path or as bytes. Any thread may call its methods.

    `loss`, `optimizer`, `batch_size`, `train`, `batch_norm`, `schedule` and fit's `epochs` default
    to the model file's own settings where it has them, and otherwise to the values below.

    Args:
        loss: "cross_entropy" (the default), "mse", "bce", "ctc", "reconstruct", or
            "output:NAME" where the model computes its own; a dict of those by output; or a
            function of (outputs, labels) that is written in NumPy.
        optimizer: SGD, Adam or AdamW. The default is AdamW, at 5e-5 where whole layers below the
            head train and at 1e-3 otherwise.
        batch_size: Samples in a step; 8 by default.
        train: "all" (the default), "head", "last:N", "bias", "lora:RANK", or a list of name globs.
        classes: Replace the classifier with a new one of this size.
        memory: A cap on the memory of this process and its compilers, such as "128MiB".
        state: A folder for checkpoints. A new Trainer goes on from what it holds.
        shapes: Shapes by input name, for free dimensions. Otherwise the data decides them.
        threads: How many to compute on; by default, one for each processor.
        seed: Decides shuffling, dropout and new weights.
        batch_norm: "frozen" keeps the stored statistics, and "train" updates them.
        clip_norm: Scale gradients down so that their joint norm is at most this.
        schedule: "constant", or "step", "exponential", "linear" or "cosine" with an optional
            ":STEPS:FACTOR": the rate falls to FACTOR of itself over STEPS steps.
        warmup: Steps over which the rate first rises to its full value.
        normalize: For images: "none", "imagenet", "symmetric", "bytes" or (mean, deviation).
            The default is what the model's metadata records, or else "none", which is 0..1.
        augment: Random changes to training samples: some of "flip,crop,color,rotate" for images,
            or of "shift,noise" for sound.
        tokenizer: For text: the path of the model's tokenizer.json.
        features: For sound: "mfcc" or "log_mel", with any settings, as in "mfcc:rate=8000".
            Without it, the model gets the samples.
        label_column: For tables: the label's heading or its number from 1, or a list of them.
        checkpoint_every: Steps between checkpoints, in place of every five minutes. There is
            always one after each epoch.
        from_scratch: Start from the model file's initialisers instead of its saved weights.
        ignore_label: Samples, tokens or pixels with this label do not count in cross_entropy.
        label_smoothing: The share of each label that cross_entropy spreads over all classes.
        class_weights: For cross_entropy: a number for each class, or "balanced".
        add_head: Put a new classifier on a model that has none, pooling as it needs.
        add_classes: Keep the model's classes, and add the data's new ones.
        precision: "bfloat16" lets products take such operands, where the processor has them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        loss: LossChoice | None = None,
        optimizer: SGD | Adam | None = None,
        batch_size: int | None = None,
        train: str | Sequence[str] | None = None,
        classes: int | None = None,
        memory: str | int | None = None,
        state: str | os.PathLike[str] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        threads: int | None = None,
        seed: int = 0,
        *,
        batch_norm: str | None = None,
        clip_norm: float | None = None,
        schedule: str | None = None,
        warmup: int = 0,
        normalize: Normalize | None = None,
        label_column: str | int | Sequence[str | int] | None = None,
        checkpoint_every: int | None = None,
        from_scratch: bool = False,
        augment: str | Sequence[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        features: str | None = None,
        ignore_label: int = -100,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | str | None = None,
        add_head: bool = False,
        add_classes: bool = False,
        precision: str = "float32",
    ) -> None:
        # Under a budget, even parsing the model is left to a child process.
        loading = Loading(checked_precision(precision))
        handle = ModelHandle(model, loading, isolated=None if memory is None else True)
        description = described(handle, with_classes=True)
        own = description.training or TrainingSettings()
        if own.refusals:
            raise UnsupportedError(f"cannot train: {'; '.join(own.refusals)}")
        for warning in own.warnings:
            logging.getLogger("shohin").warning("%s", warning)
        if batch_norm is None:
            batch_norm = "train" if own.batch_norm else "frozen"
        part = trained_part(train, own)
        if optimizer is None:
            optimizer = default_optimizer(own, part, description.parameters)
        if checkpoint_every is not None and state is None:
            raise InputError("checkpoint_every needs a state folder to write to")
        if shapes is not None and not isinstance(shapes, Mapping):
            raise InputError(f"shapes is {shapes!r}; expected a shape for each input's name")
        if isinstance(label_column, str | int):
            label_column = [label_column]
        if batch_size is None:
            batch_size = own.batch_size or 8
        asked = default_loss(description, bool(add_head or classes)) if loss is None else loss
        if own.loss == "next_token" and asked == "cross_entropy":
            asked = own.loss
        options = Options(
            loss=chosen_loss(asked, ignore_label, label_smoothing, class_weights),
            add_head=bool(add_head),
            add_classes=bool(add_classes),
            optimizer=optimizer_settings(optimizer),
            rate=float(optimizer.lr),
            head_rate=head_rate(optimizer),
            schedule=chosen_schedule(schedule, whole_number("warmup", warmup, 0), own),
            batch_size=whole_number("batch_size", batch_size, 1),
            train=part,
            classes=optional_whole_number("classes", classes, 1),
            batch_norm=batch_norm,
            clip_norm=optional_positive("clip_norm", clip_norm),
            sum_over_batch=own.sum_over_batch and loss in (None, own.loss),
            seed=whole_number("seed", seed, 0),
            from_scratch=bool(from_scratch),
            shapes=given_shapes(description.inputs, shapes),
            normalize=None if normalize is None else parse_normalize(normalize),
            augment=parse_augment(augment),
            tokenizer=None if tokenizer is None else read_tokenizer(tokenizer),
            features=None if features is None else parse_features(features),
            label_columns=tuple(map(str, label_column or ())),
            memory=None if memory is None else parse_size(memory),
            threads=threads,
            state=None if state is None else Path(state).absolute(),
            checkpoint_every=optional_whole_number("checkpoint_every", checkpoint_every, 1),
        )
        self._open_session: Session | None = Session(handle, description, options)
        self._fitting = threading.RLock()  # A fit takes the session's lock step by step.
        self._default_epochs = own.epochs or 3
        self._keeper = Keeper(self._open_session)
        self._epochs = 0  # Taken by `fit`.

    @property
    def _session(self) -> Session:
        if self._open_session is None:
            raise InputError("the trainer is closed")
        return self._open_session

    @contextmanager
    def _locked(self) -> Iterator[Session]:
        with self._session.lock:
            yield self._session

    @contextmanager
    def _trained(self) -> Iterator[Session]:
        """The same, with what the state folder holds."""
        with self._locked() as session:
            self._keeper.take_up()
            yield session

    def _batch(self, x: Any, y: Any, step: int | None = None) -> tuple[list[Array], Array | None]:
        """A caller's own batch, converted, with the session made ready for it."""
        feeding = self._session.feeding
        inputs, labels, shapes = feeding.batch(x, y, step)
        self._session.admit(shapes, feeding.loading_bytes(shapes, False))
        return inputs, labels

    def step(self, x: Any, y: Any = None) -> float:
        """Update the weights once, and return the loss before the update.

        `x` is as for `Model.run`. A batch of more than `batch_size` gets a plan of its own.
        """
        with self._trained() as session:
            rate = session.options.rate * session.options.schedule.scale(self._keeper.steps, None)
            inputs, labels = self._batch(x, y, self._keeper.steps)
            loss = session.step(inputs, labels, rate).loss
            self._keeper.note_change(by_hand=False)
            if self._keeper.is_due(self._keeper.steps):
                self.save()
            return loss

    def gradients(self, x: Any, y: Any = None) -> dict[str, Array]:
        """The loss's gradients, with the file's names and layouts. Nothing is updated."""
        with self._trained() as session:
            return session.gradients(*self._batch(x, y))

    def weights(self) -> dict[str, Array]:
        """Copies of the trained weights, with the file's names and layouts."""
        with self._trained() as session:
            return session.state.weights()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Put back some or all of what `weights` gave."""
        with self._locked() as session:
            self._keeper.take_up(to_set_weights=True)
            session.state.set_weights(weights)
            session.feeding.changed = True
            self._keeper.note_change(by_hand=True)

    def run(self, x: Any) -> dict[str, Array]:
        """As `Model.run`, with the weights as they are now."""
        with self._trained() as session:
            specs = session.description.inputs
            named = checking.by_name(x, specs)
            return session.infer([checking.with_type(spec, named[spec.name]) for spec in specs])

    def save(self) -> None:
        """Write a checkpoint to the state folder now."""
        with self._trained():
            self._keeper.save_now()

    def fit(
        self,
        data: Any,
        epochs: int | None = None,
        validation: Any = None,
        *,
        patience: int | None = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
        new_data: bool = False,
    ) -> History:
        """Train for `epochs` passes (3 by default) over (x, y), a path or an indexable data set.

        `validation` is more such data, or a fraction to hold out; 0 ignores a val folder. With
        validation, the trainer ends with the best epoch's weights, and `patience` stops it after
        so many epochs with none better. With a state folder, `epochs` counts those that it
        already holds, and Ctrl-C or SIGTERM takes effect after a save.
        `callback` is given a dict for each event, such as a step or an epoch. With `new_data`, a
        state from other data is not refused: its weights train for `epochs` on this data.
        """
        if getattr(epochs, "ndim", 0):
            raise InputError("the labels go with the inputs, in one pair: fit((x, y))")
        epochs = whole_number("epochs", self._default_epochs if epochs is None else epochs, 1)
        patience = optional_whole_number("patience", patience, 1)
        with self._fitting:
            turn = self._epochs if self._session.options.state is None else 0
            request = fitting.Request(
                data, validation, epochs, patience, turn, callback, bool(new_data)
            )
            history = fitting.fit(self._session, self._keeper, request)
            self._epochs += len(history.epochs)
        return history

    def evaluate(self, data: Any) -> Evaluation:
        """The loss and accuracy on data of any kind that `fit` takes."""
        with self._trained() as session:
            feeding = session.feeding
            buffers = BatchBuffers() if feeding.is_fitting else feeding.buffers
            examples = feeding.evaluation_data(data)
            result = evaluating.evaluate(session, examples, buffers)
            assert result is not None
            if feeding.changed or feeding.classes is None:  # A new classifier has yet to learn.
                feeding.warn_of_misses(Tally.of(result.confusion), examples.records.name)
        return result

    def _planned(self, pictures: bool = False) -> Shaped:
        """For the latest batch's shapes, or else for those that the model states."""
        session = self._session
        if session.main is None:
            return session.ready(*session.feeding.stated_batch(pictures))
        shapes = session.main.shapes
        return session.ready(shapes, session.feeding.loading_bytes(shapes, pictures))

    @property
    def plan(self) -> Plan:
        """Where the memory goes, and what fitting the budget costs. Print it."""
        with self._locked() as session:
            return plan_of(session, self._planned())

    def plan_for(
        self,
        data: Any = None,
        validation: Any = None,
        *,
        callback: Callable[[dict[str, Any]], object] | None = None,
    ) -> Plan:
        """The plan that `fit` would follow, with room for reading this data.

        Without data, it leaves room for image files if the model takes images. `callback` is
        given fit's events while the data is checked.
        """
        with self._locked() as session:
            feeding = session.feeding
            if data is None:
                pictures = any(feed.channel_axis is not None for feed in feeding.feeds)
                return plan_of(session, self._planned(pictures))
            parts = feeding.training_data(data, validation, callback)
            shaped = session.ready(*feeding.batch_of(*parts))
            return plan_of(session, shaped)

    def reserve(self, memory: str | int) -> None:
        """Leave this much of the budget free from the next step on, for the caller's own use."""
        self._session.spare = parse_size(memory)

    def profile(self, repeats: int = 3) -> list[StepTime]:
        """Each kernel's median time in a training step, in running order. Nothing is updated."""
        with self._locked() as session:
            return session.profile(self._planned(), whole_number("repeats", repeats, 1))

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """By class number, once the data or the model's metadata has named them."""
        with self._trained() as session:
            return session.feeding.class_names

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model in its own format with the new weights, atomically."""
        with self._trained() as session:
            exporting.export(session, Path(path))

    def export_adapter(self, path: str | os.PathLike[str]) -> None:
        """Write only what training changed, for `load(model, adapter=path)`."""
        with self._trained() as session:
            exporting.export_adapter(session, Path(path))

    def close(self) -> None:
        """Save steps that are unsaved, and free the memory. Leaving a `with` block does so too."""
        with self._fitting:
            if (session := self._open_session) is not None:
                with session.lock:
                    if self._keeper.unsaved and session.options.state:
                        self.save()
                    self._open_session = None
                    session.restart()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def session_of(trainer: Trainer) -> Session:
    """For this package's own commands and adapters, which need more than the public members."""
    return trainer._session
