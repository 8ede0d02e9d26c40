"""CSV files in and out, as text."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fundusfast.errors import InputError, require

MAX_BYTES = 1 << 30


def read_table(path: Path) -> tuple[pd.DataFrame, str]:
    """Stripped cells under their headers, indexed by row number as a spreadsheet shows it; and the separator."""
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than the limit of 1 GiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    require("\0" not in text, f'{path} is not UTF-8 text; save it as "CSV UTF-8"')
    skipped = text[: len(text) - len(text.lstrip())].count("\n")
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    options: dict[str, Any] = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        cells = pd.read_csv(io.StringIO(text), sep=separator, header=None, skiprows=skipped, **options)
    except pd.errors.EmptyDataError:
        raise InputError(f"{path} is empty") from None
    except pd.errors.ParserError as error:
        raise InputError(f"{path} is not a table with its header in the first row: {str(error).strip()}") from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += skipped + 1
    cells = cells[(cells != "").any(axis=1)]
    require(len(cells) > 1, f"{path} has no rows below its header")
    return cells.iloc[1:].set_axis(cells.iloc[0].tolist(), axis=1), separator


def write_table(path: Path, columns: Mapping[str, Any]) -> None:
    """Writes a new file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = pd.DataFrame({_as_text(name): values for name, values in columns.items()})
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].map(_as_text)
    table.to_csv(path, index=False, mode="x", float_format="%.7g")


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
