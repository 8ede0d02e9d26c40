"""The cells of an xlsx workbook, as the text that a spreadsheet shows.

`pandas.read_excel` would turn the number 7, shown as 007, into "7"; and merged cells, error cells and formulas
without a stored value into missing labels. So the cells come from its engine, openpyxl.
"""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from fundusfast.errors import FundusfastError, InputError, require

MAX_UNPACKED_BYTES = 1 << 30
MAX_CELLS = 1 << 26
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_NEVER_COMPUTED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')

Rows = list[list[str]]


def read_sheet(path: Path, name: str | None, top: int, suits: Callable[[Rows], int]) -> Rows:
    """The rows of the sheet `name`, or else of the one visible sheet whose first `top` rows suit best."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles that it does not know
            unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            require(unpacked <= MAX_UNPACKED_BYTES, f"{path} unpacks to more than the limit of 1 GiB; save it as CSV")
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            if name is None:
                scores = {s: suits(list(islice(_rows(s), top))) for s in sheets if s.sheet_state == "visible"}
                chosen = [sheet for sheet, score in scores.items() if score == max(scores.values())]
                titles = [sheet.title for sheet in chosen]
                require(len(chosen) == 1, f"{path} may have its table in any of the sheets {titles}; give `--sheet`")
            else:
                chosen = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
                require(bool(chosen), f"{path} has no sheet {name!r}, only {[sheet.title for sheet in sheets]}")
            return _whole(path, chosen[0])
    except FundusfastError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl raise many types
        raise InputError(f"{path} cannot be read as xlsx, so is damaged or has a password: {error}") from None


def _whole(path: Path, sheet: Any) -> Rows:
    rows, width = [], 1
    for row in _rows(sheet):
        rows.append(row)
        width = max(width, len(row))
        require(len(rows) * width <= MAX_CELLS, f"{path} spans more than the limit of {MAX_CELLS:,} cells")
    for row in rows:
        row += [""] * (width - len(row))
    with sheet._get_source() as source:  # a streamed sheet offers no other way to these two
        xml = source.read()
    for cell in _NEVER_COMPUTED.findall(xml) if b"</f>" in xml else []:
        row_number, column = coordinate_to_tuple(cell.decode())
        require(column <= width, f"{path} has a formula in {cell.decode()} that was never computed; open and save it")
        rows[row_number - 1][column - 1] = "a formula that was never computed"
    for span in _MERGED.findall(xml):
        left, first, right, last = range_boundaries(span.decode())
        for row in rows[first - 1 : last] if left <= width else []:
            row[left - 1 : right] = [rows[first - 1][left - 1]] * (min(right, width) - left + 1)
    return rows


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    for cells in sheet.iter_rows():
        row = [_text(cell) for cell in cells]
        while row and not row[-1]:
            row.pop()
        yield row


def _text(cell: Any) -> str:
    value = cell.value
    if type(value) in (int, float) and value == round(value) and abs(value) < 1e15:
        shown = cell.number_format
        return str(round(value)).zfill(0 if shown.strip("0") else len(shown))
    return "" if value is None else str(value)
