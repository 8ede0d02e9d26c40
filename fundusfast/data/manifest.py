"""Manifests: a row per image, with its patient, eye and labels."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fundusfast.data.table import read_table
from fundusfast.errors import InputError, require

COLUMNS = ("image", "patient", "eye", "visit", "split")
EYES = ("left", "right")
_EYE_WORDS = {"left": "left", "l": "left", "os": "left", "right": "right", "r": "right", "od": "right"}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BINARY_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_NOT_MEASURED = ("", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Manifest:
    """Two tables over the same images, indexed by their row numbers in `source`.

    `rows` holds text: `COLUMNS`, with "" where the file has nothing, and `path`. `labels` holds floats,
    the continuous columns first, with NaN for what was not measured.
    """

    source: Path
    rows: pd.DataFrame
    labels: pd.DataFrame

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: Any) -> "Manifest":
        return replace(self, rows=self.rows[keep], labels=self.labels[keep])

    def split(self, name: str) -> "Manifest":
        return self.where(self.rows["split"] == name)

    def with_column(self, name: str, values: Any) -> "Manifest":
        return replace(self, rows=self.rows.assign(**{name: values}))

    def has(self, column: str) -> bool:
        return bool((self.rows[column] != "").any())

    def of_patients_with(self, digests: Collection[str]) -> pd.Series:
        """Which rows show one of these files, or a patient who has one. Needs `check_images` first."""
        shown, patient = self.rows["digest"].isin(digests), self.rows["patient"]
        return shown | patient.isin(patient[shown & (patient != "")])

    @property
    def paths(self) -> list[str]:
        return self.rows["path"].tolist()

    @property
    def eyes(self) -> np.ndarray:
        """0 for left, 1 for right."""
        return (self.rows["eye"] == "right").to_numpy().astype(np.int64)


def read_manifest(
    path: str | Path, continuous: Sequence[str] = (), binary: Sequence[str] = (), needs: Collection[str] = ()
) -> Manifest:
    """Reads and validates a manifest. `needs` names the columns, beside `image`, that every row must fill."""
    path = Path(path)
    names = [name.casefold() for name in (*continuous, *binary)]
    require(len(set(names)) == len(names), f"a label is named twice in {[*continuous, *binary]}")
    require(not {*names} & {*COLUMNS}, f"a label cannot be called any of {', '.join(COLUMNS)}")
    table, separator = read_table(path)
    cells = _Cells(path, table)

    rows = pd.DataFrame({name: cells.column(name, name == "image" or name in needs) for name in COLUMNS})
    for name in COLUMNS:
        if name == "image" or name in needs or (name == "split" and (rows[name] != "").any()):
            cells.refuse(rows[name] == "", rows[name], "is empty")
    rows["eye"] = cells.translate(rows["eye"], _EYE_WORDS, "left, right, L, R, OS or OD")
    rows["split"] = cells.translate(rows["split"], _SPLIT_WORDS, "train, val or test")
    folder = path.absolute().parent
    rows["path"] = [os.path.normpath(folder / image.replace("\\", "/")) for image in rows["image"]]
    cells.refuse(rows["path"].duplicated(), rows["image"], "is listed in an earlier row too")

    labels = {name: cells.numbers(name, decimal_comma=separator == ";") for name in continuous}
    labels |= {name: cells.classes(name) for name in binary}
    return Manifest(path, rows, pd.DataFrame(labels, index=rows.index, dtype=float))


def manifest_of_images(paths: Sequence[Path], eye: str | None) -> Manifest:
    """A manifest, without patients or labels, for files given one by one."""
    word = _EYE_WORDS.get(eye.casefold()) if eye else ""
    require(word is not None, f"eye must be left or right, not {eye!r}")
    names = [str(path) for path in paths]
    rows = pd.DataFrame({**dict.fromkeys(COLUMNS, ""), "image": names, "eye": word, "path": names})
    return Manifest(Path(), rows, pd.DataFrame(index=rows.index))


@dataclass(frozen=True)
class _Cells:
    """Turns columns of text into values, or into an error that names the row."""

    path: Path
    table: pd.DataFrame

    def column(self, name: str, needed: bool = True) -> pd.Series:
        found = [header for header in self.table.columns if header == name]
        found = found or [header for header in self.table.columns if header.casefold() == name.casefold()]
        require(len(found) < 2, f"{self.path} has more than one column called {name!r}")
        if not found and needed:
            raise InputError(f"{self.path} has no column {name!r}; its first row is {list(self.table.columns)[:30]}")
        return self.table[found[0]] if found else pd.Series("", self.table.index, dtype=str, name=name)

    def refuse(self, bad: pd.Series, column: pd.Series, reason: str) -> None:
        if bad.any():
            row, others = bad.idxmax(), int(bad.sum()) - 1
            cell = f" {column[row]!r}" if column[row] else ""
            more = f" (and {others} more rows)" if others else ""
            raise InputError(f"{self.path}, row {row}: {column.name}{cell} {reason}{more}")

    def translate(self, column: pd.Series, words: Mapping[str, str], allowed: str) -> pd.Series:
        values = column.str.casefold().map({"": "", **words})
        self.refuse(values.isna(), column, f"is not {allowed}")
        return values

    def numbers(self, name: str, decimal_comma: bool) -> pd.Series:
        text = column = self.column(name)
        if decimal_comma and column.str.contains(",", regex=False).any():
            self.refuse(column.str.contains(".", regex=False), column, "has a point, in a column of decimal commas")
            text = column.str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").astype(float)
        self.refuse(~np.isfinite(values) & ~column.str.casefold().isin(_NOT_MEASURED), column, "is not a number")
        return values

    def classes(self, name: str) -> pd.Series:
        column = self.column(name)
        text = column.str.casefold()
        values = pd.to_numeric(text.replace(_BINARY_WORDS).str.replace(",", "."), errors="coerce").astype(float)
        self.refuse(~values.isin([0, 1]) & ~text.isin(_NOT_MEASURED), column, "is not 0/1, yes/no or true/false")
        return values
