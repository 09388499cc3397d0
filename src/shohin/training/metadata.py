"""What an export records about its training, for `shohin run` and the next fine-tuning."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shohin.data.inputs import Preprocessing, parse_normalize
from shohin.data.loading import Preparation
from shohin.data.sound import parse_features
from shohin.errors import InputError, ModelError, UnsupportedError

KEY = "shohin"
TOKENIZER_KEY = "shohin.tokenizer"  # A whole tokenizer.json, which other programs can use too.
_TFLITE_KEY = "TFLITE_METADATA"
_VERSION = 2
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Answer:
    """How to read one output."""

    class_names: tuple[str, ...] | None = None
    loss: str | None = None
    probabilities: bool = False  # Whether the model ends in its own softmax or sigmoid.
    output: str | None = None  # Its name; None for the first.
    class_axis: int | None = None  # Counting the batch's axis.

    def as_entry(self) -> dict[str, Any]:
        return {
            "classes": self.class_names,
            "loss": self.loss,
            "probabilities": self.probabilities,
            "output": self.output,
            "class_axis": self.class_axis,
        }

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Answer:
        names, loss = entry["classes"], entry["loss"]
        output, axis = entry.get("output"), entry.get("class_axis")
        return cls(
            tuple(map(str, names)) if names else None,
            loss and str(loss),
            bool(entry["probabilities"]),
            None if output is None else str(output),
            None if axis is None else int(axis),
        )


@dataclass(frozen=True)
class Usage:
    """How to feed a model, and how to read each output that was trained: the classifier's first."""

    preparation: Preparation = field(default_factory=Preparation)
    answers: tuple[Answer, ...] = (Answer(),)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.answers[0].class_names

    def as_metadata(self) -> dict[str, str]:
        used, (first, *others) = self.preparation, self.answers
        images = None
        if (scale := used.images) is not None:
            images = {"mean": scale.mean, "deviation": scale.deviation, "size": scale.size}
        optional = {
            "columns": used.columns,
            "sound": used.sound and str(used.sound),
            "tokens": used.tokens,
            "others": [answer.as_entry() for answer in others],
        }
        entry = {"version": _VERSION, **first.as_entry(), "images": images}
        entry |= {key: value for key, value in optional.items() if value}
        return {KEY: json.dumps(entry)} | (
            {TOKENIZER_KEY: used.tokenizer} if used.tokenizer else {}
        )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Usage:
        """Version 1 has only the keys classes, loss, probabilities, images and columns."""
        stated_images, stated_names = _stated_by_tflite(metadata)
        if KEY not in metadata:
            return cls(Preparation(stated_images), (Answer(stated_names),))
        try:
            entry = json.loads(metadata[KEY])
            if entry["version"] > _VERSION:
                raise UnsupportedError(
                    "the model was exported by a newer Shohin; upgrade to use it"
                )
            preparation = Preparation(
                images=stated_images
                if entry["images"] is None
                else _preprocessing(entry["images"]),
                sound=parse_features(entry["sound"]) if "sound" in entry else None,
                tokenizer=metadata.get(TOKENIZER_KEY),
                tokens=max(1, int(entry["tokens"])) if "tokens" in entry else None,
                columns=tuple(map(str, entry.get("columns", ()))) or None,
            )
            answers = map(Answer.from_entry, [entry, *entry.get("others", ())])
            return cls(preparation, tuple(answers))
        except (*_DAMAGE, InputError) as error:
            raise ModelError(f"the model's metadata entry {KEY!r} is damaged: {error}") from None


def _stated_by_tflite(
    metadata: Mapping[str, str],
) -> tuple[Preprocessing | None, tuple[str, ...] | None]:
    """The normalisation and the labels in TFLite's own metadata, as its reader sums them up."""
    try:
        entry = json.loads(metadata.get(_TFLITE_KEY, "{}"))
        names = tuple(map(str, entry.get("labels", ()))) or None
        if "error" in entry:
            raise ValueError(entry["error"])
        if "mean" not in entry:
            return None, names
        mean, deviation = ([each / 255 for each in entry[key]] for key in ("mean", "std"))
        return parse_normalize((mean, deviation)), names
    except (*_DAMAGE, InputError) as error:
        logging.getLogger("shohin").warning(
            "the labels and the normalisation in the model's %s are not used: %s",
            _TFLITE_KEY,
            error,
        )
        return None, None


def _preprocessing(images: Mapping[str, Any]) -> Preprocessing:
    numbers, size = parse_normalize((images["mean"], images["deviation"])), None
    if images["size"] is not None:
        height, width = map(int, images["size"])
        size = (height, width)
    return Preprocessing(numbers.mean, numbers.deviation, size)
