"""The training settings that a Circle file may carry, as a FlatBuffer of their own."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np

from shohin.formats.tflite.model import Model
from shohin.formats.tflite.parameters import parameter_uses
from shohin.formats.tflite.schema import decoding, scalar, slot_position
from shohin.ir.shapes import require
from shohin.specs import TrainingSettings

ENTRY = "CIRCLE_TRAINING"
OPTIMIZERS = {0: "sgd", 1: "adam"}
LOSSES = {0: "cross_entropy", 1: "cross_entropy", 2: "mse"}  # The first has sparse labels.
ADAM_DEFAULTS = (0.9, 0.999, 1e-7)  # onert's betas and epsilon, for those that are left out.


def _optimizer_numbers(root: Any) -> list[float]:
    """The learning rate, both betas and epsilon, with zero for each that is absent."""
    position = root.Offset(slot_position(3))
    if not position:
        return [0.0] * 4
    options = flatbuffers.table.Table(root.Bytes, root.Indirect(root.Pos + position))
    # Take the shortest decimal that gives this float32, so that 0.1 does not become 0.100000001.
    return [float(str(np.float32(scalar(options, slot, "Float32")))) for slot in range(4)]


def training_settings(model: Model) -> TrainingSettings | None:
    if ENTRY not in model.metadata:
        return None
    contents = model.metadata[ENTRY].tobytes()
    require(contents[4:8] == b"CTR0", f"the {ENTRY} entry holds no training settings")
    with decoding(f"the {ENTRY} entry"):
        root = flatbuffers.table.Table(contents, int.from_bytes(contents[:4], "little"))
        optimizer, loss, reduction = (scalar(root, slot, "Int8") for slot in (1, 4, 9))
        epochs, batch_size = (scalar(root, slot, "Int32") for slot in (7, 8))
        rate, *adam = _optimizer_numbers(root)
        listed = root.Offset(slot_position(10))
        flags = flatbuffers.number_types.Int32Flags
        positions = root.GetVectorAsNumpy(flags, listed).tolist() if listed else []
    first, second, epsilon = (a or b for a, b in zip(adam, ADAM_DEFAULTS, strict=True))
    require(
        optimizer in OPTIMIZERS
        and loss in LOSSES
        and reduction in (0, 1)
        and min(epochs, batch_size) >= 0
        and all(0 <= each < np.inf for each in (rate, epsilon))
        and all(0 <= each < 1 for each in (first, second))
        and all(0 <= each < len(model.main.operators) for each in positions),
        f"the {ENTRY} entry has a setting out of range",
    )
    operators = [model.main.operators[position] for position in sorted(set(positions))]
    return TrainingSettings(
        loss=LOSSES[loss],
        optimizer=OPTIMIZERS[optimizer],
        learning_rate=rate or None,
        betas=(first, second),
        epsilon=epsilon,
        epsilon_first=True,
        sum_over_batch=reduction == 1,
        batch_size=batch_size or None,
        epochs=epochs or None,
        trained=tuple({each.name: None for each in parameter_uses(model.main, operators)}),
    )
