"""Progress bars. They go to stderr, and only when it is a terminal."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return progress.track(items, description, total, console=console, transient=True)
