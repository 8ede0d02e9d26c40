"""Image files, through Pillow."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fundusfast.data.manifest import Manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.errors import InputError
from fundusfast.progress import track

FORMATS = ("JPEG", "PNG", "TIFF", "BMP")
SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")


def read_image(path: str, preprocessing: Preprocessing) -> np.ndarray:
    """The image on its canvas, as (height, width, 3) bytes."""
    with Image.open(path, formats=FORMATS) as file:
        ImageOps.exif_transpose(file, in_place=True)
        # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)) if file.mode.startswith("I;16") else file
        image = image if image.mode == "RGB" else image.convert("RGB")
        top, left, height, width = preprocessing.placement(image.height, image.width)
        canvas = np.zeros((preprocessing.height, preprocessing.width, 3), np.uint8)
        resized = image.resize((width, height), Image.Resampling.BILINEAR)
        canvas[top : top + height, left : left + width] = np.asarray(resized)
    return canvas


def upright_size(encoded: bytes) -> tuple[int, int]:
    """Height and width after EXIF orientation, from the header."""
    with Image.open(io.BytesIO(encoded), formats=FORMATS) as file:
        # For a PNG, getexif() would decode the pixels to look behind them. A TIFF's size is upright already.
        turned = "exif" in file.info and file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (file.width, file.height) if turned else (file.height, file.width)


def check_images(manifest: Manifest) -> Manifest:
    """Decodes every file, so that a bad one stops the run now and by name. Adds the column `digest`."""
    digests: list[str] = []
    problems: list[str] = []
    with ThreadPoolExecutor(4) as pool:
        results = track(pool.map(_inspect, manifest.paths), "Checking images", len(manifest))
        for row, image, (digest, problem) in zip(manifest.rows.index, manifest.rows["image"], results, strict=True):
            digests.append(digest)
            if problem:
                where = f"{manifest.source}, row {row}: " if manifest.source.name else ""
                problems.append(f"{where}{image} {problem}")
    if problems:
        more = [f"and {len(problems) - 5} more images"] if len(problems) > 5 else []
        raise InputError("\n".join(problems[:5] + more))
    return manifest.with_column("digest", digests)


def _inspect(path: str) -> tuple[str, str]:
    """A digest of the file, or what is wrong with it."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.mode in ("I", "F"):
                return "", "has 32-bit or signed pixels, whose range is unknown; save it with 8 or 16 bits"
            file.draft(None, (1, 1))  # a JPEG is read to its end, at an eighth of the size
            file.load()
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32], ""
    except FileNotFoundError:
        return "", f"does not exist (looked for {path})"
    except UnidentifiedImageError:
        return "", f"is not one of {', '.join(FORMATS)}"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return "", f"cannot be read: {error}"
