"""Errors whose message is the whole story: the commands print them without a traceback."""

from pathlib import Path


class FundusfastError(Exception):
    """Base of every error that this library raises on purpose."""


class InputError(FundusfastError, ValueError):
    """A file, row or argument is unusable. The message names it."""


class BackendError(FundusfastError, RuntimeError):
    """A kernel was demanded where it cannot run, or it disagrees with its reference."""


class TrainingError(FundusfastError, RuntimeError):
    """Training cannot go on."""


class ExportError(FundusfastError, RuntimeError):
    """An export differs too much from its model."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_new(out: Path) -> None:
    require(not out.exists(), f"{out} already exists; choose another name")
    require(out.parent.is_dir(), f"the folder of {out} does not exist")
