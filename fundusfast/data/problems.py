"""What is wrong with a user's data, gathered so that one pass can report all of it."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fundusfast.errors import InputError

logger = logging.getLogger("fundusfast")


@dataclass(frozen=True)
class Problem:
    """One kind of fault. `describe(i)` words its i-th case, so a million cases cost no more than their row numbers."""

    source: Path  # with no name, the images were given one by one
    rows: np.ndarray  # 0 for the table as a whole
    describe: Callable[[int], str]
    fatal: bool

    def lines(self, cases: int | None, spans: int | None) -> Iterator[str]:
        """The first `cases` in full, then the other rows' numbers in up to `spans` runs. None is no limit."""
        shown = self.rows[:cases]
        for i, row in enumerate(shown):
            place = f"{self.source}, row {row}: " if row else f"{self.source} "
            yield (place if self.source.name else "") + self.describe(i)
        if len(rest := self.rows[len(shown) :]):
            yield f"and {len(rest):,} more like it" + (f", in rows {_runs(rest, spans)}" if self.source.name else "")


@dataclass
class Problems:
    found: list[Problem] = field(default_factory=list)

    def add(self, source: Path, rows: Any, describe: Callable[[int], str], fatal: bool = True) -> None:
        if len(rows):
            self.found.append(Problem(source, np.asarray(rows), describe, fatal))

    def count(self, fatal: bool) -> int:
        return sum(len(problem.rows) for problem in self.found if problem.fatal == fatal)

    def lines(self, fatal: bool, cases: int | None = 5, spans: int | None = 10) -> list[str]:
        return [line for problem in self.found if problem.fatal == fatal for line in problem.lines(cases, spans)]

    def settle(self) -> None:
        """Raises the errors. If there are none, logs the warnings and forgets them."""
        if self.count(fatal=True):
            raise InputError("\n".join(self.lines(fatal=True)))
        for line in self.lines(fatal=False, cases=2):
            logger.warning("Warning: %s", line)
        self.found.clear()


def _runs(rows: np.ndarray, most: int | None) -> str:
    """Such as "3-7, 9"."""
    rows = np.unique(rows)
    ends = np.diff(rows) > 1
    firsts, lasts = rows[np.r_[True, ends]], rows[np.r_[ends, True]]
    runs = [f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts[:most], lasts[:most], strict=True)]
    return ", ".join(runs) + (" and others" if len(runs) < len(firsts) else "")
