"""`fundusfast check`: what `train` would find in a manifest, all of it, and what the model would see."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fundusfast.data.augmentation import Views
from fundusfast.data.contact_sheet import Strip, draw_sheet
from fundusfast.data.loader import Loader
from fundusfast.data.manifest import SPLITS, Manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.problems import Problems
from fundusfast.data.reader import ManifestReader
from fundusfast.errors import InputError, require
from fundusfast.training.cohort import Cohort
from fundusfast.training.settings import CdCLSettings, DataSettings, OUCoViTSettings

_SHOWN = 8  # images in a strip
_VIT_SIZE = 224, 224  # that of OU-CoViT's default backbone


@dataclass(frozen=True)
class Report:
    problems: Problems
    counts: pd.DataFrame  # text: a column for each split; a row for images, patients and each label
    notes: list[str]
    drawn: bool


def check(
    manifest: Path,
    labels: Sequence[str] = (),
    continuous: Sequence[str] = (),
    binary: Sequence[str] = (),
    picture: Path | None = None,
    table_only: bool = False,
    **options: Any,
) -> Report:
    """`labels` are CdCL's, and `continuous` and `binary` OU-CoViT's. With none named, they are guessed.

    `options` are fields of `DataSettings`; those left out take the method's defaults.
    """
    if picture is not None:
        require(not picture.exists(), f"{picture} already exists; choose another file")
        require(picture.parent.is_dir(), f"the folder of {picture} does not exist")
    mixing, named = options.get("source") is not None, [*continuous, *binary, *labels]
    require(not mixing or bool(labels or binary), "`--source` needs `--labels`")
    problems, notes, binary = Problems(), [], [*binary, *labels]
    reader = ManifestReader(manifest, options.get("layout", DataSettings.layout), named or None, problems)
    pairing = not labels and not mixing and reader.has("eye") and reader.has("patient")
    if not named:
        continuous, binary = reader.guess_labels()
        notes.append("No labels were named, so those above are guesses. Name yours, as for `train`, to check them.")
    elif not (pairing or labels or mixing):
        notes.append("OU-CoViT needs a patient and an eye for each image, so this is what CdCL would see.")
    images = reader.read(continuous, binary, ("patient", "eye") if pairing and named else (), sure=bool(named))

    method = OUCoViTSettings if pairing else CdCLSettings
    defaults = {name: getattr(method, name) for name in ("image_size", "rotation", "flip", "crop", "jitter")}
    settings = DataSettings(manifest=manifest, **defaults | options)
    cohort = Cohort(settings, images, problems)
    canvas = Preprocessing(*(settings.image_size or _VIT_SIZE), (0, 0, 0), (1 / 255,) * 3, settings.crop_margins)
    listed = cohort.manifest
    if not table_only:
        cohort.inspect(canvas, settings.cache)
    if cohort.dealt:
        notes.append(
            f"There is no split column, so patients were dealt 6:2:2 with `--split-seed {settings.split_seed}`."
        )
    if not problems.count(fatal=True):
        try:
            cohort.require_learnable()
        except InputError as error:
            notes.append(f"`train` would stop, as {error}")
    drawn = not table_only and len(cohort.manifest) > 0
    if drawn and picture is not None:
        draw_sheet(picture, _strips(cohort, canvas, pairing and cohort.manifest.has("eye")))
    counts = _counts(listed if problems.count(fatal=True) else cohort.manifest)
    return Report(problems, counts, notes, drawn and picture is not None)


def _counts(manifest: Manifest) -> pd.DataFrame:
    parts = {name: part for name in SPLITS if len(part := manifest.split(name))} | {"all": manifest}

    def cells(part: Manifest) -> list[str]:
        patients = part.rows["patient"]
        found = [f"{len(part):,}", f"{patients[patients != ''].nunique():,}"]
        for i, (_, values) in enumerate(part.labels.items()):
            if i >= part.continuous:
                found.append(f"{int(values.sum()):,} of {values.count():,}")
            else:
                spread = f": {values.min():.6g} to {values.max():.6g}, mean {values.mean():.4g}"
                found.append(f"{values.count():,}" + (spread if values.count() else ""))
        return found

    return pd.DataFrame({name: cells(part) for name, part in parts.items()}, ["images", "patients", *manifest.labels])


def _strips(cohort: Cohort, canvas: Preprocessing, pairing: bool) -> list[Strip]:
    """The first images of the first epoch, from the loader that training uses."""
    shown = cohort.manifest.where(cohort.manifest.rows["eye"] != "") if pairing else cohort.manifest
    train = shown.split("train") or shown
    source, sampler = cohort.source or None, cohort.sampler(_SHOWN, canvas)
    batch = next(iter(sampler.pairs(train, 0) if pairing else sampler.images(train, source, 0)))
    loader = Loader(canvas, torch.device("cpu"), cache=cohort.cache)
    mixup = None if source is None else CdCLSettings.mixup

    def pictures(streams: Sequence[Views], mixup: float | None) -> list[np.ndarray]:
        return [t.permute(0, 2, 3, 1).round().byte().numpy() for t in next(loader([streams], mixup))]

    plain, seen = pictures([Views.plain(views.files) for views in batch.streams], None), pictures(batch.streams, mixup)
    names = ["Left eyes", "Right eyes"] if pairing else ["Images", "Source images"]
    strips = []
    for i, views in enumerate(batch.streams):
        captions = _captions(source if i and source else train, views)
        mixed = i and mixup is not None
        title = (
            f"Mixups in training: {mixup} of a target, the rest a source image" if mixed else f"{names[i]} in training"
        )
        strips.append(Strip(f"{names[i]}, preprocessed to {canvas.height} x {canvas.width}", plain[i], captions))
        strips.append(Strip(title, seen[i], [""] * len(captions)))
    return strips


def _captions(manifest: Manifest, views: Views) -> list[str]:
    """A row number and labels, but no name."""
    captions = []
    for file in views.files:
        at = (manifest.rows["path"] == file.path).argmax()
        row, labels = manifest.rows.iloc[at], list(manifest.labels.iloc[at].items())
        measured = [f"{name} {value:.4g}" for name, value in labels[: manifest.continuous] if not np.isnan(value)]
        positive = [str(name) for name, value in labels[manifest.continuous :] if value == 1]
        captions.append(", ".join(filter(None, [f"row {row['row']}", row["eye"], *measured, *positive])))
    return captions
