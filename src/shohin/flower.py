"""A Trainer as a Flower client. It needs the extra shohin[flower].

Import this before making the Trainer, so that a memory budget counts what Flower holds.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shohin.data.images import release_memory
from shohin.errors import InputError
from shohin.runtime.abi import WEIGHTS
from shohin.runtime.memory import libc
from shohin.training.trainer import session_of

try:
    from flwr import common
    from flwr.client import Client, start_client
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'shohin[flower]'", name=error.name) from None

if TYPE_CHECKING:
    from shohin.specs import Array
    from shohin.training.trainer import Trainer

__all__ = ["TrainerClient", "load_parameters", "parameters_of", "start_client"]

# Flower, protobuf and gRPC were measured to hold nearly eight copies of the tensors at once, on
# their way in and out. A connection's threads and buffers come on top.
_COPIES_IN_TRANSIT = 9
_CONNECTION_BYTES = 12 << 20
_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


def _sizes(trainer: Trainer) -> dict[str, int]:
    """Each trained tensor's bytes, without the copies that `Trainer.weights` would make."""
    state = session_of(trainer).state
    return {name: state.size(WEIGHTS + name) for name in state.tensors}


def parameters_of(trainer: Trainer) -> common.Parameters:
    """The trained tensors as Flower sends them, in the order of `Trainer.weights`."""
    weights = trainer.weights()
    tensors = [common.ndarray_to_bytes(weights.pop(name)) for name in list(weights)]
    return common.Parameters(tensors, "numpy.ndarray")


def load_parameters(trainer: Trainer, parameters: common.Parameters | Sequence[Array]) -> None:
    """Put a server's tensors in place: Flower's Parameters, or the arrays in them."""
    names = list(_sizes(trainer))
    if isinstance(parameters, common.Parameters):
        parameters = common.parameters_to_ndarrays(parameters)
    if len(parameters) != len(names):
        raise InputError(
            f"the server sent {len(parameters)} tensors, but this trainer has {len(names)}: "
            "the whole fleet needs one model and one `train`"
        )
    trainer.set_weights(dict(zip(names, parameters, strict=True)))


class TrainerClient(Client):  # type: ignore[misc,unused-ignore]
    """Trains on this device's data in each round. Only the trained tensors travel.

    Making one checks the data and plans the memory, so that neither fails in the first round.

    Args:
        trainer: With the same model, `train` and `classes` as the rest of the fleet.
        data: Anything that `Trainer.fit` takes.
        validation: What to evaluate on when the server asks. Without it, the client abstains.
        epochs: For each round, unless the server's configuration has "epochs".
    """

    def __init__(
        self, trainer: Trainer, data: Any, validation: Any = None, epochs: int = 1
    ) -> None:
        self._trainer, self._data, self._validation = trainer, data, validation
        self._epochs = epochs
        session = session_of(trainer)
        if session.options.state is not None:
            raise InputError("each round starts from the server's weights, so use no state folder")
        self._budgeted = session.options.memory is not None
        if self._budgeted and hasattr(libc, "mallopt"):
            # Left to itself, glibc raises this until each thread's heap keeps its freed messages.
            libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        known, session.feeding.shared = trainer.class_names, True
        size = sum(_sizes(trainer).values())
        trainer.reserve(_COPIES_IN_TRANSIT * size + _CONNECTION_BYTES)
        trainer.plan_for(data, 0)
        if trainer.class_names != known:
            raise InputError(
                "the data names its classes but the model does not, so each device would number "
                "them its own way: use class numbers, or a model exported with all the names"
            )

    def _receive(self, parameters: common.Parameters) -> None:
        if self._budgeted:  # Earlier messages linger in reference cycles and in gRPC's heap.
            gc.collect()
            release_memory()
        load_parameters(self._trainer, parameters)

    def get_parameters(self, ins: common.GetParametersIns) -> common.GetParametersRes:
        return common.GetParametersRes(_success(), parameters_of(self._trainer))

    def fit(self, ins: common.FitIns) -> common.FitRes:
        self._receive(ins.parameters)
        start: dict[str, Any] = {}

        def note(event: dict[str, Any]) -> None:
            if event["event"] == "start":
                start.update(event)

        epochs: Any = ins.config.get("epochs", self._epochs)
        last = self._trainer.fit(self._data, epochs, 0, callback=note).epochs[-1]
        metrics = {"loss": last.loss, **_accuracy(last.accuracy)}
        return common.FitRes(_success(), parameters_of(self._trainer), start["samples"], metrics)

    def evaluate(self, ins: common.EvaluateIns) -> common.EvaluateRes:
        if self._validation is None:
            status = common.Status(common.Code.EVALUATE_NOT_IMPLEMENTED, "no validation data")
            return common.EvaluateRes(status, 0.0, 0, {})
        self._receive(ins.parameters)
        found = self._trainer.evaluate(self._validation)
        return common.EvaluateRes(_success(), found.loss, found.samples, _accuracy(found.accuracy))


def _success() -> common.Status:
    return common.Status(common.Code.OK, "")


def _accuracy(accuracy: float | None) -> dict[str, common.Scalar]:
    return {} if accuracy is None else {"accuracy": accuracy}
