"""Masks as editors save them mark the intended region, or are rejected."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from bytefusion import BytefusionError
from bytefusion.pictures import read_mask

SIZE = (128, 128)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
PHOTO = Image.fromarray(NOISE).resize(SIZE, Image.Resampling.BICUBIC)
CIRCLE = Image.new("L", SIZE)  # 15% of the image
ImageDraw.Draw(CIRCLE).ellipse((36, 36, 92, 92), 255)
OUTSIDE_CIRCLE = ImageOps.invert(CIRCLE)
TRANSPARENT = (0, 0, 0, 0)


def paint(color, background=TRANSPARENT, region=CIRCLE):
    image = Image.new("RGBA", SIZE, background)
    image.paste(color, mask=region)
    return image


def erase(image, region=CIRCLE):
    erased = image.convert("RGBA")
    erased.putalpha(ImageOps.invert(region))
    return erased


def compress(image, image_format):
    file = io.BytesIO()
    image.save(file, image_format, quality=75)
    return Image.open(file)


def create_overlapping_strokes():
    mask = paint((255, 0, 0, 60))
    mask.paste((255, 0, 0, 200), (56, 56, 72, 72))
    return mask


def create_two_color_strokes():
    mask = paint("red")
    mask.paste("blue", (50, 50, 78, 78))
    return mask


def create_translucent_black_and_white():
    mask = paint((0, 0, 0, 128))
    mask.paste((255, 255, 255, 128), (50, 50, 78, 78))
    return mask


def assert_marks_circle(mask, input_image=PHOTO):
    actual = np.asarray(read_mask(mask, SIZE, input_image))
    assert (actual != np.asarray(CIRCLE)).mean() < 0.015


CIRCLE_MASKS = {
    "blurred white": paint("white").filter(ImageFilter.GaussianBlur(2)),
    "heavily blurred white": paint("white").filter(ImageFilter.GaussianBlur(6)),
    "resized white": paint("white").resize((50, 50)).resize((1200, 1200)),
    "off-white": paint((245, 245, 245, 255)),
    "translucent red": paint((255, 0, 0, 110)),
    "black": paint("black"),
    "lossy green": compress(paint("green"), "WEBP"),
    "overlapping": create_overlapping_strokes(),
    "two colors": create_two_color_strokes(),
    "white on a tinted layer": paint("white", (0, 0, 0, 100)),
    "hole in the photo": erase(PHOTO),
    "soft hole": erase(PHOTO, CIRCLE.filter(ImageFilter.GaussianBlur(3))),
    "hole in another photo": erase(PHOTO.rotate(90)),
    "hole in black": paint(TRANSPARENT, "black"),
    "0 and 1": CIRCLE.point(lambda level: level // 255),
    "0 and 1 in 16 bits": Image.fromarray((np.asarray(CIRCLE) // 255).astype(np.uint16)),
    "white on black in a translucent layer": paint((255, 255, 255, 100), (0, 0, 0, 100)),
    "red on black": paint("red", "black"),
    "blue on black as JPEG": compress(paint("blue", "black").convert("RGB"), "JPEG"),
    "white on black as JPEG": compress(CIRCLE.convert("RGB"), "JPEG"),
}


@pytest.mark.parametrize("name", CIRCLE_MASKS)
def test_mask_marks_the_circle(name):
    assert_marks_circle(CIRCLE_MASKS[name])


@given(st.tuples(*[st.integers(0, 255)] * 3), st.integers(20, 255), st.integers(0, 4))
def test_strokes_of_any_color_opacity_and_blur_are_repainted(color, opacity, blur_radius):
    assert_marks_circle(paint((*color, opacity)).filter(ImageFilter.GaussianBlur(blur_radius)))


def test_a_cutout_of_the_input_image_repaints_its_background():
    cutout = compress(erase(PHOTO, OUTSIDE_CIRCLE).resize((512, 512)), "WEBP")
    actual = np.asarray(read_mask(cutout, SIZE, PHOTO))
    assert (actual != np.asarray(OUTSIDE_CIRCLE)).mean() < 0.015


def test_a_white_input_image_is_told_from_white_strokes():
    input_image = paint("red", "white").convert("RGB")
    assert_marks_circle(erase(input_image), input_image)
    assert_marks_circle(paint("white"), Image.new("RGB", SIZE, "white"))


def test_a_fully_transparent_mask_repaints_everything():
    assert read_mask(Image.new("RGBA", SIZE), SIZE).getextrema() == (255, 255)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (paint(TRANSPARENT, "white"), "84% white and otherwise transparent"),
        (paint("red", region=Image.linear_gradient("L").resize(SIZE).convert("1")), "50% paint"),
        (erase(PHOTO.rotate(90), OUTSIDE_CIRCLE), "16% unlike the input image"),
        (paint(TRANSPARENT, (255, 0, 0, 128)), "84% translucent paint"),
        (paint("white", (255, 255, 255, 150)), "nowhere half transparent"),
        (create_translucent_black_and_white(), "black, white and transparent"),
        (paint("red", "white"), "has colors"),
        (Image.composite(Image.new("RGB", SIZE, "white"), PHOTO, CIRCLE), "has colors"),
        (paint((90, 90, 90), "black"), "brightest pixel is 90 of 255"),
    ],
)
def test_an_ambiguous_or_empty_mask_is_rejected(mask, cause):
    with pytest.raises(BytefusionError, match=cause):
        read_mask(mask, SIZE, PHOTO)


def test_a_cutout_of_one_color_is_rejected():
    with pytest.raises(BytefusionError, match="also the input image's"):
        read_mask(paint("red"), SIZE, paint("red", "white").convert("RGB"))
