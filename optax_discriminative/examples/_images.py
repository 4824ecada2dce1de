"""Turns an image of any mode and shape into a square of RGB pixels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

# A file's path, or grey pixels.
Item = str | np.ndarray

_SMALLEST_AREA, _WIDEST_RATIO = 0.08, 4 / 3
_SIGNED = 2  # A TIFF's sample format.


class UnreadableImageError(Exception):
    """The message names the image and the cause."""


class Crop(NamedTuple):
    """A region of an image, in its pixels."""

    left: float
    top: float
    width: float
    height: float


class Framing(NamedTuple):
    """How an image becomes a square. By default, as its middle square.

    Attributes:
        squashes: Whether both sides are resized to one length, or else the shorter side is.
        zoom: That length, over the side of the square that is then cropped from the middle.
        resample: Pillow's filter.
        crop: If given, the region to take of an image with this width and height.
        white: If given, the value of white in these pixels of more than 8 bits.
        decodes_in_full: Otherwise a large JPEG is decoded at less detail, which is faster.
    """

    squashes: bool = False
    zoom: float = 1.0
    resample: Image.Resampling = Image.Resampling.BICUBIC
    crop: Callable[[int, int], Crop] | None = None
    white: Callable[[np.ndarray], float] | None = None
    decodes_in_full: bool = False


_MIDDLE = Framing()


def get_center_square(width: int, height: int) -> Crop:
    short = min(width, height)
    return Crop((width - short) / 2, (height - short) / 2, short, short)


def _get_center_crop(width: int, height: int, size: int, framing: Framing) -> Crop:
    """Returns the region that `transformers` gets by resizing, then cropping."""
    if framing.crop:
        return framing.crop(width, height)
    side = round(size * framing.zoom)

    def span(length: int) -> tuple[float, float]:
        resized = side if framing.squashes else side * length // min(width, height)
        return (resized - size) // 2 * length / resized, size * length / resized

    (left, across), (top, down) = span(width), span(height)
    return Crop(left, top, across, down)


def sample_random_crop(width: int, height: int, rng: np.random.Generator) -> Crop:
    """Returns the crop of Szegedy et al., 2015: 8% to 100% of the area, with sides from 3:4 to
    4:3.
    """
    for _ in range(10):
        area = width * height * rng.uniform(_SMALLEST_AREA, 1)
        ratio = _WIDEST_RATIO ** rng.uniform(-1, 1)
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if across <= width and down <= height:
            return Crop(rng.uniform(0, width - across), rng.uniform(0, height - down), across, down)
    return get_center_square(width, height)


def _get_white_level(image: Image.Image, values: np.ndarray, framing: Framing) -> float:
    """Returns the value of white in a grey image of more than 8 bits, which its type decides."""
    if framing.white:
        return framing.white(values)
    if image.mode == "F":
        if np.mean(values > 1.5) > 0.01:  # A few bright pixels are only clipped.
            raise ValueError("its floats lie far above 1; save it with 8 or 16 bits")
        return 1.0
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, [16])[0]
    if bits > 16:
        raise ValueError(f"{bits}-bit integers have no usual range; save it with 8 or 16 bits")
    is_signed = _SIGNED in tags.get(TiffImagePlugin.SAMPLEFORMAT, ())
    return 2 ** (bits - is_signed) - 1


def _convert_to_8_bits(image: Image.Image, framing: Framing) -> Image.Image:
    values = np.asarray(image, np.float64)
    fractions = np.nan_to_num(values / _get_white_level(image, values, framing)).clip(0, 1)
    fractions[values == image.info.get("transparency", np.nan)] = 1
    return Image.fromarray((255 * fractions).round().astype(np.uint8))


def _convert_to_upright_rgb(image: Image.Image, framing: Framing) -> Image.Image:
    """Returns `image` upright and in 8-bit RGB, with white for transparent pixels."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        image = _convert_to_8_bits(image, framing)
    if image.mode not in ("RGB", "L") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_image(item: Item, min_size: int, framing: Framing) -> Image.Image:
    if not isinstance(item, str):
        return _convert_to_upright_rgb(Image.fromarray(item), framing)
    try:
        with Image.open(item) as image:
            if not framing.decodes_in_full:
                image.draft(None, (min_size, min_size))
            image.load()
            return _convert_to_upright_rgb(image, framing)
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(f"Cannot read {item!r} ({cause}).") from error


def read_image(
    item: Item, size: int, rng: np.random.Generator | None = None, framing: Framing = _MIDDLE
) -> np.ndarray:
    """Returns the centre of an image or, with `rng`, a random region that is mirrored half of the
    time.
    """
    image = _decode_image(item, (4 if rng else 2) * size, framing)
    crop = (
        sample_random_crop(*image.size, rng)
        if rng
        else _get_center_crop(*image.size, size, framing)
    )
    right, bottom = crop.left + crop.width, crop.top + crop.height
    box = crop.left, crop.top, min(right, image.width), min(bottom, image.height)
    image = image.resize((size, size), framing.resample, box)
    return np.asarray(ImageOps.mirror(image) if rng and rng.random() < 0.5 else image)
