"""The training loop: epochs, validation, checkpoints, and stopping safely."""

from __future__ import annotations

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import IO, Any

from shohin import tensorfile
from shohin.data.disk import scratch_file
from shohin.data.examples import Batch, Examples
from shohin.data.order import Shuffle
from shohin.data.splitting import BY_CLASS
from shohin.errors import CheckpointError, InputError
from shohin.training.checkpoints import DATA, Saved, StateFolder
from shohin.training.evaluating import evaluate
from shohin.training.features import repeating
from shohin.training.feeding import Callback
from shohin.training.interrupts import HeldSignals
from shohin.training.keeping import STARTING_WEIGHTS, Keeper
from shohin.training.results import Epoch, History, mean_of
from shohin.training.session import Session, Shaped
from shohin.training.state import State
from shohin.training.tally import Tally, classes_of, has_masks

_log = logging.getLogger("shohin")


@dataclass
class Position:
    """How far a run has come. Checkpoints store these fields by name."""

    step: int = 0
    sample: int = 0  # In the present epoch's order.
    loss_sum: float = 0.0  # This and the next three are totals for the present epoch.
    correct: float | None = None
    count: float = 0
    surplus: float = 0.0  # The weight of `loss_sum`, less `count`.
    seconds: float = 0.0
    epochs: list[Epoch] = field(default_factory=list)
    best: int | None = None  # An epoch's number.
    tally: Tally = field(default_factory=Tally)  # Of the present epoch's steps.
    result: Tally = field(default_factory=Tally)  # The best validation's, or the last epoch's.

    def as_record(self) -> dict[str, Any]:
        return asdict(self) | {"tally": self.tally.as_lists(), "result": self.result.as_lists()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Position:
        fields: dict[str, Any] = {"epochs": [Epoch(**each) for each in record["epochs"]]}
        fields |= {key: Tally(record[key]) for key in ("tally", "result") if key in record}
        return cls(**record | fields)


@dataclass(frozen=True)
class Request:
    data: Any
    validation: Any
    epochs: int
    patience: int | None
    first_turn: int  # Of the shuffle, so that a second fit does not repeat the first one's order.
    callback: Callback | None
    new_data: bool = False  # Whether a checkpoint on other data is gone on from, and not refused.


def fit(session: Session, keeper: Keeper, request: Request) -> History:
    with ExitStack() as stack:
        feeding = session.feeding
        with session.lock:
            folder = stack.enter_context(keeper.folder())
            afresh = keeper.before_fit(request.new_data)
            by_class = not _was_split_plainly(folder.found if folder else None)
            training, held = feeding.training_data(
                request.data, request.validation, request.callback, by_class
            )
            if request.patience is not None and held is None:
                raise InputError("patience needs validation data, or a fraction to hold out")
            feeding.is_fitting = True
            stack.callback(setattr, feeding, "is_fitting", False)
            best = folder or stack.enter_context(closing(_BestInScratch()))
            run = _Run(session, keeper, request, training, held, folder, best)
            shaped = run.start(afresh)
            keeper.saving = run.save if folder else None
            stack.callback(setattr, keeper, "saving", None)
        return run.run(shaped)


class _BestInScratch:
    """Keeps the best epoch's weights on disk where there is no state folder."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def save_best(self, state: State, names: list[str]) -> None:
        self.close()
        try:
            self._file = scratch_file()
            tensorfile.write(self._file, state, names, {})
        except OSError as error:
            raise CheckpointError(
                f"cannot keep the best epoch's weights in the cache folder: {error.strerror}"
            ) from None

    def load_best(self, state: State, names: list[str]) -> None:
        assert self._file is not None
        tensorfile.read(self._file, tensorfile.verify(self._file), state, names)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Run:
    def __init__(
        self,
        session: Session,
        keeper: Keeper,
        request: Request,
        training: Examples,
        held: Examples | None,
        folder: StateFolder | None,
        best: StateFolder | _BestInScratch,
    ) -> None:
        self._session, self._options, self._request = session, session.options, request
        self._training, self._held, self._folder, self._best = training, held, folder, best
        self._steps = request.epochs * math.ceil(len(training) / self._options.batch_size)
        self._position = Position()
        self._keeper = keeper
        self._identity: dict[str, Any] = {}
        self._full_batch = session.feeding.batch_of(training, held)

    def _ready(self) -> Shaped:
        return self._session.ready(*self._full_batch)

    def _is_finished(self) -> bool:
        position, patience = self._position, self._request.patience or math.inf
        stale = len(position.epochs) - position.best if position.best and not position.sample else 0
        return len(position.epochs) == self._request.epochs or stale >= patience

    def run(self, shaped: Shaped) -> History:
        position = self._position
        with ExitStack() as stack:
            signals = stack.enter_context(HeldSignals(enabled=self._folder is not None))
            if self._request.epochs - len(position.epochs) > 1:
                samples = len(self._training) + len(self._held or ())
                stack.enter_context(repeating(self._session, shaped, samples))
            while not self._is_finished() and signals.received is None:
                if not (self._train_epoch(signals) and self._finish_epoch(signals)):
                    self.save()
            if signals.received is not None:
                self._emit("stopped", step=position.step, steps=self._steps)
        finished, feeding = self._is_finished(), self._session.feeding
        best = position.epochs[position.best - 1] if finished and position.best else None
        if best is not None and best is not position.epochs[-1]:
            with self._session.lock:
                self._best.load_best(self._session.state, self._session.state.trained_names)
        if finished:
            where = "the validation data" if self._held else "the last epoch"
            feeding.warn_of_misses(position.result, where)
        return History(
            epochs=tuple(position.epochs),
            best=best,
            steps=position.step,
            finished=finished,
            recall=position.result.recall(feeding.class_names),
            iou=position.result.iou(feeding.class_names) if has_masks(self._training) else {},
        )

    def _checkpoint(self, afresh: bool) -> Saved | None:
        """The one that this run resumes from, if any."""
        if self._folder is None:
            return None
        keeper, saved = self._keeper, self._folder.found
        if keeper.set_by_hand:
            keeper.starting_weights = None if afresh else self._session.state.checksum()
        keeper.set_by_hand = False
        self._identity = self._identify()
        if saved and not afresh:
            keys = dict.fromkeys([*self._identity, *saved.identity])
            if keeper.steps and not keeper.starting_weights:
                del keys[STARTING_WEIGHTS]  # Steps that came before it are in the checkpoint.
            grown = any(saved.identity.get(key) != self._identity[key] for key in DATA)
            if not (grown and self._request.new_data):
                self._folder.check(saved, self._identity, keys)
                return saved
        self._folder.forget_best()
        return None

    def start(self, afresh: bool) -> Shaped:
        """Compile, and take up the newest checkpoint if there is one."""
        session, training, saved = self._session, self._training, self._checkpoint(afresh)
        if saved is not None:
            assert saved.position is not None
            self._position = Position.from_record(saved.position)
            epochs = self._position.epochs
            if self._position.step > self._steps:
                raise CheckpointError(
                    f"{saved.path} is already past epoch {self._request.epochs}; ask for "
                    f"{len(epochs) + bool(self._position.sample)} or more, or use another folder"
                )
            self._keeper.lay_out(saved)
        self._emit("compiling")
        shaped, feeding = self._ready(), session.feeding
        if saved is not None and self._folder is not None:
            self._folder.load(saved, session.state, session.state.names)
        feeding.note_training(training, self._held)
        self._emit(
            "start",
            samples=len(training),
            validation_samples=len(self._held or ()),
            classes=session.feeding.class_names and list(session.feeding.class_names),
            new_classifier=session.feeding.classes is not None,
            sound=str(feeding.feeds[0].listener) if training.sounds else None,
            epochs=self._request.epochs,
            steps=self._steps,
            step=self._position.step,
            resumed_from=saved and str(saved.path),
        )
        return shaped

    def _identify(self) -> dict[str, Any]:
        feed = self._session.feeding.feeds[0]
        shapes, _ = self._session.feeding.batch_of(self._training)
        return self._keeper.identity(
            {
                **self._session.loss_for(shapes).settings(),
                STARTING_WEIGHTS: self._keeper.starting_weights,
                "normalize": [feed.preprocessing.mean, feed.preprocessing.deviation],
                "the data": self._training.digest,
                "the validation data": self._held.digest if self._held else None,
            }
        )

    def _train_epoch(self, signals: HeldSignals) -> bool:
        """False if a signal came first."""
        options, position, training = self._options, self._position, self._training
        turn = self._request.first_turn + len(position.epochs)
        order = Shuffle(len(training), options.seed, turn)
        clock = time.perf_counter()
        buffers, vary = self._session.feeding.buffers, self._session.feeding.variations(turn)
        for batch in training.batches(options.batch_size, buffers, order, position.sample, vary):
            rate = options.rate * options.schedule.scale(position.step, self._steps)
            with self._session.lock:  # So that a save from another thread finds the two agreeing.
                began = time.perf_counter()
                try:
                    self._ready()
                    measured = self._session.step(batch.inputs, batch.labels, rate)
                except InputError as error:
                    raise self._failure(error, batch) from None
                ended = time.perf_counter()
                position.step += 1
                position.sample += len(batch.indices)
                position.loss_sum += measured.loss * measured.weight
                position.surplus += measured.weight - measured.count
                position.count += measured.count
                if measured.correct is not None:
                    position.correct = (position.correct or 0) + measured.correct
                if self._held is None:
                    position.tally.add(*classes_of(measured))
                position.seconds += ended - clock
            clock = ended
            if position.sample < len(training) and self._keeper.is_due(position.step):
                self.save()
            self._emit(
                "step",
                epoch=len(position.epochs) + 1,
                step=position.step,
                steps=self._steps,
                loss=measured.loss,
                accuracy=measured.correct and measured.correct / measured.count,
                lr=rate,
                seconds=ended - began,
            )
            if signals.received is not None:
                return False
        return True

    def _finish_epoch(self, signals: HeldSignals) -> bool:
        """Validate and save. False if a signal came first."""
        position, result, began = self._position, None, time.perf_counter()
        if (held := self._held) is not None:

            def proceed(done: int) -> bool:
                self._emit("validating", done=done, total=len(held))
                return signals.received is None

            result = evaluate(self._session, held, self._session.feeding.buffers, proceed)
            if result is None:
                return False
        epoch = Epoch(
            number=len(position.epochs) + 1,
            loss=position.loss_sum / (position.count + position.surplus or 1),
            accuracy=position.correct and position.correct / position.count,
            validation_loss=result.loss if result else None,
            validation_accuracy=result.accuracy if result else None,
            validation_recall=mean_of(result.recall) if result else None,
            validation_iou=result.mean_iou if result else None,
            validation_perplexity=result.perplexity if result else None,
            seconds=position.seconds + time.perf_counter() - began,
        )
        if result is not None and not math.isfinite(result.loss):
            _log.warning(
                "the validation loss is %s in epoch %d, so it cannot choose the best epoch; look "
                "for extreme values in the validation data",
                *(result.loss, epoch.number),
            )
        with self._session.lock:
            best = position.best and position.epochs[position.best - 1]
            merit = partial(_merit, weighted=self._session.feeding.is_weighted)
            if result is None:
                position.result, position.tally = position.tally, Tally()
            elif not best or merit(epoch) > merit(best):
                self._best.save_best(self._session.state, self._session.state.trained_names)
                position.best, position.result = epoch.number, Tally.of(result.confusion)
            position.epochs.append(epoch)
            position.sample = position.count = 0
            position.loss_sum = position.surplus = position.seconds = 0.0
            position.correct = None
        self.save()
        figures = asdict(epoch)
        self._emit("epoch", epoch=figures.pop("number"), epochs=self._request.epochs, **figures)
        return True

    def save(self) -> None:
        if self._folder is None:
            return
        with self._session.lock:
            record = {
                "identity": self._identity,
                "position": self._position.as_record(),
                "finished": self._is_finished(),
            }
            path = self._keeper.save(record)
        self._emit("checkpoint", step=self._position.step, path=str(path))

    def _failure(self, error: InputError, batch: Batch) -> InputError:
        """A refused step changes nothing, so what is saved here is the last good state."""
        position = self._position
        if position.step:
            self.save()
        first = self._training.records.place(batch.indices[0])
        return InputError(
            f"stopped at step {position.step + 1}, in epoch {len(position.epochs) + 1}, "
            f"on the batch that starts with {first}: {error}"
        )

    def _emit(self, event: str, **fields: Any) -> None:
        if self._request.callback is not None:
            self._request.callback({"event": event, **fields})


def _was_split_plainly(saved: Saved | None) -> bool:
    """Release 0.1 held a fraction out with no regard to class. Its runs keep their split."""
    digest = "" if saved is None else str(saved.identity.get("the data"))
    return " of " in digest and BY_CLASS not in digest


def _merit(epoch: Epoch, weighted: bool) -> tuple[bool, float, float]:
    """Among epochs whose loss is not finite, and whose score is equal, the latest is best.

    Where classes are weighted, plain accuracy would prefer an epoch that drops a rare one.
    """
    recall = epoch.validation_recall if weighted else None
    loss, score = epoch.validation_loss, epoch.validation_iou or recall or epoch.validation_accuracy
    if loss is None or not math.isfinite(loss):
        return False, score or 0.0, epoch.number
    return True, score or 0.0, -loss
