"""Labels beyond one class for each sample, and the counts and splits that follow from classes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from shohin.data.loading import Output
from shohin.data.splitting import balanced_weights, split
from shohin.data.transcripts import spelled
from shohin.errors import InputError
from tests.data.support import loaded, loader, whole
from tests.training.support import blobs, write_photos

X, Y = blobs(6)
BOXES = np.arange(12, dtype=np.float32).reshape(6, 2)
TWO = [Output("cross_entropy", (3,), 3, key="kind"), Output("mse", (2,), key="box")]


def labels_of(data, outputs):
    source = loader(4)
    return whole(source.examples(source.open(data, outputs)[0], outputs)).labels


@pytest.mark.parametrize("outputs", [TWO, [Output("own")]])
@pytest.mark.parametrize("form", ["pair", "items", "npz", "csv", "step"])
def test_labels_may_be_a_dict(tmp_path, outputs, form):
    data = X, {"box": BOXES, "kind": Y}
    if form == "items":
        data = [(x, {"kind": y, "box": box}) for x, y, box in zip(X, Y, BOXES, strict=True)]
    elif form == "npz":
        np.savez(data := tmp_path / "a.npz", x=X, kind=Y, box=BOXES, x_val=X[:1], kind_val=Y[:1])
    elif form == "csv" and outputs is TWO:
        header = "box_x,box_y,a,b,c,d,kind"
        np.savetxt(data := tmp_path / "a.csv", np.c_[BOXES, X, Y], delimiter=",", header=header)
    labels = loader(4).batch(*data, outputs, "")[1] if form == "step" else labels_of(data, outputs)
    assert_array_equal(labels["kind"], Y, strict=True)
    assert_array_equal(labels["box"], BOXES, strict=True)


@pytest.mark.parametrize(
    ("labels", "outputs", "message"),
    [
        ({"kind": Y}, TWO, "a dict that has 'box', but they have 'kind'"),
        (Y, TWO, "must be a dict that has 'kind'"),
        ({"kind": Y, "box": BOXES, "size": Y}, TWO, "labels for 'size', but no loss"),
        ({"kind": Y, "box": BOXES[:5]}, TWO, "6 samples but 5 labels for 'box'"),
        ({"kind": Y + 3, "box": BOXES}, TWO, "output 'kind': the label 3 is out of range"),
        ({"kind": Y}, [Output("mse", (3,))], "the labels are a dict"),
    ],
)
def test_a_dict_that_does_not_fit_is_refused(labels, outputs, message):
    with pytest.raises(InputError, match=message):
        labels_of((X, labels), outputs)


def test_a_users_function_gets_labels_as_they_are_or_none():
    own = [Output("own")]
    assert labels_of((X, [0, 0.5, 1, 2, 3, 4]), own).tolist() == [0, 0.5, 1, 2, 3, 4]
    for data in (X, (X, None), list(X), {"input": X}):
        assert labels_of(data, own) is None


def test_data_with_no_labels(tmp_path):
    photos = write_photos(tmp_path / "photos", 2)
    assert len(loaded(loader(3, 8, 8), photos, None)[0]) == 6
    assert len(loaded(loader(3, 8, 8), photos / "red", None)[0]) == 2
    np.savetxt(table := tmp_path / "a.csv", X, delimiter=",")
    np.savez(archive := tmp_path / "a.npz", x=X, y=Y)
    for data in (X, table, archive, list(zip(X, Y, strict=True))):
        batch = whole(loaded(loader(4), data, None)[0])
        assert_array_equal(batch.inputs[0], X)
        assert batch.labels is None


@pytest.mark.parametrize("form", ["table", "beside", "lists"])
def test_transcripts_become_padded_class_numbers(tmp_path, form):
    texts, paths = ["007", "7 a", "é"], [tmp_path / f"{number}.png" for number in range(3)]
    for text, path in zip(texts, paths, strict=True):
        Image.new("L", (9, 9)).save(path)
        path.with_suffix(".txt").write_text(text + "\n")
    rows = "".join(f"{path.name},{text}\n" for text, path in zip(texts, paths, strict=True))
    (tmp_path / "a.csv").write_text("file,text\n" + rows)
    data = {"table": tmp_path / "a.csv", "beside": tmp_path, "lists": (paths, texts)}[form]
    examples, names = loaded(loader(1, 8, 8), data, "ctc", (5, 6), 1)
    assert names == ("", " ", "0", "7", "a", "é")
    assert whole(examples).labels.tolist() == [[2, 2, 3], [3, 1, 4], [5, -100, -100]]
    assert spelled(np.array([2, 2, 0, 2, 3, 3, 0]), names) == "007"


def test_transcripts_as_numbers_may_be_ragged_or_padded():
    outputs, padded = [Output("ctc", (5, 4), 4)], [[1, 2, 3], [3, -100, -100]]
    for labels in ([[1, 2, 3], [3]], np.array(padded)):
        assert labels_of((X[:2], labels), outputs).tolist() == padded
        assert loader(4).batch(X[:2], labels, outputs, "ctc")[1].tolist() == padded
    with pytest.raises(InputError, match="0 is the blank, and padding is -100"):
        labels_of((X[:2], [[1, 2], [3, 0]]), outputs)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("one_hot", [False, True])
def test_each_class_gives_its_share_to_validation(seed, one_hot):
    classes = np.repeat([0, 1, 2, 3], [80, 16, 3, 1])
    x = np.arange(400.0).reshape(100, 4)
    examples, _ = loaded(loader(4), (x, np.eye(4)[classes] if one_hot else classes), extents=(4,))
    training, held = (whole(part).indices for part in split(examples, 0.25, seed))
    assert Counter(classes[held].tolist()) == {0: 20, 1: 4, 2: 1}
    assert sorted(training + held) == list(range(100))
    assert held != whole(split(examples, 0.25, seed + 1)[1]).indices


def test_balanced_weights_count_what_is_not_ignored():
    examples, _ = loaded(loader(4), (X, [0, 0, 0, 0, 2, -100]))
    assert_allclose(balanced_weights(examples, 3), [5 / 8, 1, 5 / 2])
    outputs = [replace(TWO[1], key=None)]
    source = loader(4)
    with pytest.raises(InputError, match="has other labels"):
        balanced_weights(source.examples(source.open((X, BOXES), outputs)[0], outputs), 2)
