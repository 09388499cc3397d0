"""TFLite's own metadata: how images are normalised, and the files that name the classes.

It is a FlatBuffer of its own inside the model, and its files are in a zip at the model's end.
"""

from __future__ import annotations

import json
import struct
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from shohin.errors import ModelError
from shohin.formats.tflite.archive import member_bytes, open_archive, unzipping
from shohin.formats.tflite.model import Model, Tensor
from shohin.formats.tflite.schema import decoding, scalar, slot_position
from shohin.ir.dtypes import is_float
from shohin.ir.shapes import require

KEY = "TFLITE_METADATA"
_OURS = "shohin"  # The entry in which an export records its classes and its preprocessing.

# Slots of the schema's tables, and members of its unions.
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_PROCESS_UNITS, _FILES = 4, 6
_UNIT_KIND, _UNIT_OPTIONS = 0, 1
_FILE_NAME, _FILE_KIND = 0, 2
_MEAN, _DEVIATION = 0, 1
_NORMALIZATION, _SCORE_CALIBRATION = 1, 2
_AXIS_LABELS = 2


def _place(table: Any, slot: int) -> int:
    """Where a field lies in the buffer, or 0 if it is absent."""
    offset = table.Offset(slot_position(slot))
    return int(offset and table.Pos + offset)


def _table_at(table: Any, place: int) -> Any:
    return flatbuffers.Table(table.Bytes, table.Indirect(place))


def _tables(table: Any, slot: int) -> list[Any]:
    if not (offset := table.Offset(slot_position(slot))):
        return []
    start, count = table.Vector(offset), table.VectorLen(offset)
    require(4 * count <= len(table.Bytes), "it lists more than it can hold")
    return [_table_at(table, start + 4 * number) for number in range(count)]


def _floats(table: Any, slot: int) -> list[float]:
    offset, kind = table.Offset(slot_position(slot)), flatbuffers.number_types.Float32Flags
    return list(table.GetVectorAsNumpy(kind, offset).tolist()) if offset else []


def _units(entry: Any, kind: int) -> list[Any]:
    return [
        each for each in _tables(entry, _PROCESS_UNITS) if scalar(each, _UNIT_KIND, "Uint8") == kind
    ]


class _Metadata:
    def __init__(self, model: Model) -> None:
        self._model, self.contents = model, bytearray(model.metadata[KEY])
        root = flatbuffers.Table(self.contents, struct.unpack_from("<I", self.contents)[0])
        self._subgraph = _tables(root, _SUBGRAPHS)[model.main_number :][:1]

    def _entries(self, slot: int, indices: Sequence[int]) -> list[tuple[Tensor, Any]]:
        entries = [entry for each in self._subgraph for entry in _tables(each, slot)]
        return list(zip((self._model.main.tensors[n] for n in indices), entries, strict=False))

    def normalization(self) -> Any:
        """The options of the first image input, unless it takes plain bytes."""
        for tensor, entry in self._entries(_INPUTS, self._model.main.inputs):
            if len(tensor.shape) == 4 and (is_float(tensor.dtype) or tensor.is_quantized):
                for unit in _units(entry, _NORMALIZATION):
                    return _table_at(unit, _place(unit, _UNIT_OPTIONS))
        return None

    def labelled_outputs(self) -> list[tuple[Tensor, Any, dict[str, list[str]]]]:
        """Each output that has labels, its entry, and the lines of its file in each language."""
        found = []
        for tensor, entry in self._entries(_OUTPUTS, self._model.main.outputs):
            files = [
                f for f in _tables(entry, _FILES) if scalar(f, _FILE_KIND, "Int8") == _AXIS_LABELS
            ]
            names = [f.String(_place(f, _FILE_NAME)).decode(errors="replace") for f in files]
            if tensor.shape and (lines := self._lines(names)):
                found.append((tensor, entry, lines))
        return found

    def _lines(self, names: Sequence[str]) -> dict[str, list[str]]:
        whole = self._model.contents
        try:
            archive = open_archive(whole)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
            return {}
        with unzipping("the end of the file"):
            members = [archive.getinfo(name) for name in names if name in archive.namelist()]
            texts = {each.filename: bytes(member_bytes(archive, each, whole)) for each in members}
        return {
            name: [
                line.decode("utf-8-sig", "replace").strip() for line in text.rstrip().splitlines()
            ]
            for name, text in texts.items()
        }

    def set_floats(self, table: Any, slot: int, numbers: Sequence[float]) -> None:
        """A field may point anywhere after itself, so the new vector goes at the end."""
        place, old = _place(table, slot), _floats(table, slot)
        if not place or (len(old) == len(numbers) and np.allclose(numbers, old)):
            return
        self.contents += bytes(-len(self.contents) % 4)
        struct.pack_into("<I", self.contents, place, len(self.contents) - place)
        self.contents += struct.pack(f"<I{len(numbers)}f", len(numbers), *numbers)


def summary(model: Model) -> dict[str, str]:
    """As an entry of the model's text metadata: JSON with any of "mean" and "std", which are for
    pixels of 0 to 255, and "labels", which are the first output's."""
    if KEY not in model.metadata:
        return {}
    found: dict[str, object] = {}
    try:
        with decoding("it"):
            metadata = _Metadata(model)
            if (options := metadata.normalization()) is not None:
                found |= {"mean": _floats(options, _MEAN), "std": _floats(options, _DEVIATION)}
            for tensor, _, files in metadata.labelled_outputs():
                labels = next(iter(files.values()))
                if (
                    tensor is model.main.tensors[model.outputs[0]]
                    and len(labels) == tensor.shape[-1]
                ):
                    found["labels"] = labels
    except ModelError as error:  # The model runs without it.
        found = {"error": str(error)}
    return {KEY: json.dumps(found)} if found else {}


def updated(model: Model, entries: Mapping[str, str]) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The metadata entries and the appended files that must change, for an export with these
    entries to tell other runtimes what it tells Shohin."""
    is_sound = KEY in model.metadata and "error" not in json.loads(summary(model).get(KEY, "{}"))
    if _OURS not in entries or not is_sound:
        return {}, {}
    usage, metadata, files = json.loads(entries[_OURS]), _Metadata(model), {}
    first_output = model.main.tensors[model.outputs[0]].name
    answers = {
        each.get("output") or first_output: each for each in (usage, *usage.get("others", ()))
    }
    for tensor, entry, old in metadata.labelled_outputs():
        first = next(iter(old.values()))
        new = _new_labels(first, tensor, answers.get(tensor.name, {}))
        if new == first:
            continue
        for name, lines in old.items():
            translated = dict(zip(first, lines, strict=False))
            files[name] = "".join(f"{translated.get(each, each)}\n" for each in new).encode()
        # Its parameters were fitted to the old classes.
        for unit in _units(entry, _SCORE_CALIBRATION):
            metadata.contents[_place(unit, _UNIT_KIND)] = 0
    if (options := metadata.normalization()) is not None and (images := usage.get("images")):
        for slot, key in ((_MEAN, "mean"), (_DEVIATION, "deviation")):
            metadata.set_floats(options, slot, [255 * each for each in images[key]])
    return {KEY: bytes(metadata.contents)}, files


def _new_labels(old: list[str], tensor: Tensor, answer: Mapping[str, Any]) -> list[str]:
    """`answer` is what the export records of this output. One score may stand for two classes."""
    count, names = tensor.shape[-1], answer.get("classes")
    if names and count in (len(names), 1):
        return [" ".join(name.splitlines()) for name in names[-count:]]
    is_numbered = not names and answer.get("loss") == "cross_entropy" and count == len(old)
    is_resized = tensor.edited and count != len(old)
    return list(map(str, range(count))) if is_numbered or is_resized else old
