import sys

import numpy as np
import pytest
import torch
from PIL import Image

from fundusfast.data.augmentation import Augmentation, Views
from fundusfast.data.images import check_images
from fundusfast.data.loader import Loader, has_dali
from fundusfast.data.manifest import manifest_of_images, read_manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.synthetic import draw_diseases
from fundusfast.errors import InputError
from tests.helpers import DEVICE

needs_dali = pytest.mark.skipif(not has_dali(), reason="DALI is not installed")
LOADERS = ["torch", pytest.param("dali", marks=needs_dali)]
LEVELS = Preprocessing(48, 61, (0, 0, 0), (1 / 255,) * 3)  # leaves grey levels as they are
STRONG = Augmentation(rotation=180, flip=True, crop=0.05, jitter=0.3)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Five wide-field images, and five narrow-field ones."""
    return [read_manifest(draw_diseases(tmp_path_factory.mktemp("set"), 3, wide)).paths[:5] for wide in (True, False)]


def load(name, batches, mixup=None, preprocessing=LEVELS):
    return [[t.cpu() for t in batch] for batch in Loader(preprocessing, DEVICE, name)(batches, mixup)]


@needs_dali
@pytest.mark.parametrize("mixup", [None, 0.7], ids=["paired", "mixup"])
@pytest.mark.parametrize("augmentation", [Augmentation(), STRONG], ids=["plain", "augmented"])
def test_loaders_agree_within_a_grey_level(files, augmentation, mixup):
    chunks = np.split(np.arange(5), [2, 4])  # the last batch is short
    batches = [[augmentation.views(paths, chunk, [i], LEVELS) for i, paths in enumerate(files)] for chunk in chunks]
    for chunk, ours, theirs in zip(chunks, load("torch", batches, mixup), load("dali", batches, mixup), strict=True):
        assert [t.shape for t in ours + theirs] == [(len(chunk), 3, 48, 61)] * 4
        assert (torch.cat(ours) - torch.cat(theirs)).abs().mean((1, 2, 3)).max() < 1


@pytest.mark.parametrize("name", LOADERS)
def test_mixup_padding_and_normalisation(files, name):
    batch = [[Views(paths) for paths in files]]
    target, source = load(name, batch)[0]
    assert not source[..., :6].any()
    assert not source[..., 54:].any()
    scaled = Preprocessing(48, 61, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
    mean, std = (torch.tensor(values)[:, None, None] for values in (scaled.mean, scaled.std))
    expected = [(images / 255 - mean) / std for images in (target, 0.7 * target + 0.3 * source)]
    torch.testing.assert_close(load(name, batch, 0.7, scaled)[0], expected)


@pytest.mark.parametrize("name", LOADERS)
def test_warp_and_colour_mean_what_they_say(files, name):
    mirror = np.array([[[-1, 0, 61], [0, 1, 0]]], np.float32)
    colour = np.array([[[0, 0, 1, 0], [0, 0.5, 0, 0], [0, 0, 0, 1]]], np.float32)
    plain, changed = load(name, [[Views(files[0][:1]), Views(files[0][:1], mirror, colour)]])[0]
    _, green, blue = plain[0].flip(2)
    torch.testing.assert_close(
        changed[0], torch.stack([blue, green / 2, plain.mean().expand(48, 61)]), atol=0.01, rtol=0
    )


def test_a_draw_depends_on_its_key_and_sample_alone(files):
    whole, part, other = (
        STRONG.views(files[0], np.array(s), key, LEVELS) for s, key in (([0, 3], [1]), ([3], [1]), ([3], [2]))
    )
    np.testing.assert_array_equal(whole.warp[1], part.warp[0])
    assert not np.array_equal(part.warp, other.warp)


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(
    "form",
    [
        "turned.jpg",
        "turned.png",
        "turned.tif",
        "grey.jpg",
        "deep.png",
        "deep.tif",
        "cmyk.jpg",
        "alpha.png",
        "palette.png",
        "plain.bmp",
    ],
)
def test_image_forms_give_the_clean_result(files, tmp_path, name, form):
    clean = Image.open(files[0][0]).convert("L" if form[:4] in ("grey", "deep") else "RGB")
    clean.convert("RGB").save(tmp_path / "clean.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image = {
        "turned": lambda: clean.transpose(Image.Transpose.ROTATE_90),
        "deep": lambda: Image.fromarray(np.asarray(clean).astype(np.uint16) * 257),
        "cmyk": lambda: clean.convert("CMYK"),
        "alpha": lambda: clean.convert("RGBA"),
        "palette": clean.quantize,
    }.get(form.split(".")[0], clean.copy)()
    options = {"quality": 100, "subsampling": 0} if form.endswith("jpg") else {}
    image.save(tmp_path / form, **options, **({"exif": exif} if "turned" in form else {}))
    paths = check_images(manifest_of_images([tmp_path / "clean.png", tmp_path / form], None)).paths
    expected, found = load(name, [[Views(paths)]])[0][0]
    assert (found - expected).abs().mean() < 1


@needs_dali
def test_the_gpu_graph_decodes_on_the_gpu(files):
    from fundusfast.data.dali_loader import build_pipeline

    graph = build_pipeline([[Views(paths) for paths in files]], LEVELS, 0.7, on_gpu=True, gpu=None).serialize()
    assert graph.count(b"mixed") >= 2


@pytest.mark.skipif(sys.platform != "linux", reason="DALI is for Linux")
def test_dali_is_there_to_be_tested():
    assert has_dali() or DEVICE.type == "cuda"


def test_bad_files_are_named_before_loading(files, tmp_path):
    whole = Image.open(files[0][0]).resize((600, 500))
    whole.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-2000])
    (tmp_path / "text.jpg").write_text("not an image")
    whole.convert("F").save(tmp_path / "float.tif")
    (tmp_path / "m.csv").write_text("image\ncut.jpg\ntext.jpg\ngone.jpg\nfloat.tif\n")
    pattern = "(?s)row 2: cut.jpg cannot be read.*row 3: text.jpg is not.*row 4: gone.jpg does not exist.*32-bit"
    with pytest.raises(InputError, match=pattern):
        check_images(read_manifest(tmp_path / "m.csv"))
