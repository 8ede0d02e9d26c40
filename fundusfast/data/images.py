"""From a file's bytes to its canvas, as `Preprocessing` defines it. Every path to a model comes through here."""

import math
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from fundusfast.data.formats import open_image, read_file
from fundusfast.data.margins import GRID, brightest_channel, find_box
from fundusfast.data.preprocessing import Box, Preprocessing
from fundusfast.errors import InputError

REVISION = 1  # in the cache's key. Raise it if any canvas or fact would now differ
_DARK_LEVEL, _DARK_SHARE = 20, 0.98  # nearly black: this share of the picture is at most this level
_SLACK = 1.05  # a JPEG may be decoded this much too small: that blurs no more than resampling at the right size
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Facts(NamedTuple):
    box: Box | None  # the part kept, if the file is an upright RGB or grey JPEG
    eye: str  # as the file names it
    dark: bool


def read_image(path: str, preprocessing: Preprocessing) -> np.ndarray:
    """The image on its canvas, as (height, width, 3) bytes."""
    try:
        return decode(read_file(path), preprocessing)[0]
    except InputError as error:
        raise InputError(f"{path} {error}") from None


def decode(encoded: bytes, preprocessing: Preprocessing) -> tuple[np.ndarray, Facts]:
    try:
        return _decode(encoded, preprocessing)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # on a damaged file, Pillow and pydicom raise a dozen types
        raise InputError(f"cannot be read: {' '.join(str(error).split())}") from None


def _decode(encoded: bytes, preprocessing: Preprocessing) -> tuple[np.ndarray, Facts]:
    file, eye = open_image(encoded)
    jpeg = file.format in ("JPEG", "MPO")
    # A PNG's tag may follow its pixels. Loading a TIFF turns it, and removes its tag.
    if not jpeg:
        file.load()
    (width, height), orientation = file.size, file.getexif().get(ExifTags.Base.Orientation, 1)
    turned = orientation in (5, 6, 7, 8)

    def place(box: Box) -> tuple[int, int, tuple[int, int]]:
        """Top and left on the canvas, and the width and height to take before the image is turned."""
        down, across = box[3] - box[1], box[2] - box[0]
        top, left, rows, columns = preprocessing.placement(*((across, down) if turned else (down, across)))
        return top, left, (rows, columns) if turned else (columns, rows)

    def factor(box: Box) -> int:
        """The most that the decoder may shrink the file, leaving this part about as large as it ends, or larger."""
        ratio = _SLACK * max(box[2] - box[0], box[3] - box[1]) / max(place(box)[2])
        return next((f for f in (8, 4, 2) if f <= min(ratio, width, height) and jpeg and preprocessing.prescale), 1)

    box = (0, 0, width, height)
    # Most pictures are about as tall as they are wide, and fill the shorter side. If not, we decode again.
    likely = (0, 0, min(width, height), min(width, height)) if preprocessing.crop_margins else box
    image, shrunk = _load(file, min(factor(box), factor(likely)))
    if preprocessing.crop_margins:
        columns, rows = (max(1, round(side * min(1, GRID / max(width, height)))) for side in (width, height))
        samples = image.resize((columns, rows), Image.Resampling.NEAREST, (0, 0, width / shrunk, height / shrunk))
        box = find_box(np.asarray(samples), width, height)
        if factor(box) < shrunk:
            image, shrunk = _load(open_image(encoded)[0], factor(box))

    top, left, size = place(box)
    part = [edge / shrunk for edge in box]
    if preprocessing.stretch:
        image = image.transform(size, Image.Transform.EXTENT, part, Image.Resampling.BILINEAR)
    else:
        image = _scale(image, part, size, preprocessing.prescale)
    pixels = np.asarray(image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image)
    canvas = np.zeros(preprocessing.shape, np.uint8)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    dark = (brightest_channel(pixels[::4, ::4]) <= _DARK_LEVEL).mean() >= _DARK_SHARE
    ordinary = file.format == "JPEG" and file.mode in ("RGB", "L") and orientation not in _UPRIGHT
    return canvas, Facts(box if ordinary and not preprocessing.stretch else None, eye, bool(dark))


def _scale(image: Image.Image, part: list[float], size: tuple[int, int], prescale: bool) -> Image.Image:
    """The part is cut out first, or the filter would reach into the margin."""
    left, top, right, bottom = part
    cut = int(left), int(top), math.ceil(right), math.ceil(bottom)
    factor = max(1, int(max(right - left, bottom - top) / max(size))) if prescale else 1
    if factor > 1:
        image = image.reduce(factor, cut)
    elif cut != (0, 0, *image.size):
        image = image.crop(cut)
    left, top, right, bottom = ((edge - cut[i % 2]) / factor for i, edge in enumerate(part))
    return image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))


def _load(file: Image.Image, factor: int) -> tuple[Image.Image, float]:
    """As RGB, and the factor by which it did shrink."""
    width = file.width
    drafted = file.draft(None, (width // factor, file.height // factor)) if factor > 1 else None
    file.load()
    # Pillow's own conversion clips 16-bit grey to white.
    image = Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)) if file.mode.startswith("I;16") else file
    return image if image.mode == "RGB" else image.convert("RGB"), width / drafted[1][2] if drafted else 1
