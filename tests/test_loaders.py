import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fundusfast as ff
from fundusfast.data import threads
from fundusfast.data.augmentation import Augmentation, Views
from fundusfast.data.batches import Sampler
from fundusfast.data.inspection import check_images
from fundusfast.data.loader import Loader, choose_loader, has_dali
from fundusfast.data.manifest import manifest_of_images
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.reader import read_manifest
from fundusfast.data.synthetic import draw_diseases
from fundusfast.errors import BackendError, InputError
from tests.helpers import DEVICE

needs_dali = pytest.mark.skipif(not has_dali(), reason="DALI is not installed")
LOADERS = ["torch", "reference", pytest.param("dali", marks=needs_dali)]
# It leaves grey levels as they are. The drawn images are too small to prescale, and have no margins.
LEVELS = Preprocessing(48, 61, (0, 0, 0), (1 / 255,) * 3, crop_margins=False, prescale=False)
STRONG = Augmentation(rotation=180, flip=True, crop=0.05, jitter=0.3)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Wide-field images, and narrow-field ones."""
    paths = (draw_diseases(tmp_path_factory.mktemp("set"), 3, wide) for wide in (True, False))
    return [check_images(read_manifest(path, binary=["DR"]), LEVELS) for path in paths]


@pytest.fixture(scope="module")
def files(sets):
    return [manifest.files[:5] for manifest in sets]


def load(name, batches, mixup=None, preprocessing=LEVELS):
    """The PyTorch loader on the reference backend runs what a GPU would."""
    loader = Loader(preprocessing, DEVICE, "dali" if name == "dali" else "torch")
    with ff.use_backend("reference" if name == "reference" else "auto"):
        return [[t.cpu() for t in batch] for batch in loader(batches, mixup)]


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
    batch = [[Views.plain(paths) for paths in files]]
    target, source = load(name, batch)[0]
    assert not source[..., :6].any()
    assert not source[..., 54:].any()
    scaled = replace(LEVELS, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    mean, std = (torch.tensor(values)[:, None, None] for values in (scaled.mean, scaled.std))
    expected = [(images / 255 - mean) / std for images in (target, 0.7 * target + 0.3 * source)]
    torch.testing.assert_close(load(name, batch, 0.7, scaled)[0], expected)


@pytest.mark.parametrize("name", LOADERS)
def test_warp_and_colour_mean_what_they_say(files, name):
    mirror = np.array([[[-1, 0, 61], [0, 1, 0]]], np.float32)
    colour = np.array([[[0, 0, 1, 0], [0, 0.5, 0, 0], [0, 0, 0, 1]]], np.float32)
    plain, changed = load(name, [[Views.plain(files[0][:1]), Views(files[0][:1], mirror, colour)]])[0]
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
    clean = Image.open(files[0][0].path).convert("L" if form[:4] in ("grey", "deep") else "RGB")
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
    paths = check_images(manifest_of_images([tmp_path / "clean.png", tmp_path / form], None), LEVELS).files
    expected, found = load(name, [[Views.plain(paths)]])[0][0]
    assert (found - expected).abs().mean() < 1


@needs_dali
def test_the_gpu_graph_decodes_on_the_gpu(files):
    from fundusfast.data.dali_loader import build_pipeline

    graph = build_pipeline(
        iter([[Views.plain(paths) for paths in files]]), LEVELS, 0.7, on_gpu=True, gpu=None
    ).serialize()
    assert graph.count(b"mixed") >= 2


@pytest.mark.skipif(sys.platform != "linux", reason="DALI is for Linux")
def test_dali_is_there_to_be_tested():
    assert has_dali() or DEVICE.type == "cuda"


@needs_dali
def test_dali_crops_and_scales_a_large_photograph_as_the_cache_does(files, tmp_path):
    framed = Image.new("RGB", (1500, 1001))
    framed.paste(Image.open(files[1][0].path).resize((900, 850)), (437, 60))
    for name in ("a.jpg", "b.png"):
        framed.save(tmp_path / name)
    canvas = Preprocessing(200, 250, (0.5,) * 3, (0.2,) * 3)
    found = check_images(manifest_of_images([tmp_path / "a.jpg", tmp_path / "b.png"], None), canvas).files
    assert [file.box is None for file in found] == [False, True]
    loader = Loader(canvas, DEVICE, "dali")
    for sample in (0, 1):
        assert loader.require_agreement([STRONG.views(found, np.array([sample]), [0], canvas)], None) < 1
    with pytest.raises(BackendError, match="--loader torch"):
        loader.require_agreement([Views.plain([found[0]._replace(box=(0, 0, 1500, 1001))])], None)


@needs_dali
def test_dali_serves_a_gpu_only_when_there_is_no_cache():
    devices = torch.device("cuda"), torch.device("cpu")
    found = [choose_loader("auto", device, cached) for device in devices for cached in (False, True)]
    assert found == ["dali", "torch", "torch", "torch"]


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_is_the_same_on_any_number_of_threads(sets, name, monkeypatch):
    def epoch(number, count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        return load(name, (batch.streams for batch in Sampler(4, 7, STRONG, LEVELS).images(*sets, number)), 0.7)

    first, resumed = epoch(5, 1), epoch(5, 3)
    torch.testing.assert_close(first, resumed, rtol=0, atol=0)
    assert not torch.equal(first[0][0], epoch(6, 1)[0][0])


@pytest.mark.parametrize("name", [LOADERS[0], LOADERS[2]])
def test_a_loader_reads_only_a_few_batches_ahead(files, name):
    batches = iter([[Views.plain(files[0])]] * 100)
    next(Loader(LEVELS, DEVICE, name)(batches))
    assert len(list(batches)) >= 94
    assert load(name, []) == []


def test_groups_come_in_order_and_raise_in_turn():
    results = threads.run_groups(((n, [lambda n=n: 6 // n, lambda n=n: n]) for n in (1, 2, 0, 3)), ahead=2)
    assert [next(results), next(results)] == [(1, [6, 1]), (2, [3, 2])]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_file_that_breaks_after_the_check_is_named(files, tmp_path):
    (tmp_path / "a.jpg").write_text("overwritten")
    with pytest.raises(InputError, match=r"a\.jpg is not one of"):
        load("torch", [[Views.plain([files[0][0]._replace(path=str(tmp_path / "a.jpg"))])]])
