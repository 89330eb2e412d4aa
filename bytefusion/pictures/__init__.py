"""Users' pictures and masks, as cameras and editors save them."""

from __future__ import annotations

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from bytefusion.errors import BytefusionError
from bytefusion.notices import notices
from bytefusion.pictures.masks import compute_coverage
from bytefusion.settings import Picture
from bytefusion.values import expanded

MAX_SOURCE_PIXELS = 150_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
Size = tuple[int, int]  # width and height


def size_of(source: Picture, option: str) -> Size:
    """As it is seen, once it is turned upright."""
    with _opened(source, option) as picture:
        turned = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow has already turned a TIFF's size.
        return picture.size[::-1] if turned and picture.format != "TIFF" else picture.size


def read_picture(source: Picture, option: str, size: Size, background: str) -> Image.Image:
    """In sRGB, with `background` behind whatever is transparent."""
    picture, alpha = _upright(source, option)
    if alpha is not None:
        notices.info("The transparent parts of %s are taken as %s", option, background)
        picture = Image.composite(picture, Image.new("RGB", picture.size, background), alpha)
    return _resized(picture, option, size)


def read_mask(source: Picture, size: Size, input_image: Image.Image | None = None) -> Image.Image:
    """Return a mask that is white where the image is repainted, and black elsewhere.

    `input_image`, in RGB, lets a partly erased copy of it be told from painted strokes.
    """
    colors, alpha = _upright(source, "--mask")
    coverage = compute_coverage(colors, alpha, input_image)
    mask = _resized(coverage, "--mask", size).point(lambda level: 255 * (level >= 128))
    if mask.getbbox() is None:
        raise BytefusionError(
            f"--mask is too thin to repaint anything once it is scaled to {size[0]}x{size[1]}. "
            "Make its strokes wider."
        )
    return mask


def read_upload(file: BinaryIO, option: str, limit: int) -> tuple[Image.Image, Image.Image | None]:
    """A picture of at most `limit` pixels, and a mask of its transparent parts if it has any."""
    with _explained(option), _bounded(_open(file), limit) as opened:
        picture, alpha = _upright(opened, option)
    picture.info.clear()  # all that it says has been applied
    if alpha is None:
        return picture, None
    picture.putalpha(alpha)
    return picture, ImageOps.invert(alpha) if np.asarray(alpha).min() < 128 else None


def _resized(picture: Image.Image, option: str, size: Size) -> Image.Image:
    if picture.size != size:
        scale = size[0] / picture.width, size[1] / picture.height
        # Sides are multiples of 8, so up to 8 pixels of stretching cannot be helped.
        bent = (1 - min(scale) / max(scale)) * min(size) > 8
        words = "%s is stretched from %dx%d to %dx%d." if bent else "Scaling %s from %dx%d to %dx%d"
        notices.log(logging.WARNING if bent else logging.INFO, words, option, *picture.size, *size)
    return picture.resize(size, Image.Resampling.LANCZOS)


def _upright(source: Picture, option: str) -> tuple[Image.Image, Image.Image | None]:
    """Its colours in 8-bit sRGB, and its alpha if any of it is transparent."""
    with _opened(source, option) as opened:
        if getattr(opened, "is_animated", False) and opened.format != "MPO":
            notices.warning("%s has several frames, and only the first is used.", option)
        picture = ImageOps.exif_transpose(opened)
        profile = picture.info.get("icc_profile") if picture.mode != "L" else None
        if picture.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            picture, profile = _in_8_bits(picture), None
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        if alpha is not None and np.asarray(alpha).min() == 255:
            alpha = None
        return _in_srgb(picture, profile), alpha


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Mode I is how Pillow holds a 16-bit file, and also an array of ints from 0 to 255."""
    values = np.asarray(picture, np.float32)
    white = {"F": 1, "I": 255 if values.max() <= 255 else 65535}.get(picture.mode, 65535)
    if picture.mode != "F" and values.max() == 1:  # a mask of 0 and 1, which must not round to 0
        white = 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError("its values are outside 16 bits, or 0 to 1 for floats")
    grey = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if picture.mode != "CMYK":
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB").convert("RGB")
    if profile:
        try:
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        except OSError:
            notices.warning("A picture's colour profile is damaged, so it is taken as sRGB.")
            return picture.convert("RGB")
        if own.profile.xcolor_space.strip() == picture.mode:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, own, srgb, outputMode="RGB") or picture
    return picture.convert("RGB")


@contextmanager
def _opened(source: Picture, option: str) -> Iterator[Image.Image]:
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise BytefusionError(f"{option} is a file or a PIL image, not {source!r:.60}.")
    if isinstance(source, Image.Image):
        with _explained(option):
            yield _bounded(source)
    else:
        with _explained(f"{option} {source}"), _open(expanded(source)) as picture:
            yield _bounded(picture)


def _open(file: Path | BinaryIO) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=FORMATS)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except BytefusionError:
        raise
    except UnidentifiedImageError as error:
        raise BytefusionError(
            f"{name} is not a picture in one of these formats: {', '.join(FORMATS)}."
        ) from error
    except Exception as error:  # Pillow raises a dozen types for a damaged file
        cause = getattr(error, "strerror", None) or str(error) or "it is closed or damaged"
        raise BytefusionError(f"Cannot read {name}: {cause}.") from error


def _bounded(picture: Image.Image, limit: int = MAX_SOURCE_PIXELS) -> Image.Image:
    width, height = picture.size
    if not 0 < width * height <= limit:
        raise ValueError(f"it is {width}x{height}, and the limit is {limit:,} pixels")
    return picture
