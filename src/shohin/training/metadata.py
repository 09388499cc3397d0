"""What an export records about its training, for `shohin run` and the next fine-tuning."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shohin.data.columns import FeatureOrder
from shohin.data.inputs import Preprocessing, parse_normalize
from shohin.errors import InputError, ModelError, UnsupportedError

KEY = "shohin"
_VERSION = 1
_DAMAGE = (ValueError, KeyError, TypeError, OverflowError, RecursionError, InputError)


@dataclass(frozen=True)
class Usage:
    """How to feed a model and read its answer."""

    class_names: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    loss: str | None = None
    probabilities: bool = False  # Whether the model ends in its own softmax or sigmoid.
    columns: tuple[str, ...] | None = None  # The headings of a table's features.

    @property
    def feature_order(self) -> FeatureOrder | None:
        return FeatureOrder(self.columns, required=False) if self.columns else None

    def preprocessing_with(self, normalize: Preprocessing | None) -> Preprocessing | None:
        """The recorded preprocessing, with the user's normalisation if there is one."""
        if normalize is None or self.preprocessing is None:
            return normalize or self.preprocessing
        return replace(normalize, size=self.preprocessing.size)

    def as_metadata(self) -> dict[str, str]:
        images = None
        if (used := self.preprocessing) is not None:
            images = {"mean": used.mean, "deviation": used.deviation, "size": used.size}
        entry = {
            "version": _VERSION,
            "classes": self.class_names,
            "images": images,
            "loss": self.loss,
            "probabilities": self.probabilities,
            **({"columns": self.columns} if self.columns else {}),
        }
        return {KEY: json.dumps(entry)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Usage:
        if KEY not in metadata:
            return cls()
        try:
            entry = json.loads(metadata[KEY])
            if entry["version"] > _VERSION:
                raise UnsupportedError(
                    "the model was exported by a newer Shohin; upgrade to use it"
                )
            names, images, loss = entry["classes"], entry["images"], entry["loss"]
            preprocessing = None
            if images is not None:
                numbers = parse_normalize((images["mean"], images["deviation"]))
                size = None
                if images["size"] is not None:
                    height, width = map(int, images["size"])
                    size = (height, width)
                preprocessing = Preprocessing(numbers.mean, numbers.deviation, size)
            names = tuple(map(str, names)) if names else None
            columns = tuple(map(str, entry.get("columns", ()))) or None
            ends_itself = bool(entry["probabilities"])
            return cls(names, preprocessing, loss and str(loss), ends_itself, columns)
        except _DAMAGE as error:
            raise ModelError(f"the model's metadata entry {KEY!r} is damaged: {error}") from None
