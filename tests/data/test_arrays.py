import gzip
import re
import struct
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shohin.data.disk import sorted_on_disk
from shohin.data.examples import BatchBuffers
from shohin.data.opening import Opener
from shohin.data.order import Shuffle
from shohin.data.splitting import split
from shohin.errors import InputError
from shohin.specs import Quantization
from tests.training.support import blobs, everything, examples, feed

X, Y = blobs(12)
NAMES = np.array(["ant", "bee", "cicada"])


def assert_is_the_clean_data(data):
    x, y = everything(data)
    assert (x.dtype, y.dtype) == (np.float32, np.int64)
    assert_array_equal(x, X)
    assert_array_equal(y, Y)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_visits_every_sample_once(count):
    assert sorted(Shuffle(count, 5, 0)) == list(range(count))


def test_the_order_never_changes_because_checkpoints_rely_on_it():
    assert list(Shuffle(10, 0, 0)) == [0, 1, 2, 9, 8, 3, 4, 7, 6, 5]
    assert len({tuple(Shuffle(10, seed, turn)) for seed in range(3) for turn in range(3)}) == 9


def test_any_sample_is_as_likely_to_come_first():
    firsts = Counter(Shuffle(10, 0, turn)[0] for turn in range(5000))
    assert all(400 < firsts[index] < 600 for index in range(10))


def test_sorting_more_names_than_are_held_in_memory():
    names = [str(number * 7919 % 10007).encode() for number in range(10007)]
    assert list(sorted_on_disk(names)) == sorted(names)


@pytest.mark.parametrize(
    "x", [X, X.astype("f8"), X.astype(">f4"), np.asfortranarray(X), X[:, None], X.reshape(-1, 2, 2)]
)
@pytest.mark.parametrize("container", ["memory", "npy", "npz", "compressed", "mapped"])
def test_inputs_in_every_form(tmp_path, x, container):
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", Y)
    (np.savez_compressed if container == "compressed" else np.savez)(tmp_path / "d.npz", x=x, y=Y)
    data = {
        "memory": (x, Y),
        "npy": tmp_path / "x.npy",
        "mapped": (np.load(tmp_path / "x.npy", mmap_mode="r"), Y),
    }
    assert_is_the_clean_data(data.get(container, tmp_path / "d.npz"))


@pytest.mark.parametrize(
    "y",
    [
        *(Y.astype(dtype) for dtype in ("u1", ">i4", "f4", "f8", "U1", object)),
        Y[:, None],
        Y.tolist(),
        NAMES[Y],
        NAMES[Y].astype("S"),
        NAMES[Y].tolist(),
        [" ant", "bee ", "cicada", "Ant", "BEE", "cicada"] * 2,
    ],
)
def test_labels_in_every_form(y):
    assert_is_the_clean_data((X, y))


def test_one_hot_labels_and_class_numbers_serve_every_loss():
    rows = np.eye(3, dtype=np.float32)[Y]
    assert_array_equal(everything((X, rows.astype(bool)))[1], rows, strict=True)
    assert_array_equal(everything((X, Y), loss="mse")[1], rows, strict=True)
    _, binary = everything((X, NAMES[Y % 2]), loss="bce", outputs=1)
    assert_array_equal(binary, (Y % 2)[:, None].astype("f4"), strict=True)


def test_a_missing_batch_axis():
    x, y = everything((X[1], np.int64(1)))
    assert_array_equal(x, X[1:2])
    assert y.tolist() == [1]


def test_arrays_by_name_and_arrays_of_objects(caplog):
    assert_is_the_clean_data({"x": X.astype(object), "y": Y.astype(object)})
    Opener([feed(4)], True, (3,)).open({"x": X, "y": Y, "x_val": X}, with_validation=True)
    assert "no y_val" in caplog.text


def test_masked_values_are_not_read_through_their_mask():
    assert_is_the_clean_data((np.ma.masked_array(X), Y))
    with pytest.raises(InputError, match="masked values"):
        examples((np.ma.masked_greater(X, 1), Y))


def spoiled(array, value):
    array = array.astype(np.float64)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((spoiled(X, np.nan), Y), "sample 7 .*NaN at"),
        ((spoiled(X, 1e300), Y), "sample 7 .*too large for float32"),
        ((X, spoiled(Y, np.nan)), "sample 7 .*label has NaN"),
        ((X, spoiled(Y, 3)), "sample 7 .*label 3 is out of range.* 0 to 2"),
        ((X, spoiled(Y, -1)), "label -1 is out of range"),
        ((X, spoiled(Y, 0.5)), "0.5 is not a class number"),
        ((X, np.ones((12, 3))), "sum to 1"),
        ((X, np.eye(4)[Y]), r"shape \[4\].*is \[3\]"),
        ((X, Y[:5]), "12 samples but 5 labels"),
        ((X[:, :3], Y), r"takes samples of shape \[4\], found \[3\]"),
        ((X.astype(complex), Y), "takes float32, found complex128"),
        ((X, ["1", "2", "cat"] * 4), "mix numbers and names"),
        ((X[:0], Y[:0]), "no samples"),
        (({"wrong": X}, Y), "no input 'wrong': expected 'input'"),
        (X, "no labels"),
        (iter([]), "expected .x, y., a path"),
    ],
)
def test_bad_arrays_are_explained(data, message):
    with pytest.raises(InputError, match=message):
        examples(data)


def test_channels_in_the_wrong_place_are_explained():
    with pytest.raises(InputError, match=re.escape("come first: use x.transpose(0, 3, 1, 2)")):
        examples((np.zeros((12, 8, 6, 3)), Y), feed(3, 8, 6))
    with pytest.raises(InputError, match="channels must come last"):
        examples((np.zeros((12, 3, 8, 6)), Y), feed(8, 6, 3))


def test_integer_inputs_take_only_what_they_can_hold():
    tokens = np.arange(48.0).reshape(12, 4)
    assert_array_equal(everything((tokens, Y), feed(4, dtype="int32"))[0], tokens)
    with pytest.raises(InputError, match=r"int32, which cannot hold 0\.5"):
        examples((tokens / 2, Y), feed(4, dtype="int32"))
    quantized = feed(4, dtype="int8", quantization=Quantization((0.25,), (-3,)))
    assert quantized.convert(np.array([0, 1, -1, 99.0])).tolist() == [-3, 1, -7, 127]


def write_idx(path, array):
    contents = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return path


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("sample", [(1, 5, 6), (5, 6, 1), (5, 6), (30,), (1, 1, 30)])
def test_idx_files_hold_images(tmp_path, suffix, sample):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 5, 6), np.uint8)
    images = write_idx(tmp_path / f"train-images-idx3-ubyte{suffix}", pixels)
    write_idx(tmp_path / f"train-labels-idx1-ubyte{suffix}", Y.astype(np.uint8))
    for data in (images, tmp_path):
        x, y = everything(data, feed(*sample))
        assert_allclose(x, pixels.reshape(12, *sample) / 255, rtol=1e-6)
        assert_array_equal(y, Y)


def test_a_raw_file_is_inputs_and_then_labels(tmp_path):
    rows = np.eye(3, dtype=np.float32)[Y]
    np.hstack([X, rows]).tofile(tmp_path / "set.dat")
    x, y = everything(tmp_path / "set.dat")
    assert_array_equal(x, X)
    assert_array_equal(y, rows)
    with pytest.raises(InputError, match=r"whole number of samples of 4 \+ 6"):
        examples(tmp_path / "set.dat", outputs=6)


def test_an_archive_with_several_inputs_and_validation(tmp_path):
    parts = {"b": X + 1, "a": X, "labels": Y, "a_val": X[:2], "b_val": X[:2], "y_val": Y[:2]}
    np.savez(tmp_path / "d.npz", **parts)
    feeds = [feed(4, name="a"), feed(4, name="b")]
    a, b, _ = everything(tmp_path / "d.npz", *feeds)
    assert_array_equal(a, X)
    assert_array_equal(b, X + 1)
    assert len(Opener(feeds, True, (3,)).open(tmp_path / "d.npz", with_validation=True)[1]) == 2


def test_a_model_with_its_own_loss_takes_inputs_alone():
    for data in ((X, X + 1), {"a": X, "b": X + 1}, list(zip(X, X + 1, strict=True))):
        _, b, labels = everything(data, feed(4, name="a"), feed(4, name="b"), loss=None)
        assert_array_equal(b, X + 1)
        assert labels is None


def test_bad_files_are_explained(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(InputError, match="found no labels beside"):
        examples(tmp_path / "x.npy")
    np.save(tmp_path / "y.npy", Y.astype(object))
    with pytest.raises(InputError, match="pickled"):
        examples(tmp_path / "x.npy")
    np.savez(tmp_path / "d.npz", one=X, two=Y)
    with pytest.raises(InputError, match="holds 'one', 'two'; expected 'input'"):
        examples(tmp_path / "d.npz")
    with pytest.raises(InputError, match="No such file"):
        examples(tmp_path / "absent.npz")


@pytest.mark.parametrize("name", ["x.npy", "d.npz", "c.npz"])
def test_damaged_files_give_only_our_error(tmp_path, name):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    np.savez_compressed(tmp_path / "c.npz", x=X, y=Y)
    whole, refused = (tmp_path / name).read_bytes(), 0
    for position in range(0, len(whole), 5):
        (tmp_path / name).write_bytes(whole[:position])
        with pytest.raises(InputError):
            examples(tmp_path / name)
        (tmp_path / name).write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            examples(tmp_path / name)
        except InputError:
            refused += 1
    assert refused > 10


def test_an_indexable_data_set_is_only_sampled_beforehand():
    class Counted:
        reads = 0

        def __len__(self):
            return 12_000

        def __getitem__(self, index):
            self.reads += 1
            return X[index % 12], int(Y[index % 12])

    data = Counted()
    assert len(examples(data)) == 12_000
    assert data.reads < 100
    assert_is_the_clean_data(list(zip(X, Y, strict=True)))


def test_the_digest_follows_the_contents():
    assert examples((X, Y)).digest == examples((X.astype("f8"), NAMES[Y])).digest
    assert examples((X, Y)).digest != examples((spoiled(X, 1), Y)).digest
    assert examples((X, Y)).digest != examples((X, spoiled(Y, 0))).digest


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_batches_share_one_buffer_and_a_split_shares_no_sample(monkeypatch, kept_bytes):
    monkeypatch.setattr("shohin.data.converted._LARGEST", kept_bytes)
    training, held = split(examples((X, Y)), 0.25, seed=0)
    buffers, seen, addresses = BatchBuffers(), [], set()
    for part in (training, held):
        for batch in part.batches(4, buffers, Shuffle(len(part), 0, 0)):
            assert_array_equal(batch.inputs[0], X[batch.indices])
            assert_array_equal(batch.labels, Y[batch.indices])
            seen.append(batch.indices)
            addresses.add(batch.inputs[0].ctypes.data)
    assert [len(indices) for indices in seen] == [4, 4, 1, 3]
    assert sorted(np.concatenate(seen)) == list(range(12))
    assert len(addresses) == 1
