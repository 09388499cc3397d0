"""TFLite's own metadata: its normalisation, and its label files."""

import io
import json
import zipfile

import flatbuffers
import numpy as np
import pytest
from PIL import Image

import shohin
from tests.deploy.exports import shohin as command
from tests.formats.tflite.building import LiteRT, Tensor, build, constant, fed, options, single
from tests.support import assert_close, shared_path

WEIGHTS = np.random.default_rng(0).normal(size=(3, 12)).astype(np.float32)
LABELS = {"labels.txt": "cat\r\ndog\r\nsea lion\r\n", "german.txt": "Katze\nHund\nSeelöwe"}


def packed(builder, part):
    """A dict is a table by slot, an int a byte, and a list is of floats or of tables."""
    if isinstance(part, str):
        return builder.CreateString(part)
    if isinstance(part, dict):
        fields = {
            n: each if type(each) is int else packed(builder, each) for n, each in part.items()
        }
        builder.StartObject(max(part, default=0) + 1)
        for slot, field in fields.items():
            is_byte = type(part[slot]) is int
            (builder.PrependUint8Slot if is_byte else builder.PrependUOffsetTRelativeSlot)(
                slot, field, 0
            )
        return builder.EndObject()
    if isinstance(part[0], float):
        return builder.CreateNumpyVector(np.array(part, np.float32))
    tables = [packed(builder, each) for each in part]
    builder.StartVector(4, len(tables), 4)
    for offset in reversed(tables):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def classifier(metadata=None):
    image = {4: [{0: 1, 1: {0: [127.5], 1: [127.5]}}]}
    scores = {6: [{0: name, 2: 2} for name in LABELS]}
    builder = flatbuffers.Builder()
    builder.Finish(packed(builder, {3: [{2: [image], 3: [scores]}]}), b"M001")
    inputs = [fed(np.zeros((1, 2, 2, 3), np.float32)), constant(WEIGHTS), constant(WEIGHTS[:, 0])]
    graph = single("FULLY_CONNECTED", inputs, options("FullyConnected"), Tensor(shape=(1, 3)))
    file = io.BytesIO(build(graph, metadata={"TFLITE_METADATA": metadata or builder.Output()}))
    with zipfile.ZipFile(file, "a") as archive:
        for name, text in LABELS.items():
            archive.writestr(name, text)
    return file.getvalue()


def stated(model):
    return json.loads(shohin.load(model).metadata["TFLITE_METADATA"])


def test_published_metadata_is_read():
    found = stated(shared_path("models/mediapipe/face_detection_short_range.tflite"))
    assert found == {"mean": [127.5], "std": [127.5]}


def test_run_normalises_and_names_as_the_file_says(tmp_path):
    (tmp_path / "net.tflite").write_bytes(classifier())
    Image.new("RGB", (2, 2), (255, 0, 51)).save(tmp_path / "photo.png")
    command("run", tmp_path / "net.tflite", tmp_path / "photo.png", "-o", tmp_path / "scores.npz")
    (expected,) = LiteRT(classifier())(np.tile(np.float32([1, -1, -0.6]), (1, 2, 2, 1)))
    assert_close(next(iter(np.load(tmp_path / "scores.npz").values())), expected)
    assert shohin.Trainer(classifier()).class_names == ("cat", "dog", "sea lion")


@pytest.mark.parametrize(
    ("labels", "settings", "english", "german"),
    [
        (["owl", "dog"], {}, "dog owl", "Hund owl"),
        (["owl", "ant", "bee"], {}, "ant bee owl", "ant bee owl"),
        ([0, 1], {"classes": 2}, "0 1", "0 1"),
        ([0, 1, 2], {}, "cat dog sea lion", "Katze Hund Seelöwe"),
    ],
)
def test_an_export_has_the_labels_of_its_classes(labels, settings, english, german, tmp_path):
    trainer = shohin.Trainer(classifier(), **settings)
    trainer.fit((np.zeros((len(labels), 2, 2, 3), np.uint8), labels), 1)
    trainer.export(tmp_path / "tuned.tflite")
    with zipfile.ZipFile(tmp_path / "tuned.tflite") as archive:
        assert [" ".join(archive.read(n).decode().split()) for n in LABELS] == [english, german]
    (scores,) = LiteRT((tmp_path / "tuned.tflite").read_bytes())(np.zeros((1, 2, 2, 3), "f"))
    assert scores.size == len(stated(tmp_path / "tuned.tflite")["labels"])


def test_an_export_states_the_normalisation_that_it_was_trained_with(tmp_path):
    trainer = shohin.Trainer(classifier(), normalize="imagenet")
    trainer.fit((np.zeros((3, 2, 2, 3), np.uint8), [0, 1, 2]), 1)
    trainer.export(tmp_path / "tuned.tflite")
    found = stated(tmp_path / "tuned.tflite")
    assert found["mean"] == pytest.approx([123.675, 116.28, 103.53])
    assert found["std"] == pytest.approx([58.395, 57.12, 57.375])


def test_damaged_metadata_is_named_and_the_model_still_trains(caplog, tmp_path):
    trainer = shohin.Trainer(classifier(b"\xff\xff\0\0M001"))
    assert "TFLITE_METADATA are not used: it is damaged" in caplog.text
    trainer.export(tmp_path / "same.tflite")
    assert zipfile.ZipFile(tmp_path / "same.tflite").read("labels.txt").startswith(b"cat")
