"""Reads a user's table as a manifest."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from fundusfast.data.cells import NOT_KNOWN, Cells
from fundusfast.data.layout import PLAIN, Layout, plain, terms_of
from fundusfast.data.manifest import COLUMNS, EYE_WORDS, EYES, Manifest, check_label_names
from fundusfast.data.problems import Problems
from fundusfast.data.table import read_table
from fundusfast.errors import require

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Sides = tuple[str, str]  # where a column is, for the left eye and for the right


def read_manifest(
    path: str | Path,
    continuous: Sequence[str] = (),
    binary: Sequence[str] = (),
    needs: Collection[str] = (),
    layout: Layout = PLAIN,
) -> Manifest:
    """Reads and validates a manifest. `needs` names the columns, beside `image`, that every row must fill."""
    return ManifestReader(path, layout, [*continuous, *binary]).settled(continuous, binary, needs)


class ManifestReader:
    """A table that cannot be laid out raises at once. Faults of single rows go to `problems`.

    `labels` are the names, beside `COLUMNS`, that the layout may use; None allows any.
    """

    def __init__(
        self, path: str | Path, layout: Layout, labels: Sequence[str] | None, problems: Problems | None = None
    ) -> None:
        check_label_names(labels or ())
        self.layout, self.places = layout, _places(layout, labels)
        wheres = [where for name in (*COLUMNS, *self.places, *(labels or ())) for where in self._sides(name)]
        headers = {*wheres, *(term.header for where in wheres for term in terms_of(where))}
        self.problems = Problems() if problems is None else problems
        self.cells = Cells(read_table(Path(path), headers, layout), self.problems)
        self.row_per_patient = len({*self._sides("image")}) == 2
        require(not self.row_per_patient or not self._given("eye"), "with image.left and image.right, give no eye")

    def settled(self, continuous: Sequence[str], binary: Sequence[str], needs: Collection[str]) -> Manifest:
        manifest = self.read(continuous, binary, needs)
        self.problems.settle()
        return manifest

    def has(self, name: str) -> bool:
        """Whether the table gives one of `COLUMNS`."""
        by_side = name == "eye" and any(left != right for left, right in self.places.values())
        return by_side or self._given(name) or self.cells.has(name)

    def guess_labels(self) -> tuple[list[str], list[str]]:
        """The columns that look continuous, and those that look binary."""
        taken = [where for name in (*COLUMNS, *self.places) for where in self._sides(name)]
        used = {plain(term.header) for where in taken for term in self.cells.terms(where)} | {*map(plain, self.places)}
        headers = self.cells.table.cells.columns
        names = [name for name in self.places if plain(name) not in COLUMNS]
        self.cells.require(where for name in names for where in self._sides(name))
        names += [name for name in headers[~headers.duplicated(keep=False)] if name and plain(name) not in used]
        kinds = {name: self.cells.kind(self._sides(name)[0]) for name in names}
        return [n for n in names if kinds[n] == "continuous"], [n for n in names if kinds[n] == "binary"]

    def read(
        self, continuous: Sequence[str], binary: Sequence[str], needs: Collection[str] = (), sure: bool = True
    ) -> Manifest:
        """Unless `sure` that these columns are labels, a bad value in one is only a warning."""
        cells, index = self.cells, self.cells.table.cells.index
        names = [name for name in COLUMNS if name != "eye" and (name == "image" or name in needs or self.has(name))]
        cells.require(where for name in (*names, *continuous, *binary) for where in self._sides(name))
        text = {name: self._text(name, name in needs) for name in names}
        # `at` is each image's position in the table, and `right` says which side's columns it takes.
        if self.row_per_patient:
            at, side = np.nonzero(np.column_stack([column != "" for column in text["image"]]))
            eye, right = np.array(EYES, object)[side], side == 1
        else:
            at = np.flatnonzero(text["image"][0] != "")
            eye = self._eyes("eye" in needs, [*continuous, *binary]).to_numpy(object)[at]
            right = eye == "right"

        def per_image(sides: Sequence[pd.Series]) -> np.ndarray:
            return np.where(right, sides[1].to_numpy()[at], sides[0].to_numpy()[at])

        rows = pd.DataFrame({**dict.fromkeys(COLUMNS, ""), **{name: per_image(text[name]) for name in names}})
        rows = rows.assign(eye=eye, path=self._paths(rows["image"]), row=index[at])
        labels: dict[str, np.ndarray] = {}
        values = cells if sure else replace(cells, fatal=False)
        for group, read in ((continuous, values.numbers), (binary, values.classes)):
            labels |= {name: per_image(_both(read, self._sides(name))) for name in group}
        table = pd.DataFrame(labels, rows.index, dtype=float)
        manifest = Manifest(cells.table.path, rows, table, len(continuous), self.row_per_patient)
        manifest.report(
            self.problems,
            rows["path"].duplicated(),
            lambda row: f"image {row['image']!r} is listed in an earlier row too",
        )
        if self.row_per_patient:
            self._report_absent_eyes(text["image"], list(labels))
        return manifest

    def _given(self, name: str) -> bool:
        return plain(name) in map(plain, self.places)

    def _sides(self, name: str) -> Sides:
        return next((sides for given, sides in self.places.items() if plain(given) == plain(name)), (name, name))

    def _text(self, name: str, needed: bool) -> list[pd.Series]:
        cells = self.cells

        def read(where: str) -> pd.Series:
            column = cells.words(where, _SPLIT_WORDS, "train, val or test") if name == "split" else cells.text(where)
            unknown = column.isin(NOT_KNOWN)
            if needed or (name == "image" and not self.row_per_patient) or (name == "split" and (column != "").any()):
                cells.refuse(column == "", column, "is empty")
                cells.refuse(unknown, column, "stands for an empty cell")
            if name == "patient" and len(long := column[["E+" in cell for cell in column.tolist()]]):
                rounded = long.str.fullmatch(r"\d([.,]\d+)?E\+\d+")
                cells.refuse(rounded, long, "was rounded by a spreadsheet, so may stand for several patients")
            return column.mask(unknown, "")

        return _both(read, self._sides(name))

    def _eyes(self, needed: bool, labels: Sequence[str]) -> pd.Series:
        """From the eye's column, from one word for the whole table, or from the side whose labels are filled in."""
        cells, (where, _) = self.cells, self._sides("eye")
        sided = [sides for sides in self.places.values() if sides[0] != sides[1]]
        needed = needed or any(len({*self._sides(name)}) == 2 for name in labels)
        if plain(where) in EYE_WORDS and not cells.has(where):
            return pd.Series(EYE_WORDS[plain(where)], cells.table.cells.index)
        if self._given("eye") or cells.has("eye") or (needed and not sided):
            cells.require([where])
            eyes = cells.words(where, EYE_WORDS, "left, right, L, R, OS or OD")
            cells.refuse((eyes == "") & needed, eyes, "is empty")
            return eyes
        eyes = pd.Series("", cells.table.cells.index, dtype=object, name="eye")
        if sided:
            cells.require(where for sides in sided for where in sides)
            left, right = (np.any([cells.filled(sides[i]) for sides in sided], axis=0) for i in (0, 1))
            reason = "is unknown: there is no eye column, and labels are filled in for"
            cells.refuse(left & right & needed, eyes, f"{reason} both eyes")
            cells.refuse(~left & ~right & needed, eyes, f"{reason} neither eye")
            eyes = eyes.mask(left & ~right, "left").mask(right & ~left, "right")
        return eyes

    def _paths(self, images: pd.Series) -> list[str]:
        folder = Path(self.layout.images or self.cells.table.path.parent).absolute().as_posix().rstrip("/") + "/"
        # Tables often start a path from their data set's root, as /training/1.jpg.
        whole = folder if self.layout.images else ("/", Path(folder).anchor.replace("\\", "/"))
        spelt = (image.replace("\\", "/") for image in images.tolist())
        return [os.path.normpath(image if image.startswith(whole) else folder + image) for image in spelt]

    def _report_absent_eyes(self, images: Sequence[pd.Series], labels: Sequence[str]) -> None:
        cells, absent = self.cells, [column == "" for column in images]
        cells.refuse(absent[0] & absent[1], images[0], f"and {images[1].name} are both empty")
        sided = [sides for sides in map(self._sides, labels) if sides[0] != sides[1]]
        for i in (0, 1) if sided else ():
            lost = absent[i] & ~absent[1 - i] & np.any([cells.filled(sides[i]) for sides in sided], axis=0)
            replace(cells, fatal=False).refuse(lost, images[i], "is empty, so that eye's labels are not used")


def _both(read: Callable[[str], pd.Series], sides: Sides) -> list[pd.Series]:
    """A column that serves both eyes is read, and reported on, once."""
    return list(map(cache(read), sides))


def _places(layout: Layout, labels: Sequence[str] | None) -> dict[str, Sides]:
    """The layout's names, each with its place for either eye."""
    spelling: dict[str, str] = {}
    found: dict[str, dict[str, str]] = {}
    for key, where in layout.columns.items():
        name, _, side = key.rpartition(".")
        name, eye = (name, EYE_WORDS[plain(side)]) if name and plain(side) in EYE_WORDS else (key, "both")
        known = [*COLUMNS, *(labels or ())]
        require(
            labels is None or plain(name) in map(plain, known), f"`--column` names {name!r}, which is not in {known}"
        )
        require(eye == "both" or plain(name) not in ("patient", "eye", "split"), f"{name} cannot differ by eye")
        found.setdefault(spelling.setdefault(plain(name), name), {})[eye] = where
    for name, sides in found.items():
        require({*sides} in ({"both"}, {*EYES}), f"give either {name}, or both {name}.left and {name}.right")
    return {
        name: (sides["both"],) * 2 if "both" in sides else (sides["left"], sides["right"])
        for name, sides in found.items()
    }
