"""Reads back what a device has trained."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from shohin.compiler.client import describe
from shohin.deploy import stored
from shohin.errors import InputError
from shohin.specs import Array, dtype_named
from shohin.training.trainer import Trainer

_SETTINGS = ("loss", "train", "classes", "batch_size", "batch_norm", "seed", "shapes")


def _read(path: Path) -> tuple[str, dict[str, Any], dict[str, Array]]:
    """The model's digest, the Trainer's settings, and the trained tensors in the file's layout."""
    manifest, contents = stored.read_state(path)
    weights = {}
    try:
        if "trained" not in manifest:
            raise InputError(f"{path} is the state of an export that has no training step")
        for name, trained in manifest["trained"].items():
            tensor = manifest["tensors"][trained["tensor"]]
            dtype, shape = dtype_named(tensor["dtype"]), tensor["shape"]
            array = np.frombuffer(contents, dtype, math.prod(shape), tensor["offset"])
            weights[name] = array.reshape(shape).transpose(np.argsort(trained["order"])).copy()
        settings = {name: manifest["trainer"][name] for name in _SETTINGS}
        settings["from_scratch"] = manifest["trainer"].get("from_scratch", False)
        return manifest["model"], settings, weights
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None


def read_weights(state: str | os.PathLike[str]) -> dict[str, Array]:
    """The trained tensors in a state that a device saved, as `Trainer.weights` gives them."""
    return _read(Path(state))[2]


def trainer_from(model: Path, state: Path, normalize: str | None = None) -> Trainer:
    """A Trainer that has the device's weights, and so can export them."""
    digest, settings, weights = _read(state)
    if digest != describe(model).digest():
        raise InputError(f"{state} was trained from another model than {model}")
    if broken := [name for name, array in weights.items() if not np.isfinite(array).all()]:
        raise InputError(f"{state} is damaged: {broken[0]!r} has NaN or infinite values")
    trainer = Trainer(model, normalize=normalize, **settings)
    trainer.set_weights(weights)
    return trainer
