"""A batch as a step's ports take it, and what its results measure."""

from __future__ import annotations

from collections.abc import Sequence

from shohin.compiler.bundles import Behaviour
from shohin.errors import InputError
from shohin.losses import Labels, Loss, Measurement
from shohin.runtime.workspace import Executable
from shohin.specs import Array


def joined(port: Array) -> Array:
    """A step's inputs are [micro-batches, samples, ...]."""
    return port.reshape(port.shape[0] * port.shape[1], *port.shape[2:])


def fill_inputs(ports: Sequence[Array], arrays: Sequence[Array]) -> None:
    for port, array in zip(map(joined, ports), arrays, strict=True):
        if port.size == array.size:
            port[...] = array.reshape(port.shape)
        else:  # Padding repeats a real sample, which cannot overflow where zeros might.
            port[: len(array)], port[len(array) :] = array, array[0]


def fill_labels(
    executable: Executable,
    loss: Loss,
    behaviour: Behaviour,
    count: int,
    labels: Labels,
    summed: bool,
) -> None:
    """Write the labels and the shares of `count` samples, whose losses are averaged or `summed`."""
    shares = joined(executable.port("share"))
    count = count if behaviour.separable else len(shares)
    shares[:count], shares[count:] = 1 if summed else 1 / count, 0
    ports = {name: joined(port) for name, port in executable.ports("label").items()}
    if ports and labels is None:
        raise InputError(f"loss={loss.name!r} needs labels")
    for port in ports.values():
        port[count:] = 0
    real = {name: port[:count] for name, port in ports.items()}
    loss.fill(real, shares[:count], labels, behaviour.scores)


def measure(
    executable: Executable, loss: Loss, behaviour: Behaviour, count: int, labels: Labels
) -> Measurement:
    rows = count if behaviour.separable else None
    shown = [joined(port)[:rows] for port in executable.ports("scores").values()]
    return loss.measure(float(executable.port("loss")), shown, labels, behaviour.scores, count)
