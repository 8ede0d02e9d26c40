"""Progress bars. They go to stderr, and only when it is a terminal."""

import os
from collections.abc import Iterable


def speaks() -> bool:
    """Of the processes that torchrun starts, only the first does."""
    return os.environ.get("RANK", "0") == "0"


def track[Item](items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal and speaks()):
        return items
    return progress.track(items, description, total, console=console, transient=True)
