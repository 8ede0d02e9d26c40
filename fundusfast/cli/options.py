"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fundusfast.training import settings

Run = Annotated[Path, Argument(help="A run folder written by `train`.", show_default=False)]
Manifest = Annotated[Path, Argument(help="CSV with a row per image: image, patient, eye, labels.", show_default=False)]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel="Machine")]
Loader = Annotated[settings.LoaderName, Option(help="auto: DALI on a GPU, if installed.", rich_help_panel="Machine")]
Precision = Annotated[
    settings.Precision, Option(help="auto: bf16 where the hardware has it, else fp32.", rich_help_panel="Machine")
]


def names(given: str | list[str] | None) -> tuple[str, ...]:
    """From `--binary a,b` or `--binary a --binary b`."""
    text = given if isinstance(given, str) else ",".join(given or [])
    return tuple(name.strip() for name in text.split(",") if name.strip())
