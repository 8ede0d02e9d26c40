"""What the commands print. Users' text is never read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def say(text: str) -> None:
    Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a log has no right edge
    console.print(table)


def print_metrics(title: str, metrics: Mapping[str, Mapping[str, Any]]) -> None:
    from fundusfast.evaluation.wording import metrics_as_text

    cells = metrics_as_text(metrics)
    print_table(f"{title}, with 95% intervals", ["label", *cells], cells.itertuples())
