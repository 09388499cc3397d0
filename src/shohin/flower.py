"""A Trainer as a Flower client. It needs the extra shohin[flower].

Import this before making the Trainer, so that a memory budget counts what Flower holds.
"""

from __future__ import annotations

import gc
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin.data.images import release_memory
from shohin.errors import InputError, UnsupportedError
from shohin.runtime.abi import STEPS, WEIGHTS
from shohin.runtime.memory import libc
from shohin.training.optimizers import SGD
from shohin.training.trainer import session_of

try:
    from flwr import app, common
    from flwr.client import Client, start_client
    from flwr.clientapp import ClientApp
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'shohin[flower]'", name=error.name) from None

if TYPE_CHECKING:
    from shohin.specs import Array
    from shohin.training.trainer import Trainer

__all__ = [
    "TrainerClient",
    "arrays_of",
    "client_app",
    "load_parameters",
    "parameters_of",
    "start_client",
]

Metrics = dict[str, Any]

# Flower, protobuf and gRPC were measured to hold nearly eight copies of the tensors at once, on
# their way in and out. A connection's threads and buffers come on top.
_COPIES_IN_TRANSIT = 9
_CONNECTION_BYTES = 12 << 20
# A SuperNode's context takes up to this many copies of itself as it comes, and as many as it goes.
_COPIES_OF_CONTEXT = 3
_KEPT = "shohin"  # Our record in a context's state.
_EPOCHS = "epochs"
_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


def _sizes(trainer: Trainer) -> dict[str, int]:
    """Each trained tensor's bytes, without the copies that `Trainer.weights` would make."""
    state = session_of(trainer).state
    return {name: state.size(WEIGHTS + name) for name in state.tensors}


def arrays_of(trainer: Trainer) -> app.ArrayRecord:
    """The trained tensors by name, as Flower sends them."""
    weights = trainer.weights()
    return app.ArrayRecord({name: app.Array(weights.pop(name)) for name in list(weights)})


def parameters_of(trainer: Trainer) -> common.Parameters:
    """The same for Flower's older strategies, in the order of `Trainer.weights`."""
    weights = trainer.weights()
    tensors = [common.ndarray_to_bytes(weights.pop(name)) for name in list(weights)]
    return common.Parameters(tensors, "numpy.ndarray")


def load_parameters(
    trainer: Trainer, parameters: app.ArrayRecord | common.Parameters | Sequence[Array]
) -> None:
    """Put a server's tensors in place. They go by name if they have names, and else in order."""
    names = list(_sizes(trainer))
    if isinstance(parameters, common.Parameters):
        parameters = common.parameters_to_ndarrays(parameters)
    if len(parameters) != len(names):
        raise InputError(
            f"the server sent {len(parameters)} tensors, but this trainer has {len(names)}: "
            "the whole fleet needs one model and one `train`"
        )
    if isinstance(parameters, app.ArrayRecord):
        numbers = list(map(str, range(len(names))))  # The keys of a record made from a list.
        keys = numbers if set(parameters) == set(numbers) != set(names) else names
        if strangers := set(parameters).difference(keys):
            raise InputError(
                f"the server sent {min(strangers)!r}, which this trainer does not train: "
                "the whole fleet needs one model and one `train`"
            )
        parameters = [parameters[key].numpy() for key in keys]
    trainer.set_weights(dict(zip(names, parameters, strict=True)))


def _optimizer_state(trainer: Trainer) -> Iterator[tuple[str, Array]]:
    """Views of the moments and of the count of steps, each valid until the next is taken."""
    state = session_of(trainer).state
    for name in state.names:
        if name not in state.trained_names:
            with state.tensor(name) as stored:
                weight = name.partition("/")[2]
                yield name, stored if name == STEPS else state.in_file_layout(weight, stored)


class TrainerClient(Client):  # type: ignore[misc,unused-ignore]
    """Trains on this device's data in each round. Only the trained tensors travel.

    Making one checks the data and plans the memory, so that neither fails in the first round.

    Args:
        trainer: With the same model, `train` and `classes` as the rest of the fleet.
        data: Anything that `Trainer.fit` takes.
        validation: What to evaluate on when the server asks. Without it, the client abstains.
        epochs: For each round, unless the server's configuration has "epochs".
        context: Only for Flower's older `client_fn`: where the optimiser's state is kept.
    """

    def __init__(
        self,
        trainer: Trainer,
        data: Any,
        validation: Any = None,
        epochs: int = 1,
        *,
        context: app.Context | None = None,
    ) -> None:
        self._trainer, self._data, self._validation = trainer, data, validation
        self._epochs, self._context = epochs, context
        session = session_of(trainer)
        if session.options.state is not None:
            raise InputError("each round starts from the server's weights, so use no state folder")
        self._budgeted = session.options.memory is not None
        if self._budgeted and hasattr(libc, "mallopt"):
            # Left to itself, glibc raises this until each thread's heap keeps its freed messages.
            libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        known, session.feeding.shared = trainer.class_names, True
        self._in_transit = _COPIES_IN_TRANSIT * sum(_sizes(trainer).values()) + _CONNECTION_BYTES
        self._plan(context)
        if trainer.class_names != known:
            raise InputError(
                "the data names its classes but the model does not, so each device would number "
                "them its own way: use class numbers, or a model exported with all the names"
            )

    def _plan(self, context: app.Context | None) -> None:
        state = session_of(self._trainer).state
        kept = sum(state.size(name) for name in state.names if name not in state.trained_names)
        # The first round leaves room for the context that later ones find already in memory.
        ways = 0 if context is None else 1 if _KEPT in context.state else 2
        self._trainer.reserve(self._in_transit + ways * _COPIES_OF_CONTEXT * kept)
        self._trainer.plan_for(self._data, 0)

    def _receive(self, parameters: app.ArrayRecord | common.Parameters) -> None:
        if self._budgeted:  # Earlier messages linger in reference cycles and in gRPC's heap.
            gc.collect()
            release_memory()
        load_parameters(self._trainer, parameters)

    def _train(self, config: Mapping[str, Any], context: app.Context | None) -> tuple[int, Metrics]:
        """One round from the weights that are in place: its number of samples, and its figures."""
        if config.get("proximal-mu") or config.get("proximal_mu"):
            raise UnsupportedError("FedProx's proximal term is not supported: use FedAvg")
        trainer, session = self._trainer, session_of(self._trainer)
        if "lr" in config:
            session.options = replace(session.options, rate=float(SGD(config["lr"]).lr))
        if context is not None and _KEPT in context.state:
            self._take_up(context.state[_KEPT])
        start: dict[str, Any] = {}

        def note(event: dict[str, Any]) -> None:
            if event["event"] == "start":
                start.update(event)

        epochs = config.get("epochs", self._epochs)
        last = trainer.fit(self._data, epochs, 0, callback=note).epochs[-1]
        if context is not None:
            context.state[_KEPT] = kept = app.ArrayRecord()
            kept[_EPOCHS] = app.Array(np.array(trainer._epochs))  # They decide the shuffling.
            for name, array in _optimizer_state(trainer):
                kept[name] = app.Array(array)
        return start["samples"], {"loss": last.loss, **_accuracy(last.accuracy)}

    def _take_up(self, kept: app.ArrayRecord) -> None:
        """A SuperNode starts a new process for each message, so the trainer is new each round."""
        for name, array in _optimizer_state(self._trainer):
            if name not in kept or tuple(kept[name].shape) != array.shape:
                raise InputError("the trainer's optimiser or tensors differ from the last round's")
            array[...] = kept[name].numpy()
        self._trainer._epochs = int(kept[_EPOCHS].numpy())

    def reply(self, message: app.Message, context: app.Context) -> app.Message:
        """Answer a message of Flower's Message API, which asks to train or to evaluate."""
        kind = message.metadata.message_type.partition(".")[0]
        records = message.content.array_records
        if kind not in (app.MessageType.TRAIN, app.MessageType.EVALUATE) or len(records) != 1:
            raise InputError(
                f"expected a message to train or to evaluate, with one ArrayRecord; found one to "
                f"{kind}, with {len(records)}"
            )
        if kind == app.MessageType.EVALUATE and self._validation is None:
            return app.Message(app.Error(0, "this device has no validation data"), reply_to=message)
        if self._budgeted and self._context is None:
            self._plan(context)
        ((key, arrays),) = records.items()
        self._receive(arrays)
        content = app.RecordDict()
        if kind == app.MessageType.TRAIN:
            config = ChainMap(*map(dict, message.content.config_records.values()))
            samples, metrics = self._train(config, context)
            content[key] = arrays_of(self._trainer)
        else:
            found = self._trainer.evaluate(self._validation)
            samples, metrics = found.samples, {"loss": found.loss, **_accuracy(found.accuracy)}
        content["metrics"] = app.MetricRecord({**metrics, "num-examples": samples})
        return app.Message(content, reply_to=message)

    # Flower's older interface.

    def get_parameters(self, ins: common.GetParametersIns) -> common.GetParametersRes:
        return common.GetParametersRes(_success(), parameters_of(self._trainer))

    def fit(self, ins: common.FitIns) -> common.FitRes:
        self._receive(ins.parameters)
        samples, metrics = self._train(ins.config, self._context)
        return common.FitRes(_success(), parameters_of(self._trainer), samples, metrics)

    def evaluate(self, ins: common.EvaluateIns) -> common.EvaluateRes:
        if self._validation is None:
            status = common.Status(common.Code.EVALUATE_NOT_IMPLEMENTED, "no validation data")
            return common.EvaluateRes(status, 0.0, 0, {})
        self._receive(ins.parameters)
        found = self._trainer.evaluate(self._validation)
        return common.EvaluateRes(_success(), found.loss, found.samples, _accuracy(found.accuracy))


def client_app(
    make_client: Callable[[app.Context], TrainerClient], mods: Sequence[Any] = ()
) -> ClientApp:
    """A ClientApp that trains and evaluates with the client that `make_client(context)` gives."""

    def reply(message: app.Message, context: app.Context) -> app.Message:
        return make_client(context).reply(message, context)

    made = ClientApp(mods=list(mods))
    made.train()(reply)
    made.evaluate()(reply)
    return made


def _success() -> common.Status:
    return common.Status(common.Code.OK, "")


def _accuracy(accuracy: float | None) -> Metrics:
    return {} if accuracy is None else {"accuracy": accuracy}
