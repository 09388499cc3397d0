"""A batch as a step's ports take it, and what its results measure."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shohin.compiler.bundles import Behaviour
from shohin.errors import InputError
from shohin.losses import Measurement
from shohin.runtime.workspace import Executable
from shohin.specs import Array
from shohin.training.options import Options


def joined(port: Array) -> Array:
    """A step's inputs are [micro-batches, samples, ...]."""
    return port.reshape(-1, *port.shape[2:])


def fill_inputs(ports: Sequence[Array], arrays: Sequence[Array]) -> None:
    for port, array in zip(map(joined, ports), arrays, strict=True):
        if port.size == array.size:
            port[...] = array.reshape(port.shape)
        else:  # Padding repeats a real sample, which cannot overflow where zeros might.
            port[: len(array)], port[len(array) :] = array, array[0]


def fill_labels(
    executable: Executable, behaviour: Behaviour, options: Options, count: int, labels: Array | None
) -> Array:
    """Write the labels and the shares of `count` samples. Gives the labels as they were written."""
    loss, shares = options.loss, joined(executable.port("share"))
    count = count if behaviour.separable else len(shares)
    shares[:count], shares[count:] = 1 if options.sum_over_batch else 1 / count, 0
    if loss.takes_labels != (labels is not None):
        need = "needs labels" if loss.takes_labels else "takes its labels as the model's inputs"
        raise InputError(f"loss={loss.name!r} {need}")
    if labels is None:
        return np.empty(0)
    port = joined(executable.port("label"))
    loss.fill(port[:count], np.asarray(labels), behaviour.scores)
    port[count:] = 0
    return port[:count].copy()


def measure(
    executable: Executable, behaviour: Behaviour, options: Options, count: int, labels: Array
) -> Measurement:
    scores = executable.port("scores").reshape(behaviour.scores.shape)
    scores = scores[:count] if behaviour.separable else scores
    return options.loss.measure(float(executable.port("loss")), scores, labels, behaviour.scores)
