"""What `check` draws: the first images that a model would train on."""

from collections.abc import Sequence

import numpy as np
import torch

from fundusfast.data.augmentation import Views
from fundusfast.data.contact_sheet import Strip
from fundusfast.data.loader import Loader
from fundusfast.data.manifest import Manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.training.cohort import Cohort
from fundusfast.training.settings import CdCLSettings

_SHOWN = 8  # images in a strip


def preview(cohort: Cohort, canvas: Preprocessing, pairing: bool) -> list[Strip]:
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
