import errno
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fundusfast.data import cache as caching
from fundusfast.data import inspection, torch_loader
from fundusfast.data.augmentation import Views
from fundusfast.data.cache import open_cache
from fundusfast.data.images import read_image
from fundusfast.data.loader import Loader
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.problems import Problems
from fundusfast.data.reader import read_manifest
from fundusfast.data.synthetic import draw_diseases

CANVAS = Preprocessing(40, 50, (0.5,) * 3, (0.2,) * 3)


@pytest.fixture
def manifest(tmp_path):
    return read_manifest(draw_diseases(tmp_path / "set", 3, wide=True))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


def fill(manifest, root, preprocessing=CANVAS):
    cache, problems = open_cache(root, preprocessing), Problems()
    files = inspection.inspect_images(manifest, preprocessing, problems, cache).files
    assert problems.found == []
    return cache, files


def entries(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def assert_right(cache, files, preprocessing=CANVAS):
    found, expected = (
        list(Loader(preprocessing, torch.device("cpu"), cache=which)([[Views.plain(files)]])) for which in (cache, None)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_file_is_decoded_once_for_all_epochs_and_runs(manifest, root, monkeypatch):
    cache, files = fill(manifest, root)
    assert cache.whole
    assert_right(cache, files)
    monkeypatch.delattr(inspection, "decode")
    monkeypatch.delattr(torch_loader, "read_image")
    cache, again = fill(manifest, root, replace(CANVAS, mean=(0, 0, 0)))
    assert again == files
    assert len(next(Loader(CANVAS, torch.device("cpu"), cache=cache)([[Views.plain(files)]]))[0]) == 6


def test_a_changed_file_is_never_stale_whatever_its_size_and_time(manifest, root):
    paths = [Path(file.path) for file in manifest.files[:2]]
    first, second = (path.read_bytes().ljust(20_000, b"\0") for path in paths)
    for content in (first, second):
        paths[0].write_bytes(content)
        os.utime(paths[0], (1, 1))
        cache, files = fill(manifest, root)
        canvas = np.empty(CANVAS.shape, np.uint8)
        assert cache.read_into(files[0].digest, canvas)
        np.testing.assert_array_equal(canvas, read_image(files[0].path, CANVAS))


@pytest.mark.parametrize("change", [{"height": 50, "width": 40}, {"crop_margins": False}, {"prescale": False}])
def test_another_preprocessing_has_its_own_entries(manifest, root, change):
    fill(manifest, root)
    assert_right(*fill(manifest, root, replace(CANVAS, **change)), replace(CANVAS, **change))
    assert len(entries(root)) == 12


def test_damaged_entries_are_mended_and_a_killed_runs_leftovers_removed(manifest, root):
    cache, _ = fill(manifest, root)
    whole = {path: path.read_bytes() for path in entries(root)}
    damages = (
        lambda b: b"",
        lambda b: b[:3000],
        lambda b: b[:-3],
        lambda b: bytes(4096) + b[4096:],
        lambda b: bytes(len(b)),
    )
    for damage, (path, content) in zip(damages, whole.items(), strict=False):
        path.write_bytes(damage(content))
    for name in ("old", "another-runs"):
        (cache.folder / "partial" / name).touch()
    os.utime(cache.folder / "partial" / "old", (1, 1))
    fill(manifest, root)
    assert {path: path.read_bytes() for path in entries(root)} == whole | {cache.folder / "partial/another-runs": b""}


def test_runs_can_share_it_and_outlive_it(manifest, root):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: fill(manifest, root), range(4)))
    assert len(entries(root)) == 6
    assert all(cache.whole for cache, _ in runs)
    assert_right(*runs[0])
    shutil.rmtree(root)
    assert_right(*runs[1])


def test_only_its_owner_can_read_it(manifest, root):
    before = os.umask(0)
    try:
        open_cache(root, CANVAS).folder.chmod(0o755)
        fill(manifest, root)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in root.rglob("*")} == {0o700, 0o600}


def test_a_place_that_is_not_private_or_not_a_folder_is_not_used(root, tmp_path):
    folder = open_cache(root, CANVAS).folder
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert open_cache(root, CANVAS) is None
    (tmp_path / "file").touch()
    assert open_cache(tmp_path / "file", CANVAS) is None


def test_with_no_room_nothing_is_written(manifest, root, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=caching.RESERVE + 2 * 40 * 50 * 3 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cache, files = fill(manifest, root)
    assert (cache.whole, entries(root)) == (False, [])
    assert_right(cache, files)


def test_a_disk_that_fills_up_stops_the_cache_and_not_the_run(manifest, root, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    cache, files = fill(manifest, root)
    assert (cache.whole, entries(root)) == (False, [])
    assert_right(cache, files)


def test_pixels_are_not_kept_in_memory(manifest, root, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    large = replace(CANVAS, height=512, width=512)
    rows = manifest.rows.iloc[np.arange(120) % 6].reset_index(drop=True)
    tracemalloc.start()
    cache, files = fill(replace(manifest, rows=rows, labels=rows[[]]), root, large)
    for _ in Loader(large, torch.device("cpu"), cache=cache)([Views.plain([file])] for file in files):
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 512 * 512 * 3
