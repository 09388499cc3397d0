import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shohin.data.augmenting import FOR_IMAGES, Variation, parse_augment
from shohin.errors import InputError
from tests.data.support import loaded, loader, tone, whole

ROWS, COLUMNS = np.mgrid[:40, :60].astype(np.float32)
PLACES = np.dstack([ROWS, COLUMNS, ROWS * 0])  # Each pixel says where it came from.
PIXELS = np.random.default_rng(0).integers(50, 200, (40, 60, 3), np.uint8)


def varied(words):
    return [Variation(parse_augment(words), 0, turn, 0) for turn in range(20)]


def test_changes_follow_from_the_seed_the_epoch_and_the_sample():
    def changed(*key):
        return Variation(FOR_IMAGES, *key).picture(PIXELS).tobytes()

    assert changed(1, 2, 3) == changed(1, 2, 3)
    assert len({changed(1, 2, 3), changed(0, 2, 3), changed(1, 0, 3), changed(1, 2, 0)}) == 4


def test_flip_mirrors_about_half_of_the_images():
    found = [variation.picture(PIXELS) for variation in varied("flip")]
    mirrored = sum((each == PIXELS[:, ::-1]).all() for each in found)
    assert 4 < mirrored < 16
    assert mirrored + sum((each == PIXELS).all() for each in found) == 20


@pytest.mark.parametrize("words", ["crop", "rotate", "crop,rotate"])
def test_a_crop_or_a_turn_keeps_shapes_and_stays_inside(words):
    zooms, angles = [], []
    for variation in varied(words):
        moved = variation.picture(PLACES + 1)
        assert moved.min() > 0.99
        down, across = moved[25, 30, :2] - moved[15, 30, :2], moved[20, 35, :2] - moved[20, 25, :2]
        assert_allclose(down, [across[1], -across[0]], atol=1e-3)  # No shear, and no stretch.
        zooms.append(np.hypot(*down) / 10)
        angles.append(abs(np.degrees(np.arctan2(down[1], down[0]))))
    assert 0.74 < min(zooms) < 0.9 < max(zooms) <= 1.001
    assert 5 < max(angles) <= 15 if "rotate" in words else max(angles) < 0.01


def test_colour_changes_no_place():
    found = [variation.picture(PIXELS) for variation in varied("colour")]
    assert all(np.corrcoef(each.ravel(), PIXELS.ravel())[0, 1] > 0.98 for each in found)
    assert np.std([each.mean() for each in found]) > 5


def test_sound_is_shifted_and_noise_stays_below_it():
    clip = tone(440).astype(np.float32)
    middles = [np.average(range(16000), weights=v.waveform(clip) ** 2) for v in varied("shift")]
    assert 6400 <= min(middles) < 7200 < 8800 < max(middles) <= 9600
    noises = [(v.waveform(clip) - clip).std() / clip.std() for v in varied("noise")]
    assert min(noises) == 0 < 0.03 < max(noises) < 0.19


def test_arrays_of_labels_move_with_arrays_of_images():
    x = PLACES.transpose(2, 0, 1)[None]
    examples, _ = loaded(loader(3, 40, 60), (x, x[:, :2, 1::2, 1::2] - 0.5), "mse", (2, 20, 30))
    for variation in varied("flip,crop,rotate"):
        batch = whole(examples, vary=lambda _, variation=variation: variation)
        assert_allclose(batch.labels, batch.inputs[0][:, :2, ::2, ::2], atol=1.9)
    assert_array_equal(whole(examples).inputs[0], x)


def test_changes_that_do_nothing_or_spoil_labels_are_told(caplog):
    with pytest.raises(InputError, match="expected some of flip,crop,color,rotate"):
        parse_augment("flip,blur")
    pictures = loader(3, 8, 8)
    for source, data, loss, words, message in [
        (loader(4), ([[1.0] * 4], [0]), "cross_entropy", ["flip"], "flip is for images"),
        (pictures, (PIXELS[None], [0]), "cross_entropy", ["noise"], "noise is for sound"),
        (pictures, (PIXELS[None], ["ab"]), "ctc", ["flip"], "would change what the images say"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded(source, data, loss)[0].check_augmentation(words)
    loaded(pictures, (PIXELS[None], [[0, 1, 0]]), "bce")[0].check_augmentation(["flip"])
    assert not caplog.text
    loaded(pictures, (PIXELS[None], [[0.5, 1, 2]]), "mse")[0].check_augmentation(["flip"])
    assert "if those are boxes or points" in caplog.text
