"""Writing a file whole or not at all, whatever stops the process."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fundusfast.errors import TrainingError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a new name to write to. The file then replaces `path` whole, or not at all."""
    partial = partial_name(path)
    try:
        partial.unlink(missing_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise TrainingError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    with atomic(path) as partial:
        partial.touch(0o600 if private else 0o666)
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode())
