import shutil
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from shohin.data import images
from shohin.data.batches import convert_batch
from shohin.data.inputs import parse_normalize
from shohin.data.opening import Opener
from shohin.errors import InputError, MemoryBudgetError
from shohin.runtime.memory import resident
from shohin.specs import Quantization
from tests.training.support import everything, examples, feed, write_photos

ROWS, COLUMNS = np.mgrid[:24, :32]
GREY = (ROWS * 4 + COLUMNS * 5).astype(np.uint8)
COLOUR = np.dstack([GREY, 255 - GREY, (ROWS * 10).astype(np.uint8)])


def expected(pixels, size=(12, 8)):
    resized = Image.fromarray(pixels).convert("RGB").resize(size, Image.Resampling.BILINEAR)
    return np.asarray(resized).transpose(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("name", "image", "pixels", "levels"),
    [
        ("plain.png", Image.fromarray(COLOUR), COLOUR, 0),
        ("grey.png", Image.fromarray(GREY), GREY, 0),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY, 0),
        ("palette.png", Image.fromarray(COLOUR).quantize(256), COLOUR, 5),
        ("palette.gif", Image.fromarray(GREY).convert("P"), GREY, 0),
        ("alpha.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR, 0),
        ("cmyk.jpg", Image.fromarray(COLOUR).convert("CMYK"), COLOUR, 4),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR, 0),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY, 0),
        ("deep.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), GREY, 0),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY, 0),
        ("bits.png", Image.fromarray(GREY > 99), (GREY > 99).astype(np.uint8) * 255, 0),
        ("PLAIN.BMP", Image.fromarray(COLOUR), COLOUR, 0),
        ("lossy.webp", Image.fromarray(COLOUR), COLOUR, 12),
    ],
)
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, name, image, pixels, levels):
    image.save(tmp_path / name)
    found = feed(3, 8, 12).convert(tmp_path / name)
    assert_allclose(found, expected(pixels), atol=(levels + 0.01) / 255)


def tiff(levels, bits, order, white_is_zero):
    """A grey TIFF in one strip, laid out as the specification has it."""
    if bits == 12:
        digits = np.unpackbits(levels.astype(">u2").view("u1").reshape(-1, 2), axis=1)
        strip = np.packbits(digits[:, 4:]).tobytes()
    else:
        strip = levels.astype(order + {8: "u1", 16: "u2", 32: "f4"}[bits]).tobytes()
    height, width = levels.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8}
    tags |= {277: 1, 278: height, 279: len(strip), 339: 3 if bits == 32 else 1}
    entries = b"".join(struct.pack(order + "HHIHxx", tag, 3, 1, n) for tag, n in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(strip))
    return start + strip + struct.pack(order + "H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("bits", "white"), [(8, 255), (12, 4095), (16, 65535), (32, 1.0)])
def test_a_tiff_has_its_own_depth_and_polarity(tmp_path, bits, white, order, white_is_zero):
    levels = (255 - GREY if white_is_zero else GREY) * (white / 255)
    (tmp_path / "scan.tif").write_bytes(tiff(levels, bits, order, white_is_zero))
    assert_array_equal(images.decode(tmp_path / "scan.tif", 1, None)[..., 0], GREY)


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (9, 9), (10, 20, 30, 0)).save(tmp_path / "clear.png")
    assert (feed(3, 8, 12).convert(tmp_path / "clear.png") == 1).all()


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_a_photo_is_turned_upright(tmp_path, orientation, turns, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"turned.{suffix}"
    Image.fromarray(np.rot90(GREY, turns)).save(path, exif=exif)
    assert_allclose(feed(3, 8, 12).convert(path), expected(GREY), atol=0.01)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_as_pillow_has_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(COLOUR).save(tmp_path / "turned.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "turned.png"))
    assert_array_equal(images.decode(tmp_path / "turned.png", 3, None), upright)


def test_damaged_tags_do_not_spoil_the_pixels(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "odd.png", exif=b"Exif\0\0nonsense")
    assert_array_equal(images.decode(tmp_path / "odd.png", 3, None), COLOUR)


def test_sixteen_bits_keep_their_transparency_and_darkness_is_reported(tmp_path, caplog):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png", transparency=20 * 257)
    found = images.decode(tmp_path / "deep.png", 1, None)[..., 0]
    assert_array_equal(found, np.where(GREY == 20, 255, GREY))
    images._warn_of_darkness.cache_clear()
    images.pixels(Image.fromarray(GREY.astype(np.uint16)), 1, None)
    assert "no pixel above 255" in caplog.text


def test_a_jpeg_may_pass_pillows_limit_if_it_is_decoded_small(tmp_path, monkeypatch):
    for name in ("large.jpg", "large.png"):
        Image.fromarray(COLOUR).resize((640, 480)).save(tmp_path / name)
    usual = images.decode(tmp_path / "large.jpg", 3, (8, 8))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    assert_array_equal(images.decode(tmp_path / "large.jpg", 3, (8, 8)), usual)
    for name, size in (("large.jpg", None), ("large.png", (8, 8))):
        with pytest.raises(InputError, match="pixels"):
            images.decode(tmp_path / name, 3, size)


def test_a_step_takes_pillow_images_of_any_mode_and_size():
    batch = [Image.fromarray(COLOUR).convert("CMYK"), Image.fromarray(COLOUR[:9]).quantize(9)]
    plain = [expected(np.asarray(image.convert("RGB"))) for image in batch]
    for given, wanted in ((batch, plain), (batch[1], plain[1:])):
        (found,), _ = convert_batch([feed(3, 8, 12)], None, "output:loss", given, None)
        assert_allclose(found, wanted, atol=1e-6)


def test_layouts_normalisation_and_quantised_inputs():
    image, plain = Image.fromarray(COLOUR), expected(COLOUR)
    assert_allclose(feed(8, 12, 3).convert(image), plain.transpose(1, 2, 0), atol=1e-6)
    assert_allclose(feed(3, 8, 12).convert(COLOUR), plain, atol=1e-6)
    assert_allclose(feed(3, 8, 12).convert(COLOUR.transpose(2, 0, 1)), plain, atol=1e-6)
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    normalised = feed(3, 8, 12, preprocessing=parse_normalize("imagenet")).convert(image)
    assert_allclose(normalised, (plain - mean) / deviation, atol=1e-5)
    assert_array_equal(feed(3, 8, 12, dtype="uint8").convert(image), np.rint(plain * 255))
    quantized = feed(3, 8, 12, dtype="int8", quantization=Quantization((1 / 255,), (-128,)))
    assert_array_equal(quantized.convert(image), np.rint(plain * 255) - 128)
    for zero_point in (-128, 0):  # Such inputs mean 0..255 and -128..127.
        coarse = feed(3, 8, 12, dtype="int8", quantization=Quantization((1.0,), (zero_point,)))
        assert_array_equal(coarse.convert(image), np.rint(plain * 255) - 128)
    with pytest.raises(InputError, match="normalize is for 3 channels"):
        feed(1, 8, 12, preprocessing=parse_normalize("imagenet")).convert(image)


@pytest.mark.parametrize("option", ["imagenot", "0.5", "0.5/0", "a/b", "nan/1", (1, 2, 3), 5])
def test_bad_normalisation_is_refused(option):
    with pytest.raises(InputError, match="expected none, imagenet"):
        parse_normalize(option)


def test_a_messy_folder_reads_like_a_clean_one(tmp_path, caplog):
    clean = write_photos(tmp_path / "clean", count=2)
    messy = shutil.copytree(clean, tmp_path / "messy")
    (messy / "red" / "0.png").rename(messy / "red" / "0 été.PNG")
    (messy / "red" / "older").mkdir()
    (messy / "red" / "1.png").rename(messy / "red" / "older" / "1.png")
    (messy / "red" / "older" / "loop").symlink_to(messy / "red")
    (messy / "red" / "up").symlink_to(messy)
    (messy / "green").rename(messy / "gru\u0308n und hell")
    for litter in (".DS_Store", "red/._0.png", "red/Thumbs.db", "__MACOSX/a.png", ".git/a.png"):
        (messy / litter).parent.mkdir(exist_ok=True)
        (messy / litter).write_bytes(b"\0\5\26\7")
    opened = examples(messy, feed(3, 8, 8))
    assert opened.records.class_names == ("blue", "grün und hell", "red")
    assert opened.digest == examples(clean, feed(3, 8, 8)).digest
    assert not caplog.text
    (messy / "gr\u00fcn und hell").mkdir()
    with pytest.raises(InputError, match="two folders called 'grün und hell'"):
        examples(messy, feed(3, 8, 8))


def test_an_empty_class_keeps_its_number_and_other_files_are_reported(tmp_path, caplog):
    write_photos(tmp_path, count=1)
    (tmp_path / "green" / "0.png").rename(tmp_path / "green" / "notes.txt")
    assert everything(tmp_path, feed(3, 8, 8))[1].tolist() == [0, 2]
    assert "no images of 'green'" in caplog.text
    assert "notes.txt" in caplog.text


def test_train_and_val_folders_are_found_but_a_class_may_be_called_train(tmp_path):
    write_photos(tmp_path / "split" / "Train", count=2)
    write_photos(tmp_path / "split" / "val", count=1)
    write_photos(tmp_path / "split" / "test", count=3)
    opener = Opener([feed(3, 8, 8)], True, (3,))
    assert [len(part) for part in opener.open(tmp_path / "split", with_validation=True)] == [6, 3]
    vehicles = write_photos(tmp_path / "vehicles", count=1)
    (vehicles / "red").rename(vehicles / "train")
    assert opener.open(vehicles)[0].class_names == ("blue", "green", "train")


def test_parts_with_longer_names_are_not_taken_for_classes(tmp_path, caplog):
    opener = Opener([feed(3, 8, 8)], True, (3,))
    for name, count in (("seg_train", 2), ("seg_val", 1), ("Test Set", 1)):
        write_photos(tmp_path / "split" / name, count)
    assert [len(part) for part in opener.open(tmp_path / "split", with_validation=True)] == [6, 3]
    for name in ("toy_train", "steam_train"):
        write_photos(tmp_path / "trains" / name, 1)
    assert opener.open(tmp_path / "trains")[0].class_names == ("steam_train", "toy_train")
    for name in ("train", "test"):
        shutil.copytree(tmp_path / "trains" / "toy_train" / "red", tmp_path / "flat" / name)
    with pytest.raises(InputError, match="train has no class folders"):
        opener.open(tmp_path / "flat")
    (tmp_path / "trains" / "toy_train").rename(tmp_path / "trains" / "train")
    opener.open(tmp_path / "trains")
    assert "leaving out steam_train" in caplog.text


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(b"\0\0\0\x18ftypheic", "HEIC photo; convert"), (b"\n<!DOCTYPE HTML>", "web page")],
)
def test_a_file_that_is_no_image_is_told_for_what_it_is(tmp_path, contents, cause):
    (tmp_path / "photo.jpg").write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        images.decode(tmp_path / "photo.jpg", 3, None)


@pytest.mark.parametrize("keep", [0, 10, 100])
def test_an_unreadable_image_is_named_before_training(tmp_path, keep):
    broken = write_photos(tmp_path) / "red" / "5.png"
    broken.write_bytes(broken.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"cannot read the image {broken}"):
        examples(tmp_path, feed(3, 8, 8))


def test_folders_without_classes_and_sizes_left_open_are_explained(tmp_path):
    write_photos(tmp_path)
    with pytest.raises(InputError, match="has no class folders"):
        examples(tmp_path / "red", feed(3, 8, 8))
    with pytest.raises(InputError, match="give the input's shape"):
        examples(tmp_path, feed(3, "height", "width"))


def test_a_large_photo_is_decoded_small_and_only_once(tmp_path):
    path = write_photos(tmp_path, count=1) / "green" / "large.jpg"
    Image.fromarray(COLOUR).resize((4000, 3000), Image.Resampling.BILINEAR).save(path, quality=95)
    sizes = []
    images.decode(path, 3, (64, 64), sizes.append)
    assert sizes[0] < 4000 * 3000 / 4
    whole = expected(np.asarray(Image.open(path)), (64, 64))
    opened = examples(tmp_path, feed(3, 64, 64))
    path.unlink()
    assert_allclose(opened._sample(2)[0], whole, atol=2.01 / 255)


def test_an_image_too_large_for_the_budget_is_refused_before_decoding(tmp_path):
    Image.new("RGB", (3000, 3000)).save(write_photos(tmp_path, count=1) / "red" / "huge.png")
    images.release_memory()
    with pytest.raises(MemoryBudgetError, match=r"huge\.png") as refusal:
        examples(tmp_path, feed(3, 8, 8), budget=resident() + (16 << 20))
    assert len(examples(tmp_path, feed(3, 8, 8), budget=refusal.value.minimum)) == 4
