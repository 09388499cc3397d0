"""The training loop: epochs, validation, checkpoints, and stopping safely."""

from __future__ import annotations

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from typing import IO, Any

from shohin import tensorfile
from shohin.data.disk import scratch_file
from shohin.data.examples import Batch, Examples
from shohin.data.order import Shuffle
from shohin.errors import CheckpointError, InputError
from shohin.training.checkpoints import DATA, Saved, StateFolder
from shohin.training.evaluating import evaluate
from shohin.training.features import repeating
from shohin.training.feeding import Callback
from shohin.training.interrupts import HeldSignals
from shohin.training.keeping import STARTING_WEIGHTS, Keeper
from shohin.training.results import Epoch, History
from shohin.training.session import Session, Shaped
from shohin.training.state import State

_log = logging.getLogger("shohin")


@dataclass
class Position:
    """How far a run has come. Checkpoints store these fields by name."""

    step: int = 0
    sample: int = 0  # In the present epoch's order.
    loss_sum: float = 0.0  # This and the next three are totals for the present epoch.
    correct: float | None = None
    count: int = 0
    seconds: float = 0.0
    epochs: list[Epoch] = field(default_factory=list)
    best: int | None = None  # An epoch's number.


@dataclass(frozen=True)
class Request:
    data: Any
    validation: Any
    epochs: int
    first_turn: int  # Of the shuffle, so that a second fit does not repeat the first one's order.
    callback: Callback | None
    new_data: bool = False  # Whether a checkpoint on other data is gone on from, and not refused.


def fit(session: Session, keeper: Keeper, request: Request) -> History:
    with ExitStack() as stack:
        feeding = session.feeding
        with session.lock:
            folder = stack.enter_context(keeper.folder())
            afresh = keeper.before_fit(request.new_data)
            training, held = feeding.training_data(
                request.data, request.validation, request.callback
            )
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

    def _ready(self) -> Shaped:
        pictures = self._training.pictures or bool(self._held and self._held.pictures)
        full_batch = self._session.feeding.full_batch(self._training.shapes, pictures)
        return self._session.ready(*full_batch)

    def run(self, shaped: Shaped) -> History:
        position = self._position
        with ExitStack() as stack:
            signals = stack.enter_context(HeldSignals(enabled=self._folder is not None))
            if self._request.epochs - len(position.epochs) > 1:
                samples = len(self._training) + len(self._held or ())
                stack.enter_context(repeating(self._session, shaped, samples))
            while len(position.epochs) < self._request.epochs and signals.received is None:
                if not (self._train_epoch(signals) and self._finish_epoch(signals)):
                    self.save()
            if signals.received is not None:
                self._emit("stopped", step=position.step, steps=self._steps)
        finished = len(position.epochs) == self._request.epochs
        best = position.epochs[position.best - 1] if finished and position.best else None
        if best is not None and best is not position.epochs[-1]:
            with self._session.lock:
                self._best.load_best(self._session.state, self._session.state.trained_names)
        epochs = tuple(position.epochs)
        return History(epochs=epochs, best=best, steps=position.step, finished=finished)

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
            epochs = [Epoch(**each) for each in saved.position["epochs"]]
            self._position = Position(**{**saved.position, "epochs": epochs})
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
            epochs=self._request.epochs,
            steps=self._steps,
            step=self._position.step,
            resumed_from=saved and str(saved.path),
        )
        return shaped

    def _identify(self) -> dict[str, Any]:
        feed = self._session.feeding.feeds[0]
        return self._keeper.identity(
            {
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
        buffers = self._session.feeding.buffers
        for batch in training.batches(options.batch_size, buffers, order, position.sample):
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
                position.loss_sum += measured.loss * measured.count
                position.count += measured.count
                if measured.correct is not None:
                    position.correct = (position.correct or 0) + measured.correct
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
                accuracy=None if measured.correct is None else measured.correct / measured.count,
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
            loss=position.loss_sum / position.count,
            accuracy=None if position.correct is None else position.correct / position.count,
            validation_loss=result.loss if result else None,
            validation_accuracy=result.accuracy if result else None,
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
            if result is not None and (not best or _merit(epoch) > _merit(best)):
                self._best.save_best(self._session.state, self._session.state.trained_names)
                position.best = epoch.number
            position.epochs.append(epoch)
            position.sample = position.count = 0
            position.loss_sum = position.seconds = 0.0
            position.correct = None
        self.save()
        figures = asdict(epoch)
        self._emit("epoch", epoch=figures.pop("number"), epochs=self._request.epochs, **figures)
        return True

    def save(self) -> None:
        if self._folder is None:
            return
        with self._session.lock:
            position, finished = self._position, len(self._position.epochs) == self._request.epochs
            record = {
                "identity": self._identity,
                "position": asdict(position),
                "finished": finished,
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


def _merit(epoch: Epoch) -> tuple[bool, float, float]:
    """Among epochs whose loss is not finite, and whose accuracy is equal, the latest is best."""
    loss, accuracy = epoch.validation_loss, epoch.validation_accuracy or 0.0
    if loss is None or not math.isfinite(loss):
        return False, accuracy, epoch.number
    return True, accuracy, -loss
