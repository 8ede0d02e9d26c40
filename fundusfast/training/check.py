"""`fundusfast check`: what `train` would find in a manifest, all of it, and what the model would see."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fundusfast.data.contact_sheet import draw_sheet
from fundusfast.data.manifest import SPLITS, Manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.problems import Problems
from fundusfast.data.reader import ManifestReader
from fundusfast.errors import InputError, require, require_new
from fundusfast.training.cohort import Cohort
from fundusfast.training.settings import CdCLSettings, DataSettings, OUCoViTSettings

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
        require_new(picture)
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
        from fundusfast.training.preview import preview  # the only part that waits for torch

        draw_sheet(picture, preview(cohort, canvas, pairing and cohort.manifest.has("eye")))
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
