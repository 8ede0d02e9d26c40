"""How a user's own table is laid out, so that nobody has to rewrite one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fundusfast.errors import require

FIELD = re.compile(r"\{([^{}]+?)(?::0(\d{1,2})d?)?\}")  # in a pattern: {ID}, or {ID:06} to pad with zeros
NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("−"): ord("-")}  # as East Asian keyboards type
_TEST = re.compile(r"(.+?)(>=|<=|==|>|<|~)(.+)")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`columns` says where to find `image`, `patient`, `eye`, `visit`, `split` or a label, if not under that header.

    A value is a header, a pattern such as "{ID}.png", or tests such as "grade>0" and "BRVO|CRVO". A key that ends
    in ".left" or ".right" is for that eye alone.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    images: Path | None = None  # the folder that every image path starts from; None is the table's own
    sheet: str | None = None
    encoding: str = "utf-8"


PLAIN = Layout()


class Term(NamedTuple):
    """A column, or a test of its cells."""

    header: str
    test: str = ""
    value: str = ""


def parse_columns(assignments: Iterable[str]) -> dict[str, str]:
    """From texts of the form NAME=WHERE."""
    columns: dict[str, str] = {}
    for assignment in assignments:
        name, _, where = (part.strip() for part in assignment.partition("="))
        require(bool(name and where), f"a column is given as NAME=HEADER, such as patient=ID, not {assignment!r}")
        require(plain(name) not in map(plain, columns), f"the column {name!r} is given twice")
        columns[name] = where
    return columns


def terms_of(where: str) -> list[Term]:
    """The columns that a pattern or a list of tests reads."""
    if fields := FIELD.findall(where):
        return [Term(header) for header, _ in fields]
    matches = [(_TEST.fullmatch(part.strip()), part) for part in where.split("|")]
    return [Term(*(text.strip() for text in (match.groups() if match else [part]))) for match, part in matches]


def plain(header: str) -> str:
    """Case, spacing, line breaks and full-width letters do not matter in a header or a word."""
    return " ".join(header.translate(NARROW).split()).casefold()
