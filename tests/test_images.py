"""From a file to its canvas."""

import contextlib
import io
import struct
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from fundusfast.data.formats import open_image
from fundusfast.data.images import decode
from fundusfast.data.inspection import check_images
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.reader import read_manifest
from fundusfast.errors import InputError

CANVAS = Preprocessing(64, 80, (0,) * 3, (1,) * 3)


def picture(width=150, height=120):
    """Smooth, lit to its edges, and unlike any of its mirror images."""
    return Image.fromarray(np.random.default_rng(0).integers(60, 250, (4, 5, 3), np.uint8)).resize((width, height))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def canvas(encoded, preprocessing=CANVAS):
    return decode(encoded, preprocessing)[0].astype(int)


def dicom(pixels, kind="RGB", bits=8, **tags):
    pydicom = pytest.importorskip("pydicom")
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    file.set_pixel_data(pixels, kind, bits)
    if jpeg := tags.pop("jpeg", None):
        file.PixelData = pydicom.encaps.encapsulate([jpeg])
        file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    file.update(tags)
    file.save_as(out := io.BytesIO(), enforce_file_format=True)
    return out.getvalue()


@given(st.tuples(*[st.integers(0, 40)] * 4), st.integers(0, 16))
def test_black_margins_change_nothing(margins, black):
    framed = ImageOps.expand(picture(170, 130), margins, (black,) * 3)
    np.testing.assert_array_equal(canvas(saved(framed)), canvas(saved(picture(170, 130))))


def test_the_crop_keeps_all_of_any_shape_and_leaves_out_text_and_noise():
    image = Image.fromarray(np.random.default_rng(0).poisson(1.5, (1000, 1500, 3)).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    pen.polygon([(300, 500), (700, 200), (1000, 250), (900, 800), (600, 550)], (150, 70, 20))
    pen.rectangle((1100, 400, 1200, 500), (16, 4, 0))  # dim, and apart from the rest
    pen.text((10, 10), "OD 45", "white", font_size=30)
    box = decode(saved(image, "JPEG", quality=95), replace(CANVAS, height=500, width=500))[1].box
    slack = np.array([300, 200, -1200, -800]) - box * np.array([1, 1, -1, -1])
    assert ((slack >= -4) & (slack <= 12)).all()


def test_a_dark_frame_is_flagged_and_not_zoomed_into():
    image = Image.new("RGB", (400, 300), (3, 2, 2))
    ImageDraw.Draw(image).ellipse((200, 100, 230, 130), "white")
    assert decode(saved(image, "JPEG"), CANVAS)[1] == ((0, 0, 400, 300), "", True)
    assert not decode(saved(picture().point(lambda level: level // 5)), CANVAS)[1].dark


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("margin", [0, 300], ids=["tight", "small-in-its-frame"])
def test_prescaling_keeps_the_detail(kind, margin):
    texture = np.random.default_rng(0).integers(40, 250, (12, 15, 3), np.uint8)
    encoded = saved(ImageOps.expand(Image.fromarray(texture).resize((301, 243)), margin), kind, quality=95)
    quick, whole = (canvas(encoded, replace(CANVAS, prescale=on)) for on in (True, False))
    assert np.abs(np.diff(quick)).mean() > 0.93 * np.abs(np.diff(whole)).mean()
    assert np.abs(np.diff(quick, axis=1)).mean() > 0.93 * np.abs(np.diff(whole, axis=1)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    encoded = saved(
        picture(603, 301), kind, exif=exif, **({"quality": 100, "subsampling": 0} if kind == "JPEG" else {})
    )
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    assert np.abs(canvas(encoded) - canvas(saved(upright))).mean() < 1


def test_a_progressive_jpeg_is_the_same_picture():
    np.testing.assert_array_equal(*(canvas(saved(picture(600, 500), "JPEG", progressive=on)) for on in (True, False)))


def test_without_cropping_and_prescaling_it_is_one_bilinear_resize():
    """As the runs of format 1 were trained."""
    encoded = saved(ImageOps.expand(picture(700, 540), 50), "JPEG")
    expected = Image.open(io.BytesIO(encoded)).resize((80, 64), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(canvas(encoded, replace(CANVAS, crop_margins=False, prescale=False)), expected)


@pytest.mark.parametrize("form", ["rgb", "12-bit", "inverted", "jpeg", "palette"])
def test_dicom_gives_the_picture(form):
    image = picture().convert("RGB" if form in ("rgb", "jpeg") else "L")
    pixels, ramp = np.asarray(image), (np.arange(256, dtype="<u2") * 257).tobytes()
    palette = {}
    for colour in ("Red", "Green", "Blue"):
        palette |= {
            f"{colour}PaletteColorLookupTableDescriptor": [256, 0, 16],
            f"{colour}PaletteColorLookupTableData": ramp,
        }
    encoded = {
        "rgb": lambda: dicom(pixels),
        "12-bit": lambda: dicom(pixels.astype(np.uint16) * 16, "MONOCHROME2", 12),
        "inverted": lambda: dicom(255 - pixels, "MONOCHROME1"),
        "jpeg": lambda: dicom(pixels, "YBR_FULL", jpeg=saved(image, "JPEG", quality=100, subsampling=0)),
        "palette": lambda: dicom(pixels, "PALETTE COLOR", **palette),
    }[form]()
    assert np.abs(canvas(encoded) - canvas(saved(image))).mean() < 1


def check(folder, files, eye="left"):
    for name, content in files.items():
        if content is not None:
            (folder / name).write_bytes(content)
    (folder / "m.csv").write_text("image,eye\n" + "".join(f"{name},{eye}\n" for name in files))
    return check_images(read_manifest(folder / "m.csv"), CANVAS)


@pytest.mark.parametrize("tag", ["ImageLaterality", "Laterality"])
def test_dicom_laterality_must_agree_with_the_manifest(tmp_path, tag):
    files = {"IM0001": dicom(np.asarray(picture()), **{tag: "R"})}
    assert len(check(tmp_path, files, "OD")) == len(check(tmp_path, files, "")) == 1
    with pytest.raises(InputError, match="row 2: IM0001 is given as the left eye, but its DICOM laterality is right"):
        check(tmp_path, files)


def test_dicom_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match='needs the extra "dicom"'):
        canvas(bytes(128) + b"DICM")


def png_header(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: None, r"does not exist \(looked for .*; there is A\.JPEG\)"),
        (lambda: b"", "is empty"),
        (lambda: b"not an image", "is not one of JPEG"),
        (lambda: saved(picture(600, 500), "JPEG")[:-2000], "cannot be read.*truncated"),
        (lambda: saved(picture())[:-200], "cannot be read.*truncated"),
        (lambda: saved(picture().convert("F"), "TIFF"), "has 32-bit"),
        (lambda: png_header(20_000, 10_001), "is over the limit of 200 megapixels"),
        (lambda: png_header(60_000, 60_000), "is over the limit of 200 megapixels"),
        (lambda: dicom(np.asarray(picture()), Rows=20_000, Columns=10_001), "is over the limit of 200 megapixels"),
        (lambda: dicom(np.asarray(picture()))[:-200], "cannot be read"),
        (lambda: dicom(np.zeros((3, 8, 8), np.uint8), "MONOCHROME2"), "has 3 frames"),
    ],
)
def test_a_bad_file_is_named_with_its_row_and_cause(tmp_path, content, message):
    (tmp_path / "A.JPEG").touch()
    with pytest.raises(InputError, match=rf"m\.csv, row 3: a\.jpg {message}"):
        check(tmp_path, {"good.png": saved(picture()), "a.jpg": content()})


@pytest.mark.filterwarnings("error")
def test_the_limit_itself_is_allowed():
    assert open_image(png_header(20_000, 10_000))[0].size == (20_000, 10_000)


def test_twelve_bits_in_sixteen_are_refused_with_their_cause(tmp_path):
    faint = saved(Image.fromarray(np.asarray(picture().convert("L")).astype(np.uint16) * 16))
    with pytest.raises(InputError, match="12 bits in 16-bit files"):
        check(tmp_path, dict.fromkeys(["a.png", "b.png", "c.png"], faint))


@given(st.sampled_from(["JPEG", "PNG", "TIFF", "BMP"]), st.integers(0, 200), st.binary(min_size=1, max_size=2))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(kind, position, junk):
    encoded = bytearray(saved(picture(40, 30), kind))
    encoded[position : position + len(junk)] = junk
    with contextlib.suppress(InputError):
        assert canvas(bytes(encoded)).shape == CANVAS.shape


@given(st.integers(1, 700), st.integers(1, 3), st.booleans(), st.sampled_from(["JPEG", "PNG"]))
def test_any_shape_is_centred_with_its_aspect_kept(long, short, tall, kind):
    width, height = (short, long) if tall else (long, short)
    rows, columns = np.nonzero(canvas(saved(Image.new("RGB", (width, height), "red"), kind))[..., 0])
    assert (rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1) == CANVAS.placement(height, width)
