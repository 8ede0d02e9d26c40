"""A manifest: images, each with its patient, eye and labels."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fundusfast.data.preprocessing import Box
from fundusfast.data.problems import Problems
from fundusfast.errors import require

COLUMNS = ("image", "patient", "eye", "visit", "split")
EYES = ("left", "right")
SPLITS = ("train", "val", "test")
EYE_WORDS = {
    **dict.fromkeys(("left", "l", "os", "o.s.", "le", "left eye"), "left"),
    **dict.fromkeys(("right", "r", "od", "o.d.", "re", "right eye"), "right"),
}


class ImageFile(NamedTuple):
    """What a loader needs to know of a file."""

    path: str
    digest: str = ""  # of its bytes: its key in the cache
    box: Box | None = None  # the part to keep, of a file that DALI can decode as it is


@dataclass(frozen=True)
class Manifest:
    """Two tables with a row for each image.

    `rows` has `COLUMNS` as text, with "" where the file has nothing; `path`; and `row`, its number in `source`.
    `inspect_images` adds `digest`, `pixels` and `box`. `labels` holds floats, the continuous columns first, with NaN
    for what was not measured.
    """

    source: Path
    rows: pd.DataFrame
    labels: pd.DataFrame
    continuous: int = 0
    row_per_patient: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: Any) -> "Manifest":
        return replace(self, rows=self.rows[keep], labels=self.labels[keep])

    def split(self, name: str) -> "Manifest":
        return self.where(self.rows["split"] == name)

    def with_column(self, name: str, values: Any) -> "Manifest":
        return replace(self, rows=self.rows.assign(**{name: values}))

    def as_one_patient(self, eyes: Sequence[str]) -> "Manifest":
        return replace(self, rows=self.rows.assign(eye=eyes, row=1), row_per_patient=True)

    def has(self, column: str) -> bool:
        return bool((self.rows[column].to_numpy() != "").any())

    def of_patients_with(self, digests: Collection[str]) -> pd.Series:
        """Which rows show one of these files or pictures, or a patient who has one."""
        shown, patient = self.rows[["digest", "pixels"]].isin({*digests} - {""}).any(axis=1), self.rows["patient"]
        return shown | patient.isin(patient[shown & (patient != "")])

    def report(self, problems: Problems, bad: Any, describe: Callable[[pd.Series], str], fatal: bool = True) -> None:
        """Notes a problem with some of `rows`. `describe` is given one of them."""
        rows = self.rows[bad]
        problems.add(self.source, rows["row"], lambda i: describe(rows.iloc[i]), fatal)

    @property
    def files(self) -> list[ImageFile]:
        known = [self.rows[name].tolist() for name in ImageFile._fields if name in self.rows]
        return list(map(ImageFile, *known))

    @property
    def eyes(self) -> np.ndarray:
        """0 for left, 1 for right."""
        return (self.rows["eye"].to_numpy() == "right").astype(np.int64)


def check_label_names(labels: Sequence[str]) -> None:
    names = [name.casefold() for name in labels]
    require(len(set(names)) == len(names), f"a label is named twice in {labels}")
    require(not {*names} & {*COLUMNS}, f"a label cannot be called any of {', '.join(COLUMNS)}")


def manifest_of_images(paths: Sequence[str | Path], eye: str | None) -> Manifest:
    """A manifest, without patients or labels, for files given one by one."""
    word = EYE_WORDS.get(eye.casefold()) if eye else ""
    require(word is not None, f"eye must be left or right, not {eye!r}")
    names, numbers = [str(path) for path in paths], np.arange(len(paths)) + 1
    rows = pd.DataFrame({**dict.fromkeys(COLUMNS, ""), "image": names, "eye": word, "path": names, "row": numbers})
    return Manifest(Path(), rows, pd.DataFrame(index=rows.index))
