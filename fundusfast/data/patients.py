"""What goes by patient: the splits, and the pairing of eyes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fundusfast.data.manifest import Manifest
from fundusfast.errors import InputError

_DEAL = np.array(["train", "val", "train", "test", "train"])  # 6:2:2


def with_splits(manifest: Manifest, binary: Sequence[str], seed: int) -> Manifest:
    """Checks the manifest's own splits, or makes them: by patient, stratified on the binary labels."""
    rows = manifest.rows
    if manifest.has("split"):
        known = rows[rows["patient"] != ""]
        strays = known[known["split"] != known.groupby("patient")["split"].transform("first")]
        if len(strays):
            row, stray = strays.index[0], strays.iloc[0]
            raise InputError(
                f"{manifest.source}, row {row}: patient {stray['patient']!r} is in {stray['split']} here and in "
                "another split above. Keep each patient in one split, or drop the split column"
            )
        return manifest
    if (rows["patient"] == "").any():
        where = f"row {(rows['patient'] == '').idxmax()} has none" if manifest.has("patient") else "it has neither"
        raise InputError(f"{manifest.source} needs a split column, or a patient on every row to split by; {where}")

    # Patients are sorted first, so the order of the rows does not matter; then shuffled within strata, and dealt.
    strata = manifest.labels[list(binary)].eq(1).groupby(rows["patient"]).any()
    rarest_last = strata[strata.sum().sort_values(ascending=False, kind="stable").index]
    order = np.lexsort([np.random.default_rng(seed).random(len(strata)), *(~rarest_last.to_numpy(bool)).T])
    splits = pd.Series(np.resize(_DEAL, len(order)), strata.index[order])
    return manifest.with_column("split", rows["patient"].map(splits))


def pair_eyes(manifest: Manifest) -> np.ndarray:
    """(pairs, 2) positions of a left and a right image, −1 where an eye has none. Each image appears once.

    Within a patient's visit, the n-th image of the left eye goes with the n-th of the right. An image with no
    patient stays alone.
    """
    rows = manifest.rows
    nth = rows.groupby(["patient", "visit", "eye"]).cumcount().where(rows["patient"] != "", np.arange(len(rows)))
    pair = rows.groupby(["patient", "visit", nth]).ngroup().to_numpy()
    pairs = np.full((pair.max(initial=-1) + 1, 2), -1)
    pairs[pair, manifest.eyes] = np.arange(len(rows))
    return pairs


def by_pair(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(images, L) -> (pairs, 2L): the left eye's values, then the right's; NaN for an absent eye."""
    return np.where(pairs[:, :, None] < 0, np.nan, values[pairs]).reshape(len(pairs), 2 * values.shape[1])


def by_image(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The inverse of `by_pair`."""
    present = pairs >= 0
    return values.reshape(len(pairs), 2, values.shape[1] // 2)[present][pairs[present].argsort()]
