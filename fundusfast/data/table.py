"""Tables in and out, as text."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fundusfast.data.layout import PLAIN, Layout, plain
from fundusfast.errors import InputError, require

MAX_BYTES = 1 << 30
TOP_ROWS = 100  # the header is among these
_WORKBOOKS = (".xlsx", ".xlsm")
SPREADSHEETS = (*_WORKBOOKS, ".xls", ".xlsb", ".ods", ".numbers")


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # text under its header, indexed by row number as a spreadsheet shows it
    header_row: int
    semicolons: bool = False  # then a comma in a number is a decimal comma


def read_table(path: Path, wanted: Collection[str], layout: Layout = PLAIN) -> Table:
    """The header is the first row with the most of the `wanted` names. Rows above it, and empty rows, are left out."""
    names, suffix = {plain(name) for name in wanted}, path.suffix.lower()
    require(suffix in _WORKBOOKS or suffix not in SPREADSHEETS, f"{path} is a {suffix} file; save it as xlsx or CSV")
    require(layout.sheet is None or suffix in _WORKBOOKS, f"`--sheet` is for xlsx files, and {path} is not one")
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than the limit of 1 GiB")
        if suffix not in _WORKBOOKS:
            return _read_text(path, names, layout.encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    from fundusfast.data.workbook import read_sheet

    rows = read_sheet(path, layout.sheet, TOP_ROWS, lambda top: _find_header(top, names)[0][0])
    _, header = _find_header(rows[:TOP_ROWS], names)
    _refuse_data_above(path, rows[:TOP_ROWS], header)
    return _below_header(path, pd.DataFrame(rows[header:], dtype=object), header)


def write_table(path: Path, columns: Mapping[str, Any], append: bool = False) -> None:
    """Writes a new file, or more rows. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = pd.DataFrame({_as_text(name): values for name, values in columns.items()})
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].map(_as_text)
    table.to_csv(path, index=False, mode="a" if append else "x", header=not append, float_format="%.7g")


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _find_header(rows: Iterable[Sequence[str]], names: set[str]) -> tuple[tuple[int, int], int]:
    """How well the best row suits, and its position. With none of the names anywhere, the fullest row is best."""
    scores = [(len(names.intersection(map(plain, row))), sum(map(bool, row))) for row in rows] or [(0, 0)]
    part = 0 if max(scores)[0] else 1
    best = max(range(len(scores)), key=lambda i: scores[i][part])
    return scores[best], best


def _read_text(path: Path, names: set[str], encoding: str) -> Table:
    advice = f'{path} is not {encoding.upper()} text; save it as "CSV UTF-8", or give its `--encoding`, such as utf-16'
    try:
        text = path.read_text(encoding=encoding).lstrip("\ufeff")
    except UnicodeError:
        raise InputError(advice) from None
    except LookupError:
        raise InputError(f"there is no text encoding called {encoding!r}") from None
    require("\0" not in text, f"{advice}. It has NUL bytes, as UTF-16 or a damaged file does")
    lines = io.StringIO(text[: 1 << 20]).readlines()
    try:
        tops = {sep: list(islice(csv.reader(lines, delimiter=sep, skipinitialspace=True), TOP_ROWS)) for sep in ",;\t"}
    except csv.Error:
        raise InputError(f"{path} is not a table, or has a quote near its top that never closes") from None
    separator = max(tops, key=lambda sep: _find_header(tops[sep], names)[0])
    top, (_, header) = tops[separator], _find_header(tops[separator], names)
    require(any(cell.strip() for row in top for cell in row), f"{path} is empty")
    _refuse_data_above(path, top, header)
    # Some programs end each row but the header with a separator.
    width = max(len(top[header]), min((len(row) for row in top[header + 1 :] if any(row)), default=0))
    options: dict[str, Any] = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        cells = pd.read_csv(io.BytesIO(text.encode()), sep=separator, names=range(width), skiprows=header, **options)
    except pd.errors.ParserError as error:
        cause = "a quote never closes" if "EOF" in str(error) else "a row has more cells than the header"
        raise InputError(f"{path} is not a table, as {cause}: {str(error).strip().split('error: ')[-1]}") from None
    for extra in range(len(top[header]), width):
        filled = cells.index[cells[extra].str.strip() != ""] + header + 1
        require(filled.empty, f"{path}, row {min(filled, default=0)} has more cells than the header")
    if '"' in text and header + len(cells) <= text.rstrip().count("\n"):
        _refuse_swallowed_rows(path, cells, header, separator)
    return _below_header(path, cells, header, separator == ";")


def _refuse_data_above(path: Path, top: Sequence[Sequence[str]], header: int) -> None:
    """Sorting a sheet can sink its header among the rows, and those above it must not pass for a title."""

    def form(row: Sequence[str]) -> str:
        return "".join("0" if any(map(str.isdigit, cell)) else "a" if cell.strip() else " " for cell in row).rstrip()

    below = {*map(form, top[header + 1 :])}
    for number, row in enumerate(top[:header], 1):
        like_data = form(row) in below and "0" in form(row) and len({*row} - {""}) > 1
        require(not like_data, f"{path}, row {number} looks like data, but is above the header in row {header + 1}")


def _refuse_swallowed_rows(path: Path, cells: pd.DataFrame, header: int, separator: str) -> None:
    """A stray quote makes one cell of all the rows up to the next. A true note has fewer separators."""
    for _, column in cells.items():
        for row, cell in column[["\n" in cell for cell in column]].items():
            if cell.count(separator) >= max(len(cells.columns) - 1, 2):
                raise InputError(f"{path}, row {row + header + 1}: a quote opens here, and takes in the rows below")


def _below_header(path: Path, cells: pd.DataFrame, header: int, semicolons: bool = False) -> Table:
    require(len(cells) > 0, f"{path} is empty")
    cells.index += header + 1
    headers = [cell.strip() for cell in cells.iloc[0]]
    empty, repeated = np.arange(len(cells)), np.arange(len(cells))  # tables joined end to end repeat their header
    for name, (_, column) in zip(headers, cells.items(), strict=True):
        values = column.to_numpy()
        empty = empty[[not cell.strip() for cell in values[empty]]]
        repeated = repeated[[cell.strip() == name for cell in values[repeated]]]
    cells = cells.drop(cells.index[np.union1d(empty, repeated)])
    require(len(cells) > 0, f"{path} has no rows below its header")
    return Table(path, cells.set_axis(headers, axis=1), header + 1, semicolons)
