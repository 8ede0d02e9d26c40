"""What goes by patient: the splits, leaks between them, and the pairing of eyes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fundusfast.data.manifest import EYES, SPLITS, Manifest
from fundusfast.data.problems import Problems

_DEAL = np.array(["train", "val", "train", "test", "train"])  # 6:2:2
FOLDS = len(_DEAL)


def with_splits(manifest: Manifest, binary: Sequence[str], seed: int, fold: int = 0) -> Manifest:
    """Deals the patients 6:2:2, stratified on the binary labels. Over the folds, each is tested once."""
    # Patients are sorted first, so the order of the rows does not matter; then shuffled within strata, and dealt.
    patients, _ = pd.factorize(manifest.rows["patient"], sort=True)
    strata = manifest.labels[list(binary)].eq(1).groupby(patients).any()
    rarest_last = strata[strata.sum().sort_values(ascending=False, kind="stable").index]
    order = np.lexsort([np.random.default_rng(seed).random(len(strata)), *(~rarest_last.to_numpy(bool)).T])
    return manifest.with_column("split", np.resize(np.roll(_DEAL, fold), len(order))[order.argsort()][patients])


def with_copies_together(manifest: Manifest) -> Manifest:
    """Patients who share a picture, even through others, all move to the split of the one whose name sorts first."""
    rows = manifest.rows
    seen = (rows["pixels"] != "").to_numpy()
    patients, names = pd.factorize(rows["patient"], sort=True)
    pictures = len(names) + pd.factorize(rows["pixels"])[0]
    links = coo_array((np.ones(seen.sum()), (patients[seen], pictures[seen])), (len(names) + len(rows),) * 2)
    groups = connected_components(links, directed=False)[1][patients]
    order = patients.argsort(kind="stable")
    return manifest.with_column("split", rows["split"].iloc[order].groupby(groups[order]).transform("first"))


def check_patients(manifest: Manifest, problems: Problems) -> None:
    """A patient in two splits is an error. An eye given twice in a visit, or a name in two cases, is a warning."""
    known = manifest.where(manifest.rows["patient"] != "")
    strays = _beside_first(known.where(known.rows["split"].isin(SPLITS)), ["patient"], "split")
    strays.report(
        problems,
        ~strays.rows["row"].duplicated(),
        lambda row: (
            f"patient {row['patient']!r} is in {row['split']} here and in {row['first_split']} in row "
            f"{row['first_row']}. Keep each patient in one split, or drop the split column"
        ),
    )
    folded = known.with_column("folded", [name.casefold() for name in known.rows["patient"].tolist()])
    alike = _beside_first(folded, ["folded"], "patient")
    alike.report(
        problems,
        ~alike.rows["patient"].duplicated(),
        lambda row: (
            f"patient {row['patient']!r} differs only in case from that of row {row['first_row']}, "
            "and counts as another person"
        ),
        fatal=False,
    )
    again = _beside_first(known.where(known.rows["eye"].isin(EYES)), ["patient", "visit", "eye"], "row")
    advice = "Both are used" + ("" if manifest.has("visit") else "; a visit column would tell visits apart")
    again.report(
        problems,
        ~again.rows["row"].duplicated(),
        lambda row: (
            f"the {row['eye']} eye of patient {row['patient']!r} is given twice, here and in row "
            f"{row['first_row']}. {advice}"
        ),
        fatal=False,
    )


def check_copies(manifest: Manifest, problems: Problems) -> None:
    """One picture in two splits is an error, and twice in one split a warning."""
    copies = _beside_first(manifest.where(manifest.rows["pixels"] != ""), ["pixels"], "path")
    rows = copies.rows
    leak = (rows["split"] != rows["first_split"]) & rows[["split", "first_split"]].isin(SPLITS).all(axis=1)

    def copy(row: pd.Series) -> str:
        return f"{row['image']} is identical to {row['first_image']} in row {row['first_row']}"

    def leaked(row: pd.Series) -> str:
        return f"{copy(row)}, but they are in two splits, {row['split']} and {row['first_split']}. Remove one"

    copies.report(problems, leak, leaked)
    copies.report(problems, ~leak, copy, fatal=False)


def _beside_first(manifest: Manifest, keys: list[str], differing: str) -> Manifest:
    """The images that differ in a column from the first with their keys, with that one's columns as `first_*`."""
    rows = manifest.rows
    group = rows.groupby(keys, sort=False).ngroup().to_numpy()
    first = np.unique(group, return_index=True)[1][group]
    values = rows[differing].to_numpy()
    found = manifest.where(differs := values != values[first])
    for name in ("row", "image", "split"):
        found = found.with_column(f"first_{name}", rows[name].to_numpy()[first[differs]])
    return found


def pair_eyes(manifest: Manifest) -> np.ndarray:
    """(pairs, 2) positions of a left and a right image, −1 where an eye has none. Each image appears once.

    The two images of one row go together. Otherwise, within a patient's visit, the n-th image of the left eye goes
    with the n-th of the right, and an image with no patient stays alone.
    """
    rows = manifest.rows
    if manifest.row_per_patient or not manifest.has("patient"):
        pair = pd.factorize(rows["row"])[0]
    else:
        nth = rows.groupby(["patient", "visit", "eye"], sort=False).cumcount().where(rows["patient"] != "", rows["row"])
        pair = rows.groupby(["patient", "visit", nth]).ngroup().to_numpy()
    pairs = np.full((pair.max(initial=-1) + 1, 2), -1)
    pairs[pair, manifest.eyes] = np.arange(len(rows))
    return pairs


def by_pair(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(images, L) -> (pairs, 2L): the left eye's values, then the right's; NaN for an absent eye."""
    return np.where(pairs[:, :, None] < 0, np.nan, values[pairs]).reshape(len(pairs), 2 * values.shape[1])


def paired(values: np.ndarray, pairs: np.ndarray, continuous: int) -> list[np.ndarray]:
    """Per-image values -> their continuous and binary parts, a row per pair of eyes."""
    return [by_pair(part, pairs) for part in np.hsplit(values, [continuous])]


def by_image(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The inverse of `by_pair`."""
    present = pairs >= 0
    return values.reshape(len(pairs), 2, values.shape[1] // 2)[present][pairs[present].argsort()]
