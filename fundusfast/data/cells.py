"""Turns a table's text into values, and notes each cell that cannot be one."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fundusfast.data.layout import FIELD, NARROW, Term, plain, terms_of
from fundusfast.data.problems import Problems
from fundusfast.data.table import Table
from fundusfast.errors import InputError, require

_BINARY_WORDS = {"yes": "1", "y": "1", "true": "1", "no": "0", "n": "0", "false": "0"}
NOT_KNOWN = ("NA", "N/A", "#N/A", "NaN", "NULL", "n/a", "nan", "null")  # as programs write an empty cell
_NOT_MEASURED = {"", *map(str.casefold, NOT_KNOWN)}
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


@dataclass(frozen=True)
class Cells:
    """`where` is a value of `Layout.columns`. A header that reads the same wins over a pattern or a test."""

    table: Table
    problems: Problems
    fatal: bool = True
    _stripped: dict[str, pd.Series] = field(default_factory=dict)

    def has(self, header: str) -> bool:
        return plain(header) in map(plain, self.table.cells.columns)

    def terms(self, where: str) -> list[Term]:
        return [Term(where)] if self.has(where) else terms_of(where)

    def require(self, wheres: Iterable[str]) -> None:
        absent = [term.header for where in wheres for term in self.terms(where) if not self._find(term.header)]
        if absent:
            names, headers = " or ".join(map(repr, dict.fromkeys(absent))), list(self.table.cells.columns)
            raise InputError(
                f"{self.table.path} has no column {names}. Its header seems to be row {self.table.header_row}: "
                f"{str(headers[:60])[:1000]}. `--column NAME=HEADER` gives a column of yours our name for it"
            )

    def refuse(self, bad: Any, column: pd.Series, reason: str) -> None:
        cells, name = column[bad], " ".join(str(column.name).split())

        def describe(i: int) -> str:
            return f"{name} {cells.iloc[i][:200]!r} {reason}" if cells.iloc[i] else f"{name} {reason}"

        self.problems.add(self.table.path, cells.index, describe, self.fatal)

    def text(self, where: str) -> pd.Series:
        """Stripped. A pattern gives "" where one of its cells is empty."""
        if self.has(where):
            return self._column(where)
        require(bool(FIELD.search(where)), f"{where!r} is a test, which only a label can be")
        parts = FIELD.split(where)
        text, whole = parts[0], True
        for header, digits, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            column = self._column(header)
            text, whole = text + (column.str.zfill(int(digits)) if digits else column) + after, whole & (column != "")
        return pd.Series(text).where(whole, "").rename(where)

    def filled(self, where: str) -> pd.Series:
        return ~pd.concat([_unmeasured(self._column(term.header)) for term in self.terms(where)], axis=1).all(axis=1)

    def words(self, where: str, meanings: Mapping[str, str], allowed: str) -> pd.Series:
        """Each word's meaning, and "?" for an unknown one."""
        column = self.text(where)
        values = _by_value(column, lambda text: text.map(lambda word: meanings.get(plain(word), word and "?")))
        self.refuse(values == "?", column, f"is not {allowed}")
        return values.rename(column.name)

    def numbers(self, where: str) -> pd.Series:
        """A column's numbers; with a comparison, only those that pass it."""
        term, *others = self.terms(where)
        simple = not others and (term.test in _ORDERS or self.has(where))
        require(simple, f"a continuous label must be a column, or a comparison of one, not {where!r}")
        values = self._measurements(term.header)
        return values.where(_compare(term, values) == 1) if term.test else values

    def classes(self, where: str) -> pd.Series:
        """1 where any term holds, 0 where none does, and otherwise NaN."""
        terms = pd.concat([self._holds(term) for term in self.terms(where)], axis=1)
        return terms.max(axis=1, skipna=False).mask(terms.eq(1).any(axis=1), 1.0)

    def kind(self, where: str) -> str | None:
        """Whether a column that nobody has described looks "binary" or "continuous"."""
        if not self.has(where):
            return "binary"
        column = self._column(where)
        column = column[~_unmeasured(column)]
        values = _by_value(column, _classes)
        binary, numeric = values.isin([0, 1]).sum(), values.count()
        if numeric <= len(column) / 2:
            return None
        return "binary" if binary >= 0.9 * numeric else "continuous"

    def _find(self, header: str) -> str | None:
        """As the table spells it. Case matters only between two headers that differ in nothing else."""
        alike = [name for name in self.table.cells.columns if plain(name) == plain(header)]
        found = [name for name in alike if name == header] or alike
        require(len(found) < 2, f"{self.table.path} has more than one column called {header!r}")
        return next(iter(found), None)

    def _column(self, header: str) -> pd.Series:
        if header not in self._stripped:
            column = self.table.cells[self._find(header)]
            self._stripped[header] = pd.Series(map(str.strip, column.tolist()), column.index, object, column.name)
        return self._stripped[header]

    def _measurements(self, header: str) -> pd.Series:
        column = self._column(header)
        values = _by_value(column, _numbers)
        if (commas := _by_value(column, lambda text: text.str.contains(",", regex=False)) & values.notna()).any():
            points = _by_value(column, lambda text: text.str.contains(".", regex=False)) & values.notna()
            if points.sum() > commas.sum():
                self.refuse(commas, column, "has a comma, in a column of decimal points")
            elif points.any():
                self.refuse(points, column, "has a point, in a column of decimal commas")
            elif not self.table.semicolons and column[commas].str.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}").all():
                self.refuse(commas, column, "may have a decimal comma or a thousands separator; write it with neither")
        self.refuse(values.isna() & ~_unmeasured(column), column, "is not a number")
        return values

    def _holds(self, term: Term) -> pd.Series:
        column, wanted = self._column(term.header), plain(term.value)
        if not term.test:
            values = _by_value(column, _classes)
            bad = ~values.isin([0, 1]) & ~_unmeasured(column)
            graded = values[bad].notna().all() and values.nunique() > 2
            advice = f'; for a grade, give a test such as `--column "NAME={term.header}>0"`' if graded else ""
            self.refuse(bad, column, f"is not 0/1, yes/no or true/false{advice}")
            return values.mask(bad)
        if term.test in _ORDERS or (term.test == "==" and not np.isnan(_bound(term))):
            return _compare(term, self._measurements(term.header))
        test = operator.contains if term.test == "~" else operator.eq
        holds = _by_value(column, lambda text: text.map(lambda cell: test(plain(cell), wanted)))
        return holds.astype(float).mask(_unmeasured(column))


def _bound(term: Term) -> float:
    return _numbers(pd.Series([plain(term.value)])).item()


def _compare(term: Term, values: pd.Series) -> pd.Series:
    require(not np.isnan(bound := _bound(term)), f"the test {''.join(term)!r} must end in a number")
    return _ORDERS.get(term.test, operator.eq)(values, bound).astype(float).where(values.notna())


def _by_value(column: pd.Series, function: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Works on each distinct text once: a label has few, however long its column."""
    codes, distinct = pd.factorize(column)
    values = function(pd.Series(distinct, dtype=object).str.translate(NARROW)).to_numpy()
    return pd.Series(values[codes], column.index, dtype=values.dtype)


def _unmeasured(column: pd.Series) -> pd.Series:
    return _by_value(column, lambda text: text.str.casefold().isin(_NOT_MEASURED))


def _numbers(text: pd.Series) -> pd.Series:
    values = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    return values.where(np.isfinite(values))


def _classes(text: pd.Series) -> pd.Series:
    return _numbers(text.map(lambda word: _BINARY_WORDS.get(word.casefold(), word)).astype(object))
