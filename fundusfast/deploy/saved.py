"""`evaluate` and `predict` from a run folder."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from fundusfast.data.formats import SUFFIXES
from fundusfast.data.inspection import check_images
from fundusfast.data.layout import PLAIN, Layout
from fundusfast.data.loader import Loader, choose_loader
from fundusfast.data.manifest import manifest_of_images
from fundusfast.data.reader import ManifestReader, read_manifest
from fundusfast.diagnostics.machine import choose_device
from fundusfast.errors import require
from fundusfast.evaluation import predictions
from fundusfast.evaluation.bootstrap import full_metrics
from fundusfast.evaluation.joint import LEVEL, joint_columns
from fundusfast.evaluation.metrics import Metrics, Scored
from fundusfast.models import OUCoViT
from fundusfast.training import run_folder
from fundusfast.training.config import RunConfig, read_config

logger = logging.getLogger("fundusfast")


def evaluate(
    run: Path,
    manifest: Path,
    split: str = "held-out",
    batch_size: int = 16,
    device: str = "auto",
    loader: str = "auto",
    layout: Layout = PLAIN,
) -> Metrics:
    """Metrics on a split of the manifest, or on "all" of it.

    "held-out" is the test split, or every row if there are no splits, less the patients with an image that the
    run trained or validated on.
    """
    config = read_config(run)
    images = read_manifest(manifest, config.continuous, config.binary, _needs(config), layout)
    if split != "all" and (split != "held-out" or images.has("split")):
        name = "test" if split == "held-out" else split
        images = images.split(name)
        require(len(images) > 0, f"{manifest} has no images in a {name} split; `--split all` scores every row")
    images = check_images(images, config.preprocessing)
    if split == "held-out":
        seen = images.of_patients_with(run_folder.digests_seen(run))
        require(not seen.all(), f"{run} has seen every patient in {manifest}; `--split all` scores them anyway")
        if seen.any():
            logger.info("Left out %d images of patients that the run trained or validated on", seen.sum())
        images = images.where(~seen)
    model, images_in = _open(run, batch_size, device, loader)
    scored = Scored(images, predictions.predict(model, images, images_in, batch_size), config.thresholds)
    return full_metrics(scored, config.joint)[0]


def predict(
    run: Path,
    inputs: Sequence[Path],
    out: Path,
    eye: str | None = None,
    batch_size: int = 16,
    device: str = "auto",
    loader: str = "auto",
    level: float = LEVEL,
    given: Sequence[str] = (),
    layout: Layout = PLAIN,
    saliency: bool = False,
) -> int:
    """Writes a row for each image of a manifest, or of files and folders, and returns their number.

    A run with a copula adds intervals at `level`, and each binary label's chance in either eye and in both. All its
    predictions are then conditioned on the manifest's values of the labels named in `given`. With `saliency`, a folder
    beside `out` gets an overlay for each image, and a column names it.
    """
    config = read_config(run)
    require(0 < level < 1, f"level must be between 0 and 1, not {level}")
    require(bool(config.joint) or not given, f"`--given` needs an OU-CoViT run with a copula, and {run} has none")
    spelling = {name.casefold(): name for name in config.labels}
    for name in given:
        require(name.casefold() in spelling, f"`--given` names {name!r}; the run's labels are {config.labels}")
    given = list({spelling[name.casefold()] for name in given})
    require(not out.exists(), f"{out} already exists; choose another file")
    overlays = out.with_name(f"{out.stem}-saliency")
    require(not (saliency and overlays.exists()), f"{overlays} already exists; choose another `--out`")
    require(out.parent.is_dir(), f"the folder of {out} does not exist")
    if len(inputs) == 1 and inputs[0].suffix.lower() not in SUFFIXES and not inputs[0].is_dir():
        require(eye is None, "`--eye` is for image files; a manifest gives the eye in its own column")
        continuous, binary = ([name for name in names if name in given] for names in (config.continuous, config.binary))
        needs = _needs(config) + (("patient",) if given else ())
        images = ManifestReader(inputs[0], layout, config.labels).settled(continuous, binary, needs)
    else:
        require(layout == PLAIN, "`--column`, `--images`, `--sheet` and `--encoding` are for a manifest")
        require(not given, "`--given` needs a manifest that holds the measurements")
        require(bool(eye) or not _needs(config), "OU-CoViT needs each image's eye: give `--eye`, or a manifest")
        images = manifest_of_images([file for path in inputs for file in _image_files(path)], eye)
    images, (model, images_in) = check_images(images, config.preprocessing), _open(run, batch_size, device, loader)
    outputs = predictions.predict(model, images, images_in, batch_size)
    columns = predictions.point_columns(outputs, config.labels, len(config.continuous))
    extras: dict[str, np.ndarray] = {}
    if saliency:
        from fundusfast.evaluation.saliency import write_overlays

        overlays.mkdir(0o700)
        extras["saliency"] = np.char.add(
            f"{overlays.name}/", write_overlays(overlays, model, images, images_in, columns)
        )
    if config.joint:
        found = joint_columns(images, outputs, config.continuous, config.binary, config.joint, level, given)
        columns |= {label: values for (label, part), values in found.items() if not part}
        extras = {f"{label}_{part}": values for (label, part), values in found.items() if part} | extras
    for name, values in extras.items():
        while name in columns:  # one of the user's labels has that name
            name += "_"
        columns[name] = values
    predictions.write_predictions(out, images, columns)
    return len(images)


def _needs(config: RunConfig) -> tuple[str, ...]:
    return ("eye",) if config.method != "cdcl" else ()


def _image_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # macOS leaves a hidden "._" companion beside each file that it copies to another file system.
    files = sorted(f for f in path.rglob("*") if f.suffix.lower() in SUFFIXES and not f.name.startswith("."))
    require(bool(files), f"{path} holds no image that ends in {', '.join(SUFFIXES)}")
    return files


def _open(run: Path, batch_size: int, device: str, loader: str) -> tuple[nn.Module, Loader]:
    require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}")
    where = choose_device(device)
    model = run_folder.load(run, where)
    # Each file is read once, so by default it takes the very path that fills the training cache.
    images_in = Loader(model.config.preprocessing, where, choose_loader("torch" if loader == "auto" else loader, where))
    return model.merged() if isinstance(model, OUCoViT) else model, images_in
