"""Pictures as people have them give what the clean file gives."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from bytefusion import BytefusionError
from bytefusion.models.opening import open_checkpoint
from bytefusion.pictures import read_mask, read_picture, size_of
from companions import left_half, picture
from oracle import assert_alike

SIZE = (96, 64)
CLEAN = picture(SIZE)
CLEAN.paste("blue", (0, 0, 24, 16))
GREY = CLEAN.convert("L")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return {"exif": exif, "quality": 100, "subsampling": 0}


def sixteen_bits(grey):
    return Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)


@pytest.mark.parametrize(
    ("name", "saved", "options", "expected"),
    [
        ("a.JPG", CLEAN.rotate(90, expand=True), turned(6), CLEAN),
        ("a.jpeg", ImageOps.mirror(CLEAN), turned(2), CLEAN),
        ("a.png", CLEAN.rotate(-90, expand=True), turned(8), CLEAN),
        ("a.tiff", CLEAN.rotate(90, expand=True), {"exif": turned(6)["exif"]}, CLEAN),
        ("a.jpg", CLEAN.convert("CMYK"), {"quality": 100}, CLEAN),
        ("a.png", CLEAN.convert("RGBA"), {"icc_profile": SRGB}, CLEAN),
        ("a.gif", CLEAN.quantize(), {}, CLEAN),
        ("a.webp", CLEAN, {"lossless": True}, CLEAN),
        ("a.png", GREY, {}, GREY),
        ("a.png", GREY.convert("LA"), {}, GREY),
        ("a.png", sixteen_bits(GREY), {}, GREY),
        ("a.tif", sixteen_bits(GREY), {}, GREY),
        ("a.tif", GREY.convert("I"), {}, GREY),
        ("a.png", CLEAN, {"icc_profile": b"junk" * 50}, CLEAN),
        ("a.png", sixteen_bits(left_half(SIZE)), {"transparency": 0}, Image.new("L", SIZE, 255)),
        ("a.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255), {}, GREY),
    ],
)
def test_a_saved_picture_reads_as_it_looks(tmp_path, name, saved, options, expected):
    saved.save(tmp_path / name, **options)
    assert size_of(tmp_path / name, "-") == SIZE
    assert_alike([read_picture(tmp_path / name, "-", SIZE, "white")], [expected.convert("RGB")], 45)


def test_colours_that_transparency_hides_stay_hidden(tmp_path):
    hidden = CLEAN.quantize()
    hidden.save(tmp_path / "a.png", transparency=hidden.getpixel((0, 0)))
    expected = CLEAN.copy()
    expected.paste("white", (0, 0, 24, 16))
    assert_alike([read_picture(tmp_path / "a.png", "-", SIZE, "white")], [expected], 60)


def test_every_usual_kind_of_mask_marks_the_same_part():
    plain = left_half(SIZE)
    erased, strokes = CLEAN.copy(), Image.new("RGB", SIZE, "white")
    erased.putalpha(ImageOps.invert(plain))
    strokes.putalpha(plain)
    opaque = [plain.convert(mode) for mode in ("1", "P", "RGBA")]
    faint, nearly = strokes.copy(), plain.convert("RGBA")
    faint.putalpha(plain.point(lambda level: level // 3))
    nearly.putpixel((95, 0), (0, 0, 0, 254))
    opaque += [faint, nearly]
    for mask in (*opaque, sixteen_bits(plain), left_half((192, 128)), erased, strokes):
        assert read_mask(mask, SIZE, CLEAN).tobytes() == plain.tobytes()
    with pytest.raises(BytefusionError, match="repaints nothing"):
        read_mask(Image.new("L", SIZE), SIZE)
    nearly.putpixel((95, 0), (0, 0, 0, 0))
    with pytest.raises(BytefusionError, match="black, white and transparent"):
        read_mask(nearly, SIZE)


@pytest.mark.parametrize(
    ("size", "asked", "drawn"),
    [
        ((101, 67), {}, (96, 64)),
        ((3, 3), {}, (8, 8)),
        ((4000, 3000), {}, (144, 104)),
        ((4000, 3000), {"width": np.int64(256)}, (256, 192)),
        ((101, 67), {"height": 40, "width": 40}, (40, 40)),
    ],
)
def test_the_picture_gives_the_default_size(size, asked, drawn):
    image = open_checkpoint("demo").image_settings(input_image=Image.new("1", size), **asked)
    assert (image.width, image.height) == drawn


def test_stretching_is_never_silent(caplog):
    read_picture(CLEAN, "--input-image", (88, 56), "white")
    assert "stretched" not in caplog.text
    read_picture(CLEAN, "--input-image", (64, 64), "white")
    assert "stretched from 96x64 to 64x64" in caplog.text


@given(st.sampled_from(["PNG", "JPEG", "TIFF", "WEBP"]), st.floats(0, 1), st.binary(max_size=4))
def test_a_damaged_file_is_a_picture_or_one_error(tmp_path_factory, kind, where, junk):
    file, path = io.BytesIO(), tmp_path_factory.getbasetemp() / "damaged"
    CLEAN.save(file, kind)
    whole, cut = file.getvalue(), int(where**4 * file.tell())
    path.write_bytes(whole[:cut] + (junk + whole[cut + len(junk) :] if junk else b""))
    try:
        assert read_picture(path, "--mask", SIZE, "white").size == SIZE
    except BytefusionError as error:
        assert f"--mask {path}" in str(error)
