"""Decides which part of a mask file marks the region to repaint."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageOps

from bytefusion.errors import BytefusionError
from bytefusion.notices import notices

Pixels = NDArray[np.integer[Any]]  # (pixel_count, 3) RGB values

# Fractions of a mask that are visible. Between the two, neither reading is the likelier.
_MOSTLY_TRANSPARENT = 0.4
_MOSTLY_OPAQUE = 0.6
_MIN_OPAQUE_ALPHA = 250
_COLOR_TOLERANCE = 32  # per channel, within which two pixels have the same color
_COPY_TOLERANCE = 10  # per channel, from the input image, as compression or resizing leaves it
_MAX_STROKE_COLORS = 4
_SAMPLE_SIDE = 512  # colors are analyzed on at most this many rows and columns
_FIX = "Save it without transparency: white where it is repainted, and black elsewhere."


def compute_coverage(
    colors: Image.Image, alpha: Image.Image | None, input_image: Image.Image | None
) -> Image.Image:
    """Return a grayscale image that is 128 or more where the mask marks a repaint.

    `colors` and `input_image` are in RGB. `alpha` is the mask's alpha channel, if it has one.
    """
    min_opacity, max_opacity = (255, 255) if alpha is None else _get_level_range(alpha)
    if alpha is None or min_opacity == max_opacity > 0:  # a layer's opacity marks no region
        return _convert_opaque_mask(colors)
    if min_opacity >= 128:
        coverage = _convert_opaque_mask(colors)
        if _get_level_range(coverage)[0] >= 128 and max_opacity - min_opacity > _COLOR_TOLERANCE:
            raise _create_ambiguity_error("is light everywhere, and nowhere half transparent")
        return coverage
    if max_opacity > 0:
        stroke_opacity = _find_stroke_opacity(alpha)
        strokes = _rescale_levels(alpha, stroke_opacity, min_opacity)
        if _has_strokes(colors, strokes, stroke_opacity, input_image):
            notices.info("Repainting the mask's strokes")
            return strokes
    notices.info("Repainting the mask's transparent parts")
    return ImageOps.invert(alpha)


def has_only_translucent_strokes(holes: Image.Image) -> bool:
    """Return whether `holes`, an inverted alpha channel, is that of strokes and not of an image."""
    max_opacity = 255 - _get_level_range(holes)[0]
    visible_fraction = float((np.asarray(holes) < 128).mean())
    return 0 < max_opacity < _MIN_OPAQUE_ALPHA and visible_fraction <= _MOSTLY_OPAQUE


def _get_level_range(channel: Image.Image) -> tuple[int, int]:
    levels = np.asarray(channel)
    return int(levels.min()), int(levels.max())


def _convert_opaque_mask(colors: Image.Image) -> Image.Image:
    """Read a grayscale mask, a mask of 0 and 1, or strokes of one color on black."""
    pixels = _sample_pixels(colors)
    is_colored = np.ptp(pixels, axis=1) > 2 * _COLOR_TOLERANCE
    gray = colors.convert("L")
    brightness = pixels.max(axis=1)
    brightest = pixels[brightness >= 0.75 * brightness.max()]
    # A few colored pixels, as compression leaves them, do not make a white mask a colored one.
    if is_colored.sum() > 0.005 * len(brightest):
        is_on_black = (brightness <= _COLOR_TOLERANCE).any()
        has_gray_parts = (brightness[~is_colored] >= 128).sum() > 0.1 * is_colored.sum()
        if has_gray_parts or not is_on_black or _count_colors(brightest) > 1:
            raise BytefusionError(
                "--mask has colors, so it is unclear which part to repaint. Make that part white "
                "and the rest black."
            )
        notices.info("Repainting the mask's colored parts")
        channel = int(brightest.mean(axis=0).argmax())
        return _rescale_levels(colors.getchannel(channel), int(brightness.max()))
    _, max_level = _get_level_range(gray)
    if max_level == 1:
        notices.info("Repainting where the mask is 1")
        return _rescale_levels(gray, 1)
    if max_level < 128:
        raise BytefusionError(
            f"--mask repaints nothing: its brightest pixel is {max_level} of 255, and only those "
            "of 128 or more are repainted. Make the part to repaint white."
        )
    return gray


def _find_stroke_opacity(alpha: Image.Image) -> int:
    """Return the opacity of a stroke's interior. `alpha` is not uniform.

    It is the most frequent opacity, as overlapping strokes exceed it. Soft strokes have no such
    plateau, and then it is the maximum.
    """
    histogram = np.array(alpha.histogram())
    min_opacity, max_opacity = _get_level_range(alpha)
    histogram[: min_opacity + (max_opacity - min_opacity) // 4 + 1] = 0  # background, faint edges
    has_plateau = histogram.max() > 0.25 * histogram.sum()
    return int(histogram.argmax()) if has_plateau else max_opacity


def _has_strokes(
    colors: Image.Image, strokes: Image.Image, stroke_opacity: int, input_image: Image.Image | None
) -> bool:
    """Return True for strokes on transparency and False for an image with holes, or raise.

    `strokes` is the alpha channel, rescaled so that `stroke_opacity` is 255.
    """
    visible_fraction = float((np.asarray(strokes) >= 128).mean())
    pixels = _sample_pixels(colors, strokes)
    color_count = _count_colors(pixels)
    is_painted = color_count <= _MAX_STROKE_COLORS
    is_white = pixels.min(axis=1) >= 255 - _COLOR_TOLERANCE
    is_black = pixels.max(axis=1) <= _COLOR_TOLERANCE
    is_all_white = color_count == 1 and is_white.mean() > 0.5
    is_black_and_white = is_white.any() and is_black.any() and (is_white | is_black).mean() > 0.9

    if is_painted and stroke_opacity < _MIN_OPAQUE_ALPHA and not is_black_and_white:
        if is_all_white or visible_fraction <= _MOSTLY_OPAQUE:
            return True
        # Editors show a selection as a hole in a translucent overlay.
        raise _create_ambiguity_error(f"is {visible_fraction:.0%} translucent paint")
    if is_all_white and visible_fraction <= _MOSTLY_OPAQUE:
        return True
    if input_image is not None and _is_copy(colors, strokes, input_image):
        if color_count == 1 and visible_fraction <= _MOSTLY_TRANSPARENT:
            raise _create_ambiguity_error("has one color, which is also the input image's there")
        return False
    if is_painted and is_black_and_white:
        raise _create_ambiguity_error("has black, white and transparent parts")
    if is_painted and visible_fraction <= _MOSTLY_TRANSPARENT:
        return True
    if not is_all_white and visible_fraction > _MOSTLY_OPAQUE:
        return False
    if not is_painted and visible_fraction > _MOSTLY_TRANSPARENT:
        return False
    content = "white" if is_all_white else "paint" if is_painted else "unlike the input image"
    raise _create_ambiguity_error(f"is {visible_fraction:.0%} {content} and otherwise transparent")


def _is_copy(colors: Image.Image, strokes: Image.Image, input_image: Image.Image) -> bool:
    """Return whether the mask's visible pixels are those of `input_image`."""
    resized_colors = colors.resize(input_image.size, Image.Resampling.LANCZOS)
    difference = _sample_pixels(ImageChops.difference(resized_colors, input_image), strokes)
    # A quantile, as resizing changes the pixels at the edges of the holes.
    return bool(np.quantile(difference.max(axis=1), 0.75) <= _COPY_TOLERANCE)


def _create_ambiguity_error(description: str) -> BytefusionError:
    return BytefusionError(
        f"--mask {description}, so either its strokes or its holes could be meant. {_FIX}"
    )


def _sample_pixels(image: Image.Image, strokes: Image.Image | None = None) -> Pixels:
    """Return evenly spaced pixels of `image`, within `strokes`, which may have another size."""
    pixels = np.asarray(image)
    if strokes is None:
        selection = np.broadcast_to(True, pixels.shape[:2])
    else:
        # Blurring or resizing mixes the transparent pixels' color into the edges, so skip those.
        selection = np.asarray(strokes) >= 230
    height, width = selection.shape
    stride = math.ceil(max(height, width) / _SAMPLE_SIDE)
    rows, columns = (stride * indices for indices in selection[::stride, ::stride].nonzero())
    if not len(rows):  # the strokes are thinner than the stride
        rows, columns = selection.nonzero()
    samples = pixels[rows * image.height // height, columns * image.width // width]
    return np.asarray(samples, np.int16)


def _count_colors(pixels: Pixels) -> int:
    """Return how many colors cover 95% of `pixels`, counting up to _MAX_STROKE_COLORS + 1."""
    remaining = pixels
    for color_count in range(1, _MAX_STROKE_COLORS + 1):
        bins = (remaining // _COLOR_TOLERANCE) @ np.array([64, 8, 1])
        color = np.median(remaining[bins == np.bincount(bins).argmax()], axis=0)
        remaining = remaining[np.abs(remaining - color).max(axis=1) > _COLOR_TOLERANCE]
        if len(remaining) <= 0.05 * len(pixels):
            return color_count
    return _MAX_STROKE_COLORS + 1


def _rescale_levels(channel: Image.Image, white_level: int, black_level: int = 0) -> Image.Image:
    levels = np.interp(np.arange(256), [black_level, white_level], [0, 255])
    return channel.point(levels.round().astype(int).tolist())
