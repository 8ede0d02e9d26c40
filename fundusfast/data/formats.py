"""Opens an image file of any format that we take, from its header alone."""

import io
import stat
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from fundusfast.errors import InputError, require

FORMATS = ("JPEG", "PNG", "TIFF", "BMP")
SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".dcm")
MAX_PIXELS = 200_000_000
MAX_BYTES = 1 << 31
_TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} megapixels"

# Pillow's own guard warns from 89 megapixels and refuses from 179, and no single call can change it.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def read_file(path: str) -> bytes:
    """Here and below, an error's message is to follow the file's name."""
    status = Path(path).stat()
    require(stat.S_ISREG(status.st_mode), "is not a file")
    require(status.st_size > 0, "is empty")
    require(status.st_size <= MAX_BYTES, "is over the limit of 2 GiB")
    return Path(path).read_bytes()


def open_image(encoded: bytes) -> tuple[Image.Image, str]:
    """The image, and the eye that the file names, if any."""
    if encoded[128:132] == b"DICM":
        return _open_dicom(encoded)
    try:
        image = Image.open(io.BytesIO(encoded), formats=FORMATS)
    except UnidentifiedImageError:
        raise InputError(f"is not one of {', '.join(FORMATS)} or DICOM") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(_TOO_LARGE) from None
    require(image.width * image.height <= MAX_PIXELS, _TOO_LARGE)
    require(
        image.mode not in ("I", "F"), "has 32-bit or signed pixels, whose range is unknown; save it with 8 or 16 bits"
    )
    return image, ""


def _open_dicom(encoded: bytes) -> tuple[Image.Image, str]:
    try:
        import pydicom
        from pydicom.pixels import apply_color_lut
    except ImportError:
        raise InputError('is DICOM, which needs the extra "dicom": pip install pydicom') from None
    file = pydicom.dcmread(io.BytesIO(encoded))
    require("PixelData" in file, "is a DICOM file with no image, or is truncated")
    require(file.Rows * file.Columns <= MAX_PIXELS, _TOO_LARGE)
    frames = int(file.get("NumberOfFrames") or 1)
    require(frames == 1, f"has {frames} frames, so is a volume or a film and not one photograph")
    require(not file.PixelRepresentation, "has signed pixels, which a photograph does not")
    pixels, bits = file.pixel_array, file.BitsStored  # YBR comes as RGB
    if file.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, file)[..., :3]
        bits = 8 * pixels.itemsize
    levels = (pixels >> (bits - 8) if bits >= 8 else pixels * (255 / (2**bits - 1))).astype("uint8")
    eye = {"L": "left", "R": "right"}.get(file.get("ImageLaterality") or file.get("Laterality") or "", "")
    return Image.fromarray(~levels if file.PhotometricInterpretation == "MONOCHROME1" else levels), eye
