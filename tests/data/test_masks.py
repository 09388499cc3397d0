import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFilter

from shohin.data.augmenting import Variation
from shohin.data.loading import Output
from shohin.errors import InputError
from tests.data.support import loaded, loader, whole

CLASSES = np.zeros((2, 32, 48), np.uint8)
CLASSES[0, 8:24, 8:24], CLASSES[1, :16, 24:], CLASSES[1, 24:, :16] = 1, 1, 2
PALETTE = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def paletted(classes, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[classes])
    image.putpalette(PALETTE[list(order)].tobytes())
    return image


def write(folder, masks, name="{}.png", images="images", masks_in="masks"):
    for part in (images, masks_in):
        (folder / part).mkdir(parents=True)
    for number, mask in enumerate(masks):
        Image.fromarray(CLASSES[number] * 100).save(folder / images / f"{number}.bmp")
        image = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
        image.save(folder / masks_in / name.format(number))
    return folder


def labels(folder, loss="cross_entropy", extents=(3, 32, 48), axis=0, **options):
    return whole(loaded(loader(1, 32, 48, **options), folder, loss, extents, axis)[0]).labels


FORMS = {
    "numbers": list(CLASSES),
    "sixteen bits": list(CLASSES.astype(np.uint16)),
    "numbers in colour": [np.dstack([each] * 3) for each in CLASSES],
    "grey levels": list(CLASSES * 127),
    "colours": list(PALETTE[CLASSES]),
    "painted on glass": [
        np.dstack([PALETTE[each] + (each == 0)[..., None], 255 * (each > 0)]).astype("u1")
        for each in CLASSES
    ],
    "one palette": list(map(paletted, CLASSES)),
    "a palette each": [paletted(CLASSES[0], (1, 0, 2)), paletted(CLASSES[1], (2, 1, 0))],
    "larger": list(CLASSES.repeat(3, 1).repeat(3, 2)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mask_gives_the_class_numbers(tmp_path, form):
    assert_array_equal(labels(write(tmp_path, FORMS[form])), CLASSES)


@pytest.mark.parametrize("form", ["0 and 255", "0 and 1", "bits", "jpeg", "soft"])
def test_two_classes_for_one_channel_or_two(tmp_path, form):
    masks = [
        Image.fromarray((each > 0) * np.uint8(1 if form == "0 and 1" else 255)) for each in CLASSES
    ]
    masks = [mask.convert("1") if form == "bits" else mask for mask in masks]
    masks = [
        mask.filter(ImageFilter.GaussianBlur(0.6)) if form == "soft" else mask for mask in masks
    ]
    write(tmp_path, masks, "{}_mask.JPG" if form == "jpeg" else "{}.png")
    assert_array_equal(labels(tmp_path, extents=(2, 32, 48)), CLASSES > 0)
    assert_array_equal(labels(tmp_path, "bce", (32, 48, 1), 2), CLASSES[..., None] > 0)


def test_masks_take_the_outputs_size_and_form(tmp_path):
    write(tmp_path, CLASSES)
    assert_array_equal(labels(tmp_path, extents=(8, 12, 3), axis=2), CLASSES[:, 2::4, 2::4])
    assert_array_equal(labels(tmp_path, "bce"), np.eye(3)[CLASSES].transpose(0, 3, 1, 2))
    assert_array_equal(labels(tmp_path, "own", None), CLASSES)


def test_depths_are_not_classes(tmp_path):
    depths = np.random.default_rng(0).integers(0, 9000, CLASSES.shape).astype(np.uint16)
    assert_array_equal(labels(write(tmp_path, depths), "mse", (1, 32, 48))[:, 0], depths)


def test_unlabelled_pixels_are_left_out_aloud(tmp_path, caplog):
    masks = CLASSES.copy()
    masks[:, 0] = 255
    write(tmp_path, masks)
    assert_array_equal(labels(tmp_path, ignore=255), masks)
    assert not caplog.text
    assert_array_equal(labels(tmp_path), np.where(masks == 255, -100, masks.astype(int)))
    assert "ignore_label=255" in caplog.text


@pytest.mark.parametrize("form", ["{part}/{kind}", "{kind}/{part}", "{part}_{kind}"])
def test_validation_masks_are_read_as_the_training_masks_are(tmp_path, form):
    masks = np.where(CLASSES == 2, 255, CLASSES)
    for part, chosen in (("train", masks), ("val", [255 * (CLASSES[0] > 0).astype(np.uint8)])):
        folders = (form.format(part=part, kind=kind) for kind in ("images", "masks"))
        write(tmp_path, chosen, "{}.png", *folders)
    source, outputs = loader(1, 32, 48), [Output("cross_entropy", (2, 32, 48), 2, 0)]
    training, held = source.open(tmp_path, outputs, True)
    assert (len(training), len(held)) == (2, 1)
    assert set(np.unique(whole(source.examples(held, outputs)).labels)) == {-100, 0}


def test_augmentation_moves_the_mask_with_the_image(tmp_path):
    examples, _ = loaded(loader(1, 32, 48), write(tmp_path, CLASSES), extents=(3, 32, 48))
    moved = 0
    for turn in range(8):
        words = ("flip", "crop", "rotate")
        batch = whole(examples, vary=lambda index, t=turn, w=words: Variation(w, 0, t, index))
        assert (np.rint(batch.inputs[0][:, 0] * 2.55) == batch.labels).mean() > 0.98
        moved += (batch.labels != CLASSES).mean() > 0.05
    assert moved > 5


def test_masks_that_do_not_match_are_named(tmp_path, caplog):
    write(tmp_path, CLASSES)
    Image.fromarray(CLASSES[0]).save(tmp_path / "masks" / "9.png")
    labels(tmp_path)
    assert "no image, such as" in caplog.text
    Image.fromarray(CLASSES[0].T).save(tmp_path / "masks" / "0.png")
    with pytest.raises(InputError, match=r"0\.png is 32 x 48, but .*0\.bmp is 48 x 32"):
        labels(tmp_path)
    (tmp_path / "masks" / "0.png").unlink()
    with pytest.raises(InputError, match=r"0\.bmp has no mask of the same name"):
        labels(tmp_path)


@pytest.mark.parametrize(
    ("masks", "extents", "message"),
    [
        (CLASSES * 0, (3, 32, 48), "mark nothing"),
        (CLASSES * 2, (3, 32, 48), "label 4 is out of range"),
        (CLASSES, (3,), "a label for each pixel, but the model's output"),
        (np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), "u1"), (3, 32, 48), "as PNG"),
    ],
)
def test_masks_that_cannot_be_trained_on_are_refused(tmp_path, masks, extents, message):
    with pytest.raises(InputError, match=message):
        labels(write(tmp_path, masks), extents=extents)
